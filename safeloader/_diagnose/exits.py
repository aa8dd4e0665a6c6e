"""These names are in `workers.py`."""

from .workers import BUS_ERROR, was_killed

__all__ = ["BUS_ERROR", "was_killed"]
