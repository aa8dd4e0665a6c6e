"""The five failures that the project exists for, at their real size."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from examples import Made, error_of, npy_files, warned
from safeloader import BatchAxisError, SafeDataLoader, SampleError, guard, scan
from systems import needs_replay

HIDING = [{"batch_size": 1}, {"batch_size": 2, "drop_last": True}]


def first_finding(dataset, **options):
    with warned() as findings:
        try:
            list(SafeDataLoader(dataset, **options))
        except SampleError as error:
            return error.finding
    return findings[0]


SPECTROGRAMS = Made(70, lambda i: np.full((128, 94), i, np.float32))


@pytest.mark.parametrize("cls", [SafeDataLoader, DataLoader, None])
def test_a_missing_channel_axis(cls):
    model = nn.Sequential(nn.Conv2d(32, 48, 3), nn.ReLU(), nn.ConvTranspose2d(48, 32, 3))
    guard(model)
    with pytest.raises(BatchAxisError, match="batch of 32 samples as 32 channels") as caught:
        model(next(iter(cls(SPECTROGRAMS, 32, drop_last=True))) if cls else torch.randn(32, 128, 94))
    assert "unsqueeze(1)" in str(caught.value)
    assert "2 has out_channels=32" in str(caught.value)


def test_a_missing_channel_axis_at_batch_size_one_and_in_a_scan():
    assert "channel axis is missing" in str(error_of(SPECTROGRAMS, batch_size=1, schema="1×128×94"))
    assert "no channel axis" in str(scan(SPECTROGRAMS, progress=False))


WHOLE = torch.zeros(1).expand(10000, 450, 28)  # the size of half a gigabyte, without the memory


@pytest.mark.parametrize("schema", [None, "450×28"])
def test_the_whole_array_is_reported_before_it_is_stacked(schema, monkeypatch, workers):
    monkeypatch.setattr(torch, "stack", None)
    error = error_of(Made(10000, lambda i: WHOLE), batch_size=64, schema=schema, num_workers=workers)
    assert "return self.x[i], not self.x" in str(error)


@pytest.mark.parametrize("options", HIDING)
def test_the_whole_array_cannot_hide(options):
    assert first_finding(Made(8, lambda i: WHOLE[:10]), **options).check == "same-object"


def test_the_whole_array_in_a_scan():
    assert [each.check for each in scan(Made(10000, lambda i: WHOLE), progress=False).findings] == ["same-object"]


def test_one_odd_file_among_1_6_million(tmp_path):
    np.save(tmp_path / "0193.npy", np.zeros((481, 3, 4, 4), np.float32))
    tiles = np.zeros((64, 3, 4, 4), np.float32)
    dataset = Made(1_600_000, lambda i: np.load(tmp_path / "0193.npy") if i == 403756 else tiles[i % 64])
    error = error_of(dataset, batch_size=64, num_workers=4)
    assert (error.index, error.file) == (403756, str(tmp_path / "0193.npy"))
    assert scan(dataset, progress=False).bad_indices == [403756]


@pytest.mark.parametrize("options", HIDING)
def test_one_odd_file_cannot_hide(options, tmp_path):
    paths = npy_files(tmp_path, 60)
    np.save(paths[50], np.zeros((5, 3, 4, 4), np.float32))
    finding = first_finding(Made(60, lambda i: np.load(paths[i])), **options)
    assert (finding.index, finding.file) == (50, str(paths[50]))


@needs_replay
@pytest.mark.parametrize("rows", [1000, 130])
@pytest.mark.parametrize("options", HIDING)
def test_windows_that_run_off_the_end(rows, options, workers):
    table = torch.rand(rows, 4)
    windows = Made(rows, lambda i: table[i : i + 90])
    finding = first_finding(windows, num_workers=workers, **options)
    assert finding.index == rows - 89
    assert f"should return {rows - 89}" in str(finding)
    assert f"should return {rows - 89}" in str(scan(windows, progress=False))


@pytest.mark.parametrize("options", HIDING)
def test_a_file_name_that_is_only_a_local_variable(options, tmp_path, workers):
    npy_files(tmp_path, shape=(6, 32))
    np.save(tmp_path / "item_521.npy", np.zeros((6, 11)))

    def recording(index):
        name = f"{tmp_path}/item_{500 + index}.npy"
        return np.load(name).reshape(6, 8, 4)

    error = error_of(Made(24, recording), num_workers=workers, **options)
    assert (error.index, error.file) == (21, f"{tmp_path}/item_521.npy")
    assert scan(Made(24, recording), progress=False).findings[0].file == error.file
