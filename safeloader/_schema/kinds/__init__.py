"""The kinds that a field may be declared as, one to a file. `base.py` has what they share."""
