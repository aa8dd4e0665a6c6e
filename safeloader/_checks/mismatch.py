"""`mismatch`: which samples of a batch are the odd ones, and whether any can be called odd."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from .._core.census import Census, FieldCensus, comparable
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout, field_name
from .._core.findings import Finding
from .._core.text import brief, shape_text

_SURE_HISTORY = 64  # So many earlier samples show what is usual, even if some bad files lie side by side among them.
_MAJORITY = 0.74  # Three quarters of a shuffled batch show it too.
_MOST_TYPES_SHOWN = 4

_SCAN = "safeloader.scan(dataset) shows what is usual, and lists the odd samples; a schema= names them at once"
_SAME_KEYS = "give every sample the same keys: a collate goes by those of a batch's first sample"
_SAME_SIZE = "pass a collate_fn that pads this field or keeps it as a list, or crop or resize it to one size"
_SAME_TYPE = "make __getitem__ return one type, dtype and set of keys for every sample, or pass a collate_fn"


class Opinion(NamedTuple):
    """What some samples say is usual for one field. Where they do not show anything, there is no `Opinion` at all."""

    usual: FieldType | None  # It is None if they show that the field varies.


# Asks samples from elsewhere in the dataset. The last argument is True if nothing else can tell which form is odd.
AskOthers = Callable[[FieldPath, Mapping[int, FieldType], bool], Opinion | None]


class Disagreement(NamedTuple):
    """A field in which the samples of a batch differ."""

    path: FieldPath
    field_types: dict[int, FieldType]  # By the samples' entries.
    usual: FieldType
    is_variable: bool  # No type is known to be usual, and `usual` is merely the commonest in the batch.
    is_undecided: bool = False  # One form may well be the odd one, but nothing shows which.


class ShapeCensus(Census):
    """The census of one epoch's earlier samples, which judges a batch whose samples differ."""

    def __init__(self, trusts_majority: bool = True) -> None:
        """Bad files often lie side by side, so the majority of a batch in the dataset's order is not to be trusted."""
        super().__init__()
        self._trusts_majority = trusts_majority

    def disagreements(
        self, layouts: Mapping[int, Layout], misfits: Collection[int | None], ask: AskOthers
    ) -> Iterator[Disagreement]:
        """Yield each field in which the samples differ, outermost first.

        `layouts` maps each entry of the batch to its layout, and `misfits` are the entries that fail the schema. A
        sample whose container is odd has no say on the fields inside that container.
        """
        if len({tuple(layout.items()) for layout in layouts.values()}) < 2:
            return
        odd_fields: set[tuple[int, FieldPath]] = set()
        types_by_path = _types_by_path(layouts)
        for path in sorted(types_by_path, key=len):
            field_types = {
                entry: field_type
                for entry, field_type in types_by_path[path].items()
                if not any((entry, path[:depth]) in odd_fields for depth in range(len(path)))
            }
            if len(set(map(comparable, set(field_types.values())))) < 2:
                continue
            disagreement = _disagreement(path, field_types, self._opinion(path, field_types, misfits, ask))
            odd_fields.update((entry, path) for entry in _odd_entries(disagreement))
            yield disagreement

    def _opinion(
        self, path: FieldPath, field_types: dict[int, FieldType], misfits: Collection[int | None], ask: AskOthers
    ) -> Opinion | None:
        """Return what is usual for this field, or None if that is not known.

        The schema is believed first, then a long history, then samples from elsewhere, and last the few seen so far.
        """
        fitting = {comparable(each): each for entry, each in field_types.items() if entry not in misfits}
        if misfits and len(fitting) == 1:
            (usual,) = fitting.values()
            return Opinion(usual)
        history = self.fields.get(path)
        # The history has a lazy container under its class, unread, while a batch that has failed is read out.
        if history is None or not any(each.kind in history.kinds for each in field_types.values()):
            own_opinion = self._opinion_of_the_batch(field_types.values())
        else:
            own_opinion = Opinion(history.settle(field_types.values()))
            if history.count >= _SURE_HISTORY and own_opinion.usual is not None:
                return own_opinion
        second_opinion = ask(path, field_types, own_opinion is None)
        if second_opinion is None:
            return own_opinion
        return second_opinion

    def _opinion_of_the_batch(self, field_types: Collection[FieldType]) -> Opinion | None:
        """Return what a batch shows with no history to go by. Of just two forms, either may be the odd one."""
        commonest = FieldCensus.of(field_types).settle(field_types, _MAJORITY)
        if commonest is not None:
            return Opinion(commonest) if self._trusts_majority else None
        if len(set(map(comparable, field_types))) == 2:
            return None
        return Opinion(None)


def _types_by_path(layouts: Mapping[int, Layout]) -> dict[FieldPath, dict[int, FieldType]]:
    """Return, for each field, its type in each sample that has it."""
    types_by_path: dict[FieldPath, dict[int, FieldType]] = collections.defaultdict(dict)
    for entry, layout in layouts.items():
        for path, field_type in layout.items():
            types_by_path[path][entry] = field_type
    return types_by_path


def _disagreement(path: FieldPath, field_types: dict[int, FieldType], opinion: Opinion | None) -> Disagreement:
    """Return the disagreement in one field. Its usual type is one that a sample of the batch has, where one does."""
    if opinion is not None and opinion.usual is not None:
        usual = opinion.usual
        is_variable = False
    else:
        usual, _ = collections.Counter(map(comparable, field_types.values())).most_common(1)[0]
        is_variable = True
    usual_form = comparable(usual)
    examples = (field_type for field_type in field_types.values() if comparable(field_type) == usual_form)
    return Disagreement(path, field_types, next(examples, usual), is_variable, is_undecided=opinion is None)


def _odd_entries(disagreement: Disagreement) -> list[int]:
    usual_form = comparable(disagreement.usual)
    return [entry for entry, field_type in disagreement.field_types.items() if comparable(field_type) != usual_form]


def mismatch_fault(path: FieldPath, got: FieldType, usual: FieldType, others: str = "other samples") -> Fault:
    """Return the fault of a sample whose field is `got`, where that of the `others` is `usual`.

    The message states only the part in which they differ, and the fault says which part that is, for its diagnosis.
    """
    finding = Finding("mismatch", level="warning", field=field_name(path), got=got.with_type, expected=usual.with_type)
    fault = Fault(finding, "type", path, got)
    if got.keys is not None and usual.keys is not None and got.keys != usual.keys:
        _state_keys(fault, got.keys, usual.keys, others)
    elif got.kind != usual.kind:
        _state_types(fault, got, usual, others)
    elif got.shape != usual.shape:
        _state_shapes(fault, got, usual, others)
    elif got.dtype and usual.dtype:
        fault.aspect = "dtype"
        fault.wanted_dtype = usual.dtype
        _state_part(fault, "dtype", got.dtype, usual.dtype, others)
    else:
        _state_types(fault, got, usual, others)
    return fault


def _state_types(fault: Fault, got: FieldType, usual: FieldType, others: str) -> None:
    """Word the fault with both types in full."""
    if fault.path:
        fault.amend(problem=f"holds {got.with_type}, but {others} hold {usual.with_type}")
    else:
        fault.amend(problem=f"is {got.with_type}, but {others} are {usual.with_type}")


def _state_shapes(fault: Fault, got: FieldType, usual: FieldType, others: str) -> None:
    """Word the fault as a difference in shape. A list or an image is described in full, as it has no `.shape`."""
    fault.aspect = "shape"
    if got.kind in ("tensor", "ndarray", "numbers"):
        fault.wanted_shape = usual.shape
    if got.kind in ("tensor", "ndarray"):
        _state_part(fault, "shape", shape_text(got.shape or ()), shape_text(usual.shape or ()), others)
    else:
        _state_types(fault, got, usual, others)


def _state_part(fault: Fault, part: str, got: str, usual: str, others: str) -> None:
    """Word the fault as a difference in one `part` of the field's type, which is "shape" or "dtype"."""
    fault.amend(problem=f"has {part} {got}, but {others} have {usual}", got=got, expected=usual)


def _state_keys(fault: Fault, keys: frozenset[Any], usual_keys: frozenset[Any], others: str) -> None:
    """Word the fault as a difference in a mapping's keys. Its field is the first key that is missing, or else extra."""
    extra = sorted(keys - usual_keys, key=str)
    missing = sorted(usual_keys - keys, key=str)
    clauses = []
    if extra:
        clauses.append(f"has the extra key {brief(extra)[1:-1]}")
    if missing:
        clauses.append(f"lacks the key {brief(missing)[1:-1]}")
    first_key = (missing + extra)[0]
    fault.amend(problem=f"{' and '.join(clauses)}, unlike {others}", field=field_name((*fault.path, first_key)))
    fault.advise(_SAME_KEYS)


def odd_samples(disagreement: Disagreement) -> list[Fault]:
    """Return a fault for each sample that is not as usual. In a field that varies, such a sample is not blamed."""
    others = "other samples"
    if disagreement.is_variable:
        others = "the samples that it is batched with"
    advice = _advice_on_varying(disagreement.field_types.values())
    faults = []
    for entry in _odd_entries(disagreement):
        fault = mismatch_fault(disagreement.path, disagreement.field_types[entry], disagreement.usual, others)
        fault.entry = entry
        if disagreement.is_variable:
            fault.aspect = "other"
            fault.amend(help=(advice,), blame="nothing")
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
    """Return the fault of a field that has no usual form. It blames no sample."""
    name = field_name(path)
    seen = _list_of_types(field_types)
    problem = f"{name} varies from sample to sample ({seen}); no one sample is at fault"
    advice = _advice_on_varying(field_types)
    return Fault(Finding("mismatch", problem, "warning", field=name, got=seen, help=(advice,)), path=path)


def _list_of_types(field_types: Collection[FieldType]) -> str:
    """Return the first few distinct types in words. Their kinds are named only if those differ."""
    distinct = list(dict.fromkeys(field_types))
    shown = distinct[:_MOST_TYPES_SHOWN]
    if _are_of_one_kind(distinct):
        names = [str(field_type) for field_type in shown]
    else:
        names = [field_type.with_type for field_type in shown]
    if len(distinct) > len(shown):
        names.append("...")
    return ", ".join(names)


def _advice_on_varying(field_types: Collection[FieldType]) -> str:
    shapes = {field_type.shape for field_type in field_types}
    if _are_of_one_kind(field_types) and len(shapes) > 1:
        return _SAME_SIZE
    return _SAME_TYPE


def _are_of_one_kind(field_types: Collection[FieldType]) -> bool:
    return len({field_type.kind for field_type in field_types}) == 1
