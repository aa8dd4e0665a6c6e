"""`Finding`, which every check reports, and the one place where it becomes text."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .text import brief, clean

_MOST_OTHERS, _MOST_INDICES = 3, 32

Blame = Literal["file", "sample", "unconfirmed", "nothing"]
Level = Literal["error", "warning"]
Action = Literal["raised", "delivered", "replaced", "dropped"]


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One thing that is wrong. `str()` is the message; what is unknown is None or empty.

    The fields are described in docs/formats.md. They are stable, while the wording inside them is not.
    """

    check: str
    problem: str = ""
    level: Level = "error"

    index: Any = None
    position: int | None = None
    entry: int | None = None
    inner: str | None = None

    file: str | None = None
    files: tuple[str, ...] = ()
    member: str | None = None
    evidence: str | None = None

    field: str | None = None
    expected: str | None = None
    got: str | None = None
    cause: str | None = None
    origin: str | None = None
    transform: str | None = None
    layer: str | None = None
    at: str | None = None

    epoch: int | None = None
    batch: int | None = None
    worker: int | None = None
    action: Action | None = None
    substitute: str | None = None

    details: tuple[str, ...] = ()
    help: tuple[str, ...] = ()
    rank: int | None = None
    blame: Blame | None = None
    batch_indices: tuple[Any, ...] = ()
    checksum: str | None = None

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in ("check", "index", "file", "field", "layer", "expected", "got")}
        return f"Finding({', '.join(f'{name}={value!r}' for name, value in shown.items() if value is not None)})"


_FIELDS = tuple(field.name for field in dataclasses.fields(Finding))


def amend(finding: Finding, **changes: Any) -> Finding:
    """`dataclasses.replace`, several times faster: a run past bad samples makes many findings."""
    amended = object.__new__(Finding)
    vars(amended).update(vars(finding), **changes)
    return amended


def with_others(finding: Finding, others: Sequence[Finding]) -> Finding:
    """One finding for a sample that has several."""
    details = [f"also, {other.field or 'it'} {other.problem}" for other in others[:_MOST_OTHERS]]
    if len(others) > _MOST_OTHERS:
        details.append(f"and {len(others) - _MOST_OTHERS:,} more of its fields are bad")
    return amend(finding, details=(*finding.details, *details)) if others else finding


def with_listed_file(finding: Finding, path: str, evidence: str) -> Finding:
    """`path` names the sample, as a folder's listing or `source=` does. Evidence against another file outranks it."""
    same = finding.file is not None and os.path.realpath(finding.file) == os.path.realpath(path)
    others = [file for file in finding.files if file != (finding.file if same else path)]
    if finding.file is not None and not same and finding.evidence in ("exception", "decoding", "odd", "drawn"):
        return amend(finding, files=tuple(dict.fromkeys((path, finding.file, *others)))[:3])
    if same and finding.evidence == "exception":
        return finding
    blame = "sample" if finding.blame == "file" and not same else finding.blame
    member = finding.member if same else None
    return amend(finding, file=path, files=(path, *others)[:3], member=member, evidence=evidence, blame=blame)


def names_a_sample(finding: Finding) -> bool:
    return finding.index is not None or finding.position is not None


def to_record(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in _FIELDS}


def from_record(record: Mapping[str, Any]) -> Finding:
    """The inverse of `to_record` after a trip through JSON. Raises `ValueError` for a value of the wrong type."""
    values = {name: _tuples(record[name]) for name in _FIELDS if record.get(name) is not None}
    if "check" not in values:
        raise ValueError("a finding has no 'check'")
    for name, value in values.items():
        if name in ("files", "details", "help"):
            right = isinstance(value, tuple) and all(isinstance(item, str) for item in value)
        elif name == "batch_indices":
            right = isinstance(value, tuple)
        elif name in ("position", "entry", "epoch", "batch", "worker", "rank"):
            right = isinstance(value, int)
        else:
            right = name == "index" or isinstance(value, str)
        if not right:
            raise ValueError(f"a finding's {name!r} is of type {type(value).__name__}")
    return Finding(**values)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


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
    parts = {"epoch": finding.epoch, "batch": finding.batch, "rank": finding.rank, "worker": finding.worker}
    return ", ".join(f"{name} {number}" for name, number in parts.items() if number is not None)


def _samples(indices: Sequence[Any]) -> str | None:
    more = f" and {len(indices) - _MOST_INDICES:,} more" if len(indices) > _MOST_INDICES else ""
    return f"samples {', '.join(map(brief, indices[:_MOST_INDICES]))}{more}" if indices else None


def _action(finding: Finding) -> str | None:
    if finding.action == "replaced":
        return f"replaced by {finding.substitute}"
    if finding.action == "delivered" and finding.level == "error" and finding.layer is None:
        return "delivered as DataLoader would"
    return "dropped from its batch" if finding.action == "dropped" else None


def one_line(finding: Finding) -> str:
    """For a warning that follows one of its kind."""
    field = f"in {finding.field}" if finding.field not in (None, "sample") else None
    rank = None if finding.rank is None else f"rank {finding.rank}"
    remarks = "; ".join(filter(None, (finding.check, field, _action(finding), rank)))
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
        ("batch", _samples(finding.batch_indices) if finding.index is None else None),
        ("action", _action(finding)),
        ("repeat", f"loader.dataset[{key}]" if repeatable else None),
        ("check", finding.check),
        *(("help", line) for line in finding.help),
    ]
    return "\n".join([headline(finding), *(f"  {label + ':':7} {clean(text)}" for label, text in rows if text)])
