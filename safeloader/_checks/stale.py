"""`stale-workers`: persistent workers keep the copy of the dataset that they started with.

At the start of each epoch the main process compares the dataset with how it was then. What has changed may be the
work of loading, as when the loop reads a sample and fills a cache, or it may be in shared memory. In both cases the
workers' copies have changed in the same place. So the workers are asked, and only the rest is reported.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._core.findings import Finding, with_detail
from .._core.user_code import may_fail
from .attributes import UNKNOWN, Attribute, attributes_of, checksum_of

_MOST_OTHERS = 3
_ADVICE = (
    "pass persistent_workers=False, or keep what changes in shared memory, such as a multiprocessing.Value; "
    'if loading never reads it, pass ignore="stale-workers"'
)


class Change(NamedTuple):
    """A value of the dataset as the workers were given it, and as the main process has it now."""

    before: Attribute
    now: Attribute


def stale_workers(changes: Sequence[Change]) -> Finding:
    """Return the warning for changes that the workers have not seen. The first is the nearest to the dataset."""
    before, now = changes[0]
    problem = f"{now.name} has changed since the workers started, but with persistent_workers=True they never see that"
    details = []
    if before.is_scalar and now.is_scalar:
        details.append(f"it is {now.text} here, and still {before.text} in the workers")
    names = dict.fromkeys(change.now.name for change in changes)
    others = [name for name in names if not name.startswith(now.name + ".") and name != now.name]
    if others:
        details.append(f"also changed: {', '.join(others[:_MOST_OTHERS])}")
    return Finding("stale-workers", problem, "warning", details=tuple(details), help=(_ADVICE,))


def changed_in_this_copy(dataset: Any, first_checksums: Collection[int]) -> set[int]:
    """In a worker, return those of the `first_checksums` whose values its copy of the dataset no longer has."""
    present = (checksum_of(expression, attribute) for expression, attribute in attributes_of(dataset).items())
    return set(first_checksums).difference(present)


class DatasetChanges:
    """Follows, in the main process, what becomes of the dataset that one set of persistent workers was given."""

    def __init__(self, dataset: Any, workers: int) -> None:
        """It is made just before the workers start."""
        self._dataset = dataset
        self._workers = workers
        self._first = attributes_of(dataset)
        self._groups = {checksum_of(expression, value): value.group for expression, value in self._first.items()}
        self._changed_by_workers: set[str] = set()  # groups
        self._suspects: list[Change] = []
        self._answered: set[int] = set()  # workers, in this epoch

    @property
    def first_checksums(self) -> tuple[int, ...]:
        """What the workers compare their copies with."""
        return tuple(self._groups)

    def note_start(self) -> None:
        """Pass over what starting the workers and the sampler has changed, such as a length that is now cached."""
        started = attributes_of(self._dataset)
        self._first = {place: value for place, value in self._first.items() if started.get(place) == value}

    def begin_epoch(self) -> bool:
        """Look for changes. Return True if there are some about which the workers must be asked."""
        self._answered = set()
        self._suspects = []
        for expression, now in attributes_of(self._dataset).items():
            before = self._first.get(expression)
            if before is None or before.text == now.text or UNKNOWN in (before.text, now.text):
                continue
            if self._is_the_workers_own(now) or _may_be_built_on_first_use(expression, before, now):
                continue
            if not self._is_the_length(now):
                self._suspects.append(Change(before, now))
        return bool(self._suspects)

    def _is_the_length(self, attribute: Attribute) -> bool:
        """Return True for a number that may serve only `__len__`, which the workers never call."""
        if not attribute.is_scalar or not attribute.text.isdecimal() or isinstance(self._dataset, IterableDataset):
            return False
        with may_fail():  # The user's dataset need not have a length.
            return int(attribute.text) == len(self._dataset)
        return False

    def _is_the_workers_own(self, attribute: Attribute) -> bool:
        """Return True if a worker's copy has changed in this attribute, or in one that holds it."""
        group = attribute.group
        while group:
            if group in self._changed_by_workers:
                return True
            group = group.rpartition(".")[0]
        return False

    def add_answer(self, worker: int, changed: Collection[int]) -> list[Finding]:
        """Note a worker's result of `changed_in_this_copy`. Once all have answered, return the findings."""
        self._changed_by_workers.update(self._groups[checksum] for checksum in changed)
        self._answered.add(worker)
        if len(self._answered) < self._workers:
            return []
        return self.findings()

    def findings(self) -> list[Finding]:
        """Return what follows from the answers so far. A worker that has no batch to send never answers."""
        unseen = self._unseen()
        self._suspects = []
        if not unseen or not self._answered:
            return []
        return [stale_workers(unseen)]

    def with_possible_cause(self, finding: Finding) -> Finding:
        """Return the finding of a failed load with a change that the workers have missed, such as a longer list.

        Its error may end the run before all workers have answered.
        """
        unseen = self._unseen()
        if finding.check != "load" or not unseen:
            return finding
        return with_detail(finding, stale_workers(unseen).problem)

    def _unseen(self) -> list[Change]:
        return [change for change in self._suspects if not self._is_the_workers_own(change.now)]


def _may_be_built_on_first_use(expression: str, before: Attribute, now: Attribute) -> bool:
    """Return True if None has given way to something that no worker need have built yet.

    That is a private attribute, such as statistics that only the loop asks for, or the data of one of many parts.
    """
    if before.text != "None" or now.is_callable:
        return False
    is_private = now.name.rpartition(".")[2].startswith("_")
    is_of_one_part = "[" in expression and not now.is_scalar
    return is_private or is_of_one_part
