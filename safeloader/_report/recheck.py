"""Loading a sample again, to see whether it still has the fault that a stored finding describes."""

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
from .._core.datasets import load_one, loads_in_bulk
from .._core.errors import SchemaError
from .._core.exceptions import causes_of, is_transient
from .._core.fields import FieldType, TooDeep, field_name, layout_of, leaves, read_out, type_of, walk
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.text import brief, shape_text
from .._schema.api import Schema
from .._schema.match import array_type
from .._schema.values import non_finite
from .contents import as_saved

ESTABLISHED = ("file", "sample")
LOST_A_WORKER = ("worker-died", "worker-stalled")

# A fault that a random transform causes in three loads of four shows in all of these once in a thousand times.
_MOST_LOADS = 24
_FEW_LOADS = 4
_ABSENT = object()


class Result(enum.Enum):
    """What loading a sample again has shown. Each value completes the word "those"."""

    SHOWS = "whose fault shows again"
    STEADY = "whose fault cannot be tested, but which come out the same at every load"
    GONE = "whose fault did not show again"  # but their loads are random
    CHANGED = "that no longer have their fault"
    SOMETIMES = "whose fault does not show at every load"
    TRANSIENT = "that met a fault of storage or the network"
    COMMON = "whose fault the other samples have too"
    UNKNOWN = "whose fault could not be shown again"
    CONVERTED = "that this dataset loads like its other samples"
    NO_PROOF = "that a collate refused, and whose findings hold nothing to know them by"
    NOT_LOADED = "that could not be loaded again here"


def recheck(dataset: Any, finding: Finding, others: Sequence[Any]) -> Result:
    """`others` are the keys of a few samples that no finding names. The caller puts the random state back."""
    if is_of_the_collate(finding) and finding.checksum is None and not _describes_a_field(finding):
        return Result.NO_PROOF
    for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_with(0)  # every rank must leave out the same samples
    result = _after_several_loads(dataset, finding)
    if result is Result.SHOWS and _is_like_the_others(dataset, finding, others):
        return Result.COMMON
    return result


def compare_with_others(dataset: Any, finding: Finding, others: Sequence[Any]) -> Result:
    """Return `CONVERTED` if `dataset` loads the sample of an odd file with the shapes and types of the `others`."""
    layouts = []
    for key in (finding.index, *others):
        try:
            layouts.append(layout_of(read_out(load_one(dataset, key, loads_in_bulk(dataset)))))
        except (Exception, SystemExit) as error:
            if key == finding.index:
                return _sight_of_an_error(error, finding)
    layout, *usual_layouts = layouts
    census = Census.of(usual_layouts)
    if not usual_layouts or layout.keys() - census.fields.keys():
        return Result.SHOWS
    for path, got in layout.items():
        usual = census.fields[path].usual()
        if usual is not None and comparable(expected(got, usual, got.kind == "image")) != comparable(got):
            return Result.SHOWS
    return Result.CONVERTED


def is_of_the_collate(finding: Finding) -> bool:
    """Return True for a fault that shows only in the collate, which `exclude` does not have."""
    return finding.check in ("collate", "transfer") or (finding.field or "").startswith("batch")


def _describes_a_field(finding: Finding) -> bool:
    return (finding.field or "").startswith("sample") and finding.got is not None


def _is_like_the_others(dataset: Any, finding: Finding, others: Sequence[Any]) -> bool:
    """True if the others have the fault too, as under a wrong schema, or under other transforms than the scan's."""
    is_established = finding.blame in ESTABLISHED
    if len(others) < 2 or (is_established and finding.got is None):
        return False
    shows = (_load(dataset, key, finding)[0] is Result.SHOWS for key in others)
    if finding.check == "non-finite":  # A log names only the first samples with a missing label.
        if 2 * sum(shows) <= len(others):
            return False
    elif not all(shows):
        return False
    if not is_established:
        return True
    # After another resize no image has the expected shape, and a grayscale one is still odd.
    return _field_type(dataset, finding.index, finding) in [_field_type(dataset, key, finding) for key in others]


def _field_type(dataset: Any, key: Any, finding: Finding) -> FieldType | None:
    with may_fail():  # a random transform may raise at this load
        sample = read_out(load_one(dataset, key, loads_in_bulk(dataset)))
        return next(type_of(value) for path, value, _ in walk(sample) if field_name(path) == finding.field)
    return None


def _after_several_loads(dataset: Any, finding: Finding) -> Result:
    before = _random_state()
    sights: set[Result | str] = set()
    checksums: set[str | None] = set()
    is_steady = False
    for loads in range(1, _MOST_LOADS + 1):
        sight, values = _load(dataset, finding.index, finding)
        if sight in (Result.UNKNOWN, Result.TRANSIENT):
            return Result(sight)
        if sight is Result.SHOWS and finding.blame in ESTABLISHED:
            return sight  # a random crop may hide a proven fault at other loads
        sights.add(sight)
        checksums.add(values)
        is_steady = len(checksums) == 1 and _random_state() == before
        if len(sights) > 1 or loads >= _loads_needed(finding, sight, is_steady and values is not None):
            break
    return _conclusion(sights, is_steady)


def _loads_needed(finding: Finding, sight: Result | str, is_steady: bool) -> int:
    """How many loads must show the same. A load that raises is not steady: no values show a generator at work."""
    if finding.check in LOST_A_WORKER:
        return 1
    if sight is Result.GONE and finding.blame not in ESTABLISHED and finding.check == "load":
        return 1
    if sight in (Result.SHOWS, Result.STEADY) and is_steady:
        return _FEW_LOADS
    return _MOST_LOADS


def _conclusion(sights: set[Result | str], is_steady: bool) -> Result:
    if len(sights) > 1:
        return Result.SOMETIMES if Result.GONE in sights else Result.UNKNOWN
    (sight,) = sights
    if sight is Result.SHOWS:
        return sight
    if sight is Result.GONE and not is_steady:
        return sight
    if not is_steady:
        return Result.UNKNOWN
    return Result.STEADY if sight is Result.STEADY else Result.CHANGED


def _random_state() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest, torch.get_rng_state().numpy().tobytes()


def _load(dataset: Any, key: Any, finding: Finding) -> tuple[Result | str, str | None]:
    """What one load shows, and the checksum of its values."""
    try:
        sample = read_out(load_one(dataset, key, loads_in_bulk(dataset)))
    except TooDeep:
        return Result.STEADY, None
    except (Exception, SystemExit) as error:
        return _sight_of_an_error(error, finding), None
    values = checksum(sample)
    return _sight_of_a_sample(sample, values, finding), values


def _sight_of_an_error(error: BaseException, finding: Finding) -> Result:
    if isinstance(error, SystemExit) and finding.check == "worker-died":
        return Result.SHOWS
    if finding.check != "load" or type(causes_of(error)[-1]).__name__ != finding.cause:
        return Result.UNKNOWN
    return Result.TRANSIENT if is_transient(error) else Result.SHOWS


def _sight_of_a_sample(sample: Any, values: str | None, finding: Finding) -> Result | str:
    """Text describes a sample that is not as it was, and yet is not known to be good."""
    if finding.check in ("load", *LOST_A_WORKER):
        return Result.GONE
    if finding.checksum is not None:
        return Result.SHOWS if values == finding.checksum else str(values)
    if not (finding.field or "").startswith("sample"):
        return Result.STEADY  # only the user's rule or collate could tell
    fields = [(as_saved(field_name(path), finding), value) for path, value, _ in walk(sample)]
    named = [value for name, value in fields if name == finding.field] or [_ABSENT]
    sights = [_sight_of_a_field(sample, fields, field, finding) for field in named]
    return Result.SHOWS if Result.SHOWS in sights else sights[0]


def _sight_of_a_field(sample: Any, fields: list[tuple[str, Any]], field: Any, finding: Finding) -> Result | str:
    if finding.check == "non-finite":
        inside = leaves(sample if field is _ABSENT else field)
        return Result.SHOWS if any(non_finite(value) is not None for _, value in inside) else Result.GONE
    if finding.got is None:
        return Result.STEADY
    # A finding about a key names that key's field, and describes the mapping around it.
    around = [value for name, value in fields if (finding.field or "").startswith(name)]
    mappings = [value for value in around if type_of(value).keys is not None]
    texts = [text for value in (field, *mappings) for text in _descriptions(value) if text]
    if any(finding.got == as_saved(text, finding) for text in texts):
        return Result.SHOWS
    if field is _ABSENT:
        return "absent"
    return _against_what_was_expected(field, finding.expected or "") or type_of(field).with_type


def _descriptions(value: Any) -> set[str | None]:
    """The ways in which a finding's `got` may describe this value."""
    field_type = array_type(value) or type_of(value)
    texts = {type_of(value).with_type, field_type.dtype}
    if field_type.keys is not None:
        texts.add(f"keys {brief([path[0] for path, _, _ in walk(value) if len(path) == 1])}")
    if field_type.shape is not None:
        texts.add(shape_text(field_type.shape))
        texts.add(str(FieldType("numbers", field_type.shape)))  # a table's lists, under another format
    return texts


def _against_what_was_expected(field: Any, expected: str) -> Result | None:
    """A finding's `expected` is in the language of schemas where it is a shape, a dtype or a range. Else None."""
    if expected.startswith(("values", "finite values")):
        spec = "[...] " + expected.replace("values", "")
    elif expected.isidentifier():
        spec = f"{expected}[...]"
    elif re.match(r"\w*\[", expected):
        spec = expected
    else:
        return None  # words, which would be read as the names of axes
    try:
        schema = Schema({"field": spec})
    except SchemaError:
        return None
    if schema.check({"field": field}):
        return Result.SHOWS
    has_a_named_axis = re.search(r"\[[^\]]*[A-Za-z]", spec)  # its size may have come from another field
    return None if has_a_named_axis else Result.GONE
