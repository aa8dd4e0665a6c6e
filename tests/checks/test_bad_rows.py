"""The rows in which a field is bad are named only where the field's shape shows them."""

import pytest
import torch

from safeloader._checks.bad_rows import bad_rows, samples_of


def true_at(shape, *places):
    mask = torch.zeros(shape, dtype=torch.bool)
    for place in places:
        mask[place] = True
    return mask


@pytest.mark.parametrize(
    ("mask", "stacked", "custom", "in_a_model"),
    [
        pytest.param(true_at((4,), 2), [2], [2], [2], id="labels"),
        pytest.param(true_at((4, 3, 5), 1, 3), [1, 3], [1, 3], [1, 3], id="batch first"),
        pytest.param(true_at((3, 4), (0, 2)), None, [2], [2], id="time first"),
        pytest.param(true_at((4, 4), 1), [1], None, [1], id="square, one row"),
        pytest.param(true_at((4, 4), (1, 2)), [1], None, None, id="square, one value"),
        pytest.param(true_at((4, 4), (..., 2)), [0, 1, 2, 3], None, None, id="square, one column"),
        pytest.param(true_at((12, 5), 3, 4, 5), None, None, [1], id="folded"),
        pytest.param(true_at((12, 5), 2, 6, 10), None, None, [2], id="interleaved"),
        pytest.param(true_at((5, 3), 1), None, None, None, id="no batch axis"),
        pytest.param(torch.tensor(True), None, None, None, id="scalar"),
        pytest.param(true_at((4, 3)), [], [], [], id="nothing bad"),
    ],
)
def test_where_a_batch_of_four_may_be_depends_on_who_made_the_field(mask, stacked, custom, in_a_model):
    for is_bad in (mask, mask.numpy()):
        assert bad_rows(is_bad, 4, "default collate") == stacked
        assert bad_rows(is_bad, 4, "custom collate") == custom
        assert bad_rows(is_bad, 4, "model") == in_a_model


def test_all_of_a_batch_of_one_is_its_row():
    assert bad_rows(true_at((3, 5), (2, 2)), 1, "model") == [0]
    assert bad_rows(torch.tensor(False), 1, "custom collate") == []


def test_samples_are_named_only_if_every_row_is_known():
    order = [2, None, 0]
    assert samples_of([0, 2], order) == [2, 0]
    assert [samples_of(rows, order) for rows in ([0, 1], [None], [3])] == [None] * 3
