import functools
import io
import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from examples import Made, npy_files
from safeloader import SafeDataLoader, profile, wrap
from safeloader._core import history
from safeloader._profile.rates import Rate, Trial, advice_on_workers
from systems import needs_fork, needs_signals


def wait(seconds):
    time.sleep(seconds)


class Deskew:
    def __call__(self, page):
        wait(0.012)
        return page


class Pages(Dataset):
    def __init__(self, *transforms):
        self.transforms = transforms

    def __len__(self):
        return 1000

    def fetch_page(self, index):
        wait(0.005)
        return torch.full((3,), float(index))

    def __getitem__(self, index):
        page = self.fetch_page(index)
        for transform in self.transforms:
            page = transform(page)
        return page


def pad_batch(pages):
    wait(0.006)
    return torch.stack(pages)


class Stream(IterableDataset):
    def __iter__(self):
        for number in range(5):
            wait(0.004)
            yield number


def in_another_thread(loader, seconds):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(profile, loader, seconds).result()


@pytest.mark.parametrize(("make", "run"), [(SafeDataLoader, profile), (DataLoader, in_another_thread)])
def test_a_transform_a_read_and_a_collate_get_their_names_and_shares(make, run):
    result = run(make(Pages(Deskew()), 2, collate_fn=pad_batch), seconds=2)
    assert sum(result.stages.values()) == pytest.approx(1)
    for name, share in {"Deskew": 0.6, "Pages.fetch_page": 0.25, "pad_batch": 0.15}.items():
        assert result.stages[name] == pytest.approx(share, abs=0.13)
    assert result.rates[0] <= 51
    headline, largest, *_ = repr(result).splitlines()
    assert "samples/s with 0 workers. One sample takes" in headline
    assert largest.split()[1:] == ["Deskew", f"test_profile.py:{Deskew.__call__.__code__.co_firstlineno + 1}"]


@pytest.mark.parametrize("run", [profile, in_another_thread])
def test_an_operator_that_holds_the_gil_is_not_credited_to_the_next_transform(run):
    class Power:
        def __call__(self, page):
            return 7 ** (200_000 + len(page))

    class Next(nn.Module):
        def forward(self, number):
            return 0

    stages = run(DataLoader(Pages(Power(), Next())), seconds=1.5).stages
    assert stages["Power"] > 0.3
    assert stages.get("Next", 0) < 0.1


def test_our_checks_and_a_rule_are_stages():
    def is_sharp(sample):
        wait(0.0002)

    stages = profile(SafeDataLoader(Made(99, lambda i: torch.ones(9)), validate=is_sharp), seconds=1).stages
    assert {"safeloader", "is_sharp"} <= set(stages)


def test_the_slowest_sample_has_its_own_file_and_no_shared_one(tmp_path):
    paths = [str(path) for path in npy_files(tmp_path, 8)]

    def load(index):
        np.load(paths[0])
        wait(0.06 * (index == 3))
        return np.load(paths[index])

    result = profile(DataLoader(Made(8, load), 2), seconds=1.5)
    assert (result.slowest[0].index, result.slowest[0].files) == (3, (paths[3],))
    assert "slow: sample 3 took" in str(result)


def test_nothing_is_changed(tmp_path, monkeypatch, caplog, workers):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    caplog.set_level(logging.INFO, "safeloader")

    def run(profiles):
        torch.manual_seed(0)
        random.seed(0)
        dataset = Made(12, lambda i: torch.rand(2) + random.random())
        loader = SafeDataLoader(dataset, 3, True, num_workers=workers, persistent_workers=workers > 0)
        epoch = iter(loader)
        batches = [next(epoch)]

        def state():
            children = set(multiprocessing.active_children())
            recorded = history.yielded, history.ended, history.newest().serial, list(history.live)
            counted = loader.stats.batches, loader.stats.waiting
            return loader.state_dict(), loader.indices, counted, recorded, children

        if profiles:
            before = state()
            assert profile(loader, seconds=0.7).stages
            assert state() == before
        return torch.cat([*batches, *epoch, *loader])

    assert torch.equal(run(True), run(False))
    loader = SafeDataLoader(Made(8, lambda i: torch.ones(2) * (1 // (i != 2))), 2, on_error="replace", max_errors=1.0)
    assert "sample 2 failed to load: ZeroDivisionError" in str(profile(loader, seconds=0.5))
    assert (loader.findings, caplog.records, (tmp_path / "log").read_text()) == ([], [], "")


@pytest.mark.parametrize(("run", "seconds"), [(profile, 1000), (in_another_thread, 0.01)])
def test_a_sample_that_never_loads_is_interrupted_and_named(run, seconds):
    def hang(index):
        while True:
            time.sleep(seconds)

    result = run(DataLoader(Made(4, hang)), seconds=0.2)
    assert next(iter(result.stages)) == "hang"
    assert "sample 0 was still loading" in str(result)


@needs_signals
def test_python_code_is_not_credited_to_the_next_call_that_releases_the_gil():
    def spin(index):
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass
        return index

    assert profile(DataLoader(Made(99, spin)), seconds=1.5).stages["spin"] > 0.6


@needs_signals
def test_a_load_that_sets_an_alarm_of_its_own_is_sampled():
    def limited(index):
        signal.alarm(500)
        wait(0.002)
        signal.alarm(0)
        return torch.ones(1)

    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        stages = profile(DataLoader(Made(99, limited), 3, collate_fn=pad_batch), seconds=0.8).stages
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
    assert min(stages["limited"], stages["pad_batch"]) > 0.2
    assert signal.getsignal(signal.SIGPROF) == signal.SIG_DFL


def test_each_lambda_is_a_stage():
    transforms = (
        lambda page: wait(0.005) or page,
        lambda page: wait(0.005) or page,
    )
    stages = profile(DataLoader(Pages(*transforms)), seconds=0.5).stages
    assert {f"<lambda>:{transform.__code__.co_firstlineno}" for transform in transforms} <= set(stages)


@needs_fork
def test_workers_do_not_inherit_what_a_load_in_this_process_has_opened():
    class OpensOnFirstUse(Pages):
        opened_in = None

        def __getitem__(self, index):
            self.opened_in = self.opened_in or os.getpid()
            assert self.opened_in == os.getpid()
            return index

    result = profile(DataLoader(OpensOnFirstUse()), seconds=1.5)
    assert 2 in result.rates
    assert "failed" not in str(result)


def test_figures_that_come_from_a_cache_are_noted():
    load = functools.cache(lambda index: wait(0.005) or index)
    assert "the first load of a sample took" in str(profile(DataLoader(Made(8, load)), seconds=0.6))


def test_a_subclass_that_does_work_of_its_own_is_noted():
    class OnDevice(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    assert "OnDevice.__iter__ does itself was not measured" in str(profile(OnDevice([1, 2]), seconds=0.1))
    assert "not measured" not in str(profile(SafeDataLoader([1, 2]), seconds=0.1))


@needs_fork
def test_batches_that_have_queued_up_do_not_raise_the_rate_of_a_short_trial():
    trial = Trial(None, workers=1, on_batch=None)
    trial._arrivals = [3, 3.001, 3.002, 4, 5, 6, 7]  # One is loaded in each second, and the loop comes late.
    assert trial.rate(samples_per_batch=1).steady == pytest.approx(1, rel=0.01)


@needs_fork
def test_batches_that_have_queued_up_during_a_slow_start_do_not_raise_the_rate():
    def start(worker):
        wait(0.4 * (worker == 0))

    loader = DataLoader(Pages(), num_workers=2, worker_init_fn=start, prefetch_factor=4)
    assert profile(loader, seconds=2).rates[2] < 1.1 * 2 / 0.005


@needs_signals
def test_the_programs_own_alarm_is_kept():
    handler = signal.getsignal(signal.SIGALRM)
    timer = signal.setitimer(signal.ITIMER_REAL, 500)
    try:
        assert profile(DataLoader(Pages()), seconds=0.3).stages
        assert signal.getsignal(signal.SIGALRM) is handler
        assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] < 500
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)


@needs_fork
@pytest.mark.parametrize("make", [DataLoader, SafeDataLoader])
def test_workers_that_hang_are_ended(make):
    def load(index):
        wait(1000 * (torch.utils.data.get_worker_info() is not None))
        return index

    before = set(multiprocessing.active_children())
    result = profile(make(Made(9, load), num_workers=2), seconds=0.5)
    assert 2 not in result.rates
    assert "with 2 workers it was still waiting for a batch" in str(result)
    for child in set(multiprocessing.active_children()) - before:
        child.join(10)
        assert not child.is_alive()


class InBulk(Dataset):
    def __len__(self):
        return 10**10

    def __getitems__(self, indices):
        wait(0.004)
        return indices


@pytest.mark.parametrize(
    ("make", "stage"),
    [
        (lambda: wrap(DataLoader(Stream(), 2)), "Stream.__iter__"),
        (lambda: DataLoader(InBulk(), 4, shuffle=True), "InBulk.__getitems__"),
        (lambda: SafeDataLoader(Pages(), None, mode="off"), "Pages.fetch_page"),
        (lambda: DataLoader(Pages(), 10_000), "Pages.fetch_page"),
    ],
    ids=["stream", "huge-in-bulk", "unbatched", "long-batch"],
)
def test_other_kinds_of_loader(make, stage):
    assert next(iter(profile(make(), seconds=0.8).stages)) == stage


def test_a_sampler_that_is_an_iterator_is_not_used_up():
    loader = DataLoader(TensorDataset(torch.arange(4)), 4, sampler=iter(range(4)))
    assert profile(loader, seconds=0.3).stages
    assert next(iter(loader))[0].tolist() == [0, 1, 2, 3]


def test_a_loader_that_gives_nothing_says_why():
    assert "no batches" in str(profile(DataLoader([]), seconds=5))
    assert "ZeroDivisionError" in str(profile(SafeDataLoader(Made(4, lambda i: 1 / 0)), seconds=1))
    assert "a batch failed" in str(profile(DataLoader(Made(4, torch.ones), 4), seconds=1))


def test_advice_needs_a_gain_beyond_the_noise_and_the_start_up():
    own = Rate(100, (90, 100, 100, 110), 0.01)
    fast = Rate(200, (180, 200, 200, 220), 1.0)
    noisy = Rate(200, (100, 200, 200, 300), 0.01)
    assert advice_on_workers({0: own, 2: fast, 4: fast}, 0, 10_000) == [
        "num_workers=2 loaded 2.0 times as fast as 0 workers"
    ]
    assert advice_on_workers({0: own, 2: noisy}, 0, 10_000) == []
    assert advice_on_workers({0: own, 2: fast}, 0, 50) == []
    assert advice_on_workers({0: fast, 2: own}, 2, None) == []


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, is_a_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_a_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    profile(DataLoader([1, 2]), seconds=0.1)
    assert ("profile: " in stream.getvalue()) == is_a_terminal


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="takes a DataLoader, not a Pages"):
        profile(Pages())
    with pytest.raises(ValueError, match="seconds is 0"):
        profile(DataLoader([1]), seconds=0)
    with pytest.raises(ValueError, match="at most 86,400"):
        profile(DataLoader([1]), seconds=1e300)
