"""Doing what a help line says keeps the data's values."""

import numpy as np
import pytest
import torch
from PIL import Image

from examples import Made, error_of
from safeloader import scan
from systems import needs_replay

SIZE, BAD = 24, 13
RNG = np.random.default_rng(0)


def save_all(folder, usual, odd, suffix="png"):
    paths = [str(folder / f"{index:02}.{suffix}") for index in range(SIZE)]
    for index, path in enumerate(paths):
        (odd if index == BAD else usual).save(path)
    return paths


def palette_mask(classes=4):
    mask = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8) % classes)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128, 128, 0, 128])
    return mask


def only_finding(target, **options):
    (finding,) = scan(target, num_workers=0, progress=False, **options).findings
    assert finding.index == BAD
    return finding


@pytest.mark.parametrize(("dtype", "words"), [(np.uint16, "16-bit"), (np.int32, "32-bit"), (np.float32, "float")])
@pytest.mark.parametrize("how", ["folder", "loader"])
def test_a_deep_image_is_not_to_be_converted(dtype, words, how, tmp_path):
    deep = Image.fromarray(RNG.integers(300, 4096, (8, 8)).astype(dtype))
    paths = save_all(tmp_path, Image.new("RGB", (8, 8)), deep, "tif")
    dataset = Made(SIZE, lambda i: np.atleast_3d(np.array(Image.open(paths[i]), np.float32)))
    finding = only_finding(tmp_path) if how == "folder" else error_of(dataset).finding
    assert words in finding.help[0]
    assert "convert(" not in str(finding)


def test_a_16_bit_image_is_not_to_be_cast_to_8(tmp_path):
    save_all(tmp_path, Image.new("L", (8, 8)), Image.fromarray(np.full((8, 8), 4000, np.uint16)))
    assert "rescale" in only_finding(tmp_path).help[0]


@pytest.mark.parametrize("flag", ["IMREAD_GRAYSCALE", "IMREAD_UNCHANGED"])
def test_a_palette_mask_that_its_reader_spoils_is_not_blamed(flag, tmp_path):
    cv2 = pytest.importorskip("cv2")
    paths = save_all(tmp_path, Image.new("L", (8, 8), 1), palette_mask())
    finding = only_finding(Made(SIZE, lambda i: cv2.imread(paths[i], getattr(cv2, flag))), schema="int[H, W] in 0..3")
    assert (finding.blame, "palette" in finding.help[0]) == ("nothing", True)


@needs_replay
def test_a_palette_mask_with_a_wrong_index_is_blamed(tmp_path):
    paths = save_all(tmp_path, Image.new("L", (8, 8), 1), palette_mask(classes=6))
    finding = only_finding(Made(SIZE, lambda i: np.array(Image.open(paths[i]))), schema="int[H, W] in 0..3")
    assert finding.blame == "file"


def help_for(odd, schema):
    return " ".join(error_of([odd] * 4, schema=schema).finding.help)


@pytest.mark.parametrize(
    ("values", "dtype", "keeps"),
    [([1.0, 2.0], "int64", True), ([0.5, 2.0], "int64", False), ([3, 300], "uint8", False), ([1e6], "float16", False)],
)
def test_a_cast_is_advised_only_if_it_keeps_the_values(values, dtype, keeps):
    assert ("cast it" in help_for(torch.tensor(values), f"{dtype}[N]")) == keeps


@pytest.mark.parametrize(("values", "is_binary"), [([0, 255], True), ([0, 1, 255], False), ([0, 128, 255], False)])
def test_only_a_mask_of_two_values_is_to_be_compared_with_zero(values, is_binary):
    assert ("mask > 0" in help_for(torch.tensor([values]), "int[H, W] in 0..1")) == is_binary


def test_a_palette_image_is_not_to_be_scaled():
    assert "ToTensor" not in help_for(palette_mask(), None)
