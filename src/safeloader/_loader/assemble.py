"""From samples to a parcel. `assemble` is the passing path; `Review` takes over when a batch does not pass it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from .._checks.samples import transposed_lists
from .._diagnose.culprit import Diagnoser
from .._fields import Layout, Path, TooDeep, copy_containers, walk
from .._findings import Fault
from . import compat
from .buffers import Pool
from .context import Context
from .explain import explain
from .parcel import MISSING, Draft, Parcel
from .plan import Plan, Suspect, default_is_cpu
from .review import Review
from .settings import Settings
from .transport import Unsendable


class Assembler:
    """One for each fetcher. `spares` loads drafts from neighbouring batches, and `seal` readies a batch to travel."""

    def __init__(
        self, collate: Any, settings: Settings, dataset: Any, *, batched: bool, stream: bool, pool: Pool | None
    ) -> None:
        self.options, self.batched = settings.options, batched
        self.spec = None if "schema" in self.options.ignore else settings.spec
        self.finite = "non-finite" not in self.options.ignore
        self.collate_fn = collate if collate is not None else default_collate if batched else default_convert
        self.default = batched and self.collate_fn is default_collate
        info = get_worker_info()
        self.worker = info.id if info is not None and (dataset is None or dataset is info.dataset) else None
        self.refills = True  # an emptied batch is refilled unless the iterator can skip it
        self.context = Context(dataset, info.num_workers if info and self.worker is not None else 1)
        self.diagnoser = Diagnoser(dataset, stream=stream)
        self.pool = pool
        self.spares: Callable[[int], Iterable[Draft]] = lambda size: ()
        self.seal: Callable[[Any], Any] = lambda batch: batch
        self.on_stage: Callable[[int], None] = lambda stage: None
        self.wait_for_turn: Callable[[], bool] = lambda: True
        self.last_good: Draft | None = None  # one sample, to stand in where a whole batch is bad
        self.plan: Plan | None = None
        self._registered = compat.registered_types() if self.default else ()
        self._noted: set[Any] = set()
        self._examined: Layout | None = None

    def assemble(self, draft: Draft) -> Parcel:
        rescuing = self.options.rescue != "raised"
        entries = sorted({0, len(draft.samples) - 1}) if rescuing and draft.samples else []
        copies = {entry: copy_containers(draft.samples[entry]) for entry in entries}  # a collate may pop from them
        parcel = self._assemble(draft)
        if draft.opened is not None:
            draft.opened.settle()
        for entry, sample in copies.items():
            if entry not in draft.faulty and parcel.size and sample is not MISSING:
                start = None if draft.start is None else draft.start + entry
                self.last_good = (
                    Draft([sample], draft.keys and [draft.keys[entry]], start=start) if draft.whole is None else None
                )
        return parcel

    def _assemble(self, draft: Draft) -> Parcel:
        if "same-object" not in self.options.ignore and (alias := self.context.same_object(draft, len(draft.samples))):
            draft.faults.append(alias)
        if self._registered and any(map(self.holds_registered, draft.samples[:1])):
            self.default, self._registered = False, ()  # its handler may pad, so samples may differ
        if self.default and not draft.faults and draft.whole is None and (stacked := self.stack(draft.samples)):
            try:
                return self.passed(draft, self.seal(stacked[0]), stacked[1])
            except Unsendable:
                pass
        return Review(self, draft).run()

    def stack(self, samples: list[Any]) -> tuple[Any, Plan] | None:
        """The batch, if its samples are alike, fit the schema and hold no NaN."""
        for fresh in (False, True):
            try:
                if fresh:
                    self.plan = self.make_plan(samples[0])
                if self.plan is not None and self.plan.on_cpu == default_is_cpu():
                    if self.pool is not None:
                        self.pool.begin()
                    return self.plan.stack(samples), self.plan
            except Suspect:
                break
            except Exception:
                continue
        return None

    def may_replay(self, raising: bool) -> bool:
        """A worker runs ahead of the training loop, which may stop before it gets to this batch's error."""
        return self.options.replays(raising) and (self.options.replay or self.wait_for_turn())

    def make_plan(self, sample: Any) -> Plan:
        return Plan(sample, self.spec, self.finite, self.pool)

    def passed(self, draft: Draft, sealed: Any, plan: Plan) -> Parcel:
        size = len(draft.samples)
        parcel = Parcel(sealed, draft.keys, size, size, stacked=True)
        self.context.referee.saw(plan.key, size)
        if remarks := self.remarks(parcel, plan.layout, plan.declared):
            draft.faults += remarks
            parcel.findings = explain(self, draft)
        self.context.delivered(draft.keys)
        return parcel

    def remarks(self, parcel: Parcel, layout: Layout, declared: dict[Path, Any]) -> list[Fault]:
        """The checks of a layout that all samples of a batch share."""
        faults = []
        if layout is not self._examined:
            self._examined = layout
            faults = [fault for fault in transposed_lists(layout) if self.is_news(fault)]
        parcel.shapes, drifted = self.context.drift(parcel.seen, layout, declared)
        return [*faults, drifted] if drifted else faults

    def is_news(self, fault: Fault) -> bool:
        key = (fault.finding.check, fault.finding.field)
        news = key not in self._noted
        self._noted.add(key)
        return news

    def collate(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples if self.batched else samples[0])

    def holds_registered(self, sample: Any) -> bool:
        try:
            return any(isinstance(value, self._registered) for _, value, _ in walk(sample))
        except TooDeep:
            return False
