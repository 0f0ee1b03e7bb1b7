"""Turns a stock model into one that runs our ops, and back.

`recognition` makes a `recipe` of what a method computes, and `changes` gives the module a class
that follows it. `layers` and `selection` deal with the linear layers, and `adapters` reads
those that have LoRA.
"""

from .changes import convert, revert
from .reporting import Report, ReportRecord, report

__all__ = ["Report", "ReportRecord", "convert", "report", "revert"]
