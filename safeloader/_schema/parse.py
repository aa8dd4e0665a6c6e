"""From what users write to specs. Nothing is evaluated, and each common mistake is answered with its right spelling."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core.errors import SchemaError
from .._core.fields import MAX_DEPTH, FieldPath, dtype_name, field_name
from .._core.options import suggestion
from .._core.text import brief, clean, error_text
from .kinds.base import Kind
from .specs import FAMILIES, REST, Array, Dimension, Instance, Keyed, Positional, Spec

MAX_LENGTH = 10_000
_MAX_FIELDS = 10_000

_EXACT_DTYPES = (
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)
_OTHER_SPELLINGS = {
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
    "short": "int16",
    "long": "int64",
    "half": "float16",
    "double": "float64",
}
_DTYPES = {name: name for name in (*_EXACT_DTYPES, *FAMILIES)} | _OTHER_SPELLINGS

_SCALARS: dict[Any, Spec] = {
    int: Array((), "int"),
    float: Array((), "float"),
    bool: Array((), "bool"),
    complex: Array((), "complex"),
    str: Instance(str),
    bytes: Instance(bytes),
}
_SCALAR_WORDS = {cls.__name__: spec for cls, spec in _SCALARS.items()}
_LAYOUT_WORDS = ("chw", "hwc", "nchw", "nhwc", "bchw", "bhwc", "cdhw", "cthw", "tchw")

# The digits are bounded, so that no string takes long to parse.
_NAME = re.compile(r"[^\W\d]\w*")
_X_SHAPE = re.compile(r"(?:[0-9]+|[A-Z])(?: *x *(?:[0-9]+|[A-Z]))+")  # such as 3xHxW
_SIZES = re.compile(r"(?P<exact>[0-9]{1,18})|(?P<lo>[0-9]{0,18})\.\.(?P<hi>[0-9]{0,18})")
_NUMBER = r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?|inf)"
_VALUES = re.compile(rf"(?P<exact>{_NUMBER})|(?P<lo>{_NUMBER})?\.\.(?P<hi>{_NUMBER})?")
_BRACKETED = re.compile(r"(?P<dtype>[^\[\]()]*)(?:\[(?P<square>[^\[\]()]*)\]|\((?P<round>[^\[\]()]*)\))")
_FINITE_CLAUSE = re.compile(r"(?:(?<=[\])])|,? )finite(?= in\b|$)")
_IN_CLAUSE = re.compile(r"(?:(?<=[\])])| )in\b")
_WRONG_SEPARATOR = re.compile(r"\w ?[*X;] ?[0-9]|\w ?[*;] ?\w")
_WRONG_RANGES = (
    re.compile(rf"[\[(] ?({_NUMBER}) ?, ?({_NUMBER}) ?[\])]"),  # such as [0, 1]
    re.compile(rf"({_NUMBER}) ?(?:-|:|to|\.\.\.) ?({_NUMBER})"),  # such as 0-1
)


def parse(spec: Any) -> Spec:
    """Return the spec for a schema as the user wrote it, or raise a `SchemaError` that names the field at fault."""
    return _parse_field(spec, (), itertools.count(1))


def _parse_field(given: Any, path: FieldPath, field_numbers: Iterator[int]) -> Spec:
    if len(path) > MAX_DEPTH:
        raise SchemaError(f"the schema is nested more than {MAX_DEPTH} levels deep, or contains itself")
    if next(field_numbers) > _MAX_FIELDS:
        raise SchemaError(f"the schema has more than {_MAX_FIELDS:,} fields")
    if isinstance(given, Mapping):
        return Keyed(tuple((key, _parse_field(item, (*path, key), field_numbers)) for key, item in given.items()))
    if isinstance(given, (tuple, list)) and not _is_meant_as_a_shape(given):
        fields = [_parse_field(item, (*path, index), field_numbers) for index, item in enumerate(given)]
        return Positional(tuple(fields))
    try:
        return _parse_leaf(given)
    except SchemaError as error:
        raise SchemaError(f"{field_name(path, 'schema')} is {brief(given)}: {clean(str(error))}") from None


def _is_meant_as_a_shape(items: Sequence[Any]) -> bool:
    """Return True for a tuple such as `(3, "H", "W")`, whose items are axes and not whole fields."""
    return any(map(_is_size, items)) or all(map(_is_axis, items))


def _is_size(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)


def _is_axis(item: Any) -> bool:
    """Return True for an item of a tuple that stands for one axis, or for `...`."""
    if not isinstance(item, str):
        return item is None or item is ... or _is_size(item)
    if item == "...":
        return True
    if len(item) > MAX_LENGTH or _is_a_type_word(item) or _X_SHAPE.fullmatch(item):
        return False
    return _NAME.fullmatch(item) is not None and item.lower() not in _LAYOUT_WORDS


def _is_a_type_word(word: str) -> bool:
    return word in _SCALAR_WORDS or word in _DTYPES


def _parse_leaf(given: Any) -> Spec:
    """Return the spec of one field. An error does not say which field it is: the caller adds that."""
    if isinstance(given, Spec):  # It is None, or has been inferred.
        return given
    if given is ...:
        return Array((REST,))
    if isinstance(given, Kind):
        return _parse_kind(given)
    if isinstance(given, type) and Kind in given.__mro__:
        raise SchemaError(f"this is the class of a kind, which has to be called: write {given.__name__}(...)")
    if isinstance(given, str):
        if len(given) > MAX_LENGTH:
            raise SchemaError(
                f"a schema string may have {MAX_LENGTH:,} characters at most, and this has {len(given):,}"
            )
        return _parse_text(given.strip())
    if isinstance(given, (tuple, list)):
        return _parse_tuple_of_axes(given)
    if isinstance(given, (torch.dtype, np.dtype)):
        raise SchemaError(f'a dtype needs a shape: write "{dtype_name(given)}[...]", with [] for a scalar')
    if isinstance(given, type) and type(given).__name__ != "GenericAlias":  # In Python 3.10, `list[int]` is a type.
        return _SCALARS.get(given, Instance(given))
    if _is_size(given):
        raise SchemaError(f'write "[{given}]" for {given} values, or "int[] in 0..{given - 1}" for a class label')
    if hasattr(given, "_spec"):  # It is a `Schema`, which may also be one field of another.
        return given._spec  # type: ignore[no-any-return]
    raise SchemaError('use a string such as "3xHxW", a kind, a class, None, or a tuple or dict of those')


def _parse_kind(kind: Kind) -> Array:
    """Return the kind's shape, with the limits that the kind adds to it."""
    declared = _parse_leaf(... if kind.shape is None else kind.shape)
    if not isinstance(declared, Array) or declared.kind is not None:
        raise SchemaError('the shape of a kind describes one array, as "3xHxW" does')
    method = f"{type(kind).__name__}.limits"
    try:
        limited = kind.limits(declared)
    except SchemaError:
        raise
    except Exception as error:
        raise SchemaError(f"{method} raised {error_text(error)}") from error
    if not isinstance(limited, Array):
        raise SchemaError(f"{method} must return the spec that it is given or a changed copy, not {brief(limited)}")
    return dataclasses.replace(limited, kind=kind)


def _parse_tuple_of_axes(items: Sequence[Any]) -> Array:
    if items and all(item is None for item in items):
        anything = ", ".join("_" * len(items[:8]))
        raise SchemaError(f'this is ambiguous: write "[{anything}]" for axes of any size, or None to check nothing')
    if not all(map(_is_axis, items)):
        size = next(item for item in items if _is_size(item))
        raise SchemaError(
            f'{size} is an axis size, but its neighbours are whole fields. For a field, write "[{size}]" ({size} '
            f'values) or "int[] in 0..{size - 1}" (a class label); for one shape, write one string such as "T=1..9, 4"'
        )
    words = ["..." if item is ... else str(item) for item in items]
    return Array(_parse_dimensions(words))


@functools.lru_cache(maxsize=256)
def _parse_text(text: str) -> Spec:
    """Parse a string such as "float32[3, H, W] in 0..1 finite", from its end to its start."""
    text = " ".join(text.split())
    if text in _SCALAR_WORDS:
        return _SCALAR_WORDS[text]
    text, finite_clauses = _FINITE_CLAUSE.subn("", text)
    head, *values = _IN_CLAUSE.split(text, maxsplit=1)
    ranges: tuple[tuple[float, float], ...] = ()
    if values:
        ranges = _parse_ranges(values[0].strip())
    dtype, dimensions = _parse_dtype_and_shape(head.strip())
    return Array(dimensions, dtype, ranges, finite=finite_clauses > 0)


def _parse_dtype_and_shape(text: str) -> tuple[str | None, tuple[Dimension, ...]]:
    """Parse a string such as "float32[3, H, W]", "(3, H, W)", "3xHxW" or "int"."""
    if not text:
        raise SchemaError('it has no shape: write "[]" for a scalar, "[...]" for any array, or None to check nothing')
    if text in FAMILIES:
        return text, ()
    if text == "finite" or text.startswith("in "):
        raise SchemaError(f'a shape comes first: write "[...] {text}"')
    if not re.search(r"[\[\]()]", text):
        return None, _parse_axes(text, bracketed=False)

    match = _BRACKETED.fullmatch(text)
    if match is None:
        raise SchemaError(
            'write one field as "float32[3, H, W] in 0..1", and several as a Python tuple: ("3xHxW", "int[]")'
        )
    word = re.sub(r"^(torch|np|numpy)\.", "", match["dtype"].strip())
    dtype = _parse_dtype(word)
    axes = match["square"]
    if axes is None:
        axes = match["round"]
        if dtype is not None:
            raise SchemaError(f'a dtype stands before square brackets: write "{word}[{axes}]"')
    return dtype, _parse_axes(axes.strip(), bracketed=True)


def _parse_dtype(word: str) -> str | None:
    if not word:
        return None
    if word in _DTYPES:
        return _DTYPES[word]
    hint = suggestion(word.lower(), (*_EXACT_DTYPES, *FAMILIES, "long", "double"))
    if not hint:
        hint = f"; use one of {', '.join(_EXACT_DTYPES)}"
    raise SchemaError(f"{brief(word)} is not a dtype{hint}")


def _parse_axes(text: str, bracketed: bool) -> tuple[Dimension, ...]:
    """Parse a shape such as "3, H, W" or "3xHxW". `bracketed` says that it stood inside brackets."""
    if _is_run_together(text, bracketed):
        letters = text.upper()
        raise SchemaError(f'write "{"x".join(letters)}" for {len(text)} axes, or "[{letters[0]}]" for just one')
    if _WRONG_SEPARATOR.search(text) and not _NAME.fullmatch(text):
        with_commas = re.sub(r" ?[*X;] ?", ", ", text)
        raise SchemaError(f'separate axes with x, × or commas: write "{with_commas}"')
    text = re.sub(r" ?= ?", "=", text).removesuffix(",")
    words = _split_into_axes(text)
    if "x" in words[1:-1] and "," not in text:
        raise SchemaError(f'x only separates numbers and single capitals: write "{text.replace(" x ", ", ")}"')
    if not bracketed and words and words[0] in _DTYPES:
        axes = ", ".join(words[1:]) or "..."
        raise SchemaError(f'a dtype stands before square brackets: write "{words[0]}[{axes}]"')
    return _parse_dimensions(words)


def _is_run_together(text: str, bracketed: bool) -> bool:
    """Return True for a word such as "CHW", which would name one axis where several are surely meant."""
    if text.lower() in _LAYOUT_WORDS:
        return True
    return not bracketed and re.fullmatch("[A-Z]{2,}", text) is not None


def _split_into_axes(text: str) -> list[str]:
    """Return the word for each axis. Commas, ×, and spaces separate them, and so does x where it is no name."""
    if not text:
        return []
    words: list[str] = []
    for part in re.split(r" ?[,×] ?", text):
        if _X_SHAPE.fullmatch(part):  # It may have spaces around each x.
            words += re.split(" *x *", part)
            continue
        for word in part.split(" "):
            if _X_SHAPE.fullmatch(word):
                words += word.split("x")
            else:
                words.append(word)
    return words


def _parse_dimensions(words: Sequence[str]) -> tuple[Dimension, ...]:
    dimensions = tuple(map(_parse_dimension, words))
    if dimensions.count(REST) > 1:
        raise SchemaError('"..." may stand only once in a shape; "_" is one axis of any size')
    return dimensions


def _parse_dimension(word: str) -> Dimension:
    """Parse one axis, such as "3", "H", "1..512" or "T=1..512"."""
    if not word:
        raise SchemaError("an axis is missing between separators")
    if word in ("_", "-1", "None"):
        return Dimension()
    if word == "...":
        return REST
    name, equals, sizes = word.partition("=")
    if not _NAME.fullmatch(name):
        return Dimension(None, *_parse_sizes(word, word))
    if _is_a_type_word(name) or name in ("in", "finite"):
        raise SchemaError(f'{name!r} cannot name an axis. Several fields make a tuple: ("3xHxW", "int[]")')
    if not equals:
        return Dimension(name)
    if name == "_":
        return Dimension(None, *_parse_sizes(sizes, word))
    return Dimension(name, *_parse_sizes(sizes, word))


def _parse_sizes(text: str, axis: str) -> tuple[int, float]:
    """Return the least and the greatest size in "3" or "1..512". `axis` is the whole word, for an error."""
    match = _SIZES.fullmatch(text)
    if match is None or text == "..":
        # Axes that have been run together, as in "3x224xH" or "3H", are answered with their right spelling.
        with_commas = re.sub(r"(?<=[0-9A-Z_])x|(?<=[0-9])(?=[A-Z])", ", ", axis)
        if with_commas != axis:
            raise SchemaError(f'{brief(axis)} is not an axis: write "{with_commas}"')
        raise SchemaError(f'{brief(axis)} is not an axis: write 3, H, H=3, 1..512, T=1..512, "_" or "..."')
    if match["exact"]:
        size = int(match["exact"])
        return size, size
    lo = int(match["lo"] or 0)
    if not match["hi"]:
        return lo, math.inf
    hi = int(match["hi"])
    if lo > hi:
        raise SchemaError(f'the range {text} is empty: write "{hi}..{lo}"')
    return lo, hi


def _parse_ranges(text: str) -> tuple[tuple[float, float], ...]:
    """Parse what follows "in", such as "0..20, 255"."""
    for wrong_range in _WRONG_RANGES:
        match = wrong_range.fullmatch(text)
        if match:
            first, last = match.groups()
            raise SchemaError(
                f'write "in {first}..{last}" for the range, or "in {first}, {last}" for just these two values'
            )
    return tuple(map(_parse_range, text.split(",")))


def _parse_range(text: str) -> tuple[float, float]:
    text = re.sub(r" ?\.\. ?", "..", text.strip())
    match = _VALUES.fullmatch(text)
    if match is None or text == "..":
        raise SchemaError(f'{brief(text)} is not a value or a range: write "in 0..1", "in 0.." or "in 0..20, 255"')
    if match["exact"]:
        value = _parse_number(match["exact"])
        return value, value
    lo = _parse_number(match["lo"] or "-inf")
    hi = _parse_number(match["hi"] or "inf")
    if lo > hi:
        raise SchemaError(f'the range {text} is empty: write "in {hi}..{lo}"')
    return lo, hi


def _parse_number(text: str) -> float:
    """Return an integer as an `int`, so that a large one stays exact."""
    if text.lstrip("+-").isdecimal():
        return int(text)
    return float(text)
