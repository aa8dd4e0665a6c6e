"""A scan's quick tests of whole columns, which count every sample and pick those that the inspector must see."""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._checks.samples import uncollatable
from .._core.census import MOST_FIELDS
from .._core.faults import Fault
from .._core.fields import FieldPath, TooDeep, value_at
from .._core.findings import Finding
from .._schema.match import limits_on
from .._workers.batch import MISSING
from .forms import Form, signature
from .places import Places
from .tally import Tally
from .target import Job
from .values import Numbers, lows_and_highs, suspects

_MOST_FORMS = 4096


def _column(samples: Sequence[Any], path: FieldPath) -> list[Any]:
    for key in path:
        is_plain = set(map(type, samples)) <= {dict, list, tuple}
        samples = list(map(operator.itemgetter(key), samples)) if is_plain else [value_at(s, (key,)) for s in samples]
    return list(samples)


class Screen:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._whole = job.stacks or job.collate is default_collate
        self._forms: dict[Hashable, Form] = {}
        self._outlines: set[Hashable] = set()
        self._positions: dict[Form, list[int]] = collections.defaultdict(list)
        self._ends: dict[FieldPath, list[tuple[Numbers, ...]]] = collections.defaultdict(list)

    def form(self, sample: Any) -> Form | None:
        """None for a sample that is nested too deeply, or that cannot be told apart from its batch."""
        try:
            key = signature(sample, self._whole)
            form = self._forms.get(key)
            if form is None and sample is not MISSING:
                if len(self._forms) == _MOST_FORMS:
                    self._forms.clear()
                form = self._forms[key] = Form(sample, self._job.options.schema, self._whole)
        except (RecursionError, TooDeep):
            return None
        return form

    def sift(
        self, samples: list[Any], forms: list[Form | None], positions: Sequence[int], tally: Tally, values: bool
    ) -> tuple[list[Fault], set[int]]:
        """Count the samples. Returns the faults of those that cannot be looked into, and the entries to inspect."""
        groups: dict[Form, list[int]] = collections.defaultdict(list)
        faults = []
        for entry, form in enumerate(forms):
            if form is not None:
                groups[form].append(entry)
            elif samples[entry] is not MISSING:
                faults.append(Fault(Finding("collate", f"{TooDeep()}, so it cannot be checked"), entry=entry))
        doubtful: set[int] = set()
        for form, entries in groups.items():
            self._positions[form] += [positions[entry] for entry in entries]
            doubtful.update(() if form.fits else entries)
            if self._job.stacks and form.outline not in self._outlines and len(self._outlines) < _MOST_FORMS:
                self._outlines.add(form.outline)
                if (fault := uncollatable(samples[entries[0]])) and fault.got:
                    tally.refused[fault.path, fault.got._replace(shape=None)] = fault
        if values:
            doubtful |= self._read_values(samples, groups, np.asarray(positions))
        if self._job.bulk and len(groups) > 1:
            first, *others = (form.layout for form in groups)
            tally.uneven.update(path for path in first if any(other.get(path) != first[path] for other in others))
        return faults, doubtful

    def _read_values(self, samples: list[Any], groups: dict[Form, list[int]], positions: Numbers) -> set[int]:
        columns: dict[Any, list[tuple[list[int], list[Any], int]]] = collections.defaultdict(list)
        for form, entries in groups.items():
            members = samples if len(entries) == len(samples) else [samples[entry] for entry in entries]
            for path, field_type, size in form.arrays:
                rule = limits_on(path, form.declared)
                columns[path, field_type.kind, field_type.dtype, rule].append((entries, _column(members, path), size))
        doubtful: set[int] = set()
        for (path, kind, _, rule), parts in columns.items():
            entries, values, sizes = [], [], []
            for part_entries, part_values, size in parts:
                entries += part_entries
                values += part_values
                sizes += [size] * len(part_entries)
            lows, highs = lows_and_highs(values, sizes, kind, alike=len(parts) == 1)
            doubtful.update(entries[place] for place in suspects(lows, highs, rule))
            if path in self._ends or len(self._ends) < MOST_FIELDS:
                self._ends[path].append((lows, highs, np.array(sizes), positions[entries]))
        return doubtful

    def hand_over(self, tally: Tally) -> None:
        """Move what has been counted since the last call into `tally`."""
        for form, positions in self._positions.items():
            tally.census.add(tuple(form.layout.items()), len(positions))
            tally.declared.update(form.declared)
            for path in form.empty[:MOST_FIELDS]:
                tally.outliers.fields[path].empty.add(len(positions), positions)
            runs = Places.runs_of(positions)
            for path, field_type in form.layout.items() if self._job.compares else ():
                tally.places.add(path, field_type, runs)
        for path, ends in self._ends.items():
            tally.outliers.fields[path].see(*map(np.concatenate, zip(*ends)))
        self._positions.clear()
        self._ends.clear()
