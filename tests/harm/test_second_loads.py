"""A run that goes on asks its dataset for what DataLoader would ask, and for nothing more."""

import collections
import collections.abc
import functools
import io
import math
import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from examples import Made, Numbers, error_of, npy_files, numbers_in, warned, warnings_of
from safeloader import SafeDataLoader, SampleError, scan, wrap
from safeloader._loader import supervise
from systems import HAS_FORK, needs_fork, needs_replay

SHARED = torch.zeros(3)
FAULTS = {
    "none": lambda x: x,
    "nan": lambda x: x * math.nan,
    "dtype": lambda x: x.double(),
    "range": lambda x: x + 1000,
    "shape": lambda x: x[:2],
    "alias": lambda x: SHARED,
    "raises": lambda x: 1 / 0,
}


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Counts loads in every process. A fork counts too, since a confined child cannot write to the file."""
    path = tmp_path / "loads"
    path.touch()

    def note(what):
        with open(path, "a") as file:
            file.write(f"{what}\n")

    def take():
        counts = collections.Counter(path.read_text().split())
        path.write_text("")
        return counts

    if HAS_FORK:
        fork = os.fork
        monkeypatch.setattr(os, "fork", lambda: note("fork") or fork())
    note.take = take
    return note


@needs_fork
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    fault=st.sampled_from(sorted(FAULTS)),
    bad=st.sets(st.integers(0, 39), min_size=1, max_size=8) | st.just(set(range(4, 40))),
    batch_size=st.sampled_from([1, 2, 5]),
    workers=st.sampled_from([0, 0, 0, 1, 2]),
    policy=st.sampled_from([{}, {"mode": "warn"}, {"on_error": "replace"}, {"on_error": "drop"}]),
    schema=st.sampled_from([None, "float32[3] in 0..99"]),
    collate=st.sampled_from([None, list]),
)
def test_loads_equal_stocks(loads, fault, bad, batch_size, workers, policy, schema, collate):
    if schema and policy.get("on_error"):
        bad = bad - {0, batch_size}  # a reader's first batch, if wholly bad, is the one exception

    run = time.monotonic_ns()

    def counted():
        return {key: count for key, count in loads.take().items() if key.startswith((str(run), "fork"))}

    def make(index):
        loads(f"{run}:{index}")
        sample = torch.full((3,), float(index))
        return FAULTS[fault](sample) if index in bad else sample

    common = {"batch_size": batch_size, "num_workers": workers, "collate_fn": collate}
    loads.take()
    try:
        list(DataLoader(Made(40, make), **common))
        stock = counted()
    except (RuntimeError, ZeroDivisionError):
        return
    try:
        with warned():
            list(SafeDataLoader(Made(40, make), schema=schema, max_errors=math.inf, **common, **policy))
    except SampleError:
        assert schema and not policy
        return
    assert counted() == stock


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("fault", ["odd", "unreadable"])
def test_a_replaced_sample_costs_no_load(loads, fault, batch_size, workers):
    dataset = Numbers(40, **{fault: [9, 20, 21, 22, 23]})
    counted = Made(40, lambda i: loads(i) or dataset[i])
    assert warnings_of(counted, batch_size=batch_size, schema="3", on_error="replace", num_workers=workers)
    assert loads.take() == collections.Counter([*map(str, range(40)), *["fork"] * workers])


def test_an_error_that_the_loop_never_reaches_is_not_replayed(loads):
    batches = iter(SafeDataLoader(Numbers(odd=[5]), 4, num_workers=1))
    next(batches)
    time.sleep(0.5)
    began = batches._workers[0]
    del batches
    assert (loads.take(), began.exitcode) == ({"fork": 1}, 0)


def test_a_stall_is_not_replayed_and_names_its_file(loads, tmp_path, monkeypatch):
    monkeypatch.setattr(supervise, "STALL_SECONDS", 0.5)
    paths = npy_files(tmp_path, 12)
    dataset = Made(12, lambda i: (np.load(paths[i]), time.sleep(1.5 * (i == 6)))[0])
    (finding,) = warnings_of(dataset, num_workers=1)
    assert (finding.check, finding.file, loads.take()) == ("worker-stalled", str(paths[6]), {"fork": 1})


@needs_replay
def test_an_append_only_cache_stays_right(tmp_path):
    places = {}
    with open(tmp_path / "cache", "a+b", buffering=0) as cache:

        def cached(index):
            if index not in places:
                places[index] = 64 * len(places)
                cache.write(np.full(16, index, np.float32).tobytes())
            row = np.frombuffer(os.pread(cache.fileno(), 64, places[index]), np.float32).copy()
            return row.astype(np.float64) if index == 9 else row

        for replay in (None, True):
            with warned() as findings:
                rows = torch.cat(list(SafeDataLoader(Made(64, cached), 4, replay=replay)))
            assert (rows[:, 0].tolist(), findings[0].index) == (list(range(64)), 9)
            places.clear()
            cache.truncate(0)


def test_one_bad_sample_gives_one_finding():
    rows = [{f"c{column}": math.nan if row == 1 else 1.0 for column in range(40)} for row in range(8)]
    (finding,) = warnings_of(rows)
    assert finding.details[-1] == "and 36 more of its fields are bad"
    assert [each.index for each in scan(rows, progress=False, num_workers=0).findings] == [1]


def test_a_replacement_never_draws_from_the_users_generator(monkeypatch):
    def epochs(dataset):
        loader = SafeDataLoader(dataset, 1, shuffle=True, generator=torch.Generator().manual_seed(0), mode="warn")
        with warned():
            return [numbers_in(loader) for _ in range(2)], torch.rand(1)

    monkeypatch.delattr(os, "fork", raising=False)
    torch.manual_seed(0)
    (first, second), after = epochs(Made(8, lambda i: torch.rand(1) * 0 + i))
    failures = [OSError("busy")]

    def fails_once(index):
        sample = torch.rand(1) * 0 + index
        if failures:
            raise failures.pop()
        return sample

    torch.manual_seed(0)
    (ours_first, ours_second), ours_after = epochs(Made(8, fails_once))
    assert (ours_first[1:], ours_second, ours_after) == (first[1:], second, after)


def test_a_sampler_that_cannot_be_copied_is_not_drawn_from():
    loader = SafeDataLoader(Numbers(unreadable=[0]), 1, sampler=(index for index in range(4)), on_error="replace")
    with warned() as findings:
        assert numbers_in(loader) == [[1], [2], [3]]
    assert findings[0].action == "dropped"


def test_a_tie_in_the_first_batch_is_settled_by_further_samples():
    assert [each.index for each in warnings_of(Numbers(odd=[0]), batch_size=2, on_error="drop")] == [0]


class Resumable(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 8:
            self.at += 1
            yield torch.full((2 if self.at <= 2 else 3,), self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnIterator(Resumable):
    def __iter__(self):
        return self

    def __next__(self):
        return next(super().__iter__())


@pytest.mark.parametrize("stop", [1, 2, 3, 5])
@pytest.mark.parametrize("stream", [Resumable, OwnIterator])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_ahead_survives_a_state_dict(stream, stop, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (wrap(stateful(stream(), 1, num_workers=workers), schema="3", on_error="replace") for _ in "12")
    with warned():
        batches = iter(first)
        seen = [next(batches) for _ in range(stop)]
        second.load_state_dict(first.state_dict())
        assert numbers_in([*seen, *second]) == [[2], [2], *([number] for number in range(2, 8))]


class Video(collections.abc.Sequence):
    def __init__(self, decoded, frames, value=0.0):
        self.decoded, self.frames, self.value = decoded, frames, value

    def __len__(self):
        return self.frames

    def __getitem__(self, frame):
        if frame >= self.frames:
            raise IndexError
        self.decoded.append(frame)
        return np.full(3, self.value, np.float32)


@pytest.mark.parametrize("collate", [None, list, lambda videos: np.stack([video[0] for video in videos])])
@pytest.mark.parametrize("mode", ["strict", "warn"])
def test_a_lazy_sequence_is_read_as_far_as_the_collate_reads_it(collate, mode):
    ours, stock = [], []
    list(DataLoader([Video(stock, 100) for _ in range(8)], 4, collate_fn=collate))
    list(SafeDataLoader([Video(ours, 100) for _ in range(8)], 4, collate_fn=collate, mode=mode))
    assert ours == stock


def test_with_no_replay_the_neighbours_of_an_odd_lazy_sample_are_not_blamed():
    videos = [Video([], 3 + (i == 6)) for i in range(12)]
    assert error_of(videos, replay=False).index is None
    assert [each.index for each in warnings_of(videos, batch_size=4, mode="warn")] == [6]


@needs_replay
def test_a_lazy_sample_that_spoils_its_batch_is_still_named():
    assert error_of([Video([], 3 + (i == 6)) for i in range(12)]).index == 6
    assert [each.index for each in warnings_of([Video([], 3, math.nan if i == 6 else 0) for i in range(12)])] == [6]


def test_an_npz_file_is_read_only_where_the_collate_or_the_schema_asks():
    np.savez(packed := io.BytesIO(), x=np.zeros(3, "f4"), meta=np.array([{"a": 1}], dtype=object))
    archives = [np.load(io.BytesIO(packed.getvalue())) for _ in range(8)]
    collate = functools.partial(lambda key, rows: np.stack([row[key] for row in rows]), "x")
    assert warnings_of(archives, collate_fn=collate, schema={"x": "3"}) == []
    assert error_of(archives, collate_fn=collate, schema={"x": "4"}).finding.check == "schema"


def test_a_cached_array_that_neighbours_share_is_no_alarm_and_needs_no_probe(loads):
    clips = [torch.rand(30, 4) for _ in range(3)]
    assert warnings_of(Made(300, lambda i: clips[i // 100]), batch_size=8) == []
    assert [each.check for each in warnings_of(Made(300, lambda i: clips[0]), batch_size=8)] == ["same-object"]
    assert not loads.take()


@pytest.mark.parametrize("how", ["spawn", "cuda", "no /proc", "replay=False", "SAFELOADER_REPLAY=0"])
def test_where_it_must_not_fork_the_file_comes_from_the_one_load(how, loads, tmp_path, monkeypatch):
    paths = npy_files(tmp_path)
    np.save(paths[13], np.zeros(5, np.float32))
    if how == "spawn":
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    elif how == "cuda":
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    elif how == "no /proc":
        monkeypatch.setattr(os.path, "isdir", lambda path: False)
    elif how == "SAFELOADER_REPLAY=0":
        monkeypatch.setenv("SAFELOADER_REPLAY", "0")
    error = error_of(Made(24, lambda i: loads(i) or np.load(paths[i])), replay=False if "False" in how else None)
    assert (error.index, error.file, error.finding.evidence) == (13, str(paths[13]), "opened")
    assert loads.take() == collections.Counter(map(str, range(16)))


def test_a_bad_value_for_replay_names_the_good_ones(monkeypatch):
    with pytest.raises(ValueError, match="True, False or None"):
        SafeDataLoader(Numbers(), replay="always")
    monkeypatch.setenv("SAFELOADER_REPLAY", "maybe")
    with pytest.raises(ValueError, match="SAFELOADER_REPLAY is 'maybe', but must be one of '1'"):
        SafeDataLoader(Numbers())


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_a_replacement_is_not_the_tensor_that_the_loop_has_changed(batch_size):
    dataset = Made(8, lambda i: torch.full((2,), 255.0) if i != 2 else 1 / 0)
    loader = SafeDataLoader(dataset, batch_size, collate_fn=batch_size and list, on_error="replace")
    with warned():
        seen = [float(x.div_(255)[0]) for batch in loader for x in (batch if batch_size else [batch])]
    assert seen == [1] * 8


def test_the_copy_of_a_sampler_cannot_reshuffle_the_dataset():
    class Reshuffling(torch.utils.data.SequentialSampler):
        def __iter__(self):
            self.data_source.reshuffle()
            return super().__iter__()

    shuffles, dataset = [], Numbers(4, unreadable=[0])
    dataset.reshuffle = lambda: shuffles.append(1)
    assert warnings_of(dataset, batch_size=1, sampler=Reshuffling(dataset), on_error="replace")
    assert shuffles == [1]


def test_a_memory_map_is_not_read_where_the_collate_does_not_read_it(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(8, 1000))
    rows[5, 900] = np.nan
    assert warnings_of(rows, collate_fn=lambda rows: (np.stack([row[:10] for row in rows]), None, object())) == []


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


@pytest.mark.parametrize("sample", [ReadOnly(x=1), memoryview(np.zeros((2, 3))), range(10**12)])
def test_unusual_containers_pass(sample):
    assert warnings_of([sample] * 8, collate_fn=list, mode="warn") == []
