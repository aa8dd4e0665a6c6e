"""Sequences of token ids as marked text, folded to a length that can be read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.fields import field_name
from .._core.text import clean, count
from .._core.token_ids import IGNORED
from .sequences import Labels, TokenSequence
from .snapshot import Mark, Token, TokenRow
from .vocabulary import Vocabulary

_SHORTEST_FOLDED_RUN = 3
_KEPT_AT_EACH_END = 64
_KEPT_AROUND_FIRST_TARGET = 12
_SHORTEST_FOLD = 16
_LABELS_OF_A_TEXT = (Labels.OWN, Labels.NEXT, Labels.APART)
_MARKS_OF_TEXT = (Mark.PLAIN, Mark.LOSS)


class _Run(NamedTuple):
    """Positions in a row that are shown as one."""

    token_id: int
    label: int
    mark: Mark
    length: int

    @property
    def is_text(self) -> bool:
        return self.mark in _MARKS_OF_TEXT and self.length == 1


def token_row(sequence: TokenSequence, root: str, vocabulary: Vocabulary) -> TokenRow:
    """Return one sequence as it is shown."""
    runs = _runs(sequence, vocabulary)
    tokens: list[Token] = []
    for is_shown, pairs in itertools.groupby(zip(_are_shown(runs), runs), key=lambda pair: pair[0]):
        stretch = [run for _, run in pairs]
        if is_shown:
            tokens += _tokens(stretch, sequence.labels_are, vocabulary)
        else:
            tokens.append(_fold(stretch, sequence.labels_are))
    tokens[0] = tokens[0]._replace(text=tokens[0].text.removeprefix(" "))
    return TokenRow(clean(field_name(sequence.path, root)), _counts(sequence, vocabulary), tuple(tokens))


def _mark(sequence: TokenSequence, position: int, vocabulary: Vocabulary) -> Mark:
    is_in_the_loss = sequence.labels[position] != IGNORED
    if sequence.is_padding[position]:
        if is_in_the_loss:
            return Mark.PADDING_IN_LOSS
        return Mark.PADDING
    if sequence.ids[position] in vocabulary.special:
        if sequence.labels_are is Labels.NONE:
            return Mark.SPECIAL_WITHOUT_LABELS
        if is_in_the_loss:
            return Mark.SPECIAL_IN_LOSS
        return Mark.SPECIAL
    if is_in_the_loss:
        return Mark.LOSS
    return Mark.PLAIN


def _runs(sequence: TokenSequence, vocabulary: Vocabulary) -> list[_Run]:
    marks = [_mark(sequence, position, vocabulary) for position in range(len(sequence.ids))]
    runs = []
    for (token_id, label, mark), equal in itertools.groupby(
        zip(sequence.ids.tolist(), sequence.labels.tolist(), marks)
    ):
        length = len(list(equal))
        is_text = mark in _MARKS_OF_TEXT and token_id != IGNORED
        if length >= _SHORTEST_FOLD or (length >= _SHORTEST_FOLDED_RUN and not is_text):
            runs.append(_Run(token_id, label, mark, length))
        else:
            runs += [_Run(token_id, label, mark, 1)] * length
    return runs


def _are_shown(runs: list[_Run]) -> list[bool]:
    """Return which runs are shown: those at both ends, and those around the first target, where an answer begins."""
    is_shown = np.zeros(len(runs), bool)
    is_shown[:_KEPT_AT_EACH_END] = True
    is_shown[-_KEPT_AT_EACH_END:] = True
    first_target = next((number for number, run in enumerate(runs) if run.label != IGNORED), 0)
    is_shown[max(first_target - _KEPT_AROUND_FIRST_TARGET, 0) : first_target + _KEPT_AROUND_FIRST_TARGET] = True
    if (~is_shown).sum() < _SHORTEST_FOLD:
        return [True] * len(runs)
    return list(map(bool, is_shown))


def _fold(runs: list[_Run], labels_are: Labels) -> Token:
    text = count(sum(run.length for run in runs), "more token")
    if labels_are is not Labels.NONE:
        text += f", {sum(run.length for run in runs if run.label != IGNORED):,} in the loss"
    return Token(f" [... {text} ...]", Mark.FOLD)


def _tokens(runs: list[_Run], labels_are: Labels, vocabulary: Vocabulary) -> list[Token]:
    pieces = vocabulary.pieces([run.token_id for run in runs])
    tokens = []
    is_set_apart = True
    for run, text in zip(runs, pieces):
        label = _label_text(run, labels_are, vocabulary)
        was_set_apart = is_set_apart
        is_set_apart = not run.is_text or bool(label)
        if is_set_apart and not (run.is_text and text.strip()):
            text = vocabulary.word(run.token_id)
        if run.length > 1:
            text += f" x{run.length:,}"
        if (is_set_apart or was_set_apart) and not text.startswith(" "):
            text = f" {text}"
        if text:
            tokens.append(Token(text, run.mark, label))
    return tokens or [Token("", Mark.PLAIN)]


def _label_text(run: _Run, labels_are: Labels, vocabulary: Vocabulary) -> str:
    if run.label == IGNORED:
        return ""
    if labels_are is Labels.CLASSES:
        return str(run.label)
    if run.label == run.token_id:
        return ""
    return vocabulary.word(run.label)


def _counts(sequence: TokenSequence, vocabulary: Vocabulary) -> str:
    parts = [count(len(sequence.ids), "token")]
    if sequence.is_padding.any():
        parts.append(f"{sequence.is_padding.sum():,} of padding")
    if sequence.labels_are is not Labels.NONE:
        parts.append(f"{(sequence.labels != IGNORED).sum():,} in the loss")
    text = ", ".join(parts)
    if sequence.labels_are is Labels.NEXT:
        text += "; each label is the next position's token"
    if _lacks_the_end_as_a_target(sequence, vocabulary) and vocabulary.end in sequence.ids:
        text += "; the end token is not a target"
    return text


def _lacks_the_end_as_a_target(sequence: TokenSequence, vocabulary: Vocabulary) -> bool:
    if vocabulary.end is None or sequence.labels_are not in _LABELS_OF_A_TEXT:
        return False
    targets = sequence.labels
    if sequence.labels_are is Labels.OWN:
        targets = targets[1:]  # Nothing predicts the first token, and some tokenizers begin with their end token.
    return vocabulary.end not in targets


def _may_be_blocks(sequences: Sequence[TokenSequence], vocabulary: Vocabulary) -> bool:
    """Return True if no text is seen to end in these rows, which may then be cut from longer ones."""
    if len({len(sequence.ids) for sequence in sequences}) > 1:
        return False
    return not any(sequence.is_padding.any() or vocabulary.end in sequence.ids[1:] for sequence in sequences)


def notices_on(sequences: Sequence[TokenSequence], vocabulary: Vocabulary) -> list[str]:
    """Return what holds for the labels of all the rows that are shown, and is easy to miss in them."""
    labelled = [sequence for sequence in sequences if sequence.labels_are is not Labels.NONE]
    if not labelled:
        return []
    if all((sequence.labels == IGNORED).all() for sequence in labelled):
        return [f"No position counts in the loss in the rows shown: every label is {IGNORED}."]

    notices = []
    if all(sequence.labels_are is Labels.NEXT for sequence in labelled):
        notices.append(
            "The labels are shifted already: each is the next position's token. "
            "A causal model of transformers shifts the labels that it is given once more."
        )
    if _may_be_blocks(labelled, vocabulary):
        return notices
    if vocabulary.end is not None and all(_lacks_the_end_as_a_target(each, vocabulary) for each in labelled):
        notice = f"The end token {vocabulary.word(vocabulary.end)} is never a target in the rows shown."
        if vocabulary.end == vocabulary.padding:
            notice += " It is also the padding token."
        notices.append(notice)
    return notices
