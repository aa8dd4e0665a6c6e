import multiprocessing

import pytest
import torch


def pytest_configure():
    # Most tests define their dataset in place, which only a fork can take along. Others name their start method.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("SAFELOADER_MODE", raising=False)
    monkeypatch.delenv("SAFELOADER_LOG", raising=False)
    monkeypatch.delenv("SAFELOADER_REPLAY", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=[0, 2], ids=["no-workers", "2-workers"])
def workers(request):
    return request.param
