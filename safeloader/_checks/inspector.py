"""The checker under the names that `_scan/verdict.py` knows."""

from .checker import Checker


class Inspector(Checker):
    of_layout = Checker.check_layout
