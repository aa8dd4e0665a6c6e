"""A view as one picture. Each part is drawn as an image of its own, and those are stacked or set in rows.

Importing this module needs Pillow.
"""

from __future__ import annotations

import contextlib
import functools
import io
import textwrap
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from .content import Colour
from .snapshot import Card, FieldLine, Mark, Picture, Snapshot, Table, Token

_WIDTH = 1200
_CARD_WIDTH = 264
_GAP = 8
_LINE_HEIGHT = 17
_FONT_SIZE = 12
_FONTS = ("DejaVuSansMono.ttf", "Menlo.ttc", "consola.ttf", "LiberationMono-Regular.ttf")
_IN_NO_FONT = "\uffff"

_PAPER = (255, 255, 255)
_INK = (28, 35, 48)
_SOFT = (93, 102, 117)
_LINE = (205, 210, 219)
_ERROR = (179, 38, 30)
_NOTICE = (170, 85, 0)
_LOSS = (217, 242, 225)
_UNDERLINE = (27, 122, 67)
_IN_THE_LOSS = (Mark.LOSS, Mark.SPECIAL_IN_LOSS, Mark.PADDING_IN_LOSS)
_SPECIAL = (Mark.SPECIAL, Mark.SPECIAL_IN_LOSS, Mark.SPECIAL_WITHOUT_LABELS)
_PADDING = (Mark.PADDING, Mark.PADDING_IN_LOSS)


def png(snapshot: Snapshot) -> bytes:
    """Return the bytes of the whole sheet."""
    parts = [_paragraph(snapshot.title, _WIDTH), *_fields(snapshot.batch, _WIDTH)]
    parts += [_paragraph(notice, _WIDTH, _NOTICE) for notice in snapshot.notices]
    parts += [_paragraph(note, _WIDTH, _SOFT) for note in snapshot.notes]
    key = [Token(mark.value, mark) for mark in snapshot.marks]
    if snapshot.has_other_labels:
        key.append(Token("token", Mark.LOSS, "its label"))
    if key:
        parts.append(_in_rows([_token(each) for each in (Token("Key:", Mark.PLAIN), *key)], _WIDTH, _GAP))

    cards = _in_rows([_card(card, _WIDTH) for card in snapshot.cards], _WIDTH, _GAP)
    sheet = _stacked([_stacked(parts), cards, *map(_table, snapshot.tables)], _GAP)
    file = io.BytesIO()
    ImageOps.expand(sheet, 2 * _GAP, _PAPER).save(file, "PNG")
    return file.getvalue()


# The parts


def _card(card: Card, most_width: int) -> Image.Image:
    most_width -= 2 * (_GAP + 1)
    pictures = _in_rows([_picture(picture) for picture in card.pictures], most_width, _GAP)
    width = max(pictures.width, _CARD_WIDTH)
    if card.token_rows or card.steps:
        width = most_width

    parts = [_paragraph(card.title, width), *(_paragraph(file, width, _SOFT) for file in card.files)]
    frame = _LINE
    if card.error is not None:
        frame = _ERROR
        parts.append(_paragraph(f"failed: {card.error}", width, _ERROR))
    parts.append(pictures)
    for row in card.token_rows:
        parts.append(_paragraph(f"{row.name}: {row.counts}", width, _SOFT))
        parts.append(_in_rows([_token(token) for token in row.tokens], width))
    parts += _fields(card.fields, width)
    parts.append(_in_rows([_card(step, width) for step in card.steps], width, _GAP))
    return ImageOps.expand(ImageOps.expand(_stacked(parts), _GAP, _PAPER), 1, frame)


def _fields(fields: Sequence[FieldLine], width: int) -> list[Image.Image]:
    return [_paragraph(f"{field.name}  {field.text}", width) for field in fields]


def _picture(picture: Picture) -> Image.Image:
    drawn = Image.open(io.BytesIO(picture.png)).convert("RGB")
    width = max(drawn.width, _CARD_WIDTH)
    entries = []
    for colour, name in picture.legend:
        entry = _line(f"  {name} ")
        ImageDraw.Draw(entry).rectangle((0, 3, 10, 13), colour, _LINE)
        entries.append(entry)
    return _stacked([drawn, _paragraph(f"{picture.title}  {picture.caption}", width, _SOFT), _in_rows(entries, width)])


def _token(token: Token) -> Image.Image:
    text = token.text
    if token.label:
        text += f"->{token.label}"
    text = _drawable(text)
    image = _blank(_length(text), _LINE_HEIGHT + 6)
    left = 0
    if text.startswith(" ") and text.strip():
        left = _length(" ")
    right = max(image.width - 1, left)

    draw = ImageDraw.Draw(image)
    ink = _INK
    if token.mark in _IN_THE_LOSS:
        draw.rectangle((left, 0, right, _LINE_HEIGHT), _LOSS)
        draw.rectangle((left, _LINE_HEIGHT, right, _LINE_HEIGHT + 2), _UNDERLINE)
    if token.mark in _SPECIAL:
        draw.rectangle((left, 0, right, _LINE_HEIGHT), outline=_INK)
    if token.mark in _PADDING:
        ink = _SOFT
        draw.point([(x, y) for x in range(left, right, 3) for y in (0, _LINE_HEIGHT)], _SOFT)
    draw.text((0, 1), text, ink, _font())
    return image


def _table(table: Table) -> Image.Image:
    columns = [_stacked([_line(f"{cell}  ") for cell in column]) for column in zip(*table.rows)]
    return _in_rows(columns, _WIDTH, _GAP)


# Text


@functools.cache
def _font() -> Any:
    for name in _FONTS:
        with contextlib.suppress(OSError, ImportError):
            return ImageFont.truetype(name, _FONT_SIZE)
    with contextlib.suppress(TypeError, ImportError):  # Only a recent Pillow with FreeType takes a size.
        return ImageFont.load_default(_FONT_SIZE)
    return ImageFont.load_default()


@functools.lru_cache(maxsize=4096)
def _drawable_character(character: str) -> str:
    """Return the character, or its escape if the font would draw an empty box for it."""
    with contextlib.suppress(UnicodeEncodeError):
        if character.isascii() or bytes(_font().getmask(character)) != bytes(_font().getmask(_IN_NO_FONT)):
            return character
    return character.encode("unicode_escape").decode()


def _drawable(text: str) -> str:
    return "".join(map(_drawable_character, text))


def _length(text: str) -> int:
    return int(_font().getlength(text) + 0.99)


def _line(text: str, colour: Colour = _INK) -> Image.Image:
    text = _drawable(text)
    image = _blank(_length(text), _LINE_HEIGHT)
    ImageDraw.Draw(image).text((0, 1), text, colour, _font())
    return image


def _paragraph(text: str, width: int, colour: Colour = _INK) -> Image.Image:
    characters = int(width / _font().getlength("0"))
    return _stacked([_line(line, colour) for line in textwrap.wrap(_drawable(text), characters)])


# Arranging


def _blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), _PAPER)


def _stacked(images: Sequence[Image.Image], gap: int = 0) -> Image.Image:
    return _in_rows(images, -1, gap)


def _in_rows(images: Sequence[Image.Image], width: int, gap: int = 0) -> Image.Image:
    """Return the images side by side, in as many rows as it takes to keep to `width`. A row holds at least one."""
    places: list[tuple[int, int]] = []
    left = top = right = bottom = 0
    for image in images:
        if places and left + image.width > width:
            left, top = 0, bottom + gap
        places.append((left, top))
        right = max(right, left + image.width)
        bottom = max(bottom, top + image.height)
        left += image.width + gap

    whole = _blank(right, bottom)
    for image, place in zip(images, places):
        whole.paste(image, place)
    return whole
