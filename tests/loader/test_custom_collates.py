"""The quick path under a custom collate refuses exactly the samples that a look at each one would."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from examples import Made, Numbers, Stream, assert_same, error_of, warned
from safeloader import SafeDataLoader, SampleError, Schema, scan
from safeloader._loader.rescue import CarefulBatch
from systems import needs_replay

Pair = collections.namedtuple("Pair", "ids label")

KINDS = {
    "tensor": torch.tensor,
    "matrix": lambda values: torch.tensor([values, values]).T,
    "wide": lambda values: torch.tensor([values, values]),
    "array": np.array,
    "list": list,
    "tuple": tuple,
}
HOLDERS = {
    "tuple": (lambda ids, label: (ids, label), lambda ids, label: (ids, label)),
    "named": (Pair, lambda ids, label: (ids, label)),
    "dict": (
        lambda ids, label: {"ids": ids, "mask": ids, "label": label},
        lambda ids, label: {"ids": ids, "mask": ids, "label": label},
    ),
    "nested": (lambda ids, label: [{"a": ids}, label], lambda ids, label: ({"a": ids}, label)),
}
DIRT = st.sampled_from([[], [3, 50], [-1, 2], [True, 2], [1.5, 2], [2**40, 1], [1] * 12, [float("nan")], [np.int32(4)]])
SPECS = [
    "int[T]",
    "int[T] in 0..49",
    "int64[T=1..9]",
    "int[..., T] in 0..9, 11..49",
    "int[T, 2] in 0..",
    "[...] finite",
]


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(list(KINDS)), st.sampled_from(list(HOLDERS)), st.sampled_from(SPECS), st.integers(0, 11), st.data()
)
def test_the_same_samples_are_refused(kind, holder, spec, odd, data):
    hold, describe = HOLDERS[holder]
    samples = [hold(KINDS[kind]([number + 11, 5, 7][: 1 + number % 3]), number % 3) for number in range(12)]
    ids = KINDS[data.draw(st.sampled_from([kind, kind, kind, "tensor", "wide"]))](data.draw(DIRT | st.just([1, 2])))
    samples[odd] = hold(ids, data.draw(st.sampled_from([0, 0, 0, 3, True, 0.5, None])))
    if holder == "dict" and data.draw(st.booleans()):
        samples[odd]["mask"] = KINDS[kind]([1] * 4)
    schema = describe(spec, "int[] in 0..2")
    bad = [number for number, sample in enumerate(samples) if Schema(schema).check(sample)]
    loader = SafeDataLoader(
        samples, 4, collate_fn=list, schema=schema, mode="warn", ignore=["non-finite", "same-object"]
    )
    with warned():
        assert all(
            one is other for one, other in zip((each for batch in loader for each in batch), samples, strict=True)
        )
    assert [finding.index for finding in loader.findings] == bad


def rows(odd=None):
    samples = [{"ids": [number] * (1 + number % 3), "target": {"y": torch.ones(2)}} for number in range(12)]
    samples[5]["target"] |= odd or {}
    return samples


def destructive(samples):
    samples.sort(key=lambda sample: -len(sample["ids"]))
    longest = len(samples[0]["ids"])
    for sample in samples:
        sample["ids"] += [0] * (longest - len(sample["ids"]))
    return torch.tensor([sample.pop("ids") for sample in samples]), torch.stack(
        [sample["target"].pop("y") for sample in samples]
    )


@pytest.mark.parametrize("schema", [None, {"ids": "int[T] in 0..11"}])
def test_good_batches_take_the_quick_path_and_are_stocks(schema, monkeypatch):
    monkeypatch.delattr(CarefulBatch, "run")
    expected = list(torch.utils.data.DataLoader(rows(), 4, collate_fn=destructive))
    assert_same(list(SafeDataLoader(rows(), 4, collate_fn=destructive, schema=schema)), expected)


@pytest.mark.parametrize("schema", [None, {"ids": "int[T]"}])
def test_fields_that_the_schema_leaves_out_may_differ_on_the_quick_path(schema, monkeypatch):
    monkeypatch.delattr(CarefulBatch, "run")
    extras = [None, "text", [], [{"box": [1, 2]}], [{"box": [1, 2]}, {"mask": 3}], {"a": 1}, {"b": 2}, (1, 2)]
    samples = [{"ids": [1] * (1 + number), "extra": extra} for number, extra in enumerate(extras)]
    assert list(SafeDataLoader(samples, 4, collate_fn=list, schema=schema)) == [samples[:4], samples[4:]]


@needs_replay
@pytest.mark.parametrize("schema", [None, {"ids": "int[T]"}])
def test_a_collate_that_has_changed_the_samples_before_it_fails(schema, workers):
    dataset = Made(12, lambda index: rows({"y": torch.ones(3)})[index])
    assert error_of(dataset, collate_fn=destructive, schema=schema, num_workers=workers).index == 5


@needs_replay
def test_no_sample_is_named_where_the_collate_has_changed_the_datasets_own():
    error = error_of(rows({"y": torch.ones(3)}), collate_fn=destructive)
    assert (error.index, "changed the samples" in str(error)) == (None, True)


def popping(samples):
    labels = torch.tensor([sample.pop("label") for sample in samples])
    return torch.stack([sample["x"] for sample in samples]), labels


def labelled(unlabelled=()):
    samples = [{"x": torch.full((2,), float(number)), "label": number} for number in range(12)]
    for number in unlabelled:
        del samples[number]["label"]
    return samples


def test_a_collate_that_pops_a_missing_key_blames_no_sample_before_it():
    assert error_of(labelled(unlabelled=[6]), collate_fn=popping).index == 6
    with warned():
        batches = list(SafeDataLoader(Stream(labelled(unlabelled=[6])), 4, collate_fn=popping, on_error="drop"))
    assert batches[1][1].tolist() == [4, 5, 7]


def halving(samples):
    for sample in samples:
        sample /= 2
    return torch.stack(samples)


def test_the_rest_of_a_batch_is_not_changed_twice():
    with warned():
        batches = list(SafeDataLoader(Numbers(8, odd=[5]), 4, collate_fn=halving, on_error="drop"))
    assert batches[1][:, 0].tolist() == [2, 3, 3.5]


def test_a_collate_that_lengthens_its_samples_does_not_make_the_good_ones_look_odd():
    def with_an_end_token(samples):
        for sample in samples:
            sample["ids"].append(0)
        return torch.tensor([sample["ids"] for sample in samples])

    dataset = Made(16, lambda index: {"ids": [index] * (9 if index == 13 else 5)})
    with warned() as findings:
        list(SafeDataLoader(dataset, 8, collate_fn=with_an_end_token, on_error="drop"))
    assert [finding.index for finding in findings] == [13]


def test_changed_samples_of_a_stream_are_left_out_and_not_blamed():
    with warned() as findings:
        batches = list(SafeDataLoader(Stream(Numbers(8, odd=[5])), 4, collate_fn=halving, on_error="drop"))
    assert len(batches) == 1
    assert [(finding.position, finding.blame) for finding in findings] == [(n, "nothing") for n in range(4, 8)]


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_substitute_from_an_earlier_batch_is_changed_just_once(as_stream):
    dataset = Made(3, lambda index: torch.full((5 if index == 2 else 3,), 8.0))
    loader = SafeDataLoader(
        Stream(dataset) if as_stream else dataset, 1, collate_fn=halving, schema="[3]", on_error="replace"
    )
    with warned():
        assert [batch.tolist() for batch in loader] == [[[4, 4, 4]]] * 3


class Recording:
    def __init__(self):
        self.wave = torch.full((2,), 8.0)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("make", [Recording, lambda: torch.full((5_000_000,), 8.0)], ids=["an object", "20 MB"])
def test_a_substitute_that_cannot_be_copied_is_changed_just_once(make, bad, batch_size):
    def collate(samples):
        return [float(getattr(sample, "wave", sample).div_(2)[0]) for sample in samples]

    dataset = Made(4, lambda index: 1 / 0 if index == bad else make())
    with warned():
        batches = list(SafeDataLoader(dataset, batch_size, collate_fn=collate, on_error="replace"))
    assert batches == [[4] * batch_size] * (4 // batch_size)


def test_a_healthy_run_copies_no_large_sample(monkeypatch):
    frames = [torch.zeros(10_000) for _ in range(100)]
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: pytest.fail("a frame was copied"))
    loader = SafeDataLoader(Made(4, lambda index: (frames, index)), 2, collate_fn=len, mode="warn")
    assert (list(loader), loader.indices) == ([2, 2], [2, 3])


def test_the_collate_runs_once_on_a_batch_with_a_nan():
    calls, samples = [], [torch.full((1 + number % 3,), torch.nan if number == 5 else 1.0) for number in range(8)]
    with warned() as findings:
        list(SafeDataLoader(copy.copy(samples), 4, collate_fn=lambda s: calls.append(1) or pad_sequence(s, True)))
    assert (len(calls), [finding.index for finding in findings]) == (2, [5])


def test_a_sample_of_another_type_is_not_passed_over():
    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader([("a", 1)] * 6 + [(7, 1)], 4, collate_fn=list, schema=(str, "int[]")))
    assert caught.value.index == 6


@dataclasses.dataclass
class Clip:
    wave: torch.Tensor


def shifted_in_place(waves):
    for wave in waves:
        if wave.min() < 0:
            raise ValueError("a negative value")
        wave -= 10
    return torch.stack(waves)


def renamed(clips):
    for clip in clips:
        clip.wave = clip.wave[:, 0]
    return torch.stack([clip.wave for clip in clips])


@needs_replay
@pytest.mark.parametrize("odd", [2, 10])
@pytest.mark.parametrize("holder", [lambda wave: {"wave": wave}, Clip])
def test_a_collate_that_has_changed_the_arrays_before_it_fails(odd, holder):
    def collate(samples):
        return shifted_in_place([each["wave"] if isinstance(each, dict) else each.wave for each in samples])

    assert (
        error_of(Made(16, lambda i: holder(torch.ones(3) * (-1 if i == odd else 1))), collate_fn=collate).index == odd
    )


@needs_replay
@pytest.mark.parametrize("odd", [2, 10])
def test_a_collate_that_has_set_attributes_before_it_fails(odd):
    assert (
        error_of(Made(16, lambda i: Clip(torch.ones(3) if i == odd else torch.ones(3, 2))), collate_fn=renamed).index
        == odd
    )


def test_the_search_for_the_sample_leaves_the_random_state_alone():
    def collate(samples):
        torch.rand(1)
        return torch.stack(samples)

    states = []
    for make in (torch.utils.data.DataLoader, SafeDataLoader):
        torch.manual_seed(0)
        with pytest.raises(RuntimeError):
            list(make(Numbers(odd=[5]), 4, collate_fn=collate))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@needs_replay
@pytest.mark.parametrize("size", [9, 10])
def test_a_collate_that_needs_a_full_batch_blames_no_sample(size, workers):
    error = error_of(Numbers(size), collate_fn=lambda samples: torch.stack(samples).view(4, 3), num_workers=workers)
    assert (error.index, "drop_last=True" in str(error)) == (None, True)


def test_a_collate_that_needs_a_full_batch_still_shows_an_odd_shape():
    assert error_of(Numbers(odd=[9]), collate_fn=lambda samples: torch.stack(samples).view(4, -1)).index == 9


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_neighbours_of_a_bad_sample_in_a_short_batch_are_innocent(drop_last):
    def collate(samples):
        return torch.nn.functional.one_hot(torch.tensor(samples), 3).view(8, 3)

    labels = [7 if number == 162 else number % 3 for number in range(163)]
    loader = torch.utils.data.DataLoader(labels, 8, collate_fn=collate, drop_last=drop_last)
    assert scan(loader, num_workers=0, progress=False).bad_indices == [162]


@pytest.mark.parametrize("collate", [None, list])
def test_a_lone_shape_holds_for_the_first_field_of_a_named_tuple(collate):
    samples = [Pair(torch.full((3,), 99 if number == 9 else number), number) for number in range(12)]
    assert error_of(samples, collate_fn=collate, schema="int[3] in 0..49").index == 9


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("row", [list, tuple])
def test_a_schema_for_each_number_of_a_row(collate, row):
    samples = [row([number, 7 if number == 9 else 1]) for number in range(12)]
    assert error_of(samples, collate_fn=collate, schema=("int[] in 0..11", "int[] in 0..2")).index == 9


def test_a_lone_shape_is_in_doubt_once_a_second_key_holds_an_array():
    samples = [{"x": torch.zeros(3), "y": torch.zeros((2,) if number == 9 else ())} for number in range(12)]
    error = error_of(samples, collate_fn=list, schema="[3]")
    assert (error.index, "which key" in str(error)) == (9, True)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "schema", "collate"),
    [
        (lambda i: {"box": [i, 0.5, 2]}, None, None),
        (lambda i: {"ids": [1] * (i % 3), "score": i / 2}, {"ids": "int[T] in 0..1", "score": "float[] in 0..9"}, list),
        (lambda i: torch.rand(3).as_subclass(Marked), "float32[3] in 0..1", list),
        (lambda i: torch.full((4,), torch.finfo(torch.float32).min), None, torch.stack),
        (lambda i: i / 2, None, lambda samples: samples * 4),
    ],
)
def test_ordinary_data_of_other_kinds_stays_on_the_quick_path(make, schema, collate, monkeypatch):
    monkeypatch.delattr(CarefulBatch, "run")
    samples = list(map(make, range(12)))
    expected = list(torch.utils.data.DataLoader(samples, 4, collate_fn=collate))
    assert_same(list(SafeDataLoader(samples, 4, collate_fn=collate, schema=schema)), expected)
