import pickle

import pytest
from torch.utils.data import DataLoader, default_collate

from examples import Numbers, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, safe_collate, wrap


def test_wrap_returns_the_same_loader_with_the_checks(workers):
    loader = DataLoader(Numbers(8, odd=[5]), 4, num_workers=workers)
    assert wrap(loader, on_error="drop") is loader
    with warned():
        assert numbers_in(loader) == numbers_in(pickle.loads(pickle.dumps(loader))) == [[0, 1, 2, 3], [4, 6, 7]]
    assert (loader.indices, loader.findings[0].index) == ([4, 6, 7], 5)


def test_wrapping_again_reports_once(workers):
    loader = wrap(wrap(SafeDataLoader(Numbers(nan=[5]), 4, num_workers=workers), schema="3"))
    earlier = loader.collate_fn
    loader.collate_fn = lambda samples: earlier(samples) * 2
    with warned() as findings:
        assert numbers_in([next(iter(loader))]) == [[0, 2, 4, 6]]
        list(loader)
    assert [finding.index for finding in findings] == [5]


def test_wrap_refuses_a_dataset():
    with pytest.raises(TypeError, match="use SafeDataLoader"):
        wrap(Numbers())


def test_safe_collate_names_the_index_in_a_stock_loader(workers):
    with pytest.raises(FileNotFoundError) as caught:
        list(DataLoader(Numbers(unreadable=[6]), 4, collate_fn=safe_collate(), num_workers=workers))
    assert caught.value.index == 6


def test_safe_collate_refills_an_emptied_batch(workers):
    collate = safe_collate(on_error="drop")
    with warned():
        batches = numbers_in(DataLoader(Numbers(12, unreadable=range(4)), 4, collate_fn=collate, num_workers=workers))
    assert len(batches) == 3
    assert set(batches[0]) <= set(range(4, 12))
    assert [finding.index for finding in collate.findings] == [0, 1, 2, 3]


def test_called_directly_it_names_the_position():
    samples = [Numbers(odd=[2])[index] for index in range(5)]
    with pytest.raises(SampleError, match=r"float32\[5\] in position 2"):
        safe_collate(default_collate)(samples)


def test_other_loaders_are_untouched():
    list(SafeDataLoader(Numbers(), 4))
    with pytest.raises(RuntimeError, match="stack expects") as caught:
        list(DataLoader(Numbers(odd=[1]), 4))
    assert type(caught.value) is RuntimeError
