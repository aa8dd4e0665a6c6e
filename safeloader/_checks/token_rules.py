"""The warnings on rows of token ids. Each rule counts rows over batches, and speaks as soon as they prove its point."""

from __future__ import annotations

import collections
import re
from typing import Any, NamedTuple

import numpy as np

from .._core.summary import Numbers
from .._core.text import brief
from .._core.token_ids import IGNORED, SpecialIds, spelling_of
from .token_rows import LabelsAre, Row

# The rules ask for few rows, since each worker counts by itself, and an epoch may be short.
_FEWEST_OF_A_PATTERN = 4  # for what hardly happens by chance
_FEWEST_OF_A_TENDENCY = 8  # for what a few rows of right data may show
_FEWEST_WITH_PADDING = 2
_ADD_THE_END = "see that each text ends with tokenizer.eos_token, which most tokenizers do not add"
_SPELLED_AS_A_MARKER = re.compile(r"<.+>|\[[A-Z_/]+\]")


class Rows(NamedTuple):
    """The rows of one batch, and what is known of them all."""

    each: list[Row]
    labels_are: LabelsAre
    special: SpecialIds  # Without a tokenizer it has only the padding that the attention mask shows.
    tokenizer: Any
    has_a_mask: bool
    are_joined: bool  # A row holds several samples.

    def name(self, token_id: int | None) -> str:
        """Return a special token as a message shows it."""
        spelling = spelling_of(self.tokenizer, token_id)
        if not spelling:
            return f"(id {token_id})"
        return brief(spelling)


class Remark(NamedTuple):
    """What a rule has found."""

    problem: str  # It holds no count, so that it is the same from each worker.
    evidence: str
    advice: tuple[str, ...]
    is_about_labels: bool = False


class Rule:
    """Looks at the batches of one input."""

    def see(self, rows: Rows) -> Remark | None:
        """Count a batch's rows. Return a remark if they and the earlier ones are evidence enough."""
        raise NotImplementedError


class StartTwice(Rule):
    """Most rows begin with two start tokens."""

    def __init__(self) -> None:
        self._rows = 0
        self._doubled = 0

    def see(self, rows: Rows) -> Remark | None:
        start = rows.special.start
        if start is None:
            return None
        for row in rows.each:
            self._rows += 1
            # A longer run is padding.
            self._doubled += (row.text[:3] == start).tolist() == [True, True, False]
        if self._doubled < _FEWEST_OF_A_PATTERN or 2 * self._doubled <= self._rows:
            return None
        return Remark(
            f"the rows begin with the start token (bos) {rows.name(start)} twice",
            f"it is so in {self._doubled:,} of {self._rows:,} rows",
            ("if the text has it already, as after a chat template, tokenize with add_special_tokens=False",),
        )


class MostlyUnknown(Rule):
    """In most rows, at least half of the text is the unknown token."""

    def __init__(self) -> None:
        self._rows = 0
        self._unknown = 0

    def see(self, rows: Rows) -> Remark | None:
        special = rows.special
        if special.unknown is None or special.unknown in (special.start, special.end):
            return None
        other_special = list(special.every - {special.unknown})
        for row in rows.each:
            text = row.text
            if special.unknown == special.padding and not row.padding:
                text = np.trim_zeros(text - special.unknown) + special.unknown  # The mask may not show the padding.
            self._rows += 1
            unknown = int((text == special.unknown).sum())
            if unknown and 2 * unknown >= (~np.isin(text, other_special)).sum():
                self._unknown += 1
        if self._unknown < _FEWEST_OF_A_TENDENCY or 2 * self._unknown <= self._rows:
            return None
        return Remark(
            f"the rows are mostly the unknown token {rows.name(special.unknown)}",
            f"it is half or more of the text in {self._unknown:,} of {self._rows:,} rows",
            ("check that the tokenizer fits the text: its language, its case, and how it is split into words",),
        )


class PaddingAsTarget(Rule):
    """The padding of most padded rows counts in the loss. One position of it may stand for the end token."""

    def __init__(self) -> None:
        self._padded = 0
        self._in_the_loss = 0

    def see(self, rows: Rows) -> Remark | None:
        if rows.labels_are not in ("own", "next"):
            return None
        # Shifted labels go to a loss of the user's own, whose `ignore_index` may be the padding token.
        if rows.labels_are == "next" and not any(IGNORED in row.targets for row in rows.each):
            return None
        # With no mask, a run of end tokens may be empty texts in a packed block, so it must be the rule to count.
        is_certain = rows.has_a_mask or rows.special.padding != rows.special.end
        for row in rows.each:
            self._padded += row.padding > 1 or not is_certain
            self._in_the_loss += row.padding_targets > 1
        fewest = _FEWEST_WITH_PADDING if is_certain else _FEWEST_OF_A_PATTERN
        if self._in_the_loss < fewest or 2 * self._in_the_loss <= self._padded:
            return None
        return Remark(
            f"padding is a target: the labels hold the padding token {rows.name(rows.special.padding)}, not {IGNORED}",
            f"the labels of {self._in_the_loss:,} padded rows hold that token where the row is padded",
            (
                f"unless your loss has ignore_index={rows.special.padding}, it rewards predicting padding: "
                f"set labels[attention_mask == 0] = {IGNORED}",
            ),
            is_about_labels=True,
        )


class EndNeverTarget(Rule):
    """No row teaches a causal model to stop, though texts are seen to end.

    A text is seen to end where the end token follows a target, and in a row that is shorter than another. The longest
    rows may have been cut.
    """

    def __init__(self) -> None:
        self._is_a_target = False
        self._rows = 0
        self._hidden = 0  # rows in which the end token follows a target, and is none itself
        self._ended_otherwise = 0  # rows whose targets end in another marker, such as that of a turn
        self._lengths: collections.Counter[int] = collections.Counter()  # of the other rows that hold one text
        self._last_targets: set[int] = set()

    def see(self, rows: Rows) -> Remark | None:
        end = rows.special.end
        if rows.tokenizer is None:
            end = rows.special.padding  # It is the end token too if it closes the text that is attended to.
        if end is None or self._is_a_target:
            return None
        for row in rows.each:
            self._count(row, end, rows)
        if self._is_a_target:
            return None
        if self._is_hidden(rows):
            return self._remark(rows, end, is_in_the_text=True)
        if self._is_left_out(rows):
            return self._remark(rows, end, is_in_the_text=False)
        return None

    def _count(self, row: Row, end: int, rows: Rows) -> None:
        self._is_a_target |= end in row.targets
        counts = row.targets != IGNORED
        if counts.sum() < 2:
            return  # A single target is a choice among answers, which needs no end.
        self._rows += 1
        targets = row.targets[counts]
        if self._ends_in_a_marker(targets, rows):
            self._ended_otherwise += 1
            return
        if len(self._last_targets) < 2:
            self._last_targets.add(int(targets[-1]))
        after_a_target = row.text[2:][counts[: max(len(row.text) - 2, 0)]]
        if rows.tokenizer is None:
            self._hidden += row.text[-1] == end and end in after_a_target
        else:
            self._hidden += end in after_a_target
        if not rows.are_joined:
            self._lengths[len(row.text)] += 1

    def _ends_in_a_marker(self, targets: Numbers, rows: Rows) -> bool:
        """Return True if the targets end in a token such as the end of a turn, which a line break may follow."""
        special = rows.special
        for token_id in targets[-2:].tolist():
            if token_id in (special.unknown, special.padding, special.start):
                continue
            if token_id in special.every or _SPELLED_AS_A_MARKER.fullmatch(spelling_of(rows.tokenizer, token_id)):
                return True
        return False

    def _is_hidden(self, rows: Rows) -> bool:
        if self._hidden < _FEWEST_OF_A_PATTERN or self._hidden <= self._ended_otherwise:
            return False
        if rows.tokenizer is not None:
            return True
        # A last target that is always the same may be the end of a turn.
        return 2 * self._hidden > self._rows and len(self._last_targets) > 1

    def _is_left_out(self, rows: Rows) -> bool:
        if rows.tokenizer is None or not self._lengths:
            return False
        whole_texts = self._lengths.total() - self._lengths[max(self._lengths)]
        # A few short rows among blocks are what was left over when those were cut.
        are_usual = 4 * whole_texts >= self._rows
        return whole_texts >= _FEWEST_OF_A_TENDENCY and are_usual and whole_texts > self._ended_otherwise

    def _remark(self, rows: Rows, end: int, is_in_the_text: bool) -> Remark:
        problem = f"the end token (eos) {rows.name(end)} is never a target, so a model does not learn to stop"
        evidence = f"it is a label in none of {self._rows:,} rows"
        if is_in_the_text:
            evidence += f", though it follows a target in {self._hidden:,} of them"
        advice = []
        if not is_in_the_text:
            advice.append(_ADD_THE_END)
        if end == rows.special.padding:
            advice.append(
                f"it is also the padding token, so labels that are {IGNORED} for each padding token hide it: "
                "pad with another token, or mask the labels by attention_mask"
            )
        elif is_in_the_text:
            advice.append(f"it is in the rows, but its label is {IGNORED}: keep its label where it ends a target text")
        if is_in_the_text and not rows.has_a_mask:
            advice.append(_ADD_THE_END)
        return Remark(problem, evidence, tuple(advice), is_about_labels=True)
