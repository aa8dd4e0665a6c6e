"""A view's content, ready to be laid out. It is text and PNG bytes, so it keeps none of the user's objects alive.

Every text in it has been through `clean`.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .content import Colour


class FieldLine(NamedTuple):
    """A field's name, and its summary or its value."""

    name: str
    text: str


class Picture(NamedTuple):
    """A `Figure`, with the names of its fields."""

    title: str
    png: bytes
    caption: str
    legend: tuple[tuple[Colour, str], ...]


class Mark(enum.Enum):
    """What a token is to the model. The value is its entry in the key."""

    PLAIN = "not in the loss"
    LOSS = "in the loss"
    SPECIAL_IN_LOSS = "special, in the loss"
    SPECIAL = "special, not in the loss"
    SPECIAL_WITHOUT_LABELS = "special"
    PADDING = "padding"
    PADDING_IN_LOSS = "padding, in the loss"
    FOLD = "not shown"


class Token(NamedTuple):
    """One token, a run of equal ones, or the place where some are left out."""

    text: str  # with the space before it, if it has one
    mark: Mark
    label: str = ""  # only where it is not the token itself


class TokenRow(NamedTuple):
    """One sequence of tokens."""

    name: str
    counts: str  # such as "14 tokens, 3 of padding, 10 in the loss"
    tokens: tuple[Token, ...]


class Card(NamedTuple):
    """One sample, or one step of its load."""

    title: str
    files: tuple[str, ...] = ()
    error: str | None = None
    fields: tuple[FieldLine, ...] = ()
    pictures: tuple[Picture, ...] = ()
    token_rows: tuple[TokenRow, ...] = ()
    steps: tuple[Card, ...] = ()


class Table(NamedTuple):
    """Numbers of several samples, side by side. The first row is the head, and the first column names the rows."""

    rows: tuple[tuple[str, ...], ...]


class Snapshot(NamedTuple):
    """All that a view shows."""

    title: str
    notices: tuple[str, ...]  # what should be seen first
    notes: tuple[str, ...]
    batch: tuple[FieldLine, ...]
    tables: tuple[Table, ...]
    cards: tuple[Card, ...]

    @property
    def marks(self) -> list[Mark]:
        """The marks that the key has to explain."""
        used = {token.mark for token in self._tokens()} - {Mark.PLAIN, Mark.FOLD}
        return [mark for mark in Mark if mark in used]

    @property
    def has_other_labels(self) -> bool:
        """True if any token is shown with a label."""
        return any(token.label for token in self._tokens())

    def _tokens(self) -> list[Token]:
        return [token for card in self.cards for row in card.token_rows for token in row.tokens]
