"""The line, origin and help of a finding agree with what happened to the sample."""

import numpy as np
import pytest
import torch
from PIL import Image

from examples import Made, error_of
from systems import needs_replay

v2 = pytest.importorskip("torchvision.transforms.v2")


def test_the_line_is_the_users_and_not_one_compiled_into_pandas():
    table = pytest.importorskip("pandas").DataFrame({"a": np.arange(20.0)}).drop(7)
    finding = error_of(Made(19, lambda i: table.loc[i, "a"])).finding
    assert "test_origin.py" in finding.at
    assert "raised again" not in str(finding)


@needs_replay
@pytest.mark.parametrize(("schema", "change"), [("[400..]", torch.clone), ("[1, 400..]", lambda x: x[None])])
def test_an_empty_clip_among_clips_of_many_lengths_is_empty_in_its_file(tmp_path, schema, change):
    for index in range(12):
        np.save(tmp_path / f"{index}.npy", np.ones((index != 5) * (500 + index), np.float32))
    dataset = Made(12, lambda i: change(torch.from_numpy(np.load(tmp_path / f"{i}.npy"))))
    finding = error_of(dataset, batch_size=1, schema=f"float32{schema}").finding
    assert finding.origin == "already float32[0] when read from the file"


@needs_replay
def test_a_transform_that_drops_the_colours_is_not_mended_by_converting_the_file():
    gray, colour = v2.Compose([v2.Grayscale(), v2.ToImage()]), v2.Compose([v2.ToImage()])
    finding = error_of(
        Made(16, lambda i: (gray if i == 9 else colour)(Image.new("RGB", (8, 8)))), batch_size=16
    ).finding
    assert (finding.index, finding.transform) == (9, "Grayscale")
    assert finding.help[0].startswith("Grayscale does not give three channels")
    assert "convert(" not in str(finding)


@needs_replay
def test_a_transform_that_drops_the_colours_of_every_sample_is_named():
    chain = v2.Compose([v2.Grayscale(), v2.ToImage()])
    finding = error_of(Made(8, lambda i: chain(Image.new("RGB", (8, 8)))), schema="uint8[3, 8, 8]").finding
    assert finding.transform == "Grayscale"
    assert "convert(" not in str(finding)


class Paired:
    """A chain that checks its inputs before it runs its transforms, as that of albumentations does."""

    def __init__(self):
        self.transforms = [lambda array: array[:8, :8]]

    def __call__(self, image, mask, is_refused):
        if is_refused or image.shape[:2] != mask.shape:
            raise ValueError("refused")
        for transform in self.transforms:
            image, mask = transform(image), transform(mask)
        return image, mask


@needs_replay
@pytest.mark.parametrize("sizes_differ", [True, False])
def test_an_image_and_a_mask_of_different_sizes(tmp_path, sizes_differ):
    for index in range(12):
        np.save(tmp_path / f"image{index}.npy", np.ones((20 + index, 30, 3), np.uint8))
        np.save(tmp_path / f"mask{index}.npy", np.ones((20 + index, 30), np.uint8))
    if sizes_differ:
        np.save(tmp_path / "mask7.npy", np.ones((23, 23), np.uint8))
    chain = Paired()

    def load(index):
        return chain(np.load(tmp_path / f"image{index}.npy"), np.load(tmp_path / f"mask{index}.npy"), index == 7)

    finding = error_of(Made(12, load)).finding
    assert finding.origin.startswith("raised in Paired on uint8[27, 30, 3] and uint8[2")
    assert ("image7.npy is uint8[27, 30, 3] and " in str(finding)) == sizes_differ
    assert ("mask7.npy is uint8[23, 23]" in str(finding)) == sizes_differ
