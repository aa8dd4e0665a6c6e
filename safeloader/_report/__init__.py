"""A scan's report, its formats, and `exclude`."""
