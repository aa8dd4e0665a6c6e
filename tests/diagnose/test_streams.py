"""A stream's generator is looked into only after it has raised."""

import weakref

import numpy as np
from torch.utils.data import IterableDataset

from examples import npy_files
from safeloader import SafeDataLoader


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def test_what_a_generator_has_let_go_is_freed_within_the_batch(tmp_path):
    volumes, alive = [], []

    def record(volume):
        volumes.append(weakref.ref(volume))
        alive.append(sum(each() is not None for each in volumes))

    def crops():
        for path in npy_files(tmp_path):
            volume = np.load(path)
            record(volume)
            yield volume[0].copy()

    assert len(list(SafeDataLoader(Stream(crops), 12))) == 2
    assert max(alive) == 1
