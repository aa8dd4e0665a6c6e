"""The checker, which runs the table of checks for the loader and for `scan`.

A check is simply run on every batch. Two are spared where a test of whole columns rules their fault out: `schema` and
`non-finite`. Those tests never make a finding. Where one fails, the check itself looks at each sample.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._core.boundary import Boundary, not_checked
from .._core.checks import Check
from .._core.faults import Fault
from .._core.fields import Layout, TooDeep
from .._core.options import Options
from .._schema.collates import under_collate
from .._workers.batch import MISSING, LoadedBatch
from . import table
from .columns import CollateRun, Column, Unlike
from .finite import Collated, non_finite_fields
from .forms import AlikeColumns, Forms, StackedForm
from .nan_history import NanHistory
from .ragged import RaggedForm
from .surely_finite import is_surely_finite

Columns = AlikeColumns | list[Column]  # Under the default collate, and under a custom one.
Functions = dict[Check, Callable[..., list[Fault]]]

_SCOPES = ("batch", "sample", "layout", "collated", "finished")
_RULED_OUT_BY_COLUMNS = ("schema", "non-finite")
_MOST_FORMS = 256
FIRST_SAMPLES = 256  # A loader looks at so many for what nobody has declared.
# A test of columns ends at the first of these, and the samples then get a closer look. Besides our own two, they are
# how torch and NumPy refuse to join or to read odd values.
_UNTIL_IN_DOUBT = contextlib.suppress(Unlike, TooDeep, RuntimeError, ValueError, TypeError, OverflowError)
_UNTOLD = "samples are not checked: __getitems__ returns a batch whose samples cannot be told apart"


class Checker:
    """Checks the batches of one reader. A check that raises is given up with a finding, and the others go on."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        boundary: Boundary,
        is_stacked: bool = True,
        nans: NanHistory | None = None,
        collate: Any = None,
        most_samples: float = FIRST_SAMPLES,
    ) -> None:
        """`is_stacked` means that the default collate makes the batches. `nans` tells in which fields NaN is meant.

        `collate` is the user's own, if any. What only looks wrong is searched for in the first `most_samples`.
        """
        options = dataclasses.replace(options, spec=under_collate(options.spec, collate))
        self._collate = collate
        self._most_samples = most_samples
        self.is_stacked = is_stacked
        self._options = options
        self._boundary = boundary
        self._nans = NanHistory() if nans is None else nans
        self.schema = options.schema
        self._searches_for_nan = "non-finite" not in options.ignore
        self._samples_to_search_in_full = most_samples
        if "non-finite" in options.enforce or self.schema is not None:
            self._samples_to_search_in_full = math.inf
        # The checks by their scope. Each of those that columns can rule out is in a group of its own.
        self._groups: dict[str, Functions] = {name: {} for name in (*_SCOPES, *_RULED_OUT_BY_COLUMNS)}
        for check in table.TABLE:
            if check.scope in _SCOPES and _is_on(check, options):
                self._add(check, dataset)
        self.has_sample_checks = bool(self._groups["sample"])
        self.has_collated_checks = bool(self._groups["collated"])
        self.has_finished_checks = bool(self._groups["finished"])
        self._watches_batches = True
        make_form = functools.partial(StackedForm, spec=self.schema, searches_for_nan=self._searches_for_nan)
        self.forms = Forms(make_form, whole=True, most=_MOST_FORMS)
        self._last_stacked_form: StackedForm | None = None
        self._last_ragged_form: RaggedForm | None = None
        self._last_layout: Layout | None = None

    def _add(self, check: Check, dataset: Any) -> None:
        """Put a check into its group. Those of the scopes "batch" and "finished" are first set up."""
        group = check.id if check.id in _RULED_OUT_BY_COLUMNS else check.scope
        with self._boundary.around(f"the {check.id} check"):
            function = check.function
            if check.scope == "batch":
                function = function(dataset, self.is_stacked)
            elif check.scope == "finished":
                function = function(self._options, self._collate, self._most_samples)
            if function is not None:
                self._groups[group][check] = function

    @property
    def needs_samples(self) -> bool:
        """Whether a check must see the single rows of a `TensorDataset`, which are never the same object."""
        has_batch_checks = any(check.id != "same-object" for check in self._groups["batch"])
        return has_batch_checks or self.has_sample_checks or self.has_collated_checks

    # The loader's two calls for a good batch, before and after its collate.

    def check(self, batch: LoadedBatch) -> Columns | None:
        """Return the columns of a good batch. For any other return None, and add what is found to its faults."""
        if self._watches_batches:
            batch.faults += self.check_batch(batch)
        faults = []
        if self.has_sample_checks:
            faults = self._run_on_each("sample", self._samples_still_in(batch))
        if batch.samples and batch.whole is None and not batch.faults and not faults:
            columns = self.alike_columns(batch.samples) if self.is_stacked else self._ragged_columns(batch.samples)
            if columns is not None:
                return columns
        batch.faults += _in_order(self.check_schema(self._samples_still_in(batch)) + faults)
        return None

    def values_pass(self, columns: Columns, run: CollateRun, size: int) -> bool:
        """Return True if the batch that was made of `size` samples surely holds no value that a check would report."""
        if run.error is not None:
            return False
        meant = self._nans.skipped
        if isinstance(columns, AlikeColumns):
            try:
                return columns.form.values_fit(columns.columns, run, meant)
            except (
                RuntimeError,
                TypeError,
                ValueError,
            ):  # torch cannot sum every tensor, such as a meta or masked one.
                return False
        if not self._searches_for_nan:
            return True
        with _UNTIL_IN_DOUBT:  # The batch is the user's object, and one that refuses to be read gets a closer look.
            if meant:
                return not non_finite_fields(run.batch, size, meant)
            is_thorough = self._samples_to_search_in_full > 0
            self._samples_to_search_in_full -= size
            return is_surely_finite(run.batch, size, is_thorough)
        return False

    # Splitting a batch into columns. The last batch's form is tried first, and then that of this batch's first sample.

    def alike_columns(self, samples: list[Any]) -> AlikeColumns | None:
        """Return the columns of samples that have one form, which fits the schema. Otherwise return None."""
        if self._last_stacked_form is not None:
            try:
                return self._last_stacked_form.columns_of(samples)
            except (Unlike, RuntimeError):  # A nested tensor raises when it is asked for its shape.
                self._last_stacked_form = None
        with _UNTIL_IN_DOUBT:
            self._last_stacked_form = self.forms.of(samples[0])
            return self._last_stacked_form.columns_of(samples)
        return None

    def _ragged_columns(self, samples: list[Any]) -> list[Column] | None:
        """Return the columns that the schema describes if the samples surely fit it, and else None."""
        if self.schema is None:
            return []
        if self._last_ragged_form is not None:
            with _UNTIL_IN_DOUBT:
                return self._last_ragged_form.columns_of(samples)
        with _UNTIL_IN_DOUBT:
            self._last_ragged_form = RaggedForm(samples[0], self.schema)
            return self._last_ragged_form.columns_of(samples)
        return None

    # The checks of each scope. Samples are given by their entry in the batch.

    def check_batch(self, batch: LoadedBatch) -> list[Fault]:
        """Return the faults of a batch as it was loaded."""
        faults = self._run("batch", batch)
        self._watches_batches = not all(getattr(watch, "done", False) for watch in self._groups["batch"].values())
        return faults

    def check_samples(self, samples: Mapping[int, Any], suspects: Mapping[int, Any]) -> list[Fault]:
        """Return the faults of single samples. All but the `suspects` are known to fit the schema."""
        return _in_order(self.check_schema(suspects) + self._run_on_each("sample", samples))

    def check_schema(self, samples: Mapping[int, Any]) -> list[Fault]:
        """Return the faults that the schema alone finds in single samples."""
        return self._run_on_each("schema", samples)

    def check_layout(self, layout: Layout) -> list[Fault]:
        """Return the faults of a layout that all the samples of a batch share, unless the last batch had it too."""
        if layout is self._last_layout or layout == self._last_layout:
            return []
        self._last_layout = layout
        return self._run("layout", layout)

    def check_collated(self, collated: Collated, known: Iterable[Fault] = (), is_finite: bool = False) -> list[Fault]:
        """Return the faults of a collated batch, other than those of values that are `known` to be at fault."""
        faults = []
        if not is_finite:
            faults += self._run("non-finite", collated._replace(schema=self.schema))
        faults += self._run("collated", collated)
        if not faults:
            return []
        reported = {(fault.entry, fault.path) for fault in known if fault.aspect == "values"}
        return [fault for fault in faults if (fault.entry, fault.path) not in reported]

    def check_finished(self, collated: Collated) -> list[Fault]:
        """Return the faults of a batch that is about to be delivered. Call it once for each batch."""
        faults = self._run("finished", collated)
        watches = self._groups["finished"].items()
        self._groups["finished"] = {check: watch for check, watch in watches if not getattr(watch, "done", False)}
        self.has_finished_checks = bool(self._groups["finished"])
        return faults

    def _samples_still_in(self, batch: LoadedBatch) -> dict[int, Any]:
        """Return the samples that no fault has ruled out. A load error that is to be raised rules out all of them."""
        ruled_out = set()
        for fault in batch.faults:
            action = self._options.action(fault)
            if action == "raised" and fault.finding.check == "load":
                return {}
            if action != "delivered":
                ruled_out.add(fault.entry)
        return {entry: sample for entry, sample in enumerate(batch.samples) if entry not in ruled_out}

    def _run_on_each(self, group: str, samples: Mapping[int, Any]) -> list[Fault]:
        """Run a group of checks on each sample, and mark each fault with its sample's entry."""
        if not self._groups[group]:
            return []
        faults = []
        for entry, sample in samples.items():
            if sample is MISSING:
                self._boundary.say(not_checked(_UNTOLD))
                continue
            for fault in self._run(group, sample, self._options):
                fault.entry = entry
                faults.append(fault)
        return faults

    def _run(self, group: str, *arguments: Any) -> list[Fault]:
        """Run each check of a group, and give its faults its id and level. This is the one place that calls a check."""
        faults = []
        for check, function in self._groups[group].items():
            try:
                found = function(*arguments)
            except TooDeep as error:
                self._boundary.say(not_checked(f"the {check.id} check cannot look into a sample that {error}"))
                continue
            except Exception as error:
                self._give_up(group, check)
                self._boundary.caught(f"the {check.id} check", error)
                continue
            for fault in found:
                if not fault.finding.check:
                    fault.amend(check=check.id, level=check.level)
                if fault.finding.check == "not-checked":  # It is about the check, and not about one sample.
                    self._boundary.say(fault.finding)
                else:
                    faults.append(fault)
        return faults

    def _give_up(self, group: str, check: Check) -> None:
        """Drop a check from a copy of its group, since `_run` is still going over the original."""
        self._groups[group] = dict(self._groups[group])
        del self._groups[group][check]


def _is_on(check: Check, options: Options) -> bool:
    """Return False for a check that is ignored, or whose option the user has not given."""
    if check.id == "schema":
        return options.schema is not None
    if check.id == "validate" and not options.validate:
        return False
    return check.id not in options.ignore


def _in_order(faults: list[Fault]) -> list[Fault]:
    """Return the faults by their sample's entry. Those of one sample keep their order."""
    return sorted(faults, key=operator.attrgetter("entry"))
