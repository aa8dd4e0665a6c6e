"""However a dataset finds its files, the right one is named."""

import functools
import io
import itertools
import os
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from examples import Made, error_of, npy_files
from systems import needs_replay

SIZE, BAD = 24, 13


def transform(array):
    if array.min() < 0:
        raise ValueError("math domain error")
    return torch.from_numpy(np.sqrt(array))


def from_bytes(data):
    return transform(np.load(io.BytesIO(data)))


def a_list(paths):
    return Made(SIZE, lambda i: transform(np.load(paths[i])))


def a_dataframe(paths):
    table = pytest.importorskip("pandas").DataFrame({"path": map(str, paths), "label": 1})
    return Made(SIZE, lambda i: (transform(np.load(table.iloc[i]["path"])), table.iloc[i]["label"]))


def an_f_string(paths):
    return Made(SIZE, lambda i: transform(np.load(f"{paths[0].parent}/item_{500 + i}.npy")))


def a_helper(paths):
    def read(stem):
        with open(os.path.join(paths[0].parent, stem + ".npy"), "rb") as file:
            return np.load(file)

    return Made(SIZE, lambda i: transform(read(paths[i].stem)))


def a_remapped_index(paths):
    dataset = Made(SIZE, lambda i: transform(np.load(dataset.paths[SIZE - 1 - i])))
    dataset.paths = paths[::-1]
    return dataset


def bytes_first(paths):
    return Made(SIZE, lambda i: from_bytes(paths[i].read_bytes()))


def with_a_label_table(paths):
    table = paths[0].with_name("labels.csv")
    table.write_text("1\n" * SIZE)
    return Made(SIZE, lambda i: (int(table.read_text().split()[i]), transform(np.load(paths[i]))))


def with_a_listing(paths):
    return Made(SIZE, lambda i: transform(np.load(sorted(paths[0].parent.glob("*.npy"))[i])))


def a_pair(paths):
    images = [path.rename(path.with_name(f"image_{n}.npy")) for n, path in enumerate(npy_files(paths[0].parent / "x"))]

    def pair(index):
        image = transform(np.load(images[index]))
        return image, transform(np.load(paths[index]))

    return Made(SIZE, pair)


def a_dataset_folder(paths):
    datasets = pytest.importorskip("torchvision.datasets")
    return datasets.DatasetFolder(paths[0].parent.parent, np.load, (".npy",), transform)


def behind_subset_and_concat(paths):
    return Subset(ConcatDataset([Made(5, lambda i: torch.zeros(3, 4, 4)), a_list(paths)]), range(5, 5 + SIZE))


def a_zip(paths):
    with zipfile.ZipFile(name := paths[0].with_name("all.zip"), "w") as archive:
        for path in paths:
            archive.write(path, path.name)

    def member(index):
        with zipfile.ZipFile(name) as archive:
            return from_bytes(archive.read(paths[index].name))

    return Made(SIZE, member), "all.zip", "item_513.npy"


def a_tar(paths):
    with tarfile.open(name := paths[0].with_name("all.tar"), "w") as archive:
        for path in paths:
            archive.add(path, path.name)

    def member(index):
        with tarfile.open(name) as archive:
            return from_bytes(archive.extractfile(paths[index].name).read())

    return Made(SIZE, member), "all.tar", "item_513.npy"


def shards_and_offsets(paths):
    places = []
    for number, path in enumerate(paths):
        with open(shard := path.with_name(f"shard{number // 6}.bin"), "ab") as file:
            places.append((shard, file.tell(), file.write(path.read_bytes())))

    def record(index):
        shard, offset, size = places[index]
        with open(shard, "rb") as file:
            file.seek(offset)
            return from_bytes(file.read(size))

    return Made(SIZE, record), "shard2.bin", f"byte {places[BAD][1]}"


def hdf5_keys(paths):
    h5py = pytest.importorskip("h5py")
    with h5py.File(name := paths[0].with_name("all.h5"), "w") as file:
        for path in paths:
            if path.stat().st_size > 100:
                file[path.stem] = np.load(path)

    def entry(index):
        with h5py.File(name) as file:
            return transform(file[paths[index].stem][()])

    return Made(SIZE, entry), "all.h5", "item_513"


class FileStream(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for path in self.paths:
            yield transform(np.load(path))


STYLES = [
    *(a_list, a_dataframe, an_f_string, a_helper, a_remapped_index, bytes_first, with_a_label_table, with_a_listing),
    *(a_pair, a_dataset_folder, behind_subset_and_concat, a_zip, a_tar, shards_and_offsets, hdf5_keys, FileStream),
]
FAULTS = {
    "read error": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "transform error": lambda path: np.save(path, np.full((3, 4, 4), -1, np.float32)),
    "odd shape": lambda path: np.save(path, np.ones((3, 4, 5), np.float32)),
    "odd values": lambda path: np.save(path, np.full((3, 4, 4), np.inf, np.float32)),
}


@needs_replay
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_file_is_named(style, fault, workers, tmp_path):
    paths = npy_files(tmp_path / "class")
    FAULTS[fault](paths[BAD])
    made = style(paths)
    dataset, file, member = made if isinstance(made, tuple) else (made, "item_513.npy", "")
    finite = "... finite" if style not in (a_pair, with_a_label_table) else (None, "... finite")
    finding = error_of(dataset, num_workers=workers, schema=finite if fault == "odd values" else None).finding
    assert BAD in (finding.index, finding.position)
    if style is FileStream and fault.startswith("odd"):
        assert finding.file is None
    elif style is a_pair and finding.file is None:
        assert sorted(map(os.path.basename, finding.files)) == ["image_13.npy", file]
    else:
        assert os.path.basename(finding.file) == file
        assert member in (finding.member or "")


def test_a_list_of_paths_alone_is_no_evidence(tmp_path):
    dataset = Made(SIZE, lambda i: torch.zeros(5 if i == BAD else 3))
    dataset.paths = npy_files(tmp_path)
    assert error_of(dataset).finding.files == ()


def test_a_label_table_is_not_blamed_for_a_failure_after_it(tmp_path):
    paths, table = npy_files(tmp_path), tmp_path / "labels.csv"
    table.write_text("\n".join("cat" if number == BAD else "1" for number in range(SIZE)))
    assert error_of(Made(SIZE, lambda i: (int(table.read_text().split()[i]), np.load(paths[i])))).file is None


def test_a_label_file_is_not_blamed_for_a_cached_array(tmp_path):
    paths, load = npy_files(tmp_path), functools.cache(np.load)
    FAULTS["odd shape"](paths[BAD])
    for path in paths:
        path.with_suffix(".txt").write_text("1")
    assert error_of(Made(SIZE, lambda i: (load(paths[i]), int(paths[i].with_suffix(".txt").read_text())))).file is None


def test_a_mean_is_not_blamed_for_samples_in_memory(tmp_path):
    np.save(tmp_path / "mean.npy", np.zeros(4))
    assert error_of(Made(SIZE, lambda i: np.ones((2 + (i == BAD), 4)) - np.load(tmp_path / "mean.npy"))).file is None


@needs_replay
def test_a_label_file_is_not_blamed_for_an_array_that_is_read_in_c(tmp_path):
    paths = npy_files(tmp_path)
    FAULTS["odd shape"](paths[BAD])
    for path in paths:
        path.with_suffix(".txt").write_text("1")

    def sample(index):
        name = str(paths[index])
        return torch.from_file(name, size=os.path.getsize(name) // 4), paths[index].with_suffix(".txt").read_text()

    finding = error_of(Made(SIZE, sample)).finding
    assert finding.file is None
    assert str(paths[BAD]) in finding.files


@needs_replay
def test_a_file_that_is_drawn_at_random_is_not_blamed(tmp_path):
    noises = itertools.cycle(npy_files(tmp_path, 23))
    assert error_of(Made(SIZE, lambda i: np.zeros(2 + (i == BAD)) + np.load(next(noises)).sum())).file is None


@needs_replay
def test_a_transient_fault_is_called_so():
    tried = set()

    def flaky(index):
        first = index not in tried
        tried.add(index)
        if index == BAD and first:
            raise TimeoutError
        return index

    assert "not reproduced" in str(error_of(Made(SIZE, flaky)))
