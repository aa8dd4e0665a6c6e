import os
import pathlib
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from examples import npy_files
from safeloader import Schema, exclude, scan
from systems import needs_posix_files


def bad_files(folder):
    return {os.path.basename(each.file): each.problem for each in scan(folder, progress=False).findings}


@needs_posix_files
def test_a_folder_as_people_have_it(tmp_path):
    for number, name in enumerate(["a.JPG", "b c.jpeg", "café.png", "deep/er/d.PNG", "e.bmp", "f.webp", "cut.jpg"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((60, 40 + number // 5 * number), 50).convert("RGB").save(tmp_path / name)
    Image.new("L", (9, 9)).save(tmp_path / "gray.png")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    for name in (".DS_Store", "Thumbs.db", "._a.JPG", "notes.txt", "empty.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "gone.png").symlink_to("nowhere.png")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    problems = bad_files(tmp_path)
    words = {"cut.jpg": "truncated", "empty.jpg": "empty", "gone.png": "broken link", "gray.png": "[1, 9, 9]"}
    assert set(problems) == {*words, "pipe.png"}
    assert all(word in problems[name] for name, word in words.items())
    report = scan(str(tmp_path), progress=False)
    assert (report.scanned, report.schema) == (11, Schema("uint8[3, _, _]"))
    assert "1 .txt" in str(report)


def test_masks_beside_their_images_are_not_bad_samples(tmp_path):
    for folder, mode, number in (("images", "RGB", 12), ("masks", "L", 10)):
        (tmp_path / folder).mkdir()
        for index in range(number):
            Image.new(mode, (8, 8)).save(tmp_path / folder / f"{index}.png")
    report = scan(tmp_path, progress=False)
    assert report.bad_indices == []
    assert "masks" in report.findings[0].problem


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_nothing_is_unpickled_as_code(tmp_path):
    payload = Payload(tmp_path / "ran")
    torch.save(payload, tmp_path / "a.pt")
    torch.save(payload, tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    np.save(tmp_path / "c.npy", np.array([payload]))
    np.savez(tmp_path / "d.npz", x=np.array([payload]))
    (tmp_path / "e.npy").write_bytes((tmp_path / "b.pt").read_bytes())
    assert set(bad_files(tmp_path)) == {"a.pt", "b.pt", "c.npy", "d.npz", "e.npy"}
    assert not payload.path.exists()


def test_each_kind_is_compared_with_its_own(tmp_path):
    h5py = pytest.importorskip("h5py")
    npy_files(tmp_path, 9)
    for number in range(4):
        size = 7 if number == 2 else 5
        np.savez(tmp_path / f"{number}.npz", x=np.zeros(size))
        torch.save({"x": torch.zeros(2, size)}, tmp_path / f"{number}.pt")
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file[f"recording{number}/signal"] = np.zeros((size, 2))
    assert set(bad_files(tmp_path)) == {"2.npz", "2.pt", "2.h5"}


def test_a_missing_package_or_an_empty_folder_is_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="holds no"):
        scan(tmp_path)
    (tmp_path / "a.h5").touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        scan(tmp_path)


def test_the_report_of_a_folder_serves_for_a_dataset_folder(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    npy_files(tmp_path, 2)
    npy_files(tmp_path / "cats", 5)[3].write_bytes(b"?")
    dataset = datasets.DatasetFolder(tmp_path, np.load, (".npy",))
    assert exclude(dataset, scan(tmp_path, progress=False)).indices == [0, 1, 2, 4]
