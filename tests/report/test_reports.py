import base64
import dataclasses
import html.parser
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, random_split

from examples import Made, Numbers, npy_files, warned
from safeloader import Report, SafeDataLoader, exclude, scan
from systems import needs_replay

NASTY = '<script>alert("é\u2028")</script>\x1b[31m\udcff'
STORED = pathlib.Path(__file__).parent / "stored"


@pytest.fixture
def dataset():
    return Numbers(40, unreadable=[3], odd=[7, 30])


@pytest.fixture(params=["report", "log"])
def path(request, dataset, tmp_path, monkeypatch):
    path = tmp_path / "saved.json"
    if request.param == "report":
        scan(dataset, source=lambda i: NASTY, progress=False).save(path)
        return path
    with monkeypatch.context() as patch, warned():
        patch.setenv("SAFELOADER_LOG", str(path))
        list(SafeDataLoader(dataset, 8, mode="warn", source=lambda i: NASTY))
    return path


def test_a_saved_report_is_the_same_report(tmp_path):
    report = scan(Made(20, lambda i: {"x": torch.rand(1 if i == 4 else 3, 8, 8), 7: "a"}), progress=False)
    report.save(tmp_path / "report.json")
    loaded = Report.load(tmp_path / "report.json")
    assert dataclasses.replace(loaded, pictures=report.pictures, fields=report.fields) == report
    assert [field[:3] for field in loaded.fields] == [field[:3] for field in report.fields]
    assert json.loads((tmp_path / "report.json").read_text())["bad_indices"] == [4]
    assert report.pictures


@pytest.mark.parametrize("name", ["report-1.json", "log-1.jsonl"])
def test_the_files_of_each_format_version_still_open(name, dataset):
    assert [(each.check, each.index) for each in Report.load(STORED / name).findings][:2] == [
        ("load", 3),
        ("mismatch", 7),
    ]
    assert len(exclude(dataset, STORED / name)) == 37


@pytest.mark.parametrize("name", ["report-1-pictures.json", "report-1-pictures-and-blame.json"])
def test_a_report_that_was_saved_with_pictures_opens_whole(name, tmp_path):
    stored, report = json.loads((STORED / name).read_text()), Report.load(STORED / name)
    assert [base64.b64encode(each.png).decode() for each in report.pictures] == [p["png"] for p in stored["pictures"]]
    assert [each.problem for each in report.findings] == [each["problem"] for each in stored["findings"]]
    assert report._repr_html_().count("<img") == 5
    images = Made(12, lambda i: torch.full((1 if i == 4 else 3, 4, 4), i / 12))
    assert set(range(12)) - set(exclude(images, report).indices) == {4}
    report.save(tmp_path / "again.json")
    assert Report.load(tmp_path / "again.json").pictures == []


def test_a_failed_save_keeps_the_old_file(dataset, tmp_path, monkeypatch):
    (tmp_path / "report.json").write_text("old")
    report = scan(dataset, progress=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(-1, b""))
    with pytest.raises(OSError, match="cannot be written"):
        report.save(tmp_path / "report.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_a_file_that_an_editor_saved_again(edit, path):
    findings = Report.load(path).findings
    path.write_bytes(edit(path.read_bytes()))
    assert Report.load(path).findings == findings
    assert findings[1].file == NASTY


def test_a_file_cut_anywhere_in_its_last_finding(path):
    data = path.read_bytes()
    for size in range(data.rindex(b"\n{") + 1, len(data)):
        path.write_bytes(data[:size])
        report = Report.load(path)
        assert report.bad_indices in ([3, 7], [3, 7, 30])
        assert report.partial == (report.scanned > 0 and 30 not in report.bad_indices)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "upgrade safeloader"),
        (lambda data: data.replace(b'"check": "load"', b'"check": 5'), "'check' is of type int"),
        (lambda data: data.replace(b'"check": "load"', b"?"), "line"),
        (lambda data: b"\x89PNG\xff" + data, "not UTF-8"),
        (lambda data: b'{"name": "other"}', '"format"'),
        (lambda data: b"[" * 100_000, "nested too deeply"),
        (lambda data: b"<!DOCTYPE html>", "HTML"),
        (lambda data: b"", "empty"),
    ],
)
def test_anything_else_is_refused_with_the_cause(edit, cause, path):
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        Report.load(path)


def test_a_log_goes_on_after_a_run_was_killed_in_mid_line(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(path := tmp_path / "log"))
    path.write_text('{"format": "safelo')
    with warned():
        list(SafeDataLoader(dataset, 8, mode="warn"))
    assert Report.load(path).bad_indices == [3, 7, 30]


def test_exclude_keeps_each_split_as_it_was(dataset, path):
    for split in (dataset, *random_split(dataset, [20, 20])):
        members = getattr(split, "indices", range(40))
        assert [int(sample[0]) for sample in exclude(split, path)] == [i for i in members if i not in (3, 7, 30)]


def test_exclude_refuses_another_length_or_split(dataset, path):
    with pytest.raises(ValueError, match="length is 41"):
        exclude(Numbers(41), path)
    train, validation = random_split(dataset, [20, 20])
    with pytest.raises(ValueError, match="another split"):
        exclude(validation, scan(train, progress=False))


@needs_replay
def test_exclude_refuses_an_index_that_has_another_file(tmp_path):
    paths = npy_files(tmp_path)
    paths[5].write_bytes(b"?")
    dataset = Made(len(paths), lambda i: np.load(paths[i]))
    report = scan(dataset, progress=False)
    assert len(exclude(dataset, report)) == len(exclude(Subset(dataset, range(24)), report)) == 23
    paths.reverse()
    with pytest.raises(ValueError, match="is now"):
        exclude(dataset, report)


@needs_replay
def test_exclude_tells_a_copy_of_the_data_from_its_namesake(tmp_path):
    paths = npy_files(tmp_path / "train" / "cats")
    paths[5].write_bytes(b"?")
    dataset = Made(len(paths), lambda i: np.load(paths[i]))
    report = scan(dataset, progress=False)
    paths[:] = sorted(shutil.copytree(tmp_path / "train", tmp_path / "copy").glob("cats/*"))
    assert len(exclude(dataset, report)) == 23
    paths[:] = npy_files(tmp_path / "validation" / "cats")
    with pytest.raises(ValueError, match="is now"):
        exclude(dataset, report)


def test_one_log_serves_from_run_to_run(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(path := tmp_path / "log"))
    path.touch()
    for newly_bad in (12, 20):
        dataset.faults[newly_bad] = "unreadable"
        with warned():
            list(SafeDataLoader(exclude(dataset, path), 8, mode="warn"))
    assert set(range(40)) - set(exclude(dataset, path).indices) == {3, 7, 12, 20, 30}


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    dataset = Made(30, lambda i: {NASTY: torch.rand(1 if i == 4 else 3, 8, 8)})
    report = scan(dataset, source=lambda i: NASTY, progress=False)
    report.save(tmp_path / "report.html")
    for page in (Page((tmp_path / "report.html").read_text("utf-8")), Page(report._repr_html_())):
        assert {"svg", "img"} <= page.tags
        assert "script" not in page.tags
        assert len(page.sources) == 5
        assert all(source.startswith("data:image/png") for source in page.sources)
        assert "<script>alert" in page.text
        assert page.text.index("Causes") < page.text.index("Fields")
        assert "\x1b" not in page.text + str(report)
