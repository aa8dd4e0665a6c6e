import numpy as np
import pytest
import torch
from PIL import Image

from examples import Made, Numbers, error_of, warnings_of
from systems import needs_replay


def one_unlike(usual, odd, at=9):
    return Made(24, lambda i: odd() if i == at else usual())


@needs_replay
@pytest.mark.parametrize("odd", [[0], [1], [9], [0, 1, 2], [12, 13, 14]])
@pytest.mark.parametrize("batch_size", [2, 4])
def test_the_odd_sample_is_blamed_even_first_or_in_the_majority(odd, batch_size, workers):
    assert error_of(Numbers(80, odd=odd), batch_size=batch_size, num_workers=workers).index in odd


def test_a_variable_field_blames_no_sample(workers):
    error = error_of(Made(50, lambda i: torch.zeros(1 + i % 7)), num_workers=workers)
    assert (error.index, error.file) == (None, None)
    assert "collate_fn" in str(error)


@pytest.mark.parametrize(
    ("usual", "odd", "check", "words"),
    [
        (lambda: torch.zeros(2), lambda: torch.zeros(2).double(), "mismatch", "dtype float64"),
        (lambda: {"a": 1}, lambda: {"a": 1, "b": 2}, "mismatch", "extra key 'b'"),
        (lambda: (np.zeros(2), 0.5), lambda: (np.zeros(2), float("inf")), "non-finite", "1 infinite"),
        (lambda: torch.zeros(2).half(), lambda: torch.full((2,), torch.nan).half(), "non-finite", "2 NaN"),
    ],
)
def test_what_stacks_but_is_suspicious_warns(usual, odd, check, words):
    (finding,) = warnings_of(one_unlike(usual, odd))
    assert (finding.check, finding.index) == (check, 9)
    assert words in str(finding)


def test_large_finite_values_are_no_alarm():
    assert warnings_of(Made(8, lambda i: torch.full((9,), 3e38))) == []


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: torch.zeros(1, 8, 8), 'convert("RGB")'),
        (lambda: torch.zeros(4, 8, 8), "RGBA"),
        (lambda: torch.zeros(8, 8, 3), "permute(2, 0, 1)"),
        (lambda: Image.new("RGB", (8, 8)), "ToTensor"),
        (lambda: None, "swallowed"),
        (lambda: np.zeros((3, 8, 8), object), "numeric dtype"),
        (lambda: np.zeros((3, 8, 8), np.float32)[:, ::-1], "x.copy()"),
    ],
)
def test_each_common_mistake_has_its_help_line(odd, words):
    usual = (lambda: np.zeros((3, 8, 8), np.float32)) if isinstance(odd(), np.ndarray) else lambda: torch.zeros(3, 8, 8)
    error = error_of(one_unlike(usual, odd))
    assert error.index == 9
    assert words in error.finding.help[0]


def test_a_batch_axis_in_the_schema():
    assert "without the batch axis" in str(error_of(Numbers(), schema="4×3"))


def test_a_filtered_dataframe():
    pandas = pytest.importorskip("pandas")
    dataset = Made(8, lambda i: dataset.table["x"][i])
    dataset.table = pandas.DataFrame({"x": range(9)}).query("x != 5")
    assert "reset_index" in str(error_of(dataset))


@needs_replay
def test_a_custom_collate_is_named_with_the_sample_that_breaks_it(workers):
    def pad_to_four(samples):
        return [torch.zeros(4).index_copy(0, torch.arange(len(sample)), sample) for sample in samples]

    error = error_of(Numbers(odd=[6]), collate_fn=pad_to_four, num_workers=workers)
    assert (error.finding.check, error.index) == ("collate", 6)
    assert "pad_to_four" in str(error)


def test_a_custom_collate_may_filter_none_unless_the_schema_forbids_it():
    dataset, collate = (
        one_unlike(lambda: torch.zeros(2), lambda: None),
        lambda batch: [x for x in batch if x is not None],
    )
    assert warnings_of(dataset, collate_fn=collate) == []
    assert error_of(dataset, collate_fn=collate, schema="2").index == 9


def test_a_reused_buffer_is_reported_once():
    buffer = np.zeros(4)
    assert [finding.check for finding in warnings_of(Made(24, lambda i: (buffer, i)))] == ["same-object"]


def test_shared_memory_that_is_meant_is_no_alarm():
    constant, cached = torch.zeros(3), torch.rand(6, 3)
    assert warnings_of(Made(24, lambda i: (torch.rand(2), constant))) == []
    assert warnings_of(Made(24, lambda i: cached[i // 4])) == []
    assert warnings_of([constant, constant + 1], sampler=[0, 0, 0, 0]) == []


def test_drift_needs_a_steady_history_and_an_unnamed_axis(workers):
    options = {"batch_size": 1, "num_workers": workers}
    assert [(each.check, each.index) for each in warnings_of(Numbers(60, odd=[40, 50]), **options)] == [("drift", 40)]
    assert warnings_of(Numbers(60, odd=[10, 50]), **options) == []
    assert warnings_of(Numbers(60, odd=[40]), schema="[T]", **options) == []


def test_a_long_list_of_numbers_is_transposed(workers):
    findings = warnings_of(Made(24, lambda i: {"box": [i] * 4, "tokens": [i] * 5}), num_workers=workers)
    assert [(finding.check, finding.field) for finding in findings] == [("transposed-list", "sample['tokens']")]


def test_an_odd_sample_that_is_alone_in_the_last_batch_drifts(workers):
    findings = warnings_of(Numbers(81, odd=[80]), num_workers=workers)
    assert [(each.check, each.index) for each in findings] == [("drift", 80)]


def test_gray_images_that_fill_most_of_the_first_batch_are_the_odd_ones():
    images = Made(512, lambda i: torch.rand(1 if i < 5 else 3, 4, 4))
    assert [finding.index for finding in warnings_of(images, batch_size=8, mode="warn")] == [0, 1, 2, 3, 4]


def test_a_gray_image_at_the_end_is_no_sign_of_a_wrong_length():
    error = error_of(Made(24, lambda i: torch.rand(1 if i == 23 else 3, 4, 4)))
    assert (error.index, "__len__" in str(error)) == (23, False)


def test_none_among_lists_of_any_length():
    rows = Made(24, lambda i: {"ids": None if i == 5 else [1] * (20 + i)})
    error = error_of(rows, collate_fn=lambda rows: max(len(row["ids"]) for row in rows))
    assert error.index == 5
