"""With no replay, the file comes from the sample's one real load."""

import functools
import os
import tempfile
import zipfile

import numpy as np
import pytest
import test_files
import torch
from test_files import BAD, FAULTS, SIZE

from examples import Made, npy_files, warnings_of

OPENED_BY_PYTHON = [
    getattr(test_files, name)
    for name in (
        *("a_list", "a_dataframe", "an_f_string", "a_helper", "a_remapped_index", "bytes_first"),
        *("with_a_label_table", "with_a_listing", "behind_subset_and_concat"),
    )
]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("style", OPENED_BY_PYTHON)
def test_the_file_is_named(style, fault, workers, tmp_path):
    paths = npy_files(tmp_path / "class")
    FAULTS[fault](paths[BAD])
    (finding,) = warnings_of(style(paths), mode="warn", num_workers=workers)
    assert (finding.index, os.path.basename(finding.file)) == (BAD, "item_513.npy")


def test_an_exceptions_frames_show_the_member_of_an_archive(tmp_path):
    paths = npy_files(tmp_path / "class")
    FAULTS["transform error"](paths[BAD])
    test_files.a_zip(paths)

    def member(index):
        name = paths[index].name
        with zipfile.ZipFile(paths[0].with_name("all.zip")) as archive:
            return test_files.from_bytes(archive.read(name))

    (finding,) = warnings_of(Made(SIZE, member), mode="warn")
    assert (os.path.basename(finding.file), finding.member) == ("all.zip", "item_513.npy")


def nan_at_bad(index, *_):
    return np.full((3, 4, 4), np.nan if index == BAD else 0.0)


def test_a_sample_with_two_files_lists_both(tmp_path):
    images, masks = npy_files(tmp_path / "images"), npy_files(tmp_path / "masks")
    (finding,) = warnings_of(Made(SIZE, lambda i: nan_at_bad(i, np.load(images[i]), np.load(masks[i]))))
    assert (finding.file, finding.files) == (None, (str(images[BAD]), str(masks[BAD])))
    assert "SAFELOADER_REPLAY=1" in finding.help[-1]


def scratch_file(folder, index):
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".npy", delete=False) as file:
        np.save(file, index)
    return np.load(file.name)


@pytest.mark.parametrize("read", ["a shared file", "a file that fills a cache", "a label", "a scratch file"])
def test_a_file_that_is_not_the_samples_own_is_not_named(read, tmp_path):
    paths, cached = npy_files(tmp_path), functools.cache(np.load)
    for path in paths:
        path.with_suffix(".txt").write_text("1")
    reads = {
        "a shared file": lambda i: np.load(paths[0]),
        "a file that fills a cache": lambda i: i >= BAD and cached(paths[0]),
        "a label": lambda i: paths[i].with_suffix(".txt").read_text(),
        "a scratch file": lambda i: scratch_file(tmp_path, i),
    }
    (finding,) = warnings_of(Made(SIZE, lambda i: nan_at_bad(i, reads[read](i))))
    assert (finding.index, finding.file) == (BAD, None)


def test_a_mask_is_not_named_for_an_array_that_is_read_in_c(tmp_path):
    volumes, masks = npy_files(tmp_path / "volumes"), npy_files(tmp_path / "masks")
    dataset = Made(SIZE, lambda i: (nan_at_bad(i, torch.from_file(str(volumes[i]), size=4)), np.load(masks[i])))
    (finding,) = warnings_of(dataset)
    assert (finding.file, finding.files) == (None, (str(masks[BAD]),))


def test_an_image_is_not_named_for_its_label(tmp_path):
    paths = npy_files(tmp_path)
    assert warnings_of(Made(SIZE, lambda i: (np.load(paths[i]), np.nan if i == BAD else 0.0)))[0].file is None
