"""Which loader each call of a model is on, and whether it trains or evaluates. It runs the checks of those scopes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from torch import Tensor, is_grad_enabled, nn

from ..._core import history
from ..._core.checks import Check
from ..._core.findings import Finding
from ..._core.history import Batch, EpochFacts
from .. import compat
from ..modules import weights_of
from ..reporter import Reporter
from ..step.record import Step
from .epochs import Epoch, EpochStart, PipelineFault, Split, Training, Watcher, signature_of
from .inputs import KEPT_BATCHES
from .peers import Peers, data_parallel_wrapper
from .unscored import UnscoredSamples

_MOST_SPLITS = 64
_MOST_KNOWN = 1024


class _LastWeight:
    """Follows the last weight of a model, to tell an optimizer's step from a reset. Fine-tuning freezes the first."""

    def __init__(self) -> None:
        self._weight: Callable[[], Tensor | None] = history.NOTHING
        self.version = -1
        self._usual_change = 0
        self._may_step = False  # a call has had gradients since the weight last changed

    def follow(self, step: Step, trains: bool) -> Literal["reset", "replaced"] | None:
        """Return what has happened to the weight since the last call, if it is more than an optimizer's step."""
        event: Literal["reset", "replaced"] | None = None
        weight = self._weight()
        if weight is None:
            had_one = self._weight is not history.NOTHING
            weight = self._choose(step)
            if weight is not None and had_one:
                event = "replaced"
        if weight is not None:
            version = compat.version(weight)
            if version != self.version and self._is_a_reset(version, trains) and event is None:
                event = "reset"
        self._may_step |= trains
        return event

    def _choose(self, step: Step) -> Tensor | None:
        module = step.module()
        if module is None:
            return None
        weights = list(weights_of(module))
        if not weights or nn.parameter.is_lazy(weights[-1]):
            return None
        self._weight = weakref.ref(weights[-1])
        self.version = -1
        return weights[-1]

    def _is_a_reset(self, version: int, trains: bool) -> bool:
        """Note a new version. An optimizer changes a weight equally often at each step, and all else is a reset."""
        change = version - self.version
        is_reset = not self._may_step or 0 < self._usual_change < change
        if not self._usual_change and not is_reset and trains and self.version >= 0:
            self._usual_change = change
        self.version = version
        self._may_step = False
        return is_reset

    def has_learnt_since(self, version: int) -> bool:
        """Return True if the weight has changed since it had this version, or has a gradient."""
        if self.version != version:
            return True
        weight = self._weight()
        return weight is not None and weight.grad is not None


class PipelineWatch:
    """Follows the epochs of one module with weights, and shows them to the checks."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._training_checks = reporter.checks_of("training")
        self._evaluation_checks = reporter.checks_of("evaluation")
        self._dropped_samples_checks = reporter.checks_of("dropped-samples")
        self._unscored = UnscoredSamples()
        self._weight = _LastWeight()
        self._serial = history.yielded  # of the last batch that a call has been counted for
        self._judged: set[Hashable] = set()  # each evaluation that was checked, with the training before it
        self._start_afresh(Training())

    def _start_afresh(self, training: Training) -> None:
        self._training = training
        self._has_evaluated = False  # since the last training epoch began
        self._scored: set[Hashable] = set()  # the data of each evaluation of this training
        self._evaluation_facts: EpochFacts | None = None
        self._evaluation: Epoch | None = None  # the epoch of those facts, if it is checked
        self._compared: Epoch | None = None  # with the next rank
        self._waiting: tuple[Epoch, Batch] | None = None  # a batch that a watcher is to be shown again

    def see(self, step: Step, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        """Take note of an outermost call, whose inputs are `tensors`."""
        if self._waiting is not None:
            self._show(*self._waiting, only_to_waiting=True)
        trains = is_grad_enabled()
        event = self._weight.follow(step, trains)
        if event is not None:
            self._forget_the_training(event)
        if not module.training and step.newest is not None:
            self._look_for_dropped_samples(step.newest)

        if step.yielded == self._serial:
            if not trains and step.newest is not None and tensors:
                self._evaluate_again(step.newest, tensors[0])
            return
        if trains and not module.training:
            return
        last_serial = self._serial
        self._serial = step.yielded
        if step.yielded == last_serial + 1 and step.newest is not None:
            batches = [step.newest]
            is_alone = True
        else:  # other models may have run whole epochs since this one was last called
            batches = [batch for batch in history.since(last_serial) if _is_of_a_running_epoch(batch)]
            is_alone = len({batch.known_samples.of_epoch for batch in batches}) == 1

        first_input = tensors[0] if tensors and is_alone else None
        if trains:
            for batch in batches:
                self._train(step, batch, is_alone, first_input)
        elif is_alone:
            self._evaluate(step, batches[0], first_input)

    def _forget_the_training(self, event: Literal["reset", "replaced"]) -> None:
        """Begin a new training. A reset may have loaded a checkpoint of the old one, which a new head cannot have."""
        if event == "reset":
            self._start_afresh(Training(self._training.all_splits()))
        else:
            self._start_afresh(Training())

    # Training

    def _train(self, step: Step, batch: Batch, is_alone: bool, first_input: Tensor | None) -> None:
        assert batch.samples is not None
        epoch = self._training.epochs.get(batch.samples.of_epoch)
        if epoch is None:
            epoch = self._begin_training(step, batch, is_alone)
        is_sampled = epoch.batches < KEPT_BATCHES or epoch.batches.bit_count() == 1  # the first few, then 16, 32, ...
        if is_sampled and first_input is not None:
            epoch.split.inputs.add(first_input, batch, trains=True)
        epoch.seen += batch.size or 1
        epoch.batches += 1
        if epoch.watchers:
            self._show(epoch, batch)

    def _begin_training(self, step: Step, batch: Batch, is_alone: bool) -> Epoch:
        """Add the epoch that begins with this batch to the training, and start its checks."""
        facts = batch.known_samples.of_epoch
        signature = signature_of(facts)
        training = self._training
        split = training.splits.pop(signature, None)  # to come last, as the one that is forgotten last
        is_new = split is None
        if split is None:
            split = Split(facts, training.splits.values())
        epoch = Epoch(facts, split)
        self._unscored.note_training(facts)

        if self._has_evaluated:
            training.latest = {}
            self._has_evaluated = False
        training.splits[signature] = split
        training.latest[signature] = split
        training.epochs[facts] = epoch
        _drop_the_oldest_if_full(training.splits)
        _drop_the_oldest_if_full(training.latest)
        _drop_the_oldest_if_full(training.epochs)

        if is_alone or self._compared is None:
            self._compare_with_the_next_rank(epoch, batch, step)
        self._start_checks(self._training_checks, epoch, batch, step, is_new, is_alone)
        return epoch

    def _compare_with_the_next_rank(self, epoch: Epoch, batch: Batch, step: Step) -> None:
        """Make this the one epoch that is compared, if the model is data-parallel."""
        wrapper = data_parallel_wrapper(step)
        if wrapper is None:
            return
        if self._compared is not None:
            self._compared.peers = None
        epoch.peers = Peers(wrapper, batch, step)
        self._compared = epoch

    # Evaluation

    def _evaluate(self, step: Step, batch: Batch, first_input: Tensor | None) -> None:
        facts = batch.known_samples.of_epoch
        if facts is not self._evaluation_facts:
            self._begin_evaluation(step, batch)
        epoch = self._evaluation
        if epoch is None or not epoch.watchers or facts in self._training.epochs:
            return
        epoch.seen += batch.sample_count
        epoch.batches += 1
        if first_input is not None and not epoch.repeats_calls:
            epoch.split.inputs.add(first_input, batch, trains=False)
        self._waiting = None
        self._show(epoch, batch)

    def _evaluate_again(self, batch: Batch, first_input: Tensor) -> None:
        """Keep the input of a further call on a batch. The last counts, as a generative model begins with noise."""
        epoch = self._evaluation
        if epoch is None or not epoch.watchers or not epoch.batches:
            return
        if epoch.facts is batch.known_samples.of_epoch:
            epoch.repeats_calls = True
            epoch.split.inputs.add(first_input, batch, trains=False)

    def _begin_evaluation(self, step: Step, batch: Batch) -> None:
        """Start the checks of an evaluation, if its loader is held out and was not checked after this training."""
        facts = batch.known_samples.of_epoch
        self._evaluation_facts = facts
        self._evaluation = None
        signature = signature_of(facts)
        training = self._training
        if not training.all_splits() or signature in training.splits:
            return
        self._has_evaluated = True
        if not _add_if_absent((signature, hash(tuple(training.latest))), self._judged):
            return
        self._evaluation = Epoch(facts, Split(facts))
        is_new = bool(training.latest) and _add_if_absent(signature.data, self._scored)
        self._start_checks(self._evaluation_checks, self._evaluation, batch, step, is_new, is_alone=True)

    def _look_for_dropped_samples(self, batch: Batch) -> None:
        """Show a call in eval mode to the check of `drop_last`, which needs no training before it."""
        batching = self._unscored.see(batch, self._weight.version)
        if batching is None:
            return
        for check in self._dropped_samples_checks:
            self._report(check, check.function(batching), batch)

    # Running the checks

    def _start_checks(
        self, checks: Sequence[Check], epoch: Epoch, batch: Batch, step: Step, is_new: bool, is_alone: bool
    ) -> None:
        """Tell each check that an epoch begins. Report the faults that they return, and keep the watchers."""
        has_learnt = functools.partial(self._weight.has_learnt_since, self._weight.version)
        start = EpochStart(epoch, batch, step, self._training, is_new, is_alone, has_learnt)
        for check in checks:
            answer: PipelineFault | Watcher | None = check.function(start)
            if isinstance(answer, PipelineFault):
                self._report(check, answer, batch)
            elif answer is not None and not answer.is_done:
                epoch.watchers.append((check, answer))

    def _show(self, epoch: Epoch, batch: Batch, only_to_waiting: bool = False) -> None:
        """Show a batch to the epoch's watchers, and report their faults."""
        if only_to_waiting:
            self._waiting = None
        elif epoch.peers is not None:
            epoch.peers.look()
        for check, watcher in epoch.watchers:
            if only_to_waiting and not watcher.is_waiting:
                continue
            fault = watcher.see(epoch, batch)
            if watcher.is_done:
                epoch.watchers = [pair for pair in epoch.watchers if pair[1] is not watcher]
            elif watcher.is_waiting:
                self._waiting = (epoch, batch)
            if fault is not None:
                self._report(check, fault, batch)

    def _report(self, check: Check, fault: PipelineFault, batch: Batch) -> None:
        finding = Finding(
            check.id,
            fault.problem,
            check.level,
            field=fault.field,
            origin=fault.origin,
            epoch=batch.known_samples.epoch,
            action="delivered",
            details=fault.details,
            help=(fault.advice, f'if this is meant, pass ignore="{check.id}" to guard'),
        )
        self._reporter.journal.warn_once(finding, self._reporter.options, key=check.id)


def _is_of_a_running_epoch(batch: Batch) -> bool:
    """Return True if the batch is of the newest batch's epoch, or of one that its loader is still in."""
    samples = batch.known_samples
    newest = history.newest()
    if newest is not None and newest.samples is not None and samples.of_epoch is newest.samples.of_epoch:
        return True
    return samples.of_epoch is samples.loader.epoch and samples.loader.is_live()


def _drop_the_oldest_if_full(kept: dict[Any, Any]) -> None:
    if len(kept) > _MOST_SPLITS:
        oldest = next(iter(kept))
        del kept[oldest]


def _add_if_absent(key: Hashable, known: set[Hashable]) -> bool:
    """Add `key` to `known`. Return True if it was not there."""
    if key in known:
        return False
    if len(known) > _MOST_KNOWN:
        known.clear()
    known.add(key)
    return True
