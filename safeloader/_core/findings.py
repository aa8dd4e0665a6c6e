"""`Finding`, which every check reports, and the one place where it becomes text."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .text import brief, clean

_MOST_OTHERS = 3
_MOST_INDICES = 32
_ENDS_A_PROCESS = ("worker-died", "worker-stalled")

Blame = Literal["file", "sample", "unconfirmed", "nothing"]
Level = Literal["error", "warning"]
Action = Literal["raised", "delivered", "replaced", "dropped"]


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One thing that is wrong. `str()` is the message; what is unknown is None or empty.

    Its fields are stable, while the wording inside them is not. The manual's page on formats describes each.
    """

    check: str
    problem: str = ""
    level: Level = "error"

    # Which sample it is.
    index: Any = None
    position: int | None = None
    entry: int | None = None
    inner: str | None = None

    # Which file it comes from.
    file: str | None = None
    files: tuple[str, ...] = ()
    member: str | None = None
    evidence: str | None = None

    # What is wrong, and where it arose.
    field: str | None = None
    expected: str | None = None
    got: str | None = None
    cause: str | None = None
    origin: str | None = None
    transform: str | None = None
    layer: str | None = None
    at: str | None = None

    # When it was found, and what was done about it.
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

    # The facts of a step that has failed.
    built: str | None = None
    inputs: tuple[str, ...] = ()
    other_fields: tuple[str, ...] = ()

    # How hard a training sample is.
    score: float | None = None
    seen: int | None = None

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        names = ("check", "index", "file", "field", "layer", "expected", "got", "score", "seen")
        values = {name: getattr(self, name) for name in names}
        shown = [f"{name}={value!r}" for name, value in values.items() if value is not None]
        return f"Finding({', '.join(shown)})"


_FIELDS = tuple(field.name for field in dataclasses.fields(Finding))


def amend(finding: Finding, **changes: Any) -> Finding:
    """Return a changed copy. It is several times faster than `dataclasses.replace`, for runs with many findings."""
    amended = object.__new__(Finding)
    vars(amended).update(vars(finding), **changes)
    return amended


def with_detail(finding: Finding, line: str) -> Finding:
    """Return the finding with one more line of detail at the end."""
    return amend(finding, details=(*finding.details, line))


def with_others(finding: Finding, others: Sequence[Finding]) -> Finding:
    """Return one finding for a sample that has several. The others become lines of its details."""
    if not others:
        return finding
    details = [f"also, {other.field or 'it'} {other.problem}" for other in others[:_MOST_OTHERS]]
    if len(others) > _MOST_OTHERS:
        details.append(f"and {len(others) - _MOST_OTHERS:,} more of its fields are bad")
    return amend(finding, details=(*finding.details, *details))


def names_a_sample(finding: Finding) -> bool:
    """Return True if the finding says which sample of the dataset or the stream it is about."""
    return finding.index is not None or finding.position is not None


def to_record(finding: Finding) -> dict[str, Any]:
    """Return a finding's fields by name, as logs and reports store them."""
    return {name: getattr(finding, name) for name in _FIELDS}


def from_record(record: Mapping[str, Any]) -> Finding:
    """Return the finding for a record that has been through JSON. Raise `ValueError` if it is malformed."""
    values = {name: _lists_to_tuples(record[name]) for name in _FIELDS if record.get(name) is not None}
    if "check" not in values:
        raise ValueError("a finding has no 'check'")
    for name, value in values.items():
        if not _has_the_right_type(name, value):
            raise ValueError(f"a finding's {name!r} is of type {type(value).__name__}")
    return Finding(**values)


def _lists_to_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_lists_to_tuples, value))
    return value


def _has_the_right_type(name: str, value: Any) -> bool:
    if name == "index":
        return True
    if name == "batch_indices":
        return isinstance(value, tuple)
    if name in ("files", "details", "help", "inputs", "other_fields"):
        return isinstance(value, tuple) and all(isinstance(item, str) for item in value)
    if name in ("position", "entry", "epoch", "batch", "worker", "rank", "seen"):
        return isinstance(value, int)
    if name == "score":
        return isinstance(value, (int, float))
    return isinstance(value, str)


def location(finding: Finding) -> str | None:
    """Return the finding's file, and the member inside it, as text that is safe to print."""
    if finding.file is None:
        return None
    text = clean(finding.file, 240)
    if finding.member:
        text += f", {clean(finding.member, 160)}"
    return text


def headline(finding: Finding) -> str:
    """Return the first line of the message, which must stand alone in a log."""
    problem = clean(finding.problem, 800)
    sample = _sample_name(finding)
    if sample is None:
        return problem
    file = location(finding)
    if file:
        return f"{sample} ({file}) {problem}"
    return f"{sample} {problem}"


def one_line(finding: Finding) -> str:
    """Return the short form of the message, for a warning that follows a full one of its kind."""
    remarks = [finding.check]
    if finding.field not in (None, "sample"):
        remarks.append(f"in {finding.field}")
    remarks.append(_action_text(finding))
    if finding.rank is not None:
        remarks.append(f"rank {finding.rank}")
    return f"{headline(finding)} ({clean('; '.join(filter(None, remarks)))})"


def render(finding: Finding) -> str:
    """Return the whole message: the headline, and a labelled line for each thing that is known."""
    rows: list[tuple[str, str | None]] = []
    is_a_fault_of_every_step = finding.blame == "nothing" and bool(finding.inputs)
    if finding.field != "sample" and not is_a_fault_of_every_step:
        rows.append(("field", finding.field))
    rows.append(("layer", finding.built))
    rows += [("got", line) for line in finding.inputs]
    rows += [("also", line) for line in finding.other_fields]
    if finding.layer:  # Other findings have it in their headline.
        rows.append(("got", finding.got))
    rows.append(("inside", finding.inner))
    rows += [("reads", file) for file in finding.files if file != finding.file]
    rows.append(("origin", finding.origin))
    rows.append(("at", finding.at))
    rows += [("detail", line) for line in finding.details]
    rows.append(("where", _where_text(finding)))
    if finding.index is None and not is_a_fault_of_every_step:
        rows.append(("batch", _indices_text(finding.batch_indices)))
    rows.append(("action", _action_text(finding)))
    rows.append(("repeat", _code_to_repeat(finding)))
    rows.append(("check", finding.check))
    rows += [("help", line) for line in finding.help]
    rows.append(("show", code_to_show(finding)))

    lines = [f"  {label + ':':7} {clean(text)}" for label, text in rows if text]
    return "\n".join([headline(finding), *lines])


def _sample_name(finding: Finding) -> str | None:
    """Return the subject of the headline, by the best that is known, or None if no one sample is meant."""
    if finding.index is not None:
        return f"sample {brief(finding.index)}"
    if finding.position is not None:
        if finding.worker is None:
            return f"the sample at position {finding.position} of the stream"
        return f"the sample at position {finding.position} of worker {finding.worker}'s stream"
    if finding.entry is not None:
        return f"the sample at position {finding.entry} of its batch"
    return None


def _where_text(finding: Finding) -> str:
    parts = {"epoch": finding.epoch, "batch": finding.batch, "rank": finding.rank, "worker": finding.worker}
    return ", ".join(f"{name} {number}" for name, number in parts.items() if number is not None)


def _indices_text(indices: Sequence[Any]) -> str:
    if not indices:
        return ""
    text = "samples " + ", ".join(map(brief, indices[:_MOST_INDICES]))
    if len(indices) > _MOST_INDICES:
        text += f" and {len(indices) - _MOST_INDICES:,} more"
    return text


def _action_text(finding: Finding) -> str:
    """Return what was done with the sample, where that does not go without saying."""
    if finding.action == "replaced":
        return f"replaced by {finding.substitute}"
    if finding.action == "dropped":
        return "dropped from its batch"
    if finding.action == "delivered" and finding.level == "error" and finding.layer is None:
        return "delivered as DataLoader would"
    return ""


def _key_as_code(finding: Finding) -> str:
    """Return the sample's key as it is typed, or nothing if it has none or that cannot be shown whole."""
    if finding.index is None:
        return ""
    key = brief(finding.index)
    if "..." in key:
        return ""
    return key


def _code_to_repeat(finding: Finding) -> str:
    """Return the expression that loads the sample again, if a loader found it."""
    key = _key_as_code(finding)
    if not key or finding.epoch is None:
        return ""
    return f"loader.dataset[{key}]"


def code_to_show(finding: Finding) -> str:
    """Return the call that shows the sample, unless loading it could crash or hang the process that makes the call."""
    key = _key_as_code(finding)
    if not key or finding.check in _ENDS_A_PROCESS:
        return ""
    dataset = "dataset" if finding.epoch is None else "loader.dataset"
    return f"safeloader.show({dataset}, [{key}], steps=True)"
