"""What a check of the scope "training" or "evaluation" is given, and what it returns.

The check's function is called with an `EpochStart` at the first batch of each epoch. It returns None if all is well, a
`PipelineFault` if not, or a `Watcher` if it has to see more batches first. Such a class may itself be the function.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from torch.utils import data

from ..._core.checks import Check
from ..._core.datasets import length
from ..._core.history import Batch, EpochFacts
from ..._core.unwrap import innermost_datasets
from ..step.record import Step
from .inputs import Inputs
from .members import Members, Numbering, drawable_keys, draws_all, members_of, numbering_of
from .peers import Peers

_MOST_DATASETS = 16  # of those behind one loader


class PipelineFault(NamedTuple):
    """What a check has found. Its row gives the finding its id and level."""

    problem: str
    advice: str
    details: tuple[str, ...] = ()
    field: str | None = None
    origin: str | None = None


class Watcher:
    """A check that is shown each batch of one epoch, from the first, until it sets `is_done`.

    It is called just before the model runs on the batch, and must keep no dataset or sampler alive.
    """

    is_done = False
    is_waiting = False  # for values from a device: it is shown the same batch again at the model's next call

    def see(self, epoch: Epoch, batch: Batch) -> PipelineFault | None:
        raise NotImplementedError


class EpochStart(NamedTuple):
    """All that a check is told when an epoch begins. It holds a batch's record and a step, so do not keep it."""

    epoch: Epoch
    batch: Batch  # the first
    step: Step  # the model's call on that batch
    training: Training  # for a training epoch, it includes this one
    is_new: bool  # this is the first time that the model trains on this split, or is scored on it
    is_alone: bool  # the call has no batch of another loader
    has_learnt: Callable[[], bool]  # since the epoch began. It is False for an evaluation that merely lacks `no_grad`.


class Signature(NamedTuple):
    """A value that is equal for the epochs of one loader, until its dataset or sampler is given other indices."""

    loader: Hashable
    data: Hashable  # equal for other loaders too, if they have that dataset and those indices


def signature_of(facts: EpochFacts) -> Signature:
    dataset = facts.dataset()
    parts = [dataset]
    for holder in (dataset, facts.sampler()):
        parts.append(getattr(holder, "__dict__", {}).get("indices"))
    return Signature(facts.loader, tuple((id(part), length(part)) for part in parts))


class Split:
    """What is known of the data behind one loader. It holds nothing of the dataset but numbers."""

    members: Members | None
    numberings: list[Numbering]

    def __init__(self, facts: EpochFacts, earlier: Iterable[Split] = ()) -> None:
        dataset = facts.dataset()
        sampler = facts.sampler()
        innermost = list(itertools.islice(innermost_datasets(dataset), _MOST_DATASETS))
        self.inputs = Inputs(innermost)
        self._dataset = facts.dataset
        self._data = signature_of(facts).data
        self._draws_all = draws_all(sampler, dataset)

        for split in earlier:  # some programs make a new loader for each epoch, or for each step
            if self._has_the_samples_of(split):
                self.members = split.members
                self.numberings = split.numberings
                return
        self.members = members_of(dataset, drawable_keys(sampler, dataset))
        self.numberings = [numbering for numbering in map(numbering_of, innermost) if numbering]

    def _has_the_samples_of(self, other: Split) -> bool:
        is_same_dataset = self._data == other._data and self._dataset() is other._dataset()
        return is_same_dataset and self._draws_all and other._draws_all


class Epoch:
    """One pass over a loader that the model trains or is evaluated on, and how far it has come."""

    def __init__(self, facts: EpochFacts, split: Split) -> None:
        self.facts = facts
        self.split = split
        self.total = _number_of_samples(facts)
        self.seen = 0  # samples, with those of the present batch
        self.batches = 0
        self.repeats_calls = False  # the model is called several times for each batch
        self.peers: Peers | None = None  # while this epoch is compared with the next rank's
        self.watchers: list[tuple[Check, Watcher]] = []  # those that are not done

    def is_over(self, batch_size: int) -> bool:
        """Return True if no further batch of this size is to come. A shorter one may be dropped."""
        if not self.total:
            return False
        return self.seen + batch_size > self.total


def _number_of_samples(facts: EpochFacts) -> int | None:
    """Return how many samples this rank gets in the epoch, if that is known."""
    sampler = facts.sampler()
    if isinstance(sampler, data.DistributedSampler):
        return sampler.num_samples
    if facts.size:
        return facts.size
    return length(facts.dataset())


class Training:
    """What the model has trained on since its weights were last reset, as for a new fold."""

    def __init__(self, before_the_reset: Iterable[Split] = ()) -> None:
        self.splits: dict[Signature, Split] = {}
        self.latest: dict[Signature, Split] = {}  # those trained on since the evaluation before the last
        self.epochs: dict[EpochFacts, Epoch] = {}
        self.notes: dict[str, object] = {}  # whatever a check keeps from one epoch to the next, under its own name
        self._before_the_reset = list(before_the_reset)

    def all_splits(self) -> list[Split]:
        """Return the splits trained on. Until it trains again, a model may hold a checkpoint from before its reset."""
        if self.splits:
            return list(self.splits.values())
        return self._before_the_reset
