"""Decides, once every sample is counted, which samples are the odd ones, and what to say of the dataset as a whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from .._checks.checker import Checker
from .._checks.mismatch import mismatch_fault, variable_field
from .._checks.samples import refused
from .._core.boundary import Boundary
from .._core.census import ANY, USUAL_SHARE, comparable, expected
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout, field_name
from .._core.findings import Finding, amend
from .._core.text import brief, count, shape_text
from .._diagnose.hints import FaultContext, hint_for
from .folders import Folder
from .inputs import ScanInput
from .results import ScanResults

_USUAL_SHARE_AT_BATCH_SIZE_ONE = 0.9  # There shapes may vary, so only what is all but universal is the rule.
_ABOUT_HALF = 0.49  # Images and their masks are half of a folder each.
_MANY = 0.1  # of the samples
_SMALLEST_IMAGE = 8
_SMALLEST_FOLDER = 8


class Oddities:
    """What comparing all samples with each other shows. It reads only the results, and loads nothing.

    Attributes:
        odd: The fault of each sample that is unlike the rest, by position.
        general: The findings about the dataset as a whole.
        notes: What the user should know, but is no finding.
        varying_fields: The fields that differ between samples, and have no usual form.
    """

    def __init__(self, scan_input: ScanInput, results: ScanResults) -> None:
        self.odd: dict[int, Fault] = {}
        self.general: list[Finding] = []
        self.notes: list[str] = []
        self.varying_fields: list[FieldPath] = []

        settings = scan_input.settings
        self._settings = settings
        self._results = results
        self._positions = results.positions_by_type
        self._folder = settings.dataset if isinstance(settings.dataset, Folder) else None
        self._is_mixed_folder = self._folder is not None and self._folder.mixed
        self._is_bare_dataset = self._folder is None and not settings.has_loader
        self._is_batch_size_one = settings.has_loader and settings.batch_size == 1
        self._refused_by_the_schema = {position for position, finding in results.findings if finding.check == "schema"}
        if settings.options.validate_batch:
            self.notes.append("validate_batch was not run, as a scan does not make the loader's own batches.")
        if settings.compares:
            self._judge()

    def free_axes(self, path: FieldPath) -> tuple[int, ...]:
        """Return the axes of a field that may have any size. Only the files of a folder have such."""
        if self._folder is None:
            return ()
        return self._folder.free_axes(path)

    def _judge(self) -> None:
        if self._folder is None and "collate" not in self._settings.options.ignore:
            self._report_what_cannot_be_stacked()
        usual_layout = self._compare_fields()
        self._compare_sample_rates()
        if self._is_bare_dataset:
            self._spare_other_sizes()
        if self._settings.has_loader and self._settings.stacks:
            self._check_layout(usual_layout)

    # Types that the default collate refuses

    def _report_what_cannot_be_stacked(self) -> None:
        for (path, refused_type), fault in self._results.refused.items():
            positions_by_type = {}
            for field_type in self._positions.fields.get(path, ()):
                if field_type._replace(shape=None) == refused_type:
                    positions_by_type[field_type] = self._positions.positions(path, field_type)
            number = sum(map(len, positions_by_type.values()))

            if not self._settings.has_loader and self._is_the_fields_own_type(path, refused_type, number):
                self._advise_scanning_the_loader(path, refused_type, fault, number)
                continue
            for field_type, positions in positions_by_type.items():
                own_fault = refused(path, field_type)
                own_fault.amend(details=fault.finding.details)
                self._mark_as_odd(own_fault, positions)

    def _is_the_fields_own_type(self, path: FieldPath, field_type: FieldType, number: int) -> bool:
        """Return True if a type that `number` samples have is the usual one. None is never meant as a whole sample."""
        if number == 0 or (not path and field_type.kind == "None"):
            return False
        return 2 * number > self._results.census.fields[path].count

    def _advise_scanning_the_loader(self, path: FieldPath, field_type: FieldType, fault: Fault, number: int) -> None:
        """Report a type that most samples of a bare dataset have. Its loader may well have a collate_fn for it."""
        problem = f"{field_name(path)} is {fault.finding.got} in {count(number, 'sample')}"
        problem += ", which the default collate cannot batch"
        if field_type.kind not in ("image", "ndarray"):
            self.notes.append(f"{problem}. Scan the loader to try its collate_fn.")
            return
        advice = ["if your loader has a collate_fn that handles this, scan the loader"]
        hint = hint_for(FaultContext(fault))
        if hint:
            advice.insert(0, hint)
        self.general.append(amend(fault.finding, problem=problem, level="warning", help=tuple(advice)))

    # Comparing each field with its usual type

    def _compare_fields(self) -> Layout:
        """Compare each field, from the outermost inwards. Return the usual type of those that have a fixed one."""
        varying_containers: list[FieldPath] = []
        layout: Layout = {}
        for path in sorted(self._positions.fields, key=len):
            if any(path[: len(container)] == container for container in varying_containers):
                continue
            if self._is_mixed_folder and not path:  # Its one key is the kind of the file.
                continue
            usual = self._usual_type(path)
            if self._has_no_fixed_items(path, usual):
                varying_containers.append(path)
            if self._is_compared(path):
                self._compare_field(path, usual)
            if usual is not None and ANY not in shape_of(usual):
                layout[path] = usual
                self._look_for_a_channel_axis(path, usual)
        return layout

    def _usual_type(self, path: FieldPath, share: float = USUAL_SHARE) -> FieldType | None:
        if self._is_batch_size_one:
            share = _USUAL_SHARE_AT_BATCH_SIZE_ONE
        usual = self._results.census.fields[path].usual(share)
        if usual is None:
            return None
        return self._positions.loosened(path, usual, self.free_axes(path))

    def _has_no_fixed_items(self, path: FieldPath, usual: FieldType | None) -> bool:
        """Return True if a field's kind, keys or length vary, so that the fields inside it cannot be compared."""
        if usual is None:
            return True
        if usual.keys is None and len(self._results.census.fields[path].keys) > 1:
            return True
        return usual.kind == "sequence" and ANY in shape_of(usual)

    @property
    def _check(self) -> str:
        """The check that an odd sample fails, unless a custom collate refuses it."""
        return "drift" if self._is_batch_size_one else "mismatch"

    def _is_compared(self, path: FieldPath) -> bool:
        settings = self._settings
        check = self._check if settings.stacks else "collate"
        if check in settings.options.ignore:
            return False
        # A `__getitems__` that pads gives each batch a shape of its own, and only a batch need agree.
        makes_its_own_batches = settings.bulk and settings.has_loader and settings.batch_size > 1
        return not makes_its_own_batches or path in self._results.uneven

    def _compare_field(self, path: FieldPath, usual: FieldType | None) -> None:
        """Mark the samples in which this field is odd, and report if the others still differ."""
        accepted: dict[FieldType, FieldType] = {}  # by what is comparable in them
        odd_shapes = 0
        for field_type in self._positions.fields[path]:
            fault = self._difference(path, field_type, usual)
            if fault is None:
                accepted[comparable(field_type)] = field_type
                continue
            positions = self._positions.positions(path, field_type)
            if not self._report_if_a_folder_of_their_own(fault, positions):
                self._mark_as_odd(fault, positions)
            if fault.aspect == "shape":
                odd_shapes += 1

        if odd_shapes > 2 and self._is_bare_dataset:
            self.notes.append(f"If {field_name(path)} may vary in size, scan the loader with its collate_fn.")
        if self._folder is not None:
            self._look_for_two_kinds_of_file(path, accepted.keys())
        self._report_if_it_varies(path, accepted)

    def _difference(self, path: FieldPath, field_type: FieldType, usual: FieldType | None) -> Fault | None:
        """Return the fault of the samples that have `field_type`, or None if that is not odd."""
        if usual is None:
            return None
        may_never_be_stacked = self._is_batch_size_one or not self._settings.has_loader
        schema_decides = may_never_be_stacked and path in self._results.declared
        wanted = expected(field_type, usual, any_shape=schema_decides or field_type.kind == "image")
        if comparable(wanted) == comparable(field_type):
            return None
        fault = mismatch_fault(path, field_type, wanted, "most samples")
        would_be_delivered = self._is_batch_size_one or fault.aspect == "dtype"
        fault.amend(check=self._check, level="warning" if would_be_delivered else "error")
        return fault

    def _mark_as_odd(self, fault: Fault, positions: list[int]) -> None:
        """Give each of these samples a copy of the fault, unless it has one already or fails the schema."""
        for position in positions:
            if position not in self._refused_by_the_schema and position not in self.odd:
                self.odd[position] = dataclasses.replace(fault)

    def _report_if_it_varies(self, path: FieldPath, accepted: dict[FieldType, FieldType]) -> None:
        """Report a field in which even the samples that are not odd could not be stacked with each other."""
        if self._is_batch_size_one or not self._settings.stacks or self.free_axes(path):
            return
        has_a_varying_axis = any(ANY in shape_of(field_type) for field_type in accepted)
        if len(accepted) < 2 and not has_a_varying_axis:
            return
        self.varying_fields.append(path)
        examples = sorted(accepted.values(), key=lambda field_type: ANY in shape_of(field_type))
        finding = variable_field(path, examples).finding
        if self._settings.has_loader:
            without_dtypes = {field_type._replace(dtype=None) for field_type in accepted}
            only_dtypes_differ = len(accepted) > 1 and len(without_dtypes) == 1
            self.general.append(amend(finding, level="warning" if only_dtypes_differ else "error"))
        elif path not in self._results.declared:
            self.notes.append(f"{finding.problem}. To batch it, {finding.help[0]}.")

    def _spare_other_sizes(self) -> None:
        """Blame no sample for its size where another field varies or many samples differ. The loader surely pads."""
        resized = [fault for fault in self.odd.values() if _differs_only_in_size(fault)]
        are_many = len(resized) > max(_MANY * self._results.scanned, 3)
        if self.varying_fields or are_many:
            for fault in resized:
                fault.amend(level="warning", blame="nothing")

    # Folders that hold two kinds of file, such as images and their masks

    def _compare_sample_rates(self) -> None:
        if "mismatch" in self._settings.options.ignore:
            return
        rates = self._results.outliers.sample_rates
        self.notes += rates.notes()
        for fault, positions in rates.odd():
            if not self._report_if_a_folder_of_their_own(fault, positions):
                self._mark_as_odd(fault, positions)

    def _look_for_two_kinds_of_file(self, path: FieldPath, accepted: Collection[FieldType]) -> None:
        """Report the second kind also where it is so large that neither kind is the usual one."""
        commonest = self._usual_type(path, _ABOUT_HALF)
        if commonest is None:
            return
        for field_type in self._positions.fields[path]:
            wanted = expected(field_type, commonest)
            if comparable(field_type) in accepted and wanted != field_type:
                fault = mismatch_fault(path, field_type, wanted, "most samples")
                self._report_if_a_folder_of_their_own(fault, self._positions.positions(path, field_type))

    def _report_if_a_folder_of_their_own(self, fault: Fault, positions: list[int]) -> bool:
        """If these files all but fill their folders, report them once, as another kind of file, and return True."""
        folder = self._folder
        if folder is None or len(positions) < max(_SMALLEST_FOLDER, self._results.scanned // 10):
            return False
        odd = set(positions)
        their_folders = set(map(folder.folder_of, positions))
        others = (position for position in range(len(folder)) if position not in odd)
        neighbours = sum(folder.folder_of(position) in their_folders for position in others)
        if neighbours > len(positions) // 10:
            return False
        problem = f"nearly every file in {brief(sorted(their_folders))[1:-1]} {fault.finding.problem}"
        advice = "if they are another kind of file, such as masks, scan each folder by itself"
        self.general.append(amend(fault.finding, problem=problem, level="warning", help=(advice,)))
        return True

    # What the usual sample shows

    def _check_layout(self, layout: Layout) -> None:
        boundary = Boundary()
        checker = Checker(self._settings.options, self._settings.dataset, boundary)
        self.general += [fault.finding for fault in checker.check_layout(layout)]
        self.general += boundary.take()

    def _look_for_a_channel_axis(self, path: FieldPath, usual: FieldType) -> None:
        """Note a field that looks like an image or a spectrogram, and yet has only two axes."""
        if path in self._results.declared or usual.kind not in ("tensor", "ndarray"):
            return
        if usual.dtype is None or not usual.dtype.startswith("float"):
            return
        shape = shape_of(usual)
        if len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE:
            self.notes.append(
                f"{field_name(path)} is {shape_text(shape)}, with no channel axis. If it goes into a Conv2d, a batch "
                "is read as the channels of one image: return x[None] and use in_channels=1. guard(model) can tell."
            )


def shape_of(field_type: FieldType | None) -> tuple[int, ...]:
    """Return the shape of a type, which is empty if it has none."""
    if field_type is None or field_type.shape is None:
        return ()
    return field_type.shape


def _differs_only_in_size(fault: Fault) -> bool:
    """Return True for a fault that padding or resizing would mend. An image's three channels are no size."""
    got = shape_of(fault.got)
    wanted = fault.wanted_shape or ()
    if fault.aspect != "shape" or len(got) != len(wanted):
        return False
    if len(got) != 3:
        return True
    has_other_channels = any(wanted[axis] == 3 and got[axis] != 3 for axis in (0, 2))
    return not has_other_channels
