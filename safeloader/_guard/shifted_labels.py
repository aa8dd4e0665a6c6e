"""`labels-shifted`: a causal model of transformers, which shifts its labels, is given labels that are shifted already.

Nothing here imports transformers or PEFT. Their classes are known by the modules that define them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.findings import Finding
from .._core.token_ids import IGNORED
from . import compat

CHECK = "labels-shifted"

_MOST_CALLS = 16
_FEWEST_LABELS = 8
_MODELS = "transformers.models."
_CAUSAL_NAMES = (
    "ForCausalLM",
    "LMHeadModel",
    "DoubleHeadsModel",
    "ModelWithLMHead",
    "GenerationDecoder",
    "ForConditionalGeneration",
)
# The classes of these models have such names, yet compare each position with its own label.
_NOT_SHIFTING = frozenset(
    {
        "bart", "bigbird_pegasus", "blenderbot", "blenderbot_small", "cpmant", "flaubert", "marian", "mbart",
        "musicgen", "musicgen_melody", "mvp", "pegasus", "plbart", "prophetnet", "seamless_m4t_v2", "moshi",
        "speech_to_text_2", "trocr", "whisper", "xlm", "xlm_prophetnet", "xlnet",
    }
)  # fmt: skip


def labels_shifted(model_name: str, matches: int, labels: int) -> Finding:
    """Return the warning for a model of whose `labels` so many `matches` are the next position's token."""
    return Finding(
        CHECK,
        f"the labels are shifted twice: they come shifted, and {model_name} shifts them again, "
        "so its loss is on the token after the next",
        "warning",
        action="delivered",
        details=(f"labels[t] is input_ids[t + 1] at {matches:,} of the {labels:,} positions that were compared",),
        help=(
            f"pass labels that are a copy of input_ids, with {IGNORED} where a token is not to count",
            f'if you do not use the model\'s own loss, pass it no labels, or pass ignore="{CHECK}" to guard',
        ),
    )


class _Copy(NamedTuple):
    """The ids and the labels of one call, on their way to the CPU."""

    ids: Tensor
    labels: Tensor
    has_arrived: Callable[[], bool]


class LabelWatch:
    """Compares the labels of a causal model's first calls with their input ids. It never waits for a device."""

    def __init__(self, module: nn.Module, model_name: str) -> None:
        self._model_name = model_name
        self._parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        self._calls = 0
        self._copies: list[_Copy] = []
        self._compared = 0
        self._own = 0
        self._next = 0
        self.is_done = False

    @classmethod
    def of(cls, module: nn.Module) -> LabelWatch | None:
        """Return a watch for a model that shifts its labels, and None for any other module."""
        model_class = _shifting_class(_inside_peft(module))
        if model_class is None:
            return None
        return cls(module, model_class.__name__)

    def see(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> Finding | None:
        """Take note of a call. Return the finding once the calls so far prove it."""
        given = {**dict(zip(self._parameters, arguments)), **options}
        is_inference = given.get("labels") is None and not torch.is_grad_enabled()
        if self._calls < _MOST_CALLS and not is_inference:
            self._calls += 1
            if given.get("shift_labels") is None:
                self._keep(given.get("input_ids"), given.get("labels"))
        while self._copies and self._copies[0].has_arrived():
            self._compare(self._copies.pop(0))

        is_shifted = self._next >= _FEWEST_LABELS and 2 * self._next >= self._compared and 10 * self._own < self._next
        is_over = self._calls == _MOST_CALLS and not self._copies
        self.is_done = is_shifted or is_over or self._own >= _FEWEST_LABELS
        if not is_shifted:
            return None
        return labels_shifted(self._model_name, self._next, self._compared)

    def _keep(self, ids: Any, labels: Any) -> None:
        if not all(isinstance(each, Tensor) and compat.is_readable(each) for each in (ids, labels)):
            return
        if ids.shape != labels.shape or ids.dim() < 2:
            return
        ids, have_ids_arrived = _on_the_cpu(ids)
        labels, have_labels_arrived = _on_the_cpu(labels)
        self._copies.append(_Copy(ids, labels, lambda: have_ids_arrived() and have_labels_arrived()))

    def _compare(self, copy: _Copy) -> None:
        """Count the labels that are their own position's token, and the next one's. A repeated token tells nothing."""
        ids = copy.ids.numpy()
        labels = copy.labels.numpy()[..., :-1]
        own, following = ids[..., :-1], ids[..., 1:]
        tells = (labels != IGNORED) & (own != following)
        self._compared += int(tells.sum())
        self._own += int((labels == own)[tells].sum())
        self._next += int((labels == following)[tells].sum())


def _on_the_cpu(tensor: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    tensor = compat.plain(tensor)
    if compat.is_asynchronous(tensor):
        return compat.send_to_cpu(tensor)
    return tensor, lambda: True


def _class_with_the_forward(module: nn.Module) -> type:
    return next(base for base in type(module).__mro__ if "forward" in vars(base))


def _inside_peft(module: nn.Module) -> nn.Module:
    """Return the model in a wrapper of PEFT's, or else the module. PEFT calls `forward`, which runs no hooks."""
    while _class_with_the_forward(module).__module__.startswith("peft."):
        children = dict(nn.Module.named_children(module))
        inner = children.get("base_model", children.get("model"))
        if inner is None:
            break
        module = inner
    return module


def _shifting_class(module: nn.Module) -> type | None:
    """Return the class of transformers whose `forward` the module runs, if that shifts the labels."""
    cls: Any = _class_with_the_forward(module)
    if not cls.__module__.startswith(_MODELS) or not cls.__name__.endswith(_CAUSAL_NAMES):
        return None
    if not _NOT_SHIFTING.isdisjoint(cls.__module__.split(".")):
        return None
    if "decoder_input_ids" in inspect.signature(cls.forward).parameters:
        return None
    # Accelerate wraps `forward` on the instance. Anything else there, like a loss that the user has set, is unknown.
    runs_its_forward = str(getattr(module.forward, "__module__", "")).startswith((_MODELS, "accelerate."))
    if not runs_its_forward or "_loss_function" in vars(module):
        return None
    return cls  # type: ignore[no-any-return]
