"""`step`: what the batch and the traceback show about any other exception. Each cause is one function in `CAUSES`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._core.fields import dtype_name
from ..._core.findings import Finding, amend
from ..._core.text import count
from . import lengths, listed
from .limits import frames_of
from .matching import Place
from .naming import about, are_few, entries_in, name_of_field

_DTYPES = {"float64": r"\b[dD]ouble|float64", "uint8": r"\bByte|unsigned char|uint8", "int32": r"\bInt\b"}


class Failure(NamedTuple):
    error: BaseException
    place: Place
    base: Finding
    subject: str
    arguments: Sequence[Any]  # of the outermost module's call


def _short_batch(failure: Failure) -> Finding | None:
    batch, text = failure.place.batch, str(failure.error)
    usual, size = max((each.size or 0 for each in batch.earlier()), default=0), batch.size or 1
    is_norm = "more than 1 value per channel" in text and size == 1
    numbers = set(map(int, re.findall(r"\d+", text)))
    is_shape = bool(re.search("size|shape|dimension", text, re.IGNORECASE)) and (size == 1 or {size, usual} & numbers)
    if not is_norm and not (size < usual and is_shape):
        return None
    others = f", where the others have {usual}" if size < usual else ""
    problem = f"{failure.subject} fails on a batch of only {count(size, 'sample')}{others}; no sample is at fault"
    advice = "pass drop_last=True to the loader, or take the batch size from the input, and give squeeze an axis"
    if is_norm:
        advice = "batch norm cannot train on one sample: " + (
            "pass drop_last=True to the loader" if others else "use a larger batch, or GroupNorm"
        )
    return about(amend(failure.base, problem=problem, help=(advice,), blame="nothing"), failure.place)


def _dtype(failure: Failure) -> Finding | None:
    batch, text = failure.place.batch, str(failure.error)
    for field in batch.fields if re.search("type|not implemented for", text) else ():
        name = dtype_name(field.sketch.dtype) if field.sketch else ""
        if re.search(_DTYPES.get(name, "$^"), text):
            where = name_of_field(batch, field) if field.path else None
            problem = f"{where or 'the data'} is {name}, which {failure.subject} refuses; no one sample is at fault"
            advice = _cast_for(name, wants_long="Long" in text)
            finding = amend(failure.base, problem=problem, field=where, help=(advice,), blame="nothing")
            return about(finding, failure.place)
    return None


def _cast_for(dtype: str, wants_long: bool) -> str:
    if wants_long and dtype == "float64":
        return "if its values are whole numbers, cast it in the dataset, with .long()"
    if wants_long:
        return "cast it in the dataset, with .long()"
    if dtype == "float64":
        return "cast it in the dataset, with .float(); NumPy, pandas and Python floats are float64 by default"
    return "cast it in the dataset, with .float()"


def _no_sigmoid(failure: Failure) -> Finding | None:
    scopes = [frame.f_locals for frame, _ in frames_of(failure.error) if frame.f_code.co_name == "binary_cross_entropy"]
    if not scopes or "of input should be between" not in str(failure.error) or scopes[0]["input"].isnan().any():
        return None
    problem = f"{failure.subject} is given predictions outside 0..1; no sample is at fault"
    advice = "use BCEWithLogitsLoss, or end the model with a sigmoid"
    return about(amend(failure.base, problem=problem, help=(advice,), blame="nothing"), failure.place)


def _in_a_loop_over_samples(failure: Failure) -> Finding | None:
    """A detector takes lists of images and targets, and checks them one by one."""
    place = failure.place
    row = listed.failing_row(failure.error, failure.arguments)
    if row is None or row >= len(place.rows) or place.batch.samples is None:
        return None
    if row == 0 and not place.batch.samples.is_not_the_first:  # it may only be the first of many
        return None
    entries = entries_in(place, [row])
    return refused(failure.base, place, failure.subject, entries) if entries else None


def _longer_than_any_before(failure: Failure) -> Finding | None:
    batch, numbers = failure.place.batch, set(map(int, re.findall(r"\d+", str(failure.error))))
    for field in batch.fields if not batch.stacked or batch.size == 1 else ():
        shapes = [each.shape for other in batch.earlier() for each in other.fields if each.path == field.path]
        for axis, length in enumerate(field.shape):
            before = max((shape[axis] for shape in shapes if len(shape) == len(field.shape)), default=0)
            limits = [number for number in numbers if max(before, length // 64) <= number < length]
            if length in numbers and length != batch.size and limits and (before or len(limits) == 1):
                allowed = f"{failure.subject} fails on more than {max(limits):,}"
                finding = lengths.too_long(failure.base, failure.place, length, max(limits), allowed)
                if finding.blame == "sample" and before:
                    return finding
    return None


def _only_sample(failure: Failure) -> Finding | None:
    batch = failure.place.batch
    is_the_models = bool(failure.arguments) and len(batch.earlier()) >= 2  # a bug of the loop shows at any step
    is_alone = (batch.size or 1) == 1 and list(failure.place.rows) == [0]
    if is_the_models and is_alone and are_few(batch, [0]):
        return refused(failure.base, failure.place, failure.subject, [0])
    return None


def refused(base: Finding, place: Place, subject: str, entries: list[int]) -> Finding:
    return about(amend(base, problem=f"makes {subject} fail", help=()), place, entries)


CAUSES: tuple[Callable[[Failure], Finding | None], ...] = (
    _dtype,
    _in_a_loop_over_samples,
    _no_sigmoid,
    _longer_than_any_before,
    _short_batch,
    _only_sample,
)
