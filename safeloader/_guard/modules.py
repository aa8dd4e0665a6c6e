"""Questions about a module: its weights and parts as torch has registered them, and what a message calls it.

A model may override `parameters()` and its like, or hide them behind attributes. A meta-learner returns a list of its
fast weights, and other models return an optimizer's groups. So the guard calls only the methods of `nn.Module` itself.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn


def weights_of(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters of a module and of all its parts."""
    return (weight for _, weight in nn.Module.named_parameters(module))


def has_weights(module: nn.Module) -> bool:
    return next(weights_of(module), None) is not None


def has_buffers(module: nn.Module) -> bool:
    return next(nn.Module.named_buffers(module), None) is not None


def children_of(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in nn.Module.named_children(module)]


def modules_of(module: nn.Module) -> list[nn.Module]:
    """Return the module and all its parts, at any depth."""
    return [part for _, part in nn.Module.named_modules(module)]


def is_stock(module: nn.Module) -> bool:
    """Return True if the module runs torch's own `forward`. Any other may rearrange the input first."""
    return type(module).forward.__module__.startswith("torch.nn.") and "forward" not in vars(module)


def layer_in_words(name: str) -> str:
    """Return a layer's name as a sentence can use it. The parts of a `Sequential` have only numbers."""
    if name[0].isdigit():
        return f"layer {name}"
    return name
