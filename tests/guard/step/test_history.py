"""The record of batches keeps nothing of the user's alive, and does not grow with idle loaders."""

import functools
import gc
import weakref

import pytest
from steps import ODD, failure, mlp, rows

from examples import Made
from safeloader import SafeDataLoader, guard
from safeloader._core import history


class Listed(Made):
    def path(self, number):
        return f"row{number}"


SOURCES = {
    "closure": lambda dataset: lambda number: dataset.path(number),
    "method": lambda dataset: dataset.path,
    "partial": lambda dataset: functools.partial(Listed.path, dataset),
    "slot": lambda dataset: tuple(f"row{number}" for number in range(64)).__getitem__,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_names_the_file_and_does_not_keep_its_dataset_alive(name):
    dataset = Listed(64, rows(lambda x, y: (x, 9)).__getitem__)
    assert failure(model := mlp(), dataset, source=SOURCES[name](dataset)).file == f"row{ODD}"
    alive = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert (alive(), bool(history.traced), model.training) == (None, True, True)


@pytest.mark.parametrize("finishes", [False, True])
def test_idle_loaders_add_nothing_to_the_record(finishes):
    guard(model := mlp())
    kept, sizes = [], []
    for _ in range(2):
        for _ in range(70):
            kept.append(batches := iter(loader := SafeDataLoader(rows(size=16), 8)))
            kept.append(loader)
            for x, _ in batches if finishes else [next(batches)]:
                model(x)
        sizes.append(len(history.held()))
    assert 0 < sizes[1] <= sizes[0]
