"""Which dataset a stored index refers to. Reports and logs hold these values, so they must not change."""

from __future__ import annotations

import os
import zlib
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .checksum import checksum
from .datasets import holdings, is_table, length, spread
from .unwrap import row_order, whole_and_split

_MOST_TABLES = 8
_MOST_LISTS = 4
_MOST_ROWS = 16
_MOST_COLUMNS = 16


def identity(dataset: Any) -> dict[str, Any]:
    """Return enough to tell a dataset from another, and from another split or order of itself. It loads no sample."""
    whole, split = whole_and_split(dataset)
    about: dict[str, Any] = {"name": type(whole).__name__, "length": length(dataset), "split": split}
    if is_table(whole):
        return about | _identity_of_tables([whole])

    held = {name: value for name, _, value in holdings(whole)}
    tables = [value for value in held.values() if is_table(value)]
    if tables:
        about |= _identity_of_tables(tables[:_MOST_TABLES])

    size = length(whole)
    names = [name for name, value in held.items() if _has_a_row_for_each_sample(value, size)]
    if names:
        about["rows"] = {name: _checksum_of_rows(held[name]) for name in names[:_MOST_LISTS]}
    return about


def _identity_of_tables(tables: list[Any]) -> dict[str, Any]:
    """Return a checksum of a few cells of each column, and one of the order that a shuffle or a select has given."""
    columns: dict[str, int] = {}
    order = None
    for table in tables:
        rows = spread(table.data.num_rows, _MOST_ROWS)
        for name in table.data.column_names[:_MOST_COLUMNS]:
            cells = [table.data.column(name)[row].as_py() for row in rows]
            columns[name] = zlib.crc32(ascii(cells).encode(), columns.get(name, 0))
        picked = row_order(table)
        if picked is not None:
            order = zlib.crc32(picked.astype("<i8").tobytes(), order or 0)
    return {"columns": columns, "order": order}


def _has_a_row_for_each_sample(value: Any, size: int | None) -> bool:
    if not size:
        return False
    if type(value) in (list, tuple):
        return len(value) == size and value[0] is not None  # A cache begins as a list of None.
    if type(value) is torch.Tensor:
        return value.is_cpu and not value.is_nested and value.shape[:1] == (size,)
    return type(value) is np.ndarray and value.shape[:1] == (size,)


def _checksum_of_rows(rows: Any) -> str | None:
    """Return a checksum of a few rows, spread over a list or an array."""
    checksums = []
    for index in spread(len(rows), _MOST_ROWS):
        row = rows[index]
        if type(row) not in (list, tuple):
            row = [row]
        checksums.append(checksum([_without_folders(cell) for cell in row[:_MOST_COLUMNS]]))
    return checksum(checksums)


def _without_folders(cell: Any) -> Any:
    """Return a path's last part, since the data may be moved as a whole. Any other value is returned as it is."""
    if isinstance(cell, (str, PurePath)):
        return os.path.basename(cell)
    return cell
