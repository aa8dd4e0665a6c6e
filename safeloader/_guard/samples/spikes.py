"""`loss-spike`: a training step whose loss, or else whose gradient, is far above the run's recent ones.

`baseline.py` says which value is a spike, and `standout.py` which sample is behind it. This file follows each loader's
steps, tells a spike from a change in the loop, and words the warning.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from ..._core.findings import Finding, amend, names_a_sample, with_detail
from ..._core.history import Batch, LoaderFacts
from ..._core.journal import SHOWN
from ..._core.text import brief
from ..reporter import Reporter
from ..step.naming import about
from .baseline import FIRST_STEPS, RECENT_STEPS, Baseline
from .scored import ScoredStep
from .standout import Standout, find_standout

CHECK = "loss-spike"

_LOSS = "loss"
_GRADIENT = "gradient at the model's output"

# What cross-entropy gives for one sample that a confident model gets wrong. Its gradient is at most the root of 2.
_ORDINARY_LOSS = 30.0
_ORDINARY_GRADIENT = 1.5

_BEYOND_THE_LOOP = 1000  # times the noise; no uneven accumulation or new weight of the loss is taken to rise so far
_STEPS_TO_RECOVER = 10  # a spike may throw the weights off, and the batches that follow are not at fault for that
_MOST_SET_ASIDE = 2


class Spike(NamedTuple):
    """A step that is far above its baseline."""

    batch: Batch
    quantity: str
    value: float
    level: float
    highest: float
    standout: Standout | None
    follows_a_jump: bool  # so the weights may be at fault, and not the batch


class SpikeWatch:
    """Is shown each training step of one guard, and warns of the spikes."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # Each loader has its own series, since two tasks may differ in scale by any factor.
        self._series: weakref.WeakKeyDictionary[LoaderFacts, dict[str, _Series]] = weakref.WeakKeyDictionary()
        self._has_signed_loss = False
        self._reported = 0

    def see(self, step: ScoredStep) -> None:
        """Judge a step. Under `enforce=`, a spike raises `SafeLoaderError`."""
        batch = step.batch
        if CHECK in self._reporter.options.ignore or batch is None or batch.samples is None:
            return
        if step.loss is not None and step.loss < 0:
            self._has_signed_loss = True  # Its ratios mean nothing, as those of a critic or a log-likelihood.

        if step.loss is not None and not self._has_signed_loss:
            quantity = _LOSS
            value = step.loss
            is_ordinary = value * batch.sample_count <= _ORDINARY_LOSS
        elif step.norms is not None and step.norms.size:
            quantity = _GRADIENT
            value = float(step.norms.max()) * step.positions  # This undoes a mean, so a short batch is like the others.
            is_ordinary = value <= _ORDINARY_GRADIENT
        else:
            return
        if not math.isfinite(value):  # It is a scaler's overflow, or a matter for `non-finite-step`.
            return

        of_loader = self._series.setdefault(batch.samples.loader, {})
        if quantity not in of_loader:
            of_loader[quantity] = _Series(quantity)
        spike = of_loader[quantity].see(step, batch, value, is_ordinary)
        if spike is not None:
            self._report(loss_spike(spike))

    def _report(self, finding: Finding) -> None:
        """Warn of the first few spikes, and only record the others. A sample or a batch is reported once."""
        journal = self._reporter.journal
        options = self._reporter.options
        if CHECK in options.enforce:
            journal.warn_once(finding, options, key=object())  # It raises, also for a sample that has done so before.
            return
        if not journal.add_if_absent((CHECK, _subject(finding))):
            return
        self._reported += 1
        if self._reported > SHOWN:
            journal.record([finding], options)
            return
        if self._reported == SHOWN:
            finding = amend(finding, help=(*finding.help, "further spikes are not shown; see the guard's findings"))
        journal.warn_once(finding, options, key=(CHECK, self._reported))


def _subject(finding: Finding) -> Hashable:
    """Return a value that is equal for two spikes of the same sample, or of the same batch."""
    if names_a_sample(finding):
        return repr(finding.index), finding.position, finding.worker
    if finding.batch_indices:
        return hash(repr(finding.batch_indices))
    return finding.batch


class _Series:
    """The steps of one loader, as one quantity shows them."""

    def __init__(self, quantity: str) -> None:
        self._quantity = quantity
        self._baseline = Baseline(is_gradient=quantity == _GRADIENT)
        self._pending: Spike | None = None  # the last step, if only this one can tell whether it was a spike
        self._steps_to_recover = 0
        self._set_aside: set[str] = set()  # the samples that stood out in the first steps

    def see(self, step: ScoredStep, batch: Batch, value: float, is_ordinary: bool) -> Spike | None:
        """Return the spike that this step is, or that it shows the step before to have been."""
        baseline = self._baseline
        confirmed = self._settle_pending(batch, value)
        if self._steps_to_recover:
            self._steps_to_recover -= 1
            baseline.add(value)
            return confirmed
        if baseline.count < FIRST_STEPS and self._sets_aside(step, batch, value):
            return None
        if is_ordinary or not baseline.is_spike(value):
            baseline.add(value)
            return None

        standout = None
        if not baseline.has_just_jumped:
            standout = find_standout(step, batch)
        spike = Spike(
            batch, self._quantity, value, baseline.level, baseline.highest, standout, baseline.has_just_jumped
        )
        if standout is None and baseline.rise(value) < _BEYOND_THE_LOOP * baseline.noise:
            self._pending = spike
            return None
        self._steps_to_recover = _STEPS_TO_RECOVER
        return spike

    def _settle_pending(self, batch: Batch, value: float) -> Spike | None:
        """Return the pending step if this one, of the same epoch, has left its height.

        The loop may scale a whole batch. A new weight of the loss lasts, and so does the greater share that each batch
        has in a short last group of accumulated steps, until the epoch ends.
        """
        pending = self._pending
        if pending is None:
            return None
        self._pending = None
        halfway = math.sqrt(self._baseline.rise(pending.value))
        lowest = min(pending.value / halfway, self._baseline.highest)
        has_stayed = lowest < value < pending.value * halfway
        if has_stayed or batch.known_samples.epoch != pending.batch.known_samples.epoch:
            self._baseline.add(pending.value)
            return None
        self._steps_to_recover = _STEPS_TO_RECOVER
        return pending

    def _sets_aside(self, step: ScoredStep, batch: Batch, value: float) -> bool:
        """Return True to keep one of the first steps out of the baseline, because one sample has made it so high.

        Or else that sample would be usual in every later epoch. Where more than a few stand out, they are usual.
        """
        keys = batch.known_samples.keys
        if not keys or value <= 2 * self._baseline.highest:
            return False
        standout = find_standout(step, batch)
        if standout is None or standout.entry is None:
            return False
        sample = brief(keys[standout.entry])
        if len(self._set_aside) < _MOST_SET_ASIDE:
            self._set_aside.add(sample)
        return sample in self._set_aside


def loss_spike(spike: Spike) -> Finding:
    """Return the finding of a spike."""
    figures = f"{spike.value:.3g}, from a median of {spike.level:.3g} over the last {RECENT_STEPS} steps"
    effect = f"makes the {spike.quantity} spike to {figures}"
    finding = Finding(
        CHECK,
        f"this batch {effect}",
        "warning",
        action="delivered",
        details=(f"the highest before, other spikes aside, was {spike.highest:.3g}",),
    )
    if spike.follows_a_jump:
        problem = f"the {spike.quantity} has risen over several steps to {figures}"
        detail = f"it was {spike.highest:.3g} in the step before, so this batch need not be at fault"
        advice = "lower the learning rate, warm it up, or clip the gradients; or look at the batches before this one"
        return about(amend(finding, problem=problem, details=(detail,), help=(advice,)), spike.batch)

    standout = spike.standout
    if standout is not None and standout.entry is not None:
        advice = "look at its target and its input for a fill value, a wrong unit or a missing normalisation"
        finding = amend(finding, problem=effect, field=standout.field, help=(advice,))
        return about(with_detail(finding, standout.fact), spike.batch, [standout.entry])

    advice = "look at the samples of this batch; if they are right, lower the learning rate or clip the gradients"
    finding = amend(finding, help=(advice,))
    if spike.batch.sample_count == 1:
        return about(amend(finding, problem=effect), spike.batch, [0])
    detail = "no one sample stands out"
    if standout is not None:
        detail = "one row stands out, but the model's input does not show which sample it is"
    return about(with_detail(finding, detail), spike.batch)
