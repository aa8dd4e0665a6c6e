"""The checks of a loader's sampler: it is made for another dataset, or its samples are split between ranks twice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import Subset, WeightedRandomSampler

from .._core.datasets import inherits, length
from .._core.faults import Fault, new_fault
from .._core.findings import Finding
from .._core.text import count
from .._core.user_code import may_fail

_BUILD_ANEW = "build the sampler from the dataset that the loader reads, after any filter or split"
_ONE_WEIGHT_EACH = (
    "give one weight for each sample of this dataset, after any filter or split; "
    "from weights by class, that is class_weights[labels]"
)


class LoaderSetup(NamedTuple):
    """The settings of a loader, which the checks of the scope "setup" are given."""

    dataset: Any
    samplers: Sequence[Any]  # The loader's own and those inside it, outermost first.
    workers: int


def attribute_of(sampler: Any, name: str) -> Any:
    """Return what a sampler itself holds under this name, or None. No property is run."""
    return getattr(sampler, "__dict__", {}).get(name)


def dataset_name(dataset: Any) -> str:
    """Return a dataset's class. That of a `Subset` comes with the class behind it."""
    name = type(dataset).__name__
    if not isinstance(dataset, Subset):
        return name
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return f"the {name} of {type(dataset).__name__}"


def _size_of(value: Any) -> int | None:
    with may_fail():  # The user's `__len__` may raise anything.
        return length(value)
    return None


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def too_few_weights(setup: LoaderSetup) -> list[Fault]:
    """Return a fault if a `WeightedRandomSampler` can never draw the last samples of the dataset."""
    *wrappers, sampler = setup.samplers
    if not inherits(sampler, WeightedRandomSampler, "__iter__"):
        return []
    # A user's sampler around it may draw a class or a source from it, and then a sample of that.
    if any(_package_of(wrapper) not in ("torch", "torchdata", "accelerate") for wrapper in wrappers):
        return []
    weights = len(sampler.weights)
    size = _size_of(setup.dataset)
    if size is None or weights >= size:
        return []
    problem = (
        f"{type(sampler).__name__} has {count(weights, 'weight')}, but {dataset_name(setup.dataset)} has "
        f"{count(size, 'sample')}: no index above {weights - 1:,} is ever drawn"
    )
    return [new_fault(problem, _ONE_WEIGHT_EACH)]


def sharded_twice(setup: LoaderSetup) -> list[Fault]:
    """Return a fault if Accelerate splits between the ranks what a distributed sampler has split already."""
    processes = 1
    for sampler in setup.samplers:
        if _package_of(sampler) == "accelerate" and type(sampler).__name__ == "BatchSamplerShard":
            processes = sampler.num_processes
        replicas = attribute_of(sampler, "num_replicas")
        if processes > 1 and type(replicas) is int and replicas > 1:
            name = type(sampler).__name__
            problem = (
                f"the data is sharded twice, by {name} ({replicas} replicas) and by Accelerate "
                f"({processes} processes): an epoch reads only 1 in {processes} of each replica's samples"
            )
            return [new_fault(problem, f"leave the {name} out and pass shuffle=True, since prepare() shards a loader")]
    return []


def as_the_samplers_fault(finding: Finding, setup: LoaderSetup, largest_loaded: int) -> Finding:
    """Return the finding of a failed load as a fault of the sampler, if its key lies past the end of the dataset.

    Any other finding is returned as it is. `largest_loaded` is the largest key that is known to have loaded.
    """
    if finding.check != "load" or isinstance(setup.dataset, Mapping):
        return finding
    key = largest_integer([finding.index])
    if key < 0:
        return finding
    size = _size_of(setup.dataset)
    if size is None or key < size or _may_take_the_key(finding, key, size, largest_loaded):
        return finding

    sampler = setup.samplers[-1]
    problem = (
        f"{_sampler_text(sampler)} asks for index {key}, but {dataset_name(setup.dataset)} has {count(size, 'sample')}"
    )
    advice = _ONE_WEIGHT_EACH if isinstance(sampler, WeightedRandomSampler) else _BUILD_ANEW
    return Finding(
        "load",
        problem,
        finding.level,
        cause=finding.cause,
        batch=finding.batch,
        worker=finding.worker,
        action=finding.action,
        substitute=finding.substitute,
        details=(f"that index {finding.problem}",),
        help=(advice,),
        blame="nothing",
    )


def largest_integer(keys: Sequence[Any]) -> int:
    """Return the largest integer among these keys or lists of keys, or -1 if there is none."""
    largest = -1
    for key in keys:
        if type(key) is list:
            largest = max(largest, largest_integer(key))
        elif type(key) is int:
            largest = max(largest, key)
    return largest


def _may_take_the_key(finding: Finding, key: int, size: int, largest_loaded: int) -> bool:
    """Return True if the dataset seems to take keys past its length on purpose, so that this sample may be bad."""
    if finding.cause == "IndexError":  # What a dataset holds may end somewhat later than its length says.
        return largest_loaded > key
    if largest_loaded >= size:
        return True
    return finding.blame == "file" and finding.file is not None and os.path.exists(finding.file)


def _sampler_text(sampler: Any) -> str:
    """Return a sampler's class, with the length that it was made for."""
    name = type(sampler).__name__
    if _package_of(sampler) in ("builtins", "numpy") or name == "Tensor":
        name = f"the sampler, a {name},"
    if isinstance(sampler, WeightedRandomSampler):
        return f"{name} has {count(len(sampler.weights), 'weight')} and"
    for attribute in ("data_source", "dataset"):
        size = _size_of(attribute_of(sampler, attribute))
        if size is not None:
            return f"{name} was made for {count(size, 'sample')} and"
    size = _size_of(sampler)
    if size is None:
        return name
    return f"{name} has length {size:,} and"
