"""How often a sample is loaded: again after a transient error, and never once it has crashed or hung a worker."""

from __future__ import annotations

import os
import time
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .._core.datasets import hashable_key, plain_key
from .._core.faults import Fault, load_fault
from .._core.findings import Finding
from .._core.outside_causes import causes_of, is_transient, machine_advice
from .._core.text import brief, count, error_text
from .status import SERIAL, WorkerStatus

FIRST_PAUSE = 0.1  # seconds; each further pause is twice as long
_LONGEST_PAUSE = 30.0
_TICK = 0.05  # seconds between two signs of life during a pause


class _CrashedBefore(Exception):
    """Raised in place of a load that is known to crash or hang its worker. `finding` describes that earlier event."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Attempts:
    """Loads samples for one reader, with the user's `retries`, and refuses those in `crashed_samples`.

    Where neither applies, `loads_just_once` is True, and the reader saves time by calling the dataset itself.
    """

    def __init__(
        self,
        status: WorkerStatus,
        retries: int = 0,
        crashed_samples: Mapping[Hashable, Finding] = types.MappingProxyType({}),
    ) -> None:
        self._status = status
        self._retries = retries
        self._crashed_samples = crashed_samples
        self._retried: list[Finding] = []
        self.loads_just_once = not retries and not crashed_samples

    def load(self, function: Callable[[Any], Any], argument: Any, keys: Sequence[Any]) -> Any:
        """Return `function(argument)`, which loads the samples of `keys`. A transient error leads to another try."""
        if self._crashed_samples:
            self._refuse_crashed_samples(keys)
        recovery = None
        for failures in range(self._retries + 1):
            try:
                loaded = function(argument)
            except Exception as error:
                if failures == self._retries or not _is_worth_another_try(error):
                    raise
                recovery = retried_finding(causes_of(error)[-1], keys, failures + 1)
            else:
                if recovery is not None:
                    self._retried.append(recovery)
                return loaded
            self._pause(failures)

    def _refuse_crashed_samples(self, keys: Sequence[Any]) -> None:
        for key in keys:
            finding = self._crashed_samples.get(hashable_key(key))
            if finding is not None:
                raise _CrashedBefore(finding)

    def _pause(self, earlier_pauses: int) -> None:
        """Wait before the next try, and show signs of life meanwhile, or the pause would be taken for a hang."""
        doublings = min(earlier_pauses, 32)  # A float cannot hold every power of two.
        deadline = time.monotonic() + min(FIRST_PAUSE * 2**doublings, _LONGEST_PAUSE)
        while True:
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self._status.words[SERIAL] += 1
            time.sleep(min(left, _TICK))

    def fault(self, error: BaseException, entry: int | None) -> Fault:
        """Return the fault for an error that loading has raised. `entry` is None if it is no one sample's."""
        if isinstance(error, _CrashedBefore):
            return Fault(error.finding, entry=entry, deliverable=False, is_settled=True)
        fault = load_fault(error, entry)
        if self.has_retried(fault):
            fault.add_detail(f"it was tried {self._retries + 1} times")
        return fault

    def has_retried(self, fault: Fault) -> bool:
        """Return True if the load behind this fault was tried again, and failed every time."""
        if not self._retries or fault.error is None or fault.fatal:
            return False
        return is_transient(fault.error)

    def take_retried(self) -> list[Finding]:
        """Return a warning for each load since the last call that succeeded, though not at once."""
        retried = self._retried
        self._retried = []
        return retried


def _is_worth_another_try(error: Exception) -> bool:
    """Return True for an error that may pass. A machine that has run out of memory or files would only fail again."""
    return is_transient(error) and not machine_advice(error)


def retried_finding(error: BaseException, keys: Sequence[Any], failures: int) -> Finding:
    """Return the warning to give if the next try succeeds. It is made now, so that the error need not be kept."""
    problem = f"loaded after {count(failures, 'failed attempt')}: {error_text(error)}"
    index = None
    if len(keys) == 1:
        index = plain_key(keys[0])
    else:
        problem = f"samples {brief(plain_key(list(keys)))} {problem}"
    files: tuple[str, ...] = ()
    path = getattr(error, "filename", None)
    if isinstance(path, (str, bytes, os.PathLike)):
        files = (os.fsdecode(path),)
    return Finding(
        "retried",
        problem,
        "warning",
        index=index,
        files=files,
        cause=type(error).__name__,
        action="delivered",
        blame="nothing",
        help=("the sample is fine; if this is frequent, look at the storage or the network",),
    )
