"""Rows of Hugging Face `datasets`: what a bad one says, and which shard of a stream it is from."""

from __future__ import annotations

from collections.abc import Mapping
from types import CodeType
from typing import Any

from .._core.datasets import is_table
from .._core.text import cut
from .sources import Source

_NAMING = ("id", "idx", "uid", "doc_id", "key", "url", "path", "file")
_TELLING = (*_NAMING, "title", "text", "sentence", "question", "prompt")  # columns by which a user knows a row


def shard_in(code: CodeType, values: Mapping[str, Any]) -> Source | None:
    """The file that one of the library's builders is reading. It names a compressed one as `gzip://inner::outer`."""
    is_a_builder = code.co_name in ("_generate_tables", "_generate_examples") and "packaged_modules" in code.co_filename
    file = values.get("file") if is_a_builder else None
    return Source(str(file).rpartition("::")[2]) if isinstance(file, str) else None


def excerpt(dataset: Any, key: Any, sample: Any) -> str | None:
    """The row's id or text. A table's own cells are read, so no transform runs."""
    if not any(cls.__module__.startswith("datasets.") for cls in type(dataset).__mro__):
        return None
    row = dict(sample) if isinstance(sample, dict) else {}
    if is_table(dataset) and type(key) is int and 0 <= key < len(dataset):
        place = key if dataset._indices is None else dataset._indices.column(0)[key].as_py()
        names = [each.name for each in dataset.data.schema if each.name in _TELLING or "string" in str(each.type)[:12]]
        row = {name: dataset.data.column(name)[place].as_py() for name in names[:12]}
    telling = [name for name in _TELLING if isinstance(row.get(name), (str, int))]
    telling += [name for name, value in row.items() if isinstance(value, str) and name not in telling]
    shown = {name: repr(cut(row[name], 60)) if isinstance(row[name], str) else row[name] for name in telling[:2]}
    cells = [f"{name}={value}" for name, value in shown.items()]
    return f"the row has {', '.join(cells)}" if cells else None
