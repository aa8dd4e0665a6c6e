"""The list of files that a dataset holds, one for each sample."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .datasets import inherits, length
from .unwrap import innermost

_LONGEST_PATH = 4095


class Listing(NamedTuple):
    """A dataset's own list of its files, and the folder that their names are relative to."""

    names: Sequence[Any]  # paths, or tuples that begin with one
    folder: str = ""

    def path(self, index: int) -> str:
        return os.path.join(self.folder, os.fsdecode(_name_in(self.names[index])))


def _name_in(item: Any) -> Any:
    """Return the file name in an item of a listing, which may be a tuple such as (path, label)."""
    if isinstance(item, (tuple, list)) and item:
        return item[0]
    return item


def is_a_folder(dataset: Any) -> bool:
    """Return True for torchvision's `ImageFolder` and `DatasetFolder`."""
    module = sys.modules.get("torchvision.datasets.folder")
    return module is not None and inherits(dataset, module.DatasetFolder)


def listed_file(dataset: Any, key: Any) -> str | None:
    """Return a sample's file, if its dataset is of a class that is known to read just that one."""
    inner, inner_key = innermost(dataset, key)
    source = getattr(type(inner), "_safeloader_source", None)
    try:
        if is_a_folder(inner):
            return os.fsdecode(inner.samples[inner_key][0])
        if source:
            return source(inner, inner_key)  # type: ignore[no-any-return]
    except (IndexError, TypeError):  # The bad key may be the very fault.
        return None
    return None


def listing_of(dataset: Any) -> Listing | None:
    """Return the first list that is as long as the dataset, and whose first and last items are two files that exist."""
    held = list(getattr(dataset, "__dict__", {}).values())
    size = length(dataset)
    folders = [os.fspath(value) for value in held if _is_a_path(value) and os.path.isdir(value)]
    for names in held:
        if not _may_list_files(names, size):
            continue
        for folder in ("", *folders):
            listing = Listing(names, folder)
            if os.path.isfile(listing.path(0)) and os.path.isfile(listing.path(-1)):
                return listing
    return None


def _may_list_files(names: Any, size: int | None) -> bool:
    if not size or type(names) not in (list, tuple) or len(names) != size:
        return False
    first = _name_in(names[0])
    last = _name_in(names[-1])
    return _is_a_path(first) and _is_a_path(last) and first != last


def _is_a_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and len(str(value)) <= _LONGEST_PATH
