"""Reading a collated batch of token ids as rows, each with its padding and with the targets of a causal model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .._core.fields import FieldPath
from .._core.summary import Numbers, numbers_of
from .._core.token_ids import IGNORED, SpecialIds
from .._core.user_code import may_fail

INPUT = "input_ids"

# Each label is its position's token, or the next position's. Any other is a class, a masked token or another text.
LabelsAre = Literal["missing", "own", "next", "other"]


class Row(NamedTuple):
    """One row of token ids."""

    text: Numbers  # the ids without the padding at either end
    padding: int  # how many positions that is
    targets: Numbers  # what each position of the text is trained to predict, or `IGNORED`; empty if that is unknown
    padding_targets: int  # at how many positions the padding token is a label


class Table(NamedTuple):
    """The fields of a batch that belong to one input. Its arrays have one shape, with a row for each sequence."""

    ids: Numbers
    labels: Numbers | None
    is_attended: Numbers | None


def beside(path: FieldPath, name: str) -> FieldPath:
    """Return the path of a field that goes with an input, as `chosen_labels` does with `chosen_input_ids`."""
    prefix = ""
    if is_an_input(path):
        prefix = path[-1].removesuffix(INPUT)
    if not path:
        return (name,)
    return (*path[:-1], prefix + name)


def is_an_input(path: FieldPath) -> bool:
    """Return True for `input_ids` and its like. A decoder's are left out, as they begin with odd tokens on purpose."""
    if not path or not isinstance(path[-1], str):
        return False
    return path[-1].endswith(INPUT) and "decoder" not in path[-1]


def whole_numbers(value: Any) -> Numbers | None:
    """Return a field of integers with a row for each sequence, or None for any other field."""
    with may_fail():  # A device may refuse the copy.
        numbers = numbers_of(value)
        if numbers is not None and numbers.dtype.kind in "biu" and numbers.ndim and numbers.size:
            return numbers.reshape(-1, numbers.shape[-1]).astype(np.int64, copy=False)
    return None


def table_of(fields: Mapping[FieldPath, Any], path: FieldPath, labels_path: FieldPath) -> Table | None:
    """Return the input at `path` with those of its labels and its attention mask that go with its positions."""
    ids = whole_numbers(fields.get(path))
    if ids is None:
        return None
    labels = whole_numbers(fields.get(labels_path))
    has_a_decoder = beside(path, "decoder_input_ids") in fields
    if labels is not None and (labels.shape != ids.shape or has_a_decoder):
        labels = None
    mask = whole_numbers(fields.get(beside(path, "attention_mask")))
    if mask is None or mask.shape != ids.shape:
        return Table(ids, labels, None)
    return Table(ids, labels, mask != 0)


def padding_id_of(table: Table) -> int | None:
    """Return the one id that the attention mask hides, or None if it hides none or several."""
    if table.is_attended is None:
        return None
    hidden = table.ids[~table.is_attended]
    if not hidden.size or (hidden != hidden[0]).any():
        return None
    return int(hidden[0])


def what_labels_are(table: Table) -> LabelsAre:
    """Return what the labels are to the ids, judged by the positions that are attended to and count in the loss."""
    if table.labels is None:
        return "missing"
    is_attended = table.is_attended
    if is_attended is None:
        is_attended = np.ones(table.ids.shape, bool)
    counts = (table.labels != IGNORED) & is_attended
    if not counts.any():
        return "missing"
    if (table.labels == table.ids)[counts].all():
        return "own"
    has_a_next = counts[:, :-1] & is_attended[:, 1:]
    if has_a_next.any() and (table.labels[:, :-1] == table.ids[:, 1:])[has_a_next].all():
        return "next"
    return "other"


def rows_of(table: Table, labels_are: LabelsAre, special: SpecialIds) -> list[Row]:
    """Return the rows that hold any text."""
    rows = []
    for number, ids in enumerate(table.ids):
        start, stop = _ends_of_the_text(table, number, special)
        if start >= stop:
            continue
        row = Row(ids[start:stop], len(ids) - (stop - start), ids[:0], 0)
        if table.labels is not None and labels_are in ("own", "next"):
            labels = table.labels[number]
            is_padding_token = labels == special.padding
            padding_targets = int(is_padding_token[:start].sum() + is_padding_token[stop:].sum())
            if labels_are == "own":
                start += 1  # Nothing predicts the first token.
            row = row._replace(targets=labels[start:], padding_targets=padding_targets)
        rows.append(row)
    return rows


def _ends_of_the_text(table: Table, number: int, special: SpecialIds) -> tuple[int, int]:
    """Return where a row's text starts and stops. A padding token that is also its start or end token may be that."""
    width = table.ids.shape[1]
    if table.is_attended is not None:
        is_text = table.is_attended[number]
    else:
        is_text = table.ids[number] != special.padding
    places = np.flatnonzero(is_text)
    if not places.size:
        return 0, 0
    start, stop = int(places[0]), int(places[-1]) + 1
    if table.is_attended is None and special.padding == special.start:
        start = max(start - 1, 0)
    if table.is_attended is None and special.padding == special.end:
        stop = min(stop + 1, width)
    return start, stop
