"""With no replay, as on Windows, a sample is named only where something shows what is usual."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples import Made, Numbers, error_of, npy_files, numbers_in, warned
from safeloader import SafeDataLoader, safe_collate


@pytest.fixture(autouse=True)
def no_replay(monkeypatch):
    monkeypatch.setenv("SAFELOADER_REPLAY", "0")


def test_a_first_batch_in_order_gives_both_groups_with_their_files(tmp_path):
    paths = npy_files(tmp_path)
    for path in paths[:7]:
        np.save(path, np.zeros((1, 4, 4), np.float32))
    error = error_of(Made(24, lambda i: np.load(paths[i])), batch_size=8)
    gray, colour = error.finding.details
    assert (error.index, error.file) == (None, None)
    assert gray.startswith(f"float32[1, 4, 4] in samples 0 ({paths[0]}), 1 (")
    assert colour == f"float32[3, 4, 4] in sample 7 ({paths[7]})"


def test_the_groups_have_the_files_that_source_gives():
    error = error_of(Numbers(odd=[0, 1]), source=lambda index: f"{index}.png")
    assert "float32[3] in samples 2 (2.png), 3 (3.png)" in error.finding.details


@pytest.mark.parametrize(
    ("odd", "options"),
    [
        ([0, 1, 2], {"schema": "[3]"}),
        ([4, 5, 6], {}),
        ([4, 5, 6], {"num_workers": 2}),
        ([7], {"shuffle": True, "batch_size": 24}),
    ],
    ids=["a schema", "an earlier batch", "another worker's batch", "a shuffled batch"],
)
def test_the_odd_sample_is_named_where_something_shows_what_is_usual(odd, options):
    assert error_of(Numbers(odd=odd), **options).index == odd[0]


def test_a_run_that_goes_on_keeps_the_good_minority():
    with warned():
        batches = numbers_in(SafeDataLoader(Numbers(80, odd=[0, 1, 2]), 4, on_error="drop"))
    assert batches[0] == [3]


@pytest.mark.parametrize(("odd", "named"), [(13, 13), (1, None)])
def test_a_custom_collates_error_names_the_one_sample_that_is_unlike_the_earlier_ones(odd, named):
    dataset = Made(16, lambda i: torch.zeros(2 + i % 4, 5 if i == odd else 3))
    error = error_of(dataset, collate_fn=pad_sequence)
    assert (error.index, error.finding.check) == (named, "collate")
    assert "scan(loader)" in str(error)


def test_an_odd_shape_that_the_error_does_not_speak_of_is_listed_and_not_blamed():
    def collate(samples):
        return pad_sequence([x for x, _ in samples]), [int(label) for _, label in samples]

    dataset = Made(24, lambda i: (torch.zeros(5 if i == 21 else 4), "x" if i == 23 else "1"))
    error = error_of(dataset, collate_fn=collate)
    assert error.index is None
    assert "float32[5] in sample 21" in error.finding.details


def test_a_custom_collates_first_batch_gives_both_groups():
    error = error_of(Numbers(odd=[0, 1, 2]), collate_fn=torch.stack)
    assert error.finding.details[:2] == ("float32[5] in samples 0, 1, 2", "float32[3] in sample 3")


@pytest.mark.parametrize("odd", [{"x": None}, {}, {"x": [1, 2, 3, 4, 5, 6]}])
def test_a_none_a_missing_key_and_a_long_list_are_named(odd):
    dataset = Made(24, lambda i: {"id": i} | (odd if i in (21, 22) else {"x": [1, 2, 3, 4, 5]}))
    assert error_of(dataset, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows])).index == 21


def files_named(collate, dataset, **options):
    with warned() as findings:
        list(DataLoader(dataset, 4, collate_fn=collate, **options))
    return [finding.file for finding in findings]


def test_source_names_no_row_of_another_dataset():
    collate = safe_collate(source=lambda index: f"train.jsonl:{index + 1}")
    train, held_out = Numbers(nan=[5]), Numbers(nan=[7])
    assert files_named(collate, train, shuffle=True) == ["train.jsonl:6"]
    assert files_named(collate, held_out) == [None]
    assert files_named(collate, train, shuffle=True) == ["train.jsonl:6"]


def test_source_stays_with_the_loader_whose_collate_is_borrowed():
    train = SafeDataLoader(Numbers(), 4, source=lambda index: "train.jsonl")
    assert files_named(train.collate_fn, Numbers(nan=[7])) == [None]
    with warned() as findings:
        list(SafeDataLoader(Numbers(nan=[7]), 4, collate_fn=train.collate_fn))
    assert [finding.file for finding in findings] == [None]
