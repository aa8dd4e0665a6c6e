import lightning
import pytest
import torch
from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch.utilities.data import _update_dataloader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from examples import Made, Numbers, numbers_in, warned
from safeloader import BatchAxisError, SafeDataLoader, SampleError, guard, wrap

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
MAKERS = [SafeDataLoader, lambda dataset, size, **options: wrap(DataLoader(dataset, size), **options)]


class Module(lightning.LightningModule):
    """It has no `forward`."""

    def __init__(self, net):
        super().__init__()
        self.net, self.seen = net, []

    def training_step(self, batch, number):
        self.seen.append(batch)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")

    def fit(module, loader=None, **options):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **QUIET, **options)
        with warned():
            trainer.fit(module, loader)
        return trainer

    yield fit
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("make", MAKERS)
def test_indices_are_right_in_predict_after_fit(make, fit):
    loader, module = make(Numbers(12), 4), Module(nn.Linear(3, 1))
    module.predict_step = lambda batch: loader.indices
    assert fit(module, loader).predict(module, loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_the_trainer_raises_our_error(fit, workers):
    with pytest.raises(SampleError, match="sample 5"):
        fit(Module(nn.Linear(3, 1)), SafeDataLoader(Numbers(odd=[5]), 4, num_workers=workers))


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_the_rebuild_that_injects_a_sampler_keeps_options_and_findings(make, in_a_hook, fit):
    module, made = Module(nn.Linear(3, 1)), []

    def train_dataloader():
        made.append(make(Numbers(), 4, schema="3 in 0..22", on_error="replace"))
        return made[0]

    module.train_dataloader = train_dataloader
    trainer = fit(module, None if in_a_hook else train_dataloader(), strategy="ddp", devices=1)
    assert isinstance(trainer.train_dataloader.sampler, DistributedSampler)
    assert {number for batch in numbers_in(module.seen) for number in batch} == set(range(23))
    assert [(finding.index, finding.epoch) for finding in made[0].findings] == [(23, 0), (23, 1)]


def test_the_rebuild_keeps_the_keywords_of_dataloader():
    loader = SafeDataLoader(Numbers(), 4, num_workers=1, prefetch_factor=5, persistent_workers=True, in_order=False)
    rebuilt = _update_dataloader(loader, DistributedSampler(loader.dataset, 2, 1))
    assert (rebuilt.prefetch_factor, rebuilt.persistent_workers, rebuilt.in_order) == (5, True, False)


def test_a_subclass_with_its_own_arguments_is_rebuilt():
    class Mine(SafeDataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, **{**options, "schema": "4"})

    with _replace_dunder_methods(DataLoader, "dataset"):
        loader = Mine(Numbers(), batch_size=4)
    with pytest.raises(SampleError):
        list(_update_dataloader(loader, DistributedSampler(loader.dataset, 2, 1)))
    assert len(loader.findings) == 1


def test_the_guard_sees_a_module_that_never_calls_its_forward(fit):
    guard(module := Module(nn.Conv2d(4, 1, 3)))
    with pytest.raises(BatchAxisError, match=r"net \(Conv2d\)"):
        fit(module, SafeDataLoader(Made(8, lambda i: torch.rand(7, 7)), 4))


@pytest.mark.parametrize("wrapped_after", [False, True])
def test_fabric(wrapped_after, workers):
    fabric = lightning.Fabric(accelerator="cpu")
    dataset = Numbers(8, odd=[5])
    if wrapped_after:
        original = loader = wrap(fabric.setup_dataloaders(DataLoader(dataset, 4, num_workers=workers)), on_error="drop")
    else:
        loader = fabric.setup_dataloaders(original := SafeDataLoader(dataset, 4, num_workers=workers, on_error="drop"))
    with warned():
        assert numbers_in(loader) == [[0, 1, 2, 3], [4, 6, 7]]
    assert [finding.index for finding in original.findings] == [5]
