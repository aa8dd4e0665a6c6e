"""Datasets and assertions that many tests share. They are here so that a spawned worker can import them."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from safeloader import SafeDataLoader, SafeLoaderWarning, SampleError


class Made(Dataset):
    """Sample `i` is `make(i)`."""

    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def crash():
    """End this process as a bad pointer in a C library would."""
    if sys.platform == "win32":
        if multiprocessing.parent_process() is None:  # A scan has taken no workers, and this would end pytest.
            pytest.skip("needs fork")
        faulthandler._raise_exception(0xC0000005)  # an access violation
    os.kill(os.getpid(), signal.SIGSEGV)


class Numbers(Dataset):
    """Sample `i` is three times the number `i`, unless `faults` says what goes wrong with it."""

    def __init__(self, size=24, **faults):
        self.size = size
        self.faults = {index: fault for fault, indices in faults.items() for index in indices}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        fault = self.faults.get(int(index))
        if fault == "unreadable":
            raise FileNotFoundError(2, "No such file or directory", f"data/{index}.npy")
        if fault == "crash":
            crash()
        return torch.full((5 if fault == "odd" else 3,), float("nan" if fault == "nan" else index))


class Stream(IterableDataset):
    """A map-style dataset as a stream, split between the workers."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, len(self.dataset), info.num_workers if info else 1):
            yield self.dataset[index]


class Net(torch.nn.Module):
    """A model whose `forward` is `run(model, *inputs)`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)


@contextlib.contextmanager
def from_an_open_zip(folder, size):
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        for number in range(size):
            archive.writestr(str(number), bytes(20_000))
    dataset = Made(size, lambda i: len(dataset.archive.read(str(i))))
    with zipfile.ZipFile(folder / "data.zip") as dataset.archive:
        yield dataset


def numbers_in(batches):
    return [[int(row[0]) for row in batch] for batch in batches]


def npy_files(folder, count=24, shape=(3, 4, 4)):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"item_{500 + number}.npy" for number in range(count)]
    for number, path in enumerate(paths):
        np.save(path, np.full(shape, number, np.float32))
    return paths


@contextlib.contextmanager
def warned():
    """Yields a list that holds the findings of our warnings once the block is over."""
    findings = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield findings
        finally:
            findings += [each.message.finding for each in caught if isinstance(each.message, SafeLoaderWarning)]


def error_of(dataset, **options):
    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader(dataset, **{"batch_size": 4, **options}))
    return caught.value


def warnings_of(dataset, **options):
    with warned() as findings:
        list(SafeDataLoader(dataset, **{"batch_size": 4, **options}))
    return findings


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert ours.requires_grad == theirs.requires_grad
        assert ours.layout is not torch.strided or ours.stride() == theirs.stride()
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs):
            assert_same(one, other)
    else:
        assert np.array_equal(ours, theirs)


def python(*arguments, cwd=None, **variables):
    tests = os.path.dirname(__file__)
    path = os.pathsep.join(filter(None, (tests, os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=280)


def torchrun(*arguments, **options):
    """Two ranks, on a port that the system picks."""
    if sys.platform == "win32":
        pytest.skip("needs torchrun, which does not start in the Windows build of torch")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *arguments, **options)
