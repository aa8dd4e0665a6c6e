import errno
import functools
import gc
import json
import math
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from examples import Made, Numbers, Stream, assert_same, error_of, npy_files, numbers_in, warned, warnings_of
from safeloader import SafeDataLoader, SafeLoaderWarning, SampleError
from systems import needs_fork


def epoch(dataset, **options):
    loader = SafeDataLoader(dataset, **{"batch_size": 4, **options})
    with warned():
        return numbers_in(loader), loader


@pytest.mark.parametrize(("text", "mode"), [("WARN", "warn"), (" Off ", "off"), ("", "strict")])
def test_the_mode_comes_from_the_environment(text, mode, monkeypatch):
    monkeypatch.setenv("SAFELOADER_MODE", text)
    assert SafeDataLoader(Numbers()).mode == mode
    assert SafeDataLoader(Numbers(), mode="strict").mode == "strict"


def test_off_is_the_stock_loader():
    with pytest.raises(RuntimeError, match="stack expects"):
        list(SafeDataLoader(Numbers(odd=[1]), 4, mode="off", on_error="replace"))


def test_warn_delivers_what_dataloader_would(workers):
    with warned() as findings:
        batches = list(SafeDataLoader(Numbers(), 4, schema="3 in 0..21", mode="warn", num_workers=workers))
    assert_same(batches, list(DataLoader(Numbers(), 4)))
    assert [(finding.index, finding.action) for finding in findings] == [(22, "delivered"), (23, "delivered")]


@pytest.mark.parametrize("options", [{"mode": "warn"}, {"on_error": "replace"}])
def test_a_good_sample_of_the_batch_takes_the_place(options, workers):
    batches, loader = epoch(Numbers(12, odd=[0], unreadable=[6]), num_workers=workers, **options)
    assert batches == [[1, 1, 2, 3], [4, 5, 4, 7], [8, 9, 10, 11]]
    assert [(each.index, each.substitute) for each in loader.findings] == [(0, "sample 1"), (6, "sample 4")]


def test_drop_shrinks_a_batch_and_skips_an_empty_one(workers):
    batches, loader = epoch(Numbers(12, unreadable=[1, 4, 5, 6, 7]), on_error="drop", num_workers=workers)
    assert batches == [[0, 2, 3], [8, 9, 10, 11]]
    assert {finding.action for finding in loader.findings} == {"dropped"}


@pytest.mark.parametrize("batch_size", [1, 4, None])
@pytest.mark.parametrize("stream", [False, True])
def test_a_wholly_bad_first_batch_is_refilled(batch_size, stream, workers):
    dataset = Numbers(32, odd=range(8 if workers and stream else 4))
    options = {"batch_size": batch_size, "schema": "3", "on_error": "replace", "num_workers": workers}
    with warned():
        batches = list(SafeDataLoader(Stream(dataset) if stream else dataset, **options))
    delivered = [int(row[0]) for batch in batches for row in batch.reshape(-1, 3)]
    assert len(delivered) == 32
    assert set(delivered) == set(range(32)) - set(dataset.faults)


@pytest.mark.parametrize(
    ("batch_size", "context"),
    [(1, None), (3, None), *(pytest.param(size, "fork", marks=needs_fork) for size in (1, 3)), (1, "spawn")],
)
def test_substitutes_come_from_the_sampler_and_all_losses_are_logged(batch_size, context, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log.jsonl"))
    train, bad = range(0, 60, 2), range(0, 60, 4)
    options = {"num_workers": 2 if context else 0, "multiprocessing_context": context, "max_errors": math.inf}
    sampler = SubsetRandomSampler(train)
    loader = SafeDataLoader(Numbers(60, unreadable=bad), batch_size, sampler=sampler, on_error="replace", **options)
    delivered = []
    with warned():
        for batch in loader:
            assert loader.indices == batch[:, 0].tolist()
            delivered += loader.indices
    assert len(delivered) == len(train)
    assert set(delivered) == set(train) - set(bad)
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert sorted(line["index"] for line in lines) == list(bad)
    assert {"version", "time", "host", "rank", "worker", "epoch", "batch", "action", "check", "file"} <= set(lines[0])


def test_a_collate_that_sorts_and_pops_loses_no_good_sample(workers):
    def collate(samples):
        samples.sort(key=lambda sample: -sample["label"])
        labels = [sample.pop("label") for sample in samples]
        return torch.stack([sample["x"] for sample in samples]), labels

    dataset = Made(8, lambda i: {"x": Numbers(odd=[2])[i], "label": i})
    loader = SafeDataLoader(dataset, 8, collate_fn=collate, on_error="drop", num_workers=workers)
    with warned() as findings:
        ((_, labels),) = loader
    assert labels[::-1] == loader.indices == [0, 1, 3, 4, 5, 6, 7]
    assert [finding.index for finding in findings] == [2]


def test_diagnosis_moves_no_open_file(tmp_path):
    values = np.arange(4000.0)
    values[5] = np.nan
    values.tofile(tmp_path / "values")
    with open(tmp_path / "values", "rb", buffering=64) as file:
        read = functools.cache(lambda: file)

        def value(index):
            read().seek(8 * index)
            return np.frombuffer(read().read(8)).copy()

        with warned():
            np.testing.assert_array_equal(torch.cat(list(SafeDataLoader(Made(4000, value), 4))).flatten(), values)


def test_a_bad_sample_of_a_stream_can_be_dropped(workers):
    batches, _ = epoch(Stream(Numbers(16, odd=[9])), on_error="drop", num_workers=workers)
    assert sorted(number for batch in batches for number in batch) == [*range(9), *range(10, 16)]


def test_rescue_does_not_change_the_order_of_later_epochs():
    def second_epoch(dataset):
        loader = SafeDataLoader(dataset, 1, shuffle=True, generator=torch.Generator().manual_seed(1), mode="warn")
        with warned():
            list(loader)
            dataset.faults = {}
            return numbers_in(loader)

    assert second_epoch(Numbers(unreadable=range(10))) == second_epoch(Numbers())


@pytest.mark.parametrize(("bound", "stops"), [(2, True), (3, False), (0.0, False), (math.inf, False)])
def test_max_errors(bound, stops):
    dataset = Numbers(unreadable=[1, 5, 9])
    if not stops:
        assert len(epoch(dataset, mode="warn", max_errors=bound)[0]) == 6
        return
    with warned():
        assert "3 like: sample 1 (data/1.npy)" in str(error_of(dataset, mode="warn", max_errors=bound))


@pytest.mark.parametrize("policy", ["replace", "drop"])
def test_a_wholly_bad_dataset_stops_at_once(policy, workers):
    with warned():
        error = error_of(Made(100_000, lambda i: 1 / 0), on_error=policy, num_workers=workers)
    assert error.finding.batch <= 3
    assert "ZeroDivisionError" in str(error)


@pytest.mark.parametrize("policy", ["replace", "drop"])
def test_storage_that_vanishes_stops_the_run(policy, tmp_path, workers):
    paths = npy_files(tmp_path / "data", 400)
    loader = SafeDataLoader(Made(400, lambda i: np.load(paths[i])), 8, on_error=policy, num_workers=workers)
    with warned(), pytest.raises(SampleError, match="FileNotFoundError") as caught:
        for number, _ in enumerate(loader):
            if number == 5:
                shutil.rmtree(tmp_path / "data")
    assert caught.value.finding.batch <= 14


@pytest.mark.parametrize("error", [MemoryError(), ImportError("cv2"), OSError(errno.EMFILE, "Too many open files")])
def test_a_fault_of_the_machine_is_never_skipped(error):
    def make(index):
        if index == 2:
            raise error
        return index

    assert isinstance(error_of(Made(8, make), mode="warn"), type(error))


def test_warnings_do_not_flood_and_findings_are_bounded(workers):
    loader = SafeDataLoader(
        Numbers(6000, unreadable=range(0, 6000, 4)), 64, mode="warn", max_errors=0.5, num_workers=workers
    )
    with warned() as findings:
        list(loader)
    assert len(findings) == 6
    assert "1,500 samples replaced" in str(findings[-1])
    assert len(loader.findings) == 1000


@pytest.mark.parametrize("collate", [None, lambda samples: torch.stack(samples)])
@pytest.mark.parametrize("fault", ["odd", "unreadable", "nan"])
def test_a_bad_batch_leaves_no_garbage_that_holds_its_samples(fault, collate):
    dataset, alive = Numbers(200, **{fault: range(5, 200, 24)}), weakref.WeakSet()

    def tracked(index):
        alive.add(sample := dataset[index])
        return sample

    gc.disable()
    try:
        assert warnings_of(Made(200, tracked), batch_size=8, mode="warn", collate_fn=collate)
        assert len(alive) == 0
    finally:
        gc.enable()


def test_a_warning_that_follows_one_of_its_kind_is_one_line():
    with pytest.warns(SafeLoaderWarning) as caught:
        list(SafeDataLoader(Numbers(odd=[1, 9]), 4, mode="warn"))
    first, second = (str(each.message) for each in caught if each.category is SafeLoaderWarning)
    assert "help:" in first
    assert second == "sample 9 has shape [5], but other samples have [3] (mismatch; replaced by sample 8)"


def test_findings_are_issued_when_their_batch_is_delivered():
    loader = SafeDataLoader(Numbers(nan=[5]), 4, num_workers=2)
    batches = iter(loader)
    next(batches)
    assert loader.findings == []
    with warned() as findings:
        next(batches)
    assert findings == loader.findings != []


def test_ignore_switches_one_check_off():
    assert warnings_of(Numbers(nan=[5]), ignore="non-finite") == []


def test_an_unwritable_log_fails_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "missing" / "log.jsonl"))
    with pytest.raises(OSError, match="SAFELOADER_LOG cannot be written"):
        SafeDataLoader(Numbers())
