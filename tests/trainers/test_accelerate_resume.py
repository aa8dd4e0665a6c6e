"""Accelerate iterates a copy of the loader, and has two ways of its own to resume. Nothing may be skipped twice."""

import accelerate
import pytest
import torch
import transformers

from examples import Made, Numbers, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, safe_collate, wrap

TAKEN = 2


def shuffled(**options):
    return SafeDataLoader(Numbers(12), 2, shuffle=True, **options)


def in_order():
    return SafeDataLoader(Numbers(12), 2)


def rest_after_saving(accelerator, loader, folder):
    """Run an epoch, with `save_state` after its first batches. Return the batches that came after that."""
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == TAKEN:
            accelerator.save_state(folder)
    return numbers_in(batches[TAKEN:])


def assert_is_whole(epoch):
    assert sorted(sample for batch in numbers_in(epoch) for sample in batch) == list(range(12))


def test_save_state_with_skip_first_batches_skips_once(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    rest = rest_after_saving(accelerator, wrap(accelerator.prepare(in_order())), tmp_path)
    accelerator = accelerate.Accelerator(cpu=True)
    loader = wrap(accelerator.prepare(in_order()))
    accelerator.load_state(tmp_path)
    assert numbers_in(accelerator.skip_first_batches(loader, TAKEN)) == rest
    assert_is_whole(loader)


@pytest.mark.parametrize("wrapped", [False, True])
def test_use_stateful_dataloader_skips_once(wrapped, tmp_path):
    def start():
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        loader = accelerator.prepare(in_order())
        return accelerator, wrap(loader) if wrapped else loader

    rest = rest_after_saving(*start(), tmp_path)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    assert numbers_in(loader) == rest
    assert_is_whole(loader)


def registered(loader, **configuration):
    accelerator = accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**configuration)
    )
    loader = wrap(accelerator.prepare(loader))
    accelerator.register_for_checkpointing(loader)
    return accelerator, loader


@pytest.mark.parametrize("configuration", [{}, {"use_seedable_sampler": True}, {"dispatch_batches": True}], ids=str)
def test_a_wrapped_loader_that_is_registered_resumes(configuration, tmp_path, workers):
    accelerator, loader = registered(shuffled(num_workers=workers), **configuration)
    list(loader)
    rest = rest_after_saving(accelerator, loader, tmp_path)
    accelerator, loader = registered(shuffled(), **configuration)
    accelerator.load_state(tmp_path)
    assert numbers_in(loader) == rest
    assert_is_whole(loader)


def test_a_wrapped_loader_has_a_state_before_its_first_batch_and_after_its_last():
    _, loader = registered(shuffled())
    states = [loader.state_dict()]
    list(loader)
    states.append(loader.state_dict())
    for state in states:
        _, loader = registered(shuffled())
        loader.load_state_dict(state)
        assert_is_whole(loader)


def test_a_wrapped_loader_that_is_saved_again_at_once_keeps_its_place(tmp_path):
    rest = rest_after_saving(*registered(shuffled()), tmp_path)
    accelerator, _ = registered(shuffled())
    accelerator.load_state(tmp_path)
    accelerator.save_state(tmp_path)
    accelerator, loader = registered(shuffled())
    accelerator.load_state(tmp_path)
    assert numbers_in(loader) == rest


@pytest.mark.parametrize("dispatches", [False, True])
@pytest.mark.parametrize("bad", [0, 2, 7])
def test_the_batch_that_was_fetched_ahead_of_one_that_raised_is_not_lost(bad, dispatches):
    _, loader = registered(SafeDataLoader(Numbers(12, unreadable=[bad]), 2), dispatch_batches=dispatches)
    batches = []
    with pytest.raises(SampleError):
        batches.extend(loader)
    state = loader.state_dict()
    _, loader = registered(in_order(), dispatch_batches=dispatches)
    loader.load_state_dict(state)
    assert_is_whole([*batches, *loader])


def test_a_registered_loader_and_skip_first_batches_skip_once(tmp_path):
    rest = rest_after_saving(*registered(in_order()), tmp_path)
    accelerator, loader = registered(in_order())
    accelerator.load_state(tmp_path)
    assert numbers_in(accelerator.skip_first_batches(loader, TAKEN)) == rest
    assert_is_whole(loader)


def test_the_state_of_a_loader_whose_copy_was_iterated_says_that_it_has_no_position(tmp_path):
    def start():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.register_for_checkpointing(original := shuffled())
        return accelerator, accelerator.prepare(original)

    rest_after_saving(*start(), tmp_path)
    accelerator, loader = start()
    with warned() as findings:
        accelerator.load_state(tmp_path)
        assert_is_whole(loader)
    assert [finding.check for finding in findings] == ["resume"]
    assert "wrap(" in str(findings[0])


def test_a_state_that_only_the_original_is_given_is_not_lost_in_silence():
    batches = iter(saved := shuffled())
    next(batches)
    loader = shuffled()
    loader.load_state_dict(saved.state_dict())
    with warned() as findings:
        assert_is_whole(accelerate.Accelerator(cpu=True).prepare(loader))
    assert [finding.check for finding in findings] == ["resume"]


class Noting(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.seen = []

    def forward(self, rows):
        self.seen += numbers_in([rows])
        return {"loss": super().forward(rows).sum()}


class OwnLoaderTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return wrap(self.accelerator.prepare(SafeDataLoader(self.train_dataset, 2, collate_fn=self.data_collator)))


@pytest.mark.parametrize("kind", [transformers.Trainer, OwnLoaderTrainer])
def test_the_trainer_skips_once(kind, tmp_path):
    def train(**options):
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
        settings = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "save_steps": 8}
        arguments = transformers.TrainingArguments(tmp_path, **quiet, **settings)
        collate = safe_collate(transformers.default_data_collator)
        model = Noting()
        kind(model, arguments, collate, Made(12, lambda index: {"rows": Numbers()[index]})).train(**options)
        return model.seen

    whole = train()
    assert len(whole) == 18
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-8")) == whole[8:]
