"""SafeDataLoader against DataLoader: samples per second, time to the first batch and peak memory."""

import argparse
import functools
import statistics
import time

from beartype import beartype
from jaxtyping import jaxtyped
from torch.utils.data import DataLoader, Dataset

from memory import peak_megabytes
from safeloader import SafeDataLoader
from workloads import WORKLOADS, read


def typed(dataset, annotation):
    class Typed(Dataset):
        def __len__(self):
            return len(dataset)

        @jaxtyped(typechecker=beartype)
        def __getitem__(self, index) -> annotation:
            return dataset[index]

    return Typed()


def loader_for(kind, workload, dataset, workers):
    options = {"batch_size": workload.batch_size, "shuffle": True}
    options |= {"num_workers": workers, "persistent_workers": workers > 0}
    if kind == "safe":
        return SafeDataLoader(dataset, schema=workload.schema, mode="strict", **options)
    return DataLoader(typed(dataset, workload.annotation) if kind == "jaxtyping" else dataset, **options)


def epoch_seconds(loader):
    began = time.perf_counter()
    for batch in loader:
        read(batch)
    return time.perf_counter() - began


def first_batch_seconds(make):
    began = time.perf_counter()
    batches = iter(make())
    read(next(batches))
    return time.perf_counter() - began


def one_epoch(kind, number, workers):
    workload = WORKLOADS[number]
    loader = loader_for(kind, workload, workload.make(), workers)
    return lambda: epoch_seconds(loader)


def measure(workload, workers, rounds):
    dataset = workload.make()
    makers = {kind: functools.partial(loader_for, kind, workload, dataset, workers) for kind in ("stock", "safe")}
    firsts = [[first_batch_seconds(make) for make in makers.values()] for _ in range(rounds)]
    loaders = [loader_for(kind, workload, dataset, workers) for kind in ("stock", "safe", "jaxtyping")]
    _, *times = [[epoch_seconds(loader) for loader in loaders] for _ in range(rounds + 1)]
    return {
        "stock": len(dataset) / statistics.median(stock for stock, _, _ in times),
        "safe": statistics.median(stock / safe for stock, safe, _ in times),
        "jaxtyping": statistics.median(stock / checked for stock, _, checked in times),
        "first": [1000 * statistics.median(column) for column in zip(*firsts)],
    }


def chart(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for offset, workers, label in ((-0.2, 0, "no workers"), (0.2, 2, "2 workers")):
        ratios = [results[workload.name, workers]["safe"] for workload in WORKLOADS]
        bars = axes.barh([row + offset for row in range(len(ratios))], ratios, 0.38, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(WORKLOADS)), [workload.name for workload in WORKLOADS])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("samples per second, relative to DataLoader (the line)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a part of a workload's name")
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--chart", help="write a picture of all workloads here")
    options = parser.parse_args()
    print("| Workload | Batch | Workers | Stock samples/s | SafeDataLoader | jaxtyping | First batch, ms | Peak MB |")
    print("|---|---|---|---|---|---|---|---|")
    results = {}
    for number, workload in enumerate(WORKLOADS):
        for workers in (0, 2) if options.only in workload.name else ():
            row = results[workload.name, workers] = measure(workload, workers, options.rounds)
            kinds = () if options.no_memory else ("stock", "safe")
            peaks = [f"{peak_megabytes(functools.partial(one_epoch, kind, number, workers)):.0f}" for kind in kinds]
            cells = [workload.name, workload.batch_size, workers, f"{row['stock']:,.0f}", f"**{row['safe']:.2f}×**"]
            cells += [f"{row['jaxtyping']:.2f}×", "{:.1f} / {:.1f}".format(*row["first"]), " / ".join(peaks)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("Pairs are DataLoader / SafeDataLoader.")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
