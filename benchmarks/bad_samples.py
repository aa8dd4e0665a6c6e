"""One epoch over a million samples, 1% of them bad: does memory stay flat, and how much is printed?"""

import copy
import time
import timeit
import warnings

import psutil
import torch

from safeloader import SafeDataLoader
from workloads import Windows


class Flawed(Windows):
    def __getitem__(self, index):
        if index % 200 == 7:
            raise OSError(f"cannot decode record {index}")
        return super().__getitem__(index)[: 45 if index % 200 == 99 else 90]


def epoch(dataset, workers):
    loader, me, sizes = SafeDataLoader(dataset, 64, num_workers=workers, mode="warn"), psutil.Process(), []
    began = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, _ in enumerate(loader):
            if number in (len(loader) // 2, len(loader) - 10):
                sizes.append(sum(each.memory_info().rss for each in (me, *me.children())) / 1e6)
    lines = sum(str(warning.message).count("\n") + 1 for warning in caught)
    return time.perf_counter() - began, sizes[1] - sizes[0], len(caught), lines


def audit_hook_cost():
    """The hook cannot be removed, so each job is timed before and after the first loader adds it."""
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.rand(32, 32)
    jobs = {
        "A training step of a small MLP": lambda: (model(batch).sum().backward(), optimizer.step()),
        "`copy.deepcopy` of that model": lambda: copy.deepcopy(model),
    }
    before = {name: min(timeit.repeat(job, number=100, repeat=30)) for name, job in jobs.items()}
    next(iter(SafeDataLoader(Windows(64), 64)))
    print("| In the training process | Time with the audit hook |\n|---|---|")
    for name, job in jobs.items():
        print(f"| {name} | {min(timeit.repeat(job, number=100, repeat=30)) / before[name]:.2f}× |")
    print()


def main():
    audit_hook_cost()
    print("| Workers | ms for each bad sample | MB gained in the second half | Warnings | Lines |\n" + "|---" * 5 + "|")
    for workers in (0, 2):
        clean = epoch(Windows(1_000_000), workers)[0]
        taken, gained, shown, lines = epoch(Flawed(1_000_000), workers)
        print(f"| {workers} | {(taken - clean) / 10:.2f} | {gained:.1f} | {shown} | {lines} |", flush=True)


if __name__ == "__main__":
    main()
