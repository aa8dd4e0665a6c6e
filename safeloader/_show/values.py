"""The values of fields in words: a summary, a text, a number with its class, or a table."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from .._core.fields import FieldPath, field_name, type_of
from .._core.summary import FieldSummary, Numbers, number_text, numbers_of, summarize
from .._core.text import brief, clean, count
from .._core.user_code import may_fail
from .content import Context, Fields, LoadedSample
from .plots import LONGEST_TABLE
from .sequences import TokenSequence
from .snapshot import FieldLine, Table

_MOST_FIELDS = 100
_LONGEST_TEXT = 400
_MOST_NUMBERS_IN_A_LINE = 4
_MOST_NUMBERS_OUTSIDE_A_TABLE = 4  # fields of a sample that are one number
_NAMES_OF_A_CLASS = ("label", "labels", "target", "targets", "class", "class_id", "cls", "category", "category_id", "y")


def summary_text(summary: FieldSummary) -> str:
    """Return a summary with its statistics."""
    parts = [str(summary), summary.statistics_text]
    return clean("; ".join(filter(None, parts)))


def field_lines(fields: Fields, context: Context, root: str, without: Collection[FieldPath] = ()) -> list[FieldLine]:
    """Return a line for each field of a sample."""
    paths = [path for path in fields if path not in without]
    lines = []
    for path in paths[:_MOST_FIELDS]:
        lines.append(FieldLine(clean(field_name(path, root)), _field_text(path, fields[path], context)))
    if len(paths) > _MOST_FIELDS:
        lines.append(FieldLine("and", count(len(paths) - _MOST_FIELDS, "more field")))
    return lines


def _field_text(path: FieldPath, value: Any, context: Context) -> str:
    if isinstance(value, str):
        return f'"{clean(value, _LONGEST_TEXT)}"'
    if isinstance(value, (list, tuple)) and value and all(isinstance(item, str) for item in value):
        return f"{count(len(value), 'text')}: {brief(value)}"
    summary = summarize(value)
    numbers = _few_numbers(value)
    if numbers is None or numbers.size > _MOST_NUMBERS_IN_A_LINE:
        return summary_text(summary)
    text = ", ".join(_value_text(path, number, context) for number in numbers.ravel().tolist())
    if numbers.ndim:
        text = f"[{text}]"
    return f"{summary.type_text}  {text}"


def _few_numbers(value: Any) -> Numbers | None:
    """Return the numbers of a field that has few enough for a table."""
    with may_fail():  # The user's object may refuse its shape, and a device the copy.
        shape = type_of(value).shape
        if shape is None or not 0 < math.prod(shape) <= LONGEST_TABLE:
            return None
        numbers = numbers_of(value)
        if numbers is not None and numbers.shape == shape:
            return numbers
    return None


def _value_text(path: FieldPath, number: Any, context: Context) -> str:
    if isinstance(number, complex):
        return f"{number:.3g}"
    if math.isnan(number):
        return "NaN"
    if type(number) is int and number in context.class_names and _is_a_class(path):
        return f"{number} ({clean(str(context.class_names[number]), 60)})"
    return number_text(number)


def _is_a_class(path: FieldPath) -> bool:
    """Return True for a field that is named as a class is, or is the second of a tuple."""
    return path == (1,) or (bool(path) and str(path[-1]).lower() in _NAMES_OF_A_CLASS)


class Tables:
    """The short rows of numbers of all samples, and their single numbers if those are many."""

    def __init__(self, samples: Sequence[LoadedSample], sequences: Sequence[list[TokenSequence]], root: str) -> None:
        self._samples = samples
        self._root = root
        # The texts of each field's numbers, by the position of their sample.
        self._singles: dict[FieldPath, dict[int, str]] = {}
        self._rows: dict[FieldPath, dict[int, list[str]]] = {}
        self._names: dict[FieldPath, list[str]] = {}  # of the columns
        for position, sample in enumerate(samples):
            self._add(position, sample, {len(sequence.ids) for sequence in sequences[position]})
        if len(self._singles) <= _MOST_NUMBERS_OUTSIDE_A_TABLE:
            self._singles.clear()

    def _add(self, position: int, sample: LoadedSample, lengths_of_tokens: set[int]) -> None:
        for path, value in list(sample.fields.items())[:_MOST_FIELDS]:
            numbers = _few_numbers(value)
            if numbers is None:
                continue
            if not numbers.ndim:
                self._singles.setdefault(path, {})[position] = _value_text(path, numbers.item(), sample.context)
                continue
            if numbers.size != numbers.shape[-1]:
                continue
            is_shown_with_tokens = numbers.dtype.kind != "f" and numbers.shape[-1] in lengths_of_tokens
            names = sample.context.column_names(path)
            has_names = len(names) == numbers.size
            if has_names:
                self._names[path] = names
            if has_names or (numbers.size > _MOST_NUMBERS_IN_A_LINE and not is_shown_with_tokens):
                texts = [_value_text((), number, sample.context) for number in numbers.ravel().tolist()]
                self._rows.setdefault(path, {})[position] = texts

    def singles_of(self, position: int) -> set[FieldPath]:
        """Return the fields of a sample that a table shows in full."""
        return {path for path, texts in self._singles.items() if position in texts}

    def all(self) -> list[Table]:
        """Return the tables."""
        tables = [self._table_of_rows(path) for path in self._rows]
        if self._singles:
            tables.insert(0, self._table_of_singles())
        return tables

    def _table_of_singles(self) -> Table:
        positions = sorted({position for texts in self._singles.values() for position in texts})
        rows = [("", *(clean(self._samples[position].title) for position in positions))]
        for path, texts in self._singles.items():
            rows.append((clean(field_name(path, self._root)), *(texts.get(position, "") for position in positions)))
        return Table(tuple(rows))

    def _table_of_rows(self, path: FieldPath) -> Table:
        width = max(map(len, self._rows[path].values()))
        names = self._names.get(path, [])
        if len(names) != width:
            names = [f"[{column}]" for column in range(width)]
        rows = [(clean(field_name(path, self._root)), *names)]
        for position, texts in self._rows[path].items():
            blanks = [""] * (width - len(texts))
            rows.append((clean(self._samples[position].title), *texts, *blanks))
        return Table(tuple(rows))
