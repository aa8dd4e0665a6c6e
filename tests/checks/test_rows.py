"""A row of a custom collate's batch is tied to a sample only by a field that proves it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from safeloader._checks.rows import RowFinder, columns_of


def order_of(samples, batch):
    return RowFinder().order(columns_of(samples), batch)


def left_padded(sequences):
    return pad_sequence([sequence.flip(0) for sequence in sequences], True).flip(1)


COLLATES = {
    "padded": lambda samples: pad_sequence([x for x, _ in samples], True),
    "time-major": lambda samples: pad_sequence([x for x, _ in samples], False, 7),
    "left-padded": lambda samples: left_padded([x for x, _ in samples]),
    "truncated": lambda samples: pad_sequence([x[:3] for x, _ in samples], True).float(),
    "labels": lambda samples: torch.tensor([y for _, y in samples]),
    "lengths": lambda samples: {"lengths": torch.tensor([len(x) for x, _ in samples])},
    "lists": lambda samples: tuple(zip(*samples)),
}


@pytest.mark.parametrize("name", COLLATES)
def test_each_kind_of_field_proves_the_order(name):
    samples = [(torch.arange(2 + number) + 10 * number + 1, number + 5) for number in range(4)]
    assert order_of(samples, COLLATES[name]([samples[place] for place in (2, 0, 3, 1)])) == [2, 0, 3, 1]


def test_samples_that_begin_with_one_long_prompt_are_told_apart():
    samples = [{"ids": [9] * 100 + [number + 1] * number} for number in (1, 2, 3)]
    batch = pad_sequence([torch.tensor(sample["ids"]) for sample in samples[::-1]], True)
    assert order_of(samples, batch) == [2, 1, 0]


def test_only_the_rows_with_a_label_of_their_own_are_known():
    samples = [(torch.rand(3), label) for label in (1, -1, 1, 2)]
    assert order_of(samples, (torch.rand(4, 3), torch.tensor([2, 1, 1, -1]))) == [3, None, None, 1]


SAMPLES = st.lists(st.tuples(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(4, 6)), min_size=2)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(SAMPLES, st.sampled_from(list(COLLATES)), st.randoms())
def test_a_row_is_never_tied_to_another_sample(rows, name, random):
    samples = [(torch.tensor(values), label) for values, label in rows]
    true_order = random.sample(range(len(samples)), len(samples))
    order = order_of(samples, COLLATES[name]([samples[place] for place in true_order]))
    assert all(place in (None, true_place) for place, true_place in zip(order, true_order, strict=True))


def test_labels_that_the_batch_holds_in_two_orders_prove_nothing():
    samples, labels = [(torch.rand(3), label) for label in (5, 6, 7)], torch.tensor([5, 6, 7])
    assert order_of(samples, {"negative": labels.roll(1), "y": labels}) == [None] * 3
