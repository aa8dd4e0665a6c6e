"""NaN in the samples and in what a custom collate returns: which is meant, and whose the rest is."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from examples import Made, Numbers, error_of, warned, warnings_of
from safeloader import SafeDataLoader, scan
from safeloader._checks import finite


def normalised(x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


WINDOWS = Made(16, lambda i: (torch.ones(6) if i == 5 else torch.arange(6.0) + i, 100 - i))


def by_label(samples):
    return sorted(samples, key=lambda sample: sample[1])


def stacked(samples):
    return normalised(torch.stack([x for x, _ in samples]))


def labels_of(samples):
    return torch.tensor([y for _, y in samples])


class Batch:
    def __init__(self, samples):
        self.inputs = {"x": stacked(samples)}


@pytest.mark.parametrize(
    ("collate", "index"),
    [
        (lambda samples: (stacked(samples), labels_of(samples)), 5),
        (lambda samples: {"x": stacked(samples).T, "y": labels_of(samples)}, 5),
        (lambda samples: ([normalised(x) for x, _ in samples], labels_of(samples)), 5),
        (lambda samples: (stacked(by_label(samples)), [y for _, y in by_label(samples)]), 5),
        (stacked, None),
        (Batch, None),
        (lambda samples: stacked(samples[::-1]), None),
        (lambda samples: (stacked(samples), torch.arange(4)), None),
        (lambda samples: (stacked(samples) - stacked(samples).mean(0), labels_of(samples)), None),
    ],
)
def test_a_nan_that_the_collate_makes_is_named_only_where_a_field_proves_its_row(collate, index):
    calls = []

    def counting(samples):
        calls.append(1)
        return collate(samples)

    (finding,) = warnings_of(WINDOWS, collate_fn=counting)
    assert (finding.check, finding.index, len(calls)) == ("non-finite", index, 4)
    assert index or finding.details == ("the batch holds samples [4, 5, 6, 7]",)
    report = scan(DataLoader(WINDOWS, 4, collate_fn=collate), progress=False)
    assert [each.index for each in report.findings] == [index]


def test_a_label_that_two_samples_share_proves_neither_row():
    def odd_first(samples):
        chosen = sorted(samples, key=lambda sample: -sample[1])
        return stacked(chosen), labels_of(chosen)

    windows = Made(16, lambda i: (WINDOWS[i][0], i % 2))
    assert [finding.index for finding in warnings_of(windows, collate_fn=odd_first)] == [None]


def test_the_first_batch_of_a_later_worker_is_judged_by_the_batches_before_it():
    (finding,) = warnings_of(WINDOWS, collate_fn=lambda samples: (stacked(samples), labels_of(samples)), num_workers=2)
    assert (finding.index, finding.worker) == (5, 1)


SERIES = Made(32, lambda i: torch.rand(2 + i % 5, 3))
PADDERS = [
    lambda samples: pad_sequence(samples, True, math.nan),
    lambda samples: pad_sequence(samples, False, -math.inf),
    lambda samples: pad_sequence(samples, True, math.nan).flatten(0, 1),
    lambda samples: torch.nn.Transformer.generate_square_subsequent_mask(len(samples)),
    lambda samples: [{"x": torch.cat([x, torch.full((1, 3), math.nan)])} for x in samples],
]


@pytest.mark.parametrize("options", [{}, {"enforce": "non-finite"}, {"num_workers": 2}])
@pytest.mark.parametrize("collate", PADDERS)
def test_padding_and_masks_are_not_faults(collate, options):
    loader = SafeDataLoader(SERIES, 4, collate_fn=collate, **options)
    assert [len(list(loader)) for _ in range(2)] == [8, 8]
    assert loader.findings == []


@pytest.mark.parametrize("collate", PADDERS)
def test_a_scan_takes_no_padding_for_a_fault(collate):
    report = scan(DataLoader(SERIES, 4, collate_fn=collate), progress=False)
    assert (report.scanned, report.findings) == (32, [])


def test_another_field_is_still_searched_beside_padding():
    def collate(samples):
        return pad_sequence([x for x, _ in samples], True, math.nan), torch.tensor([y for _, y in samples])

    dataset = Made(32, lambda i: (SERIES[i], math.nan if i == 29 else 1.0))
    assert [(finding.index, finding.field) for finding in warnings_of(dataset, collate_fn=collate)] == [
        (29, "sample[1]")
    ]


def test_a_field_whose_nan_is_meant_is_not_searched_again(monkeypatch):
    searched, non_finite = [], finite.non_finite
    monkeypatch.setattr(finite, "non_finite", lambda value: searched.append(1) or non_finite(value))
    loader = SafeDataLoader(SERIES, 4, collate_fn=PADDERS[0])
    list(loader)
    assert searched
    searched.clear()
    list(loader)
    assert not searched


def missing_labels(size=40):
    return torch.rand(size, 2), torch.tensor([[1.0, math.nan]]).repeat(size, 1)


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("size", [8, 40])
def test_labels_that_are_missing_in_every_batch_give_one_warning(size, collate, workers):
    loader = SafeDataLoader(TensorDataset(*missing_labels(size)), 4, collate_fn=collate, num_workers=workers)
    with warned() as findings:
        for _ in range(3):
            list(loader)
    assert [(finding.index, finding.field) for finding in findings] == [(None, "sample[1]")]
    assert "all 4 samples of this batch have NaN in column 1" in str(findings[0])


def test_labels_that_some_samples_of_every_batch_lack_give_one_warning():
    inputs, labels = missing_labels()
    labels[3::4] = 1
    (finding,) = warnings_of(TensorDataset(inputs, labels))
    assert finding.index == 0 and "2 more samples" in str(finding)


def test_a_nan_in_the_inputs_is_found_beside_missing_labels():
    inputs, labels = missing_labels()
    inputs[[2, 37]] = math.nan
    assert [finding.index for finding in warnings_of(TensorDataset(inputs, labels))] == [None, 2, 37]


def test_bad_samples_in_the_first_batches_are_all_reported_once_a_batch_is_finite(workers):
    findings = warnings_of(Numbers(nan=[1, 2, 6]), num_workers=workers)
    assert [(finding.index, finding.batch) for finding in findings] == [(1, 0), (2, 0), (6, 1)]


def test_findings_that_are_still_held_back_when_the_epoch_ends_are_on_record():
    loader = SafeDataLoader(Numbers(4, nan=[1, 2]), 4)
    with warned():
        list(loader)
    assert [finding.index for finding in loader.findings] == [1, 2]


def test_an_enforced_check_and_a_scan_go_on_searching():
    dataset = Numbers(nan=range(0, 24, 4))
    with warned():
        loader = SafeDataLoader(dataset, 4, enforce="non-finite", on_error="drop")
        assert sum(map(len, loader)) == 18
    report = scan(DataLoader(dataset, 4, collate_fn=torch.stack), progress=False)
    assert [finding.index for finding in report.findings] == list(range(0, 24, 4))


def test_a_nan_in_a_field_that_the_collate_pops_is_the_samples():
    rows = [{"y": math.nan if i == 1 else 1.0} for i in range(8)]
    (finding,) = warnings_of(rows, collate_fn=lambda samples: torch.tensor([row.pop("y") for row in samples]))
    assert (finding.index, finding.field) == (1, "sample['y']")


@pytest.mark.parametrize("collate", [None, list])
def test_masked_values_are_not_looked_at(collate):
    def sample(index):
        return np.ma.masked_array([1.0, math.nan, -9999.0], [False, index != 6, True])

    assert [finding.index for finding in warnings_of(Made(8, sample), collate_fn=collate)] == [6]
    assert error_of(Made(8, sample), collate_fn=collate, schema="[3] in 0..1").index == 6


def test_a_batch_of_one_has_no_deviation_and_its_sample_is_not_to_blame():
    def collate(samples):
        return normalised(torch.stack(samples).T).T

    rows = Made(9, lambda i: torch.rand(3))
    (finding,) = warnings_of(rows, collate_fn=collate)
    (scanned,) = scan(DataLoader(rows, 4, collate_fn=collate), progress=False).findings
    assert (finding.blame, scanned.blame) == ("nothing", "nothing")
    assert "drop_last=True" in finding.help[0]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_dtype_that_numpy_lacks_is_searched_too():
    dataset = Made(8, lambda i: torch.full((2,), math.nan if i == 5 else 1.0).to(torch.complex32))
    assert [finding.index for finding in warnings_of(dataset)] == [5]
