"""A proof that is put off gives what it would have given at once, whatever the program has done since."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from safeloader import SafeDataLoader, explain, guard
from safeloader._checks.deferred_rows import DeferredOrder, deferred_order
from safeloader._checks.rows import RowFinder, columns_of
from safeloader._core import history


def ids_of(samples):
    return [torch.as_tensor(ids, dtype=torch.int64) for ids, _ in samples]


def labels_of(samples):
    return torch.tensor([int(label) for _, label in samples])


COLLATES = {
    "padded": lambda samples: (pad_sequence(ids_of(samples), True), labels_of(samples)),
    "time-major": lambda samples: {"ids": pad_sequence(ids_of(samples)), "y": labels_of(samples)[:, None]},
    "left-padded": lambda samples: pad_sequence([ids.flip(0) for ids in ids_of(samples)], True).flip(1),
    "with lengths": lambda samples: {
        "ids": pad_sequence(ids_of(samples), True)[:, :2].float(),
        "lengths": torch.tensor([len(ids) for ids, _ in samples]),
    },
    "made anew": lambda samples: (torch.full((len(samples), 3), 0.5), labels_of(samples)),
}
CONTAINERS = {
    "tensors": lambda ids, label: (torch.tensor(ids, dtype=torch.int64), torch.tensor(label)),
    "arrays": lambda ids, label: (np.array(ids, np.int64), np.int64(label)),
    "lists": lambda ids, label: (list(ids), label),
}


def settled(collate, container):
    """Return a finder that has seen only samples of one length, which do not show the side of the padding."""
    finder = RowFinder()
    samples = [container([number + 1, number + 11], number + 5) for number in range(4)]
    while not finder.is_settled:
        finder.order(columns_of(samples), collate(samples))
    return finder


ROWS = st.lists(st.tuples(st.lists(st.integers(1, 3), max_size=4), st.integers(4, 9)), min_size=3, max_size=6)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(ROWS, st.sampled_from(list(COLLATES)), st.sampled_from(list(CONTAINERS)), st.randoms())
def test_a_deferred_order_is_the_one_that_is_proven_at_once(rows, collate, container, random):
    finder = settled(COLLATES[collate], CONTAINERS[container])
    samples = [CONTAINERS[container](*row) for row in rows]
    batch = COLLATES[collate](random.sample(samples, len(samples)))
    deferred = deferred_order(columns_of(samples), batch, finder.padding)
    assert list(deferred) == finder.order(columns_of(samples), batch)


@pytest.mark.parametrize("container", CONTAINERS)
def test_later_changes_to_the_samples_and_the_batch_do_not_count(container):
    finder = settled(COLLATES["padded"], CONTAINERS[container])
    samples = [CONTAINERS[container]([number, 7], 0) for number in (1, 2, 3)]
    batch = COLLATES["padded"](samples[::-1])
    deferred = deferred_order(columns_of(samples), batch, finder.padding)
    batch[0][:] = batch[0].roll(1, 0)
    samples[0][0][0], samples[1][0][0] = 2, 1
    assert list(deferred) == [2, 1, 0]


def test_long_sequences_and_batches_with_names_are_not_deferred():
    padding = settled(COLLATES["padded"], CONTAINERS["tensors"]).padding
    long = [(torch.arange(20_000) + number, number) for number in range(3)]
    assert deferred_order(columns_of(long), COLLATES["padded"](long), padding) is None
    short = [(ids[:5], label) for ids, label in long]
    ids, labels = COLLATES["padded"](short)
    assert deferred_order(columns_of(short), (ids, labels), padding) is not None
    assert deferred_order(columns_of(short), (ids, ["a", "b", "c"]), padding) is None


def test_a_late_sample_is_named_under_a_collate_that_sorts_and_the_data_is_not_kept():
    def collate(samples):
        return COLLATES["padded"](sorted(samples, key=lambda sample: -len(sample[0])))

    table = torch.randint(1, 50, (64, 12), generator=torch.Generator().manual_seed(0))
    table[61, 2] = 50
    model = nn.Embedding(50, 4)
    handle = guard(model)
    samples = [(row[: 5 + number % 7], 0) for number, row in enumerate(table)]
    with pytest.raises(IndexError) as caught:
        for ids, _ in SafeDataLoader(samples, batch_size=4, collate_fn=collate):
            model(ids)
    assert explain(caught.value).index == 61
    assert isinstance(history.newest().samples.notes.order, DeferredOrder)

    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (table, ids)]
    del table, samples, ids, caught
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
    handle.remove()
