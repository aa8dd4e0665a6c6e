"""What every check reports: a `Finding` for users, inside a `Fault` while it is still being diagnosed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ._messages import render

if TYPE_CHECKING:
    from ._fields import Path, Trait

CHECKS = (
    "load",
    "schema",
    "mismatch",
    "collate",
    "transfer",
    "worker-died",
    "worker-stalled",
    "non-finite",
    "same-object",
    "drift",
    "transposed-list",
    "duplicate-stream",
    "shared-rng",
    "shared-handle",
    "in-place",
    "batch-as-channels",
    "batch-as-time",
    "batch-as-features",
    "loss-broadcast",
    "softmax-over-batch",
    "one-sample-output",
    "not-checked",
)

_MOST_OTHERS = 3

Level = Literal["error", "warning"]
Action = Literal["raised", "delivered", "replaced", "dropped"]
Aspect = Literal["raised", "type", "shape", "dtype", "stride", "values", "other"]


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
        elif name in ("position", "entry", "epoch", "batch", "worker"):
            right = isinstance(value, int)
        else:
            right = name == "index" or isinstance(value, str)
        if not right:
            raise ValueError(f"a finding's {name!r} is of type {type(value).__name__}")
    return Finding(**values)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@dataclasses.dataclass(slots=True)
class Fault:
    """A finding with the live evidence that diagnosis needs. It stays in the process that found it."""

    finding: Finding
    aspect: Aspect = "other"
    path: Path = ()
    got: Trait | None = None
    wanted_shape: tuple[int | str, ...] | None = None
    violates: Callable[[Any], bool] | None = None  # for "values": does this array show the fault?
    error: BaseException | None = None
    entry: int | None = None  # the sample's place in its batch; None when no one sample is at fault
    deliverable: bool = True  # would the stock loader have delivered it?
    fatal: bool = False  # raises whatever the mode

    def amend(self, **changes: Any) -> None:
        self.finding = amend(self.finding, **changes)

    def advise(self, *lines: str) -> None:
        self.amend(help=tuple(dict.fromkeys((*self.finding.help, *lines))))
