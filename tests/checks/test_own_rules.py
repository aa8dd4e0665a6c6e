"""`validate=` and `enforce=`."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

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


def is_short(sample):
    return len(sample) < 5 or "too long"


def is_sorted(sample):
    return sample == "".join(sorted(sample))


@pytest.mark.parametrize(("word", "rule"), [("abcdef", "is_short: too long"), ("ba", "is_sorted")])
def test_each_rule_of_a_list_may_refuse(word, rule):
    words = ["ab", "cd", word, "ef"]
    with pytest.raises(SampleError, match=f"sample 2 is refused by validate={rule}"):
        list(SafeDataLoader(words, 2, validate=[is_short, is_sorted]))
    assert scan(words, validate=(is_short, is_sorted), num_workers=0, progress=False).bad_indices == [2]


@pytest.mark.parametrize("option", ["validate", "validate_batch"])
def test_a_list_with_something_else_than_rules(option):
    with pytest.raises(TypeError, match=f"{option} must be a function"):
        SafeDataLoader([1], **{option: [is_short, "is_sorted"]})


def has_two_classes(batch):
    return len(batch[0].unique()) > 1 or "it has one class"


LABELS = torch.tensor([0, 1, 0, 1, 1, 1, 1, 1, 0, 1, 0, 1])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [None, lambda rows: default_collate(rows)])
@pytest.mark.parametrize("data", [TensorDataset(LABELS), [(label,) for label in LABELS]], ids=["gathered", "list"])
def test_a_rule_for_the_batch_gives_its_indices(data, collate, workers):
    loader = SafeDataLoader(data, 4, collate_fn=collate, num_workers=workers, validate_batch=has_two_classes)
    with pytest.raises(
        SampleError, match="this batch is refused by validate_batch=has_two_classes: it has one"
    ) as caught:
        list(loader)
    finding = caught.value.finding
    assert (finding.check, finding.index, finding.batch, finding.batch_indices) == (
        "validate-batch",
        None,
        1,
        (4, 5, 6, 7),
    )


@pytest.mark.parametrize("on_error", [None, "replace"])
def test_warn_mode_delivers_a_refused_batch(on_error):
    loader = SafeDataLoader(TensorDataset(LABELS), 4, validate_batch=[has_two_classes], mode="warn", on_error=on_error)
    with warned() as findings:
        assert torch.cat([labels for (labels,) in loader]).equal(LABELS)
    assert [finding.batch_indices for finding in findings] == [(4, 5, 6, 7)]


def test_a_rule_for_the_batch_sees_each_one_once_and_as_it_is_delivered():
    seen = []
    rules = {"validate": lambda number: number != 5, "validate_batch": lambda batch: seen.append(batch.tolist())}
    with warned():
        delivered = [batch.tolist() for batch in SafeDataLoader(range(12), 4, on_error="drop", **rules)]
    assert seen == delivered == [[0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11]]


def test_scan_says_that_it_has_not_run_a_rule_for_batches():
    loader = SafeDataLoader(list(torch.rand(8, 2)), 4, validate_batch=lambda batch: False)
    assert "validate_batch was not run" in str(scan(loader, num_workers=0, progress=False))
