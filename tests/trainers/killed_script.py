"""A training script that resumes from its checkpoint if there is one, and else is killed in its second epoch.

Only rank 0 saves. Each rank appends the epoch and the samples of each step to a file of its own.
"""

import json
import os
import pathlib
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from examples import Numbers
from safeloader import SafeDataLoader

if os.getpgrp() != os.getpid():
    os.setpgrp()  # The signal is for this process and its workers, as when a job is pre-empted.
folder = pathlib.Path(sys.argv[1])
checkpoint = folder / "checkpoint.pt"
is_resuming = checkpoint.exists()
model = nn.Linear(3, 1)
dataset = Numbers(48)
rank = 0
sampler = None
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(dataset)
loader = SafeDataLoader(dataset, 3, shuffle=sampler is None, sampler=sampler, num_workers=1 + is_resuming)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)

first_epoch = 0
if is_resuming:
    saved = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    first_epoch = saved["epoch"]

for epoch in range(first_epoch, 3):
    if sampler is not None:
        sampler.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        with open(folder / f"{'resumed' if is_resuming else 'killed'}-{rank}.jsonl", "a") as log:
            print(json.dumps([epoch, batch[:, 0].int().tolist()]), file=log)
        if is_resuming or epoch != 1:
            continue
        if step == 3 and rank == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "epoch": epoch}, checkpoint)
        if step == 5:
            if dist.is_initialized():
                dist.barrier()
            os.killpg(os.getpid(), signal.SIGKILL)

if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
