"""What a dataset and its transforms say about their numbers: how pixels were normalized, and what classes are named."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._core.datasets import holdings, is_table, length
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from .content import Normalization

_METHODS = ("__call__", "forward", "preprocess")
_FUNCTIONS = ("normalize", "normalize_image")  # of torchvision
_LIBRARIES = ("torchvision.", "albumentations.", "timm.", "kornia.")


def normalization_by(frame: FrameType) -> Normalization | None:
    """Return the normalization that a call which has just begun applies, if it is a library's."""
    name = frame.f_code.co_name
    if name in _METHODS:
        options = frame.f_locals.get("kwargs")
        if type(options) is dict and options.get("do_normalize") is False:
            return None
        return _normalization_of(frame.f_locals.get("self"))
    if name in _FUNCTIONS and str(frame.f_globals.get("__name__")).startswith("torchvision."):
        return _normalization(frame.f_locals.get("mean"), frame.f_locals.get("std"))
    return None


def normalizations_held_by(dataset: Any) -> tuple[Normalization, ...]:
    """Return the normalizations among a dataset's transforms, for a load that has not been traced."""
    found = (_normalization_of(value) for _, _, value in holdings(dataset))
    return tuple(dict.fromkeys(filter(None, found)))


def _normalization_of(transform: Any) -> Normalization | None:
    classes = type(transform).__mro__
    with may_fail():  # A subclass may lack the attributes.
        if any(cls.__name__ == "Normalize" and cls.__module__.startswith(_LIBRARIES) for cls in classes):
            # The other ways of albumentations go by each image's own values.
            if getattr(transform, "normalization", "standard") == "standard":
                return _normalization(transform.mean, transform.std)
        elif any(cls.__name__ == "BaseImageProcessor" for cls in classes) and transform.do_normalize:
            return _normalization(transform.image_mean, transform.image_std)
    return None


def _normalization(mean: Any, std: Any) -> Normalization | None:
    if mean is None or std is None:
        return None
    with may_fail():  # They are the user's, and need not be numbers.
        means, stds = np.broadcast_arrays(_numbers(mean), _numbers(std))
        return Normalization(tuple(means.tolist()), tuple(stds.tolist()))
    return None


def _numbers(values: Any) -> np.ndarray[Any, Any]:
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    return np.asarray(values, np.float64).ravel()


def class_names_of(dataset: Any, key: Any) -> dict[int, str]:
    """Return the name of each class in the dataset that has this sample. It is empty where they are not known."""
    with may_fail():  # It reads the user's attributes, which may be properties.
        inner, inner_key = innermost(dataset, key)
        if getattr(inner, "target_transform", None) is not None:  # That may number the classes anew.
            return {}
        names = _own_class_names(inner)
        if names:
            return names
        wrapped = [value for value in vars(inner).values() if isinstance(value, Dataset) or is_table(value)]
        if len(wrapped) == 1 and length(wrapped[0]) == length(inner):
            return class_names_of(wrapped[0], inner_key)
    return {}


def _own_class_names(dataset: Any) -> dict[int, str]:
    numbers = getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping):
        return {int(number): str(name) for name, number in numbers.items()}
    names = getattr(dataset, "classes", None)
    if isinstance(names, (list, tuple, np.ndarray)) and all(isinstance(name, str) for name in names):
        is_a_list_of_classes = len(set(names)) == len(names)  # and not the class of each sample
        if is_a_list_of_classes:
            return dict(enumerate(map(str, names)))
    if type(dataset).__module__.startswith("datasets."):
        namings = set(_class_labels(dataset.features))
        if len(namings) == 1:
            return dict(enumerate(namings.pop()))
    return {}


def _class_labels(feature: Any) -> Iterator[tuple[str, ...]]:
    """Yield the names of each `ClassLabel` in the features of a Hugging Face dataset."""
    if type(feature).__name__ == "ClassLabel":
        yield tuple(feature.names)
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            yield from _class_labels(inner)
    elif hasattr(feature, "feature"):
        yield from _class_labels(feature.feature)
