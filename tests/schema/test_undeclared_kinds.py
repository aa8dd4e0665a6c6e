"""What torchvision's tv_tensors may rightly hold, and the faults that resemble it."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from safeloader import SafeDataLoader, Schema, kinds

tv_tensors = pytest.importorskip("torchvision.tv_tensors")

ROWS, COLUMNS = torch.meshgrid(torch.arange(96), torch.arange(96), indexing="ij")
BOXES = torch.tensor([[5.0, 8, 40, 50], [30, 20, 90, 70], [50, 60, 70, 90]])
PADDED = torch.cat([BOXES, torch.zeros(2, 4)])


def discs(*values):
    classes = torch.zeros(96, 96)
    for number, value in enumerate(values):
        classes[(ROWS - 20 - 25 * number) ** 2 + (COLUMNS - 25 - 20 * number) ** 2 < 300] = value
    return classes


def interpolated(classes):
    return F.interpolate(classes[None, None, ::2, ::2], size=96, mode="bilinear")[0, 0]


def mask(values):
    return [tv_tensors.Mask(values)]


def boxes(rows=BOXES):
    return tv_tensors.BoundingBoxes(rows.clone(), format="XYXY", canvas_size=(96, 96))


def problems_of(make):
    data = [(tv_tensors.Image(torch.rand(3, 96, 96)), *make()) for _ in range(8)]
    loader = SafeDataLoader(data, 4, collate_fn=list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader)
    return [finding.problem for finding in loader.findings]


RIGHT = {
    "boxes padded with zeros": lambda: [boxes(PADDED), torch.tensor([4, 1, 2, 0, 0])],
    "boxes padded with zeros, no labels": lambda: [boxes(PADDED)],
    "boxes and the image's id": lambda: [boxes(), torch.tensor([17])],
    "boxes and captions": lambda: [boxes(), ["a cat", "a cat on a mat"]],
    "boxes and a text": lambda: [{"boxes": boxes(), "input_ids": torch.arange(9), "labels": torch.arange(9)}],
    "a mask at the output's stride": lambda: mask(discs(1, 2)[::4, ::4].long()),
    "no instances": lambda: mask(torch.zeros(0, 1, 1)),
    "an alpha matte": lambda: mask(interpolated(discs(255, 255)).byte()),
    "depths in millimetres": lambda: mask(1000 + 7 * ROWS + COLUMNS),
    "depths that are cut off": lambda: mask((1 + 0.2317 * ROWS + 0.0113 * COLUMNS).clamp(max=10)),
    "superpixels": lambda: mask(ROWS // 3 * 40 + COLUMNS // 3),
}
FAULTS = {
    "a box that a crop has left": ("no area", lambda: [boxes(PADDED), torch.tensor([4, 1, 2, 3, 0])]),
    "a lone box of zeros": ("no area", lambda: [boxes(torch.zeros(1, 4)), torch.tensor([0])]),
    "a label too many": ("another count", lambda: [{"boxes": boxes(), "labels": torch.arange(4)}]),
    "a mask that was not resized": ("another size", lambda: mask(discs(1, 2)[::2, ::2].long())),
    "interpolated": ("interpolation", lambda: mask(interpolated(discs(7, 15, 20)).long())),
    "interpolated floats": ("interpolation", lambda: mask(interpolated(discs(3)))),
    "interpolated beside 255": ("interpolation", lambda: mask(interpolated(discs(7, 255, 20)).long())),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_sample_is_quiet(name):
    assert problems_of(RIGHT[name]) == []


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_resembles_one_is_told(name):
    words, make = FAULTS[name]
    (problem,) = problems_of(make)
    assert words in problem


def test_a_declared_kind_asks_more():
    image = torch.rand(3, 96, 96)
    assert Schema((kinds.Image(), kinds.Mask(3))).check((image, torch.zeros(24, 24)))
    schema = Schema((kinds.Image(), kinds.Boxes(), None))
    assert schema.check((image, BOXES, torch.tensor([17])))
    assert not schema.check((image, PADDED, torch.tensor([4, 1, 2, 0, 0])))
