"""`scan`: one pass over a whole dataset, and the report that comes of it."""
