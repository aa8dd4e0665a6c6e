"""How often a sample is loaded: again after a transient error, and never once it has brought a worker down."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .._core.datasets import hashable_key, plain_key
from .._core.exceptions import causes_of, is_transient, machine_advice
from .._core.faults import Fault, load_fault
from .._core.findings import Finding
from .._core.text import brief, count, error_text
from .status import SERIAL, WorkerStatus

FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
_TICK = 0.05


class Convicted(Exception):
    """Stands for the crash or hang that loading this sample would cause."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Attempts:
    def __init__(
        self, status: WorkerStatus, retries: int = 0, convicted: Mapping[Hashable, Finding] | None = None
    ) -> None:
        self._status, self._retries, self._convicted = status, retries, convicted or {}
        self._retried: list[Finding] = []
        self.are_plain = not (retries or convicted)  # each sample is loaded just once

    def load(self, function: Callable[[Any], Any], argument: Any, keys: Sequence[Any]) -> Any:
        """`function(argument)`, which loads the samples of `keys`."""
        for key in keys if self._convicted else ():
            if (finding := self._convicted.get(hashable_key(key))) is not None:
                raise Convicted(finding)
        recovery = None
        for tries in range(self._retries + 1):
            try:
                loaded = function(argument)
            except Exception as error:
                if tries == self._retries or not is_transient(error) or machine_advice(error):
                    raise
                recovery = _recovery(causes_of(error)[-1], keys, tries + 1)
            else:
                self._retried += [recovery] if recovery else []
                return loaded
            self._pause(min(FIRST_PAUSE * 2 ** min(tries, 32), _LONGEST_PAUSE))

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._status.words[SERIAL] += 1  # or the pause would be taken for a hang
            time.sleep(min(left, _TICK))

    def fault(self, error: BaseException, entry: int | None) -> Fault:
        if isinstance(error, Convicted):
            return Fault(error.finding, entry=entry, deliverable=False, is_settled=True)
        fault = load_fault(error, entry)
        if self.has_retried(fault):
            fault.amend(details=(*fault.finding.details, f"it was tried {self._retries + 1} times"))
        return fault

    def has_retried(self, fault: Fault) -> bool:
        return bool(self._retries) and fault.error is not None and is_transient(fault.error) and not fault.fatal

    def take_retried(self) -> list[Finding]:
        retried, self._retried = self._retried, []
        return retried


def _recovery(error: BaseException, keys: Sequence[Any], failures: int) -> Finding:
    problem = f"loaded after {count(failures, 'failed attempt')}: {error_text(error)}"
    path = getattr(error, "filename", None)
    return Finding(
        "retried",
        problem if len(keys) == 1 else f"samples {brief(plain_key(list(keys)))} {problem}",
        "warning",
        index=plain_key(keys[0]) if len(keys) == 1 else None,
        files=(os.fsdecode(path),) if isinstance(path, (str, bytes, os.PathLike)) else (),
        cause=type(error).__name__,
        action="delivered",
        blame="nothing",
        help=("the sample is fine; if this is frequent, look at the storage or the network",),
    )
