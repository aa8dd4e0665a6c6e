"""Reading token ids with the user's tokenizer, which may be one of transformers or of tokenizers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core.text import clean
from .._core.token_ids import IGNORED, special_ids, spelling_of
from .._core.user_code import may_fail

_PART_OF_A_CHARACTER = "\ufffd"
_MOST_TOKENS_OF_A_CHARACTER = 4
_LONGEST_TOKEN = 60
_WHITESPACE = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
_WAYS_TO_DECODE: tuple[dict[str, bool], ...] = (
    {"skip_special_tokens": False, "clean_up_tokenization_spaces": False},
    {"skip_special_tokens": False},
    {},
)


class Vocabulary:
    """The texts and the special ids of a tokenizer. Without one, the text of a token is its id."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds its tokenizer.
        ids = special_ids(self._tokenizer)
        self.end = ids.end
        self.mask = ids.mask
        self.padding = ids.padding
        self.special = ids.every

    def word(self, token_id: int) -> str:
        """Return the text of one token on its own. It is never empty."""
        if self._tokenizer is None or token_id == IGNORED:
            return str(token_id)
        entry = spelling_of(self._tokenizer, token_id)
        text = self._decode([token_id]).strip(" ")
        if text and _PART_OF_A_CHARACTER not in text:
            return _visible(text)
        if entry:
            return _visible(entry)
        return f"<id {token_id}>"

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return what each token adds to the text. A character that takes several tokens goes to the last of them.

        A token is decoded behind the one before it, as only then do all tokenizers put the spaces right.
        """
        pieces = []
        before: list[int] = []
        waiting: list[int] = []
        for position, token_id in enumerate(ids):
            if not self._is_known(token_id):
                pieces.append(f" {self.word(token_id)}")
                continue
            waiting.append(token_id)
            text = self._added_text(before, waiting)
            may_go_on = len(waiting) < _MOST_TOKENS_OF_A_CHARACTER and position + 1 < len(ids)
            if text.endswith(_PART_OF_A_CHARACTER) and may_go_on:
                pieces.append("")
                continue
            pieces.append(_visible(text))
            before, waiting = waiting, []
        return pieces

    def _added_text(self, before: list[int], ids: list[int]) -> str:
        start = self._decode(before)
        whole = self._decode(before + ids)
        if whole.startswith(start):
            return whole[len(start) :]
        return self._decode(ids)

    def _is_known(self, token_id: int) -> bool:
        if self._tokenizer is None or token_id < 0:
            return False
        return bool(spelling_of(self._tokenizer, token_id) or self._decode([token_id]))

    def _decode(self, ids: list[int]) -> str:
        if not ids or min(ids) < 0:
            return ""
        for options in _WAYS_TO_DECODE:
            with may_fail():  # The tokenizer may refuse an option, or an id.
                return str(self._tokenizer.decode(ids, **options))
        return ""


def _visible(text: str) -> str:
    return clean(text.translate(_WHITESPACE), _LONGEST_TOKEN)
