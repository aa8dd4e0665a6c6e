"""Resuming in mid-epoch: a loader's `state_dict` and `load_state_dict`.

`progress` is what a loader holds, and the way in.

During an epoch: `keys` draws its keys and notes its `position`, and `counting` tells it which batches the loop has been
given. `streams` keeps the place in an `IterableDataset`, and `streams_off` follows one while the checks are off.

To save: `writing` fills in a state, `saved` is its format, and `packing` makes plain data for it.

To resume: `fit` compares a state with its loader, `redraw` skips to its place, and `restoring` has the other cases.

Both ways, `sources` reads and restores what a sampler draws from, and `trainers` knows where their loops go on.
"""
