"""`out-of-range`: which field and sample hold the value that a table or a loss has refused, if a sample is at fault."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field
from ..._core.sketch import extremes_of_rows, sketch_of
from ..._core.text import brief, count
from ..._core.unwrap import without_subsets
from . import lengths
from .limits import Limit, LimitedInput
from .matching import map_rows
from .naming import LayerName, about, name_of_field
from .rows import find_samples, has_samples_first, own_rows, stand_out

_COMMON = 0.02  # a value that this share of the samples so far has is no slip
_MOST_LABELS = 100_000
_WHITE = 255
_OF_A_MASK = "if 255 is the mask's white, divide it by 255 with //; if it means unlabelled, pass ignore_index=255"
_FEWEST_POSITIONS = 8  # fewer ids may count upwards by chance
_HIGHEST_FIRST_POSITION = 2  # some models keep the first rows for padding


class _Holder(NamedTuple):
    """The field of the batch that a refused value has come from, and the samples in it, as far as they are known."""

    field: Field | None = None
    entries: list[int] | None = None
    position: list[int] | None = None  # of the value in its sample's field
    is_computed: bool = False  # the loop has made the value from another one of this field


class _GeneralFault(NamedTuple):
    """What is at fault where no one sample is, such as the padding or the size of the head."""

    problem: str
    advice: str


def range_finding(refused: LimitedInput, batch: Batch | None, name: LayerName) -> Finding | None:
    """Return the finding of values that the layer with this name refuses, or None if none is known to be outside."""
    limit = _limit_with_a_size(refused, batch)
    if limit is None:
        return None
    bad = limit.breaches(refused.values)
    if not bad.any():
        return None
    value = refused.values[bad][0].item()
    if float(value).is_integer():
        value = int(value)

    finding = Finding("out-of-range", layer=name.layer, action="raised", expected=_range(limit))
    of_a_length = _too_many_positions(finding, limit, refused.values, batch, name.spoken)
    if of_a_length is not None:
        return of_a_length
    if batch is None:
        return amend(finding, problem=f"{name.spoken} is given the value {value}, but {_allowed(limit, 'it')}")
    if refused.limit.size is None:
        allowed = f"{name.spoken} refuses it, and earlier batches had only {_range(limit)}"
    else:
        allowed = _allowed(limit, name.spoken)
    return _with_blame(finding, batch, LimitedInput(limit, refused.values), value, allowed)


def _with_blame(finding: Finding, batch: Batch, refused: LimitedInput, value: float, allowed: str) -> Finding:
    """Return the finding with what is to blame for `value`: something general, a few samples, or just this batch."""
    limit = refused.limit
    holder = _find_holder(batch, refused, value)
    if holder.field is not None:
        finding = amend(finding, field=name_of_field(batch, holder.field))

    general = _fault_of_padding(batch, holder.field, limit, value)
    if general is None:
        general = _fault_of_the_classes(batch, holder.field, limit, value)
    if general is not None:
        problem = f"{general.problem}, but {allowed}; no one sample is at fault"
        return about(amend(finding, problem=problem, help=(general.advice,), blame="nothing"), batch)

    finding = amend(finding, help=(_advice(limit, value),))
    may_count_from_one = _may_count_from_one(batch, holder.field, refused)
    if may_count_from_one:
        finding = amend(finding, help=(_advice_on_counting(limit),))
    elif limit.kind == "classes" and set(refused.values.unique().tolist()) == {0, _WHITE}:
        finding = amend(finding, help=(_OF_A_MASK,))
    is_systematic = may_count_from_one and _has_every_number_but_zero(batch, holder.field, refused)
    if holder.entries and not is_systematic and _is_a_slip(batch, holder.entries, limit, value):
        if holder.position:
            finding = with_detail(finding, f"it is at position {', '.join(map(str, holder.position))} of that field")
        if holder.is_computed:
            finding = with_detail(finding, "the loop computes that value from this field")
        return about(amend(finding, problem=f"has the value {value}, but {allowed}"), batch, holder.entries)

    if batch.sample_count > 2 and len(holder.entries or ()) == batch.sample_count:
        problem = f"every sample of this batch has a value out of range, such as {value}: {allowed}"
        return about(amend(finding, problem=problem, blame="nothing"), batch)
    if is_systematic and len(holder.entries or ()) > 1:
        problem = f"the values so far run from 1 to {value}, but {allowed}; no one sample is at fault"
        return about(amend(finding, problem=problem, blame="nothing"), batch)
    if may_count_from_one:
        finding = with_detail(finding, f"no value so far is 0, and the largest is {value}")
    if _is_made_by_the_loop(holder, limit):
        advice = "that field's own values are all in range, so check what the loop subtracts, adds or maps them to"
        finding = amend(finding, help=(advice,))
    if holder.entries:
        share = f"{len(holder.entries)} of the batch's {count(batch.sample_count, 'sample')}"
        finding = with_detail(
            finding, f"values out of range are in {share}; they may be usual in this data, so none is named"
        )
    return about(amend(finding, problem=f"this batch has the value {value}, but {allowed}"), batch)


def _is_made_by_the_loop(holder: _Holder, limit: Limit) -> bool:
    """Return True if the refused value is computed from a field that the layer would have taken as it was."""
    if not holder.is_computed or holder.field is None:
        return False
    kept = kept_values(holder.field)
    return kept is not None and not limit.breaches(kept).any()


def _values_so_far(batch: Batch, field: Field | None, refused: LimitedInput) -> Tensor:
    """Return the refused labels or ids and those of the earlier batches, without any that the loss ignores."""
    seen = [refused.values]
    if field is not None:
        seen += earlier_values(batch, field)
    values = torch.cat([each.flatten().long() for each in seen])
    if refused.limit.ignored is None:
        return values
    return values[values != refused.limit.ignored]


def _may_count_from_one(batch: Batch, field: Field | None, refused: LimitedInput) -> bool:
    """Return True if all the labels or ids so far lie from 1 to the number of classes or rows."""
    if refused.limit.kind == "probability":
        return False
    if refused.limit.kind == "classes":
        dataset = without_subsets(batch.known_samples.loader.dataset())
        labels = _all_labels(dataset, field if batch.stacked else None)
        if labels is not None and (labels == 0).any():
            return False
    values = _values_so_far(batch, field, refused)
    return int(values.min()) >= 1 and int(values.max()) == refused.limit.size


def _has_every_number_but_zero(batch: Batch, field: Field | None, refused: LimitedInput) -> bool:
    """Return True if each sample has one number, all from 1 on have come up, and the refused one is not rare."""
    if refused.values.numel() != batch.sample_count:
        return False
    numbers, counts = _values_so_far(batch, field, refused).unique(return_counts=True)
    return len(numbers) == refused.limit.size and int(counts[-1]) >= int(counts.median()) / 4


def _advice_on_counting(limit: Limit) -> str:
    assert limit.size is not None
    if limit.kind == "classes":
        return f"if the labels count from 1, subtract 1; if 0 is a class too, give the head {limit.size + 1} outputs"
    return (
        f"if the ids count from 1, subtract 1; if 0 is an id or the padding, enlarge the table to {limit.size + 1} rows"
    )


def _range(limit: Limit) -> str:
    if limit.kind == "probability":
        return "0..1"
    return f"0..{(limit.size or 1) - 1}"


def _allowed(limit: Limit, subject: str) -> str:
    """Return a clause that says what `subject` allows."""
    if limit.kind == "probability":
        return f"a target of {subject} must be from 0 to 1"
    if limit.kind == "classes" and limit.size == 1:
        return f"{subject} has only 1 class"
    if limit.kind == "classes":
        return f"{subject} has {limit.size:,} classes ({_range(limit)})"
    return f"{subject} has {limit.size:,} rows"


def _advice(limit: Limit, value: float) -> str:
    if limit.kind == "probability":
        return "scale or clamp the targets to 0..1; a mask that was read from an image holds 0 and 255"
    if limit.kind == "rows" and value < 0:
        return "map a missing or unknown id to a row of its own; -100 belongs in the labels, not in the input"
    if limit.kind == "rows":
        return "if tokens or ids were added to the vocabulary, enlarge the embedding"
    if value < 0 or value == 255:
        return f"correct the label, or if {value} means unlabelled, pass ignore_index={value} to the loss"
    return f"correct the label, or if it is a class, give the head {value + 1} outputs; labels count from 0, not 1"


def kept_values(field: Field) -> Tensor | None:
    """Return all the values of a field, or else the extremes of each row, if the history has them on the CPU."""
    values = field.extremes
    if field.sketch is not None and field.sketch.is_whole:
        values = field.sketch.values
    if values is None or not values.is_cpu or not values.numel():
        return None
    return values


def earlier_values(batch: Batch, field: Field) -> list[Tensor]:
    """Return the `kept_values` of the same field in the earlier batches."""
    earlier = map(kept_values, batch.earlier_fields(field.path))
    return [values for values in earlier if values is not None]


def _limit_with_a_size(refused: LimitedInput, batch: Batch | None) -> Limit | None:
    """Return the op's limit. If its error gives no size, take the range that the same field had in earlier batches."""
    if refused.limit.size is not None:
        return refused.limit
    if batch is None or batch.samples is None:
        return None
    for field in batch.fields:
        values = kept_values(field)
        if values is None or values.max() != refused.values.max() or values.min() != refused.values.min():
            continue
        highest = [int(each.max()) for each in earlier_values(batch, field)]
        if not highest:
            return None
        return refused.limit._replace(size=max(highest) + 1)
    return None


def _too_many_positions(
    finding: Finding, limit: Limit, values: Tensor, batch: Batch | None, subject: str
) -> Finding | None:
    """Return the finding of a sequence that is too long, if the values are positions in a table of them."""
    is_a_lookup = limit.kind == "rows" or limit.wraps
    if not is_a_lookup or limit.size is None:
        return None
    first = _first_position(values)
    if first is None or first < 0:
        return None
    allowed = f"{subject} has {limit.size:,} rows"
    if first:
        allowed += f", and its positions begin at {first}"
    return lengths.too_long(finding, batch, int(values.max()) + 1 - first, limit.size - first, allowed)


def _first_position(values: Tensor) -> int | None:
    """Return where a line that counts upwards to the greatest value begins, or None if these are no positions."""
    along_the_last_axis = values.reshape(-1, values.shape[-1])
    along_the_first_axis = values.reshape(len(values), -1).T
    for lines in (along_the_last_axis, along_the_first_axis):
        counts_upwards = (lines.diff() == 1).all(1)
        spans_the_range = (lines[:, 0] <= _HIGHEST_FIRST_POSITION) & (lines[:, -1] == values.max())
        positions = lines[counts_upwards & spans_the_range]
        if lines.shape[1] >= _FEWEST_POSITIONS and len(positions):
            return int(positions[0, 0])
    return None


# Which field and samples hold the value


def _find_holder(batch: Batch, refused: LimitedInput, value: float) -> _Holder:
    """Return what holds `value`, which is the first of the refused values that is out of range."""
    limit, given = refused
    holding = {}
    for field in batch.fields:
        kept = kept_values(field)
        if kept is not None and (kept.double() == value).any() and _may_feed(field, refused):
            holding[field] = kept.double()

    listed = [field for field in holding if field.single is not None]
    if len({name_of_field(batch, field) for field in listed}) == 1:
        rows = [field.own_row for field in listed if field.own_row is not None]
        return _Holder(listed[0], find_samples(own_rows(batch), rows))

    sources = [field for field, kept in holding.items() if _has_all_the_values(field, kept, refused)]
    if not sources:
        return _holder_of_a_computed_value(batch, refused)

    def remoteness(field: Field) -> tuple[bool, int]:
        return not _are_the_same_values(holding[field], given), int(limit.breaches(holding[field]).sum())

    field = min(sources, key=remoteness)
    kept = holding[field]
    # Only the refused values count, since the loop may have remapped the field's others that are out of range.
    bad = torch.isin(kept, given[limit.breaches(given)].double())
    is_one_column = kept.dim() == 2 and kept.shape == field.shape and given.numel() == len(kept)
    if is_one_column:
        columns = torch.tensor([_are_the_same_values(column, given) for column in kept.T], device="cpu")
        if not columns.any():
            return _Holder(field)
        bad &= columns
    return _Holder(field, find_samples(own_rows(batch), bad), _position_in_its_sample(batch, field, bad))


def _may_feed(field: Field, refused: LimitedInput) -> bool:
    """Return False for a field of floats, unless the op takes floats or the loop may have cast the whole field."""
    is_float = field.sketch is not None and field.sketch.dtype.is_floating_point
    return not is_float or refused.limit.kind == "probability" or field.shape.numel() == refused.values.numel()


def _has_all_the_values(field: Field, kept: Tensor, refused: LimitedInput) -> bool:
    """Return True if all that the op was given may have come from this field."""
    if field.extremes is not None:  # then only its size can be compared
        return field.shape.numel() == refused.values.numel()
    distinct = refused.values.unique().double()
    if refused.limit.ignored is not None:
        distinct = distinct[distinct != refused.limit.ignored]
    missing = int((~torch.isin(distinct, kept)).sum())
    lacks_only_a_start_token = missing == 1 and len(distinct) > 8 and kept.numel() == refused.values.numel()
    return missing == 0 or lacks_only_a_start_token


def _are_the_same_values(kept: Tensor, given: Tensor) -> bool:
    """Return True if they hold the same values, in whatever order the loop has put them."""
    return torch.equal(kept.flatten().sort().values, given.flatten().double().sort().values)


def _position_in_its_sample(batch: Batch, field: Field, bad: Tensor) -> list[int] | None:
    """Return where the first bad value lies in its sample's field, if the mask covers the whole field."""
    if bad.shape != field.shape:
        return None
    if batch.size is None:
        return bad.nonzero()[0].tolist()
    if has_samples_first(batch, bad.shape):
        return bad.nonzero()[0, 1:].tolist()
    return None


def _holder_of_a_computed_value(batch: Batch, refused: LimitedInput) -> _Holder:
    """Return the holder of a value that the record lacks. One that the loop draws at random has none."""
    limit, values = refused
    for field in batch.fields:
        if field.shape.numel() != values.numel() or not field.shape:
            continue
        kept = kept_values(field)
        if kept is None:  # too large to be kept, as a mask of floats is
            entries = find_samples(map_rows(batch, [sketch_of(values)]), limit.breaches(values))
            if entries:
                return _Holder(field, entries)
            continue
        given = values.reshape(field.shape)
        if field.extremes is not None:
            given = extremes_of_rows(given)
        if _is_computed_from(kept, given):
            return _Holder(field, find_samples(own_rows(batch), limit.breaches(given)), is_computed=True)
    return _Holder()


def _is_computed_from(kept: Tensor, given: Tensor) -> bool:
    """Return True if each given value follows from the kept one in its position, by a shift or by a table."""
    pairs = torch.stack([kept.flatten().double(), given.flatten().double()], 1).unique(dim=0)
    if len(pairs) < 2:
        return False
    is_shifted = len(pairs.diff().unique()) == 1
    is_mapped = len(pairs) == len(kept.unique()) and 2 * len(pairs) <= kept.numel()
    return is_shifted or is_mapped


# Whether those samples are at fault


def _fault_of_padding(batch: Batch, field: Field | None, limit: Limit, value: float) -> _GeneralFault | None:
    """Return the fault if `value` is what the field is padded with."""
    if field is None:
        return None
    kept = kept_values(field)
    if kept is None or kept.shape != field.shape or not lengths.is_padding(batch, limit.breaches(kept), kept == value):
        return None
    problem = f"the samples are padded with {value}" if batch.stacked else f"collate_fn pads with {value}"
    if limit.kind == "classes":
        return _GeneralFault(problem, f"pad the labels with {limit.ignored}, or pass ignore_index={value}")
    return _GeneralFault(problem, "enlarge the embedding to hold the pad id, or pad with an id that it has")


def _fault_of_the_classes(batch: Batch, field: Field | None, limit: Limit, value: float) -> _GeneralFault | None:
    """Return the fault if the dataset shows `value` to be a proper class: by its list of them, or by its labels."""
    if limit.kind != "classes" or limit.size is None:
        return None
    dataset = without_subsets(batch.known_samples.loader.dataset())
    classes = getattr(dataset, "__dict__", {}).get("classes")
    if isinstance(classes, (list, tuple)) and limit.size <= value < len(classes):
        hidden = [name for name in classes if str(name).startswith((".", "__"))]
        if hidden:
            return _GeneralFault(
                f"the hidden folder {brief(hidden[0])} counts as a class, which makes {len(classes)}",
                "move that folder out of the dataset's root; it also shifts the numbers of the classes after it",
            )
        return _GeneralFault(f"the dataset has {len(classes)} classes", f"give the head {len(classes)} outputs")
    labels = _all_labels(dataset, field if batch.stacked else None)
    if labels is None:
        return None
    return _fault_of_a_common_label(labels, limit, value)


def _fault_of_a_common_label(labels: Tensor, limit: Limit, value: float) -> _GeneralFault | None:
    """Return the fault if about as many of the dataset's labels are `value` as are any other class."""
    holders = int((labels == value).sum())
    _, class_sizes = labels.unique(return_counts=True)
    if holders < max(3, int(class_sizes.median()) / 4):
        return None
    low = int(labels.min())
    high = int(labels.max())
    if low == 1 and high == limit.size:
        advice = "labels count from 0, so subtract 1"
    elif value > 0 and value != 255:
        advice = f"give the head {high + 1} outputs"
    else:
        advice = _advice(limit, value)
    return _GeneralFault(f"the dataset's labels run from {low} to {high}, and {holders:,} are {value}", advice)


def _all_labels(dataset: Any, field: Field | None) -> Tensor | None:
    """Return the labels of the whole dataset, if it holds them ready. `field` says which tensor of a few they are."""
    attributes = getattr(dataset, "__dict__", {})
    labels = next((attributes[name] for name in ("targets", "labels", "y") if name in attributes), None)
    if type(dataset) is TensorDataset and field is not None:
        labels = dataset.tensors[field.path[0]]
    if type(labels) is list and all(type(label) is int for label in itertools.islice(labels, _MOST_LABELS)):
        labels = np.array(labels[:_MOST_LABELS])
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i":
        labels = torch.tensor(labels)
    if not isinstance(labels, Tensor) or labels.dim() != 1 or not len(labels):
        return None
    return labels.cpu()


def _is_a_slip(batch: Batch, entries: list[int], limit: Limit, value: float) -> bool:
    """Return True if `value` is rare enough to be a mistake in these samples, and not a value that the data has."""
    if not stand_out(batch, entries):
        return False
    samples = batch.known_samples
    if samples.epoch > 0:  # a whole epoch has gone well
        return True
    seen = (samples.number + 1) * batch.sample_count
    if len(entries) > max(1, _COMMON * seen):
        return False
    if limit.kind != "classes" or limit.size is None or not limit.size <= value < 2 * limit.size:
        return True

    # A label just past the head's last may be a class that has come up for the first time.
    dataset = without_subsets(samples.loader.dataset())
    if isinstance(dataset, TensorDataset) or _all_labels(dataset, None) is not None:
        return True  # as a class it would have shown among all the labels
    return batch.shuffled and seen > 4 * len(entries) * (limit.size + 1)
