"""A worker that is ended from outside names its sample, and does not blame it."""

import os
import signal
import time

import pytest
from torch.utils.data import ConcatDataset, Subset

from examples import Made, Numbers, error_of, warned
from safeloader import SafeDataLoader, SampleError, exclude, scan
from safeloader._diagnose.workers import was_killed
from systems import needs_replay, needs_signals

BAD = 9


def killed_once(marker, number):
    def make(index):
        if index == BAD and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), number)
        return Numbers()[index]

    return Made(24, make)


@needs_signals
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGHUP", "SIGUSR1"])
@pytest.mark.parametrize("how", ["strict", "restarts", "scan"])
def test_the_sample_is_named_and_kept(how, name, tmp_path):
    dataset = killed_once(tmp_path / "marker", getattr(signal, name))
    if how == "strict":
        finding = error_of(dataset, num_workers=1, replay=False).finding
    elif how == "restarts":
        with warned() as findings:
            assert sum(map(len, SafeDataLoader(dataset, 4, num_workers=1, on_error="drop"))) == 24
        (finding,) = findings
    else:
        report = scan(dataset, num_workers=1, progress=False)
        (finding,) = report.findings
        with warned():
            assert len(exclude(dataset, report)) == 24
    assert (finding.check, finding.index, finding.blame) == ("worker-died", BAD, "nothing")


def test_a_worker_that_its_parent_terminates(tmp_path):
    def make(index):
        if index == BAD:
            (tmp_path / "loading").touch()
            time.sleep(600)
        return index

    batches = iter(SafeDataLoader(Made(12, make), 6, num_workers=1, replay=False))
    while not (tmp_path / "loading").exists():
        time.sleep(0.01)
    batches._workers[0].terminate()
    with pytest.raises(SampleError) as caught:
        list(batches)
    assert (caught.value.index, caught.value.finding.blame) == (BAD, "nothing")


@needs_replay
def test_a_scan_blames_a_sample_that_is_killed_again_when_loaded_alone():
    dataset = Made(24, lambda i: os.kill(os.getpid(), signal.SIGKILL) if i == BAD else i)
    (finding,) = scan(dataset, num_workers=1, progress=False).findings
    assert (finding.index, finding.blame) == (BAD, "sample")


@pytest.mark.parametrize("code", [0, 1, 9, 15, -15, 0x10000, 0xC000013A, 0xFFFFFFFF])
def test_the_codes_of_a_kill_on_windows(code):
    assert was_killed(code, left_a_stack=False, platform="win32")


@pytest.mark.parametrize("code", [3, 0xC0000005, 0xC0000005 - 2**32, 0xC00000FD, 0xC0000409, 0x80000003, 0xE06D7363])
def test_the_codes_of_a_crash_on_windows(code):
    assert not was_killed(code, left_a_stack=False, platform="win32")


def test_sys_exit_is_no_kill_on_windows():
    assert not was_killed(1, left_a_stack=True, platform="win32")


def test_the_part_of_a_concat_dataset_is_found_without_going_through_the_parts():
    class Parts(list):
        def __iter__(self):
            raise AssertionError

    whole = ConcatDataset([Numbers(4), Numbers(4), Numbers(4, unreadable=[1])])
    whole.datasets = Parts(whole.datasets)
    finding = error_of(Subset(whole, range(4, 12))).finding
    assert finding.inner == "index 1 of Numbers (datasets[2] of the ConcatDataset)"
