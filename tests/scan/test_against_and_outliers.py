"""`scan(against=)`, and the remarks on outliers."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from examples import Made, Stream, python, torchrun
from safeloader import Report, exclude, scan
from systems import needs_replay


def quietly(dataset, **options):
    return scan(dataset, **{"progress": False, "num_workers": 0, **options})


@pytest.fixture
def folders(tmp_path):
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        for number in range(24):
            np.save(tmp_path / name / f"{number:02}.npy", np.random.rand(8, 8).astype("f4"))
            (tmp_path / name / f"{number:02}.txt").write_text(str(number % 2))
    for ours, theirs in ((0, 5), (17, 0)):
        shutil.copy(tmp_path / "train" / f"{ours:02}.npy", tmp_path / "val" / f"{theirs:02}.npy")
    return tmp_path


def augmented(folder):
    def get(index):
        label = int((folder / f"{index:02}.txt").read_text())
        return np.load(folder / f"{index:02}.npy") + np.random.rand(), label

    return Made(24, get)


def test_augmentation_hides_no_copied_file_and_a_label_file_is_no_match(folders, workers):
    report = quietly(train := augmented(folders / "train"), against=augmented(folders / "val"), num_workers=workers)
    assert [(each.check, each.index) for each in report.findings] == [("split-overlap", 0), ("split-overlap", 17)]
    assert "as its sample 5" in report.findings[0].problem
    assert set(range(24)) - set(exclude(train, report).indices) == {0, 17}


def test_samples_of_one_shard_are_compared_by_their_values(tmp_path):
    np.save(tmp_path / "shard.npy", np.random.rand(60, 5))
    data = Made(60, lambda index: np.load(tmp_path / "shard.npy")[index])
    assert quietly(Subset(data, range(40)), against=Subset(data, range(38, 60))).bad_indices == [38, 39]


ROWS = torch.rand(60, 6)
KINDS = {
    "another label and index": lambda row, side: {"x": ROWS[row], "label": side, "name": f"{side}-{row}"},
    "text": lambda row, side: (f"this is the text of row number {row}", side),
    "lists of tokens": lambda row, side: {"ids": [row, 7, 9, 11], "mask": [1, 1, 1, 0]},
    "scalars": lambda row, side: (row * 0.5, row % 2),
    "a name and a one-hot label": lambda row, side: (f"row {row}", torch.eye(3)[row % 3]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_sample(kind):
    train, held = Made(40, lambda i: KINDS[kind](i, 0)), Made(22, lambda i: KINDS[kind](38 + i, 1))
    assert quietly(train, against=held, ignore="transposed-list").bad_indices == [38, 39]


@needs_replay
def test_blank_samples_match_nothing_and_are_counted():
    blank = TensorDataset(torch.zeros(10, 4, 4), torch.arange(10) % 2)
    report = quietly(blank, against=blank)
    assert (report.findings, report.notes[0][:10]) == ([], "20 samples")


def test_streams():
    report = quietly(Stream(TensorDataset(ROWS[:40])), against=Stream(TensorDataset(ROWS[39:])))
    assert [finding.position for finding in report.findings] == [39]


@pytest.mark.parametrize("launch", [python, torchrun])
def test_the_command(launch, folders):
    result = launch("-m", "safeloader", "scan", "train", "--against", "val", "--json", "report.json", cwd=folders)
    printed = result.stdout.replace("\\", "/")
    assert (result.returncode, "train/17.npy" in printed, "val/00.npy" in printed) == (1, True, True)
    assert len(Report.load(folders / "report.json").findings) == 2


def with_outliers(index):
    time.sleep(0.3 * (index == 150))
    x = torch.rand(8) * (1e6 if index == 31 else index != 77)
    return {"x": x, "y": 9 if index == 120 else index % 3}


def test_outliers_are_remarks_and_no_findings(tmp_path, workers):
    report = quietly(Made(300, with_outliers), num_workers=workers)
    assert report.findings == []
    for words in (
        "in sample 31;",
        "throughout in 1 sample: sample 77",
        "label 9 in only 1 sample of 300: sample 120",
        "sample 150 (0.",
    ):
        assert words in str(report) and words in report._repr_html_()
    report.save(path := tmp_path / "report.json")
    assert len(Report.load(path).remarks) == len(report.remarks)
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "remarks"}))
    assert Report.load(path).remarks == []


def test_an_empty_array_and_a_value_far_below():
    data = Made(100, lambda i: torch.rand(0 if i == 8 else 1 + i % 7) - 9999 * (i == 40))
    text = "\n".join(quietly(data).remarks)
    assert ("is empty in 1 sample: sample 8" in text, "in sample 40;" in text) == (True, True)


def test_ordinary_data_has_none():
    rows = torch.randn(2000, 8).exp(), torch.arange(2000), torch.randint(10, (2000,)), torch.ones(2000, 4)
    assert [line for line in quietly(TensorDataset(*rows)).remarks if "slowest" not in line] == []


SHARING = {
    "a one-hot label": lambda row: ({"age": row * 0.5}, torch.eye(2)[row % 2]),
    "a long category": lambda row: {"text": f"row {row}", "label": "card_payment_declined" + "x" * (row % 2)},
    "label tokens": lambda row: (f"this is the text of row number {row}", torch.tensor([101, row % 40, 102])),
    "a user": lambda row: {"item": row, "user": ROWS[row % 5]},
}


@pytest.mark.parametrize("part", SHARING)
def test_a_shared_part_is_no_match(part):
    train, held = Made(40, SHARING[part]), Made(21, lambda i: SHARING[part](39 + i))
    assert quietly(train, against=held).bad_indices == [39]


def categories(size, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, (size, columns), generator=generator), torch.randint(2, (size,), generator=generator)


@needs_replay
@pytest.mark.parametrize("columns", [2, 4, 6, 8])
@pytest.mark.parametrize(("ours", "theirs"), [(600, 200), (200, 600)])
def test_rows_that_repeat_as_often_inside_the_splits_are_a_note(columns, ours, theirs):
    train, held = TensorDataset(*categories(ours, columns, 1)), TensorDataset(*categories(theirs, columns, 2))
    report = quietly(train, against=held)
    assert report.findings == []
    assert "may match by chance" in report.notes[0]


def test_a_copy_is_found_beside_rows_that_are_merely_common():
    def texts(numbers):
        return ["thank you very much" if number % 5 == 0 else f"this is row number {number}" for number in numbers]

    report = quietly(texts(range(300)), against=texts(range(291, 400)))
    assert report.bad_indices == [291, 292, 293, 294, 296, 297, 298, 299]
    assert "60 samples" in report.notes[0]


def test_an_image_is_a_copy_however_often_its_split_repeats_others():
    images = torch.rand(40, 8, 8)
    train = TensorDataset(images[:30].repeat(2, 1, 1))
    assert quietly(train, against=TensorDataset(images[29:])).bad_indices == [
        29,
        59,
    ]
