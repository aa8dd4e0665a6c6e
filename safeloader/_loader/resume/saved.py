"""The format of a loader's state, which docs/reference/formats.md describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..._core.text import brief
from ..._core.user_code import may_fail
from .packing import Packed, unpack

FORMAT = "safeloader.loader"
VERSION = 1


@dataclasses.dataclass
class SavedState:
    """Where a loader was in its run. A batch's place is its number among those that the sampler gives in the epoch."""

    epoch: int = 0  # the one that is running, or else the next
    in_epoch: bool = False
    is_counted: bool = True  # False if the loader's class hides from us which batches the loop has been given
    batches: int = 0  # All places below this one have been given, apart from those that are `owed`.
    owed: list[int] = dataclasses.field(default_factory=list)
    checksum: int = 0  # of the keys at all places below `batches`

    # The error budget.
    seen: int = 0
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)  # by action

    # The loader that saved it.
    rank: int = 0
    ranks: int = 1
    dataset_length: int | None = None
    batch_size: int | None = None
    length: int | None = None  # in batches

    # What the keys were drawn from, by name. Between two epochs, it is what the next one will be drawn from.
    generators: dict[str, Packed] = dataclasses.field(default_factory=dict)  # at the sampler's `iter()`
    generators_at_first_draw: dict[str, Packed] = dataclasses.field(default_factory=dict)  # those that had moved
    seeds: dict[str, int] = dataclasses.field(default_factory=dict)  # a checksum of each one before its first use
    sampler_epochs: dict[str, int] = dataclasses.field(default_factory=dict)  # at the sampler's `iter()`
    sampler_epochs_at_first_draw: dict[str, int] = dataclasses.field(default_factory=dict)

    # What a sampler's own `state_dict` gave.
    sampler_at_start: Packed = None
    sampler_later: Packed = None
    sampler_later_place: int = 0
    sampler_later_checksum: int = 0
    sampler_keeps_place: bool | None = None  # True if its state moves as keys are drawn

    stream: Any = None

    def as_dict(self) -> dict[str, Any]:
        """Return the dict that the user saves. Packed values are immutable, so it shares nothing that may change."""
        return {"format": FORMAT, "version": VERSION, **_copied(vars(self))}


def _copied(fields: Mapping[str, Any]) -> dict[str, Any]:
    copies = {}
    for name, value in fields.items():
        if isinstance(value, (list, dict)):
            value = value.copy()
        copies[name] = value
    return copies


def read_state(state: Any) -> SavedState:
    """Return the state that a user has loaded, or raise an error that says what is wrong with it."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes the dict that a loader's state_dict() returned, not {brief(state)}")
    if not _is_ours(state):
        raise ValueError(f"this is not the state of a safeloader loader: {_what_it_is(state)}")
    version = state.get("version")
    if _is_count(version) and state["version"] > VERSION:
        raise ValueError(f"this loader state has version {version}, and this safeloader reads {VERSION}: upgrade it")
    for name, is_valid in _RULES.items():
        if name not in state:
            raise ValueError(f"this loader state is damaged: it has no {name!r}")
        if not is_valid(state[name]):
            raise ValueError(f"this loader state is damaged: its {name!r} is {brief(state[name])}")
    fields = {field.name: state[field.name] for field in dataclasses.fields(SavedState)}
    saved = SavedState(**_copied(fields))
    if any(place >= saved.batches for place in saved.owed):
        raise ValueError(f"this loader state is damaged: it owes batches beyond its {saved.batches:,}")
    return saved


def _is_ours(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == FORMAT


def _what_it_is(state: Mapping[Any, Any]) -> str:
    """Return a description of a dict that is no state of ours, with the fix where that is known."""
    for key, value in state.items():
        if _is_ours(value):
            return f"it holds one, so pass checkpoint[{brief(key)}]"
    if "_snapshot" in state or "_num_yielded" in state:
        return "it is that of torchdata's StatefulDataLoader, which only that class can load"
    if not state:
        return "the dict is empty"
    return f"its keys are {brief(list(state))}"


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_optional_count(value: Any) -> bool:
    return value is None or _is_count(value)


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _is_packed(value: Any) -> bool:
    with may_fail():  # The user's file may hold anything.
        unpack(value)
        return True
    return False


def _is_stream(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None
    if "problem" in value:
        return True
    with may_fail():  # The user's file may hold anything.
        positions = value["positions"]
        for samples, samples_at_state, states in positions:
            if not (_is_count(samples) and _is_count(samples_at_state) and _is_packed(states)):
                return False
        has_each_worker = len(positions) == max(value["workers"], 1) and value["next_worker"] in range(len(positions))
        return has_each_worker and type(value["epoch"]) in (int, type(None)) and type(value["layout"]) in (tuple, list)
    return False


def _dict_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


_RULES: dict[str, Callable[[Any], bool]] = {
    "version": lambda value: _is_count(value) and value == VERSION,
    "epoch": lambda value: type(value) is int,
    "in_epoch": _is_flag,
    "is_counted": _is_flag,
    "batches": _is_count,
    "owed": lambda value: type(value) is list and all(map(_is_count, value)),
    "checksum": _is_count,
    "seen": _is_count,
    "left_out": _dict_of(_is_count),
    "rank": _is_count,
    "ranks": _is_count,
    "dataset_length": _is_optional_count,
    "batch_size": _is_optional_count,
    "length": _is_optional_count,
    "generators": _dict_of(_is_packed),
    "generators_at_first_draw": _dict_of(_is_packed),
    "seeds": _dict_of(_is_count),
    "sampler_epochs": _dict_of(lambda value: type(value) is int),
    "sampler_epochs_at_first_draw": _dict_of(lambda value: type(value) is int),
    "sampler_at_start": _is_packed,
    "sampler_later": _is_packed,
    "sampler_later_place": _is_count,
    "sampler_later_checksum": _is_count,
    "sampler_keeps_place": lambda value: value is None or _is_flag(value),
    "stream": _is_stream,
}
