"""`scan(duplicates=True)`, `scan(key=)`, files that are read in C, and sliding windows."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from examples import Made, Stream
from safeloader import Report, exclude, scan
from safeloader._cli.arguments import main
from systems import needs_replay


def quietly(dataset, **options):
    return scan(dataset, **{"progress": False, "num_workers": 0, **options})


def kept(dataset, report):
    return set(exclude(dataset, report).indices)


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    paths = [folder / f"{number:02}.npy" for number in range(24)]
    for path in paths:
        np.save(path, np.random.rand(8, 8))
    for original, copy in ((2, 9), (2, 20), (5, 11)):
        shutil.copy(paths[original], paths[copy])
    return paths


def test_copied_files_are_found_under_augmentation_and_one_of_each_stays(files, workers, tmp_path):
    data = Made(24, lambda i: (np.load(files[i]) + np.random.rand(), "dog" if i == 11 else "cat", i))
    report = quietly(data, duplicates=True, num_workers=workers)
    assert [(each.check, each.index) for each in report.findings] == [("duplicate", i) for i in (9, 11, 20)]
    assert report.findings[0].files == (str(files[9]), str(files[2]))
    assert "sample[1] is 'dog' here and 'cat' there" in str(report)
    assert "2 of 24 samples are bad; 1 of 24 samples needs a look" in str(report)
    report.save(saved := tmp_path / "report.json")
    assert "'dog'" not in saved.read_text()
    with pytest.warns(Warning, match="exclude keeps 1 sample that it cannot prove bad"):
        assert set(range(24)) - kept(data, saved) == {9, 20}
    assert quietly(data).findings == quietly(data, duplicates=True, ignore="duplicate").findings == []


def test_the_command_and_a_copy_in_another_class(files, tmp_path, capsys):
    (files[0].parent / "other").mkdir()
    shutil.copy(files[0], files[0].parent / "other" / "x.npy")
    saved = tmp_path / "report.json"
    assert main(["scan", str(files[0].parent), "--duplicates", "--workers", "0", "--json", str(saved)]) == 1
    assert "their folder is 'other' here and '.' there" in capsys.readouterr().out
    assert [each.blame for each in Report.load(saved).findings] == ["sample"] * 3 + ["nothing"]


def test_a_copy_stays_once_its_original_is_deleted(files, tmp_path):
    folders = pytest.importorskip("torchvision.datasets")
    report = quietly(tmp_path, duplicates=True)
    files[5].unlink()
    data = folders.DatasetFolder(tmp_path, np.load, (".npy",))
    left_out = set(range(len(data))) - kept(data, report)
    assert {data.samples[index][0] for index in left_out} == {str(files[9]), str(files[20])}


def test_blank_masks_are_no_copies(tmp_path):
    for number in range(20):
        np.save(tmp_path / f"image{number}.npy", np.random.rand(8, 8))
        np.save(tmp_path / f"mask{number}.npy", np.zeros((40, 40)))
    data = Made(20, lambda i: (np.load(tmp_path / f"image{i}.npy"), np.load(tmp_path / f"mask{i}.npy")))
    report = quietly(data, duplicates=True)
    assert (report.findings, report.scanned) == ([], 20)


ROWS = torch.rand(60, 8)
SAMPLES = {
    "a few floats": lambda row: (ROWS[row], row % 2),
    "scalars": lambda row: dict(zip("abcdefgh", ROWS[row].tolist())),
    "text": lambda row: f"this is the row {row} {row} of a longer text",
    "an image": lambda row: ROWS[row].outer(ROWS[row]),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_copied_values(kind):
    data = Made(60, lambda i: SAMPLES[kind](4 if i == 50 else i))
    report = quietly(data, duplicates=True)
    assert (report.bad_indices, set(range(60)) - kept(data, report)) == ([50], {50})
    assert [each.position for each in quietly(Stream(data), duplicates=True).findings] == [50]


@needs_replay
@pytest.mark.parametrize(("values", "columns"), [(2, 12), (3, 8), (6, 6), (9, 5)])
def test_rows_that_are_equal_by_chance_are_a_note(values, columns):
    rows = torch.randint(values, (1500, columns), generator=torch.Generator().manual_seed(0))
    report = quietly(TensorDataset(rows * 0.37), duplicates=True)
    assert (report.findings, "by chance" in report.notes[0]) == ([], True)


def test_a_sample_that_is_drawn_twice_is_no_copy():
    data = TensorDataset(torch.rand(20, 64))
    for repeated in (ConcatDataset([data, data]), Subset(data, [1, 1, 2]), DataLoader(data, sampler=[1, 1, 2])):
        assert quietly(repeated, duplicates=True).findings == []
    assert len(quietly(TensorDataset(data.tensors[0].repeat(2, 1)), duplicates=True).findings) == 20


# key=


def visits(patients, form=int):
    return [{"x": torch.rand(4), "patient": form(patient)} for patient in patients]


@pytest.mark.parametrize("form", [int, float, str, np.int32, torch.tensor, lambda n: torch.tensor([n])])
def test_keys_of_any_type_match(form):
    train = visits([1, 2, 2, 3], form)
    report = quietly(train, against=visits([2, 4]), key=lambda sample: sample["patient"])
    assert [(each.check, each.index) for each in report.findings] == [("split-overlap", 1), ("split-overlap", 2)]
    assert kept(train, report) == {0, 3}
    assert quietly(train, against=visits([4]), key=lambda sample: sample["patient"]).findings == []


def test_a_saved_report_holds_no_key(tmp_path, workers):
    def key(sample):
        return "site", {"Ada": "Ada", "Bo": None}[sample["patient"]]

    report = quietly(
        visits(["Ada", "Bo", "Cyd"], str), against=visits(["Ada", "Bo"], str), key=key, num_workers=workers
    )
    assert [(each.check, each.index) for each in report.findings] == [("not-checked", None), ("split-overlap", 0)]
    assert all(words in str(report) for words in ("Ada", "KeyError: 'Cyd'", "2 samples of the two splits had no key"))
    report.save(saved := tmp_path / "report.json")
    assert "Ada" not in saved.read_text() and "Cyd" not in saved.read_text()


def test_keys_that_cannot_be_used():
    data = visits([1])
    with pytest.raises(ValueError, match="against="):
        quietly(data, key=len)
    with pytest.raises(TypeError, match="function of one sample"):
        quietly(data, against=data, key="patient")
    assert "returned no key for any" in str(quietly(data, against=visits([2]), key=lambda sample: None))
    assert "cannot serve as a key" in str(quietly(data, against=visits([2]), key=lambda sample: object()))


# Files that are read in C


class Clips:
    def __init__(self, manifest, path_at, read):
        self.manifest, self.path_at, self.read = manifest, path_at, read

    def __len__(self):
        return len(self.manifest)

    def __getitem__(self, index):
        return self.read(self.path_at(self.manifest, index))[0] * np.random.rand()


@pytest.mark.parametrize("manifest", ["frame", "records", "array", "stems"])
def test_a_copied_recording_is_found_through_its_manifest(manifest, tmp_path):
    soundfile, pandas = pytest.importorskip("soundfile"), pytest.importorskip("pandas")
    paths = [str(tmp_path / f"{number}.wav") for number in range(12)]
    for path in paths:
        soundfile.write(path, np.random.uniform(-0.3, 0.3, 4000), 16000)
    shutil.copy(paths[3], paths[10])
    rows, path_at = {
        "frame": (pandas.DataFrame({"n": range(12), "path": paths}), lambda rows, i: rows.path.iloc[i]),
        "records": ([{"path": path} for path in paths], lambda rows, i: rows[i]["path"]),
        "array": (np.array(paths), lambda rows, i: rows[i]),
        "stems": (range(12), lambda rows, i: paths[rows[i]]),
    }[manifest]
    report = quietly(Clips(rows[:8], path_at, soundfile.read), against=Clips(rows[8:], path_at, soundfile.read))
    if manifest == "stems":
        assert "No file was found for 12 samples" in report.notes[0]
    else:
        assert (report.bad_indices, paths[10] in report.findings[0].problem) == ([3], True)


# Sliding windows


class Windows:
    def __init__(self, series, cut, size=200):
        self.series, self.cut, self.size = series, cut, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.cut(self.series, index), index % 2


SERIES = torch.rand(2000, 3)
WINDOWS = {
    "a tensor": Windows(SERIES, lambda series, i: series[i : i + 20]),
    "half a window apart": Windows(SERIES, lambda series, i: series[8 * i : 8 * i + 16]),
    "channels first": Windows(SERIES.T.contiguous(), lambda series, i: series[:, i : i + 20]),
    "one column": Windows(SERIES.numpy().copy(), lambda series, i: series[i : i + 20, 1]),
    "from_numpy": Windows(SERIES.numpy().copy(), lambda series, i: torch.from_numpy(series[i : i + 20])),
    "converted": Windows(SERIES.double().numpy(), lambda series, i: torch.tensor(series[i : i + 20]).float()),
    "a copied trend": Windows(SERIES[:, :1].cumsum(0), lambda series, i: series[i : i + 16].clone()),
    "stacked, channels first": TensorDataset(torch.stack([SERIES[i : i + 30].T for i in range(200)])),
    "unfold": TensorDataset(SERIES[:219].unfold(0, 20, 1)),
    "sliding_window_view": Windows(
        np.lib.stride_tricks.sliding_window_view(np.random.rand(219), 20), lambda s, i: s[i]
    ),
}


def split_at_random(dataset):
    return random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_overlap_in_a_random_split_and_not_in_one_by_time(kind):
    train, held = split_at_random(WINDOWS[kind])
    (finding,) = quietly(train, against=held).findings
    assert (finding.check, finding.index, "split the series by time" in str(finding)) == ("split-overlap", None, True)
    early, late = Subset(WINDOWS[kind], range(160)), Subset(WINDOWS[kind], range(160, 200))
    assert quietly(early, against=late).findings == quietly(late, against=early).findings == []


def test_windows_are_found_by_workers():
    train, held = split_at_random(WINDOWS["a tensor"])
    assert [each.check for each in quietly(train, against=held, num_workers=2).findings] == ["split-overlap"]


APART = {
    "rows": TensorDataset(SERIES[:200]),
    "chunks": Windows(SERIES, lambda series, i: series[10 * i : 10 * i + 10]),
    "blocks with their last target": Windows(SERIES, lambda series, i: series[9 * i : 9 * i + 10]),
    "rows of a few levels": TensorDataset(torch.randint(8, (200, 64)).float()),
    "columns": Windows(torch.rand(30, 200), lambda series, i: series[:, i]),
    "chunks with channels first": Windows(SERIES.T.contiguous(), lambda series, i: series[:, 10 * i : 10 * i + 10]),
    "crops of their own arrays": Made(200, lambda i: torch.rand(100)[i % 30 : i % 30 + 50]),
}


@pytest.mark.parametrize("kind", APART)
def test_views_that_share_nothing_are_quiet(kind):
    train, held = split_at_random(APART[kind])
    report = quietly(train, against=held)
    assert (report.findings, report.scanned) == ([], 160)


@pytest.mark.parametrize("dtype", ["string", "large_string"])
def test_a_copied_recording_is_found_through_a_table(dtype, tmp_path):
    soundfile, datasets = pytest.importorskip("soundfile"), pytest.importorskip("datasets")
    paths = [str(tmp_path / f"{number}.wav") for number in range(12)]
    for path in paths:
        soundfile.write(path, np.random.uniform(-0.3, 0.3, 4000), 16000)
    shutil.copy(paths[3], paths[10])
    table = datasets.Dataset.from_dict({"path": paths}, datasets.Features(path=datasets.Value(dtype)))
    assert quietly(Clips(table, lambda rows, i: rows[i]["path"], soundfile.read), duplicates=True).bad_indices == [10]


def test_source_names_both_files():
    data = Made(30, lambda i: ROWS[i % 29].outer(ROWS[0]))
    (finding,) = quietly(data, duplicates=True, source=lambda index: f"row{index}").findings
    assert finding.files == ("row29", "row0")


def test_exclude_takes_a_copied_recording_that_has_a_label_file(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    paths = [tmp_path / f"{number}.wav" for number in range(12)]
    for path in paths:
        soundfile.write(path, np.random.uniform(-0.3, 0.3, 4000), 16000)
        path.with_suffix(".txt").write_text("yes")
    shutil.copy(paths[3], paths[10])

    def path_at(rows, index):
        rows[index].with_suffix(".txt").read_text()
        return rows[index]

    data = Clips(paths, path_at, soundfile.read)
    assert set(range(12)) - kept(data, quietly(data, duplicates=True)) == {10}


def test_empty_masks_are_no_copies(files):
    for number in range(3):
        np.save(files[0].with_name(f"mask{number}.npy"), np.zeros((40, 40)))
    report = quietly(files[0].parent, duplicates=True, ignore="mismatch")
    assert report.bad_indices == [9, 11, 20]
    assert "3 samples could not be searched" in str(report)


def test_copied_windows_of_a_periodic_signal_may_be_split_by_time():
    signal = torch.rand(50).repeat(5)
    windows = Windows(signal, lambda series, i: series[i : i + 20].clone())
    report = quietly(Subset(windows, range(160)), against=Subset(windows, range(160, 200)))
    assert (report.scanned, "windows of one series" in str(report)) == (160, False)
