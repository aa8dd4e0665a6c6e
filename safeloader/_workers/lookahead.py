"""These names are in `stream.py`."""

from .stream import SavedIterator, is_stateful

__all__ = ["SavedIterator", "is_stateful"]
