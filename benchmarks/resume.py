"""The processor time from `load_state_dict` to the first batch late in an epoch, beside `StatefulDataLoader`."""

import argparse
import io
import itertools
import statistics
import time

import torch
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from safeloader import SafeDataLoader

BATCH_SIZE = 256
STOPPED_AT = 0.99  # of the epoch
LOADERS = (StatefulDataLoader, SafeDataLoader)


class Indices(Dataset):
    """Each sample is its index, so that next to no time goes into loading."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


def saved_near_the_end(loader):
    """Run most of an epoch. Return the saved state, and the batch that comes next."""
    batches = iter(loader)
    for _ in itertools.islice(batches, int(len(loader) * STOPPED_AT)):
        pass
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return file.getvalue(), next(batches)


def seconds_to_resume(loader, saved, expected):
    state = torch.load(io.BytesIO(saved), weights_only=True)
    began = time.process_time()
    loader.load_state_dict(state)
    batches = iter(loader)
    first = next(batches)
    seconds = time.process_time() - began
    assert torch.equal(first, expected), f"{type(loader).__name__} resumed at another batch"
    return seconds


def print_row(dataset, shuffle, rounds):
    def make(kind):
        return kind(dataset, BATCH_SIZE, shuffle=shuffle)

    saved = {kind: saved_near_the_end(make(kind)) for kind in LOADERS}
    seconds = {kind: [] for kind in LOADERS}
    for _ in range(rounds):
        for kind in LOADERS:
            seconds[kind].append(seconds_to_resume(make(kind), *saved[kind]))
    theirs, ours = seconds.values()
    speed = statistics.median(their / our for their, our in zip(theirs, ours))
    times = f"{statistics.median(theirs):.2f} s | {statistics.median(ours):.2f} s"
    sizes = " / ".join(f"{len(saved[kind][0]) / 1000:.0f}" for kind in LOADERS)
    print(f"| {'Shuffled' if shuffle else 'In order'} | {times} | **{speed:.2f}×** | {sizes} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Samples | StatefulDataLoader | SafeDataLoader | Speed | State, kB |\n|---|---|---|---|---|")
    for shuffle in (True, False):
        print_row(Indices(arguments.samples), shuffle, arguments.rounds)


if __name__ == "__main__":
    main()
