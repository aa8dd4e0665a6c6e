"""The signatures list every argument, and each argument of DataLoader reaches it."""

import inspect
import typing

import pytest
from torch.utils.data import DataLoader

from examples import Numbers
from safeloader import SafeDataLoader
from safeloader._loader.options import NAMES, GivenOptions

HAS_IN_ORDER = "in_order" in inspect.signature(DataLoader).parameters


def arguments_of(loader_class):
    parameters = inspect.signature(loader_class.__init__).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def test_the_signature_begins_with_that_of_dataloader():
    stock = arguments_of(DataLoader)
    assert arguments_of(SafeDataLoader)[: len(stock)] == stock


def test_wrap_and_safe_collate_have_the_loaders_options_with_the_same_types():
    of_the_loader = typing.get_type_hints(SafeDataLoader.__init__)
    of_wrap = typing.get_type_hints(GivenOptions)
    assert tuple(of_wrap) == NAMES
    for name in NAMES:  # Python 3.10 adds None to the type of an argument whose default is None.
        assert of_wrap[name] | None == of_the_loader[name] | None


class PassesAllOn(SafeDataLoader):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)


@pytest.mark.parametrize("loader_class", [SafeDataLoader, PassesAllOn])
@pytest.mark.parametrize(
    "keywords", [{}, {"prefetch_factor": 5, "persistent_workers": True, "pin_memory_device": "cpu"}]
)
def test_the_keywords_of_dataloader_reach_it(loader_class, keywords):
    ours = loader_class(Numbers(), num_workers=1, **keywords)
    stock = DataLoader(Numbers(), num_workers=1, **keywords)
    for name in ("prefetch_factor", "persistent_workers", "pin_memory_device"):
        assert getattr(ours, name) == getattr(stock, name)


def test_in_order_is_taken_by_every_torch():
    assert len(list(SafeDataLoader(Numbers(8), 4, in_order=True))) == 2


def test_out_of_order_is_passed_on_or_refused_with_the_version_of_torch():
    if HAS_IN_ORDER:
        assert SafeDataLoader(Numbers(), in_order=False).in_order is False
    else:
        with pytest.raises(TypeError, match=r"the DataLoader of torch 2\.\S+ has no argument 'in_order'"):
            SafeDataLoader(Numbers(), in_order=False)


def test_an_argument_of_a_later_torch_is_passed_on(monkeypatch):
    present_init = DataLoader.__init__

    def later_init(self, *arguments, worker_method="process", **keywords):
        present_init(self, *arguments, **keywords)
        self.worker_method = worker_method

    monkeypatch.setattr(DataLoader, "__init__", later_init)
    assert SafeDataLoader(Numbers(), worker_method="thread").worker_method == "thread"


def test_a_misspelt_argument_of_dataloader_is_named():
    with pytest.raises(TypeError, match="no argument 'persistant_workers'; did you mean 'persistent_workers'"):
        SafeDataLoader(Numbers(), persistant_workers=True)
