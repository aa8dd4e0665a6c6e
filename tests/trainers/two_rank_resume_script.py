"""Run by two ranks. Under each trainer, it notes the batches after rank 0's checkpoint, and those of a resumed run."""

import json
import pathlib
import sys

import accelerate
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from test_lightning_resume import EVERY_THIRD, Module, fit, resumed, shuffled

from examples import Numbers, numbers_in
from safeloader import SafeDataLoader, wrap

folder = pathlib.Path(sys.argv[1])
results = {}


def make():
    return shuffled(SafeDataLoader, 24)


ddp = {"strategy": "ddp", "devices": 2}
fit(whole := Module(make), ModelCheckpoint(folder, "{step}", save_top_k=-1, **EVERY_THIRD), **ddp)
for step in (6, 9):
    results[f"Lightning, step {step}"] = whole.steps[step:], resumed(make, folder / f"step={step}.ckpt", **ddp).steps


def prepared(seed, dispatches):
    torch.manual_seed(seed)
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = wrap(accelerator.prepare(SafeDataLoader(Numbers(24), 2, shuffle=True)))
    accelerator.register_for_checkpointing(loader)
    return accelerator, loader


for dispatches in (False, True):
    accelerator, loader = prepared(1, dispatches)
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 2:
            accelerator.save_state(folder / "accelerate")
    dist.barrier()
    accelerator, loader = prepared(2, dispatches)
    accelerator.load_state(folder / "accelerate")
    results[f"Accelerate, dispatch_batches={dispatches}"] = numbers_in(batches[2:]), numbers_in(loader)
    dist.barrier()

(folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
