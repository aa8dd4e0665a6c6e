"""What the guard does on a GPU: with the CPU standing in for one, and on a real one where there is one."""

import pytest
import torch
import torch.nn.functional as F
from steps import ODD, Reader, ahead, mlp, pad, rows, texts, train
from torch import nn
from torch.overrides import TorchFunctionMode

from examples import Net, python, warned
from safeloader import SafeDataLoader, explain, guard
from safeloader._guard.step import probes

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
