"""Finding a sample's sequences of token ids, each with its padding and with what its labels are to it."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import FieldPath
from .._core.summary import Numbers, numbers_of
from .._core.token_ids import IGNORED
from .._core.user_code import may_fail
from .content import Context, Fields
from .plots import LONGEST_TABLE
from .vocabulary import Vocabulary

_INPUT = "input_ids"
_MOST_CLASSES = 100  # Labels that are all smaller are rather the classes of tokens than tokens.
_MOST_ROWS_OF_A_FIELD = 4


class Labels(enum.Enum):
    """What the labels of a sequence are."""

    NONE = enum.auto()
    OWN = enum.auto()  # Each is its position's token.
    NEXT = enum.auto()  # Each is the next position's token.
    HIDDEN = enum.auto()  # They are the tokens that masking has replaced.
    CLASSES = enum.auto()
    APART = enum.auto()  # They are a sequence of their own, such as a translation.


class TokenSequence(NamedTuple):
    """One row of token ids. Its arrays have one length."""

    path: FieldPath
    ids: Numbers
    is_padding: Numbers
    labels: Numbers  # `IGNORED` where there is none
    labels_are: Labels


def sequences_of(fields: Fields, context: Context, vocabulary: Vocabulary) -> list[TokenSequence]:
    """Return the sequences in a sample's fields of tokens. Labels that go with an input's positions are part of it."""
    paths = [path for path in fields if _holds_tokens(fields, path, context)]
    labels_of_inputs = {_beside(path, "labels") for path in paths}
    sequences = []
    for path in paths:
        if path not in labels_of_inputs:
            sequences += _sequences_of_field(fields, path, vocabulary)
    return sequences


def agree_on_masking(of_samples: list[list[TokenSequence]]) -> list[list[TokenSequence]]:
    """Return each sample's sequences, all read as masked if one is. Masking may leave a row as it was, by chance."""
    if not any(sequence.labels_are is Labels.HIDDEN for sequences in of_samples for sequence in sequences):
        return of_samples
    return [list(map(_as_masked, sequences)) for sequences in of_samples]


def _as_masked(sequence: TokenSequence) -> TokenSequence:
    if sequence.labels_are is Labels.OWN:
        return sequence._replace(labels_are=Labels.HIDDEN)
    return sequence


def _holds_tokens(fields: Fields, path: FieldPath, context: Context) -> bool:
    """Return True for a field of tokens. Without a tokenizer, a table shows a short row that is only guessed to be."""
    kind = context.kinds.get(path)
    if kind is None or kind.name != "tokens":
        return False
    if kind.is_certain or context.tokenizer is not None:
        return True
    ids = _whole_numbers(fields, path)
    return ids is not None and ids.size > LONGEST_TABLE


def _beside(path: FieldPath, name: str) -> FieldPath | None:
    """Return the path of a field that goes with an input, as `chosen_labels` does with `chosen_input_ids`."""
    if not path or not isinstance(path[-1], str) or _INPUT not in path[-1]:
        return None
    return (*path[:-1], path[-1].replace(_INPUT, name))


def _whole_numbers(fields: Fields, path: FieldPath | None) -> Numbers | None:
    if path is None or path not in fields:
        return None
    value: Any = fields[path]
    with may_fail():  # A device may refuse the copy.
        numbers = numbers_of(value)
        if numbers is not None and numbers.dtype.kind in "biu" and numbers.ndim in (1, 2) and numbers.size:
            return numbers.astype(np.int64)
    return None


def _sequences_of_field(fields: Fields, path: FieldPath, vocabulary: Vocabulary) -> list[TokenSequence]:
    ids = _whole_numbers(fields, path)
    if ids is None:
        return []
    if path[-1:] == ("labels",):
        return _labels_apart(path, ids, vocabulary)

    attention = _whole_numbers(fields, _beside(path, "attention_mask"))
    if attention is not None and attention.shape != ids.shape:
        attention = None
    labels_path = _beside(path, "labels")
    labels = _whole_numbers(fields, labels_path)
    has_a_decoder = _beside(path, "decoder_input_ids") in fields
    are_by_position = labels is not None and labels.shape == ids.shape and not has_a_decoder

    sequences = []
    labels_apart = []
    for row in _rows(ids):
        is_padding = _padding_by_id(ids[row], vocabulary)
        if attention is not None:
            is_padding = attention[row] == 0
        sequence = TokenSequence((*path, *row), ids[row], is_padding, np.full_like(ids[row], IGNORED), Labels.NONE)
        if labels is not None and labels_path is not None and are_by_position:
            labels_are = _what_labels_are(ids[row], labels[row], vocabulary)
            if labels_are is Labels.APART:
                labels_apart += _labels_apart((*labels_path, *row), labels[row], vocabulary)
            else:
                sequence = sequence._replace(labels=labels[row], labels_are=labels_are)
        sequences.append(sequence)

    if labels is not None and labels_path is not None and not are_by_position and _may_be_a_text(labels):
        labels_apart = _labels_apart(labels_path, labels, vocabulary)
    return sequences + labels_apart


def _rows(ids: Numbers) -> list[tuple[int, ...]]:
    """Return the index of each row that is shown. A field has several where a sample has several choices."""
    return list(np.ndindex(ids.shape[:-1]))[:_MOST_ROWS_OF_A_FIELD]


def _may_be_a_text(labels: Numbers) -> bool:
    """Return False for a row's one class, and for the ones and zeros of its several classes."""
    return labels.size > 1 and not np.isin(labels, (0, 1)).all()


def _labels_apart(path: FieldPath, labels: Numbers, vocabulary: Vocabulary) -> list[TokenSequence]:
    sequences = []
    for row in _rows(labels):
        ids = labels[row]
        is_padding = _padding_by_id(ids, vocabulary) | _run_at_the_end(ids == IGNORED)
        sequences.append(TokenSequence((*path, *row), ids, is_padding, ids, Labels.APART))
    return sequences


def _run_at_the_end(is_marked: Numbers) -> Numbers:
    return np.logical_and.accumulate(is_marked[::-1])[::-1]


def _padding_by_id(ids: Numbers, vocabulary: Vocabulary) -> Numbers:
    """Return where the padding token fills either end. If it is the end token too, the one next to the text is that."""
    is_the_token: Numbers = ids == vocabulary.padding
    leading = np.logical_and.accumulate(is_the_token)
    trailing = _run_at_the_end(is_the_token)
    if vocabulary.padding == vocabulary.end:
        leading = leading & np.append(leading[1:], False)
        trailing = trailing & np.append(False, trailing[:-1])
    is_padding: Numbers = leading | trailing
    return is_padding


def _what_labels_are(ids: Numbers, labels: Numbers, vocabulary: Vocabulary) -> Labels:
    counts = labels != IGNORED
    if (ids[counts] == vocabulary.mask).any():
        return Labels.HIDDEN
    if (ids == labels)[counts].all():
        return Labels.OWN
    if counts[:-1].any() and (ids[1:] == labels[:-1])[counts[:-1]].all():
        return Labels.NEXT

    targets = labels[counts]
    may_be_classes = targets.max() < _MOST_CLASSES
    ends_once = targets[-1] == vocabulary.end and (targets == vocabulary.end).sum() == 1
    is_one_run_from_the_start = counts[: len(targets)].all()
    if is_one_run_from_the_start and (ends_once or not may_be_classes):
        return Labels.APART
    if may_be_classes:
        return Labels.CLASSES
    return Labels.HIDDEN
