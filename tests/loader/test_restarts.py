"""An epoch goes on after a worker dies or hangs."""

import contextlib
import dataclasses
import gc
import math
import multiprocessing
import operator
import os
import random
import signal
import tempfile
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from examples import Made, Numbers, Stream, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, exclude, wrap

KILLS = int(os.environ.get("SOAK_KILLS", "12"))


def without(batches, bad):
    return [kept for batch in batches if (kept := [number for number in batch if number not in bad])]


def in_order(size, batch=4):
    return [list(range(start, min(start + batch, size))) for start in range(0, size, batch)]


def noting(path, get):
    """A dataset's function that writes down each load."""

    def load(index):
        with open(path, "a") as file:
            print(index, file=file)
        return get(index)

    return load


def loads(path, index):
    return path.read_text().split().count(str(index))


def die(number=signal.SIGSEGV):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_crashing_sample_is_dropped_and_never_loaded_again(persistent, tmp_path):
    dataset = Made(40, noting(tmp_path / "loads", Numbers(40, crash=[5, 6, 39]).__getitem__))
    loader = SafeDataLoader(dataset, 4, num_workers=2, on_error="drop", persistent_workers=persistent)
    with warned():
        assert [numbers_in(loader) for _ in range(2)] == [without(in_order(40), {5, 6, 39})] * 2
    assert [(each.check, each.index, each.epoch, each.action) for each in loader.findings] == [
        ("worker-died", index, epoch, "dropped") for epoch in (0, 1) for index in (5, 6, 39)
    ]
    assert [loads(tmp_path / "loads", index) for index in (5, 6)] == [1, 1]


@pytest.mark.parametrize("options", [{"mode": "warn"}, {"on_error": "replace", "replay": True}])
def test_order_and_random_state_are_stocks(options):
    class Drawing:
        def __iter__(self):
            return (int(torch.randint(60, ())) for _ in range(120))

    def run(loader):
        torch.manual_seed(3)
        return [(numbers_in([batch])[0], torch.rand(1).item()) for batch in loader]

    with warned():
        ours = run(SafeDataLoader(Numbers(60, crash=[7, 30]), 4, sampler=Drawing(), num_workers=2, **options))
    stock = run(DataLoader(Numbers(60), 4, sampler=Drawing(), num_workers=2))
    assert [draw for _, draw in ours] == [draw for _, draw in stock]
    pairs = [pair for (one, _), (other, _) in zip(ours, stock, strict=True) for pair in zip(one, other, strict=True)]
    assert {theirs for mine, theirs in pairs if mine != theirs} == {7, 30} & {theirs for _, theirs in pairs} != set()


def test_a_hanging_sample(tmp_path):
    dataset = Made(24, noting(tmp_path / "loads", lambda i: time.sleep(600) if i == 9 else Numbers()[i]))
    loader = SafeDataLoader(dataset, 4, num_workers=2, on_error="drop", timeout=2)
    with warned():
        assert numbers_in(loader) == numbers_in(loader) == without(in_order(24), {9})
    assert ([(each.check, each.index) for each in loader.findings], loads(tmp_path / "loads", 9)) == (
        [("worker-stalled", 9)] * 2,
        1,
    )


def test_a_batch_that_is_merely_slow_is_waited_for():
    loader = SafeDataLoader(
        Made(20, lambda i: time.sleep(0.1) or Numbers()[i]), 20, num_workers=1, mode="warn", timeout=1
    )
    with warned():
        assert numbers_in(loader) == [list(range(20))]
    assert [(each.check, each.level, each.index) for each in loader.findings] == [("worker-stalled", "warning", None)]


@pytest.mark.parametrize("deaths", [1, 2])
def test_a_kill_names_the_sample_and_leaves_it_out_only_the_second_time(deaths, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))

    def get(index):
        return die(signal.SIGKILL) if index == 9 and loads(tmp_path / "loads", 9) <= deaths else Numbers()[index]

    loader = SafeDataLoader(Made(24, noting(tmp_path / "loads", get)), 4, num_workers=2, on_error="drop")
    with warned():
        assert numbers_in(loader) == without(in_order(24), {9} if deaths == 2 else ())
    assert [(each.index, each.action) for each in loader.findings] == [(9, "delivered"), (9, "dropped")][:deaths]
    assert {each.blame for each in loader.findings} == {"nothing"}
    with warned():
        assert len(exclude(loader.dataset, tmp_path / "log")) == 24


def test_a_persistent_worker_that_is_killed_between_epochs():
    loader = SafeDataLoader(Numbers(), 4, num_workers=2, mode="warn", persistent_workers=True)
    list(loader)
    loader._iterator._workers[1].kill()
    with warned() as findings:
        assert numbers_in(loader) == numbers_in(loader) == in_order(24)
    assert [(each.epoch, "idle" in each.problem) for each in findings] == [(1, True)]


@pytest.mark.parametrize("where", ["__getitems__", "collate"])
def test_a_crash_on_a_whole_batch_is_narrowed_down(where):
    class Bulk(Numbers):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    def collate(samples):
        return die() if any(sample[0] == 9 for sample in samples) else default_collate(samples)

    dataset, collate = (Numbers(), collate) if where == "collate" else (Bulk(crash=[9]), None)
    loader = SafeDataLoader(dataset, 4, num_workers=2, on_error="drop", collate_fn=collate)
    with warned():
        assert numbers_in(loader) == numbers_in(loader) == without(in_order(24), {9})
    assert [each.index for each in loader.findings] == [None, 9, 9]


def test_new_workers_are_initialised_and_have_fresh_seeds(tmp_path):
    init = noting(tmp_path / "seeds", lambda seed: None)
    options = {"num_workers": 2, "mode": "warn", "worker_init_fn": lambda number: init(get_worker_info().seed)}
    with warned():
        list(SafeDataLoader(Numbers(80, crash=[25, 55]), 4, **options))
    assert len(set((tmp_path / "seeds").read_text().split())) == 6


def test_pinning(pinning):
    with warned():
        batches = list(SafeDataLoader(Numbers(crash=[9]), 4, num_workers=2, on_error="drop", pin_memory=True))
    assert numbers_in(batches) == without(in_order(24), {9})
    assert all(batch.data_ptr() in pinning for batch in batches)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is newer")
def test_out_of_order():
    with warned():
        batches = numbers_in(
            SafeDataLoader(Numbers(80, crash=[9, 50]), 4, num_workers=2, on_error="drop", in_order=False)
        )
    assert sorted(batches) == without(in_order(80), {9, 50})


def test_spawn():
    loader = SafeDataLoader(Numbers(crash=[9]), 4, num_workers=1, on_error="drop", multiprocessing_context="spawn")
    with warned():
        assert numbers_in(loader) == without(in_order(24), {9})


def test_a_crashed_sample_is_reported_though_the_loop_stops_before_it():
    has_crashed = multiprocessing.Value("b", False, lock=False)

    def get(index):
        if index == 5:
            has_crashed.value = True
            die()
        while index == 0 and not has_crashed.value:
            time.sleep(0.01)
        if index == 0:
            time.sleep(0.6)  # The main process sees the death before it gets the first batch.
        return Numbers()[index]

    loader = SafeDataLoader(Made(24, get), 4, num_workers=2, mode="warn")
    with warned():
        next(iter(loader))
    assert [each.index for each in loader.findings] == [5]


def test_the_log_serves_exclude(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    with warned():
        list(SafeDataLoader(dataset := Numbers(crash=[9]), 4, num_workers=2, mode="warn"))
    assert set(range(24)) - set(exclude(dataset, tmp_path / "log").indices) == {9}


def test_the_other_workers_finish_their_sample():
    lock = multiprocessing.Lock()

    def get(index):
        if index == 9:
            die()
        with lock:
            time.sleep(0.02)
        return Numbers()[index]

    with warned():
        assert numbers_in(SafeDataLoader(Made(24, get), 4, num_workers=2, on_error="drop", timeout=20)) == without(
            in_order(24), {9}
        )


def test_new_workers_do_not_inherit_what_the_main_process_has_done_since(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(200)))

    class Lazy(Numbers):
        file = None

        def __getitem__(self, index):
            self.file = self.file or open(tmp_path / "data", "rb", buffering=0)  # noqa: SIM115
            self.file.seek(index)
            time.sleep(0.002)
            return torch.eye(1) @ torch.tensor([[float(self.file.read(1)[0])]])

    iterator = iter(SafeDataLoader(dataset := Lazy(200), 4, num_workers=2, mode="warn"))
    dataset[0]
    iterator._workers[0].kill()
    with warned(), torch.autocast("cpu"):
        batches = list(iterator)
    dataset.file.close()
    assert {batch.dtype for batch in batches} == {torch.float32}
    assert torch.cat(batches).flatten().tolist() == list(range(200))


def test_a_persistent_worker_that_hangs_in_an_epoch_that_was_abandoned():
    dataset = Made(24, lambda i: time.sleep(600) if i == 5 else Numbers()[i])
    loader = SafeDataLoader(dataset, 4, num_workers=2, on_error="drop", timeout=2, persistent_workers=True)
    with warned():
        next(iter(loader))
        assert numbers_in(loader) == without(in_order(24), {5})


@dataclasses.dataclass(frozen=True)
class Key:
    number: int = dataclasses.field(repr=False)


class PlainKey:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("cls", [Key, PlainKey])
def test_keys_of_any_kind(cls):
    class ByKey(Numbers):
        def __getitem__(self, key):
            return super().__getitem__(key.number)

    loader = SafeDataLoader(ByKey(crash=[9]), 4, sampler=list(map(cls, range(24))), num_workers=2, on_error="drop")
    with warned():
        assert numbers_in(loader) == without(in_order(24), {9})


HOPELESS = {
    "every sample": ({"dataset": Numbers(400, crash=range(400))}, "max_errors"),
    "and no bound": ({"dataset": Numbers(400, crash=range(400)), "max_errors": math.inf}, "16 times in a row"),
    "worker_init_fn": ({"dataset": Numbers(), "worker_init_fn": lambda number: die()}, "worker_init_fn"),
    "every collate": ({"dataset": Numbers(), "collate_fn": lambda samples: die() if samples[2:] else 0}, "collating"),
}


@pytest.mark.parametrize("policy", ["replace", "drop"])
@pytest.mark.parametrize("name", HOPELESS)
def test_restarts_are_bounded(name, policy):
    options, words = HOPELESS[name]
    with warned(), pytest.raises(SampleError, match=words) as caught:
        list(SafeDataLoader(batch_size=4, num_workers=2, on_error=policy, **options))
    assert "SIGSEGV" in str(caught.value)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda data: SafeDataLoader(data, 4, num_workers=2), 'train on, pass on_error="replace"'),
        (lambda data: SafeDataLoader(Stream(data), 4, num_workers=2, mode="warn"), "its place in the stream"),
        (
            lambda data: wrap(
                pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(data, 4, num_workers=2),
                mode="warn",
            ),
            "cannot restart",
        ),
    ],
    ids=["strict", "stream", "torchdata"],
)
def test_where_it_cannot_go_on_it_says_why(make, words):
    with pytest.raises(SampleError, match=words):
        list(make(Numbers(crash=[9])))


def holdings():
    gc.collect()
    me = psutil.Process()
    shared = [each for each in me.memory_maps(grouped=False) if "memfd:" in each.path or "/dev/shm/" in each.path]
    left = [name for name in os.listdir(tempfile.gettempdir()) if name.startswith("pymp-")] if KILLS > 50 else ()
    return len(me.children()), me.num_fds(), threading.active_count(), len(shared), len(left)


@pytest.mark.parametrize(("width", "pin"), [(4, False), (40_000, False), (40_000, True)])
def test_soak(width, pin, request, monkeypatch):
    """Workers are killed at random moments. Loading is so quick that much of their time goes on sending."""
    if pin:
        request.getfixturevalue("pinning")
        monkeypatch.setattr(threading, "excepthook", lambda details: None)  # pytest's would keep the thread's queues
    draws, killed, options = random.Random(width), [], {"num_workers": 2, "on_error": "drop", "pin_memory": pin}
    dataset = Made(10**9, lambda i: (torch.full((width,), i % 1000), i, "x" * (i % 3000)))

    def kill(iterator):
        with contextlib.suppress(ValueError, IndexError):
            killed.append(worker := draws.choice(iterator._workers).pid)
            os.kill(worker, signal.SIGKILL)

    list(SafeDataLoader(Numbers(), 4, **options))
    before, loader = holdings(), SafeDataLoader(dataset, 4, **options)
    iterator, timer = iter(loader), None
    with warned():
        for number, (values, indices, _) in enumerate(iterator):
            assert indices.tolist() == list(range(4 * number, 4 * number + 4))
            assert torch.equal(values, (indices % 1000)[:, None].expand(4, width))
            if pin:
                request.getfixturevalue("pinning").clear()
            if len(loader.findings) >= KILLS:
                break
            if len(killed) == len(loader.findings) and not (timer and timer.is_alive()):
                (timer := threading.Timer(draws.uniform(0, 0.08), kill, [iterator])).start()
    timer.join()
    assert {(each.check, each.level) for each in loader.findings} == {("worker-died", "warning")}
    del iterator, values, indices, timer
    deadline = time.monotonic() + 10
    while any(map(operator.gt, after := holdings(), before)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert all(now <= then for now, then in zip(after, before)), (before, after)
