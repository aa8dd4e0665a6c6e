"""A fault of ours, or a torch that has changed, gives `not-checked` and stock behaviour."""

import logging
import multiprocessing.context
import os
import threading

import pytest
import torch
from torch.utils.data import DataLoader, _DatasetKind, _utils, dataloader

from examples import Numbers, assert_same, python, warned, warnings_of
from safeloader import SafeDataLoader, guard, safe_collate, scan
from safeloader._checks import table
from safeloader._core.checks import Check
from safeloader._core.faults import new_fault
from safeloader._loader.rescue import CarefulBatch


@pytest.fixture(autouse=True)
def as_users_run_it(plain_environment, monkeypatch):
    monkeypatch.delenv("SAFELOADER_DEBUG")


def add_check(monkeypatch, scope, function):
    monkeypatch.setattr(table, "TABLE", (*table.TABLE, Check("new", "warning", scope, function)))


def stock_batches_and_one_notice(loader):
    with warned() as findings:
        for _ in range(2):
            assert_same(list(loader), list(DataLoader(Numbers(), 4)))
    assert [finding.check for finding in findings] == ["not-checked"]
    return findings[0]


def test_a_check_is_one_function_and_one_row(monkeypatch, workers):
    add_check(monkeypatch, "sample", lambda sample, options: [new_fault("is seven")] if sample[0] == 7 else [])
    rows = torch.utils.data.TensorDataset(torch.arange(24))
    for findings in (warnings_of(rows, num_workers=workers), scan(rows, num_workers=workers, progress=False).findings):
        assert [(each.check, each.level, each.index) for each in findings] == [("new", "warning", 7)]


@pytest.mark.parametrize("scope", ["sample", "layout", "batch", "collated"])
def test_a_check_that_fails_is_named_once(scope, monkeypatch, workers):
    add_check(monkeypatch, scope, lambda *arguments: 1 / 0)
    finding = stock_batches_and_one_notice(SafeDataLoader(Numbers(), 4, num_workers=workers))
    assert (finding.problem, finding.details) == (
        "the new check could not run",
        ("ZeroDivisionError: division by zero",),
    )
    assert [each.check for each in scan(DataLoader(Numbers(), 4), progress=False).findings] == ["not-checked"]


def test_debug_raises_it(monkeypatch):
    add_check(monkeypatch, "sample", lambda *arguments: 1 / 0)
    monkeypatch.setenv("SAFELOADER_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        list(SafeDataLoader(Numbers(), 4))


@pytest.mark.parametrize("name", ["_loader.stack.Stacker.stack", "_core.history.named_tensors"])
def test_a_fault_anywhere_on_a_batchs_path_leaves_stocks_batch(name, monkeypatch, workers):
    monkeypatch.setattr(f"safeloader.{name}", lambda *arguments: 1 / 0)
    stock_batches_and_one_notice(SafeDataLoader(Numbers(), 4, num_workers=workers))


def test_the_users_own_error_still_arrives_then(monkeypatch, workers):
    monkeypatch.setattr("safeloader._loader.assemble._checked", lambda *arguments: 1 / 0)
    with warned(), pytest.raises(FileNotFoundError):
        list(SafeDataLoader(Numbers(unreadable=[5]), 4, num_workers=workers))


def test_a_torch_that_adds_an_argument_to_its_fetchers():
    code = """if True:
        import torch
        from torch.utils.data import _DatasetKind as kinds
        stock = kinds.create_fetcher
        kinds.create_fetcher = staticmethod(lambda *arguments, new=None: stock(*arguments))
        import safeloader
        loader = safeloader.SafeDataLoader(range(4), 2)
        iter(loader)
        ours = kinds.create_fetcher
        kinds.create_fetcher = staticmethod(lambda *arguments: ours(*arguments, new=1))
        print([batch.tolist() for batch in loader], [finding.check for finding in loader.findings])
    """
    assert python("-c", code).stdout == "[[0, 1], [2, 3]] ['not-checked']\n"


def test_a_torch_that_renames_its_iterator():
    code = """if True:
        import torch
        del torch.utils.data.dataloader._BaseDataLoaderIter, torch.utils._python_dispatch.TorchDispatchMode
        import safeloader
        loader, model = safeloader.SafeDataLoader(torch.rand(4, 2), 2), torch.nn.Linear(2, 1)
        handle = safeloader.guard(model)
        print([len(model(batch)) for batch in loader], {f.check for f in loader.findings}, handle.findings[0].check)
    """
    assert python("-c", code).stdout == "[2, 2] {'not-checked'} not-checked\n"


def test_a_torch_that_renames_what_supervision_needs(monkeypatch):
    monkeypatch.setattr("safeloader._loader.compat._TO_WATCH", ("_renamed",))
    assert "dead and stalled" in stock_batches_and_one_notice(SafeDataLoader(Numbers(), 4, num_workers=2)).problem


def test_a_fetcher_in_a_thread_worker_returns_a_plain_batch(monkeypatch):
    info = _utils.worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=Numbers())
    monkeypatch.setattr(_utils.worker, "_worker_info", info)
    with warned() as findings:
        batch = _DatasetKind.create_fetcher(_DatasetKind.Map, info.dataset, True, safe_collate(), False).fetch([0, 1])
    assert (type(batch), findings[0].check) == (torch.Tensor, "not-checked")


def test_workers_that_are_threads(monkeypatch):
    class Thread(threading.Thread):
        pid = 0

    class Context(multiprocessing.context.SpawnContext):
        Process = Thread

    for name in ("_set_worker_pids", "_remove_worker_pids", "_set_worker_signal_handlers"):
        monkeypatch.setattr(_utils.signal_handling, name, lambda *arguments: None)
    monkeypatch.setattr(_utils.worker, "_worker_info", None)
    monkeypatch.setattr("os.getppid", os.getpid)  # torch's worker watches its parent, and under Wine pytest has none.
    loader = SafeDataLoader(Numbers(), 4, num_workers=1, multiprocessing_context=Context())
    assert "threads" in stock_batches_and_one_notice(loader).problem


def test_an_iterator_that_handles_batches_itself():
    class Doubling(dataloader._SingleProcessDataLoaderIter):
        def _next_data(self):
            return super()._next_data() * 1

    class Loader(SafeDataLoader):
        def _get_iterator(self):
            return Doubling(self)

    assert "Doubling" in stock_batches_and_one_notice(Loader(Numbers(), 4)).problem


def test_every_finding_goes_to_the_logger(caplog):
    caplog.set_level(logging.INFO, "safeloader")
    guard(rnn := torch.nn.LSTM(4, 8), batch_size=8, mode="warn")
    with warned():
        rnn(torch.rand(8, 5, 4))
        list(SafeDataLoader(Numbers(nan=range(8, 16)), 4))
    scan(Numbers(odd=[3]), num_workers=0, progress=False)
    records = [record for record in caplog.records if record.name == "safeloader"]
    assert [record.finding.check for record in records] == ["batch-as-time", *["non-finite"] * 8, "mismatch"]
    assert records[-1].getMessage() == str(records[-1].finding)


@pytest.mark.parametrize("collate", [None, torch.stack])
@pytest.mark.parametrize("scope", ["sample", "collated", "validate"])
def test_a_new_check_sees_every_batch_and_leaves_it_on_the_quick_path(scope, collate, monkeypatch):
    calls = []

    def finds_nothing(*arguments):
        calls.append(arguments)
        return []

    rule = None
    if scope == "validate":
        rule = calls.append
    else:
        add_check(monkeypatch, scope, finds_nothing)
    monkeypatch.delattr(CarefulBatch, "run")
    loader = SafeDataLoader(Numbers(), 4, collate_fn=collate, validate=rule, schema="[3]")
    assert_same(list(loader), list(DataLoader(Numbers(), 4)))
    assert len(calls) == (6 if scope == "collated" else 24)


@pytest.mark.parametrize("collate", [None, torch.stack])
def test_a_new_check_of_the_collated_batch_is_reported_once(collate, monkeypatch):
    add_check(monkeypatch, "collated", lambda collated: [new_fault("holds a 7")] if 7 in collated.batch else [])
    assert [finding.check for finding in warnings_of(Numbers(), batch_size=4, collate_fn=collate)] == ["new"]
