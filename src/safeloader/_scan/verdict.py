"""Once every sample is counted: which are the odd ones, and what is worth saying of the dataset as a whole."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import TypeVar

from .._checks.mismatch import comparable, difference, variable_field
from .._checks.samples import transposed_lists
from .._diagnose.hints import Case, hint_for
from .._fields import Layout, Path, Trait, field_name
from .._findings import Fault, Finding, amend
from .._messages import brief, count, shape_text
from .._schema.infer import FieldCensus, majority
from .folders import Folder
from .places import ANY
from .tally import Tally
from .target import Target

_T = TypeVar("_T", bound=Hashable)
_UNSTACKED_SHARE = 0.9  # at batch size 1 shapes may vary, so only what is all but universal is the rule
_SMALLEST_IMAGE = _SMALLEST_FOLDER = 8


class Verdict:
    def __init__(self, target: Target, tally: Tally) -> None:
        self._job, self._tally = target.job, tally
        self._folder = self._job.dataset if isinstance(self._job.dataset, Folder) else None
        self._unstacked = self._job.has_loader and self._job.batch_size == 1
        self.odd: dict[int, Fault] = {}
        self.general: list[Finding] = []
        self.notes: list[str] = []
        self.variable: list[Path] = []
        self._misfits = {position for position, finding in tally.findings if finding.check == "schema"}
        if self._job.compares:
            self._judge()

    def _judge(self) -> None:
        census = self._tally.census.fields
        if self._folder is None and "collate" not in self._job.ignore:
            self._refusals()
        unsettled: list[Path] = []
        layout: Layout = {}
        for path in sorted(self._tally.places.fields, key=len):
            if any(path[: len(above)] == above for above in unsettled) or (self._is_mixed_folder and not path):
                continue
            usual = self._usual(path, census[path])
            loose_keys = usual is not None and usual.keys is None and len(census[path].keys) > 1
            if usual is None or loose_keys or (usual.kind == "sequence" and ANY in (usual.shape or ())):
                unsettled.append(path)
            self._compare(path, usual)
            if usual is not None and ANY not in (usual.shape or ()):
                layout[path] = usual
                self._look_for_a_channel_axis(path, usual)
        if self._job.has_loader and self._job.stacks:
            self.general += [fault.finding for fault in transposed_lists(layout)]

    @property
    def _is_mixed_folder(self) -> bool:
        return self._folder is not None and self._folder.mixed

    def free_axes(self, path: Path) -> tuple[int, ...]:
        """The height and width of a folder's images."""
        images = self._folder is not None and "image" in self._folder.kinds
        return (1, 2) if images and path == (("image",) if self._is_mixed_folder else ()) else ()

    def _rule(self, votes: collections.Counter[_T], voters: int) -> _T | None:
        return majority(votes, voters, _UNSTACKED_SHARE) if self._unstacked else majority(votes, voters)

    def _usual(self, path: Path, field: FieldCensus) -> Trait | None:
        """What most samples have, with None or `ANY` for each part on which they do not agree."""
        kind = self._rule(field.kinds, field.count)
        if kind is None:
            return None
        rank, shape = self._rule(field.ranks, field.count), None
        if rank is not None:
            free = [*self.free_axes(path), *(a for a in range(rank) if (path, rank, a) in self._tally.places.untracked)]
            sizes = [None if a in free else self._rule(field.axis(rank, a), field.ranks[rank]) for a in range(rank)]
            shape = tuple(ANY if size is None else size for size in sizes)
        return Trait(kind, shape, self._rule(field.dtypes, field.count), self._rule(field.keys, field.count))

    def _expected(self, path: Path, trait: Trait, usual: Trait) -> Trait:
        """What `trait` would be if it were not odd."""
        if trait.kind == "sequence" and trait.shape == (0,) and usual.kind == "numbers":
            usual = Trait("sequence", usual.shape)
        if trait.kind != usual.kind:
            return usual
        shape = trait.shape
        declared = path in self._tally.declared and (self._unstacked or not self._job.has_loader)
        if usual.shape is not None and shape is not None and not declared and trait.kind != "image":
            fits = len(shape) == len(usual.shape) and all(want in (ANY, size) for size, want in zip(shape, usual.shape))
            shape = shape if fits else usual.shape
        keys = trait.keys if usual.keys is None else usual.keys
        return trait._replace(shape=shape, dtype=usual.dtype or trait.dtype, keys=keys)

    def _compare(self, path: Path, usual: Trait | None) -> None:
        check = "drift" if self._unstacked else "mismatch"
        if (check if self._job.stacks else "collate") in self._job.ignore:
            return
        accepted, odd_shapes = {}, 0
        for trait in self._tally.places.fields[path]:
            expected = trait if usual is None else self._expected(path, trait, usual)
            if comparable(expected) == comparable(trait):
                accepted[comparable(trait)] = trait
                continue
            fault = difference(path, trait, expected, "most samples")
            fault.amend(check=check, level="warning" if self._unstacked or fault.aspect == "dtype" else "error")
            positions = list(self._tally.places.positions(path, trait))
            if not self._fills_a_folder(fault, positions):
                self._blame(fault, positions)
            odd_shapes += fault.aspect == "shape"
        if odd_shapes > 2 and not self._job.has_loader and self._folder is None:
            self.notes.append(f"If {field_name(path)} may vary in size, scan the loader with its collate_fn.")
        varies = len(accepted) > 1 or any(ANY in (trait.shape or ()) for trait in accepted)
        if not varies or self._unstacked or not self._job.stacks or self.free_axes(path):
            return
        self.variable.append(path)
        examples = sorted(accepted.values(), key=lambda trait: ANY in (trait.shape or ()))
        finding = variable_field(path, examples).finding
        if self._job.has_loader:
            stackable = len({trait._replace(dtype=None) for trait in accepted}) == 1 and len(accepted) > 1
            self.general.append(amend(finding, level="warning" if stackable else "error"))
        elif path not in self._tally.declared:
            self.notes.append(f"{finding.problem}. To batch it, {finding.help[0]}.")

    def _fills_a_folder(self, fault: Fault, positions: list[int]) -> bool:
        """Masks beside their images are another kind of file, and not so many bad ones."""
        if self._folder is None or len(positions) < max(_SMALLEST_FOLDER, self._tally.scanned // 10):
            return False
        folder_of, odd = self._folder.folder_of, set(positions)
        folders = set(map(folder_of, positions))
        others = sum(folder_of(place) in folders for place in range(len(self._folder)) if place not in odd)
        if others > len(positions) // 10:
            return False
        problem = f"nearly every file in {brief(sorted(folders))[1:-1]} {fault.finding.problem}"
        advice = "if they are another kind of file, such as masks, scan each folder by itself"
        self.general.append(amend(fault.finding, problem=problem, level="warning", help=(advice,)))
        return True

    def _blame(self, fault: Fault, positions: Iterable[int]) -> None:
        for position in positions:
            if position not in self._misfits and position not in self.odd:
                self.odd[position] = dataclasses.replace(fault)

    def _refusals(self) -> None:
        places, census = self._tally.places, self._tally.census.fields
        for (path, refused), fault in self._tally.refused.items():
            traits = [trait for trait in places.fields.get(path, ()) if trait._replace(shape=None) == refused]
            positions = {trait: list(places.positions(path, trait)) for trait in traits}
            number = sum(map(len, positions.values()))
            usual = bool(traits) and 2 * number > census[path].count and (bool(path) or refused.kind != "None")
            if self._job.has_loader or not usual:
                for trait in traits:
                    own = dataclasses.replace(fault, got=trait)
                    own.amend(problem=fault.finding.problem.replace(str(fault.got), str(trait)), got=trait.with_type)
                    self._blame(own, positions[trait])
                continue
            # The dataset's loader may well have a collate_fn of its own.
            problem = f"{field_name(path)} is {fault.finding.got} in {count(number, 'sample')}"
            problem += ", which the default collate cannot batch"
            hint = hint_for(Case(fault, None, None, None, None))
            if refused.kind in ("image", "ndarray"):
                advice = (*filter(None, [hint]), "if your loader has a collate_fn that handles this, scan the loader")
                self.general.append(amend(fault.finding, problem=problem, level="warning", help=advice))
            else:
                self.notes.append(f"{problem}. Scan the loader to try its collate_fn.")

    def _look_for_a_channel_axis(self, path: Path, usual: Trait) -> None:
        shape = usual.shape or ()
        is_plane = usual.kind in ("tensor", "ndarray") and len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE
        if is_plane and (usual.dtype or "").startswith("float") and path not in self._tally.declared:
            self.notes.append(
                f"{field_name(path)} is {shape_text(shape)}, with no channel axis. If it goes into a Conv2d, a batch "
                "is read as the channels of one image: return x[None] and use in_channels=1. guard(model) can tell."
            )
