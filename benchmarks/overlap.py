"""`scan(against=)` on two splits of a million samples each: chance matches, and memory."""

import multiprocessing
import resource
import time

import numpy as np

from safeloader import scan

SIZE, SHARED = 1_000_000, 10


class Rows:
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.arange(4) + 7 * (self.start + index), index % 10


def measure(against):
    began = time.perf_counter()
    report = scan(Rows(0), against=Rows(SIZE - SHARED) if against else None, progress=False, num_workers=2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"against={against}: {len(report.findings)} findings, {time.perf_counter() - began:.0f} s, peak {peak:.0f} MB"
    )


if __name__ == "__main__":
    print(f"{SHARED} samples are in both splits.")
    for against in (False, True):
        (process := multiprocessing.get_context("fork").Process(target=measure, args=[against])).start()
        process.join()
