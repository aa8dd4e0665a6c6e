"""A saved JSON report holds nothing of what samples hold. The page and the summary do."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from examples import Made, npy_files
from safeloader import Report, scan


@pytest.fixture
def saved(tmp_path):
    def save(dataset, secret, **options):
        report = scan(dataset, num_workers=0, progress=False, **options)
        report.save(tmp_path / "report.json")
        report.save(tmp_path / "report.html")
        assert secret in (tmp_path / "report.html").read_text("utf-8")
        assert secret not in (tmp_path / "report.json").read_text("utf-8")
        return Report.load(tmp_path / "report.json")

    return save


def test_no_picture(saved, tmp_path):
    report = saved(Made(30, lambda i: torch.rand(1 if i == 7 else 3, 16, 16)), "iVBORw0KGgo")
    assert report.bad_indices == [7]
    assert json.loads((tmp_path / "report.json").read_text())["pictures"] == []  # which earlier readers need


def test_no_text_of_a_row(saved):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": ["Jane Doe"] * 30, "label": [None if i == 5 else 1 for i in range(30)]})
    assert saved(table, "Jane Doe").bad_indices == [5]


@pytest.mark.parametrize("text", ["Jane Doe", "it's Jane Doe", "Jane Doe" + " and more" * 99, b"Jane Doe"])
def test_nothing_that_an_exception_quotes(text, saved):
    dataset = Made(30, lambda i: float(text if i == 5 else "1"))
    (finding,) = saved(dataset, "Jane Doe").findings
    assert finding.problem == "failed to load: ValueError: could not convert string to float: '...'"


def test_the_name_of_a_missing_file_and_the_reason_of_a_rule_stay(saved, tmp_path):
    paths = npy_files(tmp_path)
    paths[3].unlink()
    dataset = Made(24, lambda i: np.load(paths[i]))
    missing, refused = saved(dataset, "iVBORw0KGgo", validate=lambda x: "no 'EOS'" if x.max() == 5 else None).findings
    assert missing.problem.endswith(repr(str(paths[3])))
    assert refused.problem.endswith("no 'EOS'")


def test_no_value_that_a_schema_refuses(saved, tmp_path):
    paths = npy_files(tmp_path)
    np.save(paths[5], np.full((3, 4, 4), 987654, np.float32))
    (finding,) = saved(Made(24, lambda i: np.load(paths[i])), "987654", schema="[3, 4, 4] in 0..99").findings
    assert finding.problem == "has the value ..., expected values in 0..99"


@pytest.mark.parametrize("secret", ["9876", "4321"])
def test_no_value_of_an_outlier(secret, saved):
    def make(index):
        return {"pay": 9876.0 if index == 31 else index / 100, "code": 4321 if index == 40 else index % 2}

    report = saved(Made(100, make), secret)
    assert report.remarks == [
        "sample['pay'] reaches a far value in sample 31",
        "sample['code'] has a rare label in only 1 sample of 100: sample 40",
    ]
    assert [(field.charts[0].low, field.charts[0].high) for field in report.fields] == [(0, 9900), (0, 4400)]


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("others", ["hello world", "hello word{}"])
def test_no_key_that_only_a_few_samples_have(collate, others, saved):
    texts = ["alice has diabetes" if i == 0 else others.format(i) for i in range(30)]
    bags = [{"counts": dict.fromkeys(text.split(), 1)} for text in texts]
    report = saved(DataLoader(bags, 4, collate_fn=collate), "diabetes")
    assert {"sample['counts']['hello']", "sample['counts']['...']"} <= {field.name for field in report.fields}
