"""SafeDataLoader against DataLoader: samples per second, time to the first batch and peak memory."""

import argparse
import functools
import statistics
import time

from torch.utils.data import DataLoader, IterableDataset

from memory import peak_megabytes
from safeloader import SafeDataLoader
from workloads import WORKLOADS, read

SLOW_STEPS, SLOW_SECONDS = 12, 0.25


def loader_for(kind, workload, dataset, workers):
    options = {"batch_size": workload.batch_size, "shuffle": not isinstance(dataset, IterableDataset)}
    options |= {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": workload.collate}
    if kind == "safe":
        return SafeDataLoader(dataset, schema=workload.schema, mode="strict", **options)
    return DataLoader(dataset, **options)


def epoch_seconds(loader):
    began = time.perf_counter()
    for batch in loader:
        read(batch)
    return time.perf_counter() - began


def slow_loop(loader):
    """As in training, the workers are always ahead."""
    for _, batch in zip(range(SLOW_STEPS), loader):
        read(batch)
        time.sleep(SLOW_SECONDS)


def first_batch_seconds(make):
    began = time.perf_counter()
    batches = iter(make())
    read(next(batches))
    return time.perf_counter() - began


def job(loop, kind, number):
    workload = WORKLOADS[number]
    return functools.partial(loop, loader_for(kind, workload, workload.make(), 2))


def ratio(loaders, rounds):
    """The first one's time over each other's, as medians over epochs that they take in turn."""
    _, *times = [[epoch_seconds(loader) for loader in loaders] for _ in range(rounds + 1)]
    ratios = [statistics.median(row[0] / row[place] for row in times) for place in range(1, len(loaders))]
    return statistics.median(row[0] for row in times), ratios


def measure(workload, rounds):
    dataset, cells, ratios = workload.make(), [], []
    for workers in (0, 2):
        makers = [functools.partial(loader_for, kind, workload, dataset, workers) for kind in ("stock", "safe")]
        seconds, (safe,) = ratio([make() for make in makers], rounds)
        cells += [f"{len(dataset) / seconds:,.0f}", f"**{safe:.2f}×**"]
        ratios.append(safe)
    firsts = zip(*([first_batch_seconds(make) for make in makers] for _ in range(3)))
    return ratios, [*cells, " / ".join(f"{1000 * statistics.median(column):.0f}" for column in firsts)]


def chart(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    for offset, ratios, label in zip((-0.2, 0.2), zip(*results.values()), ("no workers", "2 workers")):
        bars = axes.barh([row + offset for row in range(len(ratios))], ratios, 0.38, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel("samples per second, relative to DataLoader (the line)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of a workload's name")
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--chart", help="write a picture of all workloads here")
    options = parser.parse_args()
    chosen = {number: workload for number, workload in enumerate(WORKLOADS) if options.only in workload.name}
    row("Workload", "Batch", "Stock samples/s", "No workers", "Stock samples/s", "2 workers", "First batch, ms")
    print("|---" * 7 + "|")
    results = {}
    for workload in chosen.values():
        results[workload.name], cells = measure(workload, options.rounds)
        row(workload.name, workload.batch_size, *cells)
    if options.chart:
        chart(results, options.chart)
    if options.no_memory:
        return
    print("\n| Peak MB, 2 workers | Slow loop | Fast loop |\n|---|---|---|")
    for number, workload in chosen.items():
        if workload.is_large:
            jobs = [
                [functools.partial(job, loop, kind, number) for kind in ("stock", "safe")]
                for loop in (slow_loop, epoch_seconds)
            ]
            peaks = [[statistics.median(map(peak_megabytes, [each] * 3)) for each in pair] for pair in jobs]
            row(workload.name, *(f"{stock:.0f} / {safe:.0f}, {safe / stock:.2f}×" for stock, safe in peaks))
    print("Pairs are DataLoader / SafeDataLoader.")


if __name__ == "__main__":
    main()
