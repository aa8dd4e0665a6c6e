"""Once every sample is counted: which are the odd ones, and what is worth saying of the dataset as a whole."""

from __future__ import annotations

import dataclasses

from .._checks.inspector import Inspector
from .._checks.mismatch import difference, variable_field
from .._checks.samples import refused
from .._core.boundary import Boundary
from .._core.census import ANY, USUAL_SHARE, comparable, expected
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout, field_name
from .._core.findings import Finding, amend
from .._core.text import brief, count, shape_text
from .._diagnose.hints import Case, hint_for
from .folders import Folder
from .tally import Tally
from .target import Target

_UNSTACKED_SHARE = 0.9  # at batch size 1 shapes may vary, so only what is all but universal is the rule
_MANY = 0.1
_SMALLEST_IMAGE = _SMALLEST_FOLDER = 8


def _differs_only_in_size(fault: Fault) -> bool:
    """An image's channels are no size."""
    got, wanted = (fault.got and fault.got.shape) or (), fault.wanted_shape or ()
    channels = len(got) == 3 and any(got[axis] != wanted[axis] == 3 for axis in (0, 2) if len(wanted) == 3)
    return fault.aspect == "shape" and len(got) == len(wanted) and not channels


class Verdict:
    def __init__(self, target: Target, tally: Tally) -> None:
        self._job, self._tally, self._places = target.job, tally, tally.places
        self._folder = self._job.dataset if isinstance(self._job.dataset, Folder) else None
        self._is_mixed_folder = self._folder is not None and self._folder.mixed
        self._is_bare_dataset = self._folder is None and not self._job.has_loader
        self._unstacked = self._job.has_loader and self._job.batch_size == 1
        self.odd: dict[int, Fault] = {}
        self.general: list[Finding] = []
        self.notes: list[str] = []
        self.variable: list[FieldPath] = []
        self._misfits = {position for position, finding in tally.findings if finding.check == "schema"}
        if self._job.compares:
            self._judge()

    def _judge(self) -> None:
        census = self._tally.census.fields
        if self._folder is None and "collate" not in self._job.options.ignore:
            self._refusals()
        unsettled: list[FieldPath] = []
        layout: Layout = {}
        for path in sorted(self._places.fields, key=len):
            if any(path[: len(above)] == above for above in unsettled) or (self._is_mixed_folder and not path):
                continue
            usual = self._usual(path)
            loose_keys = usual is not None and usual.keys is None and len(census[path].keys) > 1
            if usual is None or loose_keys or (usual.kind == "sequence" and ANY in (usual.shape or ())):
                unsettled.append(path)
            self._compare(path, usual)
            if usual is not None and ANY not in (usual.shape or ()):
                layout[path] = usual
                self._look_for_a_channel_axis(path, usual)
        if self._is_bare_dataset:
            self._spare_other_sizes()
        if self._job.has_loader and self._job.stacks:
            inspector = Inspector(self._job.options, self._job.dataset, boundary := Boundary())
            self.general += [*(fault.finding for fault in inspector.of_layout(layout)), *boundary.take()]

    def _spare_other_sizes(self) -> None:
        """Where another field varies or many samples differ, the loader surely pads, so size is no sample's fault."""
        resized = [fault for fault in self.odd.values() if _differs_only_in_size(fault)]
        for fault in resized if self.variable or len(resized) > max(_MANY * self._tally.scanned, 3) else ():
            fault.amend(level="warning", blame="nothing")

    def free_axes(self, path: FieldPath) -> tuple[int, ...]:
        """The height and width of a folder's images."""
        images = self._folder is not None and "image" in self._folder.kinds
        return (1, 2) if images and path == (("image",) if self._is_mixed_folder else ()) else ()

    def _usual(self, path: FieldPath, share: float = USUAL_SHARE) -> FieldType | None:
        usual = self._tally.census.fields[path].usual(_UNSTACKED_SHARE if self._unstacked else share)
        return None if usual is None else self._places.loosened(path, usual, self.free_axes(path))

    def _compare(self, path: FieldPath, usual: FieldType | None) -> None:
        check = "drift" if self._unstacked else "mismatch"
        if (check if self._job.stacks else "collate") in self._job.options.ignore:
            return
        if self._job.bulk and self._job.has_loader and path not in self._tally.uneven and self._job.batch_size > 1:
            return  # a `__getitems__` that pads gives each batch a shape of its own
        declared = path in self._tally.declared and (self._unstacked or not self._job.has_loader)
        accepted, odd_shapes = {}, 0
        for field_type in self._places.fields[path]:
            any_shape = declared or field_type.kind == "image"
            wanted = field_type if usual is None else expected(field_type, usual, any_shape)
            if comparable(wanted) == comparable(field_type):
                accepted[comparable(field_type)] = field_type
                continue
            fault = difference(path, field_type, wanted, "most samples")
            fault.amend(check=check, level="warning" if self._unstacked or fault.aspect == "dtype" else "error")
            positions = self._places.positions(path, field_type)
            if not self._fills_a_folder(fault, positions):
                self._blame(fault, positions)
            odd_shapes += fault.aspect == "shape"
        if odd_shapes > 2 and self._is_bare_dataset:
            self.notes.append(f"If {field_name(path)} may vary in size, scan the loader with its collate_fn.")
        if self._folder is not None and (larger := self._usual(path, 0.49)):
            for field_type in self._places.fields[path]:
                if comparable(field_type) in accepted and (wanted := expected(field_type, larger)) != field_type:
                    positions = self._places.positions(path, field_type)
                    self._fills_a_folder(difference(path, field_type, wanted, "most samples"), positions)
        varies = len(accepted) > 1 or any(ANY in (field_type.shape or ()) for field_type in accepted)
        if not varies or self._unstacked or not self._job.stacks or self.free_axes(path):
            return
        self.variable.append(path)
        examples = sorted(accepted.values(), key=lambda field_type: ANY in (field_type.shape or ()))
        finding = variable_field(path, examples).finding
        if self._job.has_loader:
            stackable = len({field_type._replace(dtype=None) for field_type in accepted}) == 1 and len(accepted) > 1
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

    def _blame(self, fault: Fault, positions: list[int]) -> None:
        for position in positions:
            if position not in self._misfits and position not in self.odd:
                self.odd[position] = dataclasses.replace(fault)

    def _refusals(self) -> None:
        census = self._tally.census.fields
        for (path, sort), fault in self._tally.refused.items():
            field_types = [each for each in self._places.fields.get(path, ()) if each._replace(shape=None) == sort]
            positions = {field_type: self._places.positions(path, field_type) for field_type in field_types}
            number = sum(map(len, positions.values()))
            usual = bool(field_types) and 2 * number > census[path].count and (bool(path) or sort.kind != "None")
            if self._job.has_loader or not usual:
                for field_type in field_types:
                    own = refused(path, field_type)
                    own.amend(details=fault.finding.details)
                    self._blame(own, positions[field_type])
                continue
            # The dataset's loader may well have a collate_fn of its own.
            problem = f"{field_name(path)} is {fault.finding.got} in {count(number, 'sample')}"
            problem += ", which the default collate cannot batch"
            hint = hint_for(Case(fault, None, None, None, None))
            if sort.kind in ("image", "ndarray"):
                advice = (*filter(None, [hint]), "if your loader has a collate_fn that handles this, scan the loader")
                self.general.append(amend(fault.finding, problem=problem, level="warning", help=advice))
            else:
                self.notes.append(f"{problem}. Scan the loader to try its collate_fn.")

    def _look_for_a_channel_axis(self, path: FieldPath, usual: FieldType) -> None:
        shape = usual.shape or ()
        is_plane = usual.kind in ("tensor", "ndarray") and len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE
        if is_plane and (usual.dtype or "").startswith("float") and path not in self._tally.declared:
            self.notes.append(
                f"{field_name(path)} is {shape_text(shape)}, with no channel axis. If it goes into a Conv2d, a batch "
                "is read as the channels of one image: return x[None] and use in_channels=1. guard(model) can tell."
            )
