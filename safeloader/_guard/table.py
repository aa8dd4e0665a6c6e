"""The table of the guard's checks. A new check is one function and one row here.

`api.py` hands the table to the `Reporter`, from which each runner takes the rows of its scope.

axis:      `axis/tracker.py` calls the function with each `Op` that is given the batch, each `LayerCall`, and the
           `Output` of a tracked call. It returns a `Misread` or None, and the first misread in the order of this table
           is reported. The functions are in `axis/checks.py`.

step:      `step/failure.py` calls the function with a `Failure` when a training step has raised. It returns a `Finding`
           or None. The first finding goes with the exception, so a new row belongs above that of "step".

training, evaluation:
           `pipeline/watch.py` calls the function with an `EpochStart` at the first batch of each training epoch, or of
           each new evaluation. It returns None, a `PipelineFault`, or a `Watcher` that is then shown the epoch's
           batches. All of these are in `pipeline/epochs.py`.

dropped-samples:
           `pipeline/watch.py` calls the function with the `Batching` of an evaluation that `drop_last` has cut short.
           It returns a `PipelineFault`.
"""

from __future__ import annotations

from .._core.checks import NOT_CHECKED, Check
from .axis import checks as axis
from .pipeline import evaluation, training, unscored
from .samples.spikes import loss_spike
from .shifted_labels import labels_shifted
from .step import causes, nonfinite

TABLE = (
    # The batch axis.
    Check(
        "batch-as-channels",
        "error",
        "axis",
        axis.batch_as_channels,
        "A convolution takes the batch as channels, or slides its kernel across it.",
    ),
    Check("batch-as-time", "error", "axis", axis.batch_as_time, "An RNN or attention takes the batch as time."),
    Check(
        "batch-as-features",
        "error",
        "axis",
        axis.batch_as_features,
        "A learned matrix combines the values of several samples.",
    ),
    Check(
        "loss-broadcast", "error", "axis", axis.loss_broadcast, "A loss compares every prediction with every target."
    ),
    Check(
        "mispaired-rows",
        "warning",
        "axis",
        axis.mispaired_rows,
        "Two tensors hold several rows for each sample, in different orders.",
    ),
    Check("softmax-over-batch", "warning", "axis", axis.softmax_over_batch, "A softmax normalises across samples."),
    Check("one-sample-output", "warning", "axis", axis.one_sample_output, "The model's output comes from one sample."),
    # A training step that fails.
    Check(
        "out-of-range",
        "error",
        "step",
        causes.out_of_range,
        "A label or an index is outside what a loss or a table takes.",
    ),
    Check("step", "error", "step", causes.failing_step, "A guarded model's training step raises any other exception."),
    Check(
        "non-finite-step",
        "warning",
        "event",
        nonfinite.non_finite_step,
        "NaN or infinity reaches the loss or a gradient.",
    ),
    # A training step that stands out, under `track_samples=True`.
    Check(
        "loss-spike",
        "warning",
        "event",
        loss_spike,
        "Under `track_samples=True`, a step's loss or gradient is far above the run's recent ones.",
    ),
    # The labels of a language model.
    Check(
        "labels-shifted",
        "warning",
        "event",
        labels_shifted,
        "A causal model of transformers is given labels that are shifted already.",
    ),
    # Splits, epochs and ranks.
    Check(
        "split-overlap",
        "warning",
        "evaluation",
        evaluation.split_overlap,
        "An evaluation split overlaps the training split.",
    ),
    Check(
        "class-mismatch",
        "warning",
        "evaluation",
        evaluation.class_mismatch,
        "Training and evaluation number the same classes differently.",
    ),
    Check(
        "input-scale",
        "warning",
        "evaluation",
        evaluation.InputScale,
        "The model's inputs are scaled otherwise in evaluation than in training.",
    ),
    Check(
        "unscored-samples",
        "warning",
        "dropped-samples",
        unscored.dropped_samples,
        "`drop_last` leaves over 1% of an evaluation's samples out.",
    ),
    Check(
        "same-order", "warning", "training", training.same_order, "A training `DistributedSampler` repeats its order."
    ),
    Check(
        "sorted-labels",
        "warning",
        "training",
        training.sorted_labels,
        "A model trains on unshuffled data that is sorted by class.",
    ),
    Check(
        "duplicate-ranks",
        "warning",
        "training",
        training.DuplicateRanks,
        "Data-parallel ranks train on the same samples.",
    ),
    Check(
        "uneven-ranks",
        "warning",
        "training",
        training.UnevenRanks,
        "Data-parallel ranks have different numbers of batches.",
    ),
    NOT_CHECKED,
)
