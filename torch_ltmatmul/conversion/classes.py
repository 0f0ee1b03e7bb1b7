"""The names under which released pickles of converted models find their classes."""

from .._classes import Override, _blank

__all__ = ["Override", "_blank"]
