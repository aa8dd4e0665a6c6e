"""A load that fails with a transient error is tried again."""

import collections
import errno
import types

import pytest

from examples import Numbers, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, exclude, scan
from safeloader._workers import attempts


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(attempts, "FIRST_PAUSE", 0.001)


class Flaky(Numbers):
    def __init__(self, error, failures=2, flaky=(9,)):
        super().__init__()
        self.error, self.failures, self.flaky, self.loads = error, failures, flaky, collections.Counter()

    def __getitem__(self, index):
        self.loads[index] += 1
        if index in self.flaky and self.loads[index] <= self.failures:
            raise self.error
        return super().__getitem__(index)


class FlakyInBulk(Flaky):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


EIO = OSError(errno.EIO, "Input/output error", "data/9.npy")


@pytest.mark.parametrize("cls", [Flaky, FlakyInBulk])
@pytest.mark.parametrize(
    "error", [TimeoutError(), ConnectionResetError(), EIO, OSError(errno.ESTALE, "stale")], ids=repr
)
def test_a_load_that_then_succeeds_is_no_bad_sample(error, cls, workers):
    loader = SafeDataLoader(cls(error), 4, num_workers=workers, retries=2, max_errors=0)
    with warned() as findings:
        assert [number for batch in numbers_in(loader) for number in batch] == list(range(24))
    assert [(each.check, each.level, each.index) for each in findings] == [
        ("retried", "warning", 9 if cls is Flaky else None)
    ]
    assert "2 failed attempts" in findings[0].problem


@pytest.mark.parametrize(
    ("error", "retries", "loads"),
    [(EIO, None, 1), (EIO, 1, 2), (FileNotFoundError(2, "gone"), 5, 1), (OSError("image file is truncated"), 5, 1)],
)
def test_what_is_not_tried_again(error, retries, loads):
    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader(dataset := Flaky(error), 4, retries=retries, replay=False))
    assert (caught.value.index, dataset.loads[9], "tried 2 times" in str(caught.value)) == (9, loads, loads == 2)


def test_the_pause_grows(monkeypatch):
    slept = []
    monkeypatch.setattr(attempts, "FIRST_PAUSE", 10)
    monkeypatch.setattr(attempts, "_TICK", 100)
    monkeypatch.setattr(attempts, "time", types.SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    with warned():
        list(SafeDataLoader(Flaky(EIO, 4), 4, retries=4))
    assert slept == [10, 20, 30, 30]


def test_a_pause_is_not_taken_for_a_hang(monkeypatch):
    monkeypatch.setattr(attempts, "FIRST_PAUSE", 1.5)
    loader = SafeDataLoader(Flaky(EIO, 1), 4, num_workers=1, retries=1, timeout=1, on_error="drop")
    with warned():
        assert sum(map(len, loader)) == 24


def test_many_are_counted():
    with warned() as findings:
        list(SafeDataLoader(Flaky(EIO, 1, range(24)), 4, retries=1))
    assert (len(findings), findings[-1].details) == (6, ("24 retried",))


def test_scan(workers):
    report = scan(dataset := Flaky(EIO, 1, (3, 9)), retries=1, num_workers=workers, progress=False)
    assert [(each.check, each.problem[:7]) for each in report.findings] == [("retried", "2 loads")]
    assert (report.bad_indices, len(exclude(dataset, report))) == ([], 24)


@pytest.mark.parametrize("retries", [-1, 1.5, True, "3"])
def test_a_bad_number(retries):
    with pytest.raises(ValueError, match="retries is"):
        SafeDataLoader(Numbers(), retries=retries)


def test_each_sample_of_a_bulk_load_has_its_own_retries():
    with warned():
        assert sum(map(len, SafeDataLoader(FlakyInBulk(EIO, 1, (8, 9, 10, 11)), 4, retries=1))) == 24
