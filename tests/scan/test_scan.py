import collections
import math
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, default_collate

import safeloader
from examples import Made, Numbers, Stream, from_an_open_zip, npy_files
from safeloader import SafeDataLoader, Schema
from safeloader._scan import positions, progress
from systems import needs_fork, needs_replay, needs_signals


def scan(target, **options):
    return safeloader.scan(target, **{"progress": False, **options})


def found(report):
    return [(finding.check, finding.index) for finding in report.findings]


def test_pieces_that_are_joined_into_one_task_keep_their_indices(workers):
    bad = range(7, 3000, 271)
    report = scan(Numbers(3000, unreadable=bad, crash=[1500] if workers else []), num_workers=workers, replay=False)
    assert (report.scanned, report.bad_indices) == (3000, sorted([*bad, *[1500] * bool(workers)]))


@needs_replay
def test_one_pass_finds_every_kind_and_names_every_file(tmp_path, workers):
    paths = npy_files(tmp_path, 400)
    for index in range(5, 400, 20):
        paths[index].write_bytes(b"")
        np.save(paths[index + 1], np.zeros((1, 4, 4), np.float32))
        np.save(paths[index + 2], np.full((3, 4, 4), np.nan, np.float32))
    report = scan(Made(400, lambda i: (np.load(paths[i]), i % 3)), num_workers=workers)
    assert report.bad_indices == [index for index in range(400) if index % 20 in (5, 6, 7)]
    assert all(finding.file == str(paths[finding.index]) for finding in report.findings)
    assert collections.Counter(check for check, _ in found(report)) == {"load": 20, "mismatch": 20, "non-finite": 20}
    assert report.schema == Schema(("float32[3, 4, 4]", int))
    assert str(report).count("20 samples: ") == 3
    assert not report.partial


def test_good_samples_are_loaded_once():
    loads = collections.Counter()
    report = scan(Made(5000, lambda i: loads.update([i]) or torch.zeros(2)), num_workers=0)
    assert (report.findings, report.scanned, len(loads), loads.total()) == ([], 5000, 5000, 5000)


@needs_fork
def test_it_goes_on_past_crashes_and_hangs_and_leaves_no_process():
    def make(index):
        time.sleep(600 * (index == 150))
        return sys.exit(1) if index == 7 else crashing[index]

    crashing, before = Numbers(300, crash=[0, 1, 200, 299], odd=[202]), psutil.Process().children()
    report = scan(Made(300, make), timeout=1)
    died = [("worker-died", index) for index in (0, 1, 7, 200, 299)]
    assert sorted(found(report)) == [("mismatch", 202), *died, ("worker-stalled", 150)]
    assert report.scanned == 300
    assert psutil.Process().children() == before


class Bulk(Numbers):
    def __getitems__(self, keys):
        return [Numbers.__getitem__(self, key) for key in keys]

    def __getitem__(self, key):
        raise NotImplementedError


@needs_fork
def test_getitems_is_honoured_and_searched():
    report = scan(DataLoader(Bulk(200, crash=[77], unreadable=[5], odd=[9]), 16))
    assert found(report) == [("load", 5), ("mismatch", 9), ("worker-died", 77)]


def test_a_loader_gives_its_sampler_schema_and_ignore():
    dataset = Numbers(40, unreadable=[3], nan=[4])
    sampler = SubsetRandomSampler(range(0, 40, 2), torch.Generator())
    state = sampler.generator.get_state()
    report = scan(SafeDataLoader(dataset, 4, sampler=sampler, ignore="non-finite"))
    assert (report.findings, report.scanned) == ([], 20)
    assert torch.equal(sampler.generator.get_state(), state)
    assert found(scan(SafeDataLoader(Numbers(40), 4, schema="3 in 0..38"))) == [("schema", 39)]


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Numbers(odd=[3]), 4, collate_fn=pad),
        DataLoader(Numbers(nan=[3]), 4, collate_fn=lambda samples: pad(samples).nan_to_num()),
        DataLoader([1, None, 2], 2, collate_fn=lambda samples: [each for each in samples if each]),
        DataLoader(Numbers(odd=[3, 4]), batch_sampler=[[0, 1, 2], [3, 4], [5, 6]]),
        DataLoader(Numbers(odd=[3]), None),
        DataLoader(Numbers(odd=range(8)), 1),
        DataLoader(torch.rand(10, 2), None, sampler=[[0, 1, 2], [3, 4, 5], [6]]),
        DataLoader(Numbers(25), 4, drop_last=True, collate_fn=lambda samples: torch.stack(samples).view(4, 3)),
        DataLoader({"a": 1, "b": 2}, 2, sampler=["a", "b"]),
        DataLoader([], 2),
        DataLoader([torch.zeros(300 - i) for i in range(299)], 8, collate_fn=torch.nn.utils.rnn.pack_sequence),
    ],
)
def test_right_loaders_have_no_findings(loader):
    assert scan(loader).findings == []


def test_what_breaks_a_custom_collate_or_batch_is_found():
    stacking = DataLoader(Numbers(300, odd=[0, 170]), 8, collate_fn=lambda samples: default_collate(samples))
    assert scan(stacking).bad_indices == [0, 170]
    buckets = Made(64, lambda i: torch.zeros(99 if i == 50 else 1 + i // 8))
    assert scan(DataLoader(buckets, batch_sampler=torch.arange(64).view(8, 8).tolist())).bad_indices == [50]


@pytest.mark.parametrize("odd", [range(12), range(700, 900), range(8, 13)])
def test_adjacent_bad_samples_under_a_collate_that_pads_and_filters(odd, workers):
    dataset = Made(2000, lambda i: None if i % 7 == 6 else torch.zeros(1 + i % 9, 5 if i in odd else 4))
    loader = DataLoader(dataset, 8, collate_fn=lambda samples: pad([each for each in samples if each is not None]))
    assert scan(loader, num_workers=workers).bad_indices == [index for index in odd if index % 7 != 6]


def without_none(samples):
    return default_collate([each for each in samples if each is not None])


@pytest.mark.parametrize(
    ("holes", "options", "bad"),
    [
        ([3, 40], {"batch_size": 4}, [40]),
        ([8, 9, 10, 11], {"batch_size": 4}, [8, 9, 10, 11]),
        ([7, 20], {"batch_size": 1, "shuffle": True}, [7, 20]),
        ([9, 10, 11, 12], {"batch_size": 4}, []),
        ([8, 9, 10, 11, 40], {"batch_size": 4, "shuffle": True}, []),
        ([40], {"batch_size": 4, "drop_last": True}, []),
    ],
)
def test_a_batch_of_nothing_but_none_is_found_if_the_loader_surely_makes_it(holes, options, bad):
    dataset = Made(41, lambda i: None if i in holes else torch.zeros(3))
    report = scan(DataLoader(dataset, collate_fn=without_none, **options))
    assert [finding.index for finding in report.findings] == bad


def test_none_is_not_blamed_for_what_is_left_of_a_batch_with_a_bad_sample():
    dataset = Made(40, lambda i: None if i == 8 else torch.full((3,), i))
    loader = DataLoader(dataset, 2, collate_fn=without_none)
    assert scan(loader, validate=lambda x: x is None or x[0] != 9).bad_indices == [9]


def test_only_the_long_samples_that_overflow_a_collate_are_blamed():
    lengths = {1: 13, 2: 12, 3: 14, 90: 6, 150: 9}
    dataset = Made(200, lambda i: torch.zeros(lengths.get(i, 4)))
    loader = DataLoader(dataset, 8, collate_fn=lambda batch: [torch.zeros(10 - len(sample)) for sample in batch])
    assert scan(loader).bad_indices == [1, 2, 3]


def test_a_sample_that_a_collate_refuses_on_its_own():
    def collate(samples):
        assert max(samples) < 500
        return samples

    assert scan(
        DataLoader([i * (1000 if i in (3, 250) else 1) for i in range(300)], 8, collate_fn=collate)
    ).bad_indices == [3, 250]


def test_several_datasets_at_once_are_refused():
    with pytest.raises(TypeError, match="tuple of several"):
        scan((Numbers(), Numbers()))


def test_a_variable_axis_blames_no_sample_and_is_not_remembered(monkeypatch):
    monkeypatch.setattr(positions, "_ROOM", 1000)
    dataset = Made(9000, lambda i: np.zeros((3 if i != 8000 else 1, 1 + i * 7 % 40), np.float32))
    report = scan(dataset)
    assert (report.bad_indices, report.schema) == ([8000], Schema("float32[3, _]"))
    assert "varies from sample to sample" in report.notes[0]
    assert found(scan(DataLoader(dataset, 4))) == [("mismatch", None), ("mismatch", 8000)]


@needs_replay
def test_a_length_that_is_too_long():
    table = torch.rand(300, 2)
    assert "should return 300" in str(scan(Made(340, table.__getitem__)))


def test_it_stops_when_the_first_hundred_fail_alike(workers):
    for report in (scan(Made(10**6, lambda i: 1 / 0), num_workers=workers), scan(Numbers(10**6), schema="4")):
        assert (report.partial, report.scanned) == (True, 100)
        assert "all fail alike" in str(report)
    assert not scan(Numbers(5000, unreadable=range(150)), num_workers=workers).partial


def test_a_missing_package_blames_no_sample():
    report = scan(Made(500, lambda i: __import__("no_such_package")))
    assert (report.partial, report.bad_indices) == (True, [])
    assert "no_such_package" in str(report)


def test_limit():
    report = scan(Numbers(1000, odd=[5, 900]), limit=200)
    assert (report.bad_indices, report.scanned, report.partial) == ([5], 200, True)
    assert scan(Stream(Numbers(10**9)), limit=300).scanned == 300


@needs_signals
def test_ctrl_c_keeps_a_partial_report(workers):
    dataset = Made(10**6, lambda i: time.sleep(0.001) or 1 / i)
    threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    report = scan(dataset, num_workers=workers)
    assert (report.partial, report.bad_indices) == (True, [0])
    assert "interrupted" in str(report)


def test_a_stream_is_read_to_its_first_exception(workers):
    report = scan(Stream(Numbers(300, odd=[20], unreadable=[200])), num_workers=min(workers, 1))
    assert [(each.check, each.position) for each in report.findings] == [("mismatch", 20), ("load", 200)]
    assert report.bad_indices == []


@needs_replay
def test_an_in_place_transform(tmp_path, workers):
    store = np.lib.format.open_memmap(tmp_path / "data.npy", "w+", np.float32, (50, 4))
    store[:] = 1

    def halve(index):
        row = dataset.store[index]
        row /= 2
        return row

    dataset = Made(50, halve)
    dataset.store = store
    assert found(scan(dataset, num_workers=workers)) == [("in-place", None)]
    assert dataset.store is store
    assert (np.load(tmp_path / "data.npy") == 1).all()
    dataset.make = lambda index: dataset.store[index] * np.random.rand()
    assert scan(dataset).findings == []


def test_workers_do_not_share_an_open_file(tmp_path):
    with from_an_open_zip(tmp_path, 500) as dataset:
        assert scan(dataset, num_workers=2).findings == []


def test_spawned_workers_and_a_dataset_that_cannot_reach_them():
    options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": "spawn"}
    assert scan(DataLoader(Numbers(crash=[3]), **options), source=lambda i: f"{i}.wav").findings[0].file == "3.wav"
    report = scan(DataLoader(Made(9, lambda i: 1 / i), **options))
    assert report.bad_indices == [0]
    assert "in-process" in str(report)


@needs_replay
def test_an_in_place_transform_in_a_dataset_that_cannot_reach_a_worker():
    dataset = Made(9, lambda i: dataset.store[i].div_(2))
    dataset.store = torch.ones(9, 4)
    report = scan(DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn"))
    assert "in-process" in str(report)
    assert found(report) == [("in-place", None)]


def test_the_random_state_is_kept():
    state = torch.get_rng_state()
    scan(DataLoader(Made(9, lambda i: torch.rand(1)), shuffle=True), num_workers=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_progress_lines_and_the_summary(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    safeloader.scan(Numbers(500, unreadable=[1]))
    printed = capsys.readouterr()
    assert "500 of 500 samples" in printed.err
    assert "0:00:00 left, 1 bad" in printed.err
    assert "schema='float32[3]'" in printed.out
    assert "safeloader.exclude(" in printed.out


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    safeloader.scan(Numbers())
    assert "\rscan:   0%" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"limit": 0}, {"num_workers": -1}, {"timeout": math.nan}, {"ignore": "nan"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        scan(Numbers(), **options)


class Counted(int):
    """A word's number, which counts how often its type is asked for."""

    looks = 0

    @property
    def __class__(self):
        Counted.looks += 1
        return Counted


@pytest.mark.parametrize("compared", [False, True])
def test_a_vocabulary_that_samples_refer_to_is_not_read_for_each(compared):
    vocabulary = {f"word {number}": Counted(number) for number in range(2000)}

    def make(index):
        return {"x": torch.full((3,), math.nan if index == 7 else index / 2), "vocabulary": vocabulary}

    loader = DataLoader(Made(200, make), 8, collate_fn=lambda samples: torch.stack([each["x"] for each in samples]))
    Counted.looks = 0
    against = Made(3, lambda i: make(199 + i)) if compared else None
    against = against and DataLoader(against, collate_fn=len)
    report = scan(loader, num_workers=0, replay=False, against=against)
    assert report.bad_indices == ([7, 199] if compared else [7])
    assert Counted.looks < 40 * len(vocabulary)


def test_a_long_list_that_a_schema_describes_is_checked_under_a_custom_collate():
    dataset = Made(40, lambda i: {"points": [[0.5, 9.0 if i == 21 else 0.5]] * 600})
    assert scan(DataLoader(dataset, 8, collate_fn=len), schema={"points": "[N, 2] in 0..1"}).bad_indices == [21]


@pytest.mark.parametrize("hidden", [math.nan, -9999.0])
def test_masked_values_are_not_looked_at(hidden):
    def make(index):
        values = [index / 100, hidden if index == 30 else 0.5, math.nan if index == 60 else 1.0]
        return np.ma.array(values, mask=[False, index == 30, False])

    report = scan(Made(100, make))
    assert (found(report), [line for line in report.remarks if "slowest" not in line]) == ([("non-finite", 60)], [])
