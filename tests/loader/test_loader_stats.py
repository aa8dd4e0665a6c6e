"""`loader.stats`. A sleep takes at least its time, so real times are only held to lower bounds."""

import copy
import time

import pytest
from torch.utils.data import DataLoader, Dataset

from safeloader import SafeDataLoader, wrap
from safeloader._loader import stats


class Clock(Dataset):
    """A dataset in which each load takes one second, on a clock of its own."""

    now = 0.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.now += 1
        return index


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stats, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def start_slowly(worker):
    time.sleep(0.1)


@pytest.mark.parametrize("mode", ["strict", "warn", "off"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_each_epoch_is_split_into_waiting_and_working(clock, mode, is_wrapped):
    loader = wrap(DataLoader(clock, 2), mode=mode) if is_wrapped else SafeDataLoader(clock, 2, mode=mode)
    assert repr(loader.stats) == "0 batches"
    for _ in range(2):
        so_far = []
        for _ in loader:
            so_far.append(loader.stats)
            clock.now += 6
        clock.now += 100
        assert [each.batches for each in so_far] == [1, 2, 3]
        assert (loader.stats.waiting, loader.stats.working) == (6, 18)
    assert repr(loader.stats) == "3 batches: 6.0 s waiting (25%), 18.0 s working"


def test_time_before_the_first_batch_and_after_the_end_is_not_work(clock):
    loader = SafeDataLoader(clock, 2)
    batches = iter(loader)
    clock.now += 100
    list(batches)
    clock.now += 100
    assert next(batches, None) is None
    assert (loader.stats.waiting, loader.stats.working) == (6, 0)


def test_a_look_from_inside_an_epoch_does_not_take_its_place():
    loader = SafeDataLoader(range(6), 2)
    for _ in loader:
        next(iter(loader))
    assert loader.stats.batches == 3


@pytest.mark.parametrize("mode", ["strict", "off"])
def test_the_start_of_workers_is_waiting(mode):
    loader = SafeDataLoader(range(6), 2, num_workers=1, worker_init_fn=start_slowly, persistent_workers=True, mode=mode)
    list(loader)
    assert loader.stats.waiting >= 0.1
    list(loader)
    assert loader.stats.batches == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_trainers_copy_counts_for_the_loader(workers):
    loader = SafeDataLoader(range(6), 2)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    rebuilt = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn, **options)
    for _ in range(2):
        list(rebuilt)
        assert loader.stats.batches == 3
    assert copy.copy(loader).stats.batches == 0


@pytest.mark.parametrize("mode", ["strict", "off"])
def test_a_loader_with_its_own_state_is_timed(mode):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = wrap(stateful.StatefulDataLoader(range(6), 2), mode=mode)
    list(loader)
    assert loader.stats.batches == 3


def test_a_programs_own_stats_stay():
    class WithStats(DataLoader):
        def stats(self):
            return "mine"

    loader = SafeDataLoader(range(6), 2)
    loader.stats = {"mean": 0.5}
    assert len(list(loader)) == 3
    assert loader.stats == {"mean": 0.5}
    assert wrap(WithStats(range(6))).stats() == "mine"
