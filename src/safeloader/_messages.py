"""The one place where a finding becomes text."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._findings import Finding

_KEYS = reprlib.Repr()
_KEYS.maxlist = _KEYS.maxtuple = 8
_KEYS.maxstring = _KEYS.maxother = 120


def cut(text: str, limit: int = 300) -> str:
    """`text` without its middle if it is too long: both ends of a path or an error message matter."""
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]} [...] {text[-(limit // 3) :]}"


def clean(text: str, limit: int = 600) -> str:
    """One bounded line that cannot drive a terminal: what does not print is spelled out."""
    text = cut(text, limit)
    if text.isprintable():
        return text
    spelled = (c if c.isprintable() else " " if c in "\r\n\t" else c.encode("unicode_escape").decode() for c in text)
    return cut("".join(spelled), limit)


def printable(text: str, stream: Any) -> str:
    """`text` with escapes for what the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def brief(value: Any) -> str:
    """A short repr of something that a user made."""
    return clean(_KEYS.repr(value), 200)


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its __str__ fails)"
    return clean(f"{type(error).__name__}: {text.strip()}" if text else type(error).__name__, 300)


def location(finding: Finding) -> str | None:
    if finding.file is None:
        return None
    return clean(finding.file, 240) + (f", {clean(finding.member, 160)}" if finding.member else "")


def headline(finding: Finding) -> str:
    """The first line, which stands alone in a log."""
    if finding.index is not None:
        subject = f"sample {brief(finding.index)}"
    elif finding.position is not None:
        stream = "the stream" if finding.worker is None else f"worker {finding.worker}'s stream"
        subject = f"the sample at position {finding.position} of {stream}"
    elif finding.entry is not None:
        subject = f"the sample at position {finding.entry} of its batch"
    else:
        return clean(finding.problem, 800)
    file = location(finding)
    return f"{subject}{f' ({file})' if file else ''} {clean(finding.problem, 800)}"


def _where(finding: Finding) -> str:
    parts = {"epoch": finding.epoch, "batch": finding.batch, "worker": finding.worker}
    return ", ".join(f"{name} {number}" for name, number in parts.items() if number is not None)


def _action(finding: Finding) -> str | None:
    if finding.action == "replaced":
        return f"replaced by {finding.substitute}"
    if finding.action == "delivered" and finding.level == "error" and finding.layer is None:
        return "delivered as DataLoader would"
    return "dropped from its batch" if finding.action == "dropped" else None


def one_line(finding: Finding) -> str:
    """For a warning that follows one of its kind."""
    field = f"in {finding.field}" if finding.field not in (None, "sample") else None
    remarks = "; ".join(filter(None, (finding.check, field, _action(finding))))
    return f"{headline(finding)} ({clean(remarks)})"


def render(finding: Finding) -> str:
    others = [file for file in finding.files if file != finding.file]
    key = brief(finding.index)
    repeatable = finding.index is not None and finding.epoch is not None and "..." not in key
    rows = [
        ("field", finding.field if finding.field != "sample" else None),
        ("got", finding.got if finding.layer else None),
        ("inside", finding.inner),
        *(("reads", file) for file in others),
        ("origin", finding.origin),
        ("at", finding.at),
        *(("detail", line) for line in finding.details),
        ("where", _where(finding)),
        ("action", _action(finding)),
        ("repeat", f"loader.dataset[{key}]" if repeatable else None),
        ("check", finding.check),
        *(("help", line) for line in finding.help),
    ]
    return "\n".join([headline(finding), *(f"  {label + ':':7} {clean(text)}" for label, text in rows if text)])
