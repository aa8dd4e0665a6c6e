"""`same-order` and `sorted-labels`: the order in which a model is given its training data."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch
from torch import nn
from torch.utils import data

from ..._core.datasets import length
from ..._core.fields import FieldPath, field_name
from ..._core.findings import Finding
from ..._core.history import Batch, EpochFacts
from ..._core.sketch import INDICES, Sketch
from ..step.record import Step
from ..weights import modules_of

_SHORTEST_RUN, _LEAST_SAMPLES = 8, 48
_CLASSES_OF_A_STREAM = 5
_MOST_SAMPLES = 200_000  # after so many, those that have come are judged


class Progress:
    """How many of an epoch's samples a model has been given."""

    def __init__(self, facts: EpochFacts) -> None:
        sampler, self.facts, self.seen = facts.sampler(), facts, 0
        is_shared_out = isinstance(sampler, data.DistributedSampler)
        self.total: int | None = sampler.num_samples if is_shared_out else facts.size or length(facts.dataset())

    def is_over(self, size: int) -> bool:
        """A last batch of fewer than `size` may be dropped."""
        return bool(self.total and self.seen + size > self.total)


class SameOrder:
    """An epoch that was cut short is run again after a resume, so only a whole one counts."""

    def __init__(self) -> None:
        self._last: tuple[Progress, list[Any] | None] | None = None  # and the keys of its first batch

    def begin(self, epoch: Progress, batch: Batch) -> Finding | None:
        assert batch.samples is not None
        sampler, size = epoch.facts.sampler(), batch.size or 1
        if not (isinstance(sampler, data.DistributedSampler) and sampler.shuffle):
            return None
        keys = None if sampler.epoch else batch.samples.keys
        last, self._last = self._last, (epoch, keys)
        if last is None or keys is None or last[1] != keys or sampler.num_samples <= size:
            return None
        # Another dataset is the next shard, or the next task.
        if last[0].facts.dataset() is not epoch.facts.dataset() or not last[0].is_over(size + 1):
            return None
        return Finding(
            "same-order",
            "the DistributedSampler gives the same samples in the same order as in the last epoch",
            help=("call loader.sampler.set_epoch(epoch) before each epoch",),
        )


class SortedLabels:
    """Watches one epoch until a class comes a second time."""

    def __init__(self, epoch: Progress, step: Step) -> None:
        self._epoch, facts = epoch, epoch.facts
        sampler = facts.sampler()
        is_in_order = type(sampler) is data.SequentialSampler or (
            type(sampler) is data.DistributedSampler and not sampler.shuffle
        )
        self._is_a_stream = isinstance(facts.dataset(), data.IterableDataset)
        self.is_open = (is_in_order or self._is_a_stream) and not _carries_a_state(step)
        self._runs: dict[FieldPath, list[int]] = {}
        self._counts: collections.Counter[tuple[FieldPath, int]] = collections.Counter()

    def see(self, batch: Batch) -> Finding | None:
        size, seen = batch.size or 1, self._epoch.seen
        columns = {each.path: each.sketch for each in batch.fields if each.sketch and _may_be_labels(each.sketch, size)}
        for path, sketch in columns.items():
            assert sketch.values is not None
            runs, values = self._runs.setdefault(path, []), sketch.values.flatten().tolist()
            self._counts.update((path, label) for label in values)
            runs[-1:] = [label for label, _ in itertools.groupby([*runs[-1:], *values])]
        # A field that never repeats is an index. Any other must be sorted, or the sorted one is a group and no label.
        labels = {path: runs for path, runs in self._runs.items() if len(set(runs)) < seen}
        is_sorted = all(len(set(runs)) == len(runs) for runs in labels.values())
        classes = max(map(len, labels.values()), default=0)
        is_over = seen >= _MOST_SAMPLES or self._epoch.is_over(size)
        is_over |= self._is_a_stream and classes >= _CLASSES_OF_A_STREAM and seen >= _LEAST_SAMPLES
        self.is_open = bool(columns) and is_sorted and not is_over and (bool(labels) or seen < _LEAST_SAMPLES)
        if not (
            is_over and is_sorted and classes > 1 and seen >= max(_LEAST_SAMPLES, classes * max(_SHORTEST_RUN, size))
        ):
            return None
        path = max(labels, key=lambda path: len(labels[path]))
        if sum(self._counts[path, label] >= _SHORTEST_RUN for label in labels[path]) < 2:
            return None
        return Finding(
            "sorted-labels",
            f"the model trains on data that is sorted by class: its {classes} classes come one after another",
            field=field_name(path, "sample" if batch.stacked else "batch"),
            help=(
                "shuffle the stream"
                if self._is_a_stream
                else "pass shuffle=True to the training loader, or to its sampler",
            ),
        )


def _may_be_labels(sketch: Sketch, size: int) -> bool:
    is_a_column = sketch.shape.numel() == size and sketch.values is not None and sketch.values.is_cpu
    if not is_a_column or sketch.values is None or sketch.dtype in (*INDICES, torch.uint8, torch.bool):
        return is_a_column
    return bool(((sketch.values == 0) | (sketch.values == 1)).all())  # as a binary loss takes them


def _carries_a_state(step: Step) -> bool:
    """A recurrent model that reads measurements needs them in their order, whatever the labels do."""
    root = step.reporter.root()
    if root is None:
        return False
    is_recurrent = any(isinstance(each, (nn.RNNBase, nn.RNNCellBase)) for each in modules_of(root))
    return is_recurrent and any(sketch.dtype.is_floating_point for sketch in step.sketches)
