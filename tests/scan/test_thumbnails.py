import html
import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

import safeloader
from examples import python

RED = (200, 30, 20)


class Photos(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = self.transform(Image.new("RGB", (600, 300), RED))
        if index == 6:
            image[1, 151, 301] = float("nan")
        return image, index


def scan(target):
    return safeloader.scan(target, progress=False, num_workers=0)


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(picture.png)))


def test_a_thumbnail_has_true_colours_and_shows_a_single_nan():
    transforms = pytest.importorskip("torchvision.transforms")
    report = scan(Photos(transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.4] * 3, [0.2] * 3)])))
    (bad,) = [pixels(picture) for picture in report.pictures if picture.findings]
    assert bad.shape == (48, 96, 3)
    assert tuple(bad[0, 0]) == RED
    assert tuple(bad[24, 48]) == (255, 0, 255)


def test_only_a_dataset_with_pictures_asks_for_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert "pip install pillow" in str(scan(TensorDataset(torch.rand(8, 3, 8, 8))))
    assert "pillow" not in str(scan(TensorDataset(torch.rand(8, 100))))


def test_a_group_ends_with_the_call_that_shows_its_first_sample():
    values = torch.rand(20, 5)
    values[[3, 9], 1] = float("nan")
    report = scan(TensorDataset(values))
    for text in str(report), html.unescape(report._repr_html_()):
        assert text.count("safeloader.show(") == 1
        assert "safeloader.show(dataset, [3], steps=True)" in text


def test_importing_does_not_load_the_drawing():
    loaded = python("-c", "import sys, safeloader; print(*sys.modules)").stdout.split()
    assert "safeloader._scan.examples" in loaded
    assert "safeloader._show.drawing" not in loaded
