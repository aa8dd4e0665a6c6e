"""The guard: follow the batch axis through a model's first calls, and report the layer that misreads it."""
