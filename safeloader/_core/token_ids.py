"""What a tokenizer says about its ids. Each library answers in its own way, and none is imported for it."""

from __future__ import annotations

from typing import Any, NamedTuple

from .tokenizers import is_tokenizer
from .user_code import may_fail

IGNORED = -100  # the label that torch's losses pass over


class SpecialIds(NamedTuple):
    """The ids of a tokenizer's special tokens. What it lacks, or does not tell, is None or empty."""

    start: int | None = None
    end: int | None = None
    padding: int | None = None
    unknown: int | None = None
    mask: int | None = None
    every: frozenset[int] = frozenset()  # these and all others, such as the end of a turn in a chat


def tokenizer_in(value: Any) -> Any:
    """Return the tokenizer that a processor holds, the value itself if that is a tokenizer, and else None."""
    for candidate in (getattr(value, "tokenizer", None), value):
        if is_tokenizer(candidate):
            return candidate
    return None


def vocabulary_size(tokenizer: Any) -> int | None:
    """Return one more than the greatest id, with added tokens, or None if the tokenizer does not tell."""
    with may_fail():  # transformers and tokenizers. Their ids may have gaps, so the number of tokens is too small.
        return int(max(tokenizer.get_vocab().values())) + 1
    with may_fail():  # tiktoken
        return int(tokenizer.n_vocab)
    with may_fail():  # SentencePiece
        return len(tokenizer)
    return None


def special_ids(tokenizer: Any) -> SpecialIds:
    """Return the special ids of a tokenizer, which may be None."""
    start = _id_of(tokenizer, "bos_token_id", "cls_token_id")
    end = _id_of(tokenizer, "eos_token_id")
    padding = _id_of(tokenizer, "pad_token_id")
    unknown = _id_of(tokenizer, "unk_token_id")
    mask = _id_of(tokenizer, "mask_token_id")
    every: set[int] = set()

    # Each kind of tokenizer answers only some of these questions.
    with may_fail():
        padding = int(tokenizer.padding["pad_id"])
    with may_fail():
        unknown = int(tokenizer.token_to_id(tokenizer.model.unk_token))
    with may_fail():
        every.update(tokenizer.all_special_ids)
    with may_fail():
        every.update(_special_among(tokenizer.added_tokens_decoder))
    with may_fail():
        every.update(_special_among(tokenizer.get_added_tokens_decoder()))
    return SpecialIds(start, end, padding, unknown, mask, frozenset(every))


def _id_of(tokenizer: Any, *attributes: str) -> int | None:
    """Return the first of these ids that the tokenizer has."""
    for attribute in attributes:
        with may_fail():  # The tokenizer may lack the attribute, or that token.
            return int(getattr(tokenizer, attribute))
    return None


def _special_among(added_tokens: dict[int, Any]) -> list[int]:
    return [number for number, token in added_tokens.items() if token.special]


def spelling_of(tokenizer: Any, token_id: int | None) -> str:
    """Return a token as the vocabulary spells it, or "" if it is not there."""
    if token_id is None or token_id < 0:
        return ""
    for method in ("convert_ids_to_tokens", "id_to_token"):
        with may_fail():  # The tokenizer has at most one of the methods, and may refuse the id.
            spelling = getattr(tokenizer, method)(token_id)
            if isinstance(spelling, str):
                return spelling
    return ""
