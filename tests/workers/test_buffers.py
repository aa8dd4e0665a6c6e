"""Large batches are made in reused memory, and still no delivered batch may ever change."""

import ctypes
import gc
import multiprocessing
import os
import re

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from examples import Made, error_of, warned
from safeloader import SafeDataLoader
from safeloader._workers import buffers, compat, mapped
from systems import IS_LINUX, needs_memfd

SHAPE = (3, 128, 128)
DATASETS = {
    "tensors": lambda: Made(160, lambda i: (torch.full(SHAPE, float(i)),)),
    "arrays": lambda: Made(160, lambda i: (np.full(SHAPE, i, np.float32),)),
    "gathered": lambda: TensorDataset(torch.arange(160.0).view(-1, 1, 1, 1).expand(-1, *SHAPE).contiguous()),
}


def through_autograd(batch):
    weight = torch.ones(batch.shape, requires_grad=True)
    loss = (weight * batch).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def holding(value, read=lambda value: value):
    return lambda: read(value)


KEEPERS = {
    "tensor": holding,
    "view": lambda batch: holding(batch[:, 1:, ::2]),
    "detached": lambda batch: holding(batch.detach()),
    "numpy": lambda batch: holding(batch.numpy()[:, 0], torch.tensor),
    "dlpack": lambda batch: holding(torch.utils.dlpack.to_dlpack(batch), torch.from_dlpack),
    "storage": lambda batch: holding(batch.untyped_storage(), lambda s: torch.empty(0).set_(s).view(4, -1)),
    "shared": lambda batch: holding(batch.share_memory_()),
    "autograd": through_autograd,
}


def is_batch(tensor, number):
    return bool((tensor.flatten(1) == torch.arange(4 * number, 4 * number + 4)[:, None]).all())


def changed_batches(dataset, keep, workers):
    loader = SafeDataLoader(dataset, 4, num_workers=workers)
    kept = {number: keep(batch[0]) for number, batch in enumerate(loader) if number % 7 == 0}
    return [number for number, read in kept.items() if not is_batch(read(), number)]


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_a_kept_batch_never_changes(dataset, keeper, workers):
    assert changed_batches(DATASETS[dataset](), KEEPERS[keeper], workers) == []


@needs_memfd
@pytest.mark.parametrize("keeper", ["view", "numpy", "dlpack", "autograd"])
def test_that_test_catches_a_planted_lifetime_bug(keeper, workers, monkeypatch):
    if not workers and (keeper == "numpy" or not compat.can_move_storages()):
        pytest.skip("with no workers, this memory is never reused")
    monkeypatch.setattr(compat, "has_tensors", lambda storage: False)
    monkeypatch.setattr(compat, "share_until_written", lambda storage: storage)
    monkeypatch.setattr(buffers.Buffer, "lease_to", lambda self, storage: setattr(self, "state", buffers.FREE))
    assert changed_batches(DATASETS["tensors"](), KEEPERS[keeper], workers) != []


def check_later(inbox, outbox):
    kept = list(iter(inbox.get, None))
    outbox.put([is_batch(batch, number) for number, batch in kept])


def test_a_batch_that_is_sent_to_another_process_never_changes(workers):
    inbox, outbox = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue()
    process = multiprocessing.Process(target=check_later, args=(inbox, outbox))
    process.start()
    for number, (batch,) in enumerate(SafeDataLoader(DATASETS["tensors"](), 4, num_workers=workers)):
        if number % 7 == 0:
            inbox.put((number, batch))
    inbox.put(None)
    assert outbox.get() == [True] * 6
    process.join()


def test_a_batch_that_a_forked_child_inherits_never_changes(workers):
    batches, finished = iter(SafeDataLoader(DATASETS["tensors"](), 4, num_workers=workers)), multiprocessing.Event()
    held = next(batches)
    process = multiprocessing.Process(target=lambda: finished.wait() and os._exit(is_batch(held[0], 0)))
    process.start()
    held.clear()
    assert sum(1 for _ in batches) == 39
    finished.set()
    process.join()
    assert process.exitcode == 1


def live_buffers():
    return sum(type(each) is buffers.Buffer and each.size >= buffers.LARGE * 2 for each in gc.get_objects())


@needs_memfd
def test_buffers_are_reused_bounded_and_freed_with_an_abandoned_iterator():
    workers = 2
    gc.collect()
    before = live_buffers()
    batches = iter(SafeDataLoader(DATASETS["tensors"](), 4, num_workers=workers))
    addresses = {next(batches)[0].data_ptr() for _ in range(30)}
    assert 0 < live_buffers() - before <= 2 * workers + 2
    assert len(addresses) <= 2 * workers + 2
    del batches
    assert live_buffers() == before


@pytest.mark.skipif(not compat.can_move_storages(), reason="this torch cannot count a storage's tensors")
@pytest.mark.parametrize("dataset", DATASETS)
def test_memory_is_reused_with_no_workers(dataset):
    addresses, others = set(), []
    for (batch,) in SafeDataLoader(DATASETS[dataset](), 4):
        addresses.add(batch.data_ptr())
        others.append(torch.empty_like(batch))  # It would take the memory of a batch that had been freed.
    assert len(addresses) == 2


RESIZERS = {
    "grow": lambda batch: batch.resize_(2 * batch.numel()),
    "free": lambda batch: batch.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("resizer", RESIZERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_a_batch_can_be_resized_with_no_workers(dataset, resizer):
    for number, (batch,) in enumerate(SafeDataLoader(DATASETS[dataset](), 4)):
        assert is_batch(batch, number)
        if number % 3 == 0:
            batch.numpy()  # After this, torch refuses to resize that storage.
        else:
            RESIZERS[resizer](batch)


@pytest.mark.parametrize("collate", [None, lambda samples: default_collate(samples)])
def test_small_fields_can_be_resized_too(collate):
    dataset = Made(8, lambda i: (np.full(3, np.nan if i == 5 else i, np.float32), i))
    with warned() as findings:
        fields = [field for batch in SafeDataLoader(dataset, 4, collate_fn=collate) for field in batch]
    assert [finding.index for finding in findings] == [5]
    assert all(field.untyped_storage().resizable() for field in fields)


@needs_memfd
def test_a_longer_batch_fits_the_buffer_of_a_shorter_one():
    dataset = Made(30, lambda i: torch.full((100_000 + 800 * i,), float(i)))
    seen = [(batch.data_ptr(), batch.unique().tolist()) for batch in SafeDataLoader(dataset, None, num_workers=1)]
    assert [values for _, values in seen] == [[number] for number in range(30)]
    assert len({address for address, _ in seen}) <= 4


@needs_memfd
def test_short_batches_that_are_kept_hold_few_of_the_long_ones_buffers(monkeypatch):
    workers = 2
    sizes, lease_to = {}, buffers.Buffer.lease_to

    def noting(buffer, storage):
        sizes[buffer.address] = buffer.size
        lease_to(buffer, storage)

    monkeypatch.setattr(buffers.Buffer, "lease_to", noting)
    dataset = Made(120, lambda i: torch.zeros(70_000 if i % 3 else 1_000_000))
    kept = [batch for batch in SafeDataLoader(dataset, 1, num_workers=workers, ignore="drift") if batch.numel() < 10**6]
    assert len(kept) == 80
    assert sum(sizes[batch.data_ptr()] > 2 * batch.nbytes for batch in kept) <= 2 * workers + 2


@needs_memfd
def test_a_manager_of_shared_memory_that_cannot_start_is_no_samples_fault(monkeypatch):
    def refuse():
        raise RuntimeError('torch_shm_manager at "torch/bin/torch_shm_manager": execl failed: Permission denied')

    monkeypatch.setattr(torch.multiprocessing, "get_sharing_strategy", refuse)
    error = error_of(Made(8, lambda i: torch.nn.Parameter(torch.zeros(2))), collate_fn=list, num_workers=1, mode="warn")
    assert (error.index, "cannot hand its batch over" in str(error), "installation" in str(error)) == (None, True, True)


@needs_memfd
@pytest.mark.parametrize("size", [8, 20_000])
def test_two_thousand_kept_batches_need_few_descriptors(size):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        batches = list(SafeDataLoader(Made(8000, lambda i: (torch.full((size,), i).float(), i)), 4, num_workers=2))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert all(is_batch(batch, number) for number, (batch, _) in enumerate(batches))
    assert len(batches) == 2000


@needs_memfd
def test_full_shared_memory_is_named():
    resource = pytest.importorskip("resource")

    def no_room(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))  # shared memory is made of files

    error = error_of(DATASETS["tensors"](), num_workers=1, worker_init_fn=no_room, mode="warn")
    assert "shared memory is full" in str(error)
    assert error.index is None


@pytest.mark.parametrize("shape", [(2,), SHAPE])
def test_batches_arrive_pinned(shape, pinning, workers):
    dataset = Made(40, lambda i: {"x": torch.full(shape, float(i)), "y": i})
    batches = list(SafeDataLoader(dataset, 4, num_workers=workers, pin_memory=True))
    assert all(tensor.data_ptr() in pinning for batch in batches for tensor in batch.values())
    assert [is_batch(batch["x"], number) for number, batch in enumerate(batches)] == [True] * 10


def test_errors_pass_through_the_pinning_thread(pinning):
    dataset = Made(12, lambda i: os.kill(os.getpid(), 11) if i == 9 else torch.zeros(2))
    assert error_of(dataset, num_workers=2, pin_memory=True).index == 9
    assert error_of(Made(12, lambda i: 1 / (i - 6)), num_workers=2, pin_memory=True).index == 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_non_blocking_copies_to_a_gpu(workers):
    loader = SafeDataLoader(DATASETS["tensors"](), 4, num_workers=workers, pin_memory=True)
    copies = [(batch.is_pinned(), batch.cuda(non_blocking=True)) for (batch,) in loader]
    assert all(pinned and is_batch(copy.cpu(), number) for number, (pinned, copy) in enumerate(copies))


def persistent(workers=2):
    return SafeDataLoader(DATASETS["tensors"](), 4, num_workers=workers, persistent_workers=True)


def is_whole_epoch(batches):
    return [is_batch(batch, number) for number, (batch,) in enumerate(batches)] == [True] * 40


def resident_buffers(pid):
    """Return the files of the image buffers of which this process has pages in memory."""
    with open(f"/proc/{pid}/smaps") as file:
        found = re.findall(r"(\d+) +/memfd:safeloader.*\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+) kB", file.read())
    return {inode for inode, size, resident in found if 768 < int(size) < 1024 and int(resident) > 0}


def buffers_of(loader):
    """Return the buffers that take up memory in the workers of this loader."""
    return set().union(*(resident_buffers(worker.pid) for worker in loader._iterator._workers))


@pytest.fixture
def no_earlier_buffers():
    if not IS_LINUX:
        pytest.skip("needs Linux's memfd")
    # In torch 2.4, this cache holds on to a batch that was sent to another process until it is next swept.
    torch.multiprocessing.reductions.shared_cache.free_dead_references()
    gc.collect()
    assert not resident_buffers(os.getpid())


def test_persistent_workers_keep_their_buffers_for_the_next_epoch(no_earlier_buffers):
    loader = persistent()
    assert is_whole_epoch(loader)
    first = buffers_of(loader)
    assert all(is_whole_epoch(loader) for _ in range(3))
    assert first
    assert first <= buffers_of(loader)
    assert len(buffers_of(loader)) <= 6


def test_only_the_last_of_several_loaders_keeps_its_buffers(no_earlier_buffers):
    loaders = [persistent(1) for _ in range(3)]
    for loader in 2 * loaders:
        assert is_whole_epoch(loader)
        assert buffers_of(loader)
        assert resident_buffers(os.getpid()) == buffers_of(loader)
        assert all(buffers_of(other) <= buffers_of(loader) for other in loaders if other._iterator is not None)


def test_a_validation_within_an_epoch_gives_its_buffers_back_when_the_epoch_goes_on(no_earlier_buffers):
    training, validation = persistent(1), persistent(1)
    assert is_whole_epoch(validation)
    for number, (batch,) in enumerate(training):
        if number == 10:
            assert is_whole_epoch(validation)
            assert buffers_of(validation)
        if number == 11:
            assert not buffers_of(validation)
        assert is_batch(batch, number)


def test_buffers_that_are_too_large_are_not_kept(no_earlier_buffers, monkeypatch):
    monkeypatch.setattr(mapped, "_MOST_KEPT", 1 << 20)
    loader = persistent()
    for _ in range(2):
        assert is_whole_epoch(loader)
        assert not buffers_of(loader)


def test_a_batch_of_an_earlier_epoch_never_changes():
    loader, kept = persistent(), []
    for length in (40, 7, 40, 40):
        kept += [(number, batch) for number, (batch,) in zip(range(length), loader) if number in (3, length - 1)]
    assert is_whole_epoch(persistent())
    assert is_whole_epoch(loader)
    del loader
    assert [is_batch(batch, number) for number, batch in kept] == [True] * 8


def test_a_dropped_loader_gives_back_buffers_that_a_fork_has_mapped(no_earlier_buffers):
    loader = persistent()
    assert is_whole_epoch(loader)
    views = [buffer.data(buffer.size) for buffer in gc.get_objects() if type(buffer) is buffers.Buffer]
    addresses = [np.frombuffer(view, np.uint8).ctypes.data for view in views]
    del views
    ours, theirs = multiprocessing.Pipe()

    def read_the_buffers():
        while theirs.recv():
            theirs.send(any(any(ctypes.string_at(address, 4096)) for address in addresses))

    process = multiprocessing.get_context("fork").Process(target=read_the_buffers, daemon=True)
    process.start()
    ours.send(True)
    assert ours.recv()
    del loader
    ours.send(True)
    assert not ours.recv()
    ours.send(False)
    process.join()


def test_a_loader_in_a_forked_child_leaves_the_parents_buffers_alone(no_earlier_buffers):
    loader = persistent()
    assert is_whole_epoch(loader)
    kept = buffers_of(loader)
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(is_whole_epoch(persistent(1))))
    process.start()
    process.join()
    assert (process.exitcode, buffers_of(loader)) == (1, kept)
