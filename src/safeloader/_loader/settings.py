"""Everything that a user can ask of the checks, parsed once."""

from __future__ import annotations

import dataclasses
from typing import Any

from .. import _log
from .._options import NAMES, Options, read_source, suggestion
from .._schema.parse import parse
from .._schema.specs import Spec


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    spec: Spec
    source: Any = dataclasses.field(compare=False)

    @classmethod
    def read(cls, given: dict[str, Any], inherited: Settings | None = None) -> Settings:
        """What is not `given` is taken from the checks that a loader already has."""
        for name in given:
            if name not in NAMES:
                raise TypeError(
                    f"unknown option {name!r}{suggestion(name, NAMES) or '.'} The options are {', '.join(NAMES)}"
                )
        values = dict.fromkeys(NAMES) if inherited is None else inherited._as_given()
        values |= {name: value for name, value in given.items() if value is not None and (name != "ignore" or value)}
        options = Options.read(*(values[name] for name in ("mode", "on_error", "max_errors", "ignore", "replay")))
        spec = inherited.spec if inherited and given.get("schema") is None else parse(values["schema"])
        already = inherited and inherited.options.mode != "off" and inherited.options.log == options.log
        if options.mode != "off" and not already:  # a trainer may rebuild a loader in mid-run
            _log.start(options.log)
        return cls(options, spec, read_source(values["source"]))

    def _as_given(self) -> dict[str, Any]:
        return {"schema": None, "source": self.source, **vars(self.options)}
