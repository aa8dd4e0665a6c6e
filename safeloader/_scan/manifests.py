"""Finds the columns of file names in what a dataset holds, for the files that a library reads unseen, in C."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.datasets import is_table, length
from .._core.user_code import may_fail

_MOST_COLUMNS = 64
_LONGEST_PATH = 4095
_TEXTS = ("string", "large_string")  # The dtypes of a `datasets` table.


class FileColumn:
    """One file name for each sample: the `rows` themselves, or one `field` of each row."""

    def __init__(self, rows: Any, field: Any = None, folder: str = "") -> None:
        self._rows = rows
        self._field = field
        self._folder = folder

    def path(self, index: int) -> str | None:
        """Return the file that this row names, or None if it names none that exists."""
        with may_fail():  # The user's rows need not all be alike.
            name = self._rows[index]
            if self._field is not None:
                name = name[self._field]
            path = os.path.join(self._folder, os.fsdecode(name))
            if os.path.isfile(path):
                return path
        return None

    def inside(self, folder: str) -> FileColumn:
        """Return the column with its names taken as relative to `folder`."""
        return FileColumn(self._rows, self._field, folder)


def file_columns(dataset: Any) -> list[FileColumn]:
    """Return the columns that are as long as the dataset, and whose first and last rows name two files."""
    size = length(dataset)
    if not size:
        return []
    held = list(getattr(dataset, "__dict__", {}).values())
    folders = ["", *(os.fspath(value) for value in held if _is_a_folder(value))]
    found = []
    for value in held:
        for column in _columns_of(value, size):
            placed = (column.inside(folder) for folder in folders)
            found += [each for each in placed if _names_files(each, size)][:1]
    return found


def _is_a_folder(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and len(str(value)) <= _LONGEST_PATH and os.path.isdir(value)


def _names_files(column: FileColumn, size: int) -> bool:
    ends = {column.path(0), column.path(size - 1)}
    return len(ends) == 2 and None not in ends


def _columns_of(value: Any, size: int) -> Iterator[FileColumn]:
    """Yield each column of a list, an array or a table that has `size` rows."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series)):
        if len(value) == size and not _has_two_orders(value.index):
            frame = pandas.DataFrame(value)
            for number in range(min(frame.shape[1], _MOST_COLUMNS)):
                yield FileColumn(frame.iloc[:, number].array)
    elif is_table(value) and len(value) == size:
        texts = [name for name, feature in value.features.items() if getattr(feature, "dtype", None) in _TEXTS]
        for name in texts[:_MOST_COLUMNS]:
            yield FileColumn(value.select_columns(name).with_format(None), name)
    elif _has_rows(value, size):
        for field in _fields_of(value[0])[:_MOST_COLUMNS]:
            yield FileColumn(value, field)


def _has_two_orders(index: Any) -> bool:
    """Return True if both `loc` and `iloc` take every sample's number, and give other rows for it."""
    numbers = range(len(index))
    return set(index) == set(numbers) and list(index) != list(numbers)


def _has_rows(value: Any, size: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU" and value.shape[:1] == (size,)
    return type(value) in (list, tuple) and len(value) == size


def _fields_of(row: Any) -> Sequence[Any]:
    if isinstance(row, Mapping):
        return list(row)
    if isinstance(row, (list, tuple, np.ndarray)):
        return range(len(row))
    return [None]
