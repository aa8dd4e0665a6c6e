"""A NaN that reaches no weight's gradient, and an overflow under a loss scaler, do not end the watch."""

import gc

import pytest
import torch
import torch.nn.functional as F
from steps import ODD, mlp, rows, train
from torch import nn

from examples import Net, python, warned
from safeloader import SafeDataLoader, guard
from systems import needs_linux


@pytest.fixture(params=["cpu", "stand-in for a GPU"], autouse=True)
def device(request, monkeypatch):
    if request.param != "cpu":
        monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
        monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", lambda tensor: (tensor, lambda: True))


def spoil(x, y):
    return x * torch.nan, y


def loader_of(samples):
    return SafeDataLoader(samples, 8, ignore="non-finite")


def unlabelled_then_spoiled():
    samples = rows(spoil)
    samples[8:16] = [(x, -100) for x, _ in samples[8:16]]
    return samples


DISCARDS = {
    "nan_to_num": lambda loss, out: loss.nan_to_num(),
    "where": lambda loss, out: torch.where(loss.isnan(), 0, loss),
    "if": lambda loss, out: out.square().mean() if loss.isnan() else loss,
}


@pytest.mark.parametrize("name", DISCARDS)
def test_a_loss_that_the_program_discards(name):
    guard(model := mlp())
    guard(criterion := nn.CrossEntropyLoss())
    with warned() as findings:
        for x, y in loader_of(unlabelled_then_spoiled()):
            out = model(x)
            DISCARDS[name](criterion(out, y), out).backward()
    assert [(finding.check, finding.index) for finding in findings] == [("non-finite-step", ODD)]


def test_a_nan_loss_that_is_trained_on_is_said_once_and_the_watch_goes_on():
    samples = unlabelled_then_spoiled()
    samples[16:24] = [(x, -100) for x, _ in samples[16:24]]
    with warned() as findings:
        train(mlp(), samples, ignore="non-finite")
    assert [(finding.batch, finding.index) for finding in findings] == [(1, None), (5, ODD)]
    assert "unharmed" in findings[0].details[-1]


@pytest.mark.parametrize("loss", [None, F.cross_entropy], ids=["module", "function"])
def test_a_gradient_that_is_masked_at_every_step(loss, monkeypatch):
    monkeypatch.setattr(gc, "get_objects", None)
    model = Net(lambda m, x: m.head(m.first(x).relu().sqrt()), first=nn.Linear(6, 8), head=nn.Linear(8, 4))
    with warned() as findings:
        train(model, rows(spoil), loss, ignore="non-finite")
    assert [finding.index for finding in findings] == [ODD]


def test_the_rows_of_a_masked_nan_are_not_blamed_for_a_real_one():
    """Sample 41 has padding, whose NaN is dropped. Sample 45 has a real token whose embedding is zero too."""
    table = nn.Embedding(50, 8, padding_idx=0)
    table.weight.data[1] = 0
    model = Net(lambda m, ids: m.head(m.table(ids).square().sum(-1).sqrt()), table=table, head=nn.Linear(6, 4))
    samples = [(torch.randint(2, 50, (6,)), 0) for _ in range(64)]
    for number in range(1, 64, 8):
        samples[number][0][-1] = 0
    samples[ODD][0][0] = 1
    with warned() as findings:
        train(model, samples)
    assert [(finding.batch, finding.index) for finding in findings] == [(5, None)]


@pytest.mark.parametrize("returns_the_loss", [False, True])
@pytest.mark.parametrize("half_weights", [False, True])
def test_the_programs_own_loss_scaler(half_weights, returns_the_loss):
    if not half_weights and not hasattr(torch.ones(1, requires_grad=True).neg().grad_fn, "_input_metadata"):
        pytest.skip("this torch's graph does not show its dtypes")

    def run(model, x, y):
        with torch.autocast("cpu", torch.float16, enabled=not half_weights):
            out = model.body(x.half() if half_weights else x)
        return F.cross_entropy(out.float(), y) if returns_the_loss else out.float()

    body = mlp(nn.Softplus())
    guard(model := Net(run, body=body.half() if half_weights else body))
    scale = 2.0**22
    with warned() as findings:
        for x, y in loader_of(rows(size=80) + rows(spoil)):
            model.zero_grad()
            out = model(x, y)
            loss = out if returns_the_loss else F.cross_entropy(out, y)
            (loss * scale).backward()
            if not all(weight.grad.isfinite().all() for weight in model.parameters()):
                scale /= 2
    assert scale < 2.0**20
    assert [(finding.check, finding.index) for finding in findings] == [("non-finite-step", 80 + ODD)]


def test_an_overflow_beside_outputs_that_the_loss_leaves_out():
    model = Net(lambda m, x: m.body(x.half()).masked_fill(x[:, :4] > 1, torch.nan), body=mlp().half())
    handle, overflows = guard(model), 0
    for number, (x, _) in enumerate(loader_of(rows())):
        model.zero_grad()
        out = model(x)
        (out.float().nanmean() * 2.0 ** (24 if number == 3 else 1)).backward()
        overflows += not model.body[0].weight.grad.isfinite().all()
    assert (overflows, handle.findings) == (1, [])


def test_an_optimizer_that_steps_during_the_backward_pass():
    def step(weight):
        weight.data -= 0.01 * weight.grad
        weight.grad = None

    model = mlp()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    with warned() as findings:
        train(model, rows(spoil), ignore="non-finite")
    assert [finding.index for finding in findings] == [ODD]


def test_a_scaler_that_grows_until_float32_overflows():
    handle = guard(model := mlp())
    scaler = torch.amp.GradScaler("cpu", 2.0**122, growth_interval=1)
    optimizer, scales = torch.optim.SGD(model.parameters(), 0.01), []
    for x, y in loader_of(rows(size=160)):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y, reduction="sum") * 8).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert (scales != sorted(scales), handle.findings) == (True, [])


SHARDED = """
import sys, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from safeloader import SafeDataLoader, guard
from safeloader._guard import compat

if sys.argv[1] != "cpu":
    compat.is_asynchronous = lambda tensor: True
    compat.send_to_cpu = lambda tensor: (tensor, lambda: True)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, criterion = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4)), nn.CrossEntropyLoss()
for part in (model[0], model[1], model):
    fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
handles = guard(model), guard(criterion)
samples = [(torch.rand(6), -100 if 8 <= i < 16 else 0) for i in range(64)]
samples[45][0][0] = torch.nan
for x, y in SafeDataLoader(samples, 8):
    model.zero_grad()
    criterion(model(x), y).backward()
found = [each for handle in handles for each in handle.findings if each.check == "non-finite-step"]
print(sorted((each.batch, each.index) for each in found))
"""


@needs_linux
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on the CPU")
def test_weights_whose_memory_fsdp_has_freed(request):
    result = python("-c", SHARDED, request.node.callspec.params["device"], GLOO_SOCKET_IFNAME="lo")
    assert (result.returncode, result.stdout) == (0, "[(1, None), (5, 45)]\n"), result.stderr
