"""What safeloader leaves in a process is what docs/reference/process.md lists, and no more."""

import json
import os
import pathlib

import pytest

from examples import python

SCRIPT = pathlib.Path(__file__).with_name("process_changes.py")
ON_IMPORT = ["register_at_fork"] * 3 if hasattr(os, "register_at_fork") else []
LOADER_PATCHES = ["_BaseDataLoaderIter.__init__", "_DatasetKind.create_fetcher"]
# With a generator of its own, a loader draws nothing from the global one.
TRAIN = "train(safeloader.SafeDataLoader(Samples(), 4, generator=torch.Generator(), {}), model)"


@pytest.fixture
def changes(tmp_path):
    def run(*lines, **variables):
        result = python(SCRIPT, "\n".join(["import safeloader", *lines]), cwd=tmp_path, **variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_the_import_only_registers_its_fork_callbacks(changes):
    assert changes() == ON_IMPORT


def test_off_mode_adds_nothing_to_the_import(changes):
    program = (
        "safeloader.guard(model, track_samples=True)",
        TRAIN.format(""),
        TRAIN.format("num_workers=1"),
        "loader = DataLoader(Samples(), 4, generator=torch.Generator(), collate_fn=safeloader.safe_collate())",
        "train(safeloader.wrap(loader), model)",
    )
    assert changes(*program, SAFELOADER_MODE="off", SAFELOADER_LOG="log.jsonl") == ON_IMPORT


def test_a_loader_with_no_workers_leaves_two_patches_and_an_audit_hook(changes):
    assert changes(TRAIN.format("")) == sorted([*ON_IMPORT, *LOADER_PATCHES, "addaudithook"])


def test_a_loader_with_workers_leaves_three_patches_and_no_audit_hook(changes):
    expected = [*ON_IMPORT, *LOADER_PATCHES, "signal_handling._set_worker_pids"]
    assert changes(TRAIN.format("num_workers=1")) == sorted(expected)


def test_a_guard_hooks_the_model_and_uncaught_exceptions(changes):
    assert changes("safeloader.guard(model)") == sorted([*ON_IMPORT, "excepthook", "model hooks", "operator"])


def test_a_removed_guard_leaves_only_its_operator(changes):
    assert changes("safeloader.guard(model).remove()") == sorted([*ON_IMPORT, "operator"])
