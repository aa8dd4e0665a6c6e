"""Short messages are written at once, and still `put` never blocks and keeps its order."""

import contextlib
import multiprocessing
import queue
import threading

import pytest

from safeloader import SafeDataLoader
from safeloader._workers.queues import make_direct
from systems import IS_LINUX, needs_linux


@pytest.fixture
def direct():
    if not IS_LINUX:
        pytest.skip("needs Linux")
    made = multiprocessing.Queue()
    make_direct(made, has_other_writers=True)
    yield made
    made.close()
    made.join_thread()


@needs_linux
def test_a_loader_with_short_messages_starts_no_thread():
    before = set(threading.enumerate())
    for _ in SafeDataLoader(range(400), 4, num_workers=2):
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("sizes", [[10] * 5, [10, 100_000, 10], [4000] * 100], ids=["short", "long", "full pipe"])
def test_messages_that_nobody_reads_yet_arrive_in_order(direct, sizes):
    messages = [(number, bytes(size)) for number, size in enumerate(sizes)]
    for message in messages:
        direct.put(message)
    assert direct.qsize() == len(messages)
    assert [direct.get(timeout=10) for _ in messages] == messages
    with pytest.raises(queue.Empty):
        direct.get(timeout=0.01)


def test_put_returns_while_another_process_holds_the_pipe(direct):
    with direct._wlock:
        direct.put(1)
    direct.put(2)
    assert [direct.get(timeout=10), direct.get(timeout=10)] == [1, 2]


def test_a_message_that_cannot_be_pickled_is_printed_as_by_the_thread(direct, capsys):
    direct.put(threading.Lock())
    direct.put(2)
    assert direct.get(timeout=10) == 2
    assert "cannot pickle" in capsys.readouterr().err


def test_a_closed_queue_has_no_pipe_and_refuses_messages(direct):
    direct.put(1)
    direct.close()
    assert (direct._reader.closed, direct._writer.closed) == (True, True)
    with pytest.raises(ValueError, match="closed"):
        direct.put(2)


def test_a_ctrl_c_while_keys_are_sent_leaves_no_lock_held():
    loader = SafeDataLoader(range(8), num_workers=1, persistent_workers=True, timeout=10)
    epoch = iter(loader)
    (keys,) = epoch._index_queues
    acquire = keys._wlock.acquire

    def acquire_and_be_interrupted(*arguments):
        acquire(*arguments)
        raise KeyboardInterrupt

    keys._wlock.acquire = acquire_and_be_interrupted
    with contextlib.suppress(KeyboardInterrupt):
        list(epoch)
    keys._wlock.acquire = acquire
    assert len(list(loader)) == 8


def test_batches_with_more_keys_than_a_pipe_holds_arrive():
    batches = list(SafeDataLoader(range(150_000), 50_000, num_workers=1))
    assert [batch[-1] for batch in batches] == [49_999, 99_999, 149_999]
