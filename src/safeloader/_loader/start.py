"""Starting an epoch under one of our iterators."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from typing import Any

import torch

from .._checks.handles import open_handles
from . import signals
from .collate import Checked
from .iterators import Delivering
from .link import Link
from .parcel import Parcel
from .slots import Board
from .supervise import Supervising
from .transport import Receiver


@functools.cache
def _extended(mixin: type, stock: Any) -> type:
    return type(stock.__name__, (mixin, stock), {})


def start(loader: Any, checked: Checked, make_stock: Callable[[], Any]) -> Any:
    """Let the loader make its own kind of iterator, with a link to its fetchers, and then extend that."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    link = Link(uuid.uuid4().hex, skips_empty=not distributed)
    if not loader.num_workers:
        iterator = _make(loader, checked.linked(link), make_stock)
        iterator.__class__ = _extended(Delivering, iterator.__class__)
        iterator._adopt(loader, checked, link)
        return iterator
    link.board, link.prefetch = Board(loader.num_workers), loader.prefetch_factor
    if "shared-handle" not in checked.settings.options.ignore:
        link.handles = open_handles(loader.dataset)
    receiver = Receiver(link.token, functools.partial(_address, device=loader.pin_memory_device or None))
    with signals.starting_workers():
        iterator = _make(loader, checked.linked(link), make_stock)
        iterator.__class__ = _extended(Supervising, iterator.__class__)
        iterator._receiver = receiver
        iterator._adopt(loader, checked, link)
    return iterator


def _address(parcel: Parcel, device: str | None) -> Parcel:
    parcel.device = device
    return parcel


def _make(loader: Any, linked: Checked, make_stock: Callable[[], Any]) -> Any:
    checked, vars(loader)["collate_fn"] = loader.collate_fn, linked
    try:
        return make_stock()
    finally:
        vars(loader)["collate_fn"] = checked
