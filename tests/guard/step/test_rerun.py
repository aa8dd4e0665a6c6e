"""Only a call of `explain` runs the model again, and it leaves the model as it was."""

import sys
import types

import pytest
import torch
from steps import ODD, mlp, rows, train
from torch import nn

from safeloader import explain
from safeloader._guard.step.explain import _after_a_cell


class Picky(nn.Module):
    """It changes its state in many ways, and refuses a sample that is far out."""

    def __init__(self):
        super().__init__()
        self.body, self.calls, self.change = mlp(nn.BatchNorm1d(8), nn.Dropout()), 0, lambda: None
        self.generator = torch.Generator()
        self.register_buffer("counts", torch.zeros(4))
        self.register_buffer("repeated", torch.zeros(1).expand(3))
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.register_buffer("cache", None, persistent=False)
        with torch.inference_mode():
            self.register_buffer("frozen", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        out = self.body(x) + torch.rand(1, generator=self.generator)
        self.change()
        if (x[:, 0] > 50).any():
            raise ValueError("too far out")
        return out


def failed(model):
    with pytest.raises(ValueError) as caught:
        train(model, rows(lambda x, y: (x + 99, y)))
    return caught.value


def state_of(model):
    buffers = {name: buffer.to_dense().tolist() for name, buffer in model.named_buffers()}
    identities = [id(buffer) for buffer in model.buffers()]
    randomness = torch.get_rng_state().tolist(), model.generator.get_state().tolist()
    return buffers, identities, randomness, [part.training for part in model.modules()], model.calls


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_an_uncaught_error_runs_nothing_again(in_a_notebook, capsys):
    error, calls = failed(model := Picky()), []
    model.change = lambda: calls.append(1)
    if in_a_notebook:
        _after_a_cell(types.SimpleNamespace(error_in_exec=error))
    else:
        sys.excepthook(ValueError, error, error.__traceback__)
    assert (calls, error.finding.batch, "explain(error)" in error.__notes__[0]) == ([], 5, True)
    assert explain(error).index == ODD


def write_in_inference_mode(model):
    with torch.inference_mode():
        model.frozen.add_(1)


CHANGES = {
    "in place": lambda model: (model.counts.add_(1), model.repeated[:1].add_(1), model.graph.mul_(2)),
    "replaced": lambda model: setattr(model, "counts", model.counts.double() + 1),
    "resized": lambda model: model.counts.resize_(9).fill_(1),
    "deleted": lambda model: delattr(model, "counts"),
    "filled": lambda model: setattr(model, "cache", torch.ones(2)),
    "registered": lambda model: model.register_buffer("new", torch.ones(2)),
    "mode": lambda model: model.eval(),
    "inference": write_in_inference_mode,
}


@pytest.mark.parametrize("name", CHANGES)
def test_explain_puts_everything_back(name):
    error = failed(model := Picky())
    model.change, before = lambda: CHANGES[name](model), state_of(model)
    assert explain(error).index == ODD
    assert state_of(model) == before


def test_and_after_a_ctrl_c():
    def interrupt():
        raise KeyboardInterrupt

    error = failed(model := Picky())
    model.change, before = interrupt, state_of(model)
    with pytest.raises(KeyboardInterrupt):
        explain(error)
    assert state_of(model) == before


def test_a_lazy_layer_that_has_not_run_stays_lazy():
    error = failed(model := Picky())
    model.late = nn.LazyLinear(2)
    model.change = lambda: model.late(torch.ones(3))
    assert (explain(error).batch, model.late.has_uninitialized_params()) == (5, True)
