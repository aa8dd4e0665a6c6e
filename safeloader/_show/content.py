"""What `show` has loaded, and what it makes of that. These values are all that its three stages share.

loading:    from the user's data to `Loaded`
drawing:    from one sample's fields and the `Context` to `Figure`s
layout:     from both to text, a page or one picture
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.fields import FieldPath
from .._core.summary import FieldSummary
from .._core.text import clean
from .._schema.field_kinds import FieldKind
from .._schema.kinds.base import Kind

Fields = Mapping[FieldPath, Any]  # the leaves of one sample, or of one sample's part of a batch
Colour = tuple[int, int, int]


# What has been loaded


class Normalization(NamedTuple):
    """What a `Normalize` has done to pixels from 0 to 1: it has subtracted `mean` and divided by `std`, by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Context:
    """What is known of a sample's fields apart from their values."""

    kinds: Mapping[FieldPath, FieldKind] = dataclasses.field(default_factory=dict)  # Any other field is only listed.
    normalizations: tuple[Normalization, ...] = ()  # those among the dataset's transforms
    class_names: Mapping[int, str] = dataclasses.field(default_factory=dict)
    tokenizer: Any = None

    def declared(self, path: FieldPath) -> Kind | None:
        """Return the kind that the schema gives a field, if any."""
        if path not in self.kinds:
            return None
        return self.kinds[path].declared

    def column_names(self, path: FieldPath) -> list[str]:
        """Return the names that the schema gives to a field's columns, fit to be printed."""
        declared = self.declared(path)
        if declared is None:
            return []
        return [clean(str(name), 40) for name in declared.column_names()]


class LoadStep(NamedTuple):
    """One read or transform of a sample's load."""

    name: str  # such as "reading 0141.png" or "Resize (step 1 of 3)"
    fields: Fields  # copies of the arrays in its output
    context: Context  # Its `normalizations` are only those that have been applied by then.
    error: str | None = None  # what it has raised


@dataclasses.dataclass(frozen=True)
class LoadedSample:
    """One sample, as the model gets it."""

    title: str  # such as "sample 141", "position 3 of the stream", or "row 2" where its sample is not known
    index: Any = None
    files: tuple[str, ...] = ()
    fields: Fields = dataclasses.field(default_factory=dict)
    context: Context = dataclasses.field(default_factory=Context)
    error: str | None = None
    steps: tuple[LoadStep, ...] = ()


@dataclasses.dataclass(frozen=True)
class Loaded:
    """All that is to be shown."""

    title: str  # such as "a batch of 32 from ImageFolder; the first 8 are shown"
    root: str  # what a field's name begins with: "batch" or "sample"
    samples: tuple[LoadedSample, ...]
    batch: Mapping[FieldPath, FieldSummary] = dataclasses.field(default_factory=dict)  # empty if there is no collate
    notes: tuple[str, ...] = ()


# What is drawn


class Figure(NamedTuple):
    """One picture of a field, with any others that are drawn over it."""

    paths: tuple[FieldPath, ...]  # the field, and then the masks and boxes on it
    png: bytes
    caption: str  # how it is drawn, such as "Normalize undone" or "scaled from -3.1 to 2.4"
    legend: tuple[tuple[Colour, str], ...] = ()
