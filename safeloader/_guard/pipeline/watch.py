"""Which loader each call of a model is on, and whether it trains or evaluates. The checks start from here."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import is_grad_enabled, nn

from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.history import Batch, EpochFacts
from .. import compat
from ..reporter import Reporter
from ..step.record import Step
from . import ranks, splits
from .order import Progress, SameOrder, SortedLabels
from .splits import Split

_MOST_SPLITS, _MOST_KNOWN = 64, 1024
_LEAST_BATCHES, _MOST_BATCHES = 2, 100  # of an evaluation, to judge its scale by


class _Epoch(Progress):
    """One that the model trains or is evaluated on. Each check is None unless it still watches this epoch."""

    split: Split | None = None
    labels: SortedLabels | None = None
    peers: ranks.Peers | None = None
    version = -1  # of the weight, when it began

    def add(self, step: Step, batch: Batch, is_alone: bool = True) -> None:
        self.seen += batch.size or 1
        if is_alone and self.split is not None and step.sketches:
            first = step.sketches[0]
            if first.dtype.is_floating_point and first.values is not None and batch.size in first.shape[:2]:
                self.split.inputs.append(first)


class PipelineWatch:
    """That of one module with weights."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._weight: Callable[[], torch.Tensor | None] = history.NOTHING
        self._serial = history.yielded
        self._version, self._usual_change = -1, 0
        self._may_step = False  # a call has had gradients since the weight last changed
        self._judged: set[Any] = set()
        self._forget_the_training()

    def _forget_the_training(self, reloaded: Iterable[Split] = ()) -> None:
        """Until it trains again, a model may hold a checkpoint of that training, with its classes and its scale."""
        self._reloaded = list(reloaded)
        self._scored: set[Any] = set()
        self._ever: dict[Any, Split] = {}
        self._latest: dict[Any, Split] = {}  # trained on since the evaluation before the last
        self._has_evaluated = False
        self._training: dict[EpochFacts, _Epoch] = {}
        self._evaluation: _Epoch | None = None
        self._order = SameOrder()
        self._compared: _Epoch | None = None  # with the other ranks

    def see(self, step: Step, module: nn.Module) -> None:
        trains = is_grad_enabled()
        if (weight := self._weight()) is None:
            weight = self._choose_a_weight(step)
        if weight is not None and (version := compat.version(weight)) != self._version:
            self._note_change(version, trains)
        self._may_step |= trains
        if step.yielded == self._serial or (trains and not module.training):
            return
        serial, self._serial = self._serial, step.yielded
        if step.yielded == serial + 1 and step.newest is not None:
            self._train(step, step.newest, True) if trains else self._evaluate(step, step.newest)
            return
        # Other models may have run whole epochs since this one was last called.
        batches = [each for each in history.since(serial) if _is_current(each)]
        if trains:
            for batch in batches:
                self._train(step, batch, is_alone=_facts(batch) is _facts(batches[0]) is _facts(batches[-1]))
        elif len(set(map(_facts, batches))) == 1:
            self._evaluate(step, batches[0])

    def _choose_a_weight(self, step: Step) -> torch.Tensor | None:
        """The last one, since fine-tuning freezes the first."""
        weights = list(module.parameters()) if (module := step.module()) is not None else []
        if not weights or nn.parameter.is_lazy(weights[-1]):
            return None
        if self._weight is not history.NOTHING:  # the head has been replaced
            self._forget_the_training()
        self._weight, self._version = weakref.ref(weights[-1]), -1
        return weights[-1]

    def _note_change(self, version: int, trains: bool) -> None:
        """An optimizer changes a weight equally often at each step. Anything else is a reset, as for a new fold."""
        change, is_first, self._version = version - self._version, self._version < 0, version
        may_step, self._may_step = self._may_step, False
        if not may_step or 0 < self._usual_change < change:
            self._forget_the_training(self._trained_on())
        elif trains and not is_first and not self._usual_change:
            self._usual_change = change

    def _train(self, step: Step, batch: Batch, is_alone: bool) -> None:
        assert batch.samples is not None
        epoch = self._training.get(batch.samples.of_epoch) or self._begin_training(step, batch, is_alone)
        epoch.add(step, batch, is_alone)
        if epoch.labels is not None and epoch.labels.is_open:
            finding = epoch.labels.see(batch)
            if finding is not None and self._has_learnt_since(epoch.version):
                self._say([finding], batch)
        if epoch.peers is not None:
            self._say(epoch.peers.see(batch), batch)

    def _has_learnt_since(self, version: int) -> bool:
        """False for an evaluation that merely lacks `no_grad`."""
        return self._version != version or ((weight := self._weight()) is not None and weight.grad is not None)

    def _begin_training(self, step: Step, batch: Batch, is_alone: bool) -> _Epoch:
        epoch = _Epoch(facts := _facts(batch))
        is_new = (signature := splits.signature_of(facts)) not in self._ever
        epoch.split = self._ever[signature] = Split(facts) if is_new else self._ever.pop(signature)
        if self._has_evaluated:
            self._latest, self._has_evaluated = {}, False
        self._latest[signature], self._training[facts] = epoch.split, epoch
        for kept in (self._ever, self._latest, self._training):
            if len(kept) > _MOST_SPLITS:
                del kept[next(iter(kept))]
        self._say([self._order.begin(epoch, batch)], batch)
        if is_new and is_alone:
            epoch.labels, epoch.version = SortedLabels(epoch, step), self._version
        if (is_alone or self._compared is None) and (wrapper := ranks.wrapper_of(step)) is not None:
            if self._compared is not None:
                self._compared.peers = None
            epoch.peers, self._compared = ranks.Peers(wrapper, facts, batch, step), epoch
        return epoch

    def _trained_on(self) -> list[Split]:
        return list(self._ever.values()) or self._reloaded

    def _evaluate(self, step: Step, batch: Batch) -> None:
        assert batch.samples is not None
        if (epoch := self._evaluation) is None or epoch.facts is not batch.samples.of_epoch:
            epoch = self._evaluation = _Epoch(batch.samples.of_epoch)
            epoch.split = self._begin_evaluation(batch)
        if epoch.split is None or epoch.facts in self._training:
            return
        epoch.add(step, batch)
        is_last = epoch.is_over(batch.size or 1)
        if len(epoch.split.inputs) >= _LEAST_BATCHES or is_last:
            # Unshuffled data may begin with a quiet class. So where no transform explains it, all of it must differ.
            finding = splits.input_scale(epoch.split, self._trained_on())
            if not finding or finding.origin or is_last or not epoch.total or batch.samples.number >= _MOST_BATCHES:
                epoch.split = None
                self._say([finding], batch)

    def _begin_evaluation(self, batch: Batch) -> Split | None:
        signature, ever = splits.signature_of(facts := _facts(batch)), self._trained_on()
        is_held_out = bool(ever) and signature not in self._ever
        self._has_evaluated |= is_held_out
        if not is_held_out or not _is_new((signature, *self._latest), self._judged):
            return None
        split = Split(facts)
        # What was scored before it joined the training is a pool, as in pseudo-labelling, and no held-out split.
        if self._latest and _is_new(signature[1:], self._scored):
            self._say([splits.overlap(split, list(self._latest.values()), ever)], batch)
        self._say([splits.class_mismatch(split, ever)], batch)
        return split

    def _say(self, findings: Iterable[Finding | None], batch: Batch) -> None:
        for finding in filter(None, findings):
            assert batch.samples is not None
            advice = (*finding.help, f'if this is meant, pass ignore="{finding.check}" to guard')
            finding = amend(finding, level="warning", action="delivered", help=advice, epoch=batch.samples.epoch)
            self._reporter.journal.warn_once(finding, self._reporter.options, key=finding.check)


def _facts(batch: Batch) -> EpochFacts:
    assert batch.samples is not None
    return batch.samples.of_epoch


def _is_current(batch: Batch) -> bool:
    newest = history.newest()
    if newest is not None and newest.samples is not None and _facts(batch) is _facts(newest):
        return True
    return any(loader.facts.epoch is _facts(batch) for loader in tuple(history.live.values()))


def _is_new(key: Any, known: set[Any]) -> bool:
    """From now on it is not."""
    if key in known:
        return False
    if len(known) > _MOST_KNOWN:
        known.clear()
    known.add(key)
    return True
