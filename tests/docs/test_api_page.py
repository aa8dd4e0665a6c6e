"""The API page is made from docstrings, so every public name must be on it and every option in its docstring."""

import inspect
import pathlib
import re

import pytest
from torch.utils.data import DataLoader

import safeloader

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "reference" / "api.md").read_text("utf-8")


def test_each_public_name_has_an_entry():
    entries = re.findall(r"^::: safeloader\.([A-Za-z]\w*)$", PAGE, re.MULTILINE)
    assert sorted(entries) == sorted(safeloader.__all__)


def test_each_kind_has_an_entry():
    entries = re.findall(r"^::: safeloader\.kinds\.(\w+)$", PAGE, re.MULTILINE)
    assert sorted(entries) == sorted(safeloader.kinds.__all__)


@pytest.mark.parametrize("name", ["SafeDataLoader", "wrap", "safe_collate", "guard", "show", "profile", "scan"])
def test_each_argument_is_described(name):
    function = getattr(safeloader, name)
    arguments = set(inspect.signature(function).parameters)
    if name == "SafeDataLoader":
        arguments -= {*inspect.signature(DataLoader).parameters, "in_order", "others"}
    described = re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(described) == arguments
