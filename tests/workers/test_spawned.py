"""Workers that are spawned, as on Windows and macOS. Each takes seconds to start, so a test checks several things."""

import contextlib
import pickle
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from examples import Numbers, assert_same, error_of, npy_files, numbers_in, python, warned
from safeloader import SafeDataLoader, profile, scan
from systems import HAS_FORK

SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn"}


class Records(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return {"image": torch.rand(3, 128, 128), "mask": np.full((4, 4), index), "label": index, "name": f"é{index}"}


class Arrays(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


def test_the_batches_of_two_epochs_are_those_of_dataloader():
    def epochs(make):
        torch.manual_seed(1)
        loader = make(Records(), 4, True, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
        return [list(loader), list(loader)]

    assert_same(epochs(SafeDataLoader), epochs(DataLoader))


def test_a_bad_sample_is_named_with_its_file(tmp_path):
    paths = npy_files(tmp_path / "données")
    np.save(paths[13], np.zeros(5, np.float32))
    error = error_of(Arrays(paths), **SPAWNED)
    assert (error.finding.check, error.index, error.file) == ("mismatch", 13, str(paths[13]))


def test_warn_mode_goes_on_after_each_kind_of_fault():
    loader = SafeDataLoader(Numbers(unreadable=[2], odd=[9], crash=[17]), 4, mode="warn", **SPAWNED)
    with warned():
        batches = numbers_in(loader)
    assert len(batches) == 6
    assert {number for batch in batches for number in batch} == set(range(24)) - {2, 9, 17}
    found = [(finding.check, finding.index) for finding in loader.findings]
    assert found == [("load", 2), ("mismatch", 9), ("worker-died", 17)]


def test_a_crash_is_named_with_its_sample():
    error = error_of(Numbers(crash=[9]), **SPAWNED)
    assert (error.finding.check, error.index) == ("worker-died", 9)
    assert ("0xC0000005 (access violation)" if sys.platform == "win32" else "SIGSEGV") in str(error)


def test_a_scan_lists_the_bad_files(tmp_path):
    paths = npy_files(tmp_path)
    paths[3].write_bytes(b"")
    np.save(paths[20], np.zeros(5, np.float32))
    report = scan(DataLoader(Arrays(paths), 4, **SPAWNED), progress=False)
    assert [(each.index, each.file) for each in report.findings] == [(3, str(paths[3])), (20, str(paths[20]))]
    assert "in-process" not in str(report)


def test_an_epoch_resumes_where_it_stopped():
    torch.manual_seed(1)
    first = SafeDataLoader(Numbers(), 4, shuffle=True, **SPAWNED)
    batches = iter(first)
    next(batches), next(batches)
    state = pickle.dumps(first.state_dict())
    rest = numbers_in(batches)
    second = SafeDataLoader(Numbers(), 4, shuffle=True, **SPAWNED)
    second.load_state_dict(pickle.loads(state))
    assert (numbers_in(second), len(rest)) == (rest, 4)


@pytest.mark.skipif(HAS_FORK, reason="it takes long, and here the tests of profile have forked workers")
def test_a_profile_measures_the_rate_with_workers():
    result = profile(SafeDataLoader(Records(), 4, **SPAWNED), seconds=30)
    assert result.rates[1] > 0
    assert result.stages


def test_a_worker_that_waits_with_an_error_ends_with_the_main_process():
    code = """if True:
        import os, time, examples, safeloader
        from safeloader._workers.status import WAITING
        loader = safeloader.SafeDataLoader(examples.Numbers(odd=[5]), 4, num_workers=1, multiprocessing_context="spawn")
        batches = iter(loader)
        next(batches)
        while batches._stage_of(0) != WAITING:
            time.sleep(0.01)
        print(batches._workers[0].pid, flush=True)
        os._exit(0)
    """
    worker = int(python("-c", code).stdout)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(worker)
        if process.status() != psutil.STATUS_ZOMBIE:  # In a container, nothing may be there to reap an orphan.
            process.wait(60)
