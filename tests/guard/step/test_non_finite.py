"""The first loss or gradient that is not finite names its sample, and right programs stay quiet."""

import copy

import pytest
import torch
import torch.nn.functional as F
from steps import ODD, ahead, mlp, pad, reads_the_graph, rows, sort_and_pad, texts, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples import Net, warned
from safeloader import SafeDataLoader, SafeLoaderError, guard
from safeloader._guard.step import nonfinite

LOSSES = pytest.mark.parametrize("loss", [None, F.cross_entropy], ids=["module", "function"])


def only_finding(*arguments, **options):
    with warned() as findings:
        train(*arguments, **options)
    (finding,) = findings
    assert (finding.check, finding.level) == ("non-finite-step", "warning")
    return finding


def blank(x, y):
    return x * 0, y


def unit_length(*middle):
    return Net(lambda m, x: m.body(x / x.norm(dim=1, keepdim=True)), body=mlp(*middle))


@LOSSES
@pytest.mark.parametrize("through", [iter, ahead])
@pytest.mark.parametrize("spread", [False, True])
@reads_the_graph
def test_a_forward_pass_that_turns_nan(spread, through, loss):
    finding = only_finding(unit_length(*[nn.BatchNorm1d(8)] * spread), rows(blank), loss, through)
    assert (finding.index, finding.layer, finding.batch) == (ODD, "body.0", 5)


@LOSSES
@reads_the_graph
def test_the_op_is_named(loss):
    model = Net(lambda m, x: m.head(m.first(x).abs().log()), first=nn.Linear(6, 8, bias=False), head=nn.Linear(8, 4))
    finding = only_finding(model, rows(blank), loss)
    assert (finding.index, "log" in finding.origin, finding.layer) == (ODD, True, "first")


@LOSSES
def test_a_gradient_that_turns_nan_under_a_finite_loss(loss):
    model = Net(
        lambda m, x: m.head(m.first(x).square().sqrt()), first=nn.Linear(6, 8, bias=False), head=nn.Linear(8, 4)
    )
    finding = only_finding(model, rows(blank), loss)
    assert (finding.index, "gradient of sqrt" in finding.origin) == (ODD, True)


def test_a_loss_written_in_the_loop():
    finding = only_finding(
        mlp(), rows(lambda x, y: (x, -9)), lambda out, y: (out.exp() * (y[:, None] + 1)).sqrt().sum()
    )
    assert (finding.index, "in the loss" in finding.origin, "sqrt" in finding.origin) == (ODD, True, True)


@pytest.mark.parametrize("collate", [pad, sort_and_pad])
@reads_the_graph
def test_an_empty_text(collate, workers):
    def run(model, ids):
        words = model.tokens(ids)
        return model.head(model.attend(words, words, words, key_padding_mask=ids == 0)[0][:, 0])

    layers = {"attend": nn.MultiheadAttention(8, 2, batch_first=True), "head": nn.Linear(8, 4)}
    model = Net(run, tokens=nn.Embedding(50, 8), **layers)
    finding = only_finding(model, texts(torch.zeros(1).long()), collate_fn=collate, num_workers=workers)
    assert (finding.index, finding.layer, "softmax" in finding.origin) == (ODD, "attend", True)


def ctc(scores, lengths, zero_infinity=False):
    frames = scores.expand(6, -1, -1).log_softmax(-1)
    return F.ctc_loss(
        frames, torch.tensor([[1, 2, 3]]).expand(8, 3), lengths, torch.full((8,), 3), zero_infinity=zero_infinity
    )


def clips():
    return [(x, 2 if number == ODD else 6) for number, (x, _) in enumerate(rows())]


@pytest.mark.parametrize("guarded", [False, True])
@reads_the_graph
def test_a_clip_that_is_too_short_for_ctc(guarded):
    finding = only_finding(mlp(), clips(), Net(lambda m, *inputs: ctc(*inputs)) if guarded else ctc)
    assert (finding.index, "ctc_loss" in finding.origin) == (ODD, True)


@reads_the_graph
def test_a_sample_whose_labels_are_all_ignored():
    finding = only_finding(mlp(), rows(lambda x, y: (x, -100)), batch_size=1)
    assert (finding.index, "-100" in finding.problem) == (ODD, True)


@pytest.mark.parametrize("rate", [3, 1e12])
@pytest.mark.parametrize("loss", [nn.MSELoss, lambda: F.mse_loss])
def test_a_diverging_run_blames_no_sample(loss, rate):
    samples = [(x, x[:4] * 2) for x, _ in rows(size=800)]
    finding = only_finding(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)), samples, loss(), rate=rate)
    assert (finding.index, finding.blame, "learning rate" in finding.help[0]) == (None, "nothing", True)


def test_a_run_that_one_huge_sample_has_upset_names_that_sample():
    samples = [(x, x[:4] * 2) for x, _ in rows(lambda x, y: (x * 1e5, y), size=800)]
    finding = only_finding(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)), samples, nn.MSELoss())
    assert (finding.index, finding.field, "then diverged" in finding.problem) == (ODD, "sample[0]", True)


def test_weights_that_were_nan_already():
    model = mlp()
    model[2].bias.data[0] = torch.nan
    finding = only_finding(model, rows())
    assert (finding.index, "weights of layer 2" in finding.problem) == (None, True)


@LOSSES
@pytest.mark.parametrize("backward", [False, True])
def test_enforce_stops_the_run_before_the_optimizer_steps(backward, loss):
    root = Net(lambda m, x: m.first(x).square().sqrt(), first=nn.Linear(6, 4, bias=False))
    model = root if backward else unit_length()
    with pytest.raises(SafeLoaderError) as caught:
        train(model, rows(blank), loss, guarded={"enforce": "non-finite-step"})
    assert (caught.value.index, caught.value.finding.level) == (ODD, "error")
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_checkpoint_is_not_run_again():
    calls = []

    def run(model, x):
        return checkpoint(
            lambda x: calls.append(1) or model.body(x / x.norm(dim=1, keepdim=True)), x, use_reentrant=False
        )

    assert only_finding(Net(run, body=mlp()), rows(blank)).index == ODD
    assert len(calls) == 2 * 8


RIGHT = {
    "masked logits": (
        lambda m, x: m.body(x).index_fill(1, torch.tensor([3]), -torch.inf),
        lambda out, y: F.cross_entropy(out, y * 0),
    ),
    "a nan gradient that a mask removes": (
        lambda m, x: m.body(x).abs().masked_fill(x[:, :4] > 0, 0),
        lambda out, y: out.sqrt().sum(),
    ),
    "nan outputs that the loss leaves out": (
        lambda m, x: m.body(x).masked_fill(x[:, :4] > 1, torch.nan),
        lambda out, y: out.nanmean(),
    ),
    "zero_infinity": (lambda m, x: m.body(x), lambda out, y: ctc(out, y + 1, zero_infinity=True)),
    "a gradient penalty": (
        lambda m, x: m.body(x),
        lambda out, y: torch.autograd.grad(out.square().sum(), out, create_graph=True)[0].sum(),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_programs(name):
    run, loss = RIGHT[name]
    (handle,) = train(Net(run, body=mlp()), rows(), loss)
    assert handle.findings == []


@pytest.mark.parametrize("half", [False, True])
def test_the_steps_that_a_scaler_skips(half):
    handle, scaler = guard(model := mlp()), torch.amp.GradScaler("cpu", 2.0 ** (22 if half else 127))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in SafeDataLoader(rows(), 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = F.cross_entropy(model(x), y, reduction="sum") * 8
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale() < 2.0 ** (22 if half else 127), handle.findings) == (True, [])


def test_gradients_are_unchanged_also_in_batches():
    plain = Net(lambda m, x: m.body(x).exp().sqrt(), body=mlp())
    guard(guarded := copy.deepcopy(plain))
    x = next(iter(SafeDataLoader(rows(), 8)))[0]
    one, other = (torch.autograd.functional.jacobian(model, x, vectorize=True) for model in (plain, guarded))
    assert torch.equal(one, other)


def test_a_metric_is_no_loss():
    class Correlation(nn.Module):
        def forward(self, x):
            return x.detach().std() / 0 * 0

    handle = guard(model := Net(None, body=mlp(), metric=Correlation()), enforce="non-finite-step")
    for x, y in SafeDataLoader(rows(), 8):
        F.cross_entropy(out := model.body(x), y).backward()
        assert model.metric(out).isnan()
    assert [finding for finding in handle.findings if finding.check != "not-checked"] == []


def test_a_tensor_subclass_and_a_fifth_output():
    class Tagged(torch.Tensor):
        pass

    def run(model, x):
        out = model.body(x).as_subclass(Tagged)
        return [out * 1, out * 2, out * 3, out * 4, out / x.norm(dim=1, keepdim=True)]

    assert only_finding(Net(run, body=mlp()), rows(blank), lambda out, y: out[4].square().sum() * 1e-3).index == ODD


def test_enforce_looks_at_the_weights_once_in_a_backward_pass(monkeypatch):
    looks, look = [], nonfinite.first_not_finite
    monkeypatch.setattr(nonfinite, "first_not_finite", lambda pairs: looks.append(1) or look(pairs))
    guard(cell := nn.GRUCell(6, 6), enforce="non-finite-step", batch_size=8)
    state = torch.zeros(8, 6)
    for _ in range(30):
        state = cell(torch.rand(8, 6), state)
    state.sum().backward()
    assert len(looks) == 1


@pytest.mark.parametrize("turn", [False, True])
@reads_the_graph
def test_a_loop_that_sorts_its_sequences(turn):
    def by_length(batches):
        for ids, y in batches:
            order = (ids != 0).sum(1).argsort(descending=True)
            yield (ids[order].T if turn else ids[order][:, :-1]), y[order]

    def run(model, ids):
        ids = ids.T if turn else ids
        return model.tokens(ids).sum(1) / (ids != 0).sum(1, keepdim=True)

    model = Net(run, tokens=nn.Embedding(50, 4))
    assert only_finding(model, texts(torch.zeros(1).long()), through=by_length, collate_fn=pad).index == ODD
