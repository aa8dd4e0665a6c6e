"""The public `show`, and the `View` that it returns."""

from __future__ import annotations

import os
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

from . import html, terminal
from .describing import NEEDS_PILLOW, snapshot_of
from .loading import load
from .snapshot import Snapshot


class View:
    """What `show` saw. `str()` is the numbers and the text, and a notebook draws the page.

    It is a snapshot, and keeps no dataset or tensor alive.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.html` page that needs no other file, or one `.png` picture, which needs Pillow.

        Both show the contents of samples, so treat them as you treat the data.
        """
        extension = os.path.splitext(path)[1].lower()
        if extension in (".html", ".htm"):
            content = html_bytes(self)
        elif extension == ".png":
            content = png_bytes(self)
        else:
            raise ValueError(f"a view is saved as .html or .png, and {os.fspath(path)!r} is neither")
        pathlib.Path(path).write_bytes(content)

    def __str__(self) -> str:
        return terminal.text(self._snapshot, sys.stdout)

    def __repr__(self) -> str:
        return str(self)  # At a prompt, `show(loader)` should show.

    def _repr_html_(self) -> str:
        return html.fragment(self._snapshot)


def html_bytes(view: View) -> bytes:
    """Return the content of a view's `.html` file."""
    return html.page(view._snapshot).encode()


def png_bytes(view: View) -> bytes:
    """Return the content of a view's `.png` file."""
    try:
        from . import sheet
    except ImportError as error:
        raise ImportError(NEEDS_PILLOW) from error
    return sheet.png(view._snapshot)


def show(
    data: Any,
    indices: int | Iterable[Any] | None = None,
    *,
    count: int = 8,
    steps: bool = False,
    schema: Any = None,
    tokenizer: Any = None,
) -> View:
    """Return a view of some samples as the model gets them: their numbers, pictures and text.

    A sample that fails to load is shown with its error. The random states, and a loader's generator and epoch count,
    are afterwards as they were.

    Args:
        data: A loader, which is shown after its collate, a dataset, or a list of samples.
        indices: The samples to show. By default those that a loader begins with, or some spread over a dataset.
        count: How many samples to show, if no `indices` are given.
        steps: Also show each sample after each of its reads and transforms.
        schema: What one sample looks like, which says how to draw it. By default the loader's, if it has one.
        tokenizer: One of transformers or tokenizers, to show tokens as text. By default the schema's or the collate's.
    """
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer must be an object with a decode method, and not a {type(tokenizer).__name__}")
    return View(snapshot_of(load(data, indices, count=count, steps=steps, schema=schema, tokenizer=tokenizer)))
