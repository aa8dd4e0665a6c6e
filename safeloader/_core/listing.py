"""The list of files that a dataset holds, one for each sample."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .datasets import inherits, length


class Listing(NamedTuple):
    names: Sequence[Any]  # paths, or tuples that begin with one
    folder: str = ""

    def path(self, index: int) -> str:
        name = self.names[index]
        return os.path.join(self.folder, os.fsdecode(name[0] if isinstance(name, (tuple, list)) else name))


def is_a_folder(dataset: Any) -> bool:
    """True for torchvision's `ImageFolder` and `DatasetFolder`."""
    module = sys.modules.get("torchvision.datasets.folder")
    return module is not None and inherits(dataset, module.DatasetFolder)


def listing_of(dataset: Any) -> Listing | None:
    """The first list that is as long as the dataset, and whose first and last items are two files that exist."""
    held = list(getattr(dataset, "__dict__", {}).values())
    size = length(dataset)
    folders = [os.fspath(each) for each in held if isinstance(each, (str, os.PathLike)) and os.path.isdir(each)]
    for names in (each for each in held if type(each) in (list, tuple) and len(each) == size and each):
        ends = [name[0] if isinstance(name, (tuple, list)) and name else name for name in (names[0], names[-1])]
        if all(isinstance(name, (str, os.PathLike)) and len(str(name)) < 4096 for name in ends) and ends[0] != ends[1]:
            for listing in (Listing(names, folder) for folder in ("", *folders)):
                if os.path.isfile(listing.path(0)) and os.path.isfile(listing.path(-1)):
                    return listing
    return None
