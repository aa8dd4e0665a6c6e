"""`Tokens`, the ids of a tokenizer. The warnings on a batch of them, after the collate, are in `_checks/tokens.py`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..._core.text import brief
from ..._core.token_ids import IGNORED, tokenizer_in, vocabulary_size
from ..specs import Array
from .base import Field, Kind, Problem


class Tokens(Kind):
    """Token ids. Each is in the tokenizer's vocabulary, added tokens included, or is the -100 of a label."""

    may_be_made_by_the_collate = True

    def __init__(self, tokenizer: Any, shape: Any = None) -> None:
        """`tokenizer` is one of transformers or of tokenizers, or a processor that holds one."""
        super().__init__(shape)
        self.tokenizer = tokenizer_in(tokenizer)
        if self.tokenizer is None:
            raise TypeError(
                "Tokens takes a tokenizer of transformers or of tokenizers, "
                f"such as AutoTokenizer.from_pretrained(name), not {brief(tokenizer)}"
            )

    def __repr__(self) -> str:
        """Return the call without the tokenizer's own repr, which lists all its special tokens."""
        if self.shape is None:
            return "Tokens(tokenizer)"
        return f"Tokens(tokenizer, shape={self.shape!r})"

    def limits(self, declared: Array) -> Array:
        size = vocabulary_size(self.tokenizer)
        if not size:
            raise ValueError(f"Tokens cannot read a vocabulary from this {type(self.tokenizer).__name__}")
        ranges = [(IGNORED, IGNORED), (0, size - 1)]
        if not declared.ranges:
            return dataclasses.replace(declared, ranges=tuple(ranges))

        pairs = [(max(lo, first), min(hi, last)) for lo, hi in declared.ranges for first, last in ranges]
        in_both = tuple((lo, hi) for lo, hi in pairs if lo <= hi)
        if not in_both:
            raise ValueError(f"Tokens has a shape in {declared.ranges_text}, but its tokenizer's ids are 0..{size - 1}")
        return dataclasses.replace(declared, ranges=in_both)

    def warnings(self, field: Field) -> Iterator[Problem]:
        is_an_input = bool(field.path) and str(field.path[-1]).endswith("input_ids")
        if is_an_input and (field.numbers == IGNORED).any():
            yield Problem(
                f"has {IGNORED} among its input ids, which only labels may hold",
                "if the labels are made from the input ids, copy those before you mask them",
            )
