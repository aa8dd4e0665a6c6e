"""What only looks wrong for a field's kind: in the first samples of a loader, and in all those of a scan."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import safeloader
from safeloader import SafeDataLoader, SafeLoaderError, SampleError
from safeloader._schema.kinds.base import Kind, Problem

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")


class Positive(Kind):
    def __init__(self, needs_most=False):
        self.needs_most = needs_most

    def warnings(self, field):
        if field.numbers.min() < 0:
            yield Problem(f"has {field.numbers.min()}", "flip the sign", "negative", self.needs_most)


class Counted(Kind):
    def __init__(self):
        self.calls = torch.zeros(1000).share_memory_()

    def warnings(self, field):
        self.calls[int(field.numbers[0])] += 1


class Named(Kind):
    def column_names(self):
        return "age", "pay", "rent"


def rows(size, negative):
    values = torch.arange(1.0, size + 1).repeat(3, 1).T.contiguous()
    values[list(negative)] *= -1
    return TensorDataset(values)


def findings_of(data, batch_size=16, epochs=2, **options):
    loader = SafeDataLoader(data, batch_size, **options)
    for _ in range(epochs):
        list(loader)
    return loader.findings


def scanned(data, **options):
    return safeloader.scan(data, num_workers=0, progress=False, **options)


def summaries(findings):
    return [(finding.check, finding.level, finding.index) for finding in findings]


@pytest.mark.parametrize(("size", "batch_size", "workers"), [(20, 1, 0), (600, 2, 2), (600, 512, 0)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_warning_of_most_samples_is_one_finding(size, batch_size, workers, shuffle):
    data = rows(size, range(3, size))
    found = findings_of(data, batch_size, schema=Positive(), num_workers=workers, shuffle=shuffle)
    assert summaries(found) == [("kind", "warning", None)]
    assert (found[0].field, found[0].help) == ("sample[0]", ("flip the sign",))
    assert summaries(scanned(data, schema=Positive()).findings) == [("kind", "warning", None)]


def test_a_rare_warning_names_its_sample_and_exclude_keeps_that():
    data = rows(600, [7, 590])
    assert summaries(findings_of(data, schema=Positive())) == [("kind", "warning", 7)]
    report = scanned(data, schema=Positive())
    assert summaries(report.findings) == [("kind", "warning", 7), ("kind", "warning", 590)]
    assert len(safeloader.exclude(data, report)) == 600
    assert "safeloader.exclude" not in str(report)


def test_a_warning_that_needs_most_is_not_given_for_sorted_data():
    schema = Positive(needs_most=True)
    assert findings_of(rows(1500, range(400)), schema=schema) == []
    assert scanned(rows(1500, range(400)), schema=schema).findings == []
    assert summaries(findings_of(rows(1500, range(1500)), schema=schema)) == [("kind", "warning", None)]


def test_a_loop_that_leaves_its_epoch_is_told():
    loader = SafeDataLoader(rows(600, range(600)), 16, shuffle=True, schema=Positive())
    list(zip(range(3), loader))
    assert summaries(loader.findings) == [("kind", "warning", None)]


def test_a_glance_at_one_batch_hides_and_repeats_nothing():
    loader = SafeDataLoader(rows(600, [3, 150]), 64, schema=Positive(), num_workers=2, persistent_workers=True)
    next(iter(loader))
    list(loader)
    assert [finding.index for finding in loader.findings] == [3, 150]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_only_the_first_samples_of_a_loaders_life_are_looked_at(options):
    kind = Counted()
    findings_of(rows(900, []), epochs=3, schema=kind, **options)
    assert kind.calls.sum() == 256


def test_ignore_and_enforce():
    assert findings_of(rows(40, [7]), schema=Positive(), ignore="kind") == []
    with pytest.raises(SafeLoaderError, match="sample 7 has -8"):
        findings_of(rows(40, [7]), schema=Positive(), enforce="kind")


@pytest.mark.parametrize("method", ["shape_errors", "errors", "warnings"])
@pytest.mark.parametrize("collate", [None, list])
def test_a_kind_that_raises_stops_nothing(method, collate):
    kind = type("Broken", (Kind,), {method: lambda self, field: 1 / 0})()
    for found in (
        findings_of(rows(40, []), schema=kind, collate_fn=collate),
        scanned(rows(40, []), schema=kind).findings,
    ):
        assert summaries(found) == [("not-checked", "warning", None)]
        assert f"Broken.{method} raised ZeroDivisionError" in found[0].problem


def test_findings_name_the_column():
    data = rows(40, [])
    data.tensors[0][9, 1] = torch.nan
    for found in (findings_of(data, epochs=1, schema=Named()), scanned(data, schema=Named()).findings):
        assert [finding.problem for finding in found] == ["has 1 NaN value in column 1 ('pay')"]
    data.tensors[0][:, 1] = torch.nan
    for found in (findings_of(data, epochs=1, schema=Named()), scanned(data, schema=Named()).findings):
        assert "in column 1 ('pay')" in found[0].problem
    data.tensors[0][:, 1] = 1
    data.tensors[0][30, 2] = -4
    with pytest.raises(SampleError, match=r"sample 30 has the value -4 in column 2 \('rent'\)"):
        findings_of(data, schema=Named("[3] in 0.."))


def test_tv_tensors_are_checked_with_no_schema():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def scene(box):
        boxes = tv_tensors.BoundingBoxes([box], format="XYXY", canvas_size=(32, 32))
        return tv_tensors.Image(torch.rand(3, 32, 32)), {"boxes": boxes}

    data = [scene([2, 3, 20, 21]) for _ in range(30)]
    assert findings_of(data, collate_fn=list) == []
    data[11] = scene([9, 3, 9, 21])
    assert summaries(findings_of(data, collate_fn=list)) == [("kind", "warning", 11)]
    assert summaries(scanned(data).findings) == [("kind", "warning", 11)]


def test_under_monais_collate_the_schema_is_that_of_each_patch():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collate = pytest.importorskip("monai.data").list_data_collate
    data = [[{"image": torch.rand(1, 4, 4)}, {"image": torch.rand(1, 4, 4)}] for _ in range(8)]
    schema = {"image": Kind("[1, H, W] in 0..1")}
    assert findings_of(data, 2, schema=schema, collate_fn=collate) == []
    data[5][1]["image"] += 2
    with pytest.raises(SampleError, match=r"(?s)sample 5 .*sample\[1\]\['image'\]"):
        findings_of(data, 2, schema=schema, collate_fn=collate)
    report = scanned(SafeDataLoader(data, 2, schema=schema, collate_fn=collate))
    assert summaries(report.findings) == [("schema", "error", 5)]
    with pytest.raises(SampleError, match="expected a mapping"):
        findings_of(data, 2, schema=schema)


class Files:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


def test_a_warning_names_its_file(tmp_path):
    data = Files([str(tmp_path / f"{index}.npy") for index in range(20)])
    for index, path in enumerate(data.paths):
        np.save(path, np.full(3, -1.0 if index == 13 else index + 0.5))
    for found in (findings_of(data, schema=Positive()), scanned(data, schema=Positive()).findings):
        assert [finding.file for finding in found] == [data.paths[13]]
