"""`exclude` leaves out only what is proven bad, and refuses a report that no longer fits."""

import dataclasses
import errno
import gc
import json
import os
import random
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from examples import Made, Numbers, npy_files, warned
from safeloader import SafeDataLoader, exclude, scan
from safeloader._diagnose import child


def scanned(dataset, **options):
    return scan(dataset, **{"num_workers": 0, "progress": False, **options})


@pytest.fixture
def logged(tmp_path, monkeypatch):
    def run(dataset, **options):
        with monkeypatch.context() as patch, warned() as findings:
            patch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
            list(SafeDataLoader(dataset, 8, mode="warn", max_errors=1000, **options))
        assert findings
        return tmp_path / "log"

    return run


@pytest.fixture(params=["fork", "no fork"])
def anywhere(request, monkeypatch):
    if request.param == "no fork":
        monkeypatch.setattr(child, "why_no_fork", lambda: "a replay needs Linux")


def left_out(dataset, report):
    return sorted(set(range(len(dataset))) - set(exclude(dataset, report).indices))


def nothing_is_left_out(dataset, report):
    """Returns what `exclude` has said."""
    with warned() as notices:
        assert left_out(dataset, report) == []
    return notices[0].problem


def ends_well(sample):
    return None if sample["ids"][-1] >= 0 else "no EOS"


# A bad row, and the options that find it.
FAULTS = {
    "load": ("{", {}),
    "mismatch": ('{"ids": [1, 2, 3]}', {}),
    "dtype": ('{"ids": [1, 2]}', {"schema": {"ids": "float32[2]"}}),
    "type": ('{"ids": null}', {}),
    "key": ('{"other": [1.0, 2.0]}', {"schema": {"ids": "float32[2]"}}),
    "extra key": ('{"ids": [1.0, 2.0], "other": [1.0]}', {}),
    "range": ('{"ids": [1.0, 999.0]}', {"schema": {"ids": "[2] in 0..99"}}),
    "non-finite": ('{"ids": [1.0, NaN]}', {}),
    "validate": ('{"ids": [1.0, -1.0]}', {"validate": ends_well}),
}


class Rows:
    def __init__(self, bad_row, noise=0):
        self.lines = [bad_row if i in (3, 17) else json.dumps({"ids": [float(i), 1.0]}) for i in range(40)]
        self.noise = noise

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        row = {key: values and torch.tensor(values) for key, values in json.loads(self.lines[index]).items()}
        return {**row, "noise": torch.rand(2)} if self.noise else row


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("change", ["shuffled", "edited"])
def test_a_report_serves_until_its_rows_change(fault, change, tmp_path, anywhere):
    row, options = FAULTS[fault]
    scanned(dataset := Rows(row), **options).save(tmp_path / "report.json")
    assert left_out(dataset, tmp_path / "report.json") == [3, 17]
    if change == "shuffled":
        dataset.lines.reverse()
    else:
        dataset.lines[17] = dataset.lines[0]
    with pytest.raises(ValueError, match="does not fit"):
        exclude(dataset, tmp_path / "report.json")


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "extra key"])
@pytest.mark.parametrize("noise", [0, 1])
def test_a_log_serves_where_its_faults_show_again(fault, noise, logged, anywhere):
    row, options = FAULTS[fault]
    log = logged(dataset := Rows(row, noise), **options)
    if fault == "validate" and noise:
        assert "could not be shown again" in nothing_is_left_out(dataset, log)
    else:
        assert left_out(dataset, log) == [3, 17]


@pytest.mark.parametrize("fault", ["mismatch", "range", "validate"])
def test_a_log_of_other_rows_is_refused(fault, logged):
    row, options = FAULTS[fault]
    log = logged(dataset := Rows(row), **options)
    dataset.lines.reverse()
    with pytest.raises(ValueError, match="no longer so"):
        exclude(dataset, log)


def test_a_log_of_another_dataset_of_the_same_class_and_length_is_refused(logged):
    log, other = logged(Rows("{")), Rows("{")
    other.lines.reverse()
    with pytest.raises(ValueError, match="lines holds other rows"):
        exclude(other, log)


def test_one_log_serves_two_datasets_of_the_same_class_and_length(logged):
    one, other = Rows("{"), Rows("{")
    other.lines.reverse()
    logged(one)
    log = logged(other)
    assert (left_out(one, log), left_out(other, log)) == ([3, 17], [22, 36])


def texts(bad):
    return Made(40, lambda i: {"text": "x" if i == bad else "1"})


def parse(rows):
    return [int(row["text"]) for row in rows]


def test_a_collate_finding_with_no_checksum_proves_nothing():
    report = scanned(DataLoader(texts(bad=13), 4, collate_fn=parse))
    report.findings = [dataclasses.replace(finding, checksum=None) for finding in report.findings]
    assert report.bad_indices == [13]
    assert "nothing to know them by" in nothing_is_left_out(texts(bad=27), report)


def test_a_sample_that_the_collate_refused_is_known_by_its_checksum(logged):
    report = scanned(DataLoader(texts(bad=13), 4, collate_fn=parse))
    log = logged(texts(bad=13), collate_fn=parse, on_error="drop")
    assert left_out(texts(bad=13), report) == left_out(texts(bad=13), log) == [13]
    assert "no longer have their fault" in nothing_is_left_out(texts(bad=27), log)
    with pytest.raises(ValueError, match="no longer so"):
        exclude(texts(bad=27), report)


def test_a_shuffle_is_seen_though_augmentation_hides_the_values():
    report = scanned(dataset := Rows(FAULTS["validate"][0], noise=1), validate=ends_well)
    assert left_out(dataset, report) == [3, 17]
    dataset.lines.reverse()
    with pytest.raises(ValueError, match="another order"):
        exclude(dataset, report)


def test_a_log_of_another_class_with_the_same_length_is_refused(logged):
    with pytest.raises(ValueError, match="about a Numbers, and this is a Made"):
        exclude(Made(24, float), logged(Numbers(unreadable=[3])))


def test_a_scan_proves_what_a_rule_refuses_under_augmentation():
    dataset = Made(200, lambda i: {"ids": torch.rand(2) - 2 * (i % 10 == 0)})
    assert left_out(dataset, scanned(dataset, validate=ends_well)) == list(range(0, 200, 10))


def test_a_proven_fault_that_a_random_crop_often_hides_is_left_out():
    transforms = pytest.importorskip("torchvision.transforms")
    images, crop = torch.rand(60, 1, 4, 8), transforms.Compose([transforms.RandomCrop(4)])
    images[::4, :, :, 2] = torch.nan
    report = scanned(dataset := Made(60, lambda i: crop(images[i])))
    assert report.bad_indices and left_out(dataset, report) == report.bad_indices


def test_under_other_transforms_an_image_is_left_out_only_if_it_is_still_odd():
    def images(side, odd):
        return Made(24, lambda i: torch.rand(1 if i == odd else 3, side, side))

    report = scanned(images(16, odd=9))
    assert left_out(images(8, odd=9), report) == [9]
    assert "keeps 1 sample" in nothing_is_left_out(images(8, odd=None), report)


AT_RANDOM = {
    "load": (lambda hit: torch.ones(2) * (1 / (not hit)), {}),
    "mismatch": (lambda hit: torch.ones(3 if hit else 2), {"schema": "[2]"}),
    "non-finite": (lambda hit: torch.ones(2) / (not hit), {}),
    "validate": (lambda hit: {"ids": torch.ones(2) - 2 * hit}, {"validate": ends_well}),
}


@pytest.mark.parametrize("fault", AT_RANDOM)
@pytest.mark.parametrize("generator", [random, random.Random()], ids=["global", "own"])
def test_what_a_random_transform_hit_is_kept(fault, generator, logged):
    make, options = AT_RANDOM[fault]
    generator.seed(1)
    dataset = Made(64, lambda i: make(generator.random() < 0.4))
    assert "keeps" in nothing_is_left_out(dataset, logged(dataset, **options))


@pytest.mark.parametrize("options", [{"schema": "[4]"}, {"validate": lambda sample: False}])
def test_what_refuses_every_sample_that_loads_condemns_none(options, logged):
    dataset = Numbers(unreadable=[3])
    for report in (scanned(dataset, **options), logged(dataset, **options)):
        with warned() as notices:
            assert left_out(dataset, report) == [3]
        assert "keeps 23 samples" in notices[0].problem


def test_missing_labels_condemn_no_sample(logged):
    dataset = Made(64, lambda i: torch.tensor([1.0, torch.nan if i % 16 else 0.0]))
    assert "it may be meant" in nothing_is_left_out(dataset, scanned(dataset))
    assert "other samples have too" in nothing_is_left_out(dataset, logged(dataset))


def test_the_first_sample_that_a_wrong_schema_refused_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    with pytest.raises(Exception, match="expected"):
        list(SafeDataLoader(Numbers(), 4, schema="[4]", replay=False))
    assert "other samples have too" in nothing_is_left_out(Numbers(), tmp_path / "log")


def test_loading_again_leaves_the_random_state_and_the_dataset_as_they_were(logged, anywhere):
    class Lazy(Numbers):
        def __getitem__(self, index):
            self.opened = random.random(), np.random.rand(), torch.rand(1)
            return super().__getitem__(index)

    log, dataset = logged(Lazy(odd=[7])), Lazy(odd=[7])
    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    assert left_out(dataset, log) == [7]
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before
    assert not hasattr(dataset, "opened")


def test_a_sample_that_crashes_is_never_loaded_in_this_process(monkeypatch):
    report = scanned(dataset := Numbers(crash=[9], unreadable=[3]), num_workers=1)
    assert left_out(dataset, report) == [3, 9]
    assert "keeps 1 sample" in nothing_is_left_out(Numbers(), scanned(Numbers(crash=[9]), num_workers=1))
    monkeypatch.setattr(child, "why_no_fork", lambda: "a replay needs Linux")
    with warned() as notices:
        assert left_out(dataset, report) == [3, 9]
    assert "could not load every sample" in notices[0].problem


def test_a_kill_that_an_earlier_release_left_unconfirmed_condemns_no_sample(tmp_path):
    finding = {"check": "worker-died", "problem": "was loading when worker 0 was killed by SIGKILL (Killed)"}
    about = {"name": "Numbers", "length": 24, "split": None}
    record = {"format": "safeloader-log", "version": 1, "dataset": about, **finding, "index": 9, "blame": "unconfirmed"}
    (tmp_path / "log").write_text(json.dumps(record))
    assert "keeps 1 sample" in nothing_is_left_out(Numbers(crash=[9]), tmp_path / "log")


def test_a_hang_counts_only_if_it_comes_again(monkeypatch):
    monkeypatch.setattr(child, "SECONDS", 0.5)
    hanging = {3, 7}
    dataset = Made(24, lambda i: time.sleep(5 * (i in hanging)) or i)
    report = scanned(dataset, num_workers=2, timeout=1)
    hanging.remove(3)
    with warned():
        assert left_out(dataset, report) == [7]


@pytest.fixture
def folder(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    paths = npy_files(tmp_path / "cats")
    return paths, lambda: datasets.DatasetFolder(tmp_path, np.load, (".npy",))


def test_a_folders_report_spares_what_a_storage_fault_or_a_wrong_schema_hit(folder, tmp_path):
    paths, make = folder
    real_load = np.load

    def flaky(path, **options):
        if path == str(paths[7]):
            raise OSError(errno.EIO, "Input/output error")
        return real_load(path, **options)

    with mock.patch.object(np, "load", flaky):
        report = scanned(tmp_path)
    assert repr(os.path.join("cats", paths[7].name)) in nothing_is_left_out(make(), report)
    paths[2].write_bytes(b"?")
    with warned():
        assert left_out(make(), scanned(tmp_path, schema="uint8[3, H, W]")) == [2]


def test_a_folders_odd_file_is_kept_where_the_dataset_converts_it(tmp_path):
    datasets, image = pytest.importorskip("torchvision.datasets"), pytest.importorskip("PIL.Image")
    (tmp_path / "cats").mkdir()
    for number in range(24):
        image.new("L" if number == 5 else "RGB", (9 if number == 5 else 8, 8)).save(tmp_path / f"cats/{number:02}.png")
    report = scanned(tmp_path)
    assert "loads like its other samples" in nothing_is_left_out(datasets.ImageFolder(tmp_path), report)
    as_it_is = datasets.ImageFolder(tmp_path, loader=lambda path: image.open(path).copy())
    assert left_out(as_it_is, report) == [5]


@pytest.mark.parametrize("change", ["renamed", "swapped", "deleted"])
def test_a_folders_report_after_its_files_have_changed(change, folder, tmp_path):
    paths, make = folder
    paths[2].write_bytes(b"?")
    np.save(paths[5], np.ones(3, np.float32))
    np.savez(tmp_path / "of_another_kind.npz", x=np.ones(3))
    report = scanned(tmp_path)
    assert left_out(make(), report) == [2, 5]
    paths[2].rename(paths[2].with_name("other.txt" if change == "deleted" else "other.npy"))
    if change == "swapped":
        paths[9].rename(paths[2])
    if change == "deleted":
        assert left_out(make(), report) == [4]
    else:
        with pytest.raises(ValueError, match="does not fit"):
            exclude(make(), report)


def test_rows_in_both_splits_are_known_again():
    rows = list(torch.rand(30, 4))
    report = scanned(rows, against=rows[-2:])
    assert left_out(rows, report) == [28, 29]
    with pytest.raises(ValueError, match="no longer so"):
        exclude(rows[::-1], report)


@pytest.fixture
def table():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"ids": [[i, -1 if i in (5, 9) else 1] for i in range(40)]})


def test_a_table_comes_back_as_one_with_its_format_or_transform(table):
    report = scanned(table, validate=ends_well)
    kept = exclude(table.with_format("torch"), report)
    assert (type(kept), len(kept), kept[5]["ids"].tolist()) == (type(table), 38, [6, 1])
    doubled = table.with_transform(lambda rows: {"ids": [2 * ids for ids in rows["ids"]]})
    assert exclude(doubled, scanned(doubled, validate=ends_well))[5] == {"ids": [6, 1, 6, 1]}


def test_one_log_serves_a_table_from_run_to_run(table, logged):
    table = table.with_format("torch")
    log = logged(table, validate=ends_well)
    logged(exclude(table, log), validate=lambda row: row["ids"][0] != 20)
    assert set(range(40)) - {int(row["ids"][0]) for row in exclude(table, log)} == {5, 9, 20}


def test_neither_a_report_nor_exclude_keeps_a_dataset_alive(workers):
    dataset = Numbers(unreadable=[3], odd=[7])
    report = scanned(DataLoader(dataset, 4, collate_fn=torch.stack), num_workers=workers, against=dataset)
    exclude(dataset, report)
    alive = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert report.findings and alive() is None
