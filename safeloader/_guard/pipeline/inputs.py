"""The scale of the values that a model is given from one loader, and what has scaled them on their way."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from torch import Tensor

from ..._core.history import Batch
from ..._core.sketch import sketch_of
from .. import compat
from ..axis.copies import as_table, is_rescaled
from .colours import Colours, Normalisation, measure

KEPT_BATCHES = 8
MOST_BATCHES = 100  # of an evaluation, to judge it by

_VALUES_PER_BATCH = 4096
_LEAST_VALUES = 64  # to tell a scale
_MOST_TRANSFORMS = 256
_SCALING = ("Normaliz", "ToTensor", "ToDtype", "ConvertImageDtype", "ScaleIntensity", "ToFloat")


class Scale(NamedTuple):
    """The size of some values, without the few most extreme."""

    mean: float
    spread: float
    low: float
    high: float
    negative: float  # the share that is well below 0

    def __str__(self) -> str:
        return f"mean {self.mean:.3g} and spread {self.spread:.3g}"


class _RecentValues:
    """Some values from each of the last few batches. Those from a device count once they have reached the CPU."""

    def __init__(self, most: int = KEPT_BATCHES) -> None:
        self._most = most
        self._copies: dict[int, tuple[Tensor, Callable[[], bool]]] = {}  # by the batch's serial number

    def __len__(self) -> int:
        return len(self._copies)

    def put(self, batch: Batch, values: Tensor) -> None:
        """Keep `values` for this batch, in place of any earlier ones. Nothing else may change them."""
        if compat.is_asynchronous(values):
            self._copies[batch.serial] = compat.send_to_cpu(values)
        else:
            self._copies[batch.serial] = values, lambda: True
        if len(self._copies) > self._most:
            oldest = next(iter(self._copies))
            del self._copies[oldest]

    def arrived(self) -> dict[int, Tensor]:
        """Return the values that can be read without a wait, by their batch's serial number."""
        return {serial: values for serial, (values, has_arrived) in self._copies.items() if has_arrived()}

    def scale(self) -> Scale | None:
        """Return the scale of the values that have arrived, or None if they are too few, or all the same."""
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
        """`datasets` are the innermost ones behind the loader."""
        self.transforms: dict[str, list[str]] | None = None  # the settings of each use of a transform, by its name
        self.normalisations: list[Normalisation] = []
        if len(datasets) == 1:
            self._note_transforms(_scaling_transforms(datasets[0]))
        self.axes: int | None = None  # how many the input has
        self.given = _RecentValues()
        self._colours = _RecentValues(MOST_BATCHES)
        # The same positions of each batch, as the loader yielded it and as the model got it.
        self._before_loop = _RecentValues()
        self._after_loop = _RecentValues()
        self._keeps_the_shape = True  # and the layout, so that those positions are the same

    def _note_transforms(self, transforms: list[Any] | None) -> None:
        if transforms is None:
            return
        self.transforms = {}
        for transform in transforms:
            mean, std, scale = (vars(transform).get(key) for key in ("mean", "std", "scale"))
            self.transforms.setdefault(type(transform).__name__, []).append(ascii([mean, std, scale]))
            if _is_three_numbers(mean) and _is_three_numbers(std):
                self.normalisations.append(Normalisation(tuple(mean), tuple(std)))

    def add(self, tensor: Tensor, batch: Batch, trains: bool) -> None:
        """Keep some values of the model's first input, if it is a batch of floats. A batch's last call counts."""
        if not tensor.is_floating_point() or not tensor.numel() or not compat.is_readable(tensor):
            return
        if batch.size not in tensor.shape[:2] or self.axes not in (None, tensor.dim()):
            return
        self.axes = tensor.dim()
        tensor = compat.plain(tensor)
        if not trains or self.transforms is not None:
            self._note_the_loop(tensor, batch)
        measured = measure(tensor)
        if measured is not None:
            self._colours.put(batch, measured)
        self.given.put(batch, _spread_values(tensor))  # last, so that the others have arrived once it has

    def _note_the_loop(self, tensor: Tensor, batch: Batch) -> None:
        """Keep the input beside the field that it has likely come from, to show what the loop does to that."""
        similar = [
            each for each in batch.fields if len(each.shape) == self.axes or each.shape.numel() == tensor.numel()
        ]
        alike = [each for each in similar if each.shape == tensor.shape and each.strides == tensor.stride()]
        if len(alike) != 1:
            self._keeps_the_shape = False
        best_first = alike + similar
        if not best_first:
            return
        before = best_first[0].sketched_values
        if before is None:
            return
        after = sketch_of(tensor).values
        if after is None:
            after = _spread_values(tensor)
        self._before_loop.put(batch, before)
        self._after_loop.put(batch, after)

    @property
    def are_images(self) -> bool:
        """True if the inputs have the shape of colour images."""
        return len(self._colours) > 0

    def colours(self) -> Colours | None:
        """Return the colours of the images that have arrived, or None if those are too few."""
        return Colours.of(self._colours.arrived().values())

    def are_made_up(self) -> bool:
        """Return True if the inputs have the shape of the loader's batches and none of their values, as noise has."""
        before = self._before_loop.arrived()
        after = self._after_loop.arrived()
        serials = [serial for serial in after if serial in before and before[serial].shape == after[serial].shape]
        if not self._keeps_the_shape or not serials:
            return False
        given = np.concatenate([as_table(after[serial]).reshape(-1, 1) for serial in serials])
        yielded = np.concatenate([as_table(before[serial]).reshape(-1, 1) for serial in serials])
        if is_rescaled(given, yielded) or (yielded == yielded[0]).all():
            return False
        # Each column may have been scaled by itself.
        return not any(is_rescaled(as_table(after[serial]), as_table(before[serial])) for serial in serials)

    def factor_of_the_loop(self) -> float | None:
        """Return by how much the loop has widened the spread between the loader and the model."""
        before = self._before_loop.scale()
        after = self._after_loop.scale()
        if before is None or after is None:
            return None
        return after.spread / before.spread


def _spread_values(tensor: Tensor) -> Tensor:
    """Return a copy of some values, with every channel and column taking its share."""
    size = tensor.numel()
    stride = math.ceil(size / _VALUES_PER_BATCH)
    while math.gcd(stride, size) > 1:
        stride += 1
    return tensor.reshape(-1)[::stride].clone()


def _scaling_transforms(dataset: Any) -> list[Any] | None:
    """Return the transforms that change the scale, or None if they cannot be told."""
    outermost = getattr(dataset, "__dict__", {}).get("transform")
    if _composed_of(outermost) is None:
        return None
    found = []
    transforms = [outermost]
    for transform in transforms:  # the list grows by the parts of each composed one
        parts = _composed_of(transform)
        if parts is not None and len(transforms) < _MOST_TRANSFORMS:
            transforms += parts
        name = type(transform).__name__
        if "Lambda" in name or isinstance(transform, (types.FunctionType, functools.partial)):
            return None  # it may scale
        if any(word in name for word in _SCALING):
            found.append(transform)
    return found


def _is_three_numbers(value: Any) -> TypeGuard[Sequence[float]]:
    return isinstance(value, (list, tuple)) and len(value) == 3 and all(type(each) in (int, float) for each in value)


def _composed_of(transform: Any) -> Sequence[Any] | None:
    """Return the parts of a `Compose` or its like, or None for any other transform."""
    parts = getattr(transform, "__dict__", {}).get("transforms")
    if not isinstance(parts, (list, tuple)):
        return None
    return parts
