"""Signals, threads, memory and exit: the process is left as DataLoader leaves it."""

import gc
import itertools
import math
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, TensorDataset

from examples import Made, Numbers, Stream, error_of, python, warned, warnings_of
from safeloader import SafeDataLoader, SampleError, guard
from systems import IS_LINUX, needs_memfd, needs_replay, needs_signals

needs_dev_full = pytest.mark.skipif(not IS_LINUX, reason="needs Linux's /dev/full")

IMAGES = Made(48, lambda i: (torch.full((3, 128, 128), float(i)), i))


@needs_signals
def test_no_sigchld_handler_is_ours():
    list(DataLoader(Numbers(), num_workers=1))
    torchs = signal.getsignal(signal.SIGCHLD)
    for _ in SafeDataLoader(Numbers(), 4, num_workers=2):
        assert signal.getsignal(signal.SIGCHLD) is torchs


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), r"\(pid \d+\) is killed by signal: Segmentation fault"),
        (lambda: os._exit(3), r"\(pid \d+\) exited unexpectedly with exit code 3"),
    ],
)
def test_a_death_keeps_torchs_words(die, words):
    assert re.search("DataLoader worker " + words, str(error_of(Made(8, lambda i: die()), num_workers=1)))


def test_workers_that_ctrl_c_has_ended_are_not_called_dead():
    loader = SafeDataLoader(Made(40, lambda i: time.sleep(0.02) or i), 4, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches), next(batches)
    for process in batches._workers:
        os.kill(process.pid, signal.SIGINT)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(batches)
    assert (len(list(loader)), loader.findings) == (10, [])


def test_freeing_a_batch_runs_no_python_code_that_could_swallow_ctrl_c(workers):
    batches, calls = iter(SafeDataLoader(IMAGES, 4, num_workers=workers)), []
    batch = next(batches)
    sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(frame.f_code.co_name))
    del batch
    sys.setprofile(None)
    assert calls == []


@needs_replay
def test_ctrl_c_during_the_fork_of_a_replay_is_raised():
    code = """if True:
        import os, signal, torch, safeloader
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(before=lambda: signal.raise_signal(signal.SIGINT) or (lambda: None)())
        list(safeloader.SafeDataLoader([torch.tensor(float("nan"))], replay=True))
    """
    result = python("-c", code)
    assert result.stderr.endswith("KeyboardInterrupt\n")
    assert "Exception ignored" not in result.stderr


def test_threads_that_share_an_iterator_lose_and_mix_nothing(workers):
    dataset = Made(800, lambda i: time.sleep(0.001 * (i > 700)) or (np.full(20_000, i, np.float32), i))
    keys = [list(range(start, start + 8)) for start in range(0, 800, 8)]
    batches, seen = iter(SafeDataLoader(dataset, batch_sampler=keys, num_workers=workers)), []

    def work():
        for rows, labels in batches:
            time.sleep(0.001)
            seen.extend(labels[(rows == labels[:, None]).all(1)].tolist())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(seen) == list(range(800))


def test_a_numpy_view_outlives_sending_its_batch_elsewhere():
    labels = []
    for (batch,) in SafeDataLoader(TensorDataset(torch.arange(1280)), 32, num_workers=2):
        labels.append(batch.numpy())
        batch.share_memory_()
    assert np.concatenate(labels).tolist() == list(range(1280))


def buffer_bytes(*processes):
    maps = (each for process in processes for each in process.memory_maps(grouped=False))
    return sum(each.rss for each in maps if "memfd:safeloader" in each.path and each.size < 2 << 20)


@needs_memfd
def test_an_idle_loader_holds_no_descriptors_and_no_buffers_once_another_runs():
    def idle(cls):
        gc.collect()
        before = psutil.Process().num_fds()
        loader = cls(IMAGES, 4, num_workers=2, persistent_workers=True)
        assert [sum(1 for _ in itertools.islice(loader, 12)) for _ in range(2)] == [12, 12]
        return loader, psutil.Process().num_fds() - before

    (_, stock), inherited = idle(DataLoader), buffer_bytes(psutil.Process())
    loader, ours = idle(SafeDataLoader)
    assert len(list(SafeDataLoader(range(4), 4, num_workers=1))) == 1
    processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in loader._iterator._workers)]
    deadline = time.monotonic() + 10
    while buffer_bytes(*processes) > 3 * inherited and time.monotonic() < deadline:
        time.sleep(0.05)
    assert buffer_bytes(*processes) <= 3 * inherited
    assert ours <= stock


@needs_memfd
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_nothing_is_put_in_dev_shm(strategy):
    code = f"""if True:
        import os, torch, safeloader
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        images = torch.zeros(48, 3, 128, 128)
        for batch in safeloader.SafeDataLoader(images, 4, num_workers=2, multiprocessing_context="fork"):
            maps = open("/proc/self/maps").read()
            assert "memfd:safeloader" in maps and "/dev/shm/torch" not in maps
    """
    assert python("-c", code).returncode == 0


def test_batches_still_arrive_when_no_buffer_can_be_made(monkeypatch):
    def no_buffers(worker):
        def refuse(size):
            raise OSError(24, "Too many open files")

        monkeypatch.setattr("safeloader._workers.shared.create", refuse)

    batches = list(SafeDataLoader(IMAGES, 4, num_workers=2, worker_init_fn=no_buffers))
    assert [rows[:, 0, 0, 0].tolist() for rows, _ in batches] == torch.arange(48).view(12, 4).tolist()


def test_the_default_device_is_honoured():
    batches = iter(SafeDataLoader([(np.zeros(3, "f4"), i, torch.zeros(2)) for i in range(12)], 4))
    devices = []
    for device in ("cpu", "meta", "cpu"):
        with torch.device(device):
            devices.append([field.device.type for field in next(batches)])
    assert devices == [["cpu"] * 3, ["meta", "meta", "cpu"], ["cpu"] * 3]


def test_a_dead_weak_proxy_in_the_dataset_hides_no_check():
    dataset = Made(64, lambda i: dataset.rng.random(2))
    dataset.trainer, dataset.rng = weakref.proxy(Numbers()), np.random.default_rng(0)
    assert [finding.check for finding in warnings_of(dataset, num_workers=2)] == ["shared-rng"]


def local_error():
    class Local(KeyError):
        pass

    return Local


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, FileNotFoundError, local_error()])
def test_an_errors_class_can_be_pickled(kind):
    def fail(index):
        raise kind("damaged")

    try:
        list(SafeDataLoader(Made(4, fail)))
    except SampleError:
        wrapper = pickle.loads(pickle.dumps(ExceptionWrapper()))
    with pytest.raises(kind if kind.__module__ == "builtins" else KeyError, match="damaged") as caught:
        wrapper.reraise()
    assert isinstance(caught.value, SampleError)


def test_an_error_with_an_index_that_cannot_be_pickled_can():
    error = error_of(Made(4, lambda key: 1 / 0), sampler=[threading.Lock()])
    assert "_thread.lock" in pickle.loads(pickle.dumps(error)).index


@pytest.mark.parametrize("outer", [DataLoader, SafeDataLoader])
@pytest.mark.parametrize("stream", [False, True])
def test_the_error_of_a_nested_loader_arrives(outer, stream):
    episodes = Made(2, lambda i: list(SafeDataLoader(Numbers(unreadable=[2]), 2)))
    with pytest.raises(FileNotFoundError, match=r"2\.npy"):
        list(outer(Stream(episodes) if stream else episodes, None, num_workers=1, timeout=60))


@pytest.mark.parametrize("trouble", [pytest.param("full", marks=needs_dev_full), "removed"])
def test_a_log_that_can_no_longer_be_written_gives_one_warning(trouble, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", "/dev/full" if trouble == "full" else str(tmp_path / "log.jsonl"))
    loader, rnn = SafeDataLoader(Numbers(nan=[5, 13]), 4), nn.LSTM(4, 8)
    guard(rnn, batch_size=8, mode="warn")
    shutil.rmtree(tmp_path)
    with warned() as findings:
        rnn(torch.rand(8, 5, 4))
        assert len(list(loader)) == len(SafeDataLoader(Numbers(), 4)) == 6
    assert sorted(each.check for each in findings) == ["batch-as-time", *["non-finite"] * 2, *["not-checked"] * 2]


def test_a_stateful_loader_prints_nothing_at_exit():
    pytest.importorskip("torchdata")
    code = """if True:
        import torch, safeloader
        from torchdata.stateful_dataloader import StatefulDataLoader
        loader = safeloader.wrap(StatefulDataLoader(torch.arange(64), 8, num_workers=2))
        def epoch(): return list(loader)
        epoch()
    """
    result = python("-c", code)
    assert (result.returncode, "Exception ignored" in result.stderr) == (0, False)


def calls_made(dataset, **options):
    """A count of work that, unlike time, is the same in every run."""
    calls = [0]

    def count(frame, event, argument):
        calls[0] += 1
        return count

    loader, tracer = SafeDataLoader(dataset, replay=False, **options), sys.gettrace()
    sys.settrace(count)
    try:
        with warned():
            list(loader)
    except SampleError:
        pass
    finally:
        sys.settrace(tracer)
    return calls[0]


JOBS = {
    "a sample of many pairs": lambda n: calls_made(
        [[(np.zeros(2), j) for j in range(n)] for _ in range(4)], batch_size=4
    ),
    "lengths that vary": lambda n: calls_made([np.zeros(1 + i % 50) for i in range(n)], batch_size=n),
    "keys that vary": lambda n: calls_made([{i: 0.0} for i in range(n)], batch_size=n),
    "many bad fields": lambda n: calls_made(
        [dict.fromkeys(range(n), value) for value in (0.0, math.nan)], batch_size=2
    ),
    "a collate that always raises": lambda n: calls_made(
        [np.zeros(4) for _ in range(n)], batch_size=n, collate_fn=lambda rows: [row + 1 for row in rows].flaot()
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_work_grows_no_faster_than_the_job(job):
    assert JOBS[job](512) < 5 * JOBS[job](128)


def test_an_abandoned_epoch_runs_no_python_code_that_could_swallow_ctrl_c():
    loader, calls = SafeDataLoader(Numbers(), 4), []
    next(batches := iter(loader))
    sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(frame.f_code.co_filename))
    del batches
    sys.setprofile(None)
    assert [name for name in calls if "safeloader" in name] == []


@needs_memfd
@pytest.mark.skipif(
    not os.access(os.path.join(torch.__path__[0], "bin", "torch_shm_manager"), os.X_OK),
    reason="this build of torch cannot start its file_system strategy",
)
def test_a_batch_of_many_large_tensors_needs_few_descriptors():
    code = """if True:
        import resource, torch, safeloader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        torch.multiprocessing.set_sharing_strategy("file_system")
        samples = torch.utils.data.TensorDataset(torch.arange(384))
        collate = lambda rows: [torch.full((70_000,), float(row)) for (row,) in rows]
        torch.multiprocessing.set_start_method("fork")
        loader = safeloader.SafeDataLoader(samples, 128, num_workers=1, collate_fn=collate)
        print(sum(int(row[0]) for batch in loader for row in batch))
    """
    assert python("-c", code).stdout == f"{sum(range(384))}\n"


def test_a_worker_that_ends_holding_the_shared_lock_does_not_hang_the_shutdown():
    batches = iter(SafeDataLoader(Numbers(), 4, num_workers=1))
    holder = multiprocessing.Process(target=batches._workers_done_event._cond.acquire)
    holder.start()
    holder.join()
    (worker,) = batches._workers
    del batches
    assert worker.exitcode is not None
