import pytest

from safeloader._core.fields import WIDEST, TooDeep, leaves, walk

SAMPLE = {"a": {"b": 1, "c": [1, 2, 3]}, "d": ("text", 2.0), "e": None}


def paths(pairs):
    return [path for path, _ in pairs]


def test_the_whole_walk_goes_depth_first_and_a_bounded_one_takes_shallow_fields_first():
    assert paths(leaves(SAMPLE)) == [("a", "b"), ("a", "c"), ("d", 0), ("d", 1), ("e",)]
    assert paths(leaves(SAMPLE, bounded=True)) == [("e",), ("a", "b"), ("a", "c"), ("d", 0), ("d", 1)]


def test_a_bounded_walk_passes_over_a_vocabulary_but_not_over_tokens():
    tokens = list(range(WIDEST + 1))
    sample = {"vocabulary": dict.fromkeys(tokens, 0), "tokens": tokens}
    assert paths(leaves(sample, bounded=True)) == [("tokens",)]
    assert len(paths(leaves(sample))) == len(tokens) + 1


def test_only_a_bounded_walk_ends_for_a_sample_that_contains_itself():
    sample = {"label": 1}
    sample["self"] = sample
    assert len(list(walk(sample, bounded=True))) < 100
    with pytest.raises(TooDeep):
        list(walk(sample))
