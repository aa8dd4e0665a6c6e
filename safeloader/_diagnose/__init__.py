"""Diagnosis, which runs only after a fault: which file, which transform, whose fault it is, and what to try."""
