"""Run by two ranks. Every bad sample, a whole batch among them, falls to rank 0."""

import json
import pathlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from examples import Numbers
from safeloader import BatchAxisError, SafeDataLoader, guard

dist.init_process_group("gloo")
dataset, results = Numbers(48, unreadable=[0, 2, 4, 6], odd=[20]), {}
model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
guard(model)
for policy in ("replace", "drop"):
    for workers in (0, 1):
        sampler = DistributedSampler(dataset, shuffle=False)
        loader = SafeDataLoader(dataset, 4, sampler=sampler, on_error=policy, num_workers=workers)
        results[f"{policy}, {workers}"] = steps = []
        for batch in loader:
            model(batch).sum().backward()
            steps.append(loader.indices)

for policy in ("replace", "drop"):
    crashing = Numbers(48, crash=[0, 2, 4, 6, 20])
    sampler = DistributedSampler(crashing, shuffle=False)
    loader = SafeDataLoader(crashing, 4, sampler=sampler, on_error=policy, num_workers=1)
    results[f"{policy}, crashes"] = steps = []
    for batch in loader:
        model(batch).sum().backward()
        steps.append(loader.indices)

guard(wrong := nn.Conv2d(8, 1, 3))
try:
    nn.parallel.DistributedDataParallel(wrong)(torch.randn(8, 5, 5))
except BatchAxisError as error:
    results["guard"] = error.finding.check
pathlib.Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
