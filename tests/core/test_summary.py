"""The summary of a field says what it holds, for any value."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from safeloader._core.summary import summarize, summarize_fields


def ramp(*shape):
    return torch.linspace(0, 1, int(np.prod(shape))).reshape(shape)


def with_nan(tensor, place):
    tensor[place] = float("nan")
    return tensor


def test_a_constant_channel_is_named():
    tiles = ramp(8, 4, 6, 6)
    tiles[:, 3] = 1
    assert str(summarize(tiles, batched=True)) == "float32[8, 4, 6, 6]  0 to 1; channel 3 is 1 throughout"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (torch.tensor([[0, 1], [1, 255]]), "int64[2, 2]  values 0, 1, 255"),
        (torch.arange(100_000), "int64[100000]  0 to 99999"),
        (torch.tensor([True, False]), "bool[2]  values 0, 1"),
        (torch.zeros(3, 8, 8), "float32[3, 8, 8]  all 0"),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "bfloat16[2]  all 1"),
        (np.array([0, 1 / 255], np.float32), "float32[2]  values 0, 0.00392"),
        (np.ma.masked_invalid([1.0, np.nan, 2.0]), "float64[3]  values 1, 2"),
        (7, "a number (int64)  7"),
        (float("nan"), "a number (float64)  1 NaN"),
        (list(range(20)), "a sequence of 20 numbers  0 to 19"),
        (torch.zeros(0, 4), "float32[0, 4]"),
        (torch.empty(2, 3, device="meta"), "float32[2, 3]"),
        (torch.eye(3).to_sparse(), "float32[3, 3]"),
        (torch.ones(2, dtype=torch.complex64), "complex64[2]"),
        (np.array(["a", "b"], object), "object[2]"),
        ("text", "a str"),
        (None, "None"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_any_value_has_a_summary(value, text):
    summary = summarize(value)
    assert str(summary) == text
    assert str(pickle.loads(pickle.dumps(summary))) == text


def test_one_rare_value_is_among_the_distinct_ones():
    mask = torch.zeros(512, 512, dtype=torch.int64)
    mask[301, 7] = 255
    assert summarize(mask).distinct == (0, 255)


@pytest.mark.parametrize(
    ("value", "batched", "where"),
    [
        (with_nan(ramp(20), 13), False, "in column 13"),
        (with_nan(ramp(8, 20), (slice(None), [2, 13])), True, "in columns 2, 13"),
        (with_nan(ramp(3, 8, 8), 2), False, "in channel 2"),
        (with_nan(ramp(3, 8, 8), (slice(None), slice(2, 4), 5)), False, "at [:, 2:4, 5]"),
        (with_nan(ramp(16000), 123), False, "at [123]"),
        (with_nan(ramp(8), 3), True, "at [3]"),
        (with_nan(ramp(8), slice(None)), False, "throughout"),
    ],
)
def test_it_says_where_nan_is(value, batched, where):
    assert summarize(value, batched).nan.where == where


def test_the_range_leaves_out_what_is_not_finite():
    summary = summarize(torch.tensor([1.0, float("inf"), 3.0, float("nan")]))
    assert summary.values_text == "values 1, 3; 1 NaN in column 3; 1 infinite in column 1"


@pytest.mark.parametrize("axis", [0, 2])
def test_each_channel_has_its_mean_and_spread(axis):
    image = np.random.default_rng(0).normal([0, 10, 20], [1, 2, 3], (64, 64, 3))
    summary = summarize(np.moveaxis(image, 2, axis))
    assert summary.channel_axis == axis
    assert [round(channel.mean) for channel in summary.channels] == [0, 10, 20]
    assert [round(channel.spread) for channel in summary.channels] == [1, 2, 3]


def test_an_image_that_does_not_decode_keeps_its_type(tmp_path):
    path = tmp_path / "cut.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    with Image.open(path) as image:
        assert str(summarize(image)) == "a PIL image (mode RGB, 64 wide, 64 high)"


def test_a_list_of_texts_is_one_field():
    batch = {"image": ramp(2, 3, 4, 4), "name": ["a", "b"], "meta": {"size": torch.tensor([4, 4])}}
    assert set(summarize_fields(batch, batched=True)) == {("image",), ("name",), ("meta", "size")}
