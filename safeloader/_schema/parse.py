"""From what users write to specs. Nothing is evaluated, and each common mistake is answered with its right spelling."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core.errors import SchemaError
from .._core.fields import MAX_DEPTH, FieldPath, dtype_name, field_name
from .._core.options import suggestion
from .._core.text import brief, clean
from .specs import FAMILIES, REST, Array, Dimension, Instance, Keyed, Positional, Spec

MAX_LENGTH = 10_000
_MAX_FIELDS = 10_000

_EXACT = [f"{family}{bits}" for family in ("int", "uint") for bits in (8, 16, 32, 64)]
_EXACT += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_DTYPES = {name: name for name in (*_EXACT, *FAMILIES)}
_DTYPES |= {re.sub(r"(?<=^b)float|(?<=^f)loat|(?<=^i)nt|(?<=^u)int|(?<=^c)omplex", "", name): name for name in _EXACT}
_DTYPES |= {"bf16": "bfloat16", "long": "int64", "short": "int16", "half": "float16", "double": "float64"}
del _DTYPES["b16"]
_SCALARS: dict[Any, Spec] = {cls: Array((), cls.__name__) for cls in (int, float, bool, complex)}
_SCALARS |= {str: Instance(str), bytes: Instance(bytes)}
_SCALAR_WORDS = {cls.__name__: spec for cls, spec in _SCALARS.items()}

_NAME = re.compile(r"[^\W\d]\w*")
_PIECE = r"(?:[0-9]+|[A-Z])"
_X_SHAPE = re.compile(rf"{_PIECE}(?: *x *{_PIECE})+")
_SIZE = re.compile(r"([0-9]{1,18})|([0-9]{0,18})\.\.([0-9]{0,18})")
_NUMBER = r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?|inf)"
_VALUES = re.compile(rf"({_NUMBER})|({_NUMBER})?\.\.({_NUMBER})?")


def parse(spec: Any) -> Spec:
    fields = itertools.count(1)

    def field(spec: Any, path: FieldPath) -> Spec:
        if len(path) > MAX_DEPTH:
            raise SchemaError(f"the schema is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if next(fields) > _MAX_FIELDS:
            raise SchemaError(f"the schema has more than {_MAX_FIELDS:,} fields")
        if isinstance(spec, Mapping):
            return Keyed(tuple((key, field(value, (*path, key))) for key, value in spec.items()))
        if isinstance(spec, (tuple, list)) and not any(map(_is_size, spec)) and not all(map(_is_axis, spec)):
            return Positional(tuple(field(value, (*path, place)) for place, value in enumerate(spec)))
        try:
            return _leaf(spec)
        except SchemaError as error:
            raise SchemaError(f"{field_name(path, 'schema')} is {brief(spec)}: {clean(str(error))}") from None

    return field(spec, ())


def _is_size(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)


def _is_axis(item: Any) -> bool:
    if not isinstance(item, str):
        return item is None or item is ... or _is_size(item)
    if len(item) > MAX_LENGTH or item in _SCALAR_WORDS or item in _DTYPES or _X_SHAPE.fullmatch(item):
        return False
    return item == "..." or bool(_NAME.fullmatch(item) and not _is_run_together(item, bracketed=True))


def _leaf(spec: Any) -> Spec:
    if isinstance(spec, Spec):  # None, or one that was inferred
        return spec
    if spec is ...:
        return Array((REST,))
    if isinstance(spec, str):
        if len(spec) > MAX_LENGTH:
            raise SchemaError(f"a schema string may have {MAX_LENGTH:,} characters at most, and this has {len(spec):,}")
        return _text(spec.strip())
    if isinstance(spec, (tuple, list)):
        return _shape(spec)
    if isinstance(spec, (torch.dtype, np.dtype)):
        raise SchemaError(f'a dtype needs a shape: write "{dtype_name(spec)}[...]", with [] for a scalar')
    if isinstance(spec, type) and type(spec).__name__ != "GenericAlias":
        return _SCALARS.get(spec) or Instance(spec)
    if _is_size(spec):
        raise SchemaError(f'write "[{spec}]" for {spec} values, or "int[] in 0..{spec - 1}" for a class label')
    if hasattr(spec, "_spec"):  # a Schema as one field of another
        return spec._spec  # type: ignore[no-any-return]
    raise SchemaError('use a string such as "3xHxW", a class, None, or a tuple or dict of those')


def _shape(items: Sequence[Any]) -> Array:
    if items and all(item is None for item in items):
        anything = ", ".join("_" * len(items[:8]))
        raise SchemaError(f'this is ambiguous: write "[{anything}]" for axes of any size, or None to check nothing')
    if not all(map(_is_axis, items)):
        size = next(item for item in items if _is_size(item))
        raise SchemaError(
            f'{size} is an axis size, but its neighbours are whole fields. For a field, write "[{size}]" ({size} '
            f'values) or "int[] in 0..{size - 1}" (a class label); for one shape, write one string such as "T=1..9, 4"'
        )
    return Array(_dimensions(["..." if item is ... else str(item) for item in items]))


@functools.lru_cache(maxsize=256)
def _text(text: str) -> Spec:
    text = " ".join(text.split())
    if text in _SCALAR_WORDS:
        return _SCALAR_WORDS[text]
    text, finite = re.subn(r"(?:(?<=[\])])|,? )finite(?= in\b|$)", "", text)
    head, *values = re.split(r"(?:(?<=[\])])| )in\b", text, maxsplit=1)
    ranges = _ranges(values[0].strip()) if values else ()
    dtype, dimensions = _typed_shape(head.strip())
    return Array(dimensions, dtype, ranges, bool(finite))


def _typed_shape(text: str) -> tuple[str | None, tuple[Dimension, ...]]:
    if not text:
        raise SchemaError('it has no shape: write "[]" for a scalar, "[...]" for any array, or None to check nothing')
    if text in FAMILIES:
        return text, ()
    if text == "finite" or text.startswith("in "):
        raise SchemaError(f'a shape comes first: write "[...] {text}"')
    match = re.fullmatch(r"([^\[\]()]*)(?:\[([^\[\]()]*)\]|\(([^\[\]()]*)\))", text)
    if match is None:
        if re.search(r"[\[\]()]", text):
            raise SchemaError(
                'write one field as "float32[3, H, W] in 0..1", and several as a Python tuple: ("3xHxW", "int[]")'
            )
        return None, _axes(text, bracketed=False)
    word = re.sub(r"^(torch|np|numpy)\.", "", match[1].strip())
    inside = match[2] if match[2] is not None else match[3]
    if word and word not in _DTYPES:
        hint = suggestion(word.lower(), (*_EXACT, *FAMILIES, "long", "double")) or f"; use one of {', '.join(_EXACT)}"
        raise SchemaError(f"{brief(word)} is not a dtype{hint}")
    if word and match[2] is None:
        raise SchemaError(f'a dtype stands before square brackets: write "{word}[{inside}]"')
    return _DTYPES.get(word), _axes(inside.strip(), bracketed=True)


def _is_run_together(word: str, bracketed: bool) -> bool:
    if word.lower() in ("chw", "hwc", "nchw", "nhwc", "bchw", "bhwc", "cdhw", "cthw", "tchw"):
        return True
    return not bracketed and bool(re.fullmatch("[A-Z]{2,}", word))


def _axes(text: str, bracketed: bool) -> tuple[Dimension, ...]:
    if _is_run_together(text, bracketed):
        letters = text.upper()
        raise SchemaError(f'write "{"x".join(letters)}" for {len(text)} axes, or "[{letters[0]}]" for just one')
    if re.search(r"\w ?[*X;] ?[0-9]|\w ?[*;] ?\w", text) and not _NAME.fullmatch(text):
        raise SchemaError(f'separate axes with x, × or commas: write "{re.sub(r" ?[*X;] ?", ", ", text)}"')
    text = re.sub(r" ?= ?", "=", text).removesuffix(",")
    words: list[str] = []
    for part in re.split(r" ?[,×] ?", text) if text else ():
        for word in [part] if _X_SHAPE.fullmatch(part) else part.split(" "):
            words += re.split(" *x *", word) if _X_SHAPE.fullmatch(word) else [word]
    if "x" in words[1:-1] and "," not in text:
        raise SchemaError(f'x only separates numbers and single capitals: write "{text.replace(" x ", ", ")}"')
    if words and words[0] in _DTYPES and not bracketed:
        raise SchemaError(f'a dtype stands before square brackets: write "{words[0]}[{", ".join(words[1:]) or "..."}]"')
    return _dimensions(words)


def _dimensions(words: Sequence[str]) -> tuple[Dimension, ...]:
    dimensions = tuple(map(_dimension, words))
    if dimensions.count(REST) > 1:
        raise SchemaError('"..." may stand only once in a shape; "_" is one axis of any size')
    return dimensions


def _dimension(word: str) -> Dimension:
    if word in ("_", "-1", "None"):
        return Dimension()
    if word == "...":
        return REST
    name, equals, size = word.partition("=")
    if _NAME.fullmatch(name):
        if name in _SCALAR_WORDS or name in _DTYPES or name in ("in", "finite"):
            raise SchemaError(f'{name!r} cannot name an axis. Several fields make a tuple: ("3xHxW", "int[]")')
        if not equals:
            return Dimension(name)
    else:
        name, size = "", word
    match = _SIZE.fullmatch(size)
    if match is None or size == "..":
        spelled = re.sub(r"(?<=[0-9A-Z_])x|(?<=[0-9])(?=[A-Z])", ", ", word)
        hint = f'write "{spelled}"' if spelled != word else 'write 3, H, H=3, 1..512, T=1..512, "_" or "..."'
        raise SchemaError(f"{brief(word)} is not an axis: {hint}" if word else "an axis is missing between separators")
    lo, hi = (int(match[1]),) * 2 if match[1] else (int(match[2] or 0), int(match[3]) if match[3] else math.inf)
    if lo > hi:
        raise SchemaError(f'the range {size} is empty: write "{hi}..{lo}"')
    return Dimension(name if name not in ("", "_") else None, lo, hi)


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _ranges(text: str) -> tuple[tuple[float, float], ...]:
    pair = re.fullmatch(rf"[\[(] ?({_NUMBER}) ?, ?({_NUMBER}) ?[\])]|({_NUMBER}) ?(?:-|:|to|\.\.\.) ?({_NUMBER})", text)
    if pair:
        first, last = pair[1] or pair[3], pair[2] or pair[4]
        raise SchemaError(
            f'write "in {first}..{last}" for the range, or "in {first}, {last}" for just these two values'
        )
    ranges = []
    for part in text.split(","):
        part = re.sub(r" ?\.\. ?", "..", part.strip())
        match = _VALUES.fullmatch(part)
        if match is None or part == "..":
            raise SchemaError(f'{brief(part)} is not a value or a range: write "in 0..1", "in 0.." or "in 0..20, 255"')
        lo, hi = _number(match[1] or match[2] or "-inf"), _number(match[1] or match[3] or "inf")
        if lo > hi:
            raise SchemaError(f'the range {part} is empty: write "in {hi}..{lo}"')
        ranges.append((lo, hi))
    return tuple(ranges)
