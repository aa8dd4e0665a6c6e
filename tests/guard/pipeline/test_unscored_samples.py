"""An evaluation that `drop_last` cuts short, beside the right programs in which a model in eval mode reads it."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.data import SubsetRandomSampler, TensorDataset

from examples import warned
from safeloader import SafeDataLoader, guard


def loader_of(size, **options):
    return SafeDataLoader(TensorDataset(torch.rand(size, 4)), 32, **{"drop_last": True, **options})


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def score(model, loader, mode=torch.no_grad):
    with warned(), mode():
        for (x,) in loader:
            model.eval()(x)


def problems(handle):
    return [finding.problem for finding in handle.findings]


@pytest.fixture
def model():
    return nn.Linear(4, 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_dropped_samples_are_counted(model, mode):
    handle = guard(model)
    train(model, loader_of(100, shuffle=True))
    score(model, loader_of(93), mode)
    (finding,) = handle.findings
    assert finding.problem == "drop_last=True leaves 29 of the 93 evaluation samples unscored"
    assert (finding.check, finding.index, finding.batch_indices) == ("unscored-samples", None, ())


@pytest.mark.parametrize("size", [40, 93])
def test_a_script_that_only_scores_is_told(model, size):
    handle = guard(model)
    score(model, loader_of(size))
    assert problems(handle) == [f"drop_last=True leaves {size % 32} of the {size} evaluation samples unscored"]


def test_the_sampler_gives_the_number_of_samples(model):
    handle = guard(model)
    train(model, loader_of(100))
    score(model, loader_of(200, sampler=SubsetRandomSampler(range(70))))
    assert problems(handle) == ["drop_last=True leaves 6 of the 70 evaluation samples unscored"]


@pytest.mark.parametrize(("size", "options"), [(96, {}), (93, {"drop_last": False}), (32 * 10 + 3, {})])
def test_a_score_of_nearly_all_samples_is_right(model, size, options):
    handle = guard(model)
    score(model, loader_of(size, **options))
    assert not handle.findings
    score(model, loader_of(93))
    assert handle.findings


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, contextlib.nullcontext])
def test_a_frozen_encoder_may_read_the_training_loader(model, shuffle, mode):
    handle = guard(model.eval().requires_grad_(False))
    head = nn.Linear(2, 1)
    loader = loader_of(93, shuffle=shuffle)
    for (x,) in loader:
        with mode():
            features = model(x)
        head(features).sum().backward()
    assert not handle.findings


def test_the_training_loader_may_be_scored_before_and_after(model):
    handle = guard(model)
    loader = loader_of(93, shuffle=True)
    score(model, loader)
    train(model.train(), loader)
    score(model, loader)
    assert not handle.findings


def test_a_model_may_be_tuned_in_eval_mode(model):
    handle = guard(model)
    train(model, loader_of(100))
    train(model.eval(), loader_of(93))
    assert not handle.findings


def test_a_look_at_one_batch_is_no_score(model):
    handle = guard(model)
    with torch.no_grad():
        for (x,) in loader_of(93):
            model.eval()(x)
            break
    assert not handle.findings


def test_two_lists_are_two_datasets(model):
    handle = guard(model)
    train(model, SafeDataLoader([(torch.rand(4),) for _ in range(100)], 32))
    score(model, SafeDataLoader([(torch.rand(4),) for _ in range(93)], 32, drop_last=True))
    assert problems(handle) == ["drop_last=True leaves 29 of the 93 evaluation samples unscored"]
