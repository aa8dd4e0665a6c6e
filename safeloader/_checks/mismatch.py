"""`mismatch`: which samples of a batch are the odd ones, and whether any can be called odd."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from .._core.census import Census, FieldCensus, comparable
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout, field_name
from .._core.findings import Finding
from .._core.text import brief, shape_text

_SURE_HISTORY = 64
_SCAN = "safeloader.scan(dataset) shows what is usual, and lists the odd samples; a schema= names them at once"


class Opinion(NamedTuple):
    """What samples from elsewhere in the dataset say of one field."""

    usual: FieldType | None  # None if the field varies


# The last argument is True if nothing else can tell which form is the odd one.
AskOthers = Callable[[FieldPath, Mapping[int, FieldType], bool], Opinion | None]


class Disagreement(NamedTuple):
    """A field on which a batch disagrees. If it is `variable`, `usual` is merely the commonest in the batch."""

    path: FieldPath
    field_types: dict[int, FieldType]
    usual: FieldType
    variable: bool
    is_undecided: bool = False  # One form may well be the odd one, but nothing shows which.


class ShapeCensus(Census):
    """The census of one epoch's earlier samples, which judges a batch that disagrees."""

    def __init__(self, trusts_majority: bool = True) -> None:
        """Bad files often lie side by side, so the majority of a batch in the dataset's order is not to be trusted."""
        super().__init__()
        self._trusts_majority = trusts_majority

    def disagreements(
        self, layouts: Mapping[int, Layout], misfits: Collection[int | None], ask: AskOthers
    ) -> Iterator[Disagreement]:
        """`layouts` maps each entry of the batch to its layout; `misfits` are the entries that fail the schema."""
        if len({tuple(layout.items()) for layout in layouts.values()}) < 2:
            return
        columns: dict[FieldPath, dict[int, FieldType]] = collections.defaultdict(dict)
        for entry, layout in layouts.items():
            for path, field_type in layout.items():
                columns[path][entry] = field_type
        explained: set[tuple[int, FieldPath]] = set()
        for path in sorted(columns, key=len):
            field_types = {
                entry: field_type
                for entry, field_type in columns[path].items()
                if not any((entry, path[:depth]) in explained for depth in range(len(path)))
            }
            if len({comparable(field_type) for field_type in set(field_types.values())}) < 2:
                continue
            plain = {entry: comparable(field_type) for entry, field_type in field_types.items()}
            opinion = self._opinion(path, field_types, misfits, ask)
            usual = opinion.usual if opinion else None
            reference = comparable(usual) if usual else collections.Counter(plain.values()).most_common(1)[0][0]
            explained.update((entry, path) for entry, field_type in plain.items() if field_type != reference)
            alike = (field_types[entry] for entry, field_type in plain.items() if field_type == reference)
            yield Disagreement(path, field_types, next(alike, usual or reference), usual is None, opinion is None)

    def _opinion(
        self, path: FieldPath, types: dict[int, FieldType], misfits: Collection[int | None], ask: AskOthers
    ) -> Opinion | None:
        """Return what is usual for this field, or None if that is not known."""
        fitting = {comparable(each): each for entry, each in types.items() if entry not in misfits}
        if misfits and len(fitting) == 1:
            return Opinion(fitting.popitem()[1])
        here = types.values()
        history = self.fields.get(path)
        own_opinion = self._of_the_batch(here) if history is None else Opinion(history.settle(here))
        if history is not None and history.count >= _SURE_HISTORY and own_opinion != Opinion(None):
            return own_opinion
        # A short history may itself come from adjacent bad files.
        return ask(path, types, own_opinion is None) or own_opinion

    def _of_the_batch(self, field_types: Collection[FieldType]) -> Opinion | None:
        commonest = FieldCensus.of(field_types).settle(field_types, 0.74)
        if commonest is not None:
            return Opinion(commonest) if self._trusts_majority else None
        has_two_forms = len(set(map(comparable, field_types))) == 2
        return None if has_two_forms else Opinion(None)


def difference(path: FieldPath, got: FieldType, usual: FieldType, others: str = "other samples") -> Fault:
    """The fault of a sample whose field is `got` where the rule is `usual`."""
    fault = Fault(Finding("mismatch", level="warning", field=field_name(path)), "type", path, got)
    verb, plural = "holds" if path else "is", "hold" if path else "are"
    ours, theirs = got.with_type, usual.with_type
    if got.keys is not None and usual.keys is not None and got.keys != usual.keys:
        extra, missing = sorted(got.keys - usual.keys, key=str), sorted(usual.keys - got.keys, key=str)
        clauses = {"has the extra key": extra, "lacks the key": missing}
        parts = [f"{clause} {brief(keys)[1:-1]}" for clause, keys in clauses.items() if keys]
        fault.amend(problem=f"{' and '.join(parts)}, unlike {others}", got=ours, expected=theirs)
        fault.amend(field=field_name((*path, (missing or extra)[0])))
        fault.advise("give every sample the same keys: a collate goes by those of a batch's first sample")
        return fault
    if got.kind == usual.kind and got.kind in ("tensor", "ndarray") and got.shape != usual.shape:
        fault.aspect, fault.wanted_shape = "shape", usual.shape
        verb, plural, ours, theirs = "has shape", "have", shape_text(got.shape or ()), shape_text(usual.shape or ())
    elif got.kind == usual.kind and got.shape != usual.shape:
        fault.aspect = "shape"
        if got.kind == "numbers":
            fault.wanted_shape = usual.shape
    elif got.kind == usual.kind and got.dtype and usual.dtype:
        fault.aspect, fault.wanted_dtype = "dtype", usual.dtype
        verb, plural, ours, theirs = "has dtype", "have", got.dtype, usual.dtype
    fault.amend(problem=f"{verb} {ours}, but {others} {plural} {theirs}", got=ours, expected=theirs)
    return fault


def odd_samples(disagreement: Disagreement) -> list[Fault]:
    faults = []
    advice = variable_field(disagreement.path, disagreement.field_types.values()).finding.help
    for entry, field_type in disagreement.field_types.items():
        if comparable(field_type) != comparable(disagreement.usual):
            others = "the samples that it is batched with" if disagreement.variable else "other samples"
            fault = difference(disagreement.path, field_type, disagreement.usual, others)
            fault.entry = entry
            if disagreement.variable:
                fault.aspect = "other"
                fault.amend(help=advice, blame="nothing")
            faults.append(fault)
    return faults


def fault_of_the_field(disagreement: Disagreement) -> Fault:
    """Return the one fault for a disagreement in which no sample can be called the odd one."""
    fault = variable_field(disagreement.path, disagreement.field_types.values())
    if disagreement.is_undecided:
        problem = (
            f"{field_name(disagreement.path)} differs between the samples of a batch ({fault.finding.got}), "
            "and nothing yet shows which are the odd ones"
        )
        fault.amend(problem=problem, help=(_SCAN, f"if it is meant to vary, {fault.finding.help[0]}"))
        fault.rivals = disagreement.field_types
    return fault


def variable_field(path: FieldPath, field_types: Collection[FieldType]) -> Fault:
    """The fault of a field that has no usual form, which blames no sample."""
    distinct = list(dict.fromkeys(field_types))
    same_kind = len({field_type.kind for field_type in distinct}) == 1
    seen = ", ".join(str(field_type) if same_kind else field_type.with_type for field_type in distinct[:4])
    seen += ", ..." if len(distinct) > 4 else ""
    if same_kind and len({field_type.shape for field_type in distinct}) > 1:
        advice = "pass a collate_fn that pads this field or keeps it as a list, or crop or resize it to one size"
    else:
        advice = "make __getitem__ return one type, dtype and set of keys for every sample, or pass a collate_fn"
    problem = f"{field_name(path)} varies from sample to sample ({seen}); no one sample is at fault"
    return Fault(Finding("mismatch", problem, "warning", field=field_name(path), got=seen, help=(advice,)), path=path)
