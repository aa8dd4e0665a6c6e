"""A small broken program for each check. checks.md quotes what they report. They run in an empty folder."""

import errno
import os
import pathlib
import re
import threading
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from examples import Net, warned
from ranks import two_ranks
from safeloader import SafeDataLoader, SafeLoaderError, guard, kinds, scan


class Tiles(Dataset):
    """Sample 141 is `odd`, or has `fault` happen to it."""

    def __init__(self, odd=None, fault=None):
        pathlib.Path("tiles").mkdir(exist_ok=True)
        for number in range(200):
            np.save(f"tiles/{number:04}.npy", odd if number == 141 and odd is not None else np.ones((3, 16, 16), "f4"))
        self.fault = fault

    def __len__(self):
        return 200

    def __getitem__(self, index):
        tile = np.load(f"tiles/{index:04}.npy")
        return self.fault(tile) if self.fault and index == 141 else tile


class Clips(Dataset):
    def __init__(self, get, **held):
        vars(self).update(held, get=get)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.get(self, index)


class Lines(IterableDataset):
    def __iter__(self):
        return iter(range(200))


def epoch(dataset, batch_size=32, **options):
    list(SafeDataLoader(dataset, batch_size, **options))


def step(shape, forward, prepare=lambda model: model, **layers):
    guard(model := Net(forward, **layers))
    prepare(model)(*next(iter(SafeDataLoader(TensorDataset(torch.rand(32, *shape), torch.rand(32)), 32))))


def train(model, odd, size=200):
    guard(model)
    guard(loss := nn.CrossEntropyLoss())
    samples = [(torch.rand(4), i % 10) for i in range(size)]
    samples[141] = odd(*samples[141])
    for x, y in SafeDataLoader(samples, 32):
        loss(model(x), y).backward()


def stale_once(calls):
    def fault(tile):
        calls.append(tile)
        if len(calls) == 1:
            raise OSError(errno.ESTALE, "Stale file handle", "tiles/0141.npy")
        return tile

    return fault


def table(classes=(), scale=1):
    data = TensorDataset(
        torch.linspace(0, scale, 800)[torch.arange(800) * 37 % 800].view(200, 4), torch.arange(200) % 2
    )
    data.class_to_idx = {name: number for number, name in enumerate(classes)}
    return data


def evaluate(trained, held=None, **options):
    guard(model := nn.Linear(4, 4))
    loader = SafeDataLoader(trained, 16, **options)
    for _ in range(2):
        for x, _ in loader:
            model(x).sum().backward()
        with torch.no_grad():
            for x, _ in SafeDataLoader(held, 16) if held else ():
                model(x)


def on_two_ranks(program):
    raise SafeLoaderError(next(finding for findings in two_ranks(program) for finding in findings))


def not_blank(tile):
    return tile.any()


def has_two_classes(batch):
    return len(batch[0].unique()) > 1


def shared_handle():
    pathlib.Path("features.bin").write_bytes(bytes(200))
    with open("features.bin", "rb", buffering=0) as file:
        epoch(Clips(lambda self, i: len(self.features.read(1)), features=file), num_workers=2)


def in_place():
    (finding,) = scan(Clips(lambda self, i: self.clips[i].sub_(1), clips=torch.rand(200, 4)), progress=False).findings
    raise SafeLoaderError(finding)


def sharded_twice():
    from accelerate.data_loader import BatchSamplerShard

    data = table()
    batches = BatchSampler(DistributedSampler(data, 2, 0), 4, drop_last=False)
    list(SafeDataLoader(data, batch_sampler=BatchSamplerShard(batches, 2)))


def stale_workers():
    clips = Clips(lambda self, i: i * self.noise, noise=0.5)
    loader = SafeDataLoader(clips, 32, num_workers=2, persistent_workers=True)
    list(loader)
    clips.noise = 0.1
    list(loader)


def resume():
    loader = SafeDataLoader(table(), 32)
    next(iter(loader))
    changed = SafeDataLoader(table(), 64)
    changed.load_state_dict(loader.state_dict())
    list(changed)


def unscored_samples():
    guard(model := nn.Linear(4, 4).eval())
    with torch.no_grad():
        for x, _ in SafeDataLoader(table(), 64, drop_last=True):
            model(x)


def flattened_masks():
    classes = (torch.arange(256) // 64).view(16, 16)
    epoch([(torch.rand(3, 16, 16), classes / 255) for _ in range(64)], schema=(kinds.Image(), kinds.Mask(4)))


def padding_in_the_labels():
    ids = torch.tensor([5, 9, 7, 2, 0, 0, 0])
    epoch(Clips(lambda self, i: {"input_ids": ids + 0, "attention_mask": (ids != 0).long(), "labels": ids + 0}))


def duplicate():
    images = torch.rand(50, 3, 8, 8)
    images[31] = images[4]
    (finding,) = scan(TensorDataset(images), duplicates=True, progress=False).findings
    raise SafeLoaderError(finding)


def labels_shifted():
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    guard(model := transformers.GPT2LMHeadModel(config), batch_size=4)
    block = torch.arange(48).view(4, 12)
    model(block[:, :-1], labels=block[:, 1:])


def loss_spike():
    guard(model := nn.Linear(4, 1), track_samples=True)
    guard(loss := nn.MSELoss())
    inputs, targets = torch.randn(200, 4), torch.randn(200, 1)
    targets[141] = -9999
    for x, y in SafeDataLoader(TensorDataset(inputs, targets), 4):
        loss(model(x), y).backward()


def hard_sample():
    handle = guard(model := nn.Linear(2, 2), track_samples=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    labels = torch.arange(200) % 2
    inputs = torch.eye(2)[labels]
    labels[141] = 0
    loader = SafeDataLoader(TensorDataset(inputs, labels), 20, shuffle=True)
    for _ in range(5):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    raise SafeLoaderError(handle.hardest(1)[0])


SCENARIOS = {
    "load": lambda: epoch(Tiles(fault=lambda tile: tile.reshape(3, 8, 8))),
    "schema": lambda: epoch(Tiles(np.ones((16, 16, 3), "f4")), schema="3×H×W"),
    "validate": lambda: epoch(Tiles(np.zeros((3, 16, 16), "f4")), validate=not_blank),
    "validate-batch": lambda: epoch(TensorDataset(torch.arange(200) // 100), 8, validate_batch=has_two_classes),
    "mismatch": lambda: epoch(Tiles(np.ones((5, 3, 16, 16), "f4"))),
    "collate": lambda: epoch(Tiles(fault=lambda tile: tile[:, ::-1])),
    "transfer": lambda: epoch(
        Clips(lambda self, i: {"lock": i == 141 and threading.Lock()}), num_workers=2, collate_fn=list
    ),
    "worker-died": lambda: epoch(Tiles(fault=lambda tile: os.kill(os.getpid(), 11)), num_workers=2),
    "worker-stalled": lambda: epoch(Tiles(fault=lambda tile: time.sleep(600)), num_workers=2, timeout=3),
    "non-finite": lambda: epoch(Tiles(np.full((3, 16, 16), np.nan, "f4"))),
    "kind": flattened_masks,
    "tokens": padding_in_the_labels,
    "retried": lambda: epoch(Tiles(fault=stale_once([])), retries=3),
    "same-object": lambda: epoch(Clips(lambda self, i: self.x, x=torch.rand(200, 45, 28))),
    "drift": lambda: epoch(Clips(lambda self, i: torch.rand(89 if i == 141 else 90, 4)), 1),
    "transposed-list": lambda: epoch(Clips(lambda self, i: {"tokens": [i] * 128})),
    "duplicate-stream": lambda: epoch(Lines(), num_workers=2),
    "shared-rng": lambda: epoch(Clips(lambda self, i: self.rng.random(), rng=np.random.default_rng(0)), num_workers=2),
    "shared-handle": shared_handle,
    "no-batches": lambda: epoch(table(), 256, drop_last=True),
    "few-weights": lambda: epoch(table(), sampler=WeightedRandomSampler([0.2, 0.8], 200)),
    "sharded-twice": sharded_twice,
    "stale-workers": stale_workers,
    "resume": resume,
    "in-place": in_place,
    "duplicate": duplicate,
    "batch-as-channels": lambda: step(
        (128, 94), lambda m, x, y: m.encoder(x), encoder=nn.Sequential(nn.Conv2d(32, 48, 3))
    ),
    "batch-as-time": lambda: step((90, 4), lambda m, x, y: m.rnn(x), rnn=nn.LSTM(4, 8)),
    "batch-as-features": lambda: step((3, 4), lambda m, x, y: m.head(x.view(-1, 8)), head=nn.Linear(8, 1)),
    "loss-broadcast": lambda: step((4,), lambda m, x, y: m.loss(m.head(x), y), head=nn.Linear(4, 1), loss=nn.MSELoss()),
    "mispaired-rows": lambda: step(
        (7, 10), lambda m, x, y: m.out(x.flatten(0, 1)) + y[:, None].repeat(7, 1), out=nn.Linear(10, 1)
    ),
    "softmax-over-batch": lambda: step((10,), lambda m, x, y: m.out(x), out=nn.Softmax(0)),
    "one-sample-output": lambda: step((90, 4), lambda m, x, y: m.rnn(x)[0][-1], rnn=nn.GRU(4, 8, batch_first=True)),
    "out-of-range": lambda: train(nn.Linear(4, 10), lambda x, y: (x, -1)),
    "step": lambda: train(nn.Sequential(nn.Linear(4, 10), nn.BatchNorm1d(10)), lambda x, y: (x, y), 161),
    "non-finite-step": lambda: train(
        Net(lambda m, x: m.distance(x).square().sqrt(), distance=nn.Linear(4, 10, bias=False)), lambda x, y: (x * 0, y)
    ),
    "loss-spike": loss_spike,
    "hard-sample": hard_sample,
    "labels-shifted": labels_shifted,
    "split-overlap": lambda: evaluate(Subset(data := table(), range(160)), Subset(data, range(150, 200))),
    "class-mismatch": lambda: evaluate(table(["cat", "dog", "fox"]), table(["cat", "fox"])),
    "input-scale": lambda: evaluate(table(), table(scale=255)),
    "unscored-samples": unscored_samples,
    "same-order": lambda: evaluate(data := table(), sampler=DistributedSampler(data, 2, 0)),
    "sorted-labels": lambda: evaluate(TensorDataset(torch.rand(200, 4), torch.arange(200) // 50)),
    "duplicate-ranks": lambda: on_two_ranks("duplicate"),
    "uneven-ranks": lambda: on_two_ranks("uneven"),
    "not-checked": lambda: step((4,), lambda m, x, y: x + 1, lambda model: torch.compile(model, backend="eager")),
}


def message(check):
    """The message, less the places in this file."""
    torch.manual_seed(0)  # Some messages show the range of a model's output.
    with warned() as findings:
        try:
            SCENARIOS[check]()
        except (SafeLoaderError, IndexError, ValueError) as error:
            findings.append(error.finding)
    assert findings[0].check == check
    lines = [
        line for line in re.sub(r"pid \d+", "pid 1234", str(findings[0])).splitlines() if not line.startswith("  at:")
    ]
    return "\n".join(line.split(" at ")[0] if "scenarios.py" in line else line for line in lines)
