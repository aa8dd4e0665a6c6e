"""What one training step has shown, as plain values on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..._core.history import Batch

Floats = npt.NDArray[np.float64]


class ScoredStep(NamedTuple):
    """One call of the model in training mode, after a backward pass through it has reached the weights.

    The gradients carry the loss's scale and its division by the batch. They are not finite where a scaler overflows.
    """

    batch: Batch | None  # None if the call's batch is not known
    entries: Sequence[int | None]  # for each row its sample's place in `batch`, or None where that is not proven
    # For each row, the norm of the gradient at the model's output. For tokens and pixels it is the root mean square
    # over those that the loss counts. It is None if the gradient has not come, or its rows cannot be told apart.
    norms: Floats | None
    positions: int = 0  # how many rows, tokens or pixels the loss has counted. A mean divides each gradient by it.
    loss: float | None = None  # where a guarded module has returned it
    scale: float | None = None  # the gradient that came into that loss: a scaler's factor over the accumulated steps
    # Under class weights or in batches of one, for cross-entropy: like `norms`, but of 1 less the label's probability.
    errors: Floats | None = None
