"""The summary of a field: its type, the range of its values, its channels, and where any NaN is.

Messages, pictures and reports all describe a field by this one summary. It reads every value, so it is made after a
failure, for the first few batches, or when the user asks. It holds a few of the user's values, and none of the arrays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .arrays import as_numpy, without_masked
from .fields import Children, FieldPath, FieldType, children, family, leaves, type_of
from .user_code import may_fail

MOST_DISTINCT = 8

_MOST_CHANNELS = 16
_COLOUR_CHANNELS = (1, 3, 4)
_MOST_COLUMNS = 512  # A longer axis is rather time than a table's columns.
_MOST_NAMED = 4  # channels or columns in one sentence
_VALUES_PER_GLANCE = 1024

Numbers = np.ndarray[Any, Any]


class Channel(NamedTuple):
    """The finite values of one channel. Its numbers are NaN if it has none."""

    lowest: float
    highest: float
    mean: float
    spread: float


class Places(NamedTuple):
    """How many values of a field are of some kind, such as NaN, and where they lie."""

    count: int  # type: ignore[assignment]  # It hides the method of `tuple`.
    where: str  # such as "in column 13", "at [2, 0:4, :]" or "throughout"
    columns: tuple[int, ...] = ()  # those that hold any, if the field has columns


@dataclasses.dataclass(frozen=True)
class FieldSummary:
    """What a field is and holds. Whatever could not be read is None or empty."""

    type: FieldType

    # These describe the finite values.
    lowest: float | None = None
    highest: float | None = None
    mean: float | None = None
    spread: float | None = None
    distinct: tuple[float, ...] = ()  # in order, if there are at most `MOST_DISTINCT`
    are_whole_numbers: bool = False

    channel_axis: int | None = None
    channels: tuple[Channel, ...] = ()
    nan: Places | None = None
    infinite: Places | None = None

    def __str__(self) -> str:
        return f"{self.type_text}  {self.values_text}".rstrip()

    @property
    def type_text(self) -> str:
        """The dtype and shape, such as "float32[8, 4, 64, 64]"."""
        return str(self.type)

    @property
    def values_text(self) -> str:
        """What stands out in the values, such as "0 to 1; channel 3 is 1 throughout". It may be empty."""
        parts = [self.range_text, *self._constant_channels()]
        if self.nan is not None:
            parts.append(f"{self.nan.count:,} NaN {self.nan.where}".rstrip())
        if self.infinite is not None:
            parts.append(f"{self.infinite.count:,} infinite {self.infinite.where}".rstrip())
        return "; ".join(part for part in parts if part)

    @property
    def range_text(self) -> str:
        """The finite values if they are few, as in "values 0, 1", and else their range, as in "-2.12 to 2.64"."""
        if self.lowest is None or self.highest is None:
            return ""
        if self.type.shape == ():
            return number_text(self.lowest)
        if self.lowest == self.highest:
            return f"all {number_text(self.lowest)}"
        if self.distinct:
            return f"values {_numbers_text(self.distinct)}"
        return f"{number_text(self.lowest)} to {number_text(self.highest)}"

    @property
    def statistics_text(self) -> str:
        """The mean and the spread, by channel if there are a few. It is empty where `range_text` lists the values."""
        if self.distinct or self.mean is None or self.spread is None:
            return ""
        if not 1 < len(self.channels) <= _MOST_NAMED:
            return f"mean {number_text(self.mean)}; spread {number_text(self.spread)}"
        means = _numbers_text([channel.mean for channel in self.channels])
        spreads = _numbers_text([channel.spread for channel in self.channels])
        return f"by channel, mean {means}; spread {spreads}"

    def _constant_channels(self) -> list[str]:
        """Return a phrase for each channel that has one value, where other channels vary."""
        phrases = []
        for number, channel in enumerate(self.channels):
            if channel.lowest == channel.highest:
                phrases.append(f"channel {number} is {number_text(channel.lowest)} throughout")
        if len(phrases) == len(self.channels):
            return []
        if len(phrases) > _MOST_NAMED:
            return [f"{len(phrases)} of {len(self.channels)} channels are constant"]
        return phrases


def number_text(number: float) -> str:
    """Return a whole number in full, and any other with three digits."""
    if isinstance(number, int):
        return str(number)
    if 1000 <= abs(number) < 1e9:
        return f"{number:.0f}"
    return f"{number + 0.0:.3g}"  # Adding zero turns -0.0 into 0.0.


def _numbers_text(numbers: Sequence[float]) -> str:
    return ", ".join(map(number_text, numbers))


def summarize(value: Any, batched: bool = False) -> FieldSummary:
    """Return the summary of one field. It is `batched` if its first axis counts samples.

    A field whose values cannot be read has only its type, as does one on a device that has failed.
    """
    field_type = FieldType(type(value).__name__)
    numbers = None
    with may_fail():  # An image may not decode, and a device may refuse the copy.
        field_type = _type_with_shape(value)
        numbers = numbers_of(value)
    if numbers is None or not numbers.size:
        return FieldSummary(field_type)
    with np.errstate(all="ignore"):
        return _summarize_numbers(field_type, numbers, batched)


def summarize_fields(value: Any, batched: bool = False) -> dict[FieldPath, FieldSummary]:
    """Return the summary of each field of a sample or batch, by its path. A list of texts is one field."""
    summaries = {}
    with may_fail():  # The user's container may raise when it is read.
        for path, leaf in leaves(value, bounded=True, children_of=_children_but_for_texts):
            summaries[path] = summarize(leaf, batched)
    return summaries


def _children_but_for_texts(path: FieldPath, value: Any) -> Children:
    inside = children(value)
    is_a_list = bool(path) and family(value) == "sequence"
    if is_a_list and inside and all(isinstance(item, str) for item in inside.values()):
        return None
    return inside


def _is_of_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "shape")


def _type_with_shape(value: Any) -> FieldType:
    if _is_of_pandas(value):
        return FieldType(type(value).__name__, value.shape)
    return type_of(value)


def numbers_of(value: Any) -> Numbers | None:
    """Return the numbers of a field, or None if it has none, or if reading them could cost or change too much."""
    value = without_masked(value)
    if isinstance(value, torch.Tensor):
        # A sparse tensor may be huge when dense. A sharded one, like any with its own dispatch, may wait for others.
        has_own_dispatch = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if has_own_dispatch or value.layout is not torch.strided:
            return None
        return as_numpy(value)
    if type_of(value).kind in ("ndarray", "number", "numbers", "image") or _is_of_pandas(value):
        return as_numpy(value)
    return None


def channel_axis_of(shape: Sequence[int]) -> int | None:
    """Return the axis of one sample's field that looks like its channels, or None if the shape does not show one."""
    if len(shape) < 3:
        return None
    last = len(shape) - 1
    if shape[0] in _COLOUR_CHANNELS:
        return 0
    if shape[last] in _COLOUR_CHANNELS:
        return last
    if len(shape) == 4 and shape[1] in _COLOUR_CHANNELS:  # the frames of a video
        return 1
    if len(shape) == 3 and shape[0] <= _MOST_CHANNELS and shape[0] < min(shape[1:]):
        return 0
    return None


def _channel_axis(shape: Sequence[int], batched: bool) -> int | None:
    first_axis = int(batched)
    axis = channel_axis_of(shape[first_axis:])
    if axis is None:
        return None
    return first_axis + axis


def _summarize_numbers(field_type: FieldType, numbers: Numbers, batched: bool) -> FieldSummary:
    channel_axis = _channel_axis(numbers.shape, batched)
    summary = FieldSummary(field_type, channel_axis=channel_axis)
    finite = _finite_values(numbers)
    if finite.size < numbers.size:
        nan = places_of(np.isnan(numbers), batched)
        infinite = places_of(np.isinf(numbers), batched)
        summary = dataclasses.replace(summary, nan=nan, infinite=infinite)
    if not finite.size or numbers.dtype.kind == "c":
        return summary

    channels: tuple[Channel, ...] = ()
    if channel_axis is not None:
        channels = tuple(_statistics(_finite_values(each)) for each in np.moveaxis(numbers, channel_axis, 0))
    overall = _statistics(finite)
    return dataclasses.replace(
        summary,
        lowest=overall.lowest,
        highest=overall.highest,
        mean=overall.mean,
        spread=overall.spread,
        distinct=_distinct_values(finite),
        are_whole_numbers=finite.dtype.kind != "f" or bool((finite == np.rint(finite)).all()),
        channels=channels,
    )


def _finite_values(numbers: Numbers) -> Numbers:
    if numbers.dtype.kind == "b":
        return numbers.astype(np.uint8)
    if numbers.dtype.kind not in "fc":
        return numbers
    is_finite = np.isfinite(numbers)
    if is_finite.all():
        return numbers
    return numbers[is_finite]


def _statistics(finite: Numbers) -> Channel:
    if not finite.size:
        return Channel(np.nan, np.nan, np.nan, np.nan)
    mean = float(finite.mean(dtype=np.float64))
    spread = float(finite.std(dtype=np.float64))
    return Channel(finite.min().item(), finite.max().item(), mean, spread)


def _distinct_values(finite: Numbers) -> tuple[float, ...]:
    """Return the distinct values if they are few. A glance at some of them usually saves sorting them all."""
    stride = max(finite.size // _VALUES_PER_GLANCE, 1)
    if len(np.unique(finite.flat[::stride])) > MOST_DISTINCT:
        return ()
    distinct = np.unique(finite)
    if len(distinct) > MOST_DISTINCT:
        return ()
    return tuple(distinct.tolist())


def places_of(is_marked: Numbers, batched: bool = False) -> Places | None:
    """Return where the marked values lie: in a few columns or channels, or else in the least box around them."""
    count = int(is_marked.sum())
    if not count:
        return None
    if not is_marked.ndim:
        return Places(count, "")
    sample_shape = is_marked.shape[int(batched) :]
    has_columns = len(sample_shape) in (1, 2) and 1 < sample_shape[-1] <= _MOST_COLUMNS
    channel_axis = _channel_axis(is_marked.shape, batched)

    positions = [_marked_positions(is_marked, axis) for axis in range(is_marked.ndim)]
    columns: tuple[int, ...] = ()
    if has_columns:
        columns = tuple(positions[-1].tolist())
    if count == is_marked.size:
        return Places(count, "throughout", columns)

    if has_columns and _are_few(positions[-1], is_marked.shape[-1]):
        return Places(count, _in_text("column", positions[-1]), columns)
    if channel_axis is not None and _are_few(positions[channel_axis], is_marked.shape[channel_axis]):
        return Places(count, _in_text("channel", positions[channel_axis]), columns)
    slices = [_slice_text(marked, size) for marked, size in zip(positions, is_marked.shape)]
    if set(slices) == {":"}:
        return Places(count, "here and there", columns)
    return Places(count, f"at [{', '.join(slices)}]", columns)


def _marked_positions(is_marked: Numbers, axis: int) -> Numbers:
    other_axes = tuple(other for other in range(is_marked.ndim) if other != axis)
    return np.flatnonzero(is_marked.any(axis=other_axes))


def _are_few(positions: Numbers, size: int) -> bool:
    return len(positions) <= _MOST_NAMED and len(positions) < size


def _in_text(noun: str, positions: Numbers) -> str:
    if len(positions) == 1:
        return f"in {noun} {positions[0]}"
    return f"in {noun}s {', '.join(map(str, positions))}"


def _slice_text(positions: Numbers, size: int) -> str:
    first = positions[0]
    last = positions[-1]
    if first == 0 and last == size - 1:
        return ":"
    if first == last:
        return str(first)
    return f"{first}:{last + 1}"
