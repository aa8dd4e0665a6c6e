"""`mismatch`: which samples of a batch are the odd ones, and whether any can be called odd."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from .._fields import LONGEST_RECORD, Layout, Path, Trait, field_name
from .._findings import Fault, Finding
from .._messages import brief, shape_text

_MOST_LAYOUTS = 64
_SURE_HISTORY = 64
_PYTHON_NUMBERS = ("int64", "float64", "bool")


class Opinion(NamedTuple):
    """What samples from elsewhere in the dataset say of one field."""

    usual: Trait | None
    variants: int


# The last argument is True if two forms are tied, so that nothing else can tell which is the odd one.
AskOthers = Callable[[Path, Mapping[int, Trait], bool], Opinion | None]


class Dispute(NamedTuple):
    """A field on which a batch disagrees. If it is `variable`, `usual` is merely the commonest in the batch."""

    path: Path
    traits: dict[int, Trait]
    usual: Trait
    variable: bool


def comparable(trait: Trait) -> Trait:
    """The trait without what makes no difference between samples, such as Python ints among floats."""
    if trait.kind in ("number", "numbers") and trait.dtype in _PYTHON_NUMBERS:
        # As a tuple, a record would be a sequence.
        is_record = trait.kind == "numbers" and (trait.shape or (0,))[0] <= LONGEST_RECORD
        return Trait("sequence" if is_record else trait.kind, trait.shape)
    return trait._replace(flipped=False) if trait.flipped else trait


def usual_of(votes: collections.Counter[Trait]) -> Trait | None:
    """The trait that is the rule. Many different exceptions suggest that there is no rule."""
    needed = 2 / 3 if len(votes) <= 2 else 0.8
    return next((trait for trait, number in votes.most_common(1) if number >= needed * votes.total()), None)


class Referee:
    """Remembers what this epoch's batches agreed on, to judge one that disagrees."""

    def __init__(self) -> None:
        self._history: dict[tuple[tuple[Path, Trait], ...], int] = {}

    def saw(self, layout: tuple[tuple[Path, Trait], ...], samples: int) -> None:
        if layout in self._history or len(self._history) < _MOST_LAYOUTS:
            self._history[layout] = self._history.get(layout, 0) + samples

    def _remembered(self) -> dict[Path, collections.Counter[Trait]]:
        votes: dict[Path, collections.Counter[Trait]] = collections.defaultdict(collections.Counter)
        for layout, samples in self._history.items():
            for path, trait in layout:
                votes[path][comparable(trait)] += samples
        return votes

    def disputes(self, layouts: Mapping[int, Layout], misfits: Collection[int], ask: AskOthers) -> Iterator[Dispute]:
        """`layouts` maps each entry of the batch to its layout; `misfits` are the entries that fail the schema."""
        if len({tuple(layout.items()) for layout in layouts.values()}) < 2:
            return
        columns: dict[Path, dict[int, Trait]] = collections.defaultdict(dict)
        for entry, layout in layouts.items():
            for path, trait in layout.items():
                columns[path][entry] = trait
        remembered = self._remembered()
        explained: set[tuple[int, Path]] = set()
        for path in sorted(columns, key=len):
            traits = {
                entry: trait
                for entry, trait in columns[path].items()
                if not any((entry, path[:depth]) in explained for depth in range(len(path)))
            }
            if len({comparable(trait) for trait in set(traits.values())}) < 2:
                continue
            plain = {entry: comparable(trait) for entry, trait in traits.items()}
            usual = self._usual(path, plain, misfits, remembered[path], ask)
            reference = usual or collections.Counter(plain.values()).most_common(1)[0][0]
            explained.update((entry, path) for entry, trait in plain.items() if trait != reference)
            shown = next((traits[entry] for entry, trait in plain.items() if trait == reference), reference)
            yield Dispute(path, traits, shown, usual is None)

    def _usual(
        self,
        path: Path,
        traits: dict[int, Trait],
        misfits: Collection[int],
        history: collections.Counter[Trait],
        ask: AskOthers,
    ) -> Trait | None:
        fitting = {trait for entry, trait in traits.items() if entry not in misfits}
        if misfits and len(fitting) == 1:
            return fitting.pop()
        remembered = usual_of(history)
        if remembered is not None and history.total() >= _SURE_HISTORY:
            return remembered
        # A short history may itself come from adjacent bad files, which can also outvote the good ones in a batch.
        votes = collections.Counter(traits.values())
        commonest, number = votes.most_common(1)[0]
        guess = remembered if history else commonest if number >= 3 * (votes.total() - number) else None
        others = ask(path, traits, guess is None and len(votes) == 2)
        if others is not None and others.usual is not None:
            return others.usual
        return None if others is not None and others.variants > 2 else guess


def difference(path: Path, got: Trait, usual: Trait, others: str = "other samples") -> Fault:
    """The fault of a sample whose field is `got` where the rule is `usual`."""
    fault = Fault(Finding("mismatch", level="warning", field=field_name(path)), "type", path, got)
    verb, plural = "holds" if path else "is", "hold" if path else "are"
    ours, theirs = got.with_type, usual.with_type
    if got.keys is not None and usual.keys is not None and got.keys != usual.keys:
        extra, missing = sorted(got.keys - usual.keys, key=str), sorted(usual.keys - got.keys, key=str)
        parts = [f"has the extra key {brief(extra)[1:-1]}"] * bool(extra) + [
            f"lacks the key {brief(missing)[1:-1]}"
        ] * bool(missing)
        fault.amend(problem=f"{' and '.join(parts)}, unlike {others}", got=ours, expected=theirs)
        fault.amend(field=field_name((*path, (missing or extra)[0])))
        fault.advise("give every sample the same keys: the default collate keeps only those of a batch's first sample")
        return fault
    if got.kind == usual.kind and got.kind in ("tensor", "ndarray") and got.shape != usual.shape:
        fault.aspect, fault.wanted_shape = "shape", usual.shape
        verb, plural, ours, theirs = "has shape", "have", shape_text(got.shape or ()), shape_text(usual.shape or ())
    elif got.kind == usual.kind and got.shape != usual.shape:
        fault.aspect = "shape"
    elif got.kind == usual.kind and got.dtype and usual.dtype:
        fault.aspect = "dtype"
        verb, plural, ours, theirs = "has dtype", "have", got.dtype, usual.dtype
    fault.amend(problem=f"{verb} {ours}, but {others} {plural} {theirs}", got=ours, expected=theirs)
    return fault


def odd_samples(dispute: Dispute) -> list[Fault]:
    faults = []
    advice = variable_field(dispute.path, dispute.traits.values()).finding.help
    for entry, trait in dispute.traits.items():
        if comparable(trait) != comparable(dispute.usual):
            others = "the samples that it is batched with" if dispute.variable else "other samples"
            fault = difference(dispute.path, trait, dispute.usual, others)
            fault.entry = entry
            if dispute.variable:
                fault.aspect = "other"
                fault.amend(help=advice)
            faults.append(fault)
    return faults


def variable_field(path: Path, traits: Collection[Trait]) -> Fault:
    """The fault of a field that has no usual form, which blames no sample."""
    distinct = list(dict.fromkeys(traits))
    same_kind = len({trait.kind for trait in distinct}) == 1
    seen = ", ".join(str(trait) if same_kind else trait.with_type for trait in distinct[:4])
    seen += ", ..." if len(distinct) > 4 else ""
    if same_kind and len({trait.shape for trait in distinct}) > 1:
        advice = "pass a collate_fn that pads this field or keeps it as a list, or crop or resize it to one size"
    else:
        advice = "make __getitem__ return one type, dtype and set of keys for every sample, or pass a collate_fn"
    problem = f"{field_name(path)} varies from sample to sample ({seen}); no one sample is at fault"
    return Fault(Finding("mismatch", problem, "warning", field=field_name(path), got=seen, help=(advice,)), path=path)
