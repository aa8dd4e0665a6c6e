"""Faults that raise nothing: they lie between splits, epochs and ranks."""
