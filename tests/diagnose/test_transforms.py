"""File or transform."""

import pytest
import torch
from PIL import Image

from examples import Made, error_of, warnings_of
from systems import needs_replay

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture(params=[v1, v2], ids=["v1", "v2"])
def T(request):
    return request.param


def photos(folder, transform, odd):
    for number in range(16):
        (odd if number == 9 else Image.new("RGB", (20, 20), "red")).save(folder / f"{number}.png")
    return Made(16, lambda i: transform(Image.open(folder / f"{i}.png")))


@needs_replay
def test_a_sample_that_was_already_odd_blames_no_transform(T, tmp_path, workers):
    chain = T.Compose([T.Resize((8, 8)), T.RandomHorizontalFlip(), T.PILToTensor()])
    finding = error_of(photos(tmp_path, chain, Image.new("L", (20, 20))), num_workers=workers).finding
    assert (finding.file, finding.transform) == (str(tmp_path / "9.png"), None)
    assert "when read from the file" in finding.origin


def test_a_file_that_is_decoded_late_blames_no_transform(T, tmp_path):
    dataset = photos(tmp_path, T.Compose([T.Resize((8, 8)), T.PILToTensor()]), Image.effect_noise((20, 20), 50))
    (tmp_path / "9.png").write_bytes((tmp_path / "9.png").read_bytes()[:200])
    finding = error_of(dataset).finding
    assert (finding.file, finding.transform) == (str(tmp_path / "9.png"), None)
    assert "does not decode" in finding.origin


@needs_replay
def test_the_step_that_raised_is_named_with_its_input(T, tmp_path, workers):
    chain = T.Compose([T.RandomHorizontalFlip(), T.Compose([T.RandomCrop(16), T.PILToTensor()])])
    finding = error_of(photos(tmp_path, chain, Image.new("RGB", (20, 9))), num_workers=workers).finding
    assert finding.transform == "RandomCrop"
    assert "step 1 of 2, inside step 2 of 2" in finding.origin
    assert "20 wide, 9 high" in finding.origin


@needs_replay
def test_the_step_that_made_it_odd_is_named(T, tmp_path):
    def photo(index):
        side = 20 + index
        return chain(Image.new("RGB", (side, side + 4 * (index == 9))))

    chain = T.Compose([T.RandomHorizontalFlip(), T.Resize(16), T.PILToTensor()])
    finding = error_of(Made(16, photo)).finding
    assert "in Resize (step 2 of 3)" in finding.origin
    assert "Resize((16, 16))" in finding.help[0]


@needs_replay
def test_the_step_that_made_a_nan_is_named(T):
    def stretch(x):
        return (x - x.min()) / (x.max() - x.min())

    chain = T.Compose([torch.abs, stretch, torch.neg])
    (finding,) = warnings_of(Made(16, lambda i: chain(torch.rand(3, 4, 4) * (i != 9))), replay=True)
    assert (finding.index, finding.transform) == (9, "stretch")
