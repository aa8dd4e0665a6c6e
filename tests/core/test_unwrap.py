import pytest
from torch.utils.data import ConcatDataset, Subset

from safeloader._core import unwrap

FIRST = list(range(100, 104))
SECOND = list(range(200, 206))
BOTH = ConcatDataset([FIRST, SECOND])
SPLIT = Subset(Subset(BOTH, [9, 0, 4, 3]), [3, 0, 2])
NESTED = ConcatDataset([Subset(SECOND, [5, 1]), BOTH])


class Reversed(Subset):
    def __getitem__(self, index):
        return super().__getitem__(-1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("dataset", [FIRST, BOTH, SPLIT, NESTED, Reversed(FIRST, [0, 1, 2])])
def test_every_way_of_unwrapping_finds_the_sample_that_the_dataset_gives(dataset):
    keys = range(len(dataset))
    samples = [dataset[key] for key in keys]
    for key in (*keys, -1):
        inner, inner_key = unwrap.innermost(dataset, key)
        assert inner[inner_key] == dataset[key]

    grouped = {}
    for group in unwrap.group_by_innermost(dataset, keys):
        grouped |= {outer: group.dataset[inner] for inner, outer in zip(group.inner, group.outer)}
    assert grouped == dict(enumerate(samples))

    behind = unwrap.keys_behind(unwrap.subsets_around(dataset), keys)
    assert [unwrap.without_subsets(dataset)[key] for key in behind] == samples


def test_a_part_has_a_number_only_if_it_loads_the_sample_itself():
    assert [unwrap.part_number(SPLIT, key) for key in range(4)] == [0, 1, 1, None]
    assert unwrap.part_number(BOTH, -1) == 1
    assert unwrap.part_number(BOTH, 10) is None
    assert unwrap.part_number(NESTED, 0) is None
    assert unwrap.part_number(Subset(FIRST, [1]), 0) is None


def test_the_layers_of_a_split_give_its_keys_in_each_dataset():
    assert [list(layer.keys) for layer in unwrap.layers(SPLIT)] == [[0, 1, 2], [3, 0, 2], [3, 9, 4]]
    assert list(unwrap.innermost_datasets(NESTED)) == [SECOND, FIRST, SECOND]
