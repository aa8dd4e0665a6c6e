"""The careful path: look at each sample, and leave out what the policy says."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .._checks import aliasing
from .._checks.mismatch import Dispute, Opinion, odd_samples, variable_field
from .._checks.samples import non_finite_fields
from .._datasets import plain_key
from .._errors import Cause, warn
from .._fields import Layout, Path, TooDeep, Trait, copy_containers, family, leaves, read_out
from .._findings import Fault, Finding
from .._options import LEFT_OUT
from .._schema.match import Match
from .._schema.values import non_finite
from .blame import Inquiry, collate_name, layouts_of
from .context import Survey
from .explain import explain
from .parcel import MISSING, Draft, Parcel
from .slots import COLLATING, DIAGNOSING
from .transport import pickling_error

if TYPE_CHECKING:
    from .assemble import Assembler

_TIE_BREAKERS = 2


def surely_finite(batch: Any) -> bool:
    try:
        return all(family(value) not in ("other", "lazy") and non_finite(value) is None for _, value in leaves(batch))
    except TooDeep:
        return False


class Review:
    """One batch under a custom collate, or one that the passing path did not take."""

    def __init__(self, assembler: Assembler, draft: Draft) -> None:
        self._assembler, self._draft = assembler, draft
        self._options = assembler.options
        self._faults = draft.faults
        self._declared: dict[Any, Any] = {}
        self._tried_spares = self._surveyed = False

    def run(self) -> Parcel:
        draft = self._draft
        parcel = Parcel(None, None, 0, len(draft.samples), self._assembler.default and draft.whole is None)
        if not any(fault.finding.check == "load" for fault in self._with_action("raised")):
            self.check_schema()
        self._announce_if_huge()
        while not self._with_action("raised") and not self._collate(parcel):
            pass
        if self._faults:
            self._assembler.on_stage(DIAGNOSING)
            parcel.cause = self._cause(parcel.stuck)
            parcel.findings = explain(self._assembler, draft, parcel.stuck)
        self._assembler.context.delivered(parcel.keys)
        return parcel

    def _cause(self, stuck: bool) -> Cause | None:
        """The user's exception behind the error that this batch raises. torch's own would add nothing."""
        fault = next(iter(self._faults if stuck else self._with_action("raised")), None)
        if fault is None or fault.error is None:
            return None
        if fault.finding.cause is None and fault.finding.check not in self._options.ignore:
            return None
        return Cause.of(fault.error, keep_class=fault.finding.check != "transfer")

    def _with_action(self, *actions: str) -> list[Fault]:
        return [fault for fault in self._faults if self._options.action(fault) in actions]

    def kept(self) -> dict[int, Any]:
        out = {fault.entry for fault in self._with_action(*LEFT_OUT, "raised")}
        return {entry: sample for entry, sample in enumerate(self._draft.samples) if entry not in out}

    def check_schema(self) -> None:
        spec = self._assembler.spec
        for entry, sample in self.kept().items() if spec is not None else ():
            if sample is MISSING:
                self._not_checked(
                    "the schema is not checked: __getitems__ returns a batch whose samples cannot be told apart"
                )
                return
            match = Match(spec, sample)
            self._declared = match.arrays
            for fault in match.faults:
                fault.entry = entry
            self._faults += match.faults

    def _not_checked(self, problem: str) -> None:
        fault = Fault(Finding("not-checked", problem, "warning"))
        if self._assembler.is_news(fault):
            self._faults.append(fault)

    def _announce_if_huge(self) -> None:
        """A wrong batch that is to be delivered may exhaust memory before its warning does."""
        errors = [fault for fault in self._with_action("delivered") if fault.finding.level == "error"]
        if errors and not self._with_action("raised") and (kept := self.kept()):
            size = aliasing.bytes_in(next(iter(kept.values()))) * len(kept)
            if size > aliasing.HUGE:
                first = errors[0].finding
                problem = f"about to stack {size / aliasing.HUGE:.1f} GiB that fail the check: {first.problem}"
                warn(Finding(first.check, problem, "warning", field=first.field, help=first.help))

    def _collate(self, parcel: Parcel) -> bool:
        """Try to make the batch. False means that more samples were found to be bad."""
        assembler, draft, kept = self._assembler, self._draft, self.kept()
        samples, keys = self._fill(kept)
        if not samples:
            # Where no other sample could even be tried, the batch is dropped if the iterator can skip it.
            replacing = self._options.rescue == "replaced" and self._tried_spares
            parcel.stuck = bool(draft.samples) and (replacing or assembler.refills)
            if draft.samples:
                return True
        assembler.on_stage(COLLATING)
        try:
            stacked = assembler.stack(samples) if parcel.stacked and self._faults else None
            if stacked is not None:
                batch = stacked[0]
            elif draft.whole is not None:
                batch = assembler.collate_fn(draft.whole(keys or []))
            else:
                if not assembler.default:  # it may sort the list or pop from the samples, and we may need them again
                    draft.samples = [copy_containers(sample) for sample in draft.samples]
                    kept = {entry: draft.samples[entry] for entry in kept}
                batch = assembler.collate(samples)
            parcel.batch = assembler.seal(batch)
        except Exception as error:
            assembler.on_stage(DIAGNOSING)
            self._blame(kept, error)
            return False
        parcel.keys, parcel.size = keys, max(len(samples), 1)
        if stacked is not None:
            assembler.context.referee.saw(stacked[1].key, len(kept))
            self._faults += assembler.remarks(parcel, stacked[1].layout, stacked[1].declared) if kept else []
        else:
            self._look_for_warnings(parcel, kept, batch)
        return True

    def _look_for_warnings(self, parcel: Parcel, kept: dict[int, Any], batch: Any) -> None:
        assembler = self._assembler
        if parcel.stacked and kept:
            layouts = layouts_of(kept)
            disputes = [] if "mismatch" in self._options.ignore else list(self._disputes(layouts, failed=False))
            misfits = {fault.entry for fault in self._faults}
            for dispute in disputes:
                if dispute.variable:
                    self._faults.append(variable_field(dispute.path, dispute.traits.values()))
                else:
                    self._faults += [fault for fault in odd_samples(dispute) if fault.entry not in misfits]
            if not disputes and not misfits & set(kept):
                layout = next(iter(layouts.values()))
                assembler.context.referee.saw(tuple(layout.items()), len(kept))
                self._faults += assembler.remarks(parcel, layout, self._declared)
        if assembler.finite and not surely_finite(read_out(batch) if parcel.stacked else batch):
            reported = {(fault.entry, fault.path) for fault in self._faults if fault.aspect == "values"}
            try:
                for entry, sample in kept.items():
                    for fault in non_finite_fields(read_out(sample) if parcel.stacked else sample):
                        fault.entry = entry
                        self._faults += [fault] if (entry, fault.path) not in reported else []
            except TooDeep as error:
                self._not_checked(f"values are not checked: a sample {error}")

    def _disputes(self, layouts: Mapping[int, Layout], failed: bool = True) -> Iterable[Dispute]:
        """`failed` means that the samples cannot be collated."""
        assembler, draft = self._assembler, self._draft
        misfits = {
            f.entry
            for f in self._faults
            if f.entry is not None and f.finding.check == "schema" and f.aspect != "values"
        }

        def survey(tied: bool) -> Survey:
            if assembler.may_replay(raising=failed and self._options.rescue == "raised"):
                return assembler.context.survey_apart(draft)
            # Some sample must be left out, and only others can tell which.
            spares = itertools.islice(assembler.spares(_TIE_BREAKERS), 4 if failed and tied else 0)
            loaded = [
                pair for spare in spares for pair in zip(spare.keys or (), spare.samples) if pair[1] is not MISSING
            ]
            return [(plain_key(key), layouts_of({0: sample}, assembler.default)[0]) for key, sample in loaded]

        def ask(path: Path, traits: Mapping[int, Trait], tied: bool) -> Opinion | None:
            if not self._surveyed:
                self._surveyed = True
                return assembler.context.ask_others(draft, path, traits, lambda: survey(tied))
            return assembler.context.ask_others(draft, path, traits, list)

        assembler.on_stage(DIAGNOSING)
        return assembler.context.referee.disputes(layouts, misfits, ask)

    def _blame(self, kept: dict[int, Any], error: Exception) -> None:
        assembler = self._assembler
        name = None if assembler.default else collate_name(assembler.collate_fn)
        inquiry = Inquiry(kept, error, assembler.collate, name, self._disputes, self._options.rescue != "raised")
        try:
            found = inquiry.culprits() if kept and self._draft.whole is None else [inquiry.of_the_batch()]
        except Exception:
            found = [inquiry.of_the_batch()]
        misfits = {fault.entry: fault for fault in reversed(self._faults) if fault.finding.check == "schema"}
        for fault in found:
            if fault.entry in misfits:
                misfits[fault.entry].deliverable = False
            else:
                self._faults.append(fault)

    def _fill(self, kept: dict[int, Any]) -> tuple[list[Any], list[Any] | None]:
        """The samples to collate, substitutes included, and their keys."""
        draft = self._draft
        if len(kept) == len(draft.samples):
            return draft.samples, draft.keys
        chosen = {entry: (draft, entry) for entry in kept}
        if self._options.rescue == "replaced" or (not kept and self._assembler.refills):
            wary = {fault.entry for fault in self._faults}
            donors = (
                [place for entry, place in chosen.items() if entry not in wary]
                or list(chosen.values())
                or self._spares()
            )
            empty = [entry for entry in range(len(draft.samples)) if entry not in kept]
            chosen |= dict(zip(empty, itertools.cycle(donors)))
        for fault in self._with_action(*LEFT_OUT):
            donor = chosen.get(fault.entry) if fault.entry is not None else None
            fault.amend(substitute=donor[0].name(donor[1]) if donor else None)
        places = sorted(chosen.items(), key=lambda item: item[0])
        samples = [
            source.samples[at] if entry in kept else copy_containers(source.samples[at])
            for entry, (source, at) in places
        ]
        return samples, None if draft.keys is None else [source.keys[at] for _, (source, at) in places if source.keys]

    def _spares(self) -> list[tuple[Draft, int]]:
        """An earlier good sample, or else those of a neighbouring batch, whose own faults wait for their own turn."""
        assembler = self._assembler
        if assembler.last_good is not None:
            return [(assembler.last_good, 0)]
        for spare in assembler.spares(len(self._draft.samples)):
            self._tried_spares = True
            Review(assembler, spare).check_schema()
            faulty = {
                fault.entry
                for fault in spare.faults
                if fault.finding.check != "schema" or self._options.action(fault) != "delivered"
            }
            good = {entry: sample for entry, sample in enumerate(spare.samples) if entry not in faulty}
            spare.faults.clear()
            if assembler.default and good:
                layouts = {entry: tuple(layout.items()) for entry, layout in layouts_of(good).items()}
                commonest = collections.Counter(layouts.values()).most_common(1)[0][0]
                good = {entry: sample for entry, sample in good.items() if layouts[entry] == commonest}
            if spare.whole is None:
                good = {entry: sample for entry, sample in good.items() if self._collates(sample)}
            if good:
                if spare.whole is None:
                    first = next(iter(good))
                    assembler.last_good = Draft([copy_containers(good[first])], spare.keys and [spare.keys[first]])
                    assembler.last_good.start = None if spare.start is None else spare.start + first
                return [(spare, entry) for entry in good]
        return []

    def _collates(self, sample: Any) -> bool:
        try:
            batch = self._assembler.collate([copy_containers(sample) for _ in self._draft.samples[:2]])
            return self._assembler.worker is None or pickling_error(batch) is None
        except Exception:
            return False
