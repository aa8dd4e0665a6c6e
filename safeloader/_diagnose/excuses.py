"""This name is in `workers.py`."""

from .workers import unpicklable

__all__ = ["unpicklable"]
