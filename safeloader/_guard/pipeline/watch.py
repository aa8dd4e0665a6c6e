"""Which loader each call of a model is on, and whether it trains or evaluates. The checks start from here."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import is_grad_enabled, nn

from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.history import Batch, EpochFacts
from .. import compat
from ..reporter import Reporter
from ..step.record import Step
from ..weights import weights_of
from . import ranks, scale, splits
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
    batches = 0
    repeats_calls = False  # the model is called several times for each batch

    def count(self, batch: Batch) -> None:
        self.seen += batch.size or 1
        self.batches += 1

    def sample(self, batch: Batch, first_input: torch.Tensor | None, trains: bool) -> None:
        """Keep some values of the input that the model was given for a batch."""
        if self.split is not None and first_input is not None:
            self.split.inputs.add(first_input, batch, trains)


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
        self._unjudged: tuple[_Epoch, Batch] | None = None  # an evaluation whose values are still on their way
        self._order = SameOrder()
        self._compared: _Epoch | None = None  # with the other ranks

    def see(self, step: Step, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        """Take note of an outermost call, whose inputs are `tensors`."""
        if self._unjudged is not None:
            self._judge_the_scale(*self._unjudged)
        trains = is_grad_enabled()
        self._follow_the_weight(step, trains)
        if step.yielded == self._serial:
            if not trains and step.newest is not None and tensors:
                self._evaluate_again(step.newest, tensors[0])
            return
        if trains and not module.training:
            return
        serial, self._serial = self._serial, step.yielded
        if step.yielded == serial + 1 and step.newest is not None:
            batches, is_alone = [step.newest], True
        else:  # other models may have run whole epochs since this one was last called
            batches = [each for each in history.since(serial) if _is_current(each)]
            is_alone = len(set(map(_facts, batches))) == 1
        first_input = tensors[0] if tensors and is_alone else None
        if trains:
            for batch in batches:
                self._train(step, batch, is_alone, first_input)
        elif is_alone:
            self._evaluate(batches[0], first_input)

    def _follow_the_weight(self, step: Step, trains: bool) -> None:
        weight = self._weight()
        if weight is None:
            weight = self._choose_a_weight(step)
        if weight is not None:
            version = compat.version(weight)
            if version != self._version:
                self._note_change(version, trains)
        self._may_step |= trains

    def _choose_a_weight(self, step: Step) -> torch.Tensor | None:
        """Return the last one, since fine-tuning freezes the first."""
        module = step.module()
        weights = [] if module is None else list(weights_of(module))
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

    def _train(self, step: Step, batch: Batch, is_alone: bool, first_input: torch.Tensor | None) -> None:
        assert batch.samples is not None
        epoch = self._training.get(batch.samples.of_epoch) or self._begin_training(step, batch, is_alone)
        if epoch.batches < scale.KEPT_BATCHES or epoch.batches.bit_count() == 1:
            epoch.sample(batch, first_input, trains=True)
        epoch.count(batch)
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
        facts = _facts(batch)
        epoch, signature = _Epoch(facts), splits.signature_of(facts)
        is_new = signature not in self._ever
        epoch.split = Split(facts, self._ever.values()) if is_new else self._ever.pop(signature)
        self._ever[signature] = epoch.split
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

    def _evaluate(self, batch: Batch, first_input: torch.Tensor | None) -> None:
        epoch, facts = self._evaluation, _facts(batch)
        if epoch is None or epoch.facts is not facts:
            epoch = self._evaluation = _Epoch(facts)
            epoch.split = self._begin_evaluation(batch)
        if epoch.split is None or facts in self._training:
            return
        epoch.count(batch)
        if not epoch.repeats_calls:
            epoch.sample(batch, first_input, trains=False)
        self._judge_the_scale(epoch, batch)

    def _evaluate_again(self, batch: Batch, first_input: torch.Tensor) -> None:
        """A model that generates begins with wide noise. So of several calls for one batch, the last is judged."""
        epoch = self._evaluation
        if epoch is not None and epoch.split is not None and epoch.batches and epoch.facts is _facts(batch):
            epoch.repeats_calls = True
            epoch.sample(batch, first_input, trains=False)

    def _judge_the_scale(self, epoch: _Epoch, batch: Batch) -> None:
        """Compare the inputs of an evaluation, up to this batch, with those of the training. It never waits."""
        assert batch.samples is not None and epoch.split is not None
        self._unjudged = None
        inputs = epoch.split.inputs
        is_last = epoch.is_over(batch.size or 1)
        needed = min(_LEAST_BATCHES, len(inputs.given)) if is_last else _LEAST_BATCHES
        if len(inputs.given.arrived()) < needed:
            # Between the repeated calls for a batch its values are not final, so those wait for the next batch.
            if len(inputs.given) >= needed and not epoch.repeats_calls:
                self._unjudged = epoch, batch
            return
        finding = scale.input_scale(inputs, (split.inputs for split in self._trained_on()))
        # Unshuffled data may begin with a quiet class. So where no transform explains it, all of it must differ.
        has_seen_enough = is_last or not epoch.total or batch.samples.number >= _MOST_BATCHES
        if finding is None or finding.origin or has_seen_enough:
            epoch.split = None
            self._say([finding], batch)

    def _begin_evaluation(self, batch: Batch) -> Split | None:
        facts = _facts(batch)
        signature, ever = splits.signature_of(facts), self._trained_on()
        is_held_out = bool(ever) and signature not in self._ever
        self._has_evaluated |= is_held_out
        if not is_held_out or not _add_if_absent((signature, hash(tuple(self._latest))), self._judged):
            return None
        split = Split(facts, ())
        # What was scored before it joined the training is a pool, as in pseudo-labelling, and no held-out split.
        if self._latest and _add_if_absent(signature.data, self._scored):
            self._say([splits.overlap(split, facts, list(self._latest.values()), ever)], batch)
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
    assert batch.samples is not None
    loader = batch.samples.loader
    return loader.epoch is _facts(batch) and loader.is_live()


def _add_if_absent(key: Any, known: set[Any]) -> bool:
    """Add `key` to `known`. Return True if it was not there."""
    if key in known:
        return False
    if len(known) > _MOST_KNOWN:
        known.clear()
    known.add(key)
    return True
