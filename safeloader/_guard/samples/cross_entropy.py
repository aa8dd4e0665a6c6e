"""The errors behind a cross-entropy's gradient, for where the gradient's size alone would mislead.

At each position the gradient is `weight * (probabilities - one_hot(label))`. Class weights would make every sample of a
rare class look hard. And with one text in a batch, the weight depends on its length in a way that is not known. But the
label is where the gradient is least, and the logits give its probability. The error is 1 less that probability.

No such loss is assumed: each step is tested for that form, and after one that lacks it the errors are never used.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_MOST_LOGITS = 2**27  # more are not kept until the backward pass
_CLEAR_ERROR = 0.1  # a smaller one is too coarse in bfloat16 to give the weight
_TOLERANCE = 0.1
_STEPS_TO_SETTLE = 16


def errors_of(gradient: Tensor, logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the error at each position, and the flags for `LossForm.note`. Nothing here waits for a device."""
    least, labels = gradient.min(axis, keepdim=True)
    at_the_label = -least.squeeze(axis).float()
    errors = 1 - logits.softmax(axis).gather(axis, labels).squeeze(axis).float()
    errors = torch.where(at_the_label > 0, errors, 0)

    is_clear = errors > _CLEAR_ERROR
    weights = at_the_label / errors
    classes = labels.flatten()
    lowest = weights.new_full((gradient.shape[axis],), math.inf)
    lowest.scatter_reduce_(0, classes, torch.where(is_clear, weights, math.inf).flatten(), "amin")
    highest = torch.zeros_like(lowest)
    highest.scatter_reduce_(0, classes, torch.where(is_clear, weights, 0).flatten(), "amax")

    has_a_remainder = gradient.sum(axis, dtype=torch.float32).abs() > _TOLERANCE * at_the_label
    is_another_loss = (has_a_remainder & is_clear).any() | (highest > (1 + _TOLERANCE) * lowest).any()
    has_weights = highest.max() > (1 + _TOLERANCE) * lowest.min()
    clear = is_clear.sum()
    is_confirmed = (clear > (highest > 0).sum()) | ((clear > 1) & ~has_weights)
    return errors, torch.stack([is_another_loss, is_confirmed, has_weights])


class LossForm:
    """What the steps so far have shown of a model's loss, and so whether its errors are needed and can be trusted."""

    def __init__(self) -> None:
        self._is_another_loss = False
        self._confirming_steps = 0
        self._needs_errors = False

    def wants(self, logits: Tensor) -> bool:
        """Return True if these logits should be kept for `errors_of`. In most runs that ends after a few steps."""
        if self._is_another_loss or not logits.is_floating_point() or logits.numel() > _MOST_LOGITS:
            return False
        return self._needs_errors or self._confirming_steps < _STEPS_TO_SETTLE

    def note(self, flags: Tensor, rows: int) -> bool:
        """Take note of a finite step's flags, which are on the CPU. Return True if its errors are to be used."""
        is_another_loss, is_confirmed, has_weights = flags.tolist()
        self._is_another_loss |= is_another_loss
        self._confirming_steps += is_confirmed
        self._needs_errors |= has_weights or rows == 1
        return self._needs_errors and self._confirming_steps > 0 and not self._is_another_loss
