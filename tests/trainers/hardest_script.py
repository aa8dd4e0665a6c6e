"""Two ranks train on their halves of a dataset with four wrong labels, and each writes its ranking."""

import json
import pathlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from safeloader import SafeDataLoader, guard

dist.init_process_group("gloo")
torch.manual_seed(0)
labels = torch.randint(3, (96,))
inputs = 3 * F.one_hot(labels, 8) + 0.1 * torch.randn(96, 8)
labels[[5, 10, 37, 70]] = (labels[[5, 10, 37, 70]] + 1) % 3
dataset = TensorDataset(inputs, labels)

model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))
handle = guard(model, track_samples=True)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
loader = SafeDataLoader(dataset, 8, sampler=DistributedSampler(dataset, shuffle=False))
for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

ranking = [(finding.index, finding.rank) for finding in handle.hardest(100)]
pathlib.Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(ranking))
dist.destroy_process_group()
