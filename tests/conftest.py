import faulthandler
import multiprocessing
import os
import signal
import sys
from unittest import mock

import pytest
import torch

from safeloader._core import history
from systems import HAS_FORK, do_without_fork, skip_if_a_package_is_missing


def pytest_configure():
    if HAS_FORK:
        # Most tests define their dataset in place, which only a fork can take along. Others name their start method.
        multiprocessing.set_start_method("fork", force=True)
        # Workers would inherit pytest's faulthandler, and print a stack for each crash that a test causes.
        os.register_at_fork(after_in_child=faulthandler.disable)
    else:
        do_without_fork()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored
    # Autograd counts devices at its first pass. After torch.compile it would count a fake GPU and start its thread,
    # and then no forked rank could run a backward pass.
    torch.ones((), requires_grad=True).backward()


class Module(pytest.Module):
    """A test file, which is skipped if it imports an optional package that is missing."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            skip_if_a_package_is_missing(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        skip_if_a_package_is_missing(error)
        raise


@pytest.fixture(autouse=True)
def restored_environment():
    """Lightning leaves RANK and WORLD_SIZE behind."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def plain_environment(restored_environment, monkeypatch):
    monkeypatch.delenv("SAFELOADER_MODE", raising=False)
    monkeypatch.delenv("SAFELOADER_LOG", raising=False)
    monkeypatch.delenv("SAFELOADER_REPLAY", raising=False)
    monkeypatch.setenv("SAFELOADER_DEBUG", "1")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Lightning changes it, and a thread pool does not survive a fork
    # The guard reads the batches of every loader that is alive, and an earlier test's may not have been collected.
    for record in (history._loaders, history._last_two, history.live, history.traced):
        record.clear()
    if reporters := sys.modules.get("safeloader._guard.reporter"):
        reporters.guards.clear()
    if probes := sys.modules.get("safeloader._guard.step.probes"):
        probes.pending.clear()  # A stand-in for a GPU may have left a copy that never arrives.
    history.tracks_samples = False


@pytest.fixture(params=[0, 2], ids=["no-workers", "2-workers"])
def workers(request):
    return request.param


@pytest.fixture
def pinning(monkeypatch):
    """A stand-in for an accelerator. Returns the addresses of the tensors that were pinned."""
    pinned = {}

    def pin(tensor, *device):
        copy = tensor.clone()
        pinned[copy.data_ptr()] = copy
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    answers = {"is_available": True, "current_device": 0, "current_device_index": 0, "set_device": None}
    answers |= {"set_device_index": None, "current_accelerator": torch.device("cuda")}
    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        for name, answer in answers.items():
            monkeypatch.setattr(module, name, lambda *arguments, answer=answer, **options: answer, raising=False)
    return pinned
