"""What a restart of the workers costs, and what the readiness for one costs when none is needed."""

import os
import signal
import statistics
import time
import warnings

from safeloader import SafeDataLoader
from workloads import Windows

SIZE, CRASHES, ROUNDS = 200_000, 20, 9


class Crashing(Windows):
    def __getitem__(self, index):
        if index % (SIZE // CRASHES) == 5000:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().__getitem__(index)


def seconds(dataset, **options):
    began = time.perf_counter()
    for _ in SafeDataLoader(dataset, 64, num_workers=2, **options):
        pass
    return time.perf_counter() - began


def main():
    warnings.simplefilter("ignore")
    clean, crashing = Windows(SIZE), Crashing(SIZE)
    ways = {"on_error='replace'": {"on_error": "replace"}, "retries=3": {"retries": 3}}
    runs = [[seconds(clean), *(seconds(clean, **options) for options in ways.values())] for _ in range(ROUNDS)]
    for place, name in enumerate(ways, 1):
        print(f"A clean epoch with {name}: {statistics.median(run[place] / run[0] for run in runs):.2f}× strict's time")
    start = statistics.median(seconds(Windows(64)) for _ in range(ROUNDS))
    whole = statistics.median(seconds(crashing, on_error="replace") for _ in range(3))
    each = (whole - statistics.median(run[1] for run in runs)) / CRASHES
    print(f"A restart of 2 forked workers: {each * 1000:.0f} ms, {each / start:.1f}× an epoch of one batch")


if __name__ == "__main__":
    main()
