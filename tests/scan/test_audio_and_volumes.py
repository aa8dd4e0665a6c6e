import gzip
import os
import sys

import numpy as np
import pytest
import torch

from safeloader import exclude, scan

soundfile = pytest.importorskip("soundfile")
nibabel = pytest.importorskip("nibabel")


def record(path, frames=4000, rate=16000, channels=1):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.random.default_rng(frames).uniform(-0.5, 0.5, (frames, channels)), rate)
    return path


def volume(path, shape=(9, 9, 9), dtype="float32", image_class=nibabel.Nifti1Image):
    values = np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)
    content = image_class(values, np.eye(4)).to_bytes()
    if path.suffix.lower() == ".gz":
        content = gzip.compress(content)
    path.write_bytes(content)
    return path


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def scanned(folder, num_workers=0, **options):
    return scan(folder, progress=False, num_workers=num_workers, **options)


def problems(report):
    return {os.path.basename(each.file): each.problem for each in report.findings}


def test_right_recordings_of_any_length_and_format(tmp_path):
    for number in range(20):
        record(tmp_path / f"{number}.wav")
    for number, name in enumerate(["a.WAV", "b.flac", "c.ogg", "d.mp3", "é.aiff"]):
        record(tmp_path / name, 5000 + 999 * number)
    piped = bytearray((tmp_path / "0.wav").read_bytes())
    piped[4:8] = piped[40:44] = b"\xff" * 4
    (tmp_path / "piped.wav").write_bytes(piped)
    for name in ("._a.WAV", "a.txt"):
        (tmp_path / name).write_text("no audio")
    report = scanned(tmp_path)
    assert (report.scanned, report.findings) == (26, [])
    assert "1 .txt" in str(report)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "aiff"])
def test_broken_recordings(tmp_path, suffix):
    record(tmp_path / f"good.{suffix}", 40000)
    cut(record(tmp_path / f"cut.{suffix}", 40000))
    (tmp_path / f"empty.{suffix}").touch()
    (tmp_path / f"page.{suffix}").write_text("<html>Not found</html>" * 20)
    record(tmp_path / "header.wav", 0)
    found = problems(scanned(tmp_path))
    assert set(found) == {f"cut.{suffix}", f"empty.{suffix}", f"page.{suffix}", "header.wav"}
    assert "not audio" in found[f"page.{suffix}"]


@pytest.mark.parametrize("mixed", [False, True])
def test_each_odd_sample_rate_is_named(tmp_path, mixed):
    odd = range(3, 63, 9)
    for number in range(63):
        record(tmp_path / f"{number}.wav", 400 + number, 8000 if number in odd else 16000)
    if mixed:
        volume(tmp_path / "a.nii")
    report = scanned(tmp_path, num_workers=2 * mixed)
    assert set(problems(report)) == {f"{number}.wav" for number in odd}
    assert "8000 Hz, but most recordings have 16000 Hz" in problems(report)["3.wav"]
    assert scanned(tmp_path, ignore="mismatch").findings == []


def test_no_recording_is_blamed_where_no_rate_is_usual(tmp_path):
    for number in range(12):
        record(tmp_path / f"{number}.wav", rate=(8000, 16000, 44100)[number % 3])
    report = scanned(tmp_path)
    assert report.findings == []
    assert "44100 Hz in 4 files" in str(report)


def test_volumes_of_any_size_and_dtype_beside_broken_ones(tmp_path):
    for number in range(12):
        volume(tmp_path / f"{number}.nii.gz")
    volume(tmp_path / "a.NII.GZ", (8, 7, 20), "int16")
    volume(tmp_path / "mask.nii", (9, 9, 5), "uint8", nibabel.Nifti2Image)
    cut(volume(tmp_path / "cut.nii"))
    cut(volume(tmp_path / "cut.nii.gz"))
    for name in ("page.nii", "0.json", "._0.nii.gz", "other.tar.gz"):
        (tmp_path / name).write_text("no volume" * 99)
    report = scanned(tmp_path)
    found = problems(report)
    assert (report.scanned, set(found)) == (17, {"cut.nii", "cut.nii.gz", "page.nii"})
    assert "cut short" in found["cut.nii"]


@pytest.mark.parametrize(("name", "package"), [("a.wav", "soundfile"), ("a.nii.gz", "nibabel")])
def test_the_package_to_install_is_named(tmp_path, monkeypatch, name, package):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        scan(tmp_path)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.permute(1, 2, 0).numpy()])
def test_a_blank_image_shows_after_normalising(layout):
    images = torch.rand(40, 3, 8, 8)
    images[17] = 0
    images[5, :, :6] = 0
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    (remark,) = scanned([layout((image - mean) / 0.22) for image in images]).remarks
    assert remark.endswith("each channel, in 1 sample: sample 17")


def test_broken_and_odd_recordings_can_be_excluded(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    for number in range(8):
        record(tmp_path / "dogs" / f"{number}.wav")
    record(tmp_path / "dogs" / "2.wav", 2000, 8000)
    cut(tmp_path / "dogs" / "5.wav")
    dataset = datasets.DatasetFolder(tmp_path, lambda path: soundfile.read(path)[0], (".wav",))
    assert exclude(dataset, scanned(tmp_path)).indices == [0, 1, 3, 4, 6, 7]


@pytest.mark.parametrize("package", [soundfile, None])
def test_stray_recordings_are_no_samples_of_other_data(tmp_path, monkeypatch, package):
    datasets = pytest.importorskip("torchvision.datasets")
    record(tmp_path / "dogs" / "a.wav")
    for number in range(8):
        np.save(tmp_path / "dogs" / f"b{number}.npy", np.random.rand(5))
    cut(tmp_path / "dogs" / "b3.npy")
    monkeypatch.setitem(sys.modules, "soundfile", package)
    report = scanned(tmp_path)
    assert (report.scanned, report.bad_indices, "1 .wav" in str(report)) == (8, [3], True)
    dataset = datasets.DatasetFolder(tmp_path, np.load, (".npy",))
    (tmp_path / "dogs" / "b3.npy").unlink()
    assert exclude(dataset, report).indices == [0, 1, 2, 4, 5, 6, 7]


def test_recordings_beside_other_data_are_read_if_they_are_most_and_can_be(tmp_path, monkeypatch):
    for number in range(4):
        record(tmp_path / f"{number}.wav")
    np.save(tmp_path / "means.npy", np.random.rand(5))
    assert scanned(tmp_path).scanned == 5
    monkeypatch.setitem(sys.modules, "soundfile", None)
    report = scanned(tmp_path)
    assert (report.scanned, "4 .wav" in str(report)) == (1, True)
