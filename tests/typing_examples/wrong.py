"""A user's program with one mistake on each marked line. The type checker's error must have the marked word."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import safeloader
from safeloader import SafeDataLoader, guard, safe_collate, wrap


def load(dataset: Dataset[torch.Tensor]) -> None:
    SafeDataLoader(dataset, shema="3")  # error: shema
    SafeDataLoader(dataset, persistant_workers=True)  # error: persistant_workers
    SafeDataLoader(dataset, prefetch_factor="2")  # error: prefetch_factor
    wrap(DataLoader(dataset), on_eror="drop")  # error: on_eror
    wrap(DataLoader(dataset), retries="3")  # error: retries
    safe_collate(max_error=3)  # error: max_error
    print(SafeDataLoader(dataset).stats.wating)  # error: wating


def inspect(loader: DataLoader[torch.Tensor]) -> None:
    safeloader.show(loader, cont=4)  # error: cont
    safeloader.show(loader).safe("batch.html")  # error: safe
    safeloader.profile(loader, second=1)  # error: second
    print(safeloader.profile(loader).stage)  # error: stage
    safeloader.shows(loader)  # error: shows


def train(model: nn.Module) -> None:
    handle = guard(model, track_sample=True)  # error: track_sample
    handle = guard(model)
    handle.hardst(5)  # error: hardst
    handle(torch.ones(3))  # error: Guard
