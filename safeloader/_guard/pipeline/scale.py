"""`input-scale`: the size of the values that a model is given in evaluation, against those that it trained on."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.findings import Finding
from ..._core.history import Batch
from ..._core.sketch import sketch_of
from .. import compat
from ..axis.copies import as_table, is_rescaled

KEPT_BATCHES = 8
_VALUES_PER_BATCH, _LEAST_VALUES = 4096, 64
_MOST_STEPS = 256
_SCALING = ("Normaliz", "ToTensor", "ToDtype", "ConvertImageDtype", "ScaleIntensity", "ToFloat")
_ALIKE = 1.3  # two loops scale alike if their factors differ by less


class Scale(NamedTuple):
    mean: float
    spread: float
    low: float
    high: float
    negative: float  # the share that is well below 0

    def __str__(self) -> str:
        return f"mean {self.mean:.3g} and spread {self.spread:.3g}"


class _Values:
    """Some values from each of the last few batches. Those from a device count once they have reached the CPU."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, Callable[[], bool]]] = {}  # by the batch's serial number

    def __len__(self) -> int:
        return len(self._copies)

    def put(self, batch: Batch, values: torch.Tensor) -> None:
        """Keep `values` for this batch, in place of any earlier ones. Nothing else may change them."""
        if compat.is_asynchronous(values):
            self._copies[batch.serial] = compat.send_to_cpu(values)
        else:
            self._copies[batch.serial] = values, lambda: True
        if len(self._copies) > KEPT_BATCHES:
            del self._copies[next(iter(self._copies))]

    def arrived(self) -> dict[int, torch.Tensor]:
        return {serial: values for serial, (values, has_arrived) in self._copies.items() if has_arrived()}

    def scale(self) -> Scale | None:
        """Return None if the values are too few, or all the same."""
        arrays = [each.double().numpy().ravel() for each in self.arrived().values()]
        values = np.concatenate([np.empty(0), *arrays])
        values = values[np.isfinite(values)]
        if len(values) < _LEAST_VALUES:
            return None
        # A few wild values are a sample's fault, and no matter of scale.
        low, high = np.quantile(values, [0.005, 0.995])
        if low == high:
            return None
        values = values.clip(low, high)
        with np.errstate(all="ignore"):
            return Scale(values.mean(), values.std(), low, high, (values < -0.3).mean())


class Inputs:
    """What a model has been given from one loader, after all that the loop has done to it."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.transforms = _scaling_transforms(datasets[0]) if len(datasets) == 1 else None
        self.rank: int | None = None
        self.given = _Values()
        # The same places of each batch, as the loader yielded it and as the model got it.
        self._before_loop, self._after_loop = _Values(), _Values()
        self._keeps_the_shape = True  # and the layout, so that those places are the same

    def add(self, tensor: torch.Tensor, batch: Batch, trains: bool) -> None:
        """Keep some values of the model's first input, if it is a batch of floats. A batch's last call counts."""
        if not tensor.is_floating_point() or not tensor.numel() or not compat.is_readable(tensor):
            return
        if batch.size not in tensor.shape[:2] or self.rank not in (None, tensor.dim()):
            return
        self.rank = tensor.dim()
        tensor = compat.plain(tensor)
        if not trains or self.transforms is not None:
            self._note_the_loop(tensor, batch)
        self.given.put(batch, _even_sample(tensor))  # last, so that the others have arrived once it has

    def _note_the_loop(self, tensor: torch.Tensor, batch: Batch) -> None:
        fields = [each for each in batch.fields if len(each.shape) == self.rank or each.shape.numel() == tensor.numel()]
        alike = [each for each in fields if each.shape == tensor.shape and each.strides == tensor.stride()]
        field = next(iter(alike + fields), None)
        self._keeps_the_shape &= len(alike) == 1
        if field is None or field.sketch is None or field.sketch.values is None:
            return
        given = sketch_of(tensor).values
        self._before_loop.put(batch, field.sketch.values)
        self._after_loop.put(batch, _even_sample(tensor) if given is None else given)

    def are_made_up(self) -> bool:
        """Return True if the inputs have the shape of the loader's batches and none of their values, as noise has."""
        before, after = self._before_loop.arrived(), self._after_loop.arrived()
        serials = [serial for serial in after if serial in before and before[serial].shape == after[serial].shape]
        if not self._keeps_the_shape or not serials:
            return False
        ours = np.concatenate([as_table(after[serial]).reshape(-1, 1) for serial in serials])
        theirs = np.concatenate([as_table(before[serial]).reshape(-1, 1) for serial in serials])
        if is_rescaled(ours, theirs) or (theirs == theirs[0]).all():
            return False
        # Each column may have been scaled by itself.
        return not any(is_rescaled(as_table(after[serial]), as_table(before[serial])) for serial in serials)

    def factor_of_the_loop(self) -> float | None:
        """Return by how much the loop has widened the spread between the loader and the model."""
        before, after = self._before_loop.scale(), self._after_loop.scale()
        if before is None or after is None:
            return None
        return after.spread / before.spread


def _even_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of some values, with every channel and column taking its share."""
    size = tensor.numel()
    step = math.ceil(size / _VALUES_PER_BATCH)
    while math.gcd(step, size) > 1:
        step += 1
    return tensor.reshape(-1)[::step].clone()


def input_scale(evaluated: Inputs, trained: Iterable[Inputs]) -> Finding | None:
    """Return a finding if the evaluation's inputs differ from those of every training loader."""
    ours = evaluated.given.scale()
    if ours is None or evaluated.are_made_up():
        return None
    finding = None
    for inputs in trained:
        if inputs.rank != evaluated.rank:
            continue
        theirs, cause = inputs.given.scale(), _cause(inputs, evaluated)
        if theirs is None or not _plainly_differ(theirs, ours, transforms_differ=cause is not None):
            return None
        finding = Finding(
            "input-scale",
            f"the model's inputs have {ours} in evaluation, but had {theirs} in training",
            origin=cause,
            help=("scale both alike, in the transforms and in the loop",),
        )
    return finding


def _plainly_differ(trained: Scale, evaluated: Scale, transforms_differ: bool) -> bool:
    """Augmentation and noise can widen the spread severalfold, and a new domain can move the mean."""
    narrow, wide = sorted((trained, evaluated), key=lambda scale: scale.spread)
    if transforms_differ:
        return wide.spread > 1.7 * narrow.spread or abs(trained.mean - evaluated.mean) > wide.spread
    small, large = sorted(math.hypot(scale.mean, scale.spread) for scale in (trained, evaluated))
    is_standardised = abs(trained.mean) < 0.3 and 0.7 < trained.spread < 1.4
    if large > small * (10 if is_standardised else 20):
        return True
    is_unit = narrow.low >= 0 and narrow.high <= 1
    is_centred = wide.negative > 0.1 and wide.mean < narrow.mean - 0.2
    return is_unit and is_centred


def _cause(trained: Inputs, evaluated: Inputs) -> str | None:
    """Return how the transforms differ. That explains nothing if one side makes up for it in its loop."""
    if trained.transforms is None or evaluated.transforms is None:
        return None
    difference = _difference(trained.transforms, evaluated.transforms)
    if difference is None:
        return None
    one, other = trained.factor_of_the_loop(), evaluated.factor_of_the_loop()
    if one is None or other is None or max(one, other) > _ALIKE * min(one, other):
        return None
    return difference


def _difference(trained: dict[str, str], evaluated: dict[str, str]) -> str | None:
    # ToTensor and ToDtype do one job, so only a side that has neither lacks it.
    for side, has, lacks in (("evaluation", trained, evaluated), ("training", evaluated, trained)):
        for name in sorted(has, key=_normalises, reverse=True):
            if _normalises(name) not in map(_normalises, lacks):
                return f"the {side} transforms lack {name}"
    for name, settings in trained.items():
        if evaluated.get(name, settings) != settings:
            return f"{name} has other settings in evaluation"
    return None


def _normalises(name: str) -> bool:
    return "Normaliz" in name


def _scaling_transforms(dataset: Any) -> dict[str, str] | None:
    """Return the settings of each transform that changes the scale, by its name. None if they cannot be told."""
    chain = getattr(dataset, "__dict__", {}).get("transform")
    if _steps_of(chain) is None:
        return None
    steps, found = [chain], {}
    for step in steps:
        if len(steps) < _MOST_STEPS:
            steps += _steps_of(step) or ()
        name = type(step).__name__
        if "Lambda" in name or isinstance(step, (types.FunctionType, functools.partial)):
            return None  # it may scale
        if any(word in name for word in _SCALING):
            found[name] = ascii([vars(step).get(key) for key in ("mean", "std", "scale")])
    return found


def _steps_of(transform: Any) -> Sequence[Any] | None:
    steps = getattr(transform, "__dict__", {}).get("transforms")
    return steps if isinstance(steps, (list, tuple)) else None
