"""The two checks of a step that has raised: `out-of-range`, and `step` for any other exception.

Each cause that `step` knows is one function in `CAUSES`. It returns its finding, or None if the cause is another.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.fields import dtype_name
from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field, tensors_in
from ..._core.text import count, error_text
from .. import compat
from . import lengths
from .facts import Facts, Fix
from .fixes import with_fixes
from .limits import LimitedInput, frames_of
from .matching import listed_tensors, only_row
from .naming import LayerName, about, name_of_field
from .one_or_all import mismatches_in, were_made_alike
from .ranges import range_finding
from .rerun import ModuleCall, rows_that_fail_alone
from .rows import RowMap, find_samples, stand_out

THE_STEP = "the training step"  # the subject where no layer or function is known to have failed

_RERUN = "safeloader.explain(error) runs the model on each sample alone, to see which one fails"
_NO_BATCH = "the batch is not known: it must come from a SafeDataLoader, whose iteration began after guard()"
# How torch's errors write the dtypes that are often refused.
_SPELLINGS = {"float64": r"\b[dD]ouble|float64", "uint8": r"\bByte|unsigned char|uint8", "int32": r"\bInt\b"}
_POSITION = re.compile(r"\b(?:at index|target|image|sample|item) (\d+)\b")
_MOST_TIMES_LONGER = 64  # a number in the message that is less still, compared with a length, is no limit on it


class Failure(NamedTuple):
    """What is known of an exception of the training step. Each check of the scope "step" is given one."""

    error: BaseException
    base: Finding  # with the layer, the line and the class of the exception
    name: LayerName  # of what has failed
    call: ModuleCall | None  # the outermost that the exception has left
    row_map: RowMap | None  # the batch, if it is known, with the rows of that call
    refused: LimitedInput | None  # the values that are out of range, if the exception is about such
    may_rerun: bool
    facts: Facts | None = None
    fixes: Sequence[Fix] = ()  # those that the facts call for

    @property
    def batch(self) -> Batch | None:
        if self.row_map is None:
            return None
        return self.row_map.batch

    @property
    def arguments(self) -> tuple[Any, ...]:
        """All that the outermost module was given."""
        if self.call is None:
            return ()
        return (*self.call.arguments, *self.call.keywords.values())


def out_of_range(failure: Failure) -> Finding | None:
    """Return the finding if a table or a loss has refused a value."""
    if failure.refused is None or failure.fixes:
        return None
    name = failure.name
    if name.spoken == THE_STEP:
        name = name._replace(spoken="the tensor that it indexes")
    finding = range_finding(failure.refused, failure.batch, name)
    if finding is None:
        return None
    return amend(about(finding, None), cause=failure.base.cause, at=failure.base.at)


def failing_step(failure: Failure) -> Finding:
    """Return the finding of any exception: with its cause or its sample if one is proven, and else with its batch."""
    if not failure.fixes:
        failure = failure._replace(base=with_detail(failure.base, error_text(failure.error)))
    row_map = failure.row_map
    if row_map is None:
        of_a_fix = _usual_fix(failure, None)
        if of_a_fix is not None:
            return of_a_fix
        return about(amend(failure.base, problem=f"{failure.name.spoken} fails", help=(_NO_BATCH,)), None)
    for cause in CAUSES:
        finding = cause(failure, row_map)
        if finding is not None:
            return finding
    return _without_a_cause(failure, row_map)


def _without_a_cause(failure: Failure, row_map: RowMap) -> Finding:
    """Return the finding with what each sample does alone, or with the advice to find that out."""
    batch = row_map.batch
    size = len(row_map.rows)
    problem = f"{failure.name.spoken} fails on this batch of {count(batch.sample_count, 'sample')}"
    finding = amend(failure.base, problem=problem)
    may_run_alone = failure.call is not None and size > 1
    if may_run_alone and not failure.may_rerun:
        finding = amend(finding, help=(_RERUN,))
    rows = None
    if failure.call is not None and failure.may_rerun:
        rows = rows_that_fail_alone(failure.call, size, failure.error)
    if rows is None:
        return about(_with_how_far_the_loader_came(finding, batch), batch)
    if not rows:
        return about(with_detail(finding, "no sample fails alone"), batch)
    if len(rows) == size and were_made_alike(batch):
        detail = "every row fails alone too, but the collate has padded or cast them, so a few samples may be the cause"
        return about(with_detail(finding, detail), batch)
    if len(rows) == size:
        finding = with_detail(finding, "every sample fails alone too, so no one sample is at fault")
        return about(amend(finding, blame="nothing"), batch)
    entries = find_samples(row_map, rows)
    if entries and stand_out(batch, entries):
        failure = failure._replace(base=with_detail(failure.base, "it fails alone, and others pass"))
        return _blame_samples(failure, batch, entries)
    return about(with_detail(finding, f"{len(rows)} of its {size} samples fail alone"), batch)


def _with_how_far_the_loader_came(finding: Finding, batch: Batch) -> Finding:
    """Return the finding with what the batch's place says of whether all samples have the fault."""
    if batch.samples is None:
        return finding
    if batch.samples.is_not_the_first:
        return with_detail(
            finding, "the loop has come past earlier batches, so the fault is unlikely to be in every sample"
        )
    return with_detail(finding, "it is the loader's first batch, so every sample may have the fault")


def _blame_samples(failure: Failure, batch: Batch, entries: list[int]) -> Finding:
    return about(amend(failure.base, problem=f"makes {failure.name.spoken} fail"), batch, entries)


def _blame_no_sample(failure: Failure, batch: Batch, problem: str, advice: str) -> Finding:
    return about(amend(failure.base, problem=problem, help=(advice,), blame="nothing"), batch)


def _numbers_in(message: str) -> set[int]:
    return set(map(int, re.findall(r"\d+", message)))


# The causes


def _usual_fix(failure: Failure, row_map: RowMap | None) -> Finding | None:
    """Return the finding of the rows of `fixes.py` that fit, if any does."""
    if failure.facts is None or not failure.fixes:
        return None
    return with_fixes(failure.base, failure.facts, failure.fixes, failure.batch)


def _refused_dtype(failure: Failure, row_map: RowMap) -> Finding | None:
    """Find a field with the dtype that the message complains of. It serves for ops whose inputs no frame shows."""
    batch = row_map.batch
    message = str(failure.error)
    if failure.fixes or not re.search("type|not implemented for", message):
        return None
    for field in batch.fields:
        if field.sketch is None or (batch.samples is not None and mismatches_in(batch, field)):
            continue
        dtype = dtype_name(field.sketch.dtype)
        if dtype not in _SPELLINGS or not re.search(_SPELLINGS[dtype], message):
            continue
        name = name_of_field(batch, field) if field.path else None
        problem = f"{name or 'the data'} is {dtype}, which {failure.name.spoken} refuses; no one sample is at fault"
        advice = _advice_to_cast(dtype, wants_long="Long" in message)
        return amend(_blame_no_sample(failure, batch, problem, advice), field=name)
    return None


def _advice_to_cast(dtype: str, wants_long: bool) -> str:
    if wants_long and dtype == "float64":
        return "if its values are whole numbers, cast it in the dataset, with .long()"
    if wants_long:
        return "cast it in the dataset, with .long()"
    if dtype == "float64":
        return "cast it in the dataset, with .float(); NumPy, pandas and Python floats are float64 by default"
    return "cast it in the dataset, with .float()"


def _in_a_loop_over_samples(failure: Failure, row_map: RowMap) -> Finding | None:
    """Find the sample at which the model had arrived. A detector takes lists of them, and checks them one by one."""
    batch = row_map.batch
    row = _row_in_the_traceback(failure.error, failure.arguments)
    if row is None or batch.samples is None:
        return None
    if row == 0 and not batch.samples.is_not_the_first:  # it may only be the first of many
        return None
    entries = find_samples(row_map, [row])
    if not entries:
        return None
    return _blame_samples(failure, batch, entries)


def _longer_than_any_before(failure: Failure, row_map: RowMap) -> Finding | None:
    """Find a sample whose length is in the message, beside a smaller number that no earlier batch has exceeded."""
    batch = row_map.batch
    if failure.fixes or (batch.stacked and batch.size != 1):  # stacked samples are equally long
        return None
    numbers = _numbers_in(str(failure.error))
    for field in batch.fields:
        for axis, length in enumerate(field.shape):
            if length not in numbers or length == batch.size:
                continue
            before = _longest_before(batch, field, axis)
            limits = [number for number in numbers if max(before, length // _MOST_TIMES_LONGER) <= number < length]
            if not before or not limits:
                continue
            allowed = f"{failure.name.spoken} fails on more than {max(limits):,}"
            finding = lengths.too_long(failure.base, batch, length, max(limits), allowed)
            if finding.blame == "sample":
                return finding
    return None


def _longest_before(batch: Batch, field: Field, axis: int) -> int:
    """Return the greatest length that the field has had along this axis in earlier batches, or 0."""
    shapes = [earlier.shape for earlier in batch.earlier_fields(field.path)]
    return max((shape[axis] for shape in shapes if len(shape) == len(field.shape)), default=0)


def _short_batch(failure: Failure, row_map: RowMap) -> Finding | None:
    """Find that the batch has too few samples: for batch norm, or for a model that expects the usual number."""
    batch = row_map.batch
    message = str(failure.error)
    size = batch.sample_count
    usual = max((earlier.size or 0 for earlier in batch.earlier()), default=0)
    is_short = size < usual

    if size == 1 and "more than 1 value per channel" in message:
        remedy = "pass drop_last=True to the loader" if is_short else "use a larger batch, or GroupNorm"
        advice = f"batch norm cannot train on one sample: {remedy}"
    elif is_short and _may_be_about_the_batch_size(message, size, usual):
        advice = "pass drop_last=True to the loader, or take the batch size from the input, and give squeeze an axis"
    else:
        return None
    problem = f"{failure.name.spoken} fails on a batch of only {count(size, 'sample')}"
    if is_short:
        problem += f", where the others have {usual}"
    return _blame_no_sample(failure, batch, f"{problem}; no sample is at fault", advice)


def _may_be_about_the_batch_size(message: str, size: int, usual: int) -> bool:
    if not re.search("size|shape|dimension", message, re.IGNORECASE):
        return False
    if size == 1:  # `squeeze` drops its axis, which the message then does not show
        return True
    return bool({size, usual} & _numbers_in(message))


def _only_sample(failure: Failure, row_map: RowMap) -> Finding | None:
    """Blame the only sample of a batch, if the model has taken several others."""
    batch = row_map.batch
    if not failure.arguments or len(batch.earlier()) < 2:  # a bug of the loop shows at any step
        return None
    if batch.sample_count != 1 or len(row_map.rows) != 1:
        return None
    entries = find_samples(row_map, [0])
    if not entries or not stand_out(batch, entries):
        return None
    return _blame_samples(failure, batch, entries)


CAUSES: tuple[Callable[[Failure, RowMap], Finding | None], ...] = (
    _refused_dtype,
    _in_a_loop_over_samples,
    _longer_than_any_before,
    _short_batch,
    _usual_fix,
    _only_sample,
)


# Where a loop over the samples has stopped


class _ListedRows:
    """The rows of a call that is given lists of samples, and the row that each of their tensors belongs to."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.tensors = listed_tensors(arguments)
        claims = collections.defaultdict(list)
        for row, tensors in enumerate(self.tensors):
            for tensor in tensors:
                claims[id(tensor)].append(row)
        self._row_by_id = {key: only_row(rows) for key, rows in claims.items()}

    def rows_of(self, value: Any) -> set[int | None]:
        """Return the rows of a variable's tensors, or of those that they view. None stands for any other tensor."""
        return set(map(self._row_of, tensors_in(value)))

    def _row_of(self, tensor: Tensor) -> int | None:
        row = self._row_by_id.get(id(tensor))
        if row is None:
            row = self._row_by_id.get(id(compat.viewed(tensor)))
        return row

    def is_quoted(self, row: int, message: str) -> bool:
        """Return True if the message gives the row's position, or the shape of a tensor that only this row has."""
        if _POSITION.findall(message) == [str(row)]:
            return True
        other_rows = self.tensors[:row] + self.tensors[row + 1 :]
        other_shapes = {tensor.shape for tensors in other_rows for tensor in tensors}
        own_shapes = {tensor.shape for tensor in self.tensors[row]}
        return any(str(shape) in message for shape in own_shapes - other_shapes)


def _row_in_the_traceback(error: BaseException, arguments: Sequence[Any]) -> int | None:
    """Return the row of the call's lists that the model had come to, if the traceback's variables prove one."""
    listed = _ListedRows(arguments)
    if len(listed.tensors) < 2:
        return None
    frames = [frame for frame, _ in frames_of(error)]
    for frame in frames:
        row = _row_given_alone(frame, listed)
        if row is not None:
            return row
    for frame in frames:
        if frame.f_code.co_name == "_call_impl":  # a layer has failed that was given more than one sample
            break
        row = _row_of_a_loop(frame, listed, str(error))
        if row is not None:
            return row
    return None


def _row_given_alone(frame: FrameType, listed: _ListedRows) -> int | None:
    """Return the row, if the frame's function has been given the tensors of one row and no others."""
    code = frame.f_code
    rows: set[int | None] = set()
    for parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        rows |= listed.rows_of(frame.f_locals.get(parameter))
    if len(rows) != 1:
        return None
    return rows.pop()


def _row_of_a_loop(frame: FrameType, listed: _ListedRows, message: str) -> int | None:
    """Return the row at which a loop of the frame's function has stopped.

    A loop that has ended leaves its variable at the last row, and a function may keep the first row to look at its
    device. So those two count only if the message bears them out.
    """
    of_variables = [only_row(listed.rows_of(value)) for value in frame.f_locals.values()]
    held = {row for row in of_variables if row is not None}
    quoted = [row for row in held if listed.is_quoted(row, message)]
    if len(quoted) == 1:
        return quoted[0]
    return only_row(held - {0, len(listed.tensors) - 1})
