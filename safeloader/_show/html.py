"""A view as one self-contained page, with no script. Every text passes through `escape`."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape
from importlib import resources

from .snapshot import Card, FieldLine, Mark, Picture, Snapshot, Table, Token, TokenRow

_NOTHING_FROM_OUTSIDE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPEN_FIELDS_OF_A_CARD = 5
_OPEN_FIELDS_OF_THE_BATCH = 7


def page(snapshot: Snapshot) -> str:
    """Return the whole document, as it is saved."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_FROM_OUTSIDE}">'
        f"<title>safeloader: {escape(snapshot.title)}</title></head>\n"
        f'<body class="safeloader-page" style="margin:0">{fragment(snapshot)}</body></html>\n'
    )


def fragment(snapshot: Snapshot) -> str:
    """Return the style and the body of the page, as a notebook shows them."""
    parts = [
        f'<div class="title">{escape(snapshot.title)}</div>',
        _fields(snapshot.batch, _OPEN_FIELDS_OF_THE_BATCH),
        *(f'<div class="notice">{escape(notice)}</div>' for notice in snapshot.notices),
        *(f'<div class="soft">{escape(note)}</div>' for note in snapshot.notes),
        _key(snapshot),
        f'<div class="cards">{"".join(map(_card, snapshot.cards))}</div>',
        *map(_table, snapshot.tables),
    ]
    style = resources.files(__package__).joinpath("view.css").read_text(encoding="utf-8")
    body = "\n".join(filter(None, parts))
    # The last two classes keep a notebook from reading the user's dollar signs as mathematics.
    return f'<style>{style}</style>\n<div class="safeloader-view tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def _fields(fields: Sequence[FieldLine], most_open: int) -> str:
    lines = [f'<div><span class="name">{escape(name)}</span> <bdi>{escape(text)}</bdi></div>' for name, text in fields]
    if not lines:
        return ""
    if len(lines) > most_open + 1:
        others = lines[most_open:]
        lines[most_open:] = [f"<details><summary>{len(others):,} more fields</summary>{''.join(others)}</details>"]
    return f'<div class="fields">{"".join(lines)}</div>'


def _key(snapshot: Snapshot) -> str:
    entries = [Token(mark.value, mark) for mark in snapshot.marks]
    if snapshot.has_other_labels:
        entries.append(Token("token", Mark.LOSS, "its label"))
    if not entries:
        return ""
    return f'<div class="tokens key">Key: {"   ".join(map(_token, entries))}</div>'


def _table(table: Table) -> str:
    head, *body = table.rows
    rows = ["".join(f"<th>{escape(cell)}</th>" for cell in head)]
    for name, *cells in body:
        rows.append(f"<th>{escape(name)}</th>" + "".join(f"<td>{escape(cell)}</td>" for cell in cells))
    return f'<div class="table"><table><tr>{"</tr><tr>".join(rows)}</tr></table></div>'


def _card(card: Card) -> str:
    classes = ["sample"]
    parts = [f'<div class="heading">{escape(card.title)}</div>']
    parts += [f'<div class="soft">{escape(file)}</div>' for file in card.files]
    if card.error is not None:
        classes.append("failed")
        parts.append(f'<div class="error">failed: {escape(card.error)}</div>')
    if card.pictures:
        parts.append(f'<div class="pictures">{"".join(map(_picture, card.pictures))}</div>')
    parts += map(_token_row, card.token_rows)
    parts.append(_fields(card.fields, _OPEN_FIELDS_OF_A_CARD))
    if card.steps:
        parts.append(f'<div class="cards">{"".join(map(_card, card.steps))}</div>')

    if card.token_rows or card.steps:
        classes.append("wide")
    return f'<div class="{" ".join(classes)}">{"".join(parts)}</div>'


def _picture(picture: Picture) -> str:
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    legend = ""
    for (red, green, blue), name in picture.legend:
        swatch = f'<i style="background:rgb({red:d},{green:d},{blue:d})"></i>'
        legend += f'<span class="entry">{swatch}{escape(name)}</span> '
    return (
        f'<figure><img src="{source}" alt="{escape(picture.title)}"><figcaption>'
        f'<span class="name">{escape(picture.title)}</span> {escape(picture.caption)}<div>{legend}</div>'
        "</figcaption></figure>"
    )


def _token_row(row: TokenRow) -> str:
    heading = f'<div class="soft"><span class="name">{escape(row.name)}</span> {escape(row.counts)}</div>'
    return f'{heading}<div class="tokens">{"".join(map(_token, row.tokens))}</div>'


def _token(token: Token) -> str:
    gap = ""
    text = token.text
    if text.startswith(" ") and text.strip():
        gap, text = " ", text[1:]
    label = ""
    if token.label:
        label = f"<b>&rarr;{escape(token.label)}</b>"
    return f'{gap}<span class="{token.mark.name.lower().replace("_", "-")}">{escape(text)}{label}</span>'
