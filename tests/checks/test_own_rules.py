"""`validate=` and `enforce=`."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from examples import Made, Numbers, error_of, numbers_in, warned, warnings_of
from safeloader import BatchAxisError, SafeDataLoader, SampleError, guard, safe_collate, scan, wrap


def not_five(sample):
    return sample[0] != 5


def asserts_not_five(sample):
    assert sample[0] != 5, "it is five"


@pytest.mark.parametrize("rule", [not_five, asserts_not_five])
@pytest.mark.parametrize("dataset", [Numbers(), TensorDataset(torch.arange(24))])
def test_a_rule_refuses_by_false_or_by_raising(rule, dataset, workers):
    error = error_of(dataset, validate=rule, num_workers=workers)
    assert (error.finding.check, error.index, rule.__name__ in str(error)) == ("validate", 5, True)
    assert scan(dataset, validate=rule, num_workers=workers, progress=False).bad_indices == [5]


@pytest.mark.parametrize(
    ("policy", "second"),
    [({"mode": "warn"}, [4, 5, 6, 7]), ({"on_error": "drop"}, [4, 6, 7]), ({"on_error": "replace"}, [4, 4, 6, 7])],
)
@pytest.mark.parametrize("how", ["validate", "enforce"])
@pytest.mark.parametrize("collate", [None, torch.stack])
def test_the_usual_policy_applies(policy, second, how, collate, workers):
    dataset = Made(8, lambda i: torch.tensor([i, 1 / (i - 5) if i != 5 else torch.nan]))
    rule = {"validate": not_five} if how == "validate" else {"enforce": "non-finite"}
    loader = SafeDataLoader(dataset, 4, collate_fn=collate, num_workers=workers, **policy, **rule)
    with warned() as findings:
        assert numbers_in(loader) == [[0, 1, 2, 3], second]
    assert [(finding.index, finding.level) for finding in findings] == [(5, "error")]


def test_every_way_in_takes_a_rule():
    wrapped = wrap(DataLoader(Numbers(), 4), validate=not_five)
    for loader in (wrapped, DataLoader(Numbers(), 4, collate_fn=safe_collate(validate=not_five))):
        with pytest.raises(SampleError, match="sample 5"):
            list(loader)
        assert scan(loader, progress=False).bad_indices == [5]


def test_a_rule_is_called_once_for_each_sample():
    seen = []
    assert warnings_of(Numbers(), validate=lambda sample: seen.append(int(sample[0]))) == []
    assert seen == list(range(24))


@pytest.mark.parametrize(
    ("check", "dataset", "options"),
    [
        ("non-finite", Numbers(nan=[5]), {}),
        ("mismatch", Made(24, lambda i: torch.zeros(2, dtype=torch.float64 if i == 9 else None)), {}),
        ("transposed-list", Made(8, lambda i: [i] * 9), {}),
        ("drift", Numbers(60, odd=[50]), {"batch_size": 1}),
        (
            "duplicate-stream",
            type("Same", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: iter(range(99))})(),
            {"num_workers": 2},
        ),
    ],
)
def test_an_enforced_warning_stops_the_run(check, dataset, options):
    finding = error_of(dataset, enforce=check, **options).finding
    assert (finding.check, finding.level, finding.action) == (check, "error", "raised")


def test_an_enforced_drift_still_needs_a_steady_history():
    assert warnings_of(Numbers(60, odd=[1, 50]), batch_size=1, enforce="drift", num_workers=2) == []


def test_the_guard_enforces_too():
    guard(model := torch.nn.Softmax(0), batch_size=8, enforce="softmax-over-batch")
    with pytest.raises(BatchAxisError, match="normalises across"):
        model(torch.rand(8, 3))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enforce": "nonfinite"}, "enforce: there is no check 'nonfinite'; did you mean 'non-finite'"),
        ({"enforce": "drift", "ignore": "drift"}, "both ignore and enforce"),
        ({"validate": True}, "validate must be a function"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        SafeDataLoader(Numbers(), **options)


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        ("no EOS: {the} 100% \x1b[31m", "rule: no EOS: {the} 100% \\x1b[31m"),
        ("", "rule"),
        ((False, "no EOS"), "rule: no EOS"),
        (ValueError("no EOS"), "rule: ValueError: no EOS"),
        (0, "rule"),
    ],
)
def test_a_rule_may_return_its_reason(answer, ending, workers):
    def rule(sample):
        return answer if sample[0] == 5 else [None, True, (True, "fine"), torch.tensor(True)][int(sample[0]) % 4]

    (of_the_scan,) = scan(Numbers(), validate=rule, num_workers=workers, progress=False).findings
    for finding in (of_the_scan, error_of(Numbers(), validate=rule, num_workers=workers).finding):
        assert (finding.check, finding.index) == ("validate", 5)
        assert finding.problem.endswith(ending)
        assert ("empty string" in str(finding)) == (answer == "")
