"""The first stage of `show`: from a loader, a dataset or a list of samples to `Loaded`, with nothing changed."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

from .._core import text
from .._core.datasets import length
from .._core.fields import FieldPath
from .._core.summary import FieldSummary
from .._core.tokenizers import tokenizer_of
from .._core.user_code import may_fail
from .._inspect.given import Given, parts_of
from .._inspect.untouched import untouched
from .._schema.axes import arrays_in
from .._schema.kinds.tokens import Tokens
from .._schema.specs import Spec
from .choosing import Choice, choose
from .collating import Collated, Row, collate
from .content import Context, Loaded, LoadedSample
from .copies import fields_of
from .dataset_facts import class_names_of, normalizations_held_by
from .fetching import Fetched, Fetcher
from .given import read_count, read_data, read_indices
from .row_kinds import kinds_in, kinds_of_row
from .watching import LoadWatch


def load(
    data: Any, indices: Any = None, *, count: int = 8, steps: bool = False, schema: Any = None, tokenizer: Any = None
) -> Loaded:
    """Load what `show` is to show. A wrong argument raises, and whatever the data raises is part of the result."""
    given = read_data(data, schema)
    keys = read_indices(indices, given)
    count = read_count(count)
    if not isinstance(steps, bool):
        raise TypeError(f"steps is {text.brief(steps)}, but must be True or False")

    with untouched(*parts_of(given)) as restorers:
        choice = choose(given, keys, count)
        gathered = _Gathered(given, tokenizer, count, restorers)
        for fetched in Fetcher(given, steps, restorers).fetch(choice.groups):
            gathered.add(fetched)

    notes = [*given.notes, *choice.notes, *gathered.notes, *_notes_on(given, gathered, keys)]
    root = "sample"
    if gathered.sizes:
        root = "batch"
    title = _title(given, choice, gathered)
    return Loaded(title, root, tuple(gathered.samples), gathered.batch, tuple(dict.fromkeys(notes)))


class _Gathered:
    """The samples to show, as they come from one batch after another."""

    def __init__(self, given: Given, tokenizer: Any, count: int, restorers: contextlib.ExitStack) -> None:
        self.samples: list[LoadedSample] = []
        self.batch: dict[FieldPath, FieldSummary] = {}  # of the first batch
        self.sizes: list[int] = []  # how many samples each batch was made of
        self.keys: list[Any] = []  # of all that were fetched
        self.notes: list[str] = []
        self._given = given
        self._count = count
        self._restorers = restorers
        self._tokenizer = tokenizer
        if tokenizer is None:
            self._tokenizer = _tokenizer_declared_in(given.spec)
        if self._tokenizer is None:
            self._tokenizer = tokenizer_of(given.collate)

    def add(self, fetched: list[Fetched]) -> None:
        """Add the samples of one batch, or all those of a dataset that is not batched."""
        self.keys += [each.key for each in fetched]
        if self._given.loader is None:
            self.samples += map(self._before_collate, fetched)
        elif self._given.is_batched:
            self._add_batch(fetched)
        else:
            for each in fetched:
                self._add_batch([each])

    def _add_batch(self, fetched: list[Fetched]) -> None:
        good = [each for each in fetched if each.error is None]
        if not good:
            self.samples += map(self._before_collate, fetched)
            return
        collated = collate(self._given, good, self._restorers)
        keys = good[0].batch_keys or [each.key for each in good]
        is_a_batch = self._given.is_batched or good[0].batch_keys is not None
        if is_a_batch and collated.error is None:
            self.sizes.append(len(keys))
            self.batch = self.batch or collated.summaries

        if not collated.rows:
            reason = collated.error or "no field of the batch can be split by sample"
            self.notes.append(f"{reason}; the samples {_listed(keys)} are shown before the collate")
            self.samples += map(self._before_collate, fetched)
            return

        rows = collated.rows
        if any(row.fetched is None for row in rows):
            self._note_unknown_rows(keys, len(rows))
            rows = rows[: max(self._count, len(keys))]
        shown = [self._row(row, number, good, collated) for number, row in enumerate(rows)]
        rows_of_samples = collections.Counter(id(row.fetched) for row in rows)
        for number, row in enumerate(rows):
            if row.fetched is not None and rows_of_samples[id(row.fetched)] > 1:
                shown[number] = dataclasses.replace(shown[number], title=f"{shown[number].title}, row {number}")
        for place, each in enumerate(fetched):
            if each.error is not None:
                shown.insert(place, self._before_collate(each))
            elif id(each) not in rows_of_samples:
                shown += self._for_its_steps(each)
        self.samples += shown

    def _note_unknown_rows(self, keys: list[Any], rows: int) -> None:
        noun = "samples"
        if self._given.is_stream:
            noun = "positions"
        note = f"batch {len(self.sizes)} is made of the {noun} {_listed(keys)}"
        if rows == len(keys):
            self.notes.append(f"{note}; a row is named only where its values prove which of them it is")
        else:
            self.notes.append(f"{note}, and has {text.count(rows, 'row')}")

    def _for_its_steps(self, fetched: Fetched) -> list[LoadedSample]:
        """Return a sample whose row is not known as an entry of its own, if it has steps to show."""
        sample = self._before_collate(fetched)
        if not sample.steps:
            return []
        return [dataclasses.replace(sample, title=f"{sample.title}, before the collate")]

    def _before_collate(self, fetched: Fetched) -> LoadedSample:
        fields = {}
        if fetched.error is None:
            fields = fields_of(fetched.sample)
        context = dataclasses.replace(self._context([fetched]), kinds=kinds_in(fields, self._given.spec))
        return self._named(fetched, LoadedSample("", fields=fields, context=context, error=fetched.error))

    def _row(self, row: Row, number: int, fetched: list[Fetched], collated: Collated) -> LoadedSample:
        if row.fetched is not None:
            fetched = [row.fetched]
        kinds = kinds_of_row(row.fields, row.before, self._given.spec)
        context = dataclasses.replace(self._context(fetched, collated.watch), kinds=kinds)
        title = f"row {number}"
        if len(self.sizes) > 1:
            title += f" of batch {len(self.sizes)}"
        sample = LoadedSample(title, fields=row.fields, context=context)
        if row.fetched is None:
            return sample
        return self._named(row.fetched, sample)

    def _named(self, fetched: Fetched, sample: LoadedSample) -> LoadedSample:
        """Return the sample with its title, index, files and steps."""
        sample = dataclasses.replace(sample, title=fetched.title, files=fetched.files)
        if not self._given.is_stream:
            sample = dataclasses.replace(sample, index=fetched.key)
        if fetched.watch is not None:
            sample = dataclasses.replace(sample, steps=fetched.watch.steps(sample.context))
        return sample

    def _context(self, candidates: list[Fetched], of_collate: LoadWatch | None = None) -> Context:
        """Return what holds for a sample that is one of these, apart from its kinds."""
        dataset = self._given.dataset
        watches = [each.watch for each in candidates if each.watch is not None]
        if watches:
            normalizations = _agreed([watch.normalizations for watch in watches], ())
        else:
            normalizations = normalizations_held_by(dataset)
        if of_collate is not None:
            normalizations = tuple(dict.fromkeys((*normalizations, *of_collate.normalizations)))
            watches.append(of_collate)
        class_names = _agreed([class_names_of(dataset, each.key) for each in candidates], {})
        return Context({}, normalizations, class_names, self._tokenizer_for(watches))

    def _tokenizer_for(self, watches: list[LoadWatch]) -> Any:
        """Return the tokenizer that was passed or declared, or that the collate holds, or else the only one in use."""
        if self._tokenizer is not None:
            return self._tokenizer
        called = {key: tokenizer for watch in watches for key, tokenizer in watch.tokenizers.items()}
        if len(called) == 1:
            return called.popitem()[1]
        return tokenizer_of(self._given.dataset)


def _tokenizer_declared_in(spec: Spec) -> Any:
    """Return the tokenizer of the first `Tokens` in a schema, or None."""
    kinds = (array.kind for array in arrays_in(spec))
    return next((kind.tokenizer for kind in kinds if isinstance(kind, Tokens)), None)


def _agreed(values: list[Any], otherwise: Any) -> Any:
    if values.count(values[0]) == len(values):
        return values[0]
    return otherwise


def _listed(keys: list[Any]) -> str:
    return text.clean(", ".join(map(text.brief, keys)))


def _notes_on(given: Given, gathered: _Gathered, keys: list[Any] | None) -> list[str]:
    """Return the notes on samples that are missing or have failed."""
    notes = []
    has_failures = any(sample.error is not None for sample in gathered.samples)
    if given.is_stream and keys is not None and not has_failures:
        missing = [key for key in keys if key not in gathered.keys]
        if missing:
            notes.append(f"the stream ends before position {min(missing)}")
    elif not gathered.samples:
        notes.append("there are no samples to show")
    if has_failures and given.loader is not None and given.loader.num_workers and given.loader.worker_init_fn:
        notes.append("the samples were loaded in this process, where the loader's worker_init_fn has not run")
    return notes


def _title(given: Given, choice: Choice, gathered: _Gathered) -> str:
    sizes = gathered.sizes
    if not sizes:
        return _title_of_samples(given, len(gathered.keys))
    if len(sizes) > 1:
        samples = text.count(sum(sizes), "sample")
        return f"{len(sizes)} batches from {given.name}, of {samples} in all; the numbers are those of the first"
    if choice.full_size is None or sizes[0] >= choice.full_size:
        return f"a batch of {sizes[0]} from {given.name}"
    return f"a batch from {given.name}, with {sizes[0]} of the loader's {choice.full_size} samples"


def _title_of_samples(given: Given, shown: int) -> str:
    size = None
    with may_fail():  # The user's `__len__` may raise.
        size = length(given.dataset)
    if size is None or size <= shown:
        return f"{text.count(shown, 'sample')} from {given.name}"
    return f"{shown} of the {size:,} samples of {given.name}"
