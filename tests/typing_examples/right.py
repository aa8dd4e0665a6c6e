"""A user's program in which a type checker must find nothing. It is checked, and never run."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from typing_extensions import assert_type

import safeloader
from safeloader import Finding, Guard, SafeDataLoader, guard, kinds, profile, safe_collate, show, wrap


def load(dataset: Dataset[torch.Tensor], mode: str, settings: dict[str, Any]) -> None:
    loader = SafeDataLoader(dataset, 32, num_workers=2, prefetch_factor=4, persistent_workers=True, in_order=False)
    assert_type(loader, SafeDataLoader[torch.Tensor])
    assert_type(loader.findings, list[Finding])
    assert_type(loader.stats.waiting, float)
    loader.on_error = "drop"
    loader.load_state_dict(loader.state_dict())
    print(loader.mode)

    SafeDataLoader(dataset, schema=kinds.Image(), mode=mode, on_error="replace", validate=[torch.any])
    SafeDataLoader(dataset, multiprocessing_context="spawn", generator=torch.Generator(), **settings)
    assert_type(wrap(DataLoader(dataset), mode=mode, retries=3), DataLoader[torch.Tensor])
    collate = safe_collate(torch.stack, ignore=["non-finite"], max_errors=0.1)
    DataLoader(dataset, collate_fn=collate)
    assert_type(collate.findings, list[Finding])


def inspect(loader: DataLoader[Any]) -> None:
    show(loader, count=4).save("batch.html")
    assert_type(profile(loader).slowest[0].seconds, float)
    assert_type(safeloader.profile(loader, seconds=1).rates, dict[int, float])
    assert_type(safeloader.scan(loader).findings, list[Finding])


def train(model: nn.Module, mode: str) -> Guard:
    with guard(model, mode=mode, track_samples=True) as handle:
        assert_type(handle.hardest(5), list[Finding])
        assert_type(handle.findings, list[Finding])
    return handle


class Shuffled(SafeDataLoader[torch.Tensor]):
    def __init__(self, dataset: Dataset[torch.Tensor], **keywords: Any) -> None:
        super().__init__(dataset, shuffle=True, **keywords)
