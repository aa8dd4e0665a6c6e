"""What the guard cannot check is always on record. It is a warning only if the user has asked for that check."""

import json
import logging

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from examples import Net, warned
from safeloader import SafeDataLoader, SafeLoaderError, guard


def generator():
    return nn.Linear(20, 5), lambda model, x: model(torch.randn(3, 20))


def two_views():
    return nn.Linear(5, 2), lambda model, x: model(torch.cat([x, -x]))


def loss_on_some_rows():
    return nn.MSELoss(), lambda loss, x: loss(nn.Linear(5, 1)(x)[1:].flatten() * 2, x[1:, 0] * torch.rand(7))


def penalty():
    return Net(lambda m: m.layer.weight.square(), layer=nn.Linear(5, 2)), lambda model, x: model()


def reordered_rows():
    model = Net(lambda m, x: m.head(x[torch.randperm(8)]), head=nn.Linear(5, 2))
    return model, lambda model, x: model(x)


PROGRAMS = [generator, two_views, loss_on_some_rows, penalty, reordered_rows]


def train(program, loader=SafeDataLoader, **options):
    """Return the guard's findings, and those of them that were warned of."""
    module, step = program()
    with guard(module, **options) as handle, warned() as warnings:
        for x in loader(torch.rand(96, 5), 8):
            step(module, x).sum().backward()
    return handle.findings, warnings


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_module_that_is_fed_no_batch_gets_a_line_and_no_warning(program, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    with caplog.at_level(logging.INFO, "safeloader"):
        findings, warnings = train(program)
    assert warnings == []
    assert [finding.check for finding in findings] == ["not-checked"]
    assert [record.finding for record in caplog.records] == findings
    assert json.loads((tmp_path / "log").read_text())["check"] == "not-checked"
    assert "convolution" not in str(findings[0])


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_enforced_check_that_cannot_run_is_warned_of(program):
    findings, warnings = train(program, enforce="softmax-over-batch")
    assert [finding.check for finding in warnings] == ["not-checked"]
    assert findings == warnings


@pytest.mark.parametrize("program", PROGRAMS)
def test_not_checked_can_be_ignored_or_enforced(program):
    assert train(program, ignore="not-checked") == ([], [])
    with pytest.raises(SafeLoaderError, match="the guard"):
        train(program, enforce="not-checked")


def test_a_batch_size_that_never_comes_is_warned_of():
    _, (warning,) = train(two_views, DataLoader, batch_size=8)
    assert "has not found a batch of 8" in warning.problem


def test_a_guard_with_no_loader_to_go_by_is_warned_of():
    _, (warning,) = train(loss_on_some_rows, DataLoader)
    assert "SafeDataLoader" in warning.help[0]
    assert "convolution" not in str(warning)


def test_a_compiled_loss_is_not_told_of_convolutions():
    torch.compiler.reset()
    loss = Net(lambda m, x: x.square().mean())
    guard(loss)
    with warned() as warnings:
        torch.compile(loss, backend="aot_eager")(torch.rand(4))
    (warning,) = warnings
    assert "torch.compile" in warning.problem
    assert "convolution" not in str(warning)


def test_shapes_that_do_not_broadcast_are_not_taken_for_a_fault_of_ours():
    model = Net(lambda m, x: m.layer(x) - x, layer=nn.Linear(5, 2))
    with guard(model) as handle, pytest.raises(RuntimeError, match="must match the size of tensor b"):
        for x in SafeDataLoader(torch.rand(8, 5), 8):
            model(x)
    assert [finding.check for finding in handle.findings] == ["step"]
