"""Faults that raise nothing: they lie between splits, epochs and ranks.

`watch` tells training from evaluation and runs the checks, which are in `training` and `evaluation`. `epochs` has what
a check is given and what it returns. `members`, `inputs` and `peers` gather its facts.
`unscored` follows the passes in eval mode by itself, since its check needs no training.
"""
