"""`tokens`: what looks wrong in batches of token ids after their collate, whoever wrote that.

Each finding is about the pipeline, and names no sample. The rules are in `token_rules.py`.
"""

from __future__ import annotations

import functools
from typing import Any

from .._core.faults import Fault, new_fault
from .._core.fields import FieldPath, field_name, leaves
from .._core.options import Options
from .._core.token_ids import special_ids, tokenizer_in, vocabulary_size
from .._core.tokenizers import tokenizer_of
from .._core.user_code import may_fail
from .._schema.specs import Array
from .._workers.batch import MISSING
from .finite import Collated
from .token_fields import collate_made_faults, declared_tokens, left_to_the_collate
from .token_rows import Table, beside, is_an_input, padding_id_of, rows_of, table_of, what_labels_are, whole_numbers
from .token_rules import EndNeverTarget, MostlyUnknown, PaddingAsTarget, Remark, Rows, Rule, StartTwice

_IF_MEANT = 'if this is meant, pass ignore="tokens"'

Fields = dict[FieldPath, Any]


def watch_tokens(options: Options, collate: Any, most_samples: float) -> TokenWatch | None:
    """Return the check of a loader's batches of tokens, or None if it has nothing to look for."""
    declared = dict(declared_tokens(options.schema))
    if not most_samples and (not declared or collate is None):
        return None
    return TokenWatch(declared, collate, most_samples)


class TokenWatch:
    """Shows the first batches of one reader to the rules. It is done at once if the first holds no tokens.

    A declared field that only the collate makes is held to the schema in every batch, as no sample can be.
    """

    def __init__(self, declared: dict[FieldPath, Array], collate: Any, most_samples: float) -> None:
        self._specs = declared
        self._declared = {path: spec.kind.tokenizer for path, spec in declared.items()}
        self._collate = collate
        self._samples_left = most_samples
        self._inputs: list[_Input] | None = None
        self._made_by_the_collate: dict[FieldPath, Array] | None = None
        self.done = False

    def __call__(self, collated: Collated) -> list[Fault]:
        if collated.batch is None:
            return []  # A collate may return nothing for a batch that it has filtered out.
        if collated.batch is MISSING:
            return self._warnings_on_samples(collated)
        if self._made_by_the_collate is None:
            self._made_by_the_collate = {}
            if self._collate is not None and collated.samples:
                self._made_by_the_collate = left_to_the_collate(self._specs, collated)
        faults = collate_made_faults(self._made_by_the_collate, collated)
        if self._samples_left > 0:
            faults += self._warnings(collated.batch, max(len(collated.entries), len(collated.samples), 1), "batch")
        self.done = self._samples_left <= 0 and not self._made_by_the_collate
        return faults

    def _warnings_on_samples(self, collated: Collated) -> list[Fault]:
        """Read each sample as a batch of one. A scan does not run the default collate, which would only stack them."""
        if self._collate is not None:
            return []
        faults = []
        for sample in collated.samples.values():
            if self._samples_left > 0:
                faults += self._warnings(sample, 1, "sample")
        self.done = self._samples_left <= 0
        return faults

    def _warnings(self, batch: Any, size: int, root: str) -> list[Fault]:
        fields = dict(leaves(batch, bounded=True))
        if self._inputs is None:
            self._inputs = self._inputs_among(fields, size)
        if not self._inputs:
            self._samples_left = 0
            return []
        faults = []
        for each in self._inputs:
            faults += each.see(fields, size, root)
        self._samples_left -= max(size, *(each.height for each in self._inputs))
        return faults

    def _inputs_among(self, fields: Fields, size: int) -> list[_Input]:
        """Return the inputs that a batch has by name. If it has none, they are its declared fields."""
        named = [path for path in fields if is_an_input(path)]
        if named:
            return [self._named_input(path) for path in named]

        if () in self._declared and _has_rows(fields.get((0,)), size):  # A lone kind describes a tuple's first field.
            return [_Input((0,), (1,), self._declared[()], checks_range=False)]
        declared = [path for path in self._declared if _has_rows(fields.get(path), size) and path[-1:] != ("labels",)]
        if len(declared) == 2 and self._declared[declared[0]] is self._declared[declared[1]]:
            first, second = declared  # The second may be the labels of the first. The rules see whether it is.
            return [_Input(first, second, self._declared[first], checks_range=False)]
        return [_Input(path, beside(path, "labels"), self._declared[path], checks_range=False) for path in declared]

    def _named_input(self, path: FieldPath) -> _Input:
        labels_path = beside(path, "labels")
        if path in self._declared:
            return _Input(path, labels_path, self._declared[path], checks_range=False)
        tokenizer = tokenizer_in(tokenizer_of(self._collate))
        if tokenizer is not None:
            return _Input(path, labels_path, tokenizer, checks_range=True)
        # A collate may give a name to samples that are bare rows of ids.
        return _Input(path, labels_path, self._declared.get((), self._declared.get(labels_path)), checks_range=False)


def _has_rows(value: Any, size: int) -> bool:
    """Return True for integers with a row for each sample. A collate may have put another field in that place."""
    numbers = whole_numbers(value)
    return numbers is not None and len(numbers) == size


class _Input:
    """One input of a model, with its labels, and the rules that have yet to speak of it."""

    def __init__(self, path: FieldPath, labels_path: FieldPath, tokenizer: Any, checks_range: bool) -> None:
        """`checks_range` is False where the schema holds each sample's ids to the vocabulary."""
        self._path = path
        self._labels_path = labels_path
        self._tokenizer = tokenizer
        self._checks_range = checks_range
        self._special = special_ids(tokenizer)
        self._rules: list[Rule] = [StartTwice(), MostlyUnknown(), PaddingAsTarget(), EndNeverTarget()]
        self._may_be_causal = True
        self.height = 0  # of the last batch

    def see(self, fields: Fields, size: int, root: str) -> list[Fault]:
        """Return what the rules have to say after this batch of `size` samples, which a message calls `root`."""
        table = table_of(fields, self._path, self._labels_path)
        if table is None:
            return []
        self.height = len(table.ids)
        rows = self._rows_of(table, size)
        remarks = self._past_the_vocabulary(table)
        for rule in list(self._rules):
            remark = rule.see(rows)
            if remark is not None:
                remarks.append(remark)
                self._rules.remove(rule)
        return [self._fault(remark, root) for remark in remarks]

    def _rows_of(self, table: Table, size: int) -> Rows:
        padding = padding_id_of(table)
        if padding is not None:  # A collate may pad with another id than its tokenizer's.
            self._special = self._special._replace(padding=padding)
        labels_are = what_labels_are(table)
        # Masking may leave a few rows as they were, so one batch of other labels speaks for all.
        self._may_be_causal &= labels_are != "other"
        if not self._may_be_causal:
            labels_are = "other"
        each = rows_of(table, labels_are, self._special)
        has_a_mask = table.is_attended is not None
        return Rows(each, labels_are, self._special, self._tokenizer, has_a_mask, are_joined=len(table.ids) < size)

    def _past_the_vocabulary(self, table: Table) -> list[Remark]:
        if not self._checks_range:
            return []
        greatest = int(table.ids.max())
        with may_fail():  # Not every tokenizer has a length. It is far quicker to get than the vocabulary.
            if greatest < len(self._tokenizer):
                return []
        if self._size is None or greatest < self._size:
            return []
        self._checks_range = False
        remark = Remark(
            f"there are token ids past the vocabulary of the collate's tokenizer, whose ids are 0..{self._size - 1}",
            f"the greatest in this batch is {greatest}",
            ("check that the texts were tokenized with this tokenizer, and that it has all the added tokens",),
        )
        return [remark]

    @functools.cached_property
    def _size(self) -> int | None:
        return vocabulary_size(self._tokenizer)

    def _fault(self, remark: Remark, root: str) -> Fault:
        path = self._labels_path if remark.is_about_labels else self._path
        fault = new_fault(remark.problem, *remark.advice, _IF_MEANT, path=path)
        fault.amend(field=field_name(path, root), details=(remark.evidence,), blame="nothing")
        return fault
