"""Resuming an `IterableDataset` through its own state."""

import inspect
import io
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from examples import warned
from safeloader import SafeDataLoader, SampleError
from safeloader._workers import stream_position


def own_share(lengths):
    info = get_worker_info()
    worker = info.id if info else 0
    return range(1000 * worker, 1000 * worker + lengths[worker])


class Generated(IterableDataset):
    """Its state is on the dataset, and goes back to the start at the end of a pass. It notes what it has loaded."""

    def __init__(self, lengths=(20,), bad=(), broken=()):
        self.lengths, self.bad, self.broken = lengths, bad, broken
        self.start = self.next = 0
        self.loaded = []

    def load(self, number):
        self.loaded.append(number)
        if number in self.broken:
            raise OSError(f"record {number} is cut short")
        return -1 if number in self.bad else number

    def __iter__(self):
        self.next, self.start = self.start, 0
        for number in own_share(self.lengths)[self.next :]:
            self.next += 1
            yield self.load(number)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class Cursor:
    def __init__(self, numbers, load):
        self.numbers, self.load, self.state = numbers, load, {"next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        if self.state["next"] == len(self.numbers):
            raise StopIteration
        self.state["next"] += 1
        return self.load(self.numbers[self.state["next"] - 1])

    def state_dict(self):
        return self.state  # It is live, and no copy.

    def load_state_dict(self, state):
        self.state = state


class Iterated(IterableDataset):
    """Its state is on its iterator, which goes on after an exception."""

    def __init__(self, *arguments, **options):
        self.source = Generated(*arguments, **options).load
        self.lengths = self.source.__self__.lengths

    def __iter__(self):
        return Cursor(own_share(self.lengths), self.source)


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(own_share((12, 12)))


def is_good(sample):
    return sample >= 0


def values(batches):
    return [batch["n"].tolist() if isinstance(batch, dict) else torch.as_tensor(batch).tolist() for batch in batches]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def stopped(loader, batches):
    """The first batches, and the state inside the loop after them."""
    iterator = iter(loader)
    return values(itertools.islice(iterator, batches)), through_a_file(loader.state_dict())


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def in_parts(make, stops):
    """The batches of a run that is resumed after each of these numbers of batches, and then its next epoch."""
    loader, given = make(), []
    for stop in stops:
        batches, state = stopped(loader, stop)
        given += batches
        loader = resumed(make(), state)
    return given + values(loader), values(loader)


def why_it_begins_anew(loader, state, whole):
    with warned() as findings:
        assert values(resumed(loader, state)) == whole
    (finding,) = findings
    assert finding.check == "resume"
    return finding.problem


@pytest.fixture
def seldom_asked(monkeypatch):
    """Only the first batch comes with a state, as if that took long to get."""
    monkeypatch.setattr(stream_position, "_SHARE_OF_THE_TIME", 1e-12)
    monkeypatch.setattr(stream_position, "_BURST_SECONDS", 0)


@pytest.mark.parametrize("seed", range(40))
def test_the_parts_of_a_stream_make_the_whole_epoch(seed, request):
    draw = random.Random(seed)
    workers = draw.choice([0, 0, 0, 1, 2, 3])
    lengths = [draw.randint(8, 30)] + [draw.randint(0, 30) for _ in range(2)]
    kind = draw.choice([Generated, Iterated])
    options = {"batch_size": draw.choice([None, 1, 3, 4]), "num_workers": workers}
    options["drop_last"] = bool(options["batch_size"]) and draw.random() < 0.3
    options["persistent_workers"] = workers > 0 and draw.random() < 0.5
    bad = []
    if draw.random() < 0.5:
        options.update(on_error=draw.choice(["replace", "drop"]), validate=is_good)
        bad = draw.sample([*range(6), *range(1000, 1006)], 4)
    elif not workers and draw.random() < 0.5:
        options["mode"] = "off"
    if draw.random() < 0.5:
        request.getfixturevalue("seldom_asked")

    def make():
        return SafeDataLoader(kind(lengths, bad), **options)

    with warned() as findings:
        whole = values(make())
        first = draw.randint(0, len(whole))
        given, next_epoch = in_parts(make, [first, draw.randint(0, len(whole) - first)])
    assert "resume" not in {finding.check for finding in findings}
    assert next_epoch == whole
    if options.get("on_error") == "replace":  # A resumed run may take another good sample for a bad one.
        assert np.hstack(given).size == np.hstack(whole).size
        assert set(np.hstack(given)) == set(np.hstack(whole))
    else:
        assert given == whole


@pytest.mark.parametrize("mode", ["strict", "off"])
def test_the_samples_before_the_state_are_not_loaded(mode):
    _, state = stopped(SafeDataLoader(Generated(), 4, mode=mode), 3)
    stream = Generated()
    assert len(list(resumed(SafeDataLoader(stream, 4, mode=mode), state))) == 2
    assert stream.loaded == list(range(12, 20))


def test_a_costly_state_is_asked_for_seldom_and_the_batches_since_are_read_past(seldom_asked):
    _, state = stopped(SafeDataLoader(Generated(), 4), 3)
    stream = Generated()
    assert values(resumed(SafeDataLoader(stream, 4), state)) == [[12, 13, 14, 15], [16, 17, 18, 19]]
    assert stream.loaded == list(range(4, 20))


def test_reading_past_does_not_count_against_the_timeout(seldom_asked):
    class Slow(Generated):
        def load(self, number):
            time.sleep(0.05 * (number < 58))
            return number

    _, state = stopped(SafeDataLoader(Generated((60,)), 2, num_workers=1), 29)
    assert values(resumed(SafeDataLoader(Slow((60,)), 2, num_workers=1, timeout=2), state)) == [[58, 59]]


def test_samples_that_were_read_ahead_for_a_replacement_come_in_their_turn():
    def make():
        return SafeDataLoader(Generated((8,), bad=(2, 3)), 2, on_error="replace", validate=is_good)

    with warned():
        given, _ = in_parts(make, [2])
    assert given[2:] == [[4, 5], [6, 7]]


@pytest.mark.skipif("in_order" not in inspect.signature(DataLoader).parameters, reason="torch has no in_order")
def test_workers_that_deliver_out_of_order_give_each_batch_once():
    def make():
        return SafeDataLoader(Generated((30, 3, 20)), 3, num_workers=3, in_order=False)

    given, next_epoch = in_parts(make, [12, 4])
    assert sorted(given) == sorted(next_epoch)
    assert len(given) == 18


def test_spawned_workers_resume_and_keep_their_turns():
    _, state = stopped(SafeDataLoader(Generated((6, 4)), 2, num_workers=2), 1)
    loader = SafeDataLoader(Generated((6, 4)), 2, num_workers=2, multiprocessing_context="spawn")
    assert values(resumed(loader, state)) == [[1000, 1001], [2, 3], [1002, 1003], [4, 5]]


@pytest.mark.parametrize(("workers", "mode"), [(0, "strict"), (2, "strict"), (0, "off")])
def test_the_batch_that_raised_comes_again_once_its_sample_is_mended(workers, mode):
    def make(broken):
        return SafeDataLoader(Generated((20, 20), broken=broken), 4, num_workers=workers, mode=mode)

    loader, given = make([10]), []
    with pytest.raises(OSError, match="record 10"):
        for batch in loader:
            given.append(batch.tolist())
    state = through_a_file(loader.state_dict())
    assert given + values(resumed(make([]), state)) == values(make([]))


def test_a_finding_after_a_resume_has_the_position_in_the_whole_epoch():
    _, state = stopped(SafeDataLoader(Generated(), 4), 2)
    with pytest.raises(SampleError) as caught:
        list(resumed(SafeDataLoader(Generated(broken=[13]), 4), state))
    assert (caught.value.finding.position, caught.value.finding.batch) == (13, 3)


def test_a_new_error_among_the_samples_that_are_read_past_is_raised(seldom_asked):
    _, state = stopped(SafeDataLoader(Generated(), 4), 3)
    with pytest.raises(SampleError, match="record 6 is cut short"):
        list(resumed(SafeDataLoader(Generated(broken=[6]), 4), state))


def test_a_stream_that_has_become_too_short_says_so(seldom_asked):
    _, state = stopped(SafeDataLoader(Generated(), 4), 3)
    assert "ended 5 samples before" in why_it_begins_anew(SafeDataLoader(Generated((7,)), 4), state, [])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_without_a_state_begins_anew_and_says_so(workers):
    loader = SafeDataLoader(Stateless(), 4, num_workers=workers)
    _, state = stopped(loader, 2)
    assert "no state_dict" in why_it_begins_anew(loader, state, values(loader))


def test_another_number_of_workers_does_not_fit():
    _, state = stopped(SafeDataLoader(Generated((8, 8)), 4, num_workers=2), 1)
    loader = SafeDataLoader(Generated((8, 8)), 4)
    assert "2 workers" in why_it_begins_anew(loader, state, values(loader))


def test_with_the_checks_off_workers_cannot_be_asked():
    loader = SafeDataLoader(Generated(), 4, num_workers=1, mode="off")
    _, state = stopped(loader, 1)
    assert "checks were off" in why_it_begins_anew(loader, state, values(loader))


@pytest.mark.parametrize(
    ("state_dict", "words"),
    [
        (lambda self: 1 / 0, "ZeroDivisionError"),
        (lambda self: lambda: 0, "lambda"),
        (lambda self: Stateless(), "Stateless"),
    ],
)
def test_a_state_that_cannot_be_saved_spoils_neither_the_run_nor_the_checkpoint(state_dict, words, monkeypatch):
    monkeypatch.setattr(Generated, "state_dict", state_dict)
    loader = SafeDataLoader(Generated(), 4)
    _, state = stopped(loader, 2)
    assert words in why_it_begins_anew(loader, state, values(loader))


def test_a_stream_that_refuses_its_state_begins_anew(monkeypatch):
    loader = SafeDataLoader(Generated(), 4, num_workers=1)
    _, state = stopped(loader, 2)
    monkeypatch.setattr(Generated, "load_state_dict", lambda self, state: state["offset"])
    assert "KeyError" in why_it_begins_anew(loader, state, values(loader))


def test_another_rank_reads_its_own_stream_up_to_the_same_batch(monkeypatch):
    _, state = stopped(SafeDataLoader(Generated(), 4), 3)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(Generated, "load_state_dict", lambda self, state: pytest.fail("that is rank 0's"))
    assert values(resumed(SafeDataLoader(Generated(), 4), state)) == [[12, 13, 14, 15], [16, 17, 18, 19]]


def test_a_damaged_state_of_a_stream_is_a_clear_error():
    loader = SafeDataLoader(Generated(), 4)
    _, state = stopped(loader, 2)
    state["stream"]["positions"] = ()
    with pytest.raises(ValueError, match="damaged: its 'stream'"):
        loader.load_state_dict(state)


def test_workers_cannot_be_given_their_places_once_the_checks_are_off():
    _, state = stopped(SafeDataLoader(Generated(), 4, num_workers=1), 1)
    loader = SafeDataLoader(Generated(), 4, num_workers=1, mode="off")
    assert "checks are off" in why_it_begins_anew(loader, state, values(loader))


def test_persistent_workers_that_are_running_go_back_to_a_state():
    loader = SafeDataLoader(Iterated((8, 8)), 2, num_workers=2, persistent_workers=True)
    given, state = stopped(loader, 3)
    whole = values(loader)
    assert given + values(resumed(loader, state)) == whole


# The streams of `datasets`


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def numbers(datasets):
    return datasets.Dataset.from_dict({"n": list(range(60))}).to_iterable_dataset(num_shards=4)


def split(datasets, rank=1):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(numbers(datasets), rank, 2)


PIPELINES = {
    "plain": numbers,
    "map and filter": lambda datasets: (
        numbers(datasets).map(lambda row: {"n": 2 * row["n"]}).filter(lambda row: row["n"] % 3)
    ),
    "shuffle": lambda datasets: numbers(datasets).shuffle(seed=0, buffer_size=10),
    "split": split,
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("options", [{}, {"mode": "off"}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stream_of_datasets_is_resumed_twice_and_then_gives_whole_epochs(datasets, pipeline, options):
    def make():
        return SafeDataLoader(PIPELINES[pipeline](datasets), 4, **options)

    whole = values(make())
    assert in_parts(make, [3, 2]) == (whole, whole)


def test_a_rank_that_loads_the_state_of_rank_zero_goes_on_in_its_own_shards(datasets, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    _, state = stopped(SafeDataLoader(split(datasets, 0), 4, num_workers=2), 3)
    monkeypatch.setenv("RANK", "1")
    loader = SafeDataLoader(split(datasets, 1), 4, num_workers=2)
    whole = values(loader)
    assert values(resumed(loader, state)) == whole[3:]


def test_a_stream_that_passes_its_state_on_to_one_of_datasets_gives_whole_epochs_afterwards(datasets):
    class Wrapper(IterableDataset):
        def __init__(self):
            self.parts = [numbers(datasets)]

        def __iter__(self):
            return iter(self.parts[0])

        def state_dict(self):
            return self.parts[0].state_dict()

        def load_state_dict(self, state):
            self.parts[0].load_state_dict(state)

    whole = values(SafeDataLoader(Wrapper(), 4))
    assert in_parts(lambda: SafeDataLoader(Wrapper(), 4), [3]) == (whole, whole)


def test_the_epoch_of_a_stream_of_datasets_is_restored(datasets):
    stream = numbers(datasets)
    stream.set_epoch(3)
    whole = values(SafeDataLoader(stream, 4))
    given, state = stopped(SafeDataLoader(stream, 4), 5)
    assert given + values(resumed(SafeDataLoader(numbers(datasets), 4), state)) == whole


def test_a_stream_of_datasets_with_other_steps_begins_anew(datasets):
    _, state = stopped(SafeDataLoader(numbers(datasets), 4), 5)
    loader = SafeDataLoader(numbers(datasets).skip(3), 4)
    assert "other steps" in why_it_begins_anew(loader, state, values(loader))


def test_a_shuffle_with_another_seed_begins_anew(datasets):
    _, state = stopped(SafeDataLoader(numbers(datasets).shuffle(seed=0, buffer_size=10), 4), 5)
    loader = SafeDataLoader(numbers(datasets).shuffle(seed=1, buffer_size=10), 4)
    assert "seeds" in why_it_begins_anew(loader, state, values(loader))


def test_a_long_reading_of_the_stream_is_announced_once(monkeypatch):
    monkeypatch.setattr(stream_position, "_LONG_READ_SECONDS", 0.0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    saver = SafeDataLoader(Generated(), 4)
    list(itertools.islice(saver, 3))
    state = saver.state_dict()
    monkeypatch.setenv("RANK", "1")
    loader = SafeDataLoader(Generated(), 4)
    loader.load_state_dict(state)
    with warned() as findings:
        assert torch.cat(list(loader)).tolist() == list(range(12, 20))
    assert ["0 of 12 samples so far" in finding.problem for finding in findings] == [True]
