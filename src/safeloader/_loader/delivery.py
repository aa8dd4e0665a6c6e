"""Opening parcels in the main process, where findings are counted and issued as their batch is delivered."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NoReturn

from .._checks import handles
from .._checks.workers import Comparison
from .._errors import sample_error
from .._findings import Finding, amend
from .._policy import Epoch
from . import compat
from .parcel import Parcel

if TYPE_CHECKING:
    from .collate import Checked


class Delivery:
    """One epoch."""

    def __init__(self, checked: Checked) -> None:
        self._options = checked.settings.options
        self._steadiness = checked.steadiness
        self._comparison = Comparison()
        self._pid = os.getpid()
        self.epoch = Epoch(checked.ledger, self._options, checked.settings.source)

    def open(self, parcel: Parcel) -> Any:
        epoch, findings = self.epoch, parcel.findings
        epoch.batches += 1
        epoch.seen += parcel.seen
        if parcel.first_of:
            epoch.dataset = parcel.first_of
        if parcel.signs is not None and parcel.worker is not None:
            self._warn(self._comparison.add(parcel.worker, parcel.signs))
        if parcel.seen == 1 and parcel.stacked and not self._steadiness.confirms(parcel.shapes) and findings:
            findings = [finding for finding in findings if finding.check != "drift"]
        if findings:
            if self._comparison.shares_handle:
                advice = f"the sample may be fine, as the workers share an open file: {handles.ADVICE}"
                findings = [amend(finding, help=(advice,)) for finding in findings]
            if findings[0].action == "raised" and findings[0].check in self._options.ignore and parcel.cause:
                self._raise_as_torch_would(parcel)
            epoch.report(findings, epoch.batches - 1, parcel.cause, parcel.stuck)
        return parcel.batch

    def _raise_as_torch_would(self, parcel: Parcel) -> NoReturn:
        live = parcel.cause.live if parcel.cause else None
        if live is not None and not isinstance(live, StopIteration):
            raise live
        raise sample_error(parcel.findings[0], parcel.cause)

    def _warn(self, findings: list[Finding]) -> None:
        wanted = [
            amend(finding, action="delivered") for finding in findings if finding.check not in self._options.ignore
        ]
        if wanted:
            self.epoch.report(wanted)

    def finish(self) -> None:
        self._warn(self._comparison.at_end())
        self.epoch.close()

    def abandon(self) -> None:
        if self._pid == os.getpid():
            self.epoch.close_quietly()


class _Failure(compat.ExceptionWrapper):
    """torch calls `reraise` when this batch's turn comes."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def reraise(self) -> NoReturn:
        raise self._errors.pop()


class Doorstep:
    """Delivery under an iterator that is not ours. It sees each parcel only as it comes off the queue."""

    def __init__(self) -> None:
        self._delivery: Delivery | None = None
        self._workers: set[int | None] = set()

    def open(self, checked: Checked, parcel: Parcel) -> Any:
        try:
            if self._delivery is None or (parcel.first_of is not None and parcel.worker in self._workers):
                earlier, self._delivery, self._workers = self._delivery, Delivery(checked), set()
                if earlier is not None:
                    earlier.finish()
            self._workers.add(parcel.worker)
            return self._delivery.open(parcel)
        except Exception as error:
            return _Failure(error)

    def abandon(self) -> None:
        if self._delivery is not None:
            self._delivery.abandon()
