"""Turns a stock model into one that runs our ops, and back.

`tracing` records what a method computes, `recognition` makes a `recipe` of that, and `changes`
gives the module a class that follows it. `formulas` looks into activation modules, and `layers` and
`selection` deal with the linear layers.
"""

from .changes import convert, revert
from .reporting import Report, ReportRecord, report

__all__ = ["Report", "ReportRecord", "convert", "report", "revert"]
