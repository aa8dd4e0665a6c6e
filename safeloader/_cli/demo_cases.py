"""The demo's six broken programs, written as their authors would write them.

Messages show the lines of this file as they show a user's. Each function returns one program, and writes any files
that it needs into the current folder.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset


class Case(NamedTuple):
    """One broken program: its dataset, the model if it has one, and the schema that its author would write."""

    title: str
    dataset: Dataset[Any]
    model: nn.Module | None = None
    schema: Any = None


class Rows(Dataset[Any]):
    """A dataset with one sample for each row. Each subclass loads a sample in its own way."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Any:
        return self.rows[i]


class Sequences(Rows):
    def __getitem__(self, i: int) -> Any:
        return self.rows


class Tiles(Rows):
    def __getitem__(self, i: int) -> Any:
        return np.load(self.rows[i])


class Windows(Rows):
    def __getitem__(self, start: int) -> Any:
        return self.rows[start : start + 90]


class Recordings(Rows):
    def __getitem__(self, i: int) -> Any:
        name = os.path.join("recordings", f"{self.rows[i]}.npy")
        return np.load(name)[:, :512].reshape(6, 128, 4).mean(-1)


def missing_channel_axis() -> Case:
    model = nn.Sequential(nn.Conv2d(32, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 32, 3, padding=1))
    title = "Spectrograms have no channel axis, and in_channels happens to equal the batch size"
    return Case(title, Rows(torch.rand(100, 128, 94)), model)


def whole_array() -> Case:
    title = "__getitem__ returns the whole array"
    return Case(title, Sequences(torch.rand(100, 45, 28)), nn.LSTM(28, 16, batch_first=True), schema="45x28")


def one_odd_file() -> Case:
    os.mkdir("tiles")
    paths = [os.path.join("tiles", f"{number:04}.npy") for number in range(200)]
    for number, path in enumerate(paths):
        np.save(path, np.zeros((5, 3, 16, 16) if number == 141 else (3, 16, 16), np.float32))
    return Case("One .npy file among many has another shape", Tiles(paths))


def windows_off_the_end() -> Case:
    return Case("Sliding windows run off the end of the table", Windows(torch.rand(1000, 4)))


def failing_reshape() -> Case:
    os.mkdir("recordings")
    ids = [f"r{700 + 3 * number}" for number in range(100)]
    for number, name in enumerate(ids):
        np.save(os.path.join("recordings", name), np.ones((6, 330 if number == 71 else 600), np.float32))
    return Case("A reshape fails on a file whose name is only a local variable", Recordings(ids))


def token_past_the_table() -> Case:
    os.mkdir("talks")
    paths = [os.path.join("talks", f"{number:04}.npy") for number in range(200)]
    for number, path in enumerate(paths):
        ids = np.arange(number, number + 24) * 211
        if number == 193:
            ids[17] = 50257
        np.save(path, ids)
    model = nn.Sequential(collections.OrderedDict(embed_tokens=nn.Embedding(50257, 8), head=nn.Linear(8, 2)))
    return Case("One file has a token that was added to the tokenizer, but not to the model", Tiles(paths), model)


CASES: tuple[Callable[[], Case], ...] = (
    missing_channel_axis,
    whole_array,
    one_odd_file,
    windows_off_the_end,
    failing_reshape,
    token_past_the_table,
)
