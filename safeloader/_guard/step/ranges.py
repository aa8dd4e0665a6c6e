"""`out-of-range`: which sample holds the value that a table or a loss has refused, if the fault is a sample's."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..._core.datasets import without_subsets
from ..._core.findings import Finding, amend
from ..._core.history import Batch, Field
from ..._core.text import brief, count
from . import lengths
from .holders import Holder, holder_of, values_of
from .limits import Limit, Use
from .matching import Place
from .naming import about, are_few, name_of_field

_COMMON = 0.02  # a value that this share of the samples so far has is no slip
_MOST_LABELS = 100_000


def out_of_range(use: Use, place: Place | None, layer: str, subject: str) -> Finding | None:
    """None if no value is known to be out of range."""
    limit, values = use.limit if use.limit.size is not None else _from_earlier_batches(use, place), use.values
    if limit is None or not (bad := limit.breaches(values)).any():
        return None
    value = values[bad][0].item()
    value = int(value) if float(value).is_integer() else value
    allowed = _allowed(limit, subject, known=use.limit.size is not None)
    base = Finding("out-of-range", layer=layer, action="raised", expected=_range(limit), got=None)
    is_a_lookup = limit.kind == "rows" or limit.wraps
    if is_a_lookup and limit.size is not None and (first := _first_position(values)) >= 0:
        allowed = f"{subject} has {limit.size:,} rows" + f", and its positions begin at {first}" * bool(first)
        return lengths.too_long(base, place, int(values.max()) + 1 - first, limit.size - first, allowed)
    if place is None:
        return amend(base, problem=f"{subject} is given the value {value}, but {_allowed(limit, 'it', True)}")
    batch, holder = place.batch, holder_of(place.batch, limit, values, value)
    field = holder.field and name_of_field(batch, holder.field)
    base = amend(base, field=field)
    if cause := _no_samples_fault(batch, holder, limit, value):
        problem = f"{cause[0]}, but {allowed}; no one sample is at fault"
        return about(amend(base, problem=problem, help=(cause[1],), blame="nothing"), place)
    advice = (_advice(limit, value),)
    if not holder.entries or not _stands_out(batch, holder.entries, limit, value):
        holders = f"{len(holder.entries)} of its {count(batch.size or 1, 'sample')}" if holder.entries else None
        details: tuple[str, ...] = (
            (f"it is in {holders}, and so early in the run it may be a proper value and no slip",) if holders else ()
        )
        problem = f"this batch has a value such as {value}, but {allowed}"
        return about(amend(base, problem=problem, details=details, help=advice), place)
    where = f"it is at position {', '.join(map(str, holder.position))} of that field" if holder.position else None
    changed = "the loop computes that value from this field" if holder.is_computed else None
    details = tuple(filter(None, (where, changed)))
    finding = amend(base, problem=f"has the value {value}, but {allowed}", details=details, help=advice)
    return about(finding, place, holder.entries)


def _range(limit: Limit) -> str:
    return "0..1" if limit.kind == "probability" else f"0..{(limit.size or 1) - 1}"


def _allowed(limit: Limit, subject: str, known: bool) -> str:
    if not known:
        return f"{subject} refuses it, and earlier batches had only {_range(limit)}"
    if limit.kind == "probability":
        return f"a target of {subject} must be from 0 to 1"
    return f"{subject} has {limit.size:,} {limit.kind}" + (f" ({_range(limit)})" if limit.kind == "classes" else "")


def _advice(limit: Limit, value: Any) -> str:
    if limit.kind == "probability":
        return "scale or clamp the targets to 0..1; a mask that was read from an image holds 0 and 255"
    if limit.kind == "rows" and value < 0:
        return "map a missing or unknown id to a row of its own; -100 belongs in the labels, not in the input"
    if limit.kind == "rows":
        return "if tokens or ids were added to the vocabulary, enlarge the embedding"
    if value < 0 or value == 255:
        return f"correct the label, or if {value} means unlabelled, pass ignore_index={value} to the loss"
    return f"correct the label, or if it is a class, give the head {value + 1} outputs; labels count from 0, not 1"


def _first_position(values: torch.Tensor) -> int:
    """Where a row that counts upwards to the greatest value begins. -1 if there is none, and these are no positions."""
    for lines in (values.reshape(-1, values.shape[-1]), values.reshape(len(values), -1).T):
        counting = lines[(lines.diff() == 1).all(1) & (lines[:, 0] <= 2) & (lines[:, -1] == values.max())]
        if lines.shape[1] > 7 and len(counting):
            return int(counting[0, 0])
    return -1


def _from_earlier_batches(use: Use, place: Place | None) -> Limit | None:
    if place is None or place.batch.samples is None:
        return None
    for field in place.batch.fields:
        values = values_of(field)
        if values is not None and values.max() == use.values.max() and values.min() == use.values.min():
            same = (each for batch in place.batch.earlier() for each in batch.fields if each.path == field.path)
            tops = [int(seen.max()) for each in same if (seen := values_of(each)) is not None]
            return use.limit._replace(size=max(tops) + 1) if tops else None
    return None


def _no_samples_fault(batch: Batch, holder: Holder, limit: Limit, value: Any) -> tuple[str, str] | None:
    """What is at fault in its place, and the advice."""
    assert batch.samples is not None
    kept = None if holder.field is None else values_of(holder.field)
    is_whole = holder.field is not None and kept is not None and kept.shape == holder.field.shape
    if kept is not None and is_whole and lengths.is_padding(batch, limit.breaches(kept), kept == value):
        who = "the samples are padded" if batch.stacked else "collate_fn pads"
        if limit.kind == "classes":
            return f"{who} with {value}", f"pad the labels with {limit.ignored}, or pass ignore_index={value}"
        return f"{who} with {value}", "enlarge the embedding to hold the pad id, or pad with an id that it has"
    if limit.kind != "classes" or limit.size is None:
        return None
    dataset = without_subsets(batch.samples.loader.dataset())
    classes = getattr(dataset, "__dict__", {}).get("classes")
    if isinstance(classes, (list, tuple)) and limit.size <= value < len(classes):
        if hidden := [name for name in classes if str(name).startswith((".", "__"))]:
            return (
                f"the hidden folder {brief(hidden[0])} counts as a class, which makes {len(classes)}",
                "move that folder out of the dataset's root; it also shifts the numbers of the classes after it",
            )
        return f"the dataset has {len(classes)} classes", f"give the head {len(classes)} outputs"
    labels = _labels_of(dataset, holder.field if batch.stacked else None)
    if labels is not None and (labels == value).sum() >= max(3, int(labels.unique(return_counts=True)[1].median()) / 4):
        low, high = int(labels.min()), int(labels.max())
        advice = f"give the head {high + 1} outputs" if value > 0 and value != 255 else _advice(limit, value)
        advice = "labels count from 0, so subtract 1" if (low, high) == (1, limit.size) else advice
        return (
            f"the dataset's labels run from {low} to {high}, and {int((labels == value).sum()):,} are {value}",
            advice,
        )
    return None


def _labels_of(dataset: Any, field: Field | None) -> torch.Tensor | None:
    """All the labels, where the dataset holds them ready."""
    held = getattr(dataset, "__dict__", {})
    labels = next((held[name] for name in ("targets", "labels", "y") if name in held), None)
    if type(dataset) is TensorDataset and field is not None:
        labels = dataset.tensors[field.path[0]]
    if type(labels) is list and all(type(label) is int for label in itertools.islice(labels, _MOST_LABELS)):
        labels = np.array(labels[:_MOST_LABELS])
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i":
        labels = torch.tensor(labels)
    return labels.cpu() if isinstance(labels, torch.Tensor) and labels.dim() == 1 and len(labels) else None


def _stands_out(batch: Batch, entries: list[int], limit: Limit, value: Any) -> bool:
    """The first label past the head's last may be a class that has just come up for the first time."""
    assert batch.samples is not None
    seen = (batch.samples.number + 1) * (batch.size or 1)
    if not are_few(batch, entries) or (len(entries) > max(1, _COMMON * seen) and not batch.samples.epoch):
        return False
    if limit.kind != "classes" or limit.size is None or not limit.size <= value < 2 * limit.size:
        return True
    dataset = without_subsets(batch.samples.loader.dataset())
    is_rare = isinstance(dataset, TensorDataset) or _labels_of(dataset, None) is not None  # or it would be a class
    return is_rare or batch.samples.epoch > 0 or (batch.shuffled and seen > 4 * len(entries) * (limit.size + 1))
