"""The quick test of a custom collate's batch, and the bound on what it reads by default."""

import collections
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
from PIL import Image

from safeloader import SafeDataLoader, SampleError, scan
from safeloader._checks.surely_finite import is_surely_finite

Pair = collections.namedtuple("Pair", "name value")


@dataclasses.dataclass
class Record:
    name: str
    value: object


def annotations(value):
    return [{"bbox": [1.0, 2.0, 3.0, value], "id": 3, "segmentation": [[0.5] * 40]} for _ in range(7)]


ARRAYS = {
    "tensors": lambda value, entry: torch.tensor([1.0] * entry + [value]),
    "scalars": lambda value, entry: torch.tensor(value),
    "an odd shape in between": lambda value, entry: torch.full((2, 3 if entry == 4 else 2), value),
    "integers first": lambda value, entry: torch.tensor([value]) if entry else torch.tensor([1]),
    "arrays": lambda value, entry: np.full((entry + 1, entry + 2), value),
    "beside annotations": lambda value, entry: {"objects": annotations(1.0), "area": torch.tensor([value])},
    "a label beside a long list": lambda value, entry: {"tokens": [1] * 100, "target": value},
    "a label in a tuple": lambda value, entry: ([1] * 100, value),
    "a rare array": lambda value, entry: {"tokens": [1] * 100, "x": np.array([value]) if math.isnan(value) else None},
    "after a sample with no array": lambda value, entry: [torch.tensor([value])] if entry else [0.0] * 300,
    "a dataclass": lambda value, entry: Record("a", torch.tensor([value])),
    "a named tuple": lambda value, entry: Pair("a", np.float32(value)),
    "a mapping": lambda value, entry: collections.OrderedDict(x=torch.tensor([value])),
    "an object": lambda value, entry: types.SimpleNamespace(x=torch.tensor([value])),
    "beside a picture": lambda value, entry: (Image.new("RGB", (2, 2)), value),
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
@pytest.mark.parametrize("bad_entry", [4, 7])
def test_arrays_and_single_numbers_are_read_in_every_sample(make, bad_entry):
    assert is_surely_finite([make(1.0, entry) for entry in range(8)], 8, is_thorough=False)
    batch = [make(math.nan if entry == bad_entry else 1.0, entry) for entry in range(8)]
    assert not is_surely_finite(batch, 8, is_thorough=False)


def test_a_batch_that_contains_itself_ends():
    batch = [torch.ones(2)]
    batch += [batch] * 100
    assert is_surely_finite(batch, 8, is_thorough=False)


def with_nan_in(bad_index):
    return [annotations(math.nan if index == bad_index else 1.0) for index in range(320)]


def test_python_numbers_are_all_read_in_the_first_samples_only():
    early = SafeDataLoader(with_nan_in(103), 8, collate_fn=list)
    with pytest.warns(UserWarning, match="sample 103 has 1 NaN"):
        list(early)
    late = SafeDataLoader(with_nan_in(303), 8, collate_fn=list)
    assert len(list(late)) == 40
    assert not late.findings


def test_enforce_and_scan_read_every_python_number():
    with pytest.raises(SampleError, match="sample 303 has 1 NaN"):
        list(SafeDataLoader(with_nan_in(303), 8, collate_fn=list, enforce="non-finite"))
    report = scan(SafeDataLoader(with_nan_in(303), 8, collate_fn=list), num_workers=0)
    assert {finding.index for finding in report.findings if finding.check == "non-finite"} == {303}


def test_with_a_schema_every_python_number_is_read():
    samples = [{"values": [math.nan if index == 303 else 1.0] * 100} for index in range(320)]
    with pytest.warns(UserWarning, match="sample 303 has 100 NaN"):
        list(SafeDataLoader(samples, 8, collate_fn=list, schema={"values": "float[n]"}))


def test_a_schema_that_is_set_between_epochs_is_checked():
    loader = SafeDataLoader([torch.ones(3) * index for index in range(4)], 2)
    list(loader)
    loader.schema = "float32[4]"
    with pytest.raises(SampleError):
        list(loader)
