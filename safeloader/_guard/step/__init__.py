"""From a training step that raises, or turns NaN, back to its sample.

At every step: `record` keeps a `Step`, `probes` hooks its loss and gradients, `growth` follows their size, and
`backward` judges them. On a GPU, `device` checks indices before their kernel runs.

After a NaN: `nonfinite` makes the finding, from what `graph` reads in the autograd graph.

After an exception: `explain` and `failure` gather the facts, and `causes` makes the finding. It uses `limits`, `ranges`
and `lengths` for a value that is out of range, and `rerun` to try each sample alone. `facts` holds what `calls` reads
of the layer and `contents` of the batch, `lines` words that, and `fixes` is the table of the usual fixes.

Both ways end alike: `matching` finds the batch, `rows` finds the samples, and `naming` puts them in the finding.
"""
