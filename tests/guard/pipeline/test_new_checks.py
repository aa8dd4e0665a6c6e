"""A new check of training or evaluation is one function and one row."""

import pytest
import torch
from torch import nn

from examples import warned
from safeloader import SafeDataLoader, guard
from safeloader._core.checks import Check
from safeloader._guard import table
from safeloader._guard.pipeline.epochs import PipelineFault, Watcher


def few_samples(start):
    return PipelineFault(f"the epoch has {start.epoch.total} samples", "add some")


class SecondBatch(Watcher):
    def __init__(self, start):
        pass

    def see(self, epoch, batch):
        if epoch.batches < 2:
            return None
        self.is_done = True
        return PipelineFault(f"{epoch.seen} of {epoch.total} samples have come", "add some")


@pytest.mark.parametrize(
    ("scope", "function", "problem"),
    [
        ("training", few_samples, "the epoch has 32 samples"),
        ("evaluation", few_samples, "the epoch has 24 samples"),
        ("training", SecondBatch, "16 of 32 samples have come"),
        ("evaluation", SecondBatch, "16 of 24 samples have come"),
    ],
)
def test_a_row_is_run_in_its_scope(monkeypatch, scope, function, problem):
    monkeypatch.setattr(table, "TABLE", (*table.TABLE, Check("new-check", "warning", scope, function)))
    model = nn.Linear(6, 4)
    guard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with warned() as findings:
        for x in SafeDataLoader(list(torch.rand(32, 6)), 8):
            model(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for x in SafeDataLoader(list(torch.rand(24, 6)), 8):
                model(x)
    assert [(finding.check, finding.problem) for finding in findings] == [("new-check", problem)]
    assert findings[0].help == ("add some", 'if this is meant, pass ignore="new-check" to guard')
