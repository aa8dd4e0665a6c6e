import functools
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import safeloader
from safeloader._show.loading import load

SHARED = np.random.default_rng(0)


class Noisy(Dataset):
    def __init__(self):
        self.own = random.Random(1)
        self.loads = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.loads += 1
        draws = [random.random(), np.random.rand(), torch.rand(1).item(), self.own.random(), SHARED.random()]
        return torch.tensor([index, self.loads, *draws])


class Reshuffling(Sampler):
    def __init__(self):
        self.order = np.arange(24)
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        np.random.default_rng(self.epoch).shuffle(self.order)
        yield from self.order


def two_epochs(make, looks):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    SHARED.bit_generator.state = np.random.default_rng(0).bit_generator.state
    loader = make()
    batches = []
    for _ in range(2):
        if looks:
            assert not any(sample.error for sample in load(loader, steps=True).samples)
        for batch in loader:
            batches.append(batch)
            if looks and len(batches) == 2:
                load(loader)
    return torch.cat(batches)


def stateful():
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Noisy(), 4, shuffle=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(), 4, shuffle=True),
        lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(Noisy(), 4, sampler=Reshuffling()),
        lambda: DataLoader(Noisy(), 4, sampler=iter(range(24))),
        lambda: safeloader.SafeDataLoader(Noisy(), 4, shuffle=True),
        lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=1),
        lambda: safeloader.SafeDataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: safeloader.wrap(DataLoader(Noisy(), 4, shuffle=True)),
        stateful,
    ],
)
def test_a_run_is_the_same_with_and_without_a_look(make):
    assert torch.equal(two_epochs(make, looks=True), two_epochs(make, looks=False))


def test_the_loader_has_no_record_of_a_look():
    loader = safeloader.SafeDataLoader([torch.zeros(2), torch.zeros(2), torch.full((3,), torch.nan)], 2)
    next(iter(loader))
    load(loader, [2, 1])
    assert (loader.indices, loader.findings) == ([0, 1], [])


def test_a_collate_that_changes_its_samples_leaves_the_data_alone():
    def spoil(batch):
        for sample in batch:
            sample["x"] += 1
            sample.pop("ids").append(0)
        return torch.stack([sample["x"] for sample in batch])

    data = [{"x": torch.zeros(2), "ids": [1]} for _ in range(40)]
    assert load(DataLoader(data, 2, collate_fn=spoil), [38, 39]).samples[0].fields[()].tolist() == [1, 1]
    assert (data[39]["x"].tolist(), data[39]["ids"]) == ([0, 0], [1])


@functools.cache
def opened(path):
    return open(path, "rb", buffering=0)


class Lazy(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.file is None:
            self.file = opened(self.path)
        self.file.seek(index)
        return self.file.read(1)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")
def test_workers_do_not_share_a_file_that_a_look_has_opened(tmp_path):
    path = tmp_path / "bytes"
    path.write_bytes(bytes(range(4)))
    dataset = Lazy(path)
    load(dataset, [0])
    assert dataset.file is None
    with opened(path) as file:
        assert list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")) == [0, 1, 2, 3]
        assert file.tell() == 1


def test_a_dataset_is_not_handed_a_file_that_it_has_closed(tmp_path):
    class Shards(Lazy):
        def __getitem__(self, index):
            if self.file is None or self.shard != index:
                if self.file is not None:
                    self.file.close()
                self.file, self.shard = open(self.path, "rb"), index  # noqa: SIM115
            self.file.seek(index)
            return self.file.read(1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(4)))
    dataset = Shards(tmp_path / "bytes")
    dataset[1]
    load(dataset)
    assert dataset[1] == 1
    dataset.file.close()


class Wrapping(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def test_a_stream_around_a_generator_loses_nothing():
    stream = Wrapping(number for number in range(20))
    assert len(load(stream).samples) == 8
    assert list(stream) == list(range(20))


def test_a_stream_around_an_open_file_loses_nothing(tmp_path):
    (tmp_path / "lines").write_text("a\nb\nc\n")
    with open(tmp_path / "lines") as file:
        assert len(load(Wrapping(file), count=2).samples) == 2
        assert list(file) == ["a\n", "b\n", "c\n"]


def test_the_users_profiler_is_put_back():
    def profiler(*event):
        pass

    sys.setprofile(profiler)
    try:
        load([1], steps=True)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
