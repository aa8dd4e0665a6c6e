"""`Kind`, which says what a field means and brings the checks for it, and what those checks are given and return."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.fields import ARRAYS, FieldPath
from ..._core.summary import numbers_of
from ..._core.text import brief
from ..specs import Array


class Problem(NamedTuple):
    """What a kind has found in one field.

    Attributes:
        text: It continues the words "sample 7", as "has a box with no area" does.
        help: The finding's help line.
        topic: It is equal for the same warning about other samples. By default it is the text.
        needs_most: True for a warning that is given only if most samples have it, as that of a dark image is.
    """

    text: str
    help: str = ""
    topic: str = ""
    needs_most: bool = False


class Field(NamedTuple):
    """One field of one sample, with the rest of that sample.

    Attributes:
        path: Where the field is in the sample.
        fields: All the leaves of the sample, and whatever a kind is declared for, by path.
        kinds: The kind of each field that has one, by path.
    """

    path: FieldPath
    fields: Mapping[FieldPath, Any]
    kinds: Mapping[FieldPath, Kind]

    @property
    def value(self) -> Any:
        """The field as the dataset has returned it."""
        return self.fields[self.path]

    @property
    def numbers(self) -> np.ndarray[Any, Any]:
        """Its values as a NumPy array, which must not be changed. It is empty if they cannot be read."""
        numbers = numbers_of(self.value)
        if numbers is None:
            return np.zeros(0)
        return numbers


class Kind:
    """What a field means. A subclass overrides any of the methods, which by default find nothing."""

    shape: Any = None
    may_be_made_by_the_collate = False  # If so, a sample need not have the field under a custom collate.

    def __init__(self, shape: Any = None) -> None:
        """`shape` is a schema of one array, such as "float32[3, H, W]"."""
        self.shape = shape

    def limits(self, declared: Array) -> Array:
        """Return the `declared` shape with what the kind adds to it, such as a range of values.

        These are checked a whole batch at a time, so they cost less than `errors`.
        """
        return declared

    def shape_errors(self, field: Field) -> Iterable[Problem]:
        """Yield the errors that follow from shapes and dtypes alone. One answer serves all samples that have those."""
        return ()

    def _may_refuse_shapes(self, declared: Array) -> bool:
        """Return False if `shape_errors` finds nothing in a field that fits `declared`, and so need not be asked."""
        return type(self).shape_errors is not Kind.shape_errors

    def errors(self, field: Field) -> Iterable[Problem]:
        """Yield the errors in the values. It is called for every sample that has no other error in this field."""
        return ()

    def quick_test(self, example: Field) -> Callable[[Any], bool] | None:
        """Return a cheap test of the field's value, for samples that have the shapes and dtypes of this `example`.

        Where it gives True, the loader does not call `errors`. It must keep none of the example's arrays.
        """
        return None

    def warnings(self, field: Field) -> Iterable[Problem]:
        """Yield what only looks wrong. A loader calls it for its first few hundred samples, and `scan` for all."""
        return ()

    def help_with_range(self, refused: np.ndarray[Any, Any]) -> str:
        """Return a help line for these values, which are outside the field's ranges, or "" if there is none."""
        return ""

    def column_names(self) -> Sequence[str]:
        """Return a name for each place on the field's last axis, if it has names. Findings then use them."""
        return ()

    def __repr__(self) -> str:
        """Return the call that makes this kind, as far as its arguments are kept as attributes of the same names."""
        arguments = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, parameter.default)
            if not _are_equal(value, parameter.default):
                arguments.append(f"{name}={_argument_text(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or vars(self).keys() != vars(other).keys():
            return False
        return all(_are_equal(value, vars(other)[name]) for name, value in vars(self).items())

    def __hash__(self) -> int:
        return hash(type(self))


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, ARRAYS) or isinstance(second, ARRAYS):
        return np.array_equal(first, second)
    return bool(first == second)


def _argument_text(value: Any) -> str:
    """Return a plain value in full, and only a little of any other, such as a tokenizer."""
    if isinstance(value, (str, int, float, tuple, list)):
        return repr(value)
    return brief(value)
