"""A replay that does run leaves the user's things alone."""

import ctypes
import gc
import math
import multiprocessing
import os
import socket
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from examples import Made, error_of, npy_files, warnings_of
from safeloader import scan
from safeloader._diagnose import child as children
from systems import IS_LINUX, needs_replay

pytestmark = needs_replay


def replayed(effect, size=8):
    """The finding for a NaN in sample 1, whose every load also has an `effect`."""

    def make(index):
        effect(index)
        return torch.full((3,), math.nan if index == 1 else 0.0)

    (finding,) = warnings_of(Made(size, make), replay=True)
    assert finding.index == 1
    return finding


@pytest.mark.parametrize("columns", [4, 100_000])
def test_a_memory_map_is_written_once(columns, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(8, columns))
    replayed(lambda index: np.add(rows[index], 1, out=rows[index]))
    assert rows[:, 0].tolist() == [1] * 8


def test_shared_counters_and_locks_are_the_childs_own():
    counter = multiprocessing.Value("i", 0)

    def count(index):
        with counter.get_lock():
            counter.value += 1

    assert replayed(count).details == ()
    assert counter.value == 8


@pytest.mark.parametrize("family", ["unix", "tcp"])
def test_an_inherited_connection_stays_in_step(family):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, theirs = (
            socket.socketpair()
            if family == "unix"
            else (socket.create_connection(server.getsockname()), server.accept()[0])
        )
    replies = []
    with ours, theirs:
        theirs.sendall(bytes(range(100)))
        finding = replayed(lambda index: replies.extend(ours.recv(1)))
    assert replies == list(range(8))
    assert "could not be loaded again" in finding.details[0]


def test_a_queue_is_not_drained():
    queue, taken = multiprocessing.SimpleQueue(), []
    for number in range(50):
        queue.put(number)
    replayed(lambda index: taken.append(queue.get()))
    assert taken == list(range(8))


def test_an_inherited_file_is_not_written(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        replayed(lambda index: log.write(bytes([index])))
    assert (tmp_path / "log").read_bytes() == bytes(range(8))


def append_to(path, index):
    with open(path, "a") as file:
        file.write(str(index))


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (append_to, "changes files"),
        (lambda path, index: subprocess.run(f"printf {index} >> '{path}'", shell=True), "starts or signals a process"),
    ],
)
def test_it_gives_up_at_the_first_write(effect, words, tmp_path):
    finding = replayed(lambda index: effect(tmp_path / "log", index))
    assert (tmp_path / "log").read_text() == "01234567"
    assert words in finding.details[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_scans_replay_writes_nothing_either(workers, tmp_path):
    dataset = Made(8, lambda i: append_to(tmp_path / "log", i) or 1 / (i - 3))
    assert scan(dataset, num_workers=workers, progress=False).bad_indices == [3]
    assert sorted((tmp_path / "log").read_text()) == list("01234567")


def test_it_deletes_nothing(tmp_path):
    paths = npy_files(tmp_path)
    error = error_of(Made(24, lambda i: os.remove(paths[i + 1]) if i > 5 else 1 / (i - 5)), batch_size=6)
    assert error.index == 5
    assert all(path.exists() for path in paths)


@pytest.mark.skipif(not IS_LINUX or ctypes.CDLL(None).syscall(444, None, 0, 1) <= 0, reason="needs Landlock")
def test_a_library_that_writes_in_c_cannot(tmp_path):
    replayed(lambda index: torch.save(os.getpid(), str(tmp_path / f"{index}.pt")))
    assert {torch.load(path) for path in tmp_path.iterdir()} == {os.getpid()}


def test_a_failing_load_is_tried_at_most_three_times():
    def job(send):
        def make(index):
            send(index)
            raise IndexError

        dataset = Made(8, make)
        for _ in range(9):
            with pytest.raises(IndexError):
                children.load_again(dataset, 4)

    assert children.stream_from_child(job).messages == [4, 4, 4]


def test_it_stops_between_loads():
    def job(send):
        dataset = Made(99, lambda i: send("begins") or time.sleep(0.3) or send("ends"))
        for index in range(99):
            children.load_again(dataset, index)

    outcome = children.stream_from_child(job, 0.4)
    assert (outcome.messages[-1], outcome.stopped) == ("ends", "loading is too slow")


def test_a_load_that_outlasts_the_wait_is_left_to_finish(monkeypatch):
    monkeypatch.setattr(children, "_GRACE", 0.0)
    outcome = children.stream_from_child(lambda send: send(os.getpid()) or threading.Event().wait(2.5), 0.5)
    child = psutil.Process(outcome.messages[0])
    assert outcome.hangs
    assert child.status() != psutil.STATUS_ZOMBIE
    child.wait(30)


def test_the_parents_garbage_is_not_finalized_in_the_child():
    class Garbage:
        def __del__(self):
            finalized.append(os.getpid())

    finalized, garbage = [], Garbage()
    garbage.cycle = garbage
    del garbage
    outcome = children.stream_from_child(lambda send: (gc.collect(), send(os.getpid() in finalized)))
    assert outcome.messages == [False]
