"""What `track_samples=True` adds: a score for each training sample, and the watch for a spike of the loss.

`tracker.py` follows each training call to the end of its backward pass. `gradients.py` measures the rows of the
gradient at the model's output, and `proof.py` ties each row to its sample. The result is a `ScoredStep` (`scored.py`),
which goes to `spikes.py` and to `ranking.py`. The ranking keeps its numbers in the tables of `tables.py`.
"""
