"""A check is one function and one row, and the rows alone decide what `ignore=` and `enforce=` accept."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from examples import Numbers, Stream, error_of, python, warnings_of
from safeloader import SafeDataLoader, guard, safe_collate, scan, wrap
from safeloader._checks import table
from safeloader._cli.arguments import main
from safeloader._core.checks import Check
from safeloader._core.faults import new_fault
from safeloader._guard import table as guard_table

ROWS = TensorDataset(torch.arange(24))
LOADER_IDS = [check.id for check in table.TABLE]
GUARD_IDS = [check.id for check in guard_table.TABLE]


def add_row(monkeypatch, scope, function, once=False):
    row = Check("new", "warning", scope, function, "A sample is seven.", once=once)
    monkeypatch.setattr(table, "TABLE", (*table.TABLE, row))


def summaries(findings):
    return [(finding.check, finding.level, finding.index) for finding in findings]


def seven_in_a_sample(sample, options):
    return [new_fault("is seven")] if sample[0] == 7 else []


def sevens_in(samples):
    faults = []
    for entry, sample in samples:
        for fault in seven_in_a_sample(sample, None):
            fault.entry = entry
            faults.append(fault)
    return faults


SEVEN = {
    "sample": seven_in_a_sample,
    "batch": lambda dataset, is_stacked: lambda batch: sevens_in(enumerate(batch.samples)),
    "collated": lambda collated: sevens_in(collated.samples.items()),
}


@pytest.mark.parametrize("scope", SEVEN)
def test_a_new_row_works_in_the_loader_and_in_scan_and_can_be_ignored_or_enforced(scope, monkeypatch):
    add_row(monkeypatch, scope, SEVEN[scope])
    assert summaries(warnings_of(ROWS)) == [("new", "warning", 7)]
    assert summaries(scan(ROWS, num_workers=0, progress=False).findings) == [("new", "warning", 7)]
    assert warnings_of(ROWS, ignore="new") == []
    assert scan(ROWS, num_workers=0, progress=False, ignore="new").findings == []
    assert summaries([error_of(ROWS, enforce="new").finding]) == [("new", "error", 7)]


def test_a_new_row_that_is_reported_once(monkeypatch):
    add_row(monkeypatch, "sample", lambda sample, options: [new_fault("is a sample")], once=True)
    assert summaries(warnings_of(ROWS)) == [("new", "warning", 0)]


def test_a_new_row_that_compares_workers(monkeypatch):
    def two_streams(evidence):
        return [new_fault("two workers read the stream")] if len(evidence.digests) == 2 else []

    add_row(monkeypatch, "workers", two_streams)
    stream = Stream(Numbers())
    assert summaries(warnings_of(stream, num_workers=2)) == [("new", "warning", None)]
    assert summaries(scan(stream, num_workers=2, progress=False).findings) == [("new", "warning", None)]
    assert warnings_of(stream, num_workers=2, ignore="new") == []
    assert error_of(stream, num_workers=2, enforce="new").finding.check == "new"


def test_a_check_between_workers_that_fails_is_named_once(monkeypatch):
    monkeypatch.delenv("SAFELOADER_DEBUG")
    add_row(monkeypatch, "workers", lambda evidence: 1 / 0)
    (finding,) = warnings_of(Numbers(), num_workers=2)
    assert (finding.check, finding.problem) == ("not-checked", "the new check could not run")


@pytest.mark.parametrize("checks", [table.scan_checks(), guard_table.TABLE], ids=["data", "guard"])
def test_each_row_has_an_id_of_its_own_a_function_and_a_summary(checks):
    assert len({check.id for check in checks}) == len(checks)
    assert [check.id for check in checks if not callable(check.function) or not check.summary.endswith(".")] == []


def set_attributes(loader, options):
    for name, value in options.items():
        setattr(loader, name, value)


LOADERS = {
    "SafeDataLoader": lambda **options: SafeDataLoader(ROWS, **options),
    "wrap": lambda **options: wrap(DataLoader(ROWS), **options),
    "safe_collate": safe_collate,
    "attribute": lambda **options: set_attributes(SafeDataLoader(ROWS), options),
    "attribute of a wrapped loader": lambda **options: set_attributes(wrap(DataLoader(ROWS)), options),
}


@pytest.mark.parametrize("option", ["ignore", "enforce"])
@pytest.mark.parametrize("how", LOADERS)
def test_the_loader_takes_its_own_ids_and_sends_the_guards_to_guard(how, option):
    LOADERS[how](**{option: LOADER_IDS})
    for check_id in sorted(set(GUARD_IDS) - {"not-checked"}):
        with pytest.raises(ValueError, match=f"pass {option}='{check_id}' to guard"):
            LOADERS[how](**{option: ["non-finite", check_id]})


@pytest.mark.parametrize("option", ["ignore", "enforce"])
def test_guard_takes_its_own_ids_and_sends_the_loaders_to_the_loader(option):
    model = torch.nn.Linear(2, 2)
    guard(model, **{option: GUARD_IDS}).remove()
    for check_id in sorted(set(LOADER_IDS) - {"not-checked"}):
        with pytest.raises(ValueError, match=f"pass {option}='{check_id}' to the loader"):
            guard(model, **{option: check_id})


def test_the_ids_that_are_shared():
    assert set(LOADER_IDS) & set(GUARD_IDS) == {"not-checked"}
    assert "in-place" in LOADER_IDS


def test_an_attribute_that_is_no_id_at_all_stays_the_programs_own():
    loader = SafeDataLoader(ROWS)
    loader.ignore = ["background", 255]
    assert loader.ignore == ["background", 255]


def test_scan_takes_the_loaders_ids_and_split_overlap():
    rows = TensorDataset(torch.rand(40, 32))
    train, held_out = Subset(rows, range(30)), Subset(rows, range(29, 40))
    options = {"against": held_out, "num_workers": 0, "progress": False}
    assert summaries(scan(train, **options).findings) == [("split-overlap", "warning", 29)]
    assert scan(train, ignore=[*LOADER_IDS, "split-overlap"], **options).findings == []
    with pytest.raises(ValueError, match="pass ignore='same-order' to guard"):
        scan(train, ignore="same-order", **options)


def test_the_command_line_takes_the_same_ids_as_scan(tmp_path, capsys):
    torch.save(torch.ones(2), tmp_path / "0.pt")
    command = ["scan", str(tmp_path), "--workers", "0", "--ignore"]
    assert main([*command, "split-overlap", "--ignore", "not-checked"]) == 0
    assert main([*command, "same-order"]) == 2
    assert "to guard" in capsys.readouterr().err


def test_a_loader_imports_the_guards_table_only_to_word_the_error():
    code = """if True:
        import sys, safeloader
        safeloader.SafeDataLoader([1], ignore="drift")
        print("safeloader._guard.table" in sys.modules)
        safeloader.SafeDataLoader([1], enforce="split-overlap")
    """
    run = python("-c", code)
    assert run.stdout.strip() == "False"
    assert "pass enforce='split-overlap' to guard" in run.stderr
