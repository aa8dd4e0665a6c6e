"""A part of a guarded model that is compiled, or is a higher-order op, runs as it does unguarded on any torch."""

import pytest
import torch
from torch import nn

from examples import Net, warned
from safeloader import BatchAxisError, SafeDataLoader, guard


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def flexible_attention():
    module = pytest.importorskip("torch.nn.attention.flex_attention")
    return lambda x: module.flex_attention(x, x, x)


def exported_branches():
    return torch.export.export(Net(lambda m, x: branches(x)), (torch.rand(6, 2, 16, 16),)).module().forward


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("make", [lambda: branches, flexible_attention, exported_branches])
def test_a_higher_order_op(make):
    part = make()
    model = Net(lambda m, x: part(m.first(x)), first=nn.Linear(16, 16))
    data = torch.rand(18, 2, 16, 16)
    with torch.no_grad(), warned():
        plain = [model(x) for x in SafeDataLoader(data, 6)]
        guard(model)
        torch.testing.assert_close([model(x) for x in SafeDataLoader(data, 6)], plain)

        wrong = Net(lambda m, x: (part(x), m.rnn(x[:, 0])), rnn=nn.GRU(16, 3))
        guard(wrong)
        with pytest.raises(BatchAxisError):
            wrong(next(iter(SafeDataLoader(data, 6))))


@pytest.mark.parametrize("is_warmed_up", [False, True])
def test_a_compiled_function_is_compiled_once_and_always_runs_compiled(is_warmed_up):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *given: runs.append(graph) or graph(*given)

    @torch.compile(backend=backend, fullgraph=True)
    def part(x):
        return x.sin() * 2

    model = Net(lambda m, x: part(part(m.first(x))), first=nn.Linear(4, 4))
    if is_warmed_up:
        model(torch.rand(6, 4))
        runs.clear()
    guard(model)
    for x in SafeDataLoader(torch.rand(30, 4), 6):
        model(x).sum().backward()
    assert (len(graphs), len(runs)) == (1, 10)


def test_the_layers_after_a_compiled_function_that_raised_are_checked():
    @torch.compile(backend="eager")
    def part(x):
        raise KeyError("kernel")

    def run(model, x):
        with pytest.raises(KeyError):
            part(x)
        return model.head(x.flatten())

    model = Net(run, head=nn.Linear(24, 2))
    guard(model)
    with pytest.raises(BatchAxisError):
        model(next(iter(SafeDataLoader(torch.rand(6, 4), 6))))
    assert torch._C._len_torch_dispatch_stack() == 0
