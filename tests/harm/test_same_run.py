"""A right program runs as it does under `DataLoader`: the same memory, random state, attributes and handlers."""

import faulthandler
import gc
import os
import random
import signal
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset, default_collate

from examples import Made, Numbers, assert_same, warned
from safeloader import SafeDataLoader, SampleError, SchemaError, guard, safe_collate, wrap


class Marked(torch.Tensor):
    pass


def twice_from_numpy(tensor):
    array = tensor.numpy()
    return torch.from_numpy(array), torch.from_numpy(array)


PAIRS = {
    "two tensors from one array": twice_from_numpy,
    "one tensor twice": lambda tensor: (tensor, tensor),
    "two slices": lambda tensor: (tensor[1:], tensor[:-1]),
    "a tensor and its subclass": lambda tensor: (tensor, tensor.as_subclass(Marked)),
    "a subclass and its tensor": lambda tensor: (tensor.as_subclass(Marked), tensor),
}


@pytest.mark.parametrize("size", [8, 100_000])
def test_tensors_of_a_batch_share_memory_when_they_would(size):
    def are_shared(cls):
        def collate(samples):
            return [pair(torch.zeros(size)) for pair in PAIRS.values()]

        (batch,) = cls([0], collate_fn=collate, num_workers=1)
        for first, _ in batch:
            first += 1
        return dict(zip(PAIRS, [bool(second.any()) for _, second in batch]))

    assert are_shared(SafeDataLoader) == are_shared(DataLoader)


@pytest.mark.parametrize("is_shared", [False, True])
def test_rows_of_a_small_table_stay_views_of_it(is_shared):
    def totals(cls):
        table = torch.zeros(8, 2).share_memory_() if is_shared else torch.zeros(8, 2)
        loader = cls(Made(8, table.__getitem__), 4, collate_fn=list, num_workers=1, persistent_workers=True)
        seen = [float(row.add_(1).sum()) for _ in range(2) for rows in loader for row in rows]
        return seen, float(table.sum())

    assert totals(SafeDataLoader) == totals(DataLoader)


def test_a_batch_that_the_collate_makes_in_shared_memory_needs_no_descriptor():
    loader = SafeDataLoader(Numbers(), 4, collate_fn=lambda samples: default_collate(samples), num_workers=1)
    assert not any(batch.is_shared() for batch in loader)


class WholeBatches(DataLoader):
    """It hands its dataset each list of indices at once, as torchtuples does."""

    has_started = False

    @property
    def _auto_collation(self):
        return not self.has_started

    @property
    def _index_sampler(self):
        return self.batch_sampler

    def __iter__(self):
        self.has_started, self.collate_fn = True, tuple
        return super().__iter__()


def test_a_subclass_that_reads_whole_batches_keeps_them(workers):
    dataset = TensorDataset(torch.rand(6, 3), torch.arange(6))
    loader = wrap(WholeBatches(dataset, 2, num_workers=workers))
    assert_same(list(loader), list(WholeBatches(dataset, 2)))
    assert loader.indices == [4, 5]


class Bulk(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitems__(self, keys):
        return [torch.rand(1) + self.generator.random() + random.random() + 1 / (key - 6) for key in keys]


class Curriculum:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.stack(samples) * self.calls + torch.rand(1)


def batches_past_errors(loader):
    torch.manual_seed(0)
    random.seed(0)
    iterator, outcomes = iter(loader), []
    for _ in range(len(loader)):
        try:
            outcomes.append(next(iterator).tolist())
        except (RuntimeError, ZeroDivisionError) as error:
            assert type(loader) is DataLoader or error.index == 6
    return outcomes


@pytest.mark.parametrize("has_cuda", [False, True])
def test_a_loop_that_catches_an_error_goes_on_as_it_would(has_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_cuda)
    assert batches_past_errors(SafeDataLoader(Bulk(), 4)) == batches_past_errors(DataLoader(Bulk(), 4))
    ours, theirs = (cls(Numbers(odd=[6]), 4, collate_fn=Curriculum()) for cls in (SafeDataLoader, DataLoader))
    assert batches_past_errors(ours) == batches_past_errors(theirs)


def test_the_sample_that_breaks_a_collate_is_found_in_a_worker_too():
    def collate(samples):
        return torch.nn.functional.one_hot(default_collate(samples), 9)

    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader(list(torch.arange(10)), 5, collate_fn=collate, num_workers=1))
    assert caught.value.index == 9


@pytest.mark.parametrize("make", [SafeDataLoader, lambda *arguments: wrap(DataLoader(*arguments))])
@pytest.mark.parametrize("name", ["mode", "source", "indices", "findings", "validate", "ignore"])
def test_a_program_may_set_attributes_of_its_own(name, make):
    loader = make(Numbers(odd=[5]), 4)
    setattr(loader, name, "train")
    with pytest.raises(SampleError):
        list(loader)
    assert getattr(loader, name) == "train"


def test_a_subclass_may_set_them_before_its_base_is_made():
    class Split(SafeDataLoader):
        source = "coco"

        def __init__(self, dataset, indices):
            self.mode, self.indices = "train", indices
            super().__init__(dataset, 2, sampler=indices)

    loader = Split(Numbers(), [3, 4])
    assert (len(list(loader)), loader.mode, loader.source, loader.indices) == (1, "train", "coco", [3, 4])


def test_a_wrapped_class_keeps_its_own_property():
    class Split(DataLoader):
        indices = property(lambda self: "its own")

    assert wrap(Split(Numbers())).indices == "its own"


def test_a_loader_that_is_rebuilt_from_its_attributes_keeps_its_mode():
    loader = SafeDataLoader(Numbers(), 4, mode="warn")
    loader.mode = "train"
    assert SafeDataLoader(loader.dataset, 4, collate_fn=loader.collate_fn, mode=loader.mode).mode == "warn"


def test_a_slip_in_a_schema_or_policy_still_raises():
    loader = SafeDataLoader(Numbers())
    with pytest.raises(SchemaError):
        loader.schema = "3x(H"
    with pytest.raises(ValueError, match="on_error"):
        loader.on_error = "skip"


def test_a_workers_crash_goes_to_the_programs_own_log(tmp_path):
    def log_crashes(worker):
        faulthandler.disable()  # A library may have displaced the handlers of the one that the worker inherits.
        faulthandler.enable(log)

    with open(tmp_path / "crashes.log", "w") as log, pytest.raises(SampleError):
        dataset = Made(2, lambda index: os.abort())
        list(SafeDataLoader(dataset, num_workers=1, worker_init_fn=log_crashes))
    assert "test_same_run.py" in (tmp_path / "crashes.log").read_text()


def test_a_workers_signal_handlers_are_the_programs_and_get_no_signal_of_ours():
    def seen_by_a_worker(cls):
        received = []

        def listen(worker):
            for number in (signal.SIGURG, signal.SIGVTALRM):
                signal.signal(number, lambda number, frame: received.append(number))

        def handlers(index):
            return str([number for number in signal.valid_signals() if callable(signal.getsignal(number))] + received)

        loader = cls(Made(1, handlers), num_workers=1, persistent_workers=True, worker_init_fn=listen)
        return list(loader), list(loader)

    assert seen_by_a_worker(SafeDataLoader) == seen_by_a_worker(DataLoader)


def test_idle_loaders_hold_no_memory_maps():
    process = psutil.Process()
    before = len(process.memory_maps(grouped=False))
    loaders = [SafeDataLoader([0], collate_fn=safe_collate()) for _ in range(500)]
    assert len(process.memory_maps(grouped=False)) - before < len(loaders) / 10


def test_few_samples_of_a_dataset_with_many_parts_stay_alive():
    alive = weakref.WeakSet()

    def clip(index):
        alive.add(sample := torch.rand(2))
        return sample

    loader = SafeDataLoader(ConcatDataset([Made(4, clip) for _ in range(200)]), 8, shuffle=True)
    assert max(len(alive) for _ in loader) <= 2


class Counted:
    """An entry of a table. It counts how often anything looks at it."""

    looks = 0

    @property
    def __class__(self):
        Counted.looks += 1
        return Counted


@pytest.mark.parametrize("options", [{}, {"mode": "warn"}, {"validate": bool}, {"schema": {"x": "[2]"}}])
@pytest.mark.parametrize("container", [list, lambda entries: dict(enumerate(entries))])
def test_a_table_that_the_samples_only_refer_to_is_not_gone_through(container, options):
    table, Counted.looks = container([Counted() for _ in range(5000)]), 0
    loader = SafeDataLoader(Made(32, lambda i: {"x": torch.rand(2), "table": table}), 8, collate_fn=list, **options)
    with guard(torch.nn.Linear(2, 2)):
        assert len(list(loader)) == 4
    assert loader.indices == list(range(24, 32))
    assert Counted.looks < len(table)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}, {"collate_fn": torch.stack}])
def test_nothing_keeps_a_dataset_alive(options):
    def train():
        dataset = Numbers(nan=[5], unreadable=[9])
        dataset.loader = SafeDataLoader(dataset, 4, mode="warn", source=lambda i: f"{len(dataset)}", **options)
        with warned():
            for batch in dataset.loader:
                model(batch).sum().backward()
        return weakref.ref(dataset)

    model = torch.nn.Linear(3, 1)
    with guard(model):
        dataset = train()
        gc.collect()
        assert dataset() is None


def test_windows_that_the_collate_cuts_from_one_series_are_no_fault():
    series = torch.zeros(5_000_000)
    dataset = Made(512, lambda index: (series, index))
    loader = SafeDataLoader(
        dataset, 256, shuffle=True, collate_fn=lambda samples: torch.tensor([n for _, n in samples])
    )
    assert (len(list(loader)), loader.findings) == (2, [])


def test_the_same_object_is_only_a_warning_under_a_custom_collate():
    table = torch.zeros(512, 10_000)
    with warned() as findings:
        list(SafeDataLoader(Made(512, lambda index: table), 256, collate_fn=len))
    assert [(finding.check, finding.level) for finding in findings] == [("same-object", "warning")]
