"""Starting an epoch under one of our iterators."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable
from typing import Any

import torch

from .._checks.handles import open_handles
from . import compat
from .buffers import Pool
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
        link.pool = Pool(2, shared=False)
        outer = _make(loader, checked.linked(link), make_stock)
        _extend(outer, Delivering)._adopt(loader, checked, link)
        return outer
    ignore = checked.settings.options.ignore
    link.board, link.prefetch = Board(loader.num_workers), loader.prefetch_factor
    link.persistent, link.in_order = loader.persistent_workers, getattr(loader, "in_order", True)
    if "shared-handle" not in ignore:
        link.handles = open_handles(loader.dataset)
    receiver = Receiver(link.token, functools.partial(_address, device=loader.pin_memory_device or None))
    try:
        with contextlib.nullcontext() if "worker-died" in ignore else compat.deaths_unsignalled():
            outer = _make(loader, checked.linked(link), make_stock)
    finally:
        link.board.workers_started()
    iterator = _extend(outer, Supervising)
    iterator._receiver = receiver
    iterator._adopt(loader, checked, link)
    return outer


def _extend(outer: Any, mixin: type) -> Any:
    """The iterator that fetches. PyG's node loaders put it inside one of their own."""
    inside = (value for value in getattr(outer, "__dict__", {}).values() if isinstance(value, compat.BaseIterator))
    iterator: Any = outer if isinstance(outer, compat.BaseIterator) else next(inside, outer)
    iterator.__class__ = _extended(mixin, iterator.__class__)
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
