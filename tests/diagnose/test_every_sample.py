"""Where no sample loads, the message says so first, blames none, and shows what each step made of one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import get_worker_info

from examples import Made, Numbers, error_of, npy_files
from safeloader import SafeDataLoader, scan
from safeloader._diagnose import child
from safeloader._diagnose.trace import Read, trace_keeping
from systems import needs_posix_files, needs_replay

T = pytest.importorskip("torchvision.transforms")

NORMALIZE = T.Normalize([0.5] * 3, [0.5] * 3)


def gray_pictures(folder, size=40):
    paths = [folder / f"{index}.png" for index in range(size)]
    for path in paths:
        Image.fromarray(np.arange(144, dtype=np.uint8).reshape(12, 12)).save(path)
    chain = T.Compose([T.Resize((8, 8)), T.RandomHorizontalFlip(), T.ToTensor(), NORMALIZE])
    return Made(size, lambda i: chain(Image.open(paths[i])))


def assert_blames_no_sample(finding):
    assert (finding.index, finding.file, finding.blame) == (None, None, "nothing")
    assert len(finding.help) == 1
    assert not any(word in finding.help[0] for word in ("on_error", "exclude", "remove"))


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setattr(child, "why_no_fork", lambda: "a replay needs Linux")


def test_the_steps_before_the_failing_transform_are_shown(tmp_path, workers):
    error = error_of(gray_pictures(tmp_path), num_workers=workers, shuffle=True)
    finding = error.finding
    assert isinstance(error, RuntimeError)
    assert str(error).startswith("every sample that was tried (")
    assert_blames_no_sample(finding)
    assert finding.origin.startswith("raised in Normalize (step 4 of 4) on float32[1, 8, 8]  0.")
    assert "after Resize, RandomHorizontalFlip: a PIL image (mode L, 8 wide, 8 high)" in str(error)
    assert "main process" not in str(error)
    assert len(str(error).splitlines()) <= 12


@needs_replay
@pytest.mark.parametrize(
    ("mode", "size", "words"),
    [("RGBA", 12, "this image is RGBA"), ("L", 12, "this image is grayscale"), ("RGBA", 4, "scan(dataset)")],
)
def test_one_image_of_another_mode_that_a_transform_refuses(tmp_path, mode, size, words):
    for index in range(8):
        Image.new("RGB", (12, 12)).save(tmp_path / f"{index}.png")
    Image.new(mode, (size, size)).save(tmp_path / "5.png")
    chain = T.Compose([T.RandomCrop(8), T.ToTensor(), NORMALIZE])
    finding = error_of(Made(8, lambda i: chain(Image.open(tmp_path / f"{i}.png")))).finding
    assert finding.index == 5
    assert words in finding.help[0]


def test_a_process_that_cannot_fork_says_the_same(tmp_path, no_fork):
    dataset = gray_pictures(tmp_path)
    finding = error_of(dataset).finding
    assert_blames_no_sample(finding)
    assert "after ToTensor: float32[1, 8, 8]" in str(finding)


def test_a_process_that_cannot_fork_stops_at_the_first_sample_that_loads(no_fork):
    loaded = []
    numbers = Numbers(unreadable=[0])
    assert error_of(Made(24, lambda i: loaded.append(i) or numbers[i])).finding.index == 0
    assert loaded == [0, 1]


def test_a_loop_that_catches_the_errors_of_a_bad_start_pays_for_one_search(no_fork):
    loaded = []
    batches = iter(SafeDataLoader(Made(24, lambda i: loaded.append(i) or 1 / (i >= 6))))
    for index in range(6):
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
        assert caught.value.index == index
    assert len(list(batches)) == 18
    assert len(loaded) == 24 + 1


def test_without_replays_nothing_else_is_loaded(no_fork):
    loaded = []
    assert error_of(Made(24, lambda i: loaded.append(i) or 1 / 0), replay=False).finding.index == 0
    assert loaded == [0]


@needs_replay
def test_a_scan_shows_the_steps_without_their_values(tmp_path):
    finding = scan(gray_pictures(tmp_path, 6), num_workers=0, progress=False).findings[0]
    assert "after ToTensor: float32[1, 8, 8]" in finding.details


def test_replacing_cannot_help():
    finding = error_of(Made(6, lambda i: {}["label"]), on_error="replace").finding
    assert finding.problem == "every sample failed to load: KeyError: 'label'"
    assert_blames_no_sample(finding)


@pytest.mark.parametrize("bad", [range(4), range(39), range(0, 40, 2)])
def test_one_sample_that_loads_is_enough_to_name_the_bad_one(bad):
    assert error_of(Numbers(40, unreadable=bad)).finding.index == 0


def test_samples_that_fail_in_different_ways_do_not_share_a_fault():
    def load(index):
        if index < 4:
            raise ValueError("no label")
        raise ValueError("no image")

    assert error_of(Made(40, load)).finding.index == 0


def test_the_steps_of_a_monai_chain_are_found():
    monai = pytest.importorskip("monai.transforms")
    inner = monai.Compose([monai.ScaleIntensityd("image"), monai.RandSpatialCropd("image", (4, 4))])
    chain = monai.Compose([monai.EnsureChannelFirstd("image", channel_dim="no_channel"), inner])
    finding = error_of(Made(8, lambda i: chain({"image": torch.rand(6, 6, 3)}))).finding
    assert finding.origin.startswith("raised in RandSpatialCropd (step 2 of 2, inside step 2 of 2) on ['image']")
    assert "after EnsureChannelFirstd: ['image'] float32[1, 6, 6, 3]" in str(finding)


@pytest.mark.parametrize("bad", [range(24), [5]], ids=["all", "one"])
@pytest.mark.parametrize("separator", [pytest.param("\\i", marks=needs_posix_files), "\t"])
def test_a_path_that_exists_with_slashes(tmp_path, bad, separator):
    letter = {"\\i": "i", "\t": "t"}[separator]
    for index in range(24):
        np.save(tmp_path / f"{letter}{index}.npy", np.zeros(3))

    def load(index):
        if index in bad:
            return np.load(f"{tmp_path}{separator}{index}.npy")
        return np.load(tmp_path / f"{letter}{index}.npy")

    [advice] = error_of(Made(24, load)).finding.help
    assert advice.startswith(f"{tmp_path.as_posix()}/{letter}{bad[0]}.npy exists, but the path has a backslash")


@needs_posix_files
def test_a_backslash_is_not_blamed_for_a_file_that_is_missing_either_way(tmp_path):
    finding = error_of(Made(24, lambda i: np.load(f"{tmp_path}/gone\\{i}.npy"))).finding
    assert_blames_no_sample(finding)
    assert "has no file of that name" in finding.help[0]


@needs_posix_files
def test_a_backslash_in_a_path_that_opencv_does_not_find(tmp_path):
    cv2 = pytest.importorskip("cv2")
    gray_pictures(tmp_path, 8)
    assert "backslash" in error_of(Made(8, lambda i: cv2.imread(f"{tmp_path}\\{i}.png").copy())).finding.help[0]


def test_a_dataset_that_fails_only_in_a_forked_worker():
    finding = error_of(Made(8, lambda i: 1 / (get_worker_info() is None)), num_workers=1).finding
    assert finding.problem.startswith("in a worker, though not in the main process, every sample failed to load")
    assert "worker_init_fn" in finding.help[0]
    assert "imports your script" not in finding.help[0]


SCRIPT = """
from safeloader import SafeDataLoader

settings = {}

class Windows:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file = open(__file__)
        return index * settings["window"]

if __name__ == "__main__":
    settings["window"] = 5
    dataset = Windows()
    try:
        list(SafeDataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn"))
    finally:
        print(vars(dataset))
"""


def test_a_global_that_a_spawned_worker_lacks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert run.stdout == "{}\n"
    text = run.stderr
    assert "in a worker, though not in the main process, every sample failed to load: KeyError: 'window'" in text
    assert "the global settings is a dict of 0 items in the worker, and a dict of 1 item in the main process" in text
    assert "imports your script afresh" in text


def test_the_caller_says_what_a_trace_keeps(tmp_path):
    paths = npy_files(tmp_path, 2)
    chain = T.Compose([torch.from_numpy, T.CenterCrop(2), T.Lambda(lambda x: x + 1)])
    trace = trace_keeping(lambda value: float(value.sum()), Made(2, lambda i: chain(np.load(paths[i]))), 1)
    read, *calls = trace.steps
    assert isinstance(read, Read)
    assert (os.path.basename(read.source.path), read.output) == (paths[1].name, 48)
    assert [call.after for call in calls] == [48, 12, 24]
