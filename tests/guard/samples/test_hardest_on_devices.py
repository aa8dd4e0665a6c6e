"""Tracking waits for no device: with the CPU standing in for one, and on a real one where there is one."""

import pytest
import torch
import torch.nn.functional as F
from planted import PLANTED, classes, fit, found, linear

from safeloader import SafeDataLoader, guard
from safeloader._guard.step import probes


def fetched_ahead(loader):
    """Fetch four batches at a time, as a trainer that accumulates gradients does."""
    batches = iter(loader)
    while group := [batch for _, batch in zip(range(4), batches)]:
        yield from group


@pytest.mark.parametrize("through", [iter, fetched_ahead])
@pytest.mark.parametrize("change", [torch.clone, lambda x: x / 2], ids=["copied", "rescaled"])
def test_no_copy_is_read_before_it_has_arrived(through, change, monkeypatch):
    flights = []

    def send(tensor):
        copy, arrived = torch.zeros_like(tensor), []
        flights.append((copy, tensor.clone(), arrived))
        return copy, lambda: bool(arrived)

    def land(device=None):
        for copy, values, arrived in flights:
            arrived.append(copy.copy_(values))
        flights.clear()

    waits = []
    monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
    monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", send)
    monkeypatch.setattr("safeloader._guard.compat.wait_for", lambda device: waits.append(land()))

    def step(model, x, y):
        loss = F.cross_entropy(model(change(x)), y, torch.tensor([2.0, 1, 1, 1]))
        land()
        loss.backward()

    handle = guard(model := linear(), track_samples=True)
    loader = SafeDataLoader(classes(), 16, shuffle=True)
    fit(model, (batch for _ in range(4) for batch in through(loader)), step, epochs=1)
    assert flights and not waits
    assert found(handle) == PLANTED and waits
    assert {finding.seen for finding in handle.hardest(128)} == {4}
    probes.pending.clear()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu():
    weights = torch.tensor([2.0, 1, 1, 1], device="cuda")

    def step(model, x, y):
        x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
        F.cross_entropy(model(x), y, weights).backward()

    handle = guard(model := linear().cuda(), track_samples=True)
    loader = SafeDataLoader(classes(), 16, shuffle=True, pin_memory=True)
    fit(model, loader, step, epochs=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fit(model, loader, step, epochs=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found(handle) == PLANTED
