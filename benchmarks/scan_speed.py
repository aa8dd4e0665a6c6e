"""`scan` against a bare DataLoader pass with the same workers, and its memory at two sizes of dataset."""

import functools
import statistics
import time

import numpy as np
from torch.utils.data import DataLoader

from memory import peak_megabytes
from safeloader import scan
from workloads import WORKLOADS, Rows, Windows

WORKERS = 2


class Ragged(Windows):
    def __getitem__(self, index):
        return super().__getitem__(index)[: 1 + index * 7919 % 89]


def seconds(job):
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def ratio(dataset, batch_size):
    def bare():
        for _ in DataLoader(dataset, batch_size, num_workers=WORKERS):
            pass

    checked = functools.partial(scan, dataset, num_workers=WORKERS, progress=False)
    return statistics.median(seconds(bare) / seconds(checked) for _ in range(5))


def scanning(cls, size):
    return functools.partial(scan, cls(size), num_workers=WORKERS, progress=False)


def main():
    print("| Workload | scan, relative to a bare pass |\n|---|---|")
    for workload in WORKLOADS[:6]:
        print(f"| {workload.name} | {ratio(workload.make(), workload.batch_size):.2f}× |", flush=True)
    print(f"| NumPy rows of 8 floats, at batch size 1024 | {ratio(Rows(np.random.rand(999, 8), 300_000), 1024):.2f}× |")
    print("\n| Peak MB | 160,000 samples | 1,600,000 samples |\n|---|---|---|")
    for name, cls in (("One shape", Windows), ("Lengths that vary", Ragged)):
        peaks = [peak_megabytes(functools.partial(scanning, cls, size)) for size in (160_000, 1_600_000)]
        print(f"| {name} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
