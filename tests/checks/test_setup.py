"""A fault of the loader's set-up names the setting and no sample, and the right programs that resemble it are quiet."""

import functools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from examples import Made, Numbers, Stream, error_of, python, warned, warnings_of
from safeloader import SafeDataLoader, SafeLoaderError, safe_collate


class Clips(Dataset):
    def __init__(self, root):
        self.root = root
        self.clips = sorted(root.glob("*/*.mp4"))

    def __len__(self):
        return len(self.clips)


def only(findings, check):
    (finding,) = findings
    assert (finding.check, finding.index, finding.file, len(finding.help)) == (check, None, None, 1)
    return str(finding)


# No batches


def test_an_empty_dataset_is_named_with_what_its_folder_holds(tmp_path, workers):
    (tmp_path / "a.mp4").touch()
    text = only(warnings_of(Subset(Clips(tmp_path), []), num_workers=workers), "no-batches")
    assert text.startswith("the dataset is empty: Clips has length 0")
    assert "'a.mp4'" in text and "dataset.clips is an empty list" in text


def test_shuffling_an_empty_dataset_is_still_a_value_error(tmp_path):
    dataset = Clips(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"(?s)Clips has length 0.*does not exist.*num_samples=0") as caught:
        SafeDataLoader(dataset, shuffle=True)
    assert caught.value.finding.check == "no-batches"
    for options in ({"mode": "off"}, {"ignore": "no-batches"}, {"sampler": [0]}):
        with pytest.raises(ValueError) as caught:
            SafeDataLoader(dataset, shuffle=True, **options)
        assert type(caught.value) is ValueError


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Numbers(3), {"drop_last": True}, "Numbers has 3 samples, fewer than batch_size=4, and drop_last=True"),
        (Numbers(6), {"drop_last": True, "sampler": DistributedSampler(range(6), 2, 0)}, "DistributedSampler draws 3"),
        (Stream(Numbers(6)), {"drop_last": True, "num_workers": 2}, "in each of the 2 workers, and drop_last=True"),
        (Stream([]), {}, "Stream yields no sample"),
        (Subset(Numbers(), []), {}, "the Subset of Numbers is empty: its indices pick no sample of the 24"),
        (ConcatDataset([Numbers(0)]), {}, "all its parts (Numbers)"),
        (Numbers(), {"sampler": SubsetRandomSampler([])}, "(SubsetRandomSampler) yields none, though Numbers has 24"),
    ],
)
def test_an_epoch_with_no_batch(dataset, options, words):
    assert words in only(warnings_of(dataset, **options), "no-batches")


class ReadOnce(IterableDataset):
    def __init__(self):
        self.rows = iter(range(8))

    def __iter__(self):
        return self.rows


def test_what_can_be_read_only_once_is_named_once():
    for loader in (SafeDataLoader(ReadOnce(), 4), SafeDataLoader(Numbers(), 4, sampler=iter(range(8)))):
        with warned() as findings:
            assert [len(list(loader)) for _ in range(3)] == [2, 0, 0]
        assert "only once" in only(findings, "no-batches")


def test_no_batches_can_be_ignored_or_enforced():
    assert warnings_of([], ignore="no-batches") == []
    with pytest.raises(SafeLoaderError, match="list has length 0"):
        list(SafeDataLoader([], enforce="no-batches"))


def test_a_ranks_shard_may_be_empty(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert warnings_of(Subset(Numbers(3), range(3, 3, 4))) == []
    assert warnings_of(Numbers(3), sampler=[]) == []
    assert only(warnings_of([], sampler=DistributedSampler([], 4, 3)), "no-batches")


# Samplers


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (WeightedRandomSampler([1.0] * 90, 90), "WeightedRandomSampler has 90 weights and asks for index"),
        (RandomSampler(range(90)), "RandomSampler was made for 90 samples and asks for index"),
        (np.arange(1, 11), "has length 10 and asks for index 10"),
    ],
)
def test_a_sampler_that_asks_past_the_end(sampler, words, workers):
    error = error_of(TensorDataset(torch.arange(10)), sampler=sampler, num_workers=workers)
    text = only([error.finding], "load")
    assert isinstance(error, IndexError)
    assert words in text and "but TensorDataset has 10 samples" in text
    assert "dataset.py" not in text


def test_a_file_that_is_named_after_a_key_past_the_end_is_not_blamed(tmp_path):
    for index in range(6):
        np.save(tmp_path / f"{index}.npy", np.zeros(2))
    dataset = Made(6, lambda index: np.load(tmp_path / f"{index}.npy"))
    assert "asks for index 6" in only([error_of(dataset, sampler=range(7)).finding], "load")
    (finding,) = warnings_of(dataset, sampler=range(7), on_error="replace")
    assert (finding.index, finding.action) == (None, "replaced")


def test_a_dataset_may_take_keys_past_its_length():
    assert warnings_of(Numbers(8), sampler=range(24)) == []
    assert error_of(Numbers(8, unreadable=[13]), sampler=range(24)).index == 13
    assert error_of(Made(8, lambda index: [0][index == 13]), sampler=range(23, 0, -1)).index == 13


def test_weights_for_classes_and_not_for_samples():
    text = only(warnings_of(Numbers(), sampler=WeightedRandomSampler([0.2, 0.8], 24)), "few-weights")
    assert text.startswith("WeightedRandomSampler has 2 weights, but Numbers has 24 samples")


class ByClass:
    def __init__(self):
        self.sampler = WeightedRandomSampler([0.2, 0.8], 24)

    def __iter__(self):
        return (label * 12 + random.randrange(12) for label in self.sampler)


def test_few_draws_are_right_and_so_are_weights_that_choose_a_class():
    assert warnings_of(Numbers(), sampler=WeightedRandomSampler([1.0] * 24, 5)) == []
    assert warnings_of(Numbers(), sampler=ByClass()) == []


@pytest.mark.parametrize(("replicas", "processes", "is_wrong"), [(2, 2, True), (1, 2, False), (2, 1, False)])
def test_a_distributed_sampler_that_accelerate_shards_again(replicas, processes, is_wrong):
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    batches = shard(BatchSampler(DistributedSampler(Numbers(), replicas, 0), 4, False), processes)
    with warned() as findings:
        list(DataLoader(Numbers(), batch_sampler=batches, collate_fn=safe_collate()))
    assert [finding.check for finding in findings] == ["sharded-twice"] * is_wrong
    assert all("DistributedSampler" in finding.problem for finding in findings)


# Persistent workers


class Scale:
    def __init__(self, factor):
        self.factor = factor
        self.calls = 0

    def __call__(self, value):
        self.calls += 1
        return value * self.factor


class Busy(Dataset):
    """It has settings for the loop to change, and much that its own loading changes."""

    noise = 0.0

    def __init__(self):
        self.epoch = 0
        self.size = 16
        self.transform = Scale(1)
        self.augment = None
        self.negatives = None
        self.files = [f"{number}.png" for number in range(100)]
        self.order = np.arange(100)
        self.weights = torch.ones(100)
        self.cache = {}
        self.slots = [None] * 16
        self.last = -1
        self.handle = None
        self._mean = None
        self.shared_tensor = torch.zeros(1).share_memory_()
        self.shared_value = multiprocessing.Value("i", 0)
        self.shared_array = np.frombuffer(multiprocessing.RawArray("d", 4))

    @functools.cached_property
    def classes(self):
        return ["cat", "dog"]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = Scale(2)
        self.last = index
        self.slots[index] = self.cache[index] = self.transform(index)
        return self.cache[index]


def after_three_epochs(change, wrap=lambda dataset: dataset, **options):
    dataset = Busy()
    loader = SafeDataLoader(wrap(dataset), 4, **{"num_workers": 2, "persistent_workers": True, **options})
    with warned() as findings:
        for _ in range(3):
            list(loader)
            change(dataset)
    return findings


CHANGES = {
    "epoch": lambda dataset: setattr(dataset, "epoch", dataset.epoch + 1),
    "noise": lambda dataset: setattr(dataset, "noise", 0.5),
    "transform": lambda dataset: setattr(dataset, "transform", abs),
    "transform.factor": lambda dataset: setattr(dataset, "transform", Scale(2)),
    "augment": lambda dataset: setattr(dataset, "augment", Scale(2)),
    "negatives": lambda dataset: setattr(dataset, "negatives", [3, 5]),
    "files": lambda dataset: dataset.files.reverse(),
    "order": lambda dataset: setattr(dataset, "order", dataset.order[::-1]),
    "weights": lambda dataset: dataset.weights.mul_(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_persistent_workers_never_see(name):
    text = only(after_three_epochs(CHANGES[name]), "stale-workers")
    assert text.startswith(f"dataset.{name} has changed") and "persistent_workers" in text
    assert "also changed" not in text


@pytest.mark.parametrize("options", [{"num_workers": 5}, {"on_error": "replace"}], ids=["an idle worker", "restarts"])
def test_a_change_behind_subset_and_concatenation(options):
    findings = after_three_epochs(CHANGES["epoch"], lambda data: Subset(ConcatDataset([data]), range(16)), **options)
    text = only(findings, "stale-workers")
    assert text.startswith("dataset.dataset.datasets[0].epoch has changed")
    assert "it is 1 here, and still 0 in the workers" in text


def test_what_loading_changes_and_what_is_shared_is_right():
    def change(dataset):
        dataset[3]
        assert dataset.classes
        assert dataset.weights.numpy().all()
        dataset._mean = 0.5
        dataset.size -= 4
        dataset.transform = Scale(1)
        dataset.shared_tensor += 1
        dataset.shared_value.value += 1
        dataset.shared_array += 1

    assert after_three_epochs(change) == []
    findings = after_three_epochs(lambda dataset: (change(dataset), CHANGES["epoch"](dataset)))
    assert "also changed" not in only(findings, "stale-workers")


class Visits(Dataset):
    def __init__(self):
        self.counts = [0] * 10_000
        self.is_cached = np.zeros(10_000, bool)

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        self.counts[index] += 1
        self.is_cached[index] = True
        return index


def test_the_loop_may_read_a_sample_that_no_worker_has_read():
    dataset = Visits()
    loader = SafeDataLoader(dataset, sampler=[1, 2], num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert len(list(loader)) == 2
        dataset[0]
    assert loader.findings == []


def test_a_load_that_fails_in_a_stale_worker_says_what_has_changed():
    rows = list(range(8))
    order = list(range(8))
    loader = SafeDataLoader(rows, 4, sampler=order, num_workers=2, persistent_workers=True)
    list(loader)
    rows.append(8)
    order.insert(0, 8)
    with pytest.raises(IndexError, match="dataset has changed since the workers started"):
        list(loader)


def test_workers_that_start_anew_see_every_change():
    assert after_three_epochs(CHANGES["epoch"], persistent_workers=False) == []


def test_a_table_that_is_drawn_anew():
    table = pytest.importorskip("pandas").DataFrame({"label": range(100)})

    def with_rows(dataset):
        dataset.rows = table.sample(16, random_state=random.randrange(10**9))
        return dataset

    assert only(after_three_epochs(with_rows, with_rows), "stale-workers").startswith("dataset.rows has changed")


def test_state_in_a_manager_is_right():
    with multiprocessing.Manager() as manager:

        def with_state(dataset):
            dataset.state = manager.dict(epoch=0)
            return dataset

        assert after_three_epochs(lambda dataset: dataset.state.update(epoch=1), with_state) == []


# The main guard

SCRIPT = """
from safeloader import SafeDataLoader

def train():
    list(SafeDataLoader([1, 2], num_workers=1, multiprocessing_context="spawn", mode="warn"))
"""


def test_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "train()\n")
    stderr = python("train.py", cwd=tmp_path).stderr
    assert "SampleError: the workers die as they start, since the script runs its loader outside `if __name__" in stderr
    assert "train.py:6, in <module>: train()" in stderr
    assert "restarted" not in stderr


def test_a_guarded_script_whose_workers_die_for_another_reason(tmp_path):
    script = 'if __name__ != "__main__":\n    raise SystemExit(1)\n' + SCRIPT.replace("warn", "strict")
    (tmp_path / "train.py").write_text(script + 'if __name__ == "__main__":\n    train()\n')
    assert "SampleError: worker 0 exited with status 1 while it was starting" in python("train.py", cwd=tmp_path).stderr
