"""The checks of a training epoch: the order of its samples, and how it compares with the next rank's."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import data

from ..._core.fields import FieldPath, field_name
from ..._core.history import Batch
from ..._core.sketch import INDICES
from ..modules import modules_of
from ..step.record import Step
from .epochs import Epoch, EpochStart, PipelineFault, Watcher

_SHORTEST_RUN = 8  # of one label, for it to be a class
_LEAST_SAMPLES = 48
_MOST_SAMPLES = 200_000  # after so many, those that have come are judged
_CLASSES_OF_A_STREAM = 5  # it may never end, so it is judged after so many
_LABEL_DTYPES = (*INDICES, torch.uint8, torch.bool)


# same-order


class _ShuffledEpoch(NamedTuple):
    """An epoch whose `DistributedSampler` shuffles."""

    epoch: Epoch
    first_keys: list[Any] | None  # None once the program has called `set_epoch`


def same_order(start: EpochStart) -> PipelineFault | None:
    """Return a fault if a `DistributedSampler` that shuffles begins with the same batch as in the last epoch."""
    facts = start.epoch.facts
    sampler = facts.sampler()
    if not isinstance(sampler, data.DistributedSampler) or not sampler.shuffle:
        return None
    keys = None if sampler.epoch else start.batch.known_samples.keys
    last = start.training.notes.get("last shuffled epoch")
    start.training.notes["last shuffled epoch"] = _ShuffledEpoch(start.epoch, keys)

    size = start.batch.sample_count
    if not isinstance(last, _ShuffledEpoch) or keys is None or keys != last.first_keys or sampler.num_samples <= size:
        return None
    if last.epoch.facts.dataset() is not facts.dataset():  # it is the next shard, or the next task
        return None
    if not last.epoch.is_over(size + 1):  # an epoch that was cut short is run again after a resume
        return None
    return PipelineFault(
        "the DistributedSampler gives the same samples in the same order as in the last epoch",
        "call loader.sampler.set_epoch(epoch) before each epoch",
    )


# sorted-labels


def sorted_labels(start: EpochStart) -> Watcher | None:
    """Watch the labels of the first epoch over a split, unless its loader shuffles or its model needs the order."""
    if not start.is_new or not start.is_alone:
        return None
    facts = start.epoch.facts
    is_a_stream = isinstance(facts.dataset(), data.IterableDataset)
    if not is_a_stream and not _goes_in_order(facts.sampler()):
        return None
    if _carries_a_state(start.step):
        return None
    return _LabelOrder(start, is_a_stream)


def _goes_in_order(sampler: Any) -> bool:
    if type(sampler) is data.DistributedSampler:
        return not sampler.shuffle
    return type(sampler) is data.SequentialSampler


def _carries_a_state(step: Step) -> bool:
    """Return True for a recurrent model that reads measurements. It needs them in order, whatever the labels do."""
    root = step.reporter.root()
    if root is None:
        return False
    is_recurrent = any(isinstance(each, (nn.RNNBase, nn.RNNCellBase)) for each in modules_of(root))
    return is_recurrent and any(sketch.dtype.is_floating_point for sketch in step.sketches)


class _LabelOrder(Watcher):
    """Follows each field that may hold labels, until a class comes a second time or the epoch is over."""

    def __init__(self, start: EpochStart, is_a_stream: bool) -> None:
        self._has_learnt = start.has_learnt
        self._is_a_stream = is_a_stream
        self._runs: dict[FieldPath, list[int]] = {}  # the labels in their order, once for each run of equal ones
        self._counts: collections.Counter[tuple[FieldPath, int]] = collections.Counter()

    def see(self, epoch: Epoch, batch: Batch) -> PipelineFault | None:
        in_batch = _possible_labels(batch)
        for path, labels in in_batch.items():
            self._add(path, labels)
        # A field that never repeats is an index. Any other must be sorted, or the sorted one is a group and no label.
        repeating = {path: runs for path, runs in self._runs.items() if len(set(runs)) < epoch.seen}
        if any(len(set(runs)) < len(runs) for runs in repeating.values()):
            self.is_done = True
            return None

        classes = max(map(len, repeating.values()), default=0)
        if not self._has_seen_enough(epoch, batch, classes):
            has_only_indices = not repeating and epoch.seen >= _LEAST_SAMPLES
            self.is_done = not in_batch or has_only_indices
            return None
        self.is_done = True
        if classes < 2 or epoch.seen < max(_LEAST_SAMPLES, classes * _SHORTEST_RUN, classes * batch.sample_count):
            return None
        return self._fault(batch, max(repeating, key=lambda path: len(repeating[path])))

    def _add(self, path: FieldPath, labels: list[int]) -> None:
        self._counts.update((path, label) for label in labels)
        runs = self._runs.setdefault(path, [])
        for label, _ in itertools.groupby(labels):
            if not runs or runs[-1] != label:
                runs.append(label)

    def _has_seen_enough(self, epoch: Epoch, batch: Batch, classes: int) -> bool:
        if epoch.seen >= _MOST_SAMPLES or epoch.is_over(batch.sample_count):
            return True
        return self._is_a_stream and classes >= _CLASSES_OF_A_STREAM and epoch.seen >= _LEAST_SAMPLES

    def _fault(self, batch: Batch, path: FieldPath) -> PipelineFault | None:
        """Return the fault of the sorted field at `path`, if it has two real classes and the model has trained."""
        classes = self._runs[path]
        large = [label for label in classes if self._counts[path, label] >= _SHORTEST_RUN]
        if len(large) < 2 or not self._has_learnt():
            return None
        advice = "pass shuffle=True to the training loader, or to its sampler"
        if self._is_a_stream:
            advice = "shuffle the stream"
        return PipelineFault(
            f"the model trains on data that is sorted by class: its {len(classes)} classes come one after another",
            advice,
            field=field_name(path, "sample" if batch.stacked else "batch"),
        )


def _possible_labels(batch: Batch) -> dict[FieldPath, list[int]]:
    """Return the values of each field that has one whole number for each sample, or one 0 or 1 for a binary loss."""
    found = {}
    for field in batch.fields:
        values = field.sketched_values
        if values is None or not values.is_cpu or field.shape.numel() != batch.sample_count:
            continue
        if values.dtype in _LABEL_DTYPES or ((values == 0) | (values == 1)).all():
            found[field.path] = values.flatten().tolist()
    return found


# duplicate-ranks and uneven-ranks


class DuplicateRanks(Watcher):
    """Waits for the next rank's note, to see whether that rank has begun with the same batch."""

    def __init__(self, start: EpochStart) -> None:
        self.is_done = start.epoch.peers is None

    def see(self, epoch: Epoch, batch: Batch) -> PipelineFault | None:
        peers = epoch.peers
        self.is_done = peers is None or not peers.is_looking
        if peers is None or peers.theirs is None or set(peers.ours.prints).isdisjoint(peers.theirs.prints):
            return None
        return PipelineFault(
            f"ranks {peers.rank} and {peers.next_rank} train on the same samples, so one of them adds nothing",
            "give the loader a DistributedSampler, or split the stream by rank",
        )


class UnevenRanks(Watcher):
    """Speaks up just before the step for which the next rank has no batch, and whose exchange would hang."""

    def __init__(self, start: EpochStart) -> None:
        self.is_done = start.epoch.peers is None

    def see(self, epoch: Epoch, batch: Batch) -> PipelineFault | None:
        peers = epoch.peers
        if peers is None or peers.theirs is None:
            self.is_done = peers is None or not peers.is_looking
            return None
        ours = peers.ours.batches
        theirs = peers.theirs.batches
        if not ours or not theirs or ours <= theirs:
            self.is_done = True
            return None

        # A loop may stop at the least number of batches, so only a step beyond it counts.
        steps = min(epoch.batches, batch.known_samples.number + 1)
        if peers.exchanges_before_the_call:
            steps += 1
        if steps <= theirs:
            return None
        return PipelineFault(
            f"rank {peers.rank} has {ours:,} training batches and rank {peers.next_rank} has {theirs:,}, "
            "so if the loop takes them all, this rank will wait for an exchange of gradients that never comes",
            "give all ranks the same number of batches, or run the epoch inside torch.distributed.algorithms.Join",
        )
