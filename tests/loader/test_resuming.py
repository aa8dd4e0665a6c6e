"""`state_dict` and `load_state_dict` for map-style datasets. Each sample is its own index."""

import collections
import copy
import gc
import io
import json
import multiprocessing
import os
import pathlib
import random
import time
import types
import uuid

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from examples import warned
from safeloader import SafeDataLoader, SafeLoaderError, SampleError, guard, scan, show, wrap


class Numbers:
    def __init__(self, size=23, bad=()):
        self.size = size
        self.bad = bad
        self.loaded = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("broken")
        self.loaded.append(index)
        return index


class Buckets:
    """A batch sampler that shuffles at `iter()`, with Python's and NumPy's generators."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        batches = [part.tolist() for part in np.array_split(np.random.permutation(self.size), 5)]
        random.shuffle(batches)
        return iter(batches)


class Lazy(Sampler):
    """Draws each key when it is asked for it, from its own generator or else from Python's."""

    def __init__(self, size, rng=random):
        self.size = size
        self.rng = rng

    def __iter__(self):
        for _ in range(self.size):
            yield int(self.rng.random() * self.size)


class KeepsPlace(Sampler):
    """Its state holds its place and its order, which no generator of the program could give again."""

    def __init__(self, size):
        self.order = np.random.default_rng().permutation(size)
        self.place = 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        while self.place < len(self.order):
            self.place += 1
            yield int(self.order[self.place - 1])
        self.place = 0
        self.order = np.roll(self.order, 1)

    def state_dict(self):
        return {"order": self.order, "place": self.place}

    def load_state_dict(self, state):
        self.order = state["order"]
        self.place = state["place"]


class KeepsSeed(Sampler):
    def __init__(self, size):
        self.size = size
        self.seed = int.from_bytes(os.urandom(4), "little")

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from random.Random(self.seed).sample(range(self.size), self.size)
        self.seed += 1

    def state_dict(self):
        return {"seed": self.seed}

    def load_state_dict(self, state):
        self.seed = state["seed"]


class Unrepeatable(Sampler):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="meta")


def listed(batches):
    return [torch.as_tensor(batch).reshape(-1).tolist() for batch in batches]


def flat(batches):
    return [index for batch in listed(batches) for index in batch]


def take(iterator, number):
    return listed([next(iterator) for _ in range(number)])


def state_after(loader, number):
    iterator = iter(loader)
    for _ in range(number):
        next(iterator)
    return through_a_file(loader.state_dict())


def resumed(state, *arguments, **options):
    loader = SafeDataLoader(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def stateful_distributed(size):
    sampler = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return {"sampler": sampler.StatefulDistributedSampler(range(size), 2, 1)}


# For each: the loader's arguments, and whether later epochs are the loader's own, whatever the global random state.
ORDERS = {
    "in-order": (lambda size: {}, True),
    "shuffle": (lambda size: {"shuffle": True}, False),
    "generator": (lambda size: {"shuffle": True, "generator": generator()}, False),
    "replacement": (lambda size: {"sampler": RandomSampler(range(size), True, 70, generator())}, True),
    "subset": (lambda size: {"sampler": SubsetRandomSampler(range(0, size, 2))}, False),
    "weighted": (lambda size: {"sampler": WeightedRandomSampler(torch.arange(size) + 1.0, size)}, False),
    "distributed": (lambda size: {"sampler": DistributedSampler(range(size), 2, 1)}, True),
    "batches": (lambda size: {"batch_sampler": BatchSampler(RandomSampler(range(size)), 4, False)}, False),
    "buckets": (lambda size: {"batch_sampler": Buckets(size)}, False),
    "lazy": (lambda size: {"sampler": Lazy(size)}, False),
    "lazy-own": (lambda size: {"sampler": Lazy(size, np.random.default_rng())}, True),
    "keeps-place": (lambda size: {"sampler": KeepsPlace(size)}, True),
    "keeps-seed": (lambda size: {"sampler": KeepsSeed(size)}, True),
    "stateful-distributed": (stateful_distributed, True),
}


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESUME_SEEDS", "4"))))
@pytest.mark.parametrize("order", ORDERS)
def test_the_parts_of_an_epoch_equal_the_whole(order, seed):
    arguments_for, owns_its_epochs = ORDERS[order]
    choices = random.Random(f"{order}{seed}")
    size = choices.randint(8, 30)
    batching = {"batch_size": choices.choice([None, 1, 3, 4])}
    if batching["batch_size"]:
        batching["drop_last"] = choices.random() < 0.5

    def new_loader():
        seed_all(choices.getrandbits(32))
        arguments = arguments_for(size)
        if "batch_sampler" not in arguments:
            arguments |= batching
        workers = choices.choice([0, 0, 0, 1, 2])
        arguments |= {"num_workers": workers, "persistent_workers": workers > 0 and choices.random() < 0.5}
        mode = choices.choice(["strict", "warn", "off"])
        if choices.random() < 0.3:
            return wrap(DataLoader(Numbers(size), **arguments), mode=mode)
        return SafeDataLoader(Numbers(size), **arguments, mode=mode)

    original = new_loader()
    epoch = choices.randint(0, 1)
    if epoch:
        list(original)
    set_epoch(original, epoch)
    iterator = iter(original)
    torch.rand(1)  # A program may draw between `iter` and the first batch.
    states = [original.state_dict()]
    whole = []
    for batch in iterator:
        whole += listed([batch])
        states.append(original.state_dict())
    at_the_end = original.state_dict()
    set_epoch(original, epoch + 1)
    following = listed(original)

    for stop in {choices.choice([0, 1, len(whole)]), choices.randint(0, len(whole))}:
        second = new_loader()
        second.load_state_dict(through_a_file(states[stop]))
        middle = take(iter(second), choices.randint(0, len(whole) - stop))
        third = new_loader()
        third.load_state_dict(through_a_file(second.state_dict()))
        rest = listed(third)
        assert whole[:stop] + middle + rest == whole
        assert_a_whole_epoch_follows(third, epoch, following, owns_its_epochs)

    last = new_loader()
    last.load_state_dict(through_a_file(at_the_end))
    assert_a_whole_epoch_follows(last, epoch, following, owns_its_epochs)


def assert_a_whole_epoch_follows(loader, epoch, expected, is_exact):
    set_epoch(loader, epoch + 1)
    following = listed(loader)
    assert len(following) == len(expected)
    if is_exact:
        assert following == expected


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [2, 5, None])
def test_later_epochs_under_a_generator_equal_those_of_an_unbroken_run(persistent, stop):
    def new_loader():
        options = {"num_workers": int(persistent), "persistent_workers": persistent, "generator": generator()}
        return SafeDataLoader(Numbers(), 5, True, **options)

    first = new_loader()
    iterator = iter(first)
    take(iterator, stop or 0)
    state = first.state_dict()
    expected = [listed(iterator)]
    if stop is None:
        state = first.state_dict()
        expected = []
    expected += [listed(first), listed(first)]
    second = new_loader()
    second.load_state_dict(state)
    assert [listed(second) for _ in expected] == expected


def test_skipped_samples_are_not_loaded_and_the_programs_random_state_is_kept():
    state = state_after(SafeDataLoader(Numbers(), 4, True), 3)
    dataset = Numbers()
    seed_all(5)
    rest = flat(resumed(state, dataset, 4, True))
    drawn = random.random(), np.random.rand(), torch.rand(1)
    assert dataset.loaded == rest
    assert len(rest) == 11
    seed_all(5)
    iter(DataLoader([0]))  # torch draws the workers' seed.
    assert drawn == (random.random(), np.random.rand(), torch.rand(1))


def test_a_state_is_small_and_a_copy():
    loader = SafeDataLoader(range(1_000_000), 32, True)
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    before = copy.deepcopy(state)
    next(iterator)
    assert state == before
    assert len(json.dumps(state)) < 30_000
    for value in state.values():
        if isinstance(value, (list, dict)):
            value.clear()
    assert loader.state_dict()["generators"] == before["generators"]


def test_a_state_from_before_any_epoch_and_one_that_was_just_loaded():
    fresh = SafeDataLoader(Numbers(), 4).state_dict()
    assert flat(resumed(fresh, Numbers(), 4)) == list(range(23))
    state = state_after(SafeDataLoader(Numbers(), 4, True), 2)
    loader = resumed(state, Numbers(), 4, True)
    assert loader.state_dict() == state
    iter(loader)  # A trainer may make an iterator that it never uses.
    assert len(flat(loader)) == 15


def test_a_loader_goes_back_to_its_own_state(workers):
    loader = SafeDataLoader(Numbers(), 4, True, num_workers=workers, persistent_workers=workers > 0)
    iterator = iter(loader)
    take(iterator, 2)
    state = loader.state_dict()
    rest = listed(iterator)
    loader.load_state_dict(state)
    assert listed(loader) == rest


@pytest.mark.parametrize("mode", ["strict", "off"])
def test_the_batch_that_raised_comes_again(workers, mode):
    loader = SafeDataLoader(Numbers(bad={9}), 4, num_workers=workers, mode=mode)
    with pytest.raises(ValueError, match="broken"):
        list(loader)
    assert flat(resumed(loader.state_dict(), Numbers(), 4)) == list(range(8, 23))


def test_numbers_and_the_error_budget_go_on(workers):
    options = {"batch_size": 2, "on_error": "drop", "max_errors": 3, "num_workers": workers}
    first = SafeDataLoader(dataset := Numbers(), **options)
    list(first)
    dataset.bad = {2, 3, 9, 15}
    with warned():
        state = state_after(first, 2)  # The second batch of keys is dropped whole.
    second = resumed(state, dataset, **options)
    with warned(), pytest.raises(SampleError, match="4 of the 16 seen"):
        list(second)
    assert [(each.index, each.epoch, each.batch) for each in second.findings[:2]] == [(9, 1, 4), (15, 1, 7)]


def test_the_epochs_number_goes_on_after_a_whole_epoch_with_the_checks_off():
    first = SafeDataLoader(Numbers(), 4, mode="off")
    list(first)
    list(first)
    with pytest.raises(SampleError) as caught:
        list(resumed(first.state_dict(), Numbers(bad={5}), 4))
    assert (caught.value.finding.epoch, caught.value.finding.batch) == (2, 1)


class Crashes(Numbers):
    def __getitem__(self, index):
        if index == 13:
            os._exit(1)
        return index


def test_a_dead_worker_is_replaced_after_a_resume_and_the_place_is_still_known():
    options = {"batch_size": 2, "on_error": "drop", "num_workers": 2}
    loader = resumed(state_after(SafeDataLoader(Numbers(), 2), 3), Crashes(), **options)
    with warned() as findings:
        iterator = iter(loader)
        assert flat(take(iterator, 5)) == [6, 7, 8, 9, 10, 11, 12, 14, 15]
    assert (13, 6) in [(finding.index, finding.batch) for finding in findings]
    assert flat(resumed(loader.state_dict(), Numbers(), 2)) == list(range(16, 23))


@pytest.mark.skipif(not hasattr(DataLoader([0]), "in_order"), reason="this torch has no in_order")
@pytest.mark.parametrize("mode", ["strict", "off"])
def test_batches_that_were_overtaken_are_still_owed(mode):
    may_go = multiprocessing.Event()

    class Waits(Numbers):
        def __getitem__(self, index):
            if index == 0:
                may_go.wait(20)
            return index

    loader = SafeDataLoader(Waits(), 2, num_workers=2, in_order=False, mode=mode)
    iterator = iter(loader)
    first = take(iterator, 3)
    state = through_a_file(loader.state_dict())
    may_go.set()
    assert 0 in state["owed"]
    second = resumed(state, Numbers(), 2)
    middle = take(iter(second), 1)
    assert sorted(flat(first + middle) + flat(resumed(second.state_dict(), Numbers(), 2))) == list(range(23))


@pytest.mark.parametrize(
    "look", [lambda loader: next(iter(loader)), list, lambda loader: scan(loader, progress=False, num_workers=0)]
)
def test_a_look_from_inside_the_loop_does_not_move_the_state(look):
    loader = SafeDataLoader(Numbers(), 4, True)
    iterator = iter(loader)
    take(iterator, 2)
    look(loader)
    state = loader.state_dict()
    assert listed(resumed(state, Numbers(), 4, True)) == listed(iterator)


def test_an_iterator_that_is_left_open_before_the_loop_does_not_count():
    loader = SafeDataLoader(Numbers(), 4)
    left_open = iter(loader)
    next(left_open)
    assert flat(resumed(state_after(loader, 3), Numbers(), 4)) == list(range(12, 23))


def test_show_and_scan_leave_a_loaded_state_for_the_loop():
    loader = resumed(state_after(SafeDataLoader(Numbers(), 4), 3), Numbers(), 4)
    scan(loader, progress=False, num_workers=0)
    show(loader)
    assert flat(loader) == list(range(12, 23))


def test_the_loader_keeps_no_workers_alive():
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = SafeDataLoader(Numbers(), 2, num_workers=1)
        state_after(loader, 1)
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_a_costly_state_of_a_sampler_is_seldom_asked_for():
    class Costly(KeepsPlace):
        asked = 0

        def state_dict(self):
            self.asked += 1
            time.sleep(0.05)
            return super().state_dict()

    sampler = Costly(60)
    loader = SafeDataLoader(Numbers(60), 1, sampler=sampler, num_workers=1)
    iterator = iter(loader)
    take(iterator, 40)
    assert sampler.asked < 10
    assert listed(resumed(loader.state_dict(), Numbers(60), 1, sampler=KeepsPlace(60))) == listed(iterator)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: {"file": object()}])
def test_a_sampler_whose_state_cannot_be_saved_is_drawn_again(fault):
    class Broken(RandomSampler):
        def state_dict(self):
            return fault()

        def load_state_dict(self, state):
            raise AssertionError

    loader = SafeDataLoader(Numbers(), 4, sampler=Broken(range(23)))
    iterator = iter(loader)
    take(iterator, 2)
    state = through_a_file(loader.state_dict())
    assert listed(resumed(state, Numbers(), 4, sampler=Broken(range(23)))) == listed(iterator)


def test_a_sampler_gets_its_state_back_as_it_gave_it():
    given = {
        "recent": collections.deque([1, 2], maxlen=2),
        "uses": collections.Counter("aab"),
        "groups": collections.defaultdict(list, a=[(1, b"x")]),
        "order": collections.OrderedDict(b={1}, a=2**100),
        "arrays": [np.arange(6, dtype="i2").reshape(2, 3), torch.tensor(1.5)],
    }

    class Holds(RandomSampler):
        def state_dict(self):
            return given

        def load_state_dict(self, state):
            self.got = state

    state = through_a_file(SafeDataLoader(Numbers(), sampler=Holds(range(23))).state_dict())
    assert repr(resumed(state, Numbers(), sampler=Holds(range(23))).sampler.got) == repr(given)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_set_epoch_may_come_after_iter(batch_size):
    def new_loader():
        return SafeDataLoader(Numbers(), batch_size, sampler=DistributedSampler(range(23), 2, 0))

    first = new_loader()
    iterator = iter(first)
    first.sampler.set_epoch(3)
    next(iterator)
    second = new_loader()
    second.load_state_dict(first.state_dict())
    assert listed(second) == listed(iterator)


def test_a_wrapped_loader_keeps_its_own_state_dict():
    class Own(DataLoader):
        def state_dict(self):
            return {"own": True}

    assert wrap(Own(Numbers())).state_dict() == {"own": True}


def test_another_base_of_a_subclass_keeps_its_state_dict():
    class Own(DataLoader):
        def state_dict(self):
            return {"own": True}

        def load_state_dict(self, state):
            self.got = state

    class Both(SafeDataLoader, Own):
        pass

    loader = Both(Numbers())
    loader.load_state_dict(loader.state_dict())
    assert loader.got == {"own": True}


class NoIndex:
    def __index__(self):
        raise ValueError


@pytest.mark.parametrize("key", [NoIndex(), torch.zeros((), dtype=torch.long, device="meta"), torch.eye(2).to_sparse()])
def test_a_key_that_cannot_be_read_does_not_stop_a_run(key):
    assert flat(SafeDataLoader(collections.defaultdict(int), 2, sampler=[key] * 3, mode="off")) == [0, 0, 0]


@pytest.mark.parametrize(
    "key_of", [lambda n: pathlib.Path(str(n)), lambda n: uuid.UUID(int=n), lambda n: types.SimpleNamespace(row=n)]
)
def test_another_order_of_keys_that_are_objects_is_noticed(key_of):
    class Zeros:
        def __getitem__(self, key):
            return 0

    keys = [key_of(number) for number in range(8)]
    state = state_after(SafeDataLoader(Zeros(), 2, sampler=keys), 1)
    assert len(list(resumed(state, Zeros(), 2, sampler=copy.deepcopy(keys)))) == 3
    with warned() as findings:
        assert len(list(resumed(state, Zeros(), 2, sampler=keys[::-1]))) == 4
    assert "cannot be drawn again" in findings[0].problem


def test_a_sampler_whose_length_and_generator_raise_runs_and_resumes():
    class Stateless(random.Random):
        def getstate(self):
            raise NotImplementedError

    class Awkward:
        def __init__(self):
            self.rng = Stateless()

        def __len__(self):
            raise RuntimeError

        def __iter__(self):
            return iter(range(6))

    state = state_after(SafeDataLoader(Numbers(), 2, sampler=Awkward(), mode="off"), 1)
    assert flat(resumed(state, Numbers(), 2, sampler=Awkward(), mode="off")) == [2, 3, 4, 5]


def test_a_look_that_uses_the_resume_up_is_reported():
    loader = resumed(state_after(SafeDataLoader(Numbers(), 4), 2), Numbers(), 4)
    next(iter(loader))
    with warned() as findings:
        assert len(flat(loader)) == 23
    assert ["left after one batch" in finding.problem for finding in findings] == [True]


def test_a_resumed_epoch_with_one_batch_to_go_is_no_look():
    loader = resumed(state_after(SafeDataLoader(Numbers(), 4), 5), Numbers(), 4)
    next(iter(loader))
    assert (len(flat(loader)), loader.findings) == (23, [])


def test_a_state_that_is_loaded_after_iter_is_dropped_with_a_warning():
    loader = SafeDataLoader(Numbers(), 4)
    iterator = iter(loader)
    loader.load_state_dict(state_after(SafeDataLoader(Numbers(), 4), 3))
    with warned() as findings:
        assert take(iterator, 1) == [[0, 1, 2, 3]]
    assert "made before it was loaded" in findings[0].problem
    assert loader.state_dict()["batches"] == 1
    assert len(flat(loader)) == 23


def test_the_guard_finds_nothing_in_a_resumed_run():
    dataset = TensorDataset(torch.rand(400, 4), torch.arange(400) % 2)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for stop in (0, 12, 25):
        options = {"batch_size": 8, "sampler": DistributedSampler(dataset, 2, 0)}
        loader = resumed(state_after(SafeDataLoader(dataset, **options), stop), dataset, **options)
        steps = 0
        with guard(model) as handle:
            for epoch in range(2):
                loader.sampler.set_epoch(epoch)
                for x, y in loader:
                    nn.functional.cross_entropy(model(x), y).backward()
                    optimizer.step()
                    steps += 1
        assert (steps, handle.findings, loader.findings) == (50 - stop, [], [])


# States that do not fit


@pytest.mark.parametrize("mode", ["strict", "off"])
@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (24, {"batch_size": 4}, "the dataset's length was 23 when the state was saved, and is 24 now"),
        (23, {"batch_size": 5}, "the batch size was 4 when the state was saved, and is 5 now"),
        (23, {"batch_size": 4, "drop_last": True}, "the number of batches in an epoch was 6"),
        (23, {"batch_size": 4, "shuffle": True}, "the sampler (RandomSampler) cannot be drawn again"),
        (23, {"batch_size": 4, "sampler": DistributedSampler(range(23), 2, 0)}, "the number of ranks was 1"),
    ],
)
def test_a_state_that_does_not_fit_begins_the_epoch_anew(size, options, cause, mode):
    loader = resumed(state_after(SafeDataLoader(Numbers(), 4), 2), Numbers(size), **options, mode=mode)
    with warned() as findings:
        assert len(list(loader)) == len(loader)
    assert [finding.check for finding in findings] == ["resume"]
    assert findings[0].problem.startswith(f"epoch 0 begins anew: {cause}")
    assert len(list(loader)) == len(loader)


@pytest.mark.parametrize("sampler", [lambda: Unrepeatable(23), lambda: iter(Unrepeatable(23))], ids=["class", "once"])
def test_a_sampler_that_cannot_be_drawn_again_loses_no_sample(sampler):
    loader = resumed(state_after(SafeDataLoader(Numbers(), 4, sampler=sampler()), 3), Numbers(), 4, sampler=sampler())
    with warned() as findings:
        assert sorted(flat(loader)) == list(range(23))
    assert "begins anew" in findings[0].problem


def test_a_sampler_that_is_read_only_once_resumes_if_it_gives_the_same_keys():
    state = state_after(SafeDataLoader(Numbers(), 4, sampler=iter(range(23))), 3)
    assert flat(resumed(state, Numbers(), 4, sampler=iter(range(23)))) == list(range(12, 23))


def test_a_sampler_that_refuses_its_state_begins_anew():
    state = state_after(SafeDataLoader(Numbers(), 4, sampler=KeepsSeed(23)), 3)
    with warned() as findings:
        assert len(flat(resumed(state, Numbers(), 4, sampler=KeepsPlace(23)))) == 23
    assert "the sampler could not be restored: KeyError" in findings[0].problem


class LazyIterator(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


class EagerIterator(DataLoader):
    def __iter__(self):
        return map(torch.clone, super().__iter__())


@pytest.mark.parametrize("cls", [LazyIterator, EagerIterator])
def test_a_class_with_an_iterator_of_its_own_begins_anew(cls):
    loader = wrap(cls(Numbers(), 4))
    loader.load_state_dict(state_after(loader, 2))
    with warned() as findings:
        assert len(flat(loader)) == 23
    assert "its class has its own iterator" in findings[0].problem


def test_the_warning_can_be_ignored_or_enforced():
    state = state_after(SafeDataLoader(Numbers(), 4), 2)
    assert len(flat(resumed(state, Numbers(), 5, ignore="resume"))) == 23
    with pytest.raises(SafeLoaderError, match="the batch size was 4"):
        list(resumed(state, Numbers(), 5, enforce="resume"))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda state: None, TypeError, "takes the dict that a loader's state_dict"),
        (lambda state: {}, ValueError, "the dict is empty"),
        (lambda state: nn.Linear(1, 1).state_dict(), ValueError, "its keys are .'weight', 'bias'"),
        (lambda state: {"step": 1, "loader": state}, ValueError, r"pass checkpoint\['loader'\]"),
        (lambda state: {"_num_yielded": 2}, ValueError, "torchdata's StatefulDataLoader"),
        (lambda state: state | {"version": 2}, ValueError, "has version 2.*upgrade"),
        (lambda state: state | {"batches": -1}, ValueError, "damaged: its 'batches' is -1"),
        (lambda state: state | {"owed": [7]}, ValueError, "damaged: it owes"),
        (lambda state: state | {"generators": {"torch": ("bytes", "x")}}, ValueError, "damaged: its 'generators'"),
        (lambda state: {"format": state["format"], "version": 1}, ValueError, "damaged: it has no 'epoch'"),
    ],
)
def test_what_is_no_state_is_refused_and_changes_nothing(change, error, words):
    loader = SafeDataLoader(Numbers(), 4)
    with pytest.raises(error, match=words):
        loader.load_state_dict(change(state_after(loader, 2)))
    assert len(flat(loader)) == 23


@pytest.mark.parametrize("batches", [1, 10**15])
def test_an_edited_place_begins_anew(batches):
    state = state_after(SafeDataLoader(Numbers(), 4), 2) | {"batches": batches}
    with warned() as findings:
        assert len(flat(resumed(state, Numbers(), 4))) == 23
    assert [finding.check for finding in findings] == ["resume"]


def test_a_saved_state_of_version_1_still_resumes():
    example = json.loads(pathlib.Path(__file__).with_name("loader_state_1.json").read_text())
    loader = resumed(example["state"], Numbers(), 4, True, generator=torch.Generator())
    assert listed(loader) == example["rest"]
    assert loader.state_dict()["epoch"] == 2


# One rank's state on all ranks


def as_rank(monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_each_rank_goes_on_in_its_own_shard():
    def new_loader(rank):
        return SafeDataLoader(Numbers(40), 3, sampler=DistributedSampler(range(40), 2, rank))

    saver = new_loader(0)
    saver.sampler.set_epoch(4)
    state = state_after(saver, 2)
    for rank in range(2):
        unbroken = new_loader(rank)
        unbroken.sampler.set_epoch(4)
        loader = new_loader(rank)
        loader.load_state_dict(state)
        assert listed(loader) == listed(unbroken)[2:]


@pytest.mark.parametrize("source", ["global", "generator", "state"])
def test_ranks_that_drew_their_own_orders_do_not_get_the_savers(monkeypatch, source):
    def new_loader(rank):
        as_rank(monkeypatch, rank)
        seed_all(rank)
        if source == "state":
            return SafeDataLoader(Numbers(60), 4, sampler=KeepsPlace(60))
        return SafeDataLoader(Numbers(60), 4, True, generator=generator() if source == "generator" else None)

    saver = new_loader(0)
    iterator = iter(saver)
    take(iterator, 3)
    state = saver.state_dict()
    savers = [listed(iterator), listed(saver)]
    other = new_loader(1)
    other.load_state_dict(state)
    with warned() as findings:
        others = [listed(other), listed(other)]
    assert [len(epoch) for epoch in others] == [12, 15]
    assert others[0] != savers[0]
    assert others[1] != savers[1]
    assert ["the state is rank 0's" in finding.problem for finding in findings] == [True]


@pytest.mark.parametrize("seeds_by_rank", [False, True])
def test_a_shard_that_a_global_generator_shuffles_warns_if_the_seeds_differ(monkeypatch, seeds_by_rank):
    def new_loader(rank):
        as_rank(monkeypatch, rank)
        seed_all(rank * seeds_by_rank)
        return SafeDataLoader(Numbers(60), 4, sampler=SubsetRandomSampler(range(rank, 60, 2)))

    state = state_after(new_loader(0), 3)
    unbroken = listed(new_loader(1))
    other = new_loader(1)
    other.load_state_dict(state)
    if seeds_by_rank:
        with warned() as findings:
            assert len(listed(other)) == 5
        assert "the state is rank 0's" in findings[0].problem
    else:
        assert (listed(other), other.findings) == (unbroken[3:], [])


@pytest.mark.parametrize("in_epoch", [False, True])
def test_a_samplers_state_that_holds_its_shard_is_not_loaded_on_another_rank(monkeypatch, in_epoch):
    def new_loader(rank):
        as_rank(monkeypatch, rank)
        sampler = KeepsPlace(12)
        sampler.order = np.arange(rank, 24, 2)
        return SafeDataLoader(Numbers(24), 4, sampler=sampler)

    saver = new_loader(0)
    list(saver)
    state = state_after(saver, 1) if in_epoch else saver.state_dict()
    other = new_loader(1)
    with warned() as findings:
        other.load_state_dict(state)
        assert flat(other) == list(range(1 + 8 * in_epoch, 24, 2))
    assert "the state is rank 0's" in findings[0].problem


def test_a_rank_that_alone_can_tell_warns_and_skips_like_the_rest(monkeypatch):
    as_rank(monkeypatch, 0)
    state = state_after(SafeDataLoader(Numbers(), 4, sampler=Unrepeatable(23)), 2)
    with warned() as findings:
        assert len(list(resumed(state, Numbers(), 4, sampler=Unrepeatable(23)))) == 4
    assert "skips 2 batches like the other ranks" in str(findings[0])
    as_rank(monkeypatch, 1)
    assert len(list(resumed(state, Numbers(), 4, sampler=Unrepeatable(23)))) == 4


def test_shards_of_unequal_length_make_no_rank_begin_anew(monkeypatch):
    as_rank(monkeypatch, 0)
    state = state_after(SafeDataLoader(Numbers(24), 4), 2)
    as_rank(monkeypatch, 1)
    assert flat(resumed(state, Numbers(23), 4)) == list(range(8, 23))


def test_all_ranks_begin_anew_if_the_dataset_that_they_share_has_changed():
    state = state_after(SafeDataLoader(Numbers(40), 4, sampler=DistributedSampler(range(40), 2, 0)), 2)
    for rank in range(2):
        with warned() as findings:
            assert len(list(resumed(state, Numbers(48), 4, sampler=DistributedSampler(range(48), 2, rank)))) == 6
        assert "begins anew" in findings[0].problem
