"""Which loader each call of a model is on, and whether it trains or evaluates. The checks start from here."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.history import Batch, EpochFacts
from .. import compat
from ..reporter import Reporter
from ..step.record import Step
from . import ranks, splits
from .order import SameOrder, SortedLabels, draws
from .splits import Split

_MOST_SPLITS = 64
_LEAST_BATCHES, _MOST_BATCHES = 2, 100  # of an evaluation, to judge its scale by


class PipelineWatch:
    """That of one module with weights."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._weight: weakref.ref[torch.Tensor] | None = None
        self._serial = history.yielded
        self._version, self._usual_change = -1, 0
        self._may_step = False  # a call has had gradients since the weight last changed
        self._judged: set[Any] = set()
        self._forget_the_training()

    def _forget_the_training(self, reloaded: Iterable[Split] = ()) -> None:
        """Until it trains again, a model may hold a checkpoint of that training, with its classes and its scale."""
        self._reloaded = list(reloaded)
        self._scored: set[Any] = set()
        self._evaluated = 0  # samples of the present evaluation
        self._ever: dict[Any, Split] = {}
        self._latest: dict[Any, Split] = {}  # trained on since the evaluation before the last
        self._has_evaluated = False
        self._training: dict[EpochFacts, Split] = {}
        self._evaluation: tuple[EpochFacts, Split | None] | None = None
        self._order = SameOrder()
        self._labels: tuple[EpochFacts, SortedLabels, int] | None = None
        self._peers: tuple[EpochFacts, ranks.Peers] | None = None

    def see(self, step: Step, module: nn.Module) -> None:
        trains = torch.is_grad_enabled()
        if (weight := self._weight() if self._weight else None) is None:
            weight = self._choose_a_weight(step)
        if weight is not None and (version := compat.version(weight)) != self._version:
            self._note_change(version, trains)
        self._may_step |= trains
        if step.yielded == self._serial or (trains and not module.training):
            return
        if step.yielded == self._serial + 1 and step.newest is not None:
            batches = [step.newest]
        else:  # other models may have run whole epochs since this one was last called
            batches = [each for each in history.since(self._serial) if _is_current(each)]
        self._serial = step.yielded
        for batch in batches:
            if trains:
                self._train(step, batch, is_alone=_facts(batch) is _facts(batches[0]) is _facts(batches[-1]))
        if not trains and batches and all(_facts(each) is _facts(batches[0]) for each in batches):
            self._evaluate(step, batches[0])

    def _choose_a_weight(self, step: Step) -> torch.Tensor | None:
        """The last one, since fine-tuning freezes the first."""
        weights = list(module.parameters()) if (module := step.module()) is not None else []
        if not weights or nn.parameter.is_lazy(weights[-1]):
            return None
        if self._weight is not None:  # the head has been replaced
            self._forget_the_training()
        self._weight, self._version = weakref.ref(weights[-1]), -1
        return weights[-1]

    def _note_change(self, version: int, trains: bool) -> None:
        """An optimizer changes a weight equally often at each step. Anything else is a reset, as for a new fold."""
        change, is_first, self._version = version - self._version, self._version < 0, version
        may_step, self._may_step = self._may_step, False
        if not may_step or 0 < self._usual_change < change:
            self._forget_the_training(self._ever.values() or self._reloaded)
        elif trains and not is_first and not self._usual_change:
            self._usual_change = change

    def _train(self, step: Step, batch: Batch, is_alone: bool) -> None:
        if (split := self._training.get(facts := _facts(batch))) is None:
            split = self._begin_training(step, batch, is_alone)
        if is_alone:
            _keep_inputs(split, step, batch)
        self._order.see(batch)
        if self._labels is not None and self._labels[0] is facts and self._labels[1].is_open:
            finding = self._labels[1].see(batch)
            if finding is not None and self._has_learnt_since(self._labels[2]):
                self._say([finding], batch)
        if self._peers is not None and self._peers[0] is facts:
            self._say(self._peers[1].see(batch), batch)

    def _has_learnt_since(self, version: int) -> bool:
        """False for an evaluation that merely lacks `no_grad`."""
        weight = self._weight() if self._weight else None
        return self._version != version or (weight is not None and weight.grad is not None)

    def _begin_training(self, step: Step, batch: Batch, is_alone: bool) -> Split:
        facts = _facts(batch)
        is_new = (signature := splits.signature_of(facts)) not in self._ever
        split = self._ever[signature] = Split(facts) if is_new else self._ever.pop(signature)
        if self._has_evaluated:
            self._latest, self._has_evaluated = {}, False
        self._latest[signature] = self._training[facts] = split
        for kept in (self._ever, self._latest, self._training):
            if len(kept) > _MOST_SPLITS:
                del kept[next(iter(kept))]
        self._say([self._order.begin(facts, batch)], batch)
        if is_new and is_alone:
            self._labels = facts, SortedLabels(facts, step), self._version
        if (is_alone or self._peers is None) and (wrapper := ranks.wrapper_of(step)) is not None:
            self._peers = facts, ranks.Peers(wrapper, facts, batch, step)
        return split

    def _evaluate(self, step: Step, batch: Batch) -> None:
        facts, ever = _facts(batch), list(self._ever.values()) or self._reloaded
        if self._evaluation is None or self._evaluation[0] is not facts:
            self._evaluation, self._evaluated = (facts, self._begin_evaluation(batch, ever)), 0
        if (split := self._evaluation[1]) is None or facts in self._training:
            return
        assert batch.samples is not None
        _keep_inputs(split, step, batch)
        self._evaluated += (size := batch.size or 1)
        total = draws(facts)
        is_last = self._evaluated + size > total if total else False
        if len(split.inputs) >= _LEAST_BATCHES or is_last:
            # Unshuffled data may begin with a quiet class. So where no transform explains it, all of it must differ.
            finding = splits.input_scale(split, ever)
            if not finding or finding.origin or is_last or not total or batch.samples.number >= _MOST_BATCHES:
                self._evaluation = facts, None
                self._say([finding], batch)

    def _begin_evaluation(self, batch: Batch, ever: list[Split]) -> Split | None:
        signature = splits.signature_of(facts := _facts(batch))
        is_held_out = bool(ever) and signature not in self._ever
        pair, self._has_evaluated = (signature, *self._latest), self._has_evaluated or is_held_out
        if not is_held_out or pair in self._judged:
            return None
        self._judged = {pair} if len(self._judged) > 1024 else self._judged | {pair}
        split = Split(facts)
        # What was scored before it joined the training is a pool, as in pseudo-labelling, and no held-out split.
        if self._latest and (data := signature[1:]) not in self._scored:
            self._scored = {data} if len(self._scored) > 1024 else self._scored | {data}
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


def _keep_inputs(split: Split, step: Step, batch: Batch) -> None:
    for sketch in step.sketches[:1]:
        if sketch.dtype.is_floating_point and sketch.values is not None and batch.size in sketch.shape[:2]:
            split.inputs.append(sketch)
