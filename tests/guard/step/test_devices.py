"""What the guard does on a GPU: with the CPU standing in for one, and on a real one where there is one."""

import os

import pytest
import torch
import torch.nn.functional as F
from steps import ODD, Reader, ahead, mlp, pad, rows, texts, train
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode

from examples import Made, Net, python, warned
from safeloader import SafeDataLoader, explain, guard
from safeloader._guard.step import probes
from systems import needs_fork

READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "equal", "nonzero", "unique"}
KERNELS = {
    "embedding": lambda given, weight, *_: (given, len(weight)),
    "cross_entropy": lambda out, y: (y, out.shape[1]),
}
ASSERT = "CUDA error: device-side assert triggered"


class Device(TorchFunctionMode):
    """Whatever is made from a tensor that was `put` is on the device. It counts reads, and dies of a bad index."""

    def __init__(self):
        super().__init__()
        self.reads, self.is_dead, self.flights = 0, False, []

    def put(self, tensor):
        tensor = tensor.clone()
        tensor.on_device = True
        return tensor

    def holds(self, value):
        return isinstance(value, torch.Tensor) and (value.requires_grad or hasattr(value, "on_device"))

    def send(self, tensor):
        self.flights.append(arrived := [])
        return torch.from_numpy(torch._C.TensorBase.detach(tensor).numpy().copy()), lambda: bool(arrived)

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, is_here = getattr(function, "__name__", ""), any(map(self.holds, arguments))
        if is_here and name in KERNELS:
            values, size = KERNELS[name](*arguments)
            self.is_dead |= bool(((values >= size) | ((values < 0) & (values != -100))).any())
        if is_here and self.is_dead and name != "__get__":
            raise RuntimeError(ASSERT)
        result = function(*arguments, **(options or {}))
        self.reads += is_here and name in READS and name != "numpy"
        if name == "cpu":
            return result.detach().clone()
        if isinstance(result, torch.Tensor) and (is_here or (name == "arange" and "device" in (options or {}))):
            result.on_device = True
        return result

    def batches(self, batches, change=lambda *fields: fields):
        self.reads_by_step = []
        for batch in batches:
            before = self.reads
            yield change(*map(self.put, batch))
            self.reads_by_step.append(self.reads - before)
            for arrived in self.flights:
                arrived.append(True)


@pytest.fixture
def device(monkeypatch):
    with Device() as device:
        monkeypatch.setattr("safeloader._guard.compat.is_remote", device.holds)
        monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
        monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", device.send)
        yield device
    probes.pending.clear()


@pytest.mark.parametrize("through", [iter, ahead])
def test_good_data_causes_no_wait(through, device):
    train(Reader(), texts() * 3, through=lambda batches: device.batches(through(batches)), collate_fn=pad)
    assert device.reads_by_step[0] and not any(device.reads_by_step[8:-3])  # the end of a loader is a new kind of call


def test_nor_do_labels_that_the_loop_remaps(device):
    remap = lambda x, y: (x, y.masked_fill(y == 255, -100))  # noqa: E731
    samples = [(x, 255 if y == 3 else y) for x, y in rows(size=200)]
    train(mlp(), samples, through=lambda batches: device.batches(ahead(batches), remap))
    assert not any(device.reads_by_step[3:-3])
    samples[150] = samples[150][0], 17
    with pytest.raises(IndexError) as caught:
        train(mlp(), samples, through=lambda batches: device.batches(ahead(batches), remap))
    assert (caught.value.finding.index, device.is_dead) == (150, False)


@pytest.mark.parametrize("through", [iter, ahead])
@pytest.mark.parametrize("odd", [torch.tensor([3, 50, 3]), torch.ones(23).long()], ids=["token", "length"])
def test_a_bad_index_is_caught_before_the_kernel(odd, through, device):
    with pytest.raises(IndexError, match="index out of range in self") as caught:
        train(Reader(), texts(odd), through=lambda batches: device.batches(through(batches)), collate_fn=pad)
    assert (caught.value.finding.index, device.is_dead) == (ODD, False)


@pytest.mark.parametrize("through", [iter, ahead])
def test_explain_answers_after_an_assert_elsewhere(through, device):
    with pytest.raises(RuntimeError, match=ASSERT) as caught:
        train(mlp(), rows(lambda x, y: (x, 17)), F.cross_entropy, lambda batches: device.batches(through(batches)))
    finding = explain(caught.value)
    assert (finding.check, finding.index) == ("out-of-range", ODD)
    assert finding.inputs == ("input  float32[8, 4]", "target  int64[8]")
    assert "batch[1]  int64[8]  values 0, 1, 2, 3, 17" in finding.other_fields


def test_an_assert_that_no_field_explains(device):
    guard(model := mlp())
    with pytest.raises(RuntimeError, match=ASSERT) as caught:
        for number, (x, _) in enumerate(device.batches(SafeDataLoader(rows(), 8))):
            device.is_dead = number == 5
            model(x)
    finding = explain(caught.value)
    assert (finding.index, finding.batch, "CUDA_LAUNCH_BLOCKING" in finding.help[0]) == (None, 5, True)


@pytest.mark.parametrize("loss", [None, F.cross_entropy], ids=["module", "function"])
@pytest.mark.parametrize(
    "run", [lambda m, x: m.first(x / x.norm(dim=1, keepdim=True)), lambda m, x: m.first(x).square().sqrt()]
)
def test_nan_is_read_a_step_late(run, loss, device):
    model = Net(run, first=nn.Linear(6, 4, bias=False))
    with warned() as findings:
        train(model, rows(lambda x, y: (x * 0, y)), loss, lambda batches: device.batches(ahead(batches)))
    assert [(finding.check, finding.index) for finding in findings] == [("non-finite-step", ODD)]


def test_a_nan_that_is_masked_at_every_step_causes_no_wait(device):
    model = Net(lambda m, x: m.head(m.first(x).relu().sqrt()), first=nn.Linear(6, 8), head=nn.Linear(8, 4))
    handles = train(model, rows(size=200), through=device.batches)
    assert device.flights and not any(device.reads_by_step[8:-3])
    assert [handle.findings for handle in handles] == [[], []]


class Events:
    """CUDA's events, which neither a forked child nor a stream that is capturing may query."""

    def __init__(self):
        self.pid, self.recorded, self.is_capturing = os.getpid(), 0, False

    def record(self, *stream):
        assert not self.is_capturing
        self.recorded += 1

    def query(self):
        if os.getpid() != self.pid or self.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted")
        return True


@pytest.fixture
def events(monkeypatch):
    events = Events()
    monkeypatch.setattr(torch.cpu, "Event", lambda: events, raising=False)
    monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: os.getpid() == events.pid)
    monkeypatch.setattr("safeloader._guard.compat.is_capturing", lambda: events.is_capturing)
    yield events
    probes.pending.clear()


@needs_fork
def test_a_forked_worker_that_holds_a_part_of_the_model(events):
    guard(model := Net(lambda m, x: m.head(x), features=Net(lambda m, x: x.abs().log1p()), head=nn.Linear(6, 1)))
    clips = Made(32, lambda number: model.features(torch.full((6,), float(number))))
    loader = SafeDataLoader(clips, 8, num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        for x in loader:
            model(x).sum().backward()
    assert events.recorded >= 8


@needs_fork
def test_a_forked_child_that_calls_the_model(events):
    guard(model := mlp())
    model(torch.rand(8, 6)).sum().backward()
    child = torch.multiprocessing.get_context("fork").Process(target=model, args=(torch.rand(8, 6),))
    child.start()
    child.join()
    assert (len(probes.pending), child.exitcode) == (1, 0)


@pytest.mark.parametrize("warm_up", [0, 3])
def test_nothing_is_recorded_or_queried_while_a_graph_is_captured(warm_up, events):
    handle = guard(model := mlp(), batch_size=8)
    for capturing in [False] * warm_up + [True, False]:
        events.is_capturing = capturing
        model(torch.rand(8, 6)).square().mean().backward()
    assert (events.recorded, handle.findings) == (warm_up + 1, [])


def test_a_nan_in_the_gradient_of_padding_reaches_no_weight(events):
    def findings(padding):
        table = nn.Embedding(50, 8, padding_idx=padding)
        table.weight.data[0] = 0
        model = Net(lambda m, ids: m.head(m.table(ids).square().sum(-1).sqrt()), table=table, head=nn.Linear(6, 4))
        samples = [(torch.randint(1, 50, (6,)), 0) for _ in range(64)]
        samples[ODD][0][4:] = 0
        with warned() as found:
            train(model, samples)
        return [finding.index for finding in found]

    assert (findings(padding=0), findings(padding=None)) == ([], [ODD])


TABLES = {
    "spectral norm": parametrizations.spectral_norm,
    "dropout": lambda table: parametrize.register_parametrization(table, "weight", nn.Dropout(0.2)),
}


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setattr("safeloader._guard.compat.is_remote", torch.is_tensor)


def is_refused_before_the_kernel(model, ids):
    with pytest.raises(IndexError) as caught:
        model(ids)
    return all(entry.name != "embedding" for entry in caught.traceback)


@pytest.mark.parametrize("name", TABLES)
def test_a_parametrization_runs_no_more_often(name, remote):
    def run(mode):
        torch.manual_seed(0)
        model = nn.Sequential(TABLES[name](nn.Embedding(64, 8)), nn.Linear(8, 4))
        train(model, [(number, number % 4) for number in range(64)], guarded={"mode": mode})
        return model, (model.state_dict(), torch.get_rng_state())

    (_, plain), (model, guarded) = run("off"), run("strict")
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)
    assert is_refused_before_the_kernel(model, next(iter(SafeDataLoader([64] * 8, 8))))


def partition(table):
    """As ZeRO-3 does, keep the weight empty outside the layer's call."""
    whole = table.weight.data
    table.register_forward_pre_hook(lambda module, _: setattr(module.weight, "data", whole))
    table.register_forward_hook(lambda module, *_: setattr(module.weight, "data", torch.empty(0)))
    table.weight.data = torch.empty(0)
    return 50


def fold_ids(table):
    table.register_forward_pre_hook(lambda module, arguments: (arguments[0].clamp(max=49),))
    return 52


def enlarge(table):
    table.weight = nn.Parameter(torch.rand(70, 8))
    return 70


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("change", [partition, fold_ids, enlarge])
def test_a_table_that_is_changed_after_guard(change, alone, remote):
    guard(model := nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 2)))
    top = change(model[0])
    called = model[0] if alone else model
    with torch.no_grad():
        for ids in SafeDataLoader(torch.randint(top, (32, 6)), 8):
            called(ids)
        assert is_refused_before_the_kernel(called, next(iter(SafeDataLoader(torch.full((8, 6), -1), 8))))


ON_A_GPU = """
import sys, warnings, torch, torch.nn.functional as F
sys.path.insert(0, {folder!r})
from steps import *
from safeloader import explain
def moved(batches):
    for number, batch in enumerate(batches):
        batch = [field.cuda() for field in batch]
        torch.cuda.set_sync_debug_mode("error" if {strict} and number > 8 else "default")
        yield batch
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
try:
    train({arguments}, through=moved)
except Exception as error:
    print(type(error).__name__, explain(error).index)
"""
GPU_CASES = {
    "no wait": ("Reader().cuda(), texts() * 3, collate_fn=pad", ""),
    "before the kernel": ("Reader().cuda(), texts(torch.tensor([3, 50])), collate_fn=pad", f"IndexError {ODD}"),
    "after an assert": ("mlp().cuda(), rows(lambda x, y: (x, 17)), F.cross_entropy", f"Error {ODD}"),
    "nan": ("mlp().cuda(), rows(lambda x, y: (x + torch.inf, y)), ignore='non-finite'", f"sample {ODD} makes"),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", GPU_CASES)
def test_on_a_gpu(name, request):
    arguments, words = GPU_CASES[name]
    code = ON_A_GPU.format(folder=str(request.path.parent), arguments=arguments, strict=not words)
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    assert words in result.stdout + result.stderr if words else not result.stdout
