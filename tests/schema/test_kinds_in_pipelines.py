"""Whole pipelines of the usual libraries, through a loader with kinds."""

import warnings

import numpy as np
import pytest
import torch

from safeloader import SafeDataLoader, SafeLoaderWarning, SampleError, kinds, wrap

tv_tensors = pytest.importorskip("torchvision.tv_tensors")
v2 = pytest.importorskip("torchvision.transforms.v2")

ROWS, COLUMNS = np.indices((90, 120))


def scene(seed):
    """A photo, its mask of classes, and the box and class of each object."""
    rng = np.random.default_rng(seed)
    mask, boxes = np.zeros((90, 120), np.uint8), []
    labels = rng.integers(1, 21, rng.integers(0, 5))
    for label in labels:
        x, y, radius = rng.integers([25, 25, 6], [95, 65, 24])
        mask[np.hypot(COLUMNS - x, ROWS - y) < radius] = label
        boxes.append([x - radius, y - radius, x + radius, y + radius])
    photo = rng.integers(30, 200, (21, 3))[mask] + rng.integers(0, 40, (90, 120, 3))
    return photo.astype(np.uint8), mask, np.array(boxes, np.float32).reshape(-1, 4), labels


def warnings_of(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader)
    return [str(each.message) for each in caught if each.category is SafeLoaderWarning]


def in_torchvision(*last):
    steps = [v2.ToImage(), v2.RandomZoomOut(), v2.RandomRotation(15), v2.RandomResizedCrop(64)]
    steps += [v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True), *last]
    torch.manual_seed(0)
    for photo, mask, boxes, labels in map(scene, range(64)):
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(90, 120))
        image, target = v2.Compose(steps[:4])(photo, {"boxes": boxes, "mask": tv_tensors.Mask(mask)})
        image, found = v2.Compose(steps[4:])(image, {"boxes": target["boxes"], "labels": torch.tensor(labels)})
        yield image, {**target, **found}


@pytest.mark.parametrize(
    "schema", [None, (kinds.Image(), {"boxes": kinds.Boxes(), "mask": kinds.Mask(21)})], ids=["none", "kinds"]
)
def test_torchvision(schema):
    normalize = v2.Normalize([0.45] * 3, [0.22] * 3)
    assert warnings_of(SafeDataLoader(list(in_torchvision(normalize)), 8, collate_fn=list, schema=schema)) == []
    again = v2.Normalize([0] * 3, [255] * 3)
    samples = list(in_torchvision(again, normalize))
    (text,) = warnings_of(SafeDataLoader(samples, 8, collate_fn=list, schema=schema))
    assert "255 twice" in text


@pytest.mark.parametrize("interpolation", [0, 1], ids=["nearest", "bilinear"])
def test_albumentations(interpolation):
    library = pytest.importorskip("albumentations")
    steps = [library.RandomCrop(80, 80), library.Resize(64, 64, mask_interpolation=interpolation), library.Normalize()]
    transform = library.Compose(steps, library.BboxParams("pascal_voc", ["labels"]), seed=0)
    samples = [transform(**dict(zip(("image", "mask", "bboxes", "labels"), scene(seed)))) for seed in range(64)]
    schema = {"image": kinds.Image("H×W×3"), "mask": kinds.Mask(21), "bboxes": kinds.Boxes("pascal_voc")}
    texts = warnings_of(SafeDataLoader(samples, 8, collate_fn=list, schema=schema))
    assert ["with nearest" in text for text in texts] == [True] * interpolation


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_monai(mode):
    monai = pytest.importorskip("monai")
    keys = ["image", "label"]
    steps = [
        monai.transforms.ScaleIntensityd("image"),
        monai.transforms.Spacingd(keys, (1.5, 1.5, 1), mode=("bilinear", mode)),
        monai.transforms.RandSpatialCropSamplesd(keys, (48, 48, 8), num_samples=2),
    ]
    volumes = []
    for photo, mask, _, _ in map(scene, range(24)):
        arrays = (each[None, :, :, None].repeat(10, 3).astype(np.float32) for each in (photo[..., 0], mask))
        volumes.append(dict(zip(keys, arrays)))
    dataset = monai.data.Dataset(volumes, monai.transforms.Compose(steps))
    loader = wrap(
        monai.data.DataLoader(dataset, batch_size=2), schema={"image": kinds.Image(), "label": kinds.Mask(21)}
    )
    texts = warnings_of(loader)
    assert bool(texts) == (mode == "bilinear")
    assert all("with nearest" in text for text in texts)


@pytest.mark.parametrize(
    ("kind", "values", "words"),
    [
        (kinds.Mask(21, 255), [0, 64, 130, 191], "with nearest"),
        (kinds.Mask(21), [0, 21], "the last of 21 is 20"),
        (kinds.Mask(2), [0, 255], "mask > 0"),
        (kinds.Mask(21), [0, -100], "ignore=-100"),
    ],
)
def test_a_class_out_of_range_is_explained(kind, values, words):
    with pytest.raises(SampleError, match=words):
        list(SafeDataLoader([torch.tensor([values] * 4)], schema=kind))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("xyxy", [9, 9, 9, 20]), ("xyxy", [9, 9, 50, 20]), ("xywh", [30, 9, 20, 9]), ("cxcywh", [2, 9, 20, 9])],
)
def test_one_wrong_box_is_found_late_in_an_epoch(name, wrong):
    samples = [{"image": torch.zeros(3, 30, 40), "boxes": torch.tensor([[9.0, 9, 12, 12]])} for _ in range(400)]
    samples[390]["boxes"][0] = torch.tensor(wrong)
    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader(samples, 8, schema={"boxes": kinds.Boxes(name, normalized=False)}))
    assert caught.value.index == 390


@pytest.mark.parametrize("shape", [None, "T, F", "T, 3"])
def test_a_late_sample_with_other_columns_under_a_custom_collate(shape):
    rows = [torch.zeros(5 + index % 7, 4 if index == 400 else 3) for index in range(512)]
    loader = SafeDataLoader(rows, 8, collate_fn=list, schema=kinds.Columns(["x", "y", "z"], shape=shape))
    with pytest.raises(SampleError) as caught:
        list(loader)
    assert (caught.value.index, caught.value.finding.check) == (400, "schema")
