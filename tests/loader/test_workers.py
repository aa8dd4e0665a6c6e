import faulthandler
import gc
import os
import signal
import sys
import tempfile
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from examples import Made, Numbers, error_of, npy_files, python, warnings_of
from safeloader import SafeDataLoader, SampleError
from safeloader._loader import supervise
from systems import FORKSERVER, needs_memfd, needs_replay, needs_signals

ENDINGS = {
    "SIGSEGV": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGBUS": lambda: os.kill(os.getpid(), signal.SIGBUS),
    "status 3": lambda: os._exit(3),
    "status 0": lambda: sys.exit(0),
}


def files_with(fault, folder, at=13):
    paths = npy_files(folder)

    def make(index):
        array = np.load(paths[index])
        if index == at:
            fault()
        return array

    return Made(len(paths), make)


@needs_memfd
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_death_names_index_file_and_line(ending, tmp_path):
    error = error_of(files_with(ENDINGS[ending], tmp_path), num_workers=2)
    assert (error.finding.check, error.index) == ("worker-died", 13)
    assert ending in str(error)
    if ending == "SIGKILL":
        assert "memory" in str(error)
    else:
        assert error.file.endswith("item_513.npy")
        assert "test_workers.py" in error.finding.at
    assert ("shared memory" in str(error)) == (ending == "SIGBUS")


@needs_replay
def test_a_replay_finds_the_line_of_a_crash_where_the_program_has_its_own_faulthandler(tmp_path):
    with open(tmp_path / "crashes.log", "w") as log:
        dataset = files_with(ENDINGS["SIGSEGV"], tmp_path)
        error = error_of(dataset, num_workers=1, worker_init_fn=lambda worker: faulthandler.enable(log))
    assert "test_workers.py" in error.finding.at


def resources():
    gc.collect()
    time.sleep(0.3)  # the queues' threads close their pipes
    me = psutil.Process()
    files = {name for name in os.listdir(tempfile.gettempdir()) if not name.startswith("pymp-")}
    return {child.pid for child in me.children(recursive=True)}, me.num_fds(), signal.getsignal(signal.SIGCHLD), files


def test_a_hundred_deaths_name_the_right_index_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    list(DataLoader(Numbers(), num_workers=1))  # torch installs its own handler for good
    error_of(Numbers(crash=[0]), num_workers=1)
    before = resources()
    for trial in range(100):
        assert error_of(Numbers(40, crash=[trial * 7 % 40]), num_workers=2).index == trial * 7 % 40
    assert resources() == before


def test_an_iterator_that_is_alive_at_exit_prints_nothing():
    code = "import safeloader, torch._dynamo; batches = iter(safeloader.SafeDataLoader(range(9))); next(batches)"
    result = python("-c", code)
    assert result.returncode == 0
    assert "Exception ignored" not in result.stderr


@needs_signals
def test_an_error_that_is_kept_keeps_no_worker_alive():
    before = resources()[0]
    error = error_of(Numbers(400, odd=[5]), num_workers=2)
    assert {child.pid for child in psutil.Process().children(recursive=True)} == before
    assert error.index == 5


def test_a_death_in_the_training_step_is_raised_at_the_next_batch(tmp_path):
    def late_crash():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        ENDINGS["SIGSEGV"]()

    healthy = iter(SafeDataLoader(Numbers(400), 4, num_workers=2))
    doomed = iter(SafeDataLoader(files_with(late_crash, tmp_path, at=6), 4, num_workers=2))
    next(healthy), next(doomed)
    (tmp_path / "go").touch()
    doomed._workers[1].join(20)
    assert len(list(healthy)) == 99
    with pytest.raises(SampleError) as caught:
        next(doomed)
    assert caught.value.index == 6


def test_an_idle_worker_blames_no_sample():
    batches = iter(SafeDataLoader(Numbers(400), 4, num_workers=1))
    next(batches)
    time.sleep(0.5)
    with pytest.raises(SampleError, match="idle") as caught:
        os.kill(batches._workers[0].pid, signal.SIGKILL)
        list(batches)
    assert (caught.value.index, caught.value.file) == (None, None)


@pytest.mark.parametrize("method", ["spawn", FORKSERVER])
def test_a_death_under_other_start_methods(method):
    assert error_of(Numbers(crash=[9]), num_workers=1, multiprocessing_context=method).index == 9


def test_persistent_workers_start_again_after_a_death():
    dataset = Numbers(crash=[9])
    loader = SafeDataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    with pytest.raises(SampleError):
        list(loader)
    dataset.faults = {}
    assert len(list(loader)) == 6


@needs_memfd
def test_a_timeout_names_index_file_and_line(tmp_path):
    error = error_of(files_with(lambda: time.sleep(600), tmp_path), num_workers=2, timeout=1.5)
    assert (error.finding.check, error.index) == ("worker-stalled", 13)
    assert error.file.endswith("item_513.npy")
    assert "time.sleep(600)" in error.finding.at


def test_a_stall_without_a_timeout_warns_and_goes_on(monkeypatch):
    monkeypatch.setattr(supervise, "STALL_SECONDS", 1.0)
    dataset = Made(12, lambda i: time.sleep(2.5 * (i == 6)) or torch.zeros(2))
    assert [(each.check, each.index) for each in warnings_of(dataset, num_workers=1)] == [("worker-stalled", 6)]
