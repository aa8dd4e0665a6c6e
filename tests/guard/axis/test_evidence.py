"""Memory and values show that an input is a batch. Sizes do not, and stop no run."""

import linecache

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from examples import Net, warned
from safeloader import BatchAxisError, SafeDataLoader, guard


def levels(handle):
    return [(finding.check, finding.level) for finding in handle.findings]


def leads():
    return nn.Sequential(nn.Conv1d(12, 12, 3), nn.ReLU(), nn.Conv1d(12, 2, 3))


def compiled_or_not(model, compiles):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager") if compiles else model


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_one_unbatched_input_in_eval_mode_only_warns(has_gradients, compiles):
    model = leads().eval()
    handle = guard(model, ignore="not-checked")
    with warned(), torch.set_grad_enabled(has_gradients):
        compiled_or_not(model, compiles)(torch.rand(12, 250))
    assert set(levels(handle)) == {("batch-as-channels", "warning")}


@pytest.mark.parametrize("compiles", [False, True])
def test_one_input_with_as_many_channels_as_a_running_batch_has_samples(compiles):
    model = leads().eval()
    handle = guard(model, ignore="not-checked")
    with warned():
        for _ in SafeDataLoader(torch.rand(24, 50), 12):
            compiled_or_not(model, compiles)(torch.rand(12, 250, requires_grad=True) * 2)
    assert set(levels(handle)) == {("batch-as-channels", "warning")}


def test_a_frozen_convolution_inside_a_model_that_trains():
    model = Net(lambda m, x: m.frozen(x), frozen=leads().eval())
    handle = guard(model)
    with warned():
        model(torch.rand(12, 250))
    assert set(levels(handle)) == {("batch-as-channels", "warning")}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("change", [lambda x: x, lambda x: x * 2 - 1, lambda x: x.flip(1)])
def test_a_real_batch_still_raises_in_eval_mode(change, compiles):
    model = leads().eval()
    guard(model)
    with warned(), torch.no_grad(), pytest.raises(BatchAxisError, match="batch of 12 samples"):
        for x in SafeDataLoader(torch.rand(24, 50), 12):
            compiled_or_not(model, compiles)(change(x))


def test_one_input_with_the_shape_of_an_old_batch():
    model = leads().eval()
    handle = guard(model)
    old = SafeDataLoader(torch.rand(24, 50), 12)
    list(old)
    with warned():
        model(torch.rand(12, 50))
    assert set(levels(handle)) == {("batch-as-channels", "warning")}


@pytest.mark.parametrize("is_running", [False, True])
def test_logits_with_the_sizes_of_another_loaders_field(is_running):
    loss = nn.CrossEntropyLoss()
    handle = guard(loss)
    other = iter(SafeDataLoader(torch.randint(90, (20, 8)), 10))
    next(other) if is_running else list(other)
    with torch.no_grad():
        for y in SafeDataLoader(torch.randint(10, (16,)), 8):
            loss(torch.randn(8, 10), y)
    assert handle.findings == []


def test_a_table_with_the_sizes_of_the_transposed_batch():
    model = Net(lambda m, x, prototypes: m.project(prototypes), project=nn.Linear(8, 3))
    handle = guard(model)
    for x in SafeDataLoader(torch.rand(16, 10), 8):
        model(x, torch.rand(10, 8))
    assert handle.findings == []
    with pytest.raises(BatchAxisError):
        for x in SafeDataLoader(torch.rand(16, 10), 8):
            model(x, x.t().contiguous())


def test_time_major_sequences_with_the_shape_of_an_old_batch():
    rnn = nn.GRU(4, 3)
    handle = guard(rnn)
    old = SafeDataLoader(torch.rand(20, 8, 4), 10)
    list(old)
    for x in SafeDataLoader(torch.rand(16, 10, 4), 8):
        rnn(x.transpose(0, 1).contiguous())
        rnn(torch.rand(10, 8, 4))
    assert handle.findings == []


def test_an_input_that_only_has_the_shape_of_the_running_batch_is_warned_of():
    rnn = nn.GRU(4, 3)
    handle = guard(rnn)
    with warned():
        for _ in SafeDataLoader(torch.rand(16, 9, 4), 8):
            rnn(torch.rand(8, 9, 4))
    assert levels(handle) == [("batch-as-time", "warning")]


COPIES = {
    "half": lambda x: x.half().float(),
    "normalised by feature": lambda x: (x - torch.rand(4)) * torch.tensor([1.0, 50.0, 0.1, 3.0]),
    "noised": lambda x: x + 0.1 * torch.randn_like(x),
    "reordered": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
}


@pytest.mark.parametrize("steps", [9, 900])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_known_by_its_values(name, steps):
    rnn = nn.GRU(4, 3)
    guard(rnn)
    with torch.no_grad(), pytest.raises(BatchAxisError):
        for x in SafeDataLoader(torch.rand(16, steps, 4), 8):
            rnn(COPIES[name](x))


def test_on_a_device_the_values_are_read_only_after_a_verdict(monkeypatch):
    reads = []
    cpu = torch.Tensor.cpu
    monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: reads.append(tensor) or cpu(tensor))

    def run(rnn, change):
        with guard(rnn, ignore="non-finite-step", mode="warn") as handle, warned(), torch.no_grad():
            for x in SafeDataLoader(torch.rand(16, 9, 4), 8):
                rnn(change(x))
        return levels(handle)

    assert run(nn.GRU(4, 3, batch_first=True), torch.clone) == []
    assert reads == []
    assert run(nn.GRU(4, 3), torch.clone) == [("batch-as-time", "error")]
    assert run(nn.GRU(4, 3), torch.rand_like) == [("batch-as-time", "warning")]


def test_a_right_model_has_none_of_its_source_read(monkeypatch):
    read = []
    monkeypatch.setattr(linecache, "getline", lambda *place: read.append(place) or "")
    model = Net(lambda m, x, features: m.head(x.view(-1, features)), head=nn.LazyLinear(2))
    model(torch.rand(2, 3, 4), 4)
    guard(model)
    for (x,) in SafeDataLoader(TensorDataset(torch.rand(16, 3, 4)), 8):
        model(x, 4)
    assert read == []
