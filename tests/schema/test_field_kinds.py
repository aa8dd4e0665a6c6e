import numpy as np
import pytest
import torch
from PIL import Image

from safeloader._core.fields import leaves
from safeloader._schema.field_kinds import FieldKind, kinds_of
from safeloader._schema.specs import Array, Dimension, Keyed, Positional


def kinds(sample, spec=None):
    return kinds_of(dict(leaves(sample)), spec)


def names(sample):
    return {path[-1]: kind.name for path, kind in kinds(sample).items()}


@pytest.mark.parametrize(
    ("shape", "name", "axes"),
    [
        ((3, 32, 32), "image", "CHW"),
        ((32, 32, 3), "image", "HWC"),
        ((28, 28), "image", "HW"),
        ((13, 32, 32), "image", "CHW"),
        ((32, 32, 32), "volume", "DHW"),
        ((1, 32, 32, 20), "volume", "CDHW"),
        ((8, 3, 32, 32), "video", "TCHW"),
        ((3, 8, 32, 32), "video", "CTHW"),
        ((8, 32, 32, 3), "video", "THWC"),
        ((16000,), "audio", None),
        ((2, 16000), "audio", None),
        ((96, 7), "columns", None),
        ((12,), "columns", None),
    ],
)
def test_a_kind_is_guessed_from_the_shape(shape, name, axes):
    assert kinds((torch.rand(shape), 3, "text")) == {(0,): FieldKind(name, axes=axes)}


def test_a_second_plane_is_a_mask_only_if_it_has_few_values():
    image = torch.rand(3, 16, 16)
    assert names((image, torch.randint(5, (1, 16, 16)) / 255))[1] == "mask"
    assert names((image, torch.randint(99, (16, 16))))[1] == "mask"
    assert names((image, torch.rand(1, 16, 16)))[1] == "image"
    assert names({"image": image, "soft_mask": torch.rand(1, 16, 16)})["soft_mask"] == "mask"


def test_types_make_a_kind_certain():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[1, 1, 2, 2]], format="XYWH", canvas_size=(8, 8))
    sample = (Image.new("RGB", (8, 8)), tv_tensors.Mask(torch.zeros(8, 8)), boxes)
    assert list(kinds(sample).values()) == [
        FieldKind("image", True, axes="HWC"),
        FieldKind("mask", True, axes="HW"),
        FieldKind("boxes", True, "xywh"),
    ]


def test_the_names_of_hugging_face():
    ids = list(range(10))
    tokens = FieldKind("tokens", True)
    sample = {"input_ids": ids, "attention_mask": [1] * 10, "labels": ids}
    assert kinds(sample) == {("input_ids",): tokens, ("labels",): tokens}
    assert names({"pixel_values": torch.rand(3, 8, 8), "labels": ids}) == {"pixel_values": "image", "labels": "columns"}
    assert names({"input_features": torch.rand(80, 300)}) == {"input_features": "spectrogram"}


def test_named_axes_settle_the_layout():
    spec = Array((Dimension("H"), Dimension("W"), Dimension()))
    image = np.zeros((4, 9, 5))
    assert kinds((image, 0))[0,].axes == "CHW"
    assert kinds((image, 0), spec)[0,].axes == "HWC"
    assert kinds((0, image), Positional((None, spec)))[1,].axes == "HWC"
    assert kinds({"x": image}, Keyed((("x", spec),)))["x",].axes == "HWC"


def test_a_plane_of_small_integers_is_a_mask_even_by_itself():
    classes = torch.arange(256).view(16, 16) % 5
    assert names((classes,)) == names((Image.fromarray(classes.byte().numpy()),)) == {0: "mask"}
    assert names((classes * 60,)) == names((classes[:8, :8],)) == {0: "image"}


def test_a_short_recording_is_known_by_its_name():
    assert names({"audio": {"array": np.zeros(900), "sampling_rate": 8000}}) == {"array": "audio"}
