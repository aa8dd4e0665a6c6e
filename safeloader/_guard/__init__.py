"""The guard, which hooks a model and checks what it is given.

`axis/` follows the batch axis through the model's first calls, `step/` traces a failing step to its sample, and
`pipeline/` compares splits, epochs and ranks. The files here are what they share: the hooks that start all three
(`entry.py`), the table of checks, the reporter, and the private names of torch.
"""
