"""Runs the code in its argument, and prints as JSON what that has changed in this process.

docs/reference/process.md says what the answer may be.
"""

import atexit
import faulthandler
import json
import logging
import multiprocessing.queues
import os
import random
import signal
import sys
import threading
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate, fetch, signal_handling, worker

PATCHABLE = (
    *(torch, torch.Tensor, torch.UntypedStorage, nn.Module, nn.functional),
    *(DataLoader, dataloader, dataloader._BaseDataLoaderIter, dataloader._DatasetKind),
    *(collate, fetch, signal_handling, worker, multiprocessing.queues.Queue),
)
calls = []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(4)


def train(loader, model):
    for batch in loader:
        model(batch).sum().backward()


def note_calls(module, name):
    """Note each call that safeloader makes of a function whose effect cannot be read back."""
    original = getattr(module, name, None)

    def noting(*arguments, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("safeloader"):
            calls.append(name)
        return original(*arguments, **options)

    if original is not None:
        setattr(module, name, noting)


def snapshot():
    state = {
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "faulthandler": faulthandler.is_enabled(),
        "excepthook": sys.excepthook,
        "profile and trace": (sys.getprofile(), sys.gettrace()),
        "threads": [thread for thread in threading.enumerate() if thread.name != "QueueFeederThread"],
        "children": multiprocessing.active_children(),
        "environment": dict(os.environ),
        "import system": (list(sys.path), list(sys.meta_path)),
        "warning filters": list(warnings.filters),
        "logging handlers": (list(logging.root.handlers), list(logging.getLogger("safeloader").handlers)),
        "random state": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "cuda": torch.cuda.is_initialized(),
        "files": os.listdir(),
        "operator": hasattr(torch.ops.safeloader, "unbatched"),
        "model hooks": len(model._forward_pre_hooks) + len(model._forward_hooks),
    }
    for owner in PATCHABLE:
        for name, value in vars(owner).items():
            if callable(value) or isinstance(value, staticmethod):
                state[f"{owner.__name__.rpartition('.')[2]}.{name}"] = id(value)
    return state


if __name__ == "__main__":
    code = sys.argv[1]
    model = nn.Linear(4, 2)
    # torch makes changes of its own at its first epoch, such as its handler of SIGCHLD.
    train(DataLoader(Samples(), 4, num_workers=int("num_workers" in code)), model)
    torch.manual_seed(0)
    note_calls(sys, "addaudithook")
    note_calls(os, "register_at_fork")
    note_calls(atexit, "register")

    before = snapshot()
    exec(code)
    after = snapshot()
    print(json.dumps(sorted(calls + [name for name in before if before[name] != after.get(name)])))
