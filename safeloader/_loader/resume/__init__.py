"""Resuming in mid-epoch: a loader's `state_dict` and `load_state_dict`.

`progress` is what a loader holds, and the way in. `keys` draws an epoch's keys and notes its `position`, and `counting`
tells it which batches the loop has been given. `saved` is the format, and `packing` makes plain data for it. `sources`
reads and restores what a sampler draws from. `fit` compares a state with its loader, and `redraw` skips to its place.
`streams` keeps the place in an `IterableDataset`, and `streams_off` follows one while the checks are off.
"""
