"""Following the batch axis through a model's first calls, to report the layer that misreads it.

1. `schedule.py` picks the calls to track, and `evidence.py` finds the batch among their inputs.
2. `call.py` hooks every layer for the length of such a call, and `mode.py` intercepts every op.
3. `tracker.py` keeps a `BatchAxis` for each tensor. `flow.py` says how an op moves it, and `checks.py` what is wrong.
4. `reporter.py` makes a finding of what a check returns.

`batch_axis.py` explains how the place of the batch is written down, and is the file to read first.
"""
