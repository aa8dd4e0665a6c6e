"""State belongs to a loader, a dataset and an epoch."""

import gc
import json
import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler

from examples import Numbers, error_of, warned, warnings_of
from safeloader import Report, SafeDataLoader, SampleError, safe_collate, wrap


def train_and_validate(collate, bad, workers):
    train, validation = Numbers(80, unreadable=bad), Numbers(20)
    with warned():
        for step, _ in enumerate(DataLoader(train, 4, num_workers=workers, collate_fn=collate)):
            if step % 8 == 0:
                list(DataLoader(validation, 4, num_workers=workers, collate_fn=collate))


def test_one_collate_keeps_its_loaders_apart(tmp_path, monkeypatch, workers):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log.jsonl"))
    train_and_validate(safe_collate(on_error="replace"), [77], workers)
    line = json.loads((tmp_path / "log.jsonl").read_text())
    assert (line["dataset"]["length"], line["epoch"], line["batch"]) == (80, 0, 19)
    with pytest.raises(SampleError, match="too many"):
        train_and_validate(safe_collate(on_error="replace", max_errors=5), range(1, 80, 8), workers)


def test_one_collate_counts_the_epochs_of_each_loader_on_a_dataset():
    collate, dataset = safe_collate(), Numbers(nan=[5])
    loaders = [DataLoader(dataset, size, collate_fn=collate) for size in (4, 2)]
    with warned():
        list(map(list, loaders * 2))
    assert [(each.epoch, each.batch) for each in collate.findings] == [(0, 1), (0, 2), (1, 1), (1, 2)]


@pytest.mark.parametrize("by_sampler", [False, True])
def test_one_collate_counts_each_folds_epochs_from_zero(by_sampler):
    collate, dataset = safe_collate(), Numbers(nan=[5])
    for fold in range(8):
        keys = list(range(8 + fold))
        data, sampler = (dataset, SubsetRandomSampler(keys)) if by_sampler else (Subset(dataset, keys), None)
        loader = DataLoader(data, 4, sampler=sampler, collate_fn=collate)
        with warned():
            list(loader), list(loader)
        del keys, data, sampler, loader
        gc.collect(0)
    assert [finding.epoch for finding in collate.findings] == [0, 1] * 8


def test_two_safe_loaders_with_one_collate_have_findings_of_their_own():
    collate = safe_collate()
    loaders = [SafeDataLoader(Numbers(nan=[index]), 4, collate_fn=collate) for index in (1, 2)]
    with warned():
        list(map(list, loaders))
    assert [[each.index for each in holder.findings] for holder in (*loaders, collate)] == [[1], [2], [1, 2]]


def test_setting_one_option_keeps_the_others():
    inherited = SafeDataLoader(torch.rand(8, 2), 4, collate_fn=safe_collate(schema="[3]"))
    inherited.max_errors = 5
    wrapped = wrap(DataLoader(torch.rand(8, 2), 4))
    wrapped.schema = "[3]"
    for loader in (inherited, wrapped):
        with pytest.raises(SampleError):
            list(loader)
        loader.schema = None
        assert len(list(loader)) == 2


def test_a_wrapped_loaders_own_attribute_is_no_option():
    loader = DataLoader(Numbers(), 4)
    loader.mode = "train"
    wrap(loader).mode = "eval"
    assert (loader.mode, len(list(loader))) == ("eval", 6)


def test_the_epoch_follows_set_epoch():
    sampler = DistributedSampler(dataset := Numbers(nan=[3]), 1, 0)
    loader = SafeDataLoader(dataset, 4, sampler=sampler)
    with warned():
        for epoch in (5, 6, None):
            sampler.set_epoch(epoch or 6)
            list(loader)
    assert [finding.epoch for finding in loader.findings] == [5, 6, 7]


@pytest.mark.parametrize("rank", [None, 0, 3])
def test_a_finding_carries_its_rank_also_through_the_log(rank, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log.jsonl"))
    monkeypatch.setenv("RANK", "" if rank is None else str(rank))
    (finding,) = warnings_of(Numbers(nan=[5]))
    assert (finding.rank, f"batch 1, rank {rank}" in str(finding)) == (rank, rank is not None)
    assert Report.load(tmp_path / "log.jsonl").findings == [finding]


def test_indices_are_none_where_another_thread_fetches_ahead():
    loader, ahead = SafeDataLoader(Numbers(), 4), queue.SimpleQueue()
    thread = threading.Thread(target=lambda: list(map(ahead.put, loader)))
    thread.start()
    thread.join()
    assert (ahead.qsize(), loader.indices) == (6, None)


def test_a_crash_in_a_huge_batch_is_named():
    keys = range(10**6, 10**6 + 65536)
    dataset = Numbers(10**7, crash=[10**6 + 99])
    assert error_of(dataset, batch_size=65536, sampler=keys, num_workers=1).index == 10**6 + 99


def test_a_collate_that_hides_ours_is_told_once(workers):
    checked = safe_collate()
    loader = DataLoader(Numbers(), 4, collate_fn=lambda samples: checked(samples), num_workers=workers)
    with warned() as findings:
        assert [len(list(loader)) for _ in range(2)] == [6, 6]
    assert [finding.check for finding in findings] == ([] if workers else ["not-checked"])


def test_a_safe_loaders_own_collate_may_be_called():
    loader = SafeDataLoader(Numbers(), 4)
    assert (loader.collate_fn([loader.dataset[0]]).shape, loader.findings) == ((1, 3), [])


def test_a_loader_that_borrows_a_collate_keeps_its_indices_to_itself():
    first = SafeDataLoader(dataset := Numbers(), 4)
    second = SafeDataLoader(dataset, 2, collate_fn=first.collate_fn)
    next(iter(first)), next(iter(second)), list(DataLoader(dataset, 6, collate_fn=first.collate_fn))
    assert (first.indices, second.indices) == ([0, 1, 2, 3], [0, 1])


def test_a_subclass_keeps_its_own_use_of_a_newer_options_name():
    class Mine(SafeDataLoader):
        def validate(self):
            return "mine"

    loader = Mine(Numbers(), 4)
    loader.replay = ["a buffer"]
    assert (loader.validate(), loader.replay, len(list(loader))) == ("mine", ["a buffer"], 6)


def test_indices_are_none_in_off_mode():
    loader = SafeDataLoader(Numbers(), 4, mode="off")
    next(iter(loader))
    assert loader.indices is None
