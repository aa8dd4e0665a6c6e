"""Loads a sample again, to see whether it still has the fault that a stored finding describes."""

from __future__ import annotations

import enum
import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._core.census import Census, comparable, expected
from .._core.checksum import checksum
from .._core.datasets import load_one
from .._core.errors import SchemaError
from .._core.fields import FieldType, Layout, TooDeep, field_name, layout_of, leaves, read_out, type_of, walk
from .._core.findings import Finding
from .._core.outside_causes import causes_of, is_transient
from .._core.text import brief, shape_text
from .._core.unwrap import loads_in_bulk
from .._core.user_code import may_fail
from .._schema.api import Schema
from .._schema.match import array_type
from .._schema.values import non_finite
from .contents import as_saved

LOST_A_WORKER = ("worker-died", "worker-stalled")

# A fault that a random transform causes in three loads of four shows in all of these once in a thousand times.
_MOST_LOADS = 24
_FEW_LOADS = 4


class Recheck(enum.Enum):
    """What loading a sample again has shown. Each value completes the word "those" in the warning of `exclude`."""

    SHOWS = "whose fault shows again"
    STEADY = "whose fault cannot be tested, but which come out the same at every load"
    GONE = "whose fault did not show again"  # Their loads are random, so it may yet be there.
    CHANGED = "that no longer have their fault"
    SOMETIMES = "whose fault does not show at every load"
    TRANSIENT = "that met a fault of storage or the network"
    COMMON = "whose fault the other samples have too"
    CONVERTED = "that this dataset loads like its other samples"
    UNKNOWN = "whose fault could not be shown again"
    NO_PROOF = "that a collate refused, and whose findings hold nothing to know them by"
    NOT_LOADED = "that could not be loaded again here"


# What a single load shows. A text describes a sample that is not as it was, and yet is not known to be good.
# Two such texts differ if the samples do.
_Observation = Recheck | str


def is_established(finding: Finding) -> bool:
    """Return True if the diagnosis has proven that the sample or its file is at fault."""
    return finding.blame in ("file", "sample")


def is_of_the_collate(finding: Finding) -> bool:
    """Return True for a fault that shows only in the collate, which `exclude` does not have."""
    return finding.check in ("collate", "transfer") or _field_of(finding).startswith("batch")


def recheck(dataset: Any, finding: Finding, others: Sequence[Any] = ()) -> Recheck:
    """Return whether the finding's sample still has its fault. The caller must put the random state back.

    `others` are the keys of a few samples that no finding names.
    """
    if is_of_the_collate(finding) and not _has_something_to_test(finding):
        return Recheck.NO_PROOF
    _seed_generators()
    result = _load_several_times(dataset, finding)
    if result is Recheck.SHOWS and _others_have_the_fault(dataset, finding, others):
        return Recheck.COMMON
    return result


def compare_with_others(dataset: Any, finding: Finding, others: Sequence[Any]) -> Recheck:
    """Return `CONVERTED` if `dataset` loads the sample of an odd file with the shapes and types of the `others`."""
    _seed_generators()
    layout = _load_layout(dataset, finding.index)
    census = Census.of(filter(None, (_load_layout(dataset, key) for key in others)))
    if layout is None or not layout.keys() <= census.fields.keys():
        return Recheck.SHOWS
    for path, got in layout.items():
        usual = census.fields[path].usual()
        if usual is None:
            continue
        wanted = expected(got, usual, any_shape=got.kind == "image")
        if comparable(wanted) != comparable(got):
            return Recheck.SHOWS
    return Recheck.CONVERTED


def _field_of(finding: Finding) -> str:
    return finding.field or ""


def _has_something_to_test(finding: Finding) -> bool:
    """Return True if the finding holds its sample's checksum, or says what one of the sample's fields was."""
    if finding.checksum is not None:
        return True
    return _field_of(finding).startswith("sample") and finding.got is not None


def _seed_generators() -> None:
    """Make the loads the same on every rank, since all ranks must leave out the same samples."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _random_state() -> tuple[Any, ...]:
    """Return the state of the global generators, in a form that `==` can compare."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest, torch.get_rng_state().numpy().tobytes()


def _load(dataset: Any, key: Any) -> Any:
    return read_out(load_one(dataset, key, loads_in_bulk(dataset)))


def _load_layout(dataset: Any, key: Any) -> Layout | None:
    with may_fail():  # A sample that the user's dataset cannot load is like no other.
        return layout_of(_load(dataset, key))
    return None


# Comparing with the samples that no finding names


def _others_have_the_fault(dataset: Any, finding: Finding, others: Sequence[Any]) -> bool:
    """Return True if the others have the fault too, as under a wrong schema, or other transforms than the scan's."""
    if len(others) < 2:
        return False
    if is_established(finding) and finding.got is None:
        return False

    shows = (_observe_one_load(dataset, key, finding)[0] is Recheck.SHOWS for key in others)
    if finding.check == "non-finite":  # A log names only the first of many samples with a missing label.
        is_common = 2 * sum(shows) > len(others)
    else:
        is_common = all(shows)
    if not is_common:
        return False
    if not is_established(finding):
        return True

    # After another resize no image has the expected shape, and a grayscale one is still odd.
    own_type = _load_field_type(dataset, finding.index, finding)
    return own_type in [_load_field_type(dataset, key, finding) for key in others]


def _load_field_type(dataset: Any, key: Any, finding: Finding) -> FieldType | None:
    """Return the type of the finding's field in one sample, or None if it has none or does not load."""
    layout = _load_layout(dataset, key)
    if layout is None:
        return None
    for path, field_type in layout.items():
        if field_name(path) == finding.field:
            return field_type
    return None


# Several loads of one sample


def _load_several_times(dataset: Any, finding: Finding) -> Recheck:
    """Load the finding's sample until it is clear whether its fault is always there, sometimes, or never."""
    state_before = _random_state()
    observations: set[_Observation] = set()
    checksums: set[str | None] = set()
    is_steady = False  # Each load has given the same values, and has drawn no random number.
    for loads in range(1, _MOST_LOADS + 1):
        observation, digits = _observe_one_load(dataset, finding.index, finding)
        if observation in (Recheck.UNKNOWN, Recheck.TRANSIENT):
            return Recheck(observation)
        if observation is Recheck.SHOWS and is_established(finding):
            return Recheck.SHOWS  # A random crop may hide a proven fault at other loads.
        observations.add(observation)
        checksums.add(digits)
        is_steady = len(checksums) == 1 and _random_state() == state_before
        if len(observations) > 1:
            break
        # With no values to compare, a generator of the dataset's own could be at work unseen.
        is_surely_steady = is_steady and digits is not None
        if loads >= _loads_needed(finding, observation, is_surely_steady):
            break
    return _sum_up(observations, is_steady)


def _loads_needed(finding: Finding, observation: _Observation, is_steady: bool) -> int:
    """Return how many loads must all show this `observation` before it is believed."""
    if finding.check in LOST_A_WORKER:
        return 1
    has_loaded_this_time = finding.check == "load" and observation is Recheck.GONE
    if has_loaded_this_time and not is_established(finding):
        return 1
    if is_steady and observation in (Recheck.SHOWS, Recheck.STEADY):
        return _FEW_LOADS
    return _MOST_LOADS


def _sum_up(observations: set[_Observation], is_steady: bool) -> Recheck:
    if len(observations) > 1:
        if Recheck.GONE in observations:
            return Recheck.SOMETIMES
        return Recheck.UNKNOWN
    (observation,) = observations
    if observation is Recheck.SHOWS:
        return Recheck.SHOWS
    if not is_steady:
        if observation is Recheck.GONE:
            return Recheck.GONE
        return Recheck.UNKNOWN
    if observation is Recheck.STEADY:
        return Recheck.STEADY
    return Recheck.CHANGED


# One load


def _observe_one_load(dataset: Any, key: Any, finding: Finding) -> tuple[_Observation, str | None]:
    """Return what one load shows of the finding's fault, and the checksum of the sample's values."""
    try:
        sample = _load(dataset, key)
    except TooDeep:
        return Recheck.STEADY, None
    except (Exception, SystemExit) as error:
        return _observe_error(error, finding), None
    digits = checksum(sample)
    return _observe_sample(sample, digits, finding), digits


def _observe_error(error: BaseException, finding: Finding) -> Recheck:
    if isinstance(error, SystemExit) and finding.check == "worker-died":
        return Recheck.SHOWS
    root_cause = causes_of(error)[-1]
    if finding.check != "load" or type(root_cause).__name__ != finding.cause:
        return Recheck.UNKNOWN
    if is_transient(error):
        return Recheck.TRANSIENT
    return Recheck.SHOWS


def _observe_sample(sample: Any, digits: str | None, finding: Finding) -> _Observation:
    if finding.check in ("load", *LOST_A_WORKER):
        return Recheck.GONE
    if finding.checksum is not None:
        if digits == finding.checksum:
            return Recheck.SHOWS
        return str(digits)
    if not _field_of(finding).startswith("sample"):
        return Recheck.STEADY  # Only the user's rule could tell.
    return _observe_field(sample, finding)


def _observe_field(sample: Any, finding: Finding) -> _Observation:
    """Return whether the field that the finding names is still as the finding describes it."""
    # Where a saved report hides a rare key, several fields may go by the finding's name.
    fields = [(as_saved(field_name(path), finding), value) for path, value, _ in walk(sample)]
    candidates = [value for name, value in fields if name == finding.field]
    if finding.check == "non-finite":
        return _observe_non_finite(candidates or sample)
    if finding.got is None:
        return Recheck.STEADY

    # A finding about a key names that key's field, and describes the mapping around it.
    around = [value for name, value in fields if _field_of(finding).startswith(name)]
    mappings = [value for value in around if type_of(value).keys is not None]
    if any(_is_described(value, finding) for value in (*candidates, *mappings)):
        return Recheck.SHOWS
    if not candidates:
        return "absent"
    observations = [_observe_changed_field(value, finding) for value in candidates]
    if Recheck.SHOWS in observations:
        return Recheck.SHOWS
    return observations[0]


def _observe_non_finite(value: Any) -> Recheck:
    if any(non_finite(leaf) is not None for _, leaf in leaves(value)):
        return Recheck.SHOWS
    return Recheck.GONE


def _is_described(value: Any, finding: Finding) -> bool:
    """Return True if the finding's `got` is one of the ways in which a check describes this value."""
    field_type = array_type(value) or type_of(value)
    descriptions = [type_of(value).with_type]
    if field_type.dtype is not None:
        descriptions.append(field_type.dtype)
    if field_type.keys is not None:
        keys = [path[0] for path, _, _ in walk(value) if len(path) == 1]
        descriptions.append(f"keys {brief(keys)}")
    if field_type.shape is not None:
        descriptions.append(shape_text(field_type.shape))
        descriptions.append(str(FieldType("numbers", field_type.shape)))  # A table's lists, under another format.
    return any(as_saved(description, finding) == finding.got for description in descriptions)


def _observe_changed_field(value: Any, finding: Finding) -> _Observation:
    """Hold a field that is no longer what the finding `got` against what the finding `expected`."""
    description = type_of(value).with_type
    spec = _spec_of(finding.expected)
    if spec is None:
        return description
    try:
        schema = Schema({"field": spec})
    except SchemaError:
        return description
    if schema.check({"field": value}):
        return Recheck.SHOWS
    has_a_named_axis = re.search(r"\[[^\]]*[A-Za-z]", spec)
    if has_a_named_axis:  # Its size may have come from another field.
        return description
    return Recheck.GONE


def _spec_of(expectation: str | None) -> str | None:
    """Return a finding's `expected` as a schema, if it is a range, a dtype or a shape."""
    if expectation is None:
        return None
    if expectation.startswith(("values", "finite values")):
        return "[...] " + expectation.replace("values", "")
    if expectation.isidentifier():
        return f"{expectation}[...]"
    if re.match(r"\w*\[", expectation):
        return expectation
    return None  # It is in words, which a schema would read as the names of axes.
