"""Programs for two data-parallel ranks, which are forked."""

import contextlib
import datetime
import itertools
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.data import DistributedSampler, IterableDataset, Subset, TensorDataset

from examples import warned
from safeloader import SafeDataLoader, SafeLoaderError, guard


def table(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(96, 4, generator=generator), torch.randint(2, (96,), generator=generator))


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(table())


def share(rank):
    return SafeDataLoader(Subset(table(), range(40, 96) if rank else range(40)), 8)


LOADERS = {
    "duplicate": lambda rank: SafeDataLoader(table(), 8, shuffle=True),
    "duplicate stream": lambda rank: SafeDataLoader(Unsplit(), 8),
    "uneven": share,
    "uneven with buffers": share,
    "sampler": lambda rank: SafeDataLoader(data := table(), 8, sampler=DistributedSampler(data)),
    "own shards": lambda rank: SafeDataLoader(table(rank), 8, shuffle=True),
    "join": share,
    "least": lambda rank: itertools.islice(share(rank), 5),
    "not wrapped": lambda rank: SafeDataLoader(table(), 8, shuffle=True),
}


def train(program, rank):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 2), *[nn.BatchNorm1d(2)] * ("buffers" in program))
    model = net if program == "not wrapped" else nn.parallel.DistributedDataParallel(net)
    # To stop at the warning shows that it comes before the hang.
    handle = guard(net, enforce=["uneven-ranks"] if "buffers" in program else [])
    left_alone = (RuntimeError, SafeLoaderError) if "uneven" in program else ()
    with warned(), contextlib.suppress(*left_alone):
        with Join([model]) if program == "join" else contextlib.nullcontext():
            for x, y in LOADERS[program](rank):
                nn.functional.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for x, _ in SafeDataLoader(table(7), 8) if rank == 0 else ():
                net.eval()(x)
    return [finding for finding in handle.findings if finding.check != "step"]


def run(program, rank, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2, timeout=timeout)
    results.put((rank, train(program, rank)))


def two_ranks(program):
    """The findings of each."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results = context.Queue()
        processes = [context.Process(target=run, args=(program, rank, folder, results)) for rank in (0, 1)]
        for process in processes:
            process.start()
        found = dict(results.get(timeout=120) for _ in processes)
        for process in processes:
            process.join()
    return [found[0], found[1]]
