"""Counting a scan's samples by their form, so that the work for each sample is little more than a dictionary lookup.

The samples of one form are split into columns. Each sample's lowest and highest values are read from those, for the
charts, and to pick the samples that the checks must look at.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._checks.columns import Splitter
from .._checks.forms import Forms, SampleForm
from .._checks.samples import uncollatable
from .._core.census import MOST_FIELDS
from .._core.fields import ARRAY_KINDS, FieldPath, FieldType, TooDeep, walk
from .._schema.kinds.certain import certain_kinds
from .._schema.kinds.running import kinds_in
from .._schema.match import limits_on
from .._schema.specs import Array, Spec
from .._workers.batch import MISSING
from .inputs import ScanSettings
from .positions import PositionsByType
from .results import ScanResults
from .values import Numbers, blank_images, lows_and_highs, suspects

_MOST_FORMS = 4096
_MOST_CHANNELS = 4
_PLAIN_KINDS = (*ARRAY_KINDS, "sequence", "mapping", "str", "bytes", "None")
_OPAQUE_WEIGHT = 256 * 1024  # Such a sample may hold a file open, so few are kept at a time.

# The arrays that are read together have one path, kind, dtype and spec of their values.
_ArrayKey = tuple[FieldPath, str, str | None, Array | None]


class ScannedForm(SampleForm):
    """A layout in a scan, with what the scan needs to know of every sample that has it."""

    def __init__(self, sample: Any, spec: Spec, whole: bool) -> None:
        super().__init__(sample, spec, whole)
        # What a schema describes in a container that was not looked into may differ in each sample.
        if any(path not in self.layout for path in (*self.declared, *self.described)):
            self.fits = False
        # The ranges of values that a scan reads say nothing of a kind's errors, and leave PIL images out.
        if self.kinds_test.is_needed or self._limits_an_image():
            self.fits = False
        self.has_kinds = bool(kinds_in(self.declared) or certain_kinds(sample))
        self.seen = 0  # How many of its samples have been considered for a picture.
        self.outline = tuple((path, _outline(field_type)) for path, field_type in self.layout.items())
        self.empty = [path for path, field_type in self.layout.items() if field_type.shape and 0 in field_type.shape]
        self.opaque = any(field_type.kind not in _PLAIN_KINDS for field_type in self.layout.values())
        # A container that counts as empty may be a wide one, and is not split.
        example = ((path, value, inside or None) for path, value, inside in walk(sample, bounded=not whole))
        self.splitter = Splitter(example, has_fixed_class=lambda path: False)
        self.arrays = self._arrays()
        self.weight = 4 * sum(size for _, _, size in self.arrays)  # Roughly the bytes of one sample.
        if self.opaque:
            self.weight += _OPAQUE_WEIGHT

    def _limits_an_image(self) -> bool:
        images = [path for path, field_type in self.layout.items() if field_type.kind == "image"]
        return any(limits_on(path, self.declared) for path in images)

    def _arrays(self) -> list[tuple[int, _ArrayKey, int]]:
        """Return the place of the column, the key and the number of values of each field that has some."""
        arrays = []
        for field in self.splitter.leaves:
            field_type = self.layout.get(field.path)
            if field_type is None or field_type.kind not in ARRAY_KINDS or field_type.shape is None:
                continue
            size = math.prod(field_type.shape)
            if size:
                key = field.path, field_type.kind, field_type.dtype, limits_on(field.path, self.declared)
                arrays.append((field.place, key, size))
        return arrays


def _outline(field_type: FieldType) -> FieldType:
    """Return the type without the sizes that are too large to be channels."""
    if not field_type.shape:
        return field_type
    return field_type._replace(shape=tuple(min(size, _MOST_CHANNELS + 1) for size in field_type.shape))


@dataclasses.dataclass
class _JoinedColumn:
    """One array field of the samples of a batch, which may have several forms."""

    entries: list[int] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)
    forms: int = 0


class FormCounter:
    """Counts one worker's samples and their ranges of values, until a task's results take them."""

    def __init__(self, settings: ScanSettings, spec: Spec) -> None:
        self._settings = settings
        whole = settings.stacks or settings.collate is default_collate
        self._forms = Forms(functools.partial(ScannedForm, spec=spec, whole=whole), whole, _MOST_FORMS)
        self._tried_outlines: set[Hashable] = set()
        self._positions: dict[ScannedForm, list[int]] = collections.defaultdict(list)
        self._ranges: dict[FieldPath, list[tuple[Numbers, ...]]] = collections.defaultdict(list)
        self._blank: dict[FieldPath, list[int]] = collections.defaultdict(list)

    def form_of(self, sample: Any) -> ScannedForm | None:
        """Return a sample's form, or None if the sample is missing or is nested too deeply."""
        if sample is MISSING:
            return None
        try:
            return self._forms.of(sample)
        except (RecursionError, TooDeep):
            return None

    def count(
        self,
        samples: list[Any],
        forms: list[ScannedForm | None],
        positions: Sequence[int],
        results: ScanResults,
        reads_values: bool,
    ) -> set[int]:
        """Count the samples of a batch. Return the entries of those that may fail the schema, or hold NaN."""
        entries_by_form: dict[ScannedForm, list[int]] = collections.defaultdict(list)
        for entry, form in enumerate(forms):
            if form is not None:
                entries_by_form[form].append(entry)
        doubtful: set[int] = set()
        for form, entries in entries_by_form.items():
            self._positions[form] += [positions[entry] for entry in entries]
            if not form.fits:
                doubtful.update(entries)
            if self._settings.stacks:
                self._try_the_default_collate(form, samples[entries[0]], results)
        if reads_values:
            doubtful |= self._read_values(samples, entries_by_form, np.asarray(positions))
        if self._settings.bulk and len(entries_by_form) > 1:
            first, *others = (form.layout for form in entries_by_form)
            results.uneven.update(path for path in first if any(other.get(path) != first[path] for other in others))
        return doubtful

    def _try_the_default_collate(self, form: ScannedForm, sample: Any, results: ScanResults) -> None:
        """Note a field that the default collate refuses.

        One sample is tried for each outline, which is a layout without the sizes that are too large to be channels.
        """
        if form.outline in self._tried_outlines or len(self._tried_outlines) >= _MOST_FORMS:
            return
        self._tried_outlines.add(form.outline)
        fault = uncollatable(sample)
        if fault is not None and fault.got is not None:
            results.refused[fault.path, fault.got._replace(shape=None)] = fault

    def _read_values(
        self, samples: list[Any], entries_by_form: dict[ScannedForm, list[int]], positions: Numbers
    ) -> set[int]:
        """Note the range of each sample's arrays. Return the entries of those whose range is in doubt."""
        doubtful: set[int] = set()
        for (path, kind, _, spec), column in _joined_columns(samples, entries_by_form).items():
            lows, highs = lows_and_highs(column.values, column.sizes, kind, alike=column.forms == 1)
            doubtful.update(column.entries[place] for place in suspects(lows, highs, spec))
            if path in self._ranges or len(self._ranges) < MOST_FIELDS:
                self._ranges[path].append((lows, highs, np.array(column.sizes), positions[column.entries]))
                for place in blank_images(column.values, kind):
                    self._blank[path].append(int(positions[column.entries[place]]))
        return doubtful

    def hand_over(self, results: ScanResults) -> None:
        """Move what has been counted since the last call into `results`."""
        for form, positions in self._positions.items():
            results.census.add(form.census_key, len(positions))
            results.declared.update(form.declared)
            for path in form.empty[:MOST_FIELDS]:
                results.outliers.fields[path].empty.add(len(positions), positions)
            if self._settings.compares:
                runs = PositionsByType.runs_of(positions)
                for path, field_type in form.layout.items():
                    results.positions_by_type.add(path, field_type, runs)
        for path, ranges in self._ranges.items():
            results.outliers.fields[path].see(*map(np.concatenate, zip(*ranges)))
        for path, positions in self._blank.items():
            results.outliers.fields[path].blank.add(len(positions), positions)
        self._blank.clear()
        self._positions.clear()
        self._ranges.clear()


def _joined_columns(
    samples: list[Any], entries_by_form: dict[ScannedForm, list[int]]
) -> dict[_ArrayKey, _JoinedColumn]:
    """Split the samples of each form, and join the columns of the arrays that can be read together."""
    joined: dict[_ArrayKey, _JoinedColumn] = collections.defaultdict(_JoinedColumn)
    for form, entries in entries_by_form.items():
        members = samples
        if len(entries) < len(samples):
            members = [samples[entry] for entry in entries]
        columns = form.splitter.split(members)
        for place, key, size in form.arrays:
            column = joined[key]
            column.entries += entries
            column.values += columns[place]
            column.sizes += [size] * len(entries)
            column.forms += 1
    return joined
