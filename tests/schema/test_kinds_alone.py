"""What each kind says of one field: right pipelines of the usual libraries, and the faults that resemble them."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from safeloader import SchemaError, kinds
from safeloader._schema.parse import parse

transforms = pytest.importorskip("torchvision.transforms")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
box_convert = pytest.importorskip("torchvision.ops").box_convert
v2 = pytest.importorskip("torchvision.transforms.v2")

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NEAREST = transforms.InterpolationMode.NEAREST


def said(kind, value, image=None, image_kind=None, **others):
    fields = {("x",): value, **{(name,): each for name, each in others.items()}}
    declared = {("x",): kind}
    if image is not None:
        fields["image",] = image
    if image_kind is not None:
        declared["image",] = image_kind
    field = kinds.Field(("x",), fields, declared)
    return list(kind.shape_errors(field)) or list(kind.errors(field)) or list(kind.warnings(field))


def topics(*arguments, **options):
    return [problem.topic for problem in said(*arguments, **options)]


def scene(seed, border=False, roads=0, classes=21):
    """A photo and its mask, with a few objects of random classes."""
    rng = np.random.default_rng(seed)
    mask = PIL.Image.new("L", (160, 120))
    pen = PIL.ImageDraw.Draw(mask)
    for number in range(rng.integers(2, 7)):
        x, y, width, height = *rng.integers(0, 90, 2), *rng.integers(15, 70, 2)
        draw = pen.ellipse if number % 2 else pen.rectangle
        draw((x, y, x + width, y + height), int(rng.integers(1, classes)), 255 if border else None, 2)
    for _ in range(roads):
        pen.line(rng.integers(0, 150, 6).tolist(), int(rng.integers(1, classes)), int(rng.integers(1, 4)))
    colours = rng.integers(30, 200, (256, 3))
    photo = colours[np.array(mask)] + rng.integers(0, 40, (120, 160, 3))
    return PIL.Image.fromarray(photo.astype(np.uint8)), mask


def albumentations(name, *arguments, **options):
    transform = getattr(pytest.importorskip("albumentations"), name)(*arguments, **options)
    return lambda mask: transform(image=np.zeros((120, 160, 3), np.uint8), mask=np.array(mask))["mask"]


def monai(mode):
    resize = pytest.importorskip("monai.transforms").Resize((48, 64, 12), mode=mode)
    return lambda mask: resize(np.array(mask)[None, :, :, None].repeat(9, 3))


RIGHT_MASKS = {
    "as it is": lambda: lambda mask: mask,
    "lists": lambda: lambda mask: np.array(mask).tolist(),
    "v1 small": lambda: transforms.Compose([transforms.Resize((24, 32), NEAREST), transforms.PILToTensor()]),
    "v1 large": lambda: transforms.Resize((224, 224), NEAREST),
    "v2": lambda: v2.Compose([tv_tensors.Mask, v2.RandomResizedCrop(64), v2.RandomRotation(30)]),
    "albumentations": lambda: albumentations("Affine", scale=0.6, rotate=25, p=1),
    "monai": lambda: monai("nearest"),
}
INTERPOLATED = {
    "v1 small": lambda: transforms.Resize((64, 64)),
    "v1 large": lambda: transforms.Resize((224, 224)),
    "v1 four times": lambda: transforms.Resize((480, 640)),
    "v2 plain tensor": lambda: v2.Compose([v2.PILToTensor(), v2.Resize((48, 48))]),
    "floats": lambda: v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Resize((48, 48))]),
    "albumentations": lambda: albumentations("Resize", 96, 96, mask_interpolation=1),
    "monai": lambda: monai("trilinear"),
}


@pytest.mark.parametrize("options", [{}, {"border": True}, {"roads": 5}, {"classes": 3, "roads": 3}], ids=str)
@pytest.mark.parametrize("name", RIGHT_MASKS)
def test_right_masks_are_quiet(name, options):
    torch.manual_seed(0)
    transform = RIGHT_MASKS[name]()
    problems = [each for seed in range(20) for each in said(kinds.Mask(21, 255), transform(scene(seed, **options)[1]))]
    assert len(problems) <= 2
    assert all(problem.needs_most for problem in problems)


@pytest.mark.parametrize("kind", [kinds.Mask(21), kinds.Mask()], ids=["classes", "unknown"])
@pytest.mark.parametrize("name", INTERPOLATED)
def test_an_interpolated_mask_is_told(name, kind):
    transform = INTERPOLATED[name]()
    problems = [each for seed in range(20) for each in said(kind, transform(scene(seed)[1]))]
    assert len(problems) >= 17
    assert all("with nearest" in problem.help for problem in problems)


@pytest.mark.parametrize("border", [False, True])
@pytest.mark.parametrize("kind", [kinds.Mask(21, 255), kinds.Mask()], ids=["classes", "unknown"])
def test_to_tensor_on_a_mask_is_told(kind, border):
    for seed in range(5):
        assert topics(kind, transforms.ToTensor()(scene(seed, border)[1])) == ["divided by 255"]


def test_interpolation_is_told_with_four_classes():
    mask = PIL.Image.new("L", (48, 48))
    PIL.ImageDraw.Draw(mask).ellipse((9, 9, 35, 30), 3)
    assert topics(kinds.Mask(4), transforms.Resize(64)(mask)) == ["interpolated"]


def test_masks_that_only_resemble_a_fault_are_quiet():
    rng = np.random.default_rng(0)
    classes = torch.as_tensor(np.array(scene(1)[1])).long()
    binary = PIL.Image.fromarray((classes.numpy() > 0).astype(np.uint8) * 255)
    one_hot = torch.nn.functional.one_hot(classes, 21).permute(2, 0, 1)
    rows, columns = np.indices((64, 64))
    radius = np.hypot(rows - 32, columns - 32)
    masks = {
        "binary": transforms.ToTensor()(binary),
        "soft": transforms.ToTensor()(binary.resize((50, 40))),
        "one-hot": one_hot,
        "smoothed": one_hot * 0.8 + 0.2 / 21,
        "noise": rng.integers(21, size=(32, 32)),
        "cell wall": (radius < 20).astype(int) + (radius < 18),
        "layers": np.clip((rows - 20 + 4 * np.sin(columns / 12)) // 2, 0, 9),
        "grades": np.digitize(np.sin(rows / 6) + np.sin(columns / 7), [-1, -0.4, 0.2, 0.8, 1.4]),
        "no instances": torch.zeros(0, 8, 8),
    }
    assert [name for name, mask in masks.items() if said(kinds.Mask(21), mask)] == []
    depth = rng.uniform(1, 80, (64, 64)) * (rng.random((64, 64)) < 0.1)
    assert not said(kinds.Mask(), depth)


@pytest.mark.parametrize("image_kind", [kinds.Image(), None], ids=["declared", "plain"])
@pytest.mark.parametrize(
    ("image", "right", "wrong"),
    [
        ((3, 32, 48), [(32, 48), (1, 32, 48), (21, 32, 48), (32, 48, 21), (0, 32, 48)], [(48, 32), (1, 32, 32)]),
        ((32, 48, 3), [(32, 48), (1, 32, 48)], [(48, 32), (48, 3)]),
        ((32, 48), [(32, 48), (1, 32, 48)], [(32, 47)]),
        ((1, 20, 24, 28), [(1, 20, 24, 28), (20, 24, 28), (3, 20, 24, 28)], [(1, 20, 24, 27), (19, 24, 28)]),
        ((20, 24, 28), [(20, 24, 28), (1, 20, 24, 28)], [(19, 24, 28)]),
    ],
)
def test_a_mask_has_the_size_of_its_image(image, right, wrong, image_kind):
    for shape in right:
        assert not said(kinds.Mask(21), torch.zeros(shape), torch.zeros(image), image_kind)
    for shape in wrong:
        assert topics(kinds.Mask(21), np.zeros(shape), np.zeros(image), image_kind) == ["another size than its image"]


def test_the_classes_of_a_mask_are_its_range():
    assert kinds.Mask(21, ignore=255).limits(parse("[...]")).ranges == ((0, 20), (255, 255))
    assert kinds.Mask(21, ignore=255).limits(parse("[...] in 1..")).ranges == ((1, 20), (255, 255))
    assert kinds.Mask(1).limits(parse("[...]")).ranges == ((0, 1),)
    assert kinds.Mask().limits(parse("[...]")).ranges == ()


def test_an_image_that_is_divided_twice_is_told():
    library = pytest.importorskip("albumentations")
    photo = scene(0)[0]
    once, normalize = transforms.ToTensor()(photo), transforms.Normalize(MEAN, STD)
    pixels = np.array(photo)
    dark = transforms.ToTensor()(pixels // 90)
    right = [photo, pixels, once, normalize(once), library.Normalize()(image=pixels)["image"], dark, normalize(dark)]
    assert [said(kinds.Image(), image) for image in [*right, torch.zeros(3, 8, 8)]] == [[]] * 8
    in_albumentations = library.Normalize()(image=(pixels / 255).astype(np.float32))["image"]
    for image in once / 255, normalize(once / 255), normalize(once) / 255, in_albumentations, once[0] / 255:
        (problem,) = said(kinds.Image(), image)
        assert "255 twice" in problem.text
        assert problem.needs_most


def test_the_shapes_of_images():
    for shape in (28, 28), (3, 2, 2), (32, 32, 4), (13, 64, 64), (1, 16, 16, 8):
        assert not said(kinds.Image(), torch.rand(shape))
    for shape in (784,), (), (32, 3, 32), (1, 3, 32, 32), (1, 32, 32, 3), (3, 0, 32):
        assert said(kinds.Image(), torch.rand(shape))
    assert not said(kinds.Image("T×3×H×W"), torch.rand(8, 3, 32, 32))


BOXES = torch.tensor([[10.0, 20, 60, 70], [100, 60, 150, 110]])
PHOTO = torch.zeros(3, 120, 160)
SIDES = torch.tensor([160, 120, 160, 120])


@pytest.mark.parametrize("name", ["xyxy", "xywh", "cxcywh"])
def test_right_boxes_are_quiet(name):
    boxes = box_convert(BOXES, "xyxy", name)
    for value in boxes, boxes.numpy(), boxes.tolist(), boxes.long(), boxes[0], boxes[:0], []:
        assert not said(kinds.Boxes(name), value, PHOTO)
    assert not said(kinds.Boxes(name), boxes, scene(0)[0], labels=[1, 2])
    assert not said(kinds.Boxes(name, normalized=True), boxes / SIDES, PHOTO)
    assert not said(kinds.Boxes(name), tv_tensors.BoundingBoxes(boxes, format=name.upper(), canvas_size=(120, 160)))
    assert not said(kinds.Boxes(name), torch.cat([boxes, torch.zeros(1, 4)]), PHOTO, labels=[1, 2, -1])


def test_wrong_boxes_are_told():
    (problem,) = said(kinds.Boxes("xyxy"), box_convert(BOXES, "xyxy", "xywh"), PHOTO)
    assert "no area as xyxy: row 1 of 2" in problem.text
    assert "fit xywh" in problem.help
    (problem,) = said(kinds.Boxes("xywh"), BOXES, PHOTO)
    assert "outside the image, which is 160 wide and 120 high" in problem.text
    assert "fit xyxy" in problem.help
    (problem,) = said(kinds.Boxes("xywh"), [[20, 20, 150, 108]], PHOTO)
    assert "fit the format xyxy" in problem.text
    assert topics(kinds.Boxes(), BOXES / SIDES, PHOTO) == ["fractions for pixels"]
    assert topics(kinds.Boxes("yolo"), BOXES, PHOTO) == ["outside the image"]
    assert topics(kinds.Boxes(), BOXES, PHOTO, labels=torch.tensor([1])) == ["another count than the labels"]
    assert topics(kinds.Boxes(), [], PHOTO, labels=[1]) == ["another count than the labels"]
    assert topics(kinds.Boxes(), BOXES.T, PHOTO) == ["shape"]
    assert topics(kinds.Boxes(), BOXES * torch.nan, PHOTO) == ["not finite"]
    on_a_small_canvas = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(64, 64))
    assert topics(kinds.Boxes(), on_a_small_canvas) == ["outside the image"]
    assert topics(kinds.Boxes("xywh"), on_a_small_canvas) == ["own format"]


def test_boxes_that_only_resemble_a_fault_are_quiet():
    assert not said(kinds.Boxes(), BOXES + 14, PHOTO)
    assert not said(kinds.Boxes(labels=False), BOXES, PHOTO, labels=[1])
    assert not said(kinds.Boxes(), BOXES, PHOTO, label=3)
    assert not said(kinds.Boxes("cxcywh"), box_convert(BOXES, "xyxy", "cxcywh") / SIDES, PHOTO)
    assert not said(kinds.Boxes("xywhr"), [[10, 10, 150, 20, 45]], PHOTO)


def test_recordings():
    time = np.arange(16000) / 16000
    speech = np.random.default_rng(0).normal(size=16000).cumsum() * np.sin(time * 9) ** 2
    speech /= np.abs(speech).max()
    tones = [np.sin(2 * np.pi * hertz * time).astype(np.float32) for hertz in (50, 440, 1000, 4000)]
    for wave in speech, speech / 500, (speech * 32767).astype(np.int16), np.stack([speech] * 2), *tones:
        assert not said(kinds.Audio(), wave)
    for wave in np.zeros(800), speech / 32768, np.full(800, 128, np.uint8):
        assert "silent" in said(kinds.Audio(), wave)[0].text
    loud = (speech * 3).clip(-1, 1)
    for wave in loud, loud / 2, (loud * 32767).astype(np.int16), np.pad(loud, 90000), (tones[1] * 2).clip(-1, 1):
        assert topics(kinds.Audio(), wave) == ["clipped"]
    for shape in (80, 300), (1, 1, 800), (0,), ():
        assert topics(kinds.Audio(), torch.rand(shape)) in (["shape"], ["empty"])


def test_columns():
    kind = kinds.Columns(["age", "pay", "rent"])
    for value in [1, 2.0, 3], torch.zeros(3), np.zeros((7, 3)):
        assert not said(kind, value)
    assert said(kind, torch.zeros(4))[0].text == "has 4 columns, expected 3: ['age', 'pay', 'rent']"
    assert "transpose" in said(kind, torch.zeros(3, 7))[0].help


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: kinds.Mask("H×W"), "shape="),
        (lambda: kinds.Mask(0), "at least 1"),
        (lambda: kinds.Mask(2.5), "whole number"),
        (lambda: kinds.Mask(2, ignore="void"), "ignore must be"),
        (lambda: kinds.Boxes("xyhw"), "not a format"),
        (lambda: kinds.Boxes(normalized="yes"), "True or False"),
        (lambda: kinds.Columns("age"), "names in their order"),
        (lambda: kinds.Columns([]), "at least one"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(SchemaError, match=words):
        make()
