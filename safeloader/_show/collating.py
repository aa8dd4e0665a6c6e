"""Running a loader's own collate on the fetched samples, and telling which sample each row has come from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._checks.rows import Order, RowFinder, columns_of
from .._core.fields import FieldPath
from .._core.summary import FieldSummary, summarize_fields
from .._core.text import error_text, function_name
from .._core.user_code import may_fail
from .._inspect.given import Given
from .content import Fields
from .copies import copy_of, fields_of
from .fetching import Fetched
from .splitting import rows_of
from .watching import LoadWatch

# These keep the order of their samples, and stack them as torch does. MONAI's first join samples that are lists.
_JOINING = ("monai.data.utils.list_data_collate", "monai.data.utils.pad_list_data_collate")
_STACKING = (
    "torch.utils.data._utils.collate.default_collate",
    "safeloader._loader.api._as_torch_would",
    "torch_geometric.loader.dataloader.Collater",
    *_JOINING,
)


class Row(NamedTuple):
    """One row of a batch."""

    fields: Fields
    fetched: Fetched | None  # its sample, if that is known
    before: Fields  # its sample as the collate got it, or else another of the batch


class Collated(NamedTuple):
    """What the collate has made of some samples."""

    watch: LoadWatch
    rows: list[Row]
    summaries: dict[FieldPath, FieldSummary]
    error: str | None = None


def collate(given: Given, fetched: list[Fetched], restorers: contextlib.ExitStack) -> Collated:
    """Return the batch of these samples, which have loaded. The collate gets copies, and may change them."""
    name = _full_name(given.collate)
    is_one_item = not given.is_batched or fetched[0].batch_keys is not None
    owners = [(each, part) for each in fetched for part in _parts(each.sample, name in _JOINING and not is_one_item)]
    samples = [copy_of(sample) for _, sample in owners]
    columns = []
    with may_fail():  # It reads the user's samples.
        columns = columns_of(samples)

    argument: Any = list(samples)
    if is_one_item:
        argument = samples[0]
    watch = LoadWatch(restorers)
    trace = watch.run(functools.partial(_run, given, argument))
    if trace.error is not None:
        return Collated(watch, [], {}, f"{function_name(given.collate)} failed: {error_text(trace.error)}")

    batch = trace.sample
    if is_one_item:
        return _of_one_item(watch, batch, fetched[0])
    rows = rows_of(batch, samples, name in _STACKING)
    order: Order = [None] * len(rows)
    if len(rows) == len(samples) and name in _STACKING:
        order = list(range(len(rows)))
    elif len(rows) == len(samples):
        with may_fail():  # It reads the user's batch.
            order = RowFinder().order(columns, batch)

    tied = []
    for fields, place in zip(rows, order):
        if place is None:
            tied.append(Row(fields, None, fields_of(owners[0][1])))
        else:
            owner, sample = owners[place]
            tied.append(Row(fields, owner, fields_of(sample)))
    summaries = summarize_fields(batch, batched=True)
    return Collated(watch, tied, {path: each for path, each in summaries.items() if not _is_of_one_row(path, rows)})


def _is_of_one_row(path: FieldPath, rows: Sequence[Fields]) -> bool:
    """Return True for a field such as `batch[1][3]["boxes"]`, which only repeats what row 3 shows."""
    if any(path in row for row in rows):
        return False
    for place, key in enumerate(path):
        if type(key) is int and 0 <= key < len(rows) and (*path[:place], *path[place + 1 :]) in rows[key]:
            return True
    return False


def _run(given: Given, samples: Any) -> Any:
    if given.prepare is not None:
        samples = given.prepare(samples)
    return given.collate(samples)


def _of_one_item(watch: LoadWatch, batch: Any, fetched: Fetched) -> Collated:
    """Return the rows where the collate got what one call of the dataset gave: a sample, or a ready batch."""
    if fetched.batch_keys is None:
        return Collated(watch, [Row(fields_of(batch), fetched, fields_of(fetched.sample))], {})
    rows = rows_of(batch, [None] * len(fetched.batch_keys), is_stacked=False)
    return Collated(watch, [Row(fields, None, {}) for fields in rows], summarize_fields(batch, batched=True))


def _parts(sample: Any, joins_lists: bool) -> list[Any]:
    if joins_lists and isinstance(sample, list) and sample:
        return sample
    return [sample]


def _full_name(function: Any) -> str:
    """Return the module and name of a function, or of a callable object's class."""
    if not hasattr(function, "__qualname__"):
        function = type(function)
    return f"{getattr(function, '__module__', '')}.{function.__qualname__}"
