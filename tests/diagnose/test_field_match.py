"""A file is named only if the field at fault came from it."""

import concurrent.futures

import numpy as np
import pytest

from examples import Made, error_of, warnings_of

SIZE, BAD = 24, 13


def spoiled(image, fault):
    return {"nan": image * np.nan, "range": image + 5, "shape": image[:, :5], "raises": -image, "rule": -image}[fault]


def finding_of(dataset, fault, replay, field=0):
    schema = [None, None]
    schema[field] = "float[6, 6] finite in 0..1"
    options = {"validate": lambda sample: bool(sample[field].min() >= 0)} if fault == "rule" else {"schema": (*schema,)}
    finding = error_of(dataset, replay=replay, **options).finding
    assert finding.index == BAD
    return finding


def checked(image, fault):
    if fault == "raises" and image.min() < 0:
        raise ValueError("math domain error")
    return image


class Files:
    """Images, of which one is bad, and a healthy file beside each."""

    def __init__(self, folder, fault, beside):
        self.folder, rng = folder, np.random.default_rng(0)
        for index in range(SIZE):
            image = rng.random((6, 6), np.float32)
            np.save(self.path("x", index), spoiled(image, fault) if index == BAD else image)
            others = {"mask": rng.integers(0, 2, (6, 6), np.uint8), "depth": rng.random((6, 6), np.float32)}
            np.save(self.path("y", index), others.get(beside, np.array(index % 3)))

    def path(self, kind, index):
        return str(self.folder / f"{kind}{index}.npy")

    def read(self, kind, index):
        return np.load(self.path(kind, index))


def preloaded(files):
    return [files.read("x", index) for index in range(SIZE)].__getitem__


def in_a_thread(files):
    def read(index):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(files.read, "x", index).result()

    return read


FAULTS = ["nan", "range", "shape", "raises", "rule"]


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("images", "beside"), [(preloaded, "mask"), (in_a_thread, "depth"), (preloaded, "label")])
def test_the_file_of_another_field_is_only_listed(images, beside, fault, replay, tmp_path):
    files = Files(tmp_path, fault, beside)
    read = images(files)
    dataset = Made(SIZE, lambda i: (files.read("y", i), checked(read(i), fault)))
    finding = finding_of(dataset, fault, replay, field=1)
    assert finding.file is None
    assert files.path("y", BAD) in finding.files


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("fault", ["nan", "range", "shape", "raises"])
def test_the_file_of_the_odd_field_is_named_beside_a_field_from_memory(fault, replay, tmp_path):
    files = Files(tmp_path, fault, "mask")
    masks = [files.read("y", index) for index in range(SIZE)]
    dataset = Made(SIZE, lambda i: (checked(files.read("x", i), fault), masks[i]))
    assert finding_of(dataset, fault, replay).file == files.path("x", BAD)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("images", [preloaded, in_a_thread])
def test_a_healthy_file_that_is_subtracted_is_not_named(images, replay, tmp_path):
    files = Files(tmp_path, "nan", "depth")
    read = images(files)
    (finding,) = warnings_of(Made(SIZE, lambda i: read(i) - files.read("y", i)), replay=replay)
    assert (finding.index, finding.file) == (BAD, None)


@pytest.mark.parametrize("replay", [False, True])
def test_a_mask_is_not_named_for_an_image_from_hdf5(replay, tmp_path):
    h5py, files = pytest.importorskip("h5py"), Files(tmp_path, "nan", "mask")
    with h5py.File(tmp_path / "images.h5", "w") as store:
        store["x"] = np.stack([files.read("x", index) for index in range(SIZE)])

    def pair(index):
        with h5py.File(tmp_path / "images.h5") as store:
            return store["x"][index], files.read("y", index)

    assert finding_of(Made(SIZE, pair), "nan", replay).file in (None, str(tmp_path / "images.h5"))
