"""Other loaders, which check nothing, with 2 threads; and the limit that the hardware sets for images."""

import importlib.util

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate
from torchdata import nodes

from loader_speed import ratio, row
from safeloader import SafeDataLoader
from workloads import WORKLOADS, Photos

ROUNDS = 5


def keys(dataset, size):
    return BatchSampler(RandomSampler(dataset), size, drop_last=False)


def with_nodes(dataset, size):
    source = nodes.SamplerWrapper(keys(dataset, size))
    return nodes.Loader(nodes.ParallelMapper(source, lambda batch: load(dataset, batch), 2, method="thread"))


def load(dataset, batch):
    return default_collate([dataset[key] for key in batch])


class Spdl:
    def __init__(self, dataset, size):
        self.dataset, self.size = dataset, size

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(keys(self.dataset, self.size))
        builder.pipe(lambda batch: load(self.dataset, batch), concurrency=2, output_order="input")
        with (pipeline := builder.add_sink(4).build(num_threads=2)).auto_stop():
            yield from pipeline


class OneCopy:
    """Each batch is copied once, into memory that is warm."""

    def __init__(self, dataset, size):
        self.dataset, self.size, self.batch = dataset, size, torch.zeros(size, *dataset[0][0].shape)

    def __iter__(self):
        for batch in keys(self.dataset, self.size):
            yield torch.stack([self.dataset[key][0] for key in batch], out=self.batch)


def decoding_alone(dataset, size):
    return DataLoader(dataset, size, num_workers=2, persistent_workers=True, collate_fn=nothing)


def nothing(samples):
    return ()


def main():
    peers = {"torchdata.nodes": with_nodes} | ({"SPDL": Spdl} if importlib.util.find_spec("spdl") else {})
    row("Workload", "SafeDataLoader", *peers, "Limit", "Our share of it")
    print("|---" * (4 + len(peers)) + "|")
    for workload in (each for each in WORKLOADS if each.has_peers):
        dataset, size = workload.make(), workload.batch_size
        loaders = [
            cls(dataset, size, True, num_workers=2, persistent_workers=True) for cls in (DataLoader, SafeDataLoader)
        ]
        limits = [decoding_alone if isinstance(dataset, Photos) else OneCopy] * workload.is_large
        ratios = ratio([*loaders, *(make(dataset, size) for make in (*peers.values(), *limits))], ROUNDS)[1]
        cells = [f"{each:.2f}×" for each in ratios]
        if limits:
            cells.append(f"{ratios[0] / ratios[-1]:.0%}")
        else:
            cells += ["", ""]
        row(workload.name, *cells)
    if "SPDL" not in peers:
        print("SPDL is left out: pip install spdl")


if __name__ == "__main__":
    main()
