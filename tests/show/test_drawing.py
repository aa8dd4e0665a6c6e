import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from safeloader._core.fields import leaves
from safeloader._schema.field_kinds import kinds_of
from safeloader._show.content import Context, Normalization
from safeloader._show.drawing import figures_of
from safeloader._show.palette import NOT_FINITE, NOT_FINITE_ENTRY, colour_of

IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RED = (200, 30, 20)


@pytest.fixture(autouse=True)
def _own_faults_are_raised(monkeypatch):
    monkeypatch.setenv("SAFELOADER_DEBUG", "1")


def figures(sample, **known):
    fields = dict(leaves(sample))
    return figures_of(fields, Context(kinds_of(fields), **known))


def figure(sample, **known):
    (only,) = figures(sample, **known)
    return only


def pixels(drawn):
    return np.asarray(Image.open(io.BytesIO(drawn.png))).astype(int)


def where(drawn, colour):
    """The top, left, bottom and right of the pixels that have this colour."""
    rows, columns = np.nonzero((pixels(drawn) == colour).all(axis=2))
    return rows.min(), columns.min(), rows.max(), columns.max()


def texts(drawn):
    return [text for _, text in drawn.legend]


def photo(size=24):
    return (torch.tensor(RED) / 255).view(3, 1, 1).repeat(1, size, size)


def normalized(image, normalization=IMAGENET):
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in normalization)
    return (image - mean) / std


def square(left, value=1):
    mask = torch.zeros(24, 24, dtype=torch.int64)
    mask[4:10, left : left + 6] = value
    return mask


@pytest.mark.parametrize(
    "image",
    [
        photo(),
        photo().half(),
        photo().bfloat16(),
        photo() * 255,
        photo().permute(1, 2, 0).numpy(),
        np.full((500, 700, 3), RED, np.uint8),
        np.full((24, 24, 3), RED, np.uint16),
        Image.new("RGB", (3, 3), RED),
        Image.new("RGBA", (24, 24), RED),
        Image.new("RGB", (24, 24), RED).quantize(),
        Image.new("RGB", (24, 24), RED).convert("CMYK"),
    ],
)
def test_a_red_photo_is_red_in_any_layout_and_dtype(image):
    drawn = figure((image, 3))
    assert np.abs(pixels(drawn)[5, 5] - RED).max() <= 1
    assert "as it is" in drawn.caption


@pytest.mark.parametrize("mode", ["1", "L", "LA", "I", "I;16", "F", "HSV", "YCbCr", "LAB", "PA"])
def test_every_mode_of_pillow_is_drawn(mode):
    assert len(pixels(figure(Image.new(mode, (8, 8))))) == 192


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_red_photo_is_red_after_normalize(dtype):
    drawn = figure(normalized(photo()).to(dtype), normalizations=(IMAGENET,))
    assert np.abs(pixels(drawn) - RED).max() <= 1
    assert drawn.caption == "Normalize undone"


def test_normalize_is_not_undone_in_a_field_that_it_was_not_applied_to():
    drawn = figures((normalized(photo()), photo()), normalizations=(IMAGENET,))
    assert [tuple(pixels(each)[0, 0]) for each in drawn] == [RED, RED]


def test_other_values_are_scaled_and_the_caption_says_so():
    assert figure(torch.linspace(-3, 5, 64).view(8, 8)).caption == "scaled from -3 to 5"
    twice = figure(normalized(normalized(photo())), normalizations=(IMAGENET, IMAGENET))
    assert "undoing Normalize would give" in twice.caption


def test_faults_stay_visible():
    for drawn in figure(photo() / 255), figure(normalized(photo() / 255), normalizations=(IMAGENET,)):
        assert pixels(drawn).max() <= 1
        assert "0.3% of white" in drawn.caption
    assert tuple(pixels(figure(normalized(photo().flip(0)), normalizations=(IMAGENET,)))[0, 0]) == RED[::-1]


def test_a_moved_mask_moves_and_the_image_stays_recognisable():
    left, right = (figure((photo(), square(at, 2)), class_names={2: "cat"}) for at in (2, 12))
    assert where(left, colour_of(2)) == (32, 196 + 16, 79, 196 + 63)
    assert where(right, colour_of(2)) == (32, 196 + 96, 79, 196 + 143)
    assert (pixels(left)[:, :192] == RED).all()
    assert tuple(pixels(left)[150, 300]) == RED
    assert left.paths == ((0,), (1,))
    assert texts(left) == ["0 (clear)", "2 cat"]


def test_a_class_has_one_colour_whatever_else_occurs_and_however_it_is_stored():
    mask = square(2, 3) + square(12, 1)
    one_hot = torch.nn.functional.one_hot(mask, 20)
    forms = [square(2, 3), mask[None].float(), one_hot, one_hot.permute(2, 0, 1), Image.fromarray(mask.byte().numpy())]
    for form in forms:
        assert where(figure((photo(), form)), colour_of(3)) == (32, 212, 79, 259)


def test_a_mask_of_another_size_is_drawn_by_itself():
    image, mask = figures((photo(32), square(2)))
    assert (pixels(image) == RED).all()
    assert "it is 24×24 and the image is 32×32" in mask.caption


def test_class_numbers_divided_by_255_do_not_look_right():
    drawn = figure((photo(), square(2, 3)[None] / 255))
    assert "divided by 255" in drawn.caption
    assert texts(drawn) == ["0 (clear)", "0.0118 = 3/255"]
    assert drawn.png != figure((photo(), square(2, 3))).png


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (square(2).bool(), "binary mask"),
        (square(2) * 0, "every value drawn is 0"),
        (torch.arange(24 * 24).view(24, 24).clamp(max=255) / 255, "soft mask from 0 to 1"),
        (square(2, 3) + square(12) / 2, "between whole numbers"),
        (torch.stack([square(2), square(4)]), "2 masks, one in each channel"),
        (np.full((24, 24, 3), 128, np.uint8), "its own colours"),
    ],
)
def test_the_caption_says_what_sort_of_mask_it_is(mask, words):
    assert words in figure({"image": photo(), "mask": mask}).caption


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize("left", [2, 12])
def test_a_box_is_drawn_where_its_format_says(box_format, left):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    row = {"XYXY": [left, 8, left + 6, 20], "XYWH": [left, 8, 6, 12], "CXCYWH": [left + 3, 14, 6, 12]}[box_format]
    drawn = figure((photo(), tv_tensors.BoundingBoxes([row], format=box_format, canvas_size=(24, 24))))
    assert np.allclose(where(drawn, colour_of(1)), (64, left * 8, 160, left * 8 + 48), atol=1)
    assert f"1 box, as {box_format.lower()}" in drawn.caption


def test_a_rotated_box_has_the_corners_that_torchvision_gives_it():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision.tv_tensors import BoundingBoxes

    if not hasattr(v2, "ClampKeyPoints"):
        pytest.skip("this torchvision has no rotated boxes")
    boxes = BoundingBoxes([[6.0, 10, 10, 4, 30]], format="XYWHR", canvas_size=(24, 24))
    places = [
        where(figure((photo(), v2.ConvertBoundingBoxFormat(name)(boxes))), colour_of(1))
        for name in ("XYWHR", "CXCYWHR", "XYXYXYXY")
    ]
    assert np.allclose(places, places[2], atol=1)


def test_boxes_without_a_format_say_what_is_assumed_and_what_is_odd():
    boxes = torch.tensor([[2, 2, 9, 9], [9, 9, 3, 3], [5, 5, 90, 9], [0, 0, float("nan"), 1]])
    drawn = figure((photo(), {"boxes": boxes, "labels": torch.tensor([3, 3, 4, 4])}), class_names={3: "猫"})
    assert (
        "4 boxes, assumed to be xyxy, 1 with NaN or infinity, 1 with no area, 1 past the image's edge" in drawn.caption
    )
    assert drawn.legend == ((colour_of(3), "3 猫"), (colour_of(4), "4"))


def test_boxes_in_lists_keep_their_labels():
    assert texts(figure({"image": photo(), "bboxes": [[1, 1, 5, 5], [6, 6, 9, 9]], "labels": ["a", "b"]})) == ["a", "b"]
    coco = figure((photo(), [{"bbox": [9, 9, 4, 4], "category_id": 7}]))
    assert coco.caption.endswith("1 box, assumed to be xywh")
    assert texts(coco) == ["7"]


def test_a_sample_with_no_objects():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    drawn = figure((photo(), {"boxes": torch.zeros(0, 4), "masks": tv_tensors.Mask(torch.zeros(0, 24, 24))}))
    assert "no instances; 0 boxes" in drawn.caption


def test_a_volume_shows_its_middle_slices_with_its_mask():
    volume, label = torch.zeros(1, 24, 24, 24), torch.zeros(1, 24, 24, 24)
    volume[0, 12] = 1
    label[0, 4:10, 12, 4:10] = 2
    drawn = figure({"image": volume, "label": label})
    assert (pixels(drawn)[:, :192] == 255).all()
    assert where(drawn, colour_of(2)) == (32, 196 + 32, 79, 196 + 79)


def test_a_video_shows_frames_from_its_first_to_its_last():
    drawn = figure(torch.arange(10, dtype=torch.uint8).mul(20).view(10, 1, 1, 1).expand(10, 3, 8, 8))
    assert pixels(drawn)[0, ::196, 0].tolist() == [0, 60, 120, 180]
    assert "frames 0, 3, 6, 9 of 10" in drawn.caption


def test_a_quiet_waveform_looks_quiet():
    loud, quiet = (where(figure(torch.arange(16000).sin() * level), colour_of(1)) for level in (1, 0.1))
    assert loud[2] - loud[0] > 8 * (quiet[2] - quiet[0]) > 0


def test_a_spectrogram_has_its_first_row_at_the_bottom():
    powers = torch.full((1, 40, 100), 1e-6)
    powers[0, 0] = 1
    drawn = figure({"mel": powers})
    assert pixels(drawn)[-1].sum() > pixels(drawn)[0].sum()
    assert "decibels" in drawn.caption


def test_long_rows_are_lines_and_short_ones_get_no_figure():
    assert texts(figure(torch.rand(96, 2))) == ["column 0", "column 1"]
    assert figures((torch.rand(12), torch.arange(100), 3, "text", None)) == []


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("x", (3, 8, 8)),
        ("x", (1, 3001, 2001)),
        ("x", (9, 64, 64)),
        ("x", (500_000,)),
        ("x", (50,)),
        ("mel", (80, 3000)),
    ],
)
def test_a_single_nan_has_a_colour_of_its_own(name, shape):
    values = torch.rand(shape)
    assert NOT_FINITE_ENTRY not in figure({name: values}).legend
    values.view(-1)[-2] = float("nan")
    drawn = figure({name: values})
    assert NOT_FINITE_ENTRY in drawn.legend
    assert 0 < (pixels(drawn) == NOT_FINITE).all(axis=2).mean() < 0.1


@pytest.mark.parametrize("name", ["x", "image", "mask", "mel", "audio", "boxes", "video"])
def test_odd_values_are_drawn_or_left_out(name):
    shapes = [(1,), (4,), (40,), (1, 1), (5, 4), (24, 24), (2, 24, 24), (2, 9, 9, 9), (0, 4), (4, 3000)]
    odd = [torch.full(shape, value) for shape in shapes for value in (float("nan"), float("inf"), 3e38, 1j, True)]
    odd += [torch.eye(24).to_sparse(), torch.empty(3, 8, 8, device="meta"), np.full((8, 8), "a")]
    for value in odd:
        fields = {("photo",): photo(), (name,): value}
        assert figures_of(fields, Context(kinds_of(fields), (IMAGENET,)), side=24)[0].paths[0] == ("photo",)


def test_drawing_needs_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError):
        figures(photo())
