"""The guard follows the batch through these ops, and says so where it cannot."""

import ctypes
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

from examples import Net, warned
from safeloader import BatchAxisError, SafeDataLoader, guard, safe_collate

B = 4
BASIS, GRID = torch.eye(8), torch.ones(8, 3, 3)


def filled(out, place, values):
    out[place] = values
    return out


def row_by_row(x):
    out = torch.empty(x.shape)
    for number, row in enumerate(x):
        out[number] = row.tanh()
    return out


def rows(x):
    return torch.arange(len(x))


OPS = {
    "chosen tokens": lambda x: x[rows(x)[:, None], torch.rand(B, 6).topk(3).indices],
    "last token": lambda x: x[rows(x), x[..., 0].argmax(1)],
    "indices apart": lambda x: x[rows(x), :, x[:, 0].argmax(1)],
    "into zeros": lambda x: filled(torch.zeros(B, 6, 8), (slice(None), slice(3)), x[:, :3]),
    "into empty_like": lambda x: filled(torch.empty_like(x), (..., slice(None, None, 2)), x[..., :4]),
    "put": lambda x: filled(torch.zeros(B, 6, 8), (rows(x), x[..., 0].argmax(1)), x[:, 0]),
    "row by row": row_by_row,
    "repeat": lambda x: x.repeat(3, 1, 1).unflatten(0, (3, -1)).mean(0),
    "repeat_interleave": lambda x: x.repeat_interleave(torch.full((B,), 3), 0).unflatten(0, (-1, 3)),
    "constant": lambda x: x @ BASIS,
    "einsum": lambda x: torch.einsum("qij,bpq->bpij", GRID, x),
    "circular": lambda x: F.pad(x, (1, 1), mode="circular"),
    "loop": lambda x: torch.stack([each.tanh() for each in x]),
    "split": lambda x: torch.cat([each.tanh() for each in x.split(1)]),
}


def checks(model, batches, context=torch.enable_grad, **options):
    with guard(model, mode="warn", **options) as handle, warned(), context():
        for batch in batches:
            model(*batch)
    return [finding.check for finding in handle.findings]


def loader(*shapes, size=B, batches=1):
    return SafeDataLoader(TensorDataset(*(torch.randn(batches * size, *shape) for shape in shapes)), size, shuffle=True)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", OPS)
def test_an_op_keeps_the_batch(name, axis, context):
    head = nn.Linear(OPS[name](torch.rand(B, 6, 8)).shape[axis], 2)
    model = Net(lambda m, x: m.head(OPS[name](m.first(x)).movedim(axis, -1)), first=nn.Linear(8, 8), head=head)
    assert checks(model, loader((6, 8)), context) == ["batch-as-features"] * (axis == 0)


def test_linear_seen_whole(monkeypatch):
    monkeypatch.setattr("safeloader._guard.compat.is_composite", lambda op: False)
    with torch.inference_mode():
        assert checks(nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 8)), loader((9, 4)), torch.no_grad) == ["batch-as-time"]
        assert checks(nn.Linear(B, 2), loader(()), torch.no_grad) == ["batch-as-features"]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("size", [3, 12])
def test_a_changed_batch_as_large_as_another_axis(size, padding, batch_first):
    conv, rnn = nn.Conv2d(3, 5, 3, padding=padding), nn.LSTM(5, 7, batch_first=batch_first)
    model = Net(lambda m, x: m.rnn(m.conv(x).flatten(2).transpose(1, 2)), conv=conv, rnn=rnn)
    noised = ([x + torch.randn_like(x)] for (x,) in loader((3, 12, 12), size=size))
    assert checks(model, noised) == ([] if batch_first else ["batch-as-time"])


def test_a_normalised_square_batch_is_known_by_its_values():
    assert checks(nn.GRU(4, 3), ([x * 3 - 1] for (x,) in loader((8, 4), size=8))) == ["batch-as-time"]
    assert checks(nn.GRU(4, 3), ([x.transpose(0, 1).contiguous() * 3] for (x,) in loader((8, 4), size=8))) == []


def test_other_guesses_do_not_outlive_a_batch_that_is_mixed_on_purpose():
    model = Net(lambda m, x: m.conv(x.mean(0, keepdim=True)), conv=nn.Conv2d(3, 5, 3))
    assert checks(model, ([x + torch.randn_like(x)] for (x,) in loader((3, 8, 8), size=8))) == ["not-checked"]


PAIRINGS = {
    "repeat": (True, lambda x, y: x.flatten(0, 1) + y.repeat(len(x[0]), 1)),
    "concatenated": (True, lambda x, y: torch.cat([x.flatten(0, 1), y.repeat(len(x[0]), 1)], 1)),
    "time-major": (True, lambda x, y: x.transpose(0, 1).flatten(0, 1) * y.repeat_interleave(len(x[0]), 0)),
    "labels": (True, lambda x, y: F.cross_entropy(x.flatten(0, 1), y.argmax(1).repeat(len(x[0])))),
    "repeat_interleave": (False, lambda x, y: x.flatten(0, 1) + y.repeat_interleave(len(x[0]), 0)),
    "both repeated": (False, lambda x, y: x[:, 0].repeat(3, 1) + y.repeat(3, 1)),
    "views in turn": (False, lambda x, y: torch.cat(x.unbind(1)) + y.repeat(len(x[0]), 1)),
    "all pairs": (False, lambda x, y: x[:, 0].repeat(B, 1) + y.repeat_interleave(B, 0)),
}


@pytest.mark.parametrize("channels", [3, B])
@pytest.mark.parametrize("name", PAIRINGS)
def test_repeat_where_repeat_interleave_was_meant(name, channels):
    wrong, run = PAIRINGS[name]
    assert checks(Net(lambda m, x, y: run(x, y)), loader((channels, 5), (5,))) == ["mispaired-rows"] * wrong


def test_losing_the_batch_before_most_weights_names_the_op_and_line():
    def run(model, x):
        shuffled = x[torch.tensor([2, 0, 3, 1])]
        return model.head(shuffled)

    model = Net(run, head=nn.Linear(5, 2))
    handle = guard(model)
    for (x,) in loader((5,), batches=3):
        model(x)
    (finding,) = handle.findings
    assert (finding.check, "in index" in finding.problem, "shuffled = x[" in finding.at) == ("not-checked", True, True)


def test_never_finding_the_batch_in_training_is_said_once():
    guard(model := nn.LSTM(4, 3))
    with warned() as findings:
        for x in DataLoader(torch.randn(80, 9, 4), B):
            model(x)[0].sum().backward()
    assert [finding.check for finding in findings] == ["not-checked"]
    assert "batch_size=" in findings[0].help[0]


def test_graphs_get_one_quiet_line(caplog):
    model = Net(
        lambda m, edges: m.score(m.table(edges.t()).flatten(1)), table=nn.Embedding(5, 4), score=nn.Linear(8, 1)
    )
    handle = guard(model)
    with caplog.at_level(logging.INFO, "safeloader"):
        for graphs in SafeDataLoader([[[0, 1, 2], [3, 4, 1]]] * 40, 2, collate_fn=list):
            model(torch.cat([torch.tensor(graph) for graph in graphs], 1)).sum().backward()
    assert [finding.check for finding in handle.findings] == ["not-checked"]
    assert [record.finding for record in caplog.records] == handle.findings


def test_inputs_that_merely_have_as_many_rows():
    smearing = Net(lambda m, x, centres: (m.net(x) - centres).square(), net=nn.Linear(8, 1))
    assert checks(smearing, ((x, torch.linspace(0, 1, B)) for (x,) in loader((8,)))) == []
    assert checks(nn.LSTM(5, 8), ([torch.rand(B, 3, 5)] for _ in loader((8,)))) == []
    guard(smearing)
    with warned() as findings:  # now the centres have the shape of the labels
        for x, _ in loader((8,), ()):
            smearing(x, torch.linspace(0, 1, B))
    assert [finding.level for finding in findings] == ["warning"]


def test_a_kernel_that_fills_empty_like():
    def run(model, x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return model.a(x).T @ model.b(out)

    assert checks(Net(run, a=nn.Linear(5, 7), b=nn.Linear(5, 7)), loader((5,))) == []


def test_a_default_device():
    with torch.device("cpu"):
        for _ in range(20):
            assert (
                checks(Net(lambda m, x: m.conv(x.unsqueeze(0)), conv=nn.Conv2d(8, 4, 3)), [[torch.rand(8, 9, 9)]]) == []
            )
        assert checks(nn.Conv2d(8, 4, 3), [[torch.rand(8, 9, 9)]]) == ["batch-as-channels"]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unrelated_loader_changes_no_verdict(compiled):
    next(unrelated := iter(loader((5,), batches=3)))
    guard(model := nn.Sequential(nn.Conv2d(8, 2, 3)))
    with warned(), torch.set_grad_enabled(compiled), pytest.raises(BatchAxisError):
        (torch.compile(model, backend="aot_eager") if compiled else model)(torch.randn(8, 7, 7))
    del unrelated


@pytest.mark.parametrize("hidden", [False, True])
def test_safe_collate_gives_evidence(hidden):
    collate = safe_collate()
    batches = DataLoader(
        TensorDataset(torch.rand(B, 9, 4)), B, collate_fn=(lambda s: collate(s)) if hidden else collate
    )
    assert checks(nn.LSTM(4, 3), batches) == ["batch-as-time"]


def test_batches_that_were_fetched_long_before():
    samples = [torch.rand(5 + number // B, 3) for number in range(8 * B)]
    batches = SafeDataLoader(samples, B, ignore="drift")
    rnn = nn.LSTM(3, 3)
    guard(rnn)
    first, *_ = [batch.clone() for batch in batches]
    with pytest.raises(BatchAxisError):
        rnn(first)


MEAN = torch.rand(B, 1, 1)
ONE_BY_ONE = {
    "a constant": lambda image: image - MEAN,
    "a canvas": lambda image: filled(torch.empty(B, 9, 9), (..., slice(7), slice(7)), image),
    "noise": lambda image: image * torch.empty(image.shape).uniform_(),
}


@pytest.mark.parametrize("name", ONE_BY_ONE)
def test_samples_with_as_many_channels_as_the_batch_has_samples(name):
    model = Net(lambda m, x: torch.stack([m.conv(ONE_BY_ONE[name](image)) for image in x]), conv=nn.Conv2d(B, 2, 3))
    assert checks(model, loader((B, 7, 7))) == []


def test_a_trip_through_numpy_is_said_to_lose_the_batch():
    model = Net(lambda m, x: m.rnn(torch.from_numpy(x.numpy() * 2)), rnn=nn.LSTM(5, 3))
    assert checks(model, loader((9, 5))) == ["not-checked"]


def test_packed_sequences_need_no_following():
    def run(model, x):
        return model.head(model.rnn(pack_padded_sequence(x, [3, 9, 5, 2], True, enforce_sorted=False))[1][-1])

    assert checks(Net(run, rnn=nn.GRU(5, 3), head=nn.Linear(3, 2)), loader((9, 5))) == []


def test_a_tensor_subclass_is_followed():
    class Tagged(torch.Tensor):
        pass

    model = Net(lambda m, x: m.rnn(m.first(x.as_subclass(Tagged)).relu()), first=nn.Linear(5, 5), rnn=nn.LSTM(5, 3))
    assert checks(model, loader((9, 5))) == ["batch-as-time"]
