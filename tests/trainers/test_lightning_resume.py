"""Lightning saves and restores a loader's state unasked. It must count the same steps as it does with `DataLoader`."""

import collections
import contextlib

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from examples import Numbers, Stream, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, wrap

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
STEPS = 6  # in an epoch


class Interrupted(Exception):
    pass


class Module(lightning.LightningModule):
    """Notes the samples of each step, for each of its loaders."""

    def __init__(self, make_loaders, fails_at=None):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
        self.make_loaders = make_loaders
        self.fails_at = fails_at
        self.batch_size = 2
        self.epochs = []
        self.steps = []
        self.validations = 0

    def train_dataloader(self):
        return self.make_loaders()

    def training_step(self, batch, number):
        if len(self.steps) == self.fails_at:
            raise Interrupted
        batches = batch if isinstance(batch, list) else [batch]
        self.epochs.append(self.current_epoch)
        self.steps.append([None if each is None else numbers_in([each])[0] for each in batches])
        return self.net(batches[0]).sum()

    def validation_step(self, batch, number):
        self.validations += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps_taken"] = len(self.steps)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def counts(self):
        return collections.Counter(self.epochs), self.validations


class Counting(IterableDataset):
    """A stream with a state and no length."""

    def __init__(self):
        self.place = 0
        self.start = 0

    def __iter__(self):
        self.place = self.start
        self.start = 0
        return self.samples()

    def samples(self):
        while self.place < 2 * STEPS:
            self.place += 1
            yield torch.full((3,), self.place - 1.0)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


def shuffled(kind, size=2 * STEPS, **options):
    return kind(Numbers(size), 2, shuffle=True, **options)


def wrapped(*arguments, **options):
    return wrap(DataLoader(*arguments, **options))


def fit(module, callback=None, checkpoint=None, validates=False, **options):
    options = {"max_epochs": 3, "num_sanity_val_steps": 1, **options}
    checkpointing = callback is not None
    trainer = lightning.Trainer(callbacks=callback, enable_checkpointing=checkpointing, **QUIET, **options)
    validation = DataLoader(Numbers(2), 2) if validates else None
    with contextlib.suppress(Interrupted):
        trainer.fit(module, val_dataloaders=validation, ckpt_path=checkpoint, weights_only=True)
    return trainer


def checkpoints_of(module, folder, when, **options):
    """Train, and return each checkpoint with the number of steps that had been taken when it was saved."""
    fit(module, ModelCheckpoint(folder, save_top_k=-1, **when), **options)
    return sorted((torch.load(path, weights_only=True)["steps_taken"], path) for path in folder.glob("*.ckpt"))


def resumed(make_loaders, checkpoint, **options):
    torch.manual_seed(99)
    module = Module(make_loaders)
    fit(module, checkpoint=checkpoint, **options)
    return module


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


EVERY_THIRD = {"every_n_train_steps": 3}
AFTER_VALIDATION = {"save_on_train_epoch_end": False}
SETTINGS = {
    "the default": ({}, {}),
    "the default, with validation": ({}, {"validates": True}),
    "the end of an epoch, max_steps": ({}, {"max_steps": 16}),
    "the end of an epoch, max_steps, validation": ({}, {"max_steps": 16, "validates": True}),
    "the end of a limited epoch, max_steps": ({}, {"max_steps": 11, "limit_train_batches": 4}),
    "after validation": (AFTER_VALIDATION, {"validates": True}),
    "val_check_interval": (AFTER_VALIDATION, {"validates": True, "val_check_interval": 3}),
    "steps": (EVERY_THIRD, {}),
    "steps, with validation": (EVERY_THIRD, {"validates": True}),
    "steps, max_steps": (EVERY_THIRD, {"max_steps": 16}),
    "steps, limit_train_batches": ({"every_n_train_steps": 2}, {"limit_train_batches": 4}),
    "steps, accumulation": ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 4}),
    "steps, reloading": (EVERY_THIRD, {"reload_dataloaders_every_n_epochs": 1}),
}
LOADERS = {
    "workers": lambda kind: shuffled(kind, num_workers=1, persistent_workers=True),
    "a generator": lambda kind: shuffled(kind, generator=torch.Generator().manual_seed(1)),
    "cycling": lambda kind: [shuffled(kind), shuffled(kind, 6)],
    "min_size": lambda kind: CombinedLoader([shuffled(kind), shuffled(kind, 20)], "min_size"),
    "max_size": lambda kind: CombinedLoader([shuffled(kind), shuffled(kind, 4)], "max_size"),
    "a stream": lambda kind: kind(Counting(), 2),
    "a stream in a worker": lambda kind: kind(Counting(), 2, num_workers=1),
}


def assert_resumes(make_loaders, kind, folder, when, options, compared=slice(None)):
    """Resume from each checkpoint of the first two epochs, with `kind` and with `DataLoader`."""
    whole = Module(lambda: make_loaders(kind))
    ours = checkpoints_of(whole, folder / "ours", when, **options)
    stocks = checkpoints_of(Module(lambda: make_loaders(DataLoader)), folder / "stock", when, **options)
    assert len(ours) == len(stocks) > 1
    for (taken, path), (_, stock_path) in zip(ours, stocks):
        epoch = whole.epochs[taken - 1]
        if epoch == 2:
            break
        module = resumed(lambda: make_loaders(kind), path, **options)
        rest = whole.steps[taken : taken + whole.epochs[taken:].count(epoch)]
        assert [step[compared] for step in module.steps[: len(rest)]] == [step[compared] for step in rest], path.name
        stock = resumed(lambda: make_loaders(DataLoader), stock_path, **options)
        if rest and isinstance(getattr(make_loaders(kind), "dataset", None), IterableDataset):
            assert module.steps == whole.steps[taken:], path.name  # `DataLoader` begins the stream anew.
        else:
            assert module.counts() == stock.counts(), path.name


@pytest.mark.parametrize("name", SETTINGS)
def test_each_kind_of_checkpoint_gives_the_rest_and_then_whole_epochs(name, tmp_path):
    assert_resumes(shuffled, SafeDataLoader, tmp_path, *SETTINGS[name])


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader_gives_the_rest_and_then_whole_epochs(name, tmp_path):
    # A cycling loader's later passes are drawn from the new process's random state.
    compared = slice(1) if name == "cycling" else slice(None)
    assert_resumes(LOADERS[name], SafeDataLoader, tmp_path, EVERY_THIRD, {}, compared)


@pytest.mark.parametrize("setting", ["the end of an epoch, max_steps", "after validation", "val_check_interval"])
def test_a_stream_resumes_from_other_checkpoints(setting, tmp_path):
    assert_resumes(LOADERS["a stream"], SafeDataLoader, tmp_path, *SETTINGS[setting])


def test_the_batch_that_lightning_has_fetched_ahead_is_not_lost_at_the_end_of_a_stream(tmp_path):
    assert_resumes(LOADERS["a stream"], SafeDataLoader, tmp_path, {"every_n_train_steps": 5}, {})


@pytest.mark.parametrize("kind", [SafeDataLoader, wrapped])
def test_a_loader_that_is_rebuilt_for_ddp_resumes(kind, tmp_path):
    assert_resumes(shuffled, kind, tmp_path, EVERY_THIRD, {"strategy": "ddp", "devices": 1})


def test_it_resumes_with_the_checks_off(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_MODE", "off")
    assert_resumes(shuffled, SafeDataLoader, tmp_path, EVERY_THIRD, {})


@pytest.mark.parametrize("fails_at", [STEPS, STEPS + 2, 2 * STEPS - 1])
@pytest.mark.parametrize("name", ["a generator", "a stream"])
def test_a_batch_whose_step_raised_comes_again(name, fails_at, tmp_path):
    def make():
        return LOADERS[name](SafeDataLoader)

    fit(whole := Module(make))
    fit(Module(make, fails_at), OnExceptionCheckpoint(tmp_path, "failed"))
    assert resumed(make, tmp_path / "failed.ckpt").steps == whole.steps[fails_at:]


@pytest.mark.parametrize("bad_loader", [0, 1])
def test_a_run_goes_on_at_the_sample_that_was_mended(bad_loader, tmp_path):
    def make(**faults):
        both = [Numbers(2 * STEPS), Numbers(2 * STEPS)]
        both[bad_loader] = Numbers(2 * STEPS, **faults)
        return [SafeDataLoader(dataset, 2) for dataset in both]

    with pytest.raises(SampleError):
        fit(Module(lambda: make(unreadable=[7])), OnExceptionCheckpoint(tmp_path, "failed"))
    module = resumed(make, tmp_path / "failed.ckpt", max_epochs=1)
    assert module.steps == [[[6, 7]] * 2, [[8, 9]] * 2, [[10, 11]] * 2]


@pytest.mark.parametrize("name", ["a generator", "a stream"])
def test_a_run_that_max_steps_ended_can_be_extended(name, tmp_path):
    def make():
        return LOADERS[name](SafeDataLoader)

    fit(whole := Module(make))
    fit(Module(make), max_steps=8).save_checkpoint(tmp_path / "end.ckpt")
    assert resumed(make, tmp_path / "end.ckpt", max_steps=16, max_epochs=-1).steps == whole.steps[8:16]


def test_a_stream_with_no_state_begins_anew_and_says_so(tmp_path):
    def make():
        return SafeDataLoader(Stream(Numbers(2 * STEPS)), 2)

    (_, in_the_middle), (_, at_the_end), *_ = checkpoints_of(Module(make), tmp_path, EVERY_THIRD)
    with warned() as findings:
        assert resumed(make, in_the_middle).steps[0] == [[0, 1]]
    assert [finding.check for finding in findings] == ["resume"]
    assert len(resumed(make, at_the_end).steps) == 2 * STEPS


def test_a_checkpoint_with_no_state_resumes_as_it_does_with_the_stock_loader(tmp_path):
    _, path = checkpoints_of(Module(lambda: shuffled(DataLoader)), tmp_path, EVERY_THIRD)[0]
    stock = resumed(lambda: shuffled(DataLoader), path)
    assert resumed(lambda: shuffled(SafeDataLoader), path).steps == stock.steps


def test_the_stock_loader_takes_our_checkpoint_once_the_state_is_removed(tmp_path):
    _, path = checkpoints_of(Module(lambda: shuffled(SafeDataLoader)), tmp_path, EVERY_THIRD)[0]
    with pytest.raises(RuntimeError, match="0 stateful loaders"):
        resumed(lambda: shuffled(DataLoader), path)
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, path)
    assert len(resumed(lambda: shuffled(DataLoader), path).steps) == 3 * STEPS - 3


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("tuning", ["lr_find", "scale_batch_size", None])
def test_tuning_and_a_second_fit_take_the_same_steps_as_with_the_stock_loader(tuning, steps_before):
    def run(kind):
        module = Module(lambda: kind(Numbers(48), module.batch_size, shuffle=True))
        module.val_dataloader = lambda: DataLoader(Numbers(2), 2)
        trainer = lightning.Trainer(max_steps=steps_before, enable_checkpointing=False, **QUIET)
        if steps_before:
            trainer.fit(module)
        trainer.fit_loop.epoch_loop.max_steps = 30
        if tuning == "lr_find":
            Tuner(trainer).lr_find(module, num_training=5, update_attr=False, early_stop_threshold=None)
        elif tuning == "scale_batch_size":
            Tuner(trainer).scale_batch_size(module, max_trials=2)
        trainer.fit(module)
        return module.epochs

    assert run(SafeDataLoader) == run(DataLoader)


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_fabric_saves_and_loads_a_loader_that_is_in_its_state(strategy, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=1)
    fabric.launch()
    loader = fabric.setup_dataloaders(shuffled(SafeDataLoader))
    list(loader)
    whole = []
    for batch in loader:
        whole.append(batch)
        if len(whole) == 2:
            fabric.save(tmp_path / "fabric.ckpt", {"loader": loader})
    loader = fabric.setup_dataloaders(shuffled(SafeDataLoader))
    fabric.load(tmp_path / "fabric.ckpt", {"loader": loader})
    assert numbers_in(loader) == numbers_in(whole[2:])


def test_a_state_that_fabrics_rebuilt_loader_does_not_get_is_not_lost_in_silence():
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=1)
    fabric.launch()
    next(iter(fabric.setup_dataloaders(original := shuffled(SafeDataLoader))))
    state = original.state_dict()
    loader = fabric.setup_dataloaders(original := shuffled(SafeDataLoader))
    original.load_state_dict(state)
    with warned() as findings:
        assert len(list(loader)) == STEPS
    assert [finding.check for finding in findings] == ["resume"]


@pytest.mark.parametrize("setting", ["steps", "after validation"])
def test_findings_go_on_with_the_numbers_of_epoch_and_batch(setting, tmp_path):
    def make():
        return SafeDataLoader(Numbers(2 * STEPS, unreadable=[9]), 2, on_error="replace")

    when, options = SETTINGS[setting]
    with warned():
        checkpoints = checkpoints_of(Module(make), tmp_path, when, **options)
    for taken, path in checkpoints[:2]:
        with warned() as findings:
            resumed(make, path, **options)
        places = [(finding.epoch, finding.batch) for finding in findings]
        assert places == [(epoch, 4) for epoch in range(taken // STEPS, 3)]


def test_a_run_can_be_resumed_in_mid_epoch_after_a_resume_from_the_end_of_an_epoch(tmp_path):
    def make():
        return shuffled(SafeDataLoader)

    ddp = {"strategy": "ddp", "devices": 1}
    _, path = checkpoints_of(Module(make), tmp_path / "first", {}, **ddp)[0]
    taken, path = checkpoints_of(second := Module(make), tmp_path / "second", EVERY_THIRD, checkpoint=path, **ddp)[0]
    assert resumed(make, path, **ddp).steps == second.steps[taken:]


def test_a_sampler_that_keeps_its_place_does_not_shorten_the_epoch_after_a_limited_one(tmp_path):
    def make(kind):
        dataset = Numbers(2 * STEPS)
        return kind(dataset, 2, sampler=StatefulDistributedSampler(dataset, num_replicas=1, rank=0))

    assert_resumes(make, SafeDataLoader, tmp_path, *SETTINGS["steps, limit_train_batches"])


def test_a_stream_of_datasets_resumes(tmp_path):
    table = datasets.Dataset.from_dict({"row": [[float(number)] * 3 for number in range(2 * STEPS)]})

    def make(kind):
        stream = table.to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)
        return kind(stream, 2, collate_fn=lambda rows: torch.tensor([each["row"] for each in rows]))

    assert_resumes(make, SafeDataLoader, tmp_path, EVERY_THIRD, {})


def test_counters_that_cannot_be_read_are_reported_and_the_checkpoint_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("safeloader._loader.resume.trainers._steps_to_repeat", lambda progress: progress.renamed)
    module = Module(lambda: shuffled(SafeDataLoader))
    with warned() as findings:
        checkpoints = checkpoints_of(module, tmp_path, {"every_n_train_steps": 2}, max_epochs=1)
    assert len(checkpoints) == 3
    assert [finding.check for finding in findings] == ["not-checked"]
