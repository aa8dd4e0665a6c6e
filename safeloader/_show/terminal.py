"""A view as plain text. Tokens are marked by a line of signs beneath them, which no text of the user's can imitate."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

from .._core.text import printable
from .snapshot import Card, FieldLine, Mark, Snapshot, Table, Token

_WIDTH = 100
_WIDEST_NAME = 40
_INDENT = "  "
_ARROW = "->"
_SIGNS = {
    Mark.PLAIN: " ",
    Mark.LOSS: "^",
    Mark.SPECIAL_IN_LOSS: "#",
    Mark.SPECIAL: "*",
    Mark.SPECIAL_WITHOUT_LABELS: "+",
    Mark.PADDING: ".",
    Mark.PADDING_IN_LOSS: "!",
    Mark.FOLD: " ",
}


def text(snapshot: Snapshot, stream: Any) -> str:
    """Return the whole text, with escapes for the characters that `stream` cannot encode."""
    head = [snapshot.title, *_indented(_field_lines(snapshot.batch))]
    head += [f"Look: {notice}" for notice in snapshot.notices]
    head += [f"Note: {note}" for note in snapshot.notes]
    key = [f"{_SIGNS[mark]} {mark.value}" for mark in snapshot.marks]
    if snapshot.has_other_labels:
        key.append(f"token{_ARROW}label")
    if key:
        head.append(f"Key:  {'   '.join(key)}")

    paragraphs = [head]
    for table in snapshot.tables:
        paragraphs += table_parts(table, _WIDTH)
    paragraphs += [_card_lines(card, stream) for card in snapshot.cards]
    whole = "\n\n".join("\n".join(line.rstrip() for line in lines) for lines in paragraphs)
    return printable(whole, stream)


def _indented(lines: Sequence[str]) -> list[str]:
    return [_INDENT + line for line in lines]


def _field_lines(fields: Sequence[FieldLine]) -> list[str]:
    width = min(max((len(field.name) for field in fields), default=0), _WIDEST_NAME)
    return [f"{field.name:<{width}}  {field.text}" for field in fields]


def table_parts(table: Table, width: int) -> list[list[str]]:
    """Return the lines of a table, in as many parts as it takes to fit. Each part repeats the names of the rows."""
    names, *columns = zip(*table.rows)
    name_width = max(map(len, names))
    parts: list[list[str]] = []
    for column in columns:
        column_width = max(map(len, column)) + 2
        if not parts or len(parts[-1][0]) + column_width > width:
            parts.append([name.ljust(name_width) for name in names])
        parts[-1] = [line + cell.rjust(column_width) for line, cell in zip(parts[-1], column)]
    return parts


def _card_lines(card: Card, stream: Any) -> list[str]:
    body = []
    if card.error is not None:
        body.append(f"failed: {card.error}")
    body += _field_lines(card.fields)
    for row in card.token_rows:
        body.append(f"{row.name}: {row.counts}")
        body += _indented(_token_lines(row.tokens, stream))
    for step in card.steps:
        body += _card_lines(step, stream)
    return ["  ".join((card.title, *card.files)), *_indented(body)]


def _token_lines(tokens: Sequence[Token], stream: Any) -> list[str]:
    """Return the lines of text, each with its line of signs if it has any."""
    texts = [""]
    signs = [""]
    for token in tokens:
        word = token.text
        if token.label:
            word += _ARROW + token.label
        word = printable(word, stream)
        is_full = len(signs[-1]) + _width(word) > _WIDTH
        if is_full and (word.startswith(" ") or len(signs[-1]) > _WIDTH):
            texts.append("")
            signs.append("")
            word = word.removeprefix(" ")
        has_a_gap = word.startswith(" ") and bool(word.strip())
        texts[-1] += word
        signs[-1] += " " * has_a_gap + _SIGNS[token.mark] * (_width(word) - has_a_gap)
    return [line for pair in zip(texts, signs) for line in pair if line.strip()]


def _width(word: str) -> int:
    """Return the number of a terminal's columns that a word fills."""
    width = 0
    for character in word:
        if unicodedata.category(character) in ("Mn", "Me"):
            continue
        width += 1
        if unicodedata.east_asian_width(character) in ("W", "F"):
            width += 1
    return width
