"""Following the batch axis through a model's first calls, to report the layer that misreads it."""
