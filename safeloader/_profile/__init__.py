"""`profile`: where a loader's time goes. Training never imports this package.

`api` reads the arguments, and `measuring` shares the time among three measurements. `singles` times samples one by
one. `sampling` looks at the stack at each of the `ticks` while batches load, and `stages` names what it sees. `rates`
times a few numbers of workers. Batches come from the loaders of `trials`, which stand in for the user's, and all keys
from `keys`.

`signal_timer` drives the ticks, `time_limit` ends a load that outlasts the profile, and `progress` is the line on a
terminal. `result` has the `Profile` and its text, and `compat` the private names of torch.
"""
