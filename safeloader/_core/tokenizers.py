"""Finding the tokenizer that a collate holds. It is known by its methods, so no library is imported for it."""

from __future__ import annotations

from typing import Any

from .datasets import holdings

# Those of transformers, tokenizers, SentencePiece and tiktoken.
_LOOKUPS = ("convert_ids_to_tokens", "id_to_token", "id_to_piece", "decode_single_token_bytes")


def is_tokenizer(value: Any) -> bool:
    """Return True for an object that can turn ids into tokens. Only its class is asked, so none of its code runs."""
    cls = type(value)
    return hasattr(cls, "decode") and any(hasattr(cls, name) for name in _LOOKUPS)


def tokenizer_of(collate_fn: Any) -> Any:
    """Return the tokenizer that a collate holds as an attribute, in a `partial` or in a closure, at any depth.

    It is None if there is none, or if there are several, as for the two languages of a translation.
    """
    found: dict[str, Any] = {}
    for expression, _, value in holdings(collate_fn):
        is_part_of_another = any(expression.startswith(f"{outer}.") for outer in found)
        if is_tokenizer(value) and not is_part_of_another:
            found[expression] = value
    if len(found) != 1:
        return None
    return found.popitem()[1]
