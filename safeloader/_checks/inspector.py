"""The inspector, which runs the table of checks for the loader and for `scan`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._core.boundary import Boundary, not_checked
from .._core.faults import Fault
from .._core.fields import Layout, TooDeep
from .._core.options import Options
from .._workers.batch import MISSING, LoadedBatch
from . import table
from .finite import Collated
from .table import Check, Scope

_UNTOLD = "samples are not checked: __getitems__ returns a batch whose samples cannot be told apart"


class Inspector:
    """One for each reader. A check that fails is given up, with a `not-checked` finding, and the others go on."""

    def __init__(self, options: Options, dataset: Any, boundary: Boundary, is_stacked: bool = True) -> None:
        """`is_stacked` means that the default collate makes the batches."""
        self._options, self._boundary = options, boundary
        self._checks: dict[str, dict[Check, Callable[..., list[Fault]]]] = collections.defaultdict(dict)
        off = options.ignore | {
            name for name, rule in (("schema", options.spec), ("validate", options.validate)) if rule is None
        }
        checks = [check for check in table.TABLE if check.function is not None and check.id not in off]
        for check in checks:
            with boundary.around(f"the {check.id} check"):
                function: Any = check.function
                if check.scope == "batch":
                    function = function(dataset, is_stacked)
                self._checks[check.scope][check] = function
        self.can_screen = all(check.screened for check in checks if check.scope in ("sample", "collated"))
        self.needs_samples = not all(check.screened for check in checks if check.scope != "layout")
        self.watches_batches = True
        self._layout: Layout | None = None

    def _run(self, scope: Scope, *arguments: Any) -> list[Fault]:
        faults = []
        for check, function in self._checks[scope].items():
            try:
                found = function(*arguments)
            except TooDeep as error:
                self._boundary.say(not_checked(f"the {check.id} check cannot look into a sample that {error}"))
            except Exception as error:
                self._checks[scope] = {other: run for other, run in self._checks[scope].items() if other is not check}
                self._boundary.caught(f"the {check.id} check", error)
            else:
                for fault in found:
                    if not fault.finding.check:
                        fault.amend(check=check.id, level=check.level)
                faults += found
        return faults

    def of_batch(self, batch: LoadedBatch) -> list[Fault]:
        faults = self._run("batch", batch)
        self.watches_batches = not all(getattr(each, "done", False) for each in self._checks["batch"].values())
        return faults

    def of_samples(self, samples: Mapping[int, Any]) -> list[Fault]:
        """`samples` maps entries of a batch to their samples."""
        faults = []
        for entry, sample in samples.items() if self._checks["sample"] else ():
            if sample is MISSING:
                self._boundary.say(not_checked(_UNTOLD))
                continue
            for fault in self._run("sample", sample, self._options):
                fault.entry = entry
                faults.append(fault)
        return faults

    def of_layout(self, layout: Layout) -> list[Fault]:
        if layout is self._layout or layout == self._layout:
            return []
        self._layout = layout
        return self._run("layout", layout)

    def of_collated(self, collated: Collated, known: Iterable[Fault]) -> list[Fault]:
        """The values that are `known` to be at fault are not reported again."""
        faults = self._run("collated", collated)
        reported = {(fault.entry, fault.path) for fault in known if fault.aspect == "values"} if faults else ()
        return [fault for fault in faults if (fault.entry, fault.path) not in reported]
