"""Reading the autograd graph: where to watch its gradients, and where its saved tensors first stop being finite."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import compat

Node = Any
Path = tuple[int, ...]  # places in `next_functions`

_MOST_NODES, _MOST_RISKY, _NEAR = 50_000, 4, 12
_RISKY = re.compile(
    "(Sqrt|Rsqrt|Pow|Log|Log2|Log10|Log1P|Acos|Asin|Atan2|Atanh|Div|Std|Exp|Reciprocal|Linalg.*)Backward"
)
_WEIGHTED = re.compile("Addmm|^Mm|Convolution|Embedding|Rnn|Lstm|(Batch|Layer|Group)Norm|Linear")
_SAFE = re.compile(
    r"(Add|Addmm|Mm|Bmm|Mul|Sub|Neg|Sum|Mean|Convolution|Embedding|Relu|LeakyRelu|Gelu|Silu|Tanh|Sigmoid|Hardtanh|Pow"
    r"|(Log)?Softmax|\w*(Batch|Layer|Group)Norm|\w*Pool\w*|\w*Dropout|T|Transpose|Permute|\w*View|Reshape\w*|Squeeze"
    r"|Unsqueeze|Expand|Slice|Select|Cat|Stack|Clone|ToCopy)Backward|torch::autograd::AccumulateGrad"
)
_REORDERING = re.compile("Index|PackPadded|Roll|Flip|Sort|Gather")
_VALUES = ("self", "other", "input", "mat1", "mat2", "query", "key", "value", "target", "log_probs", "result", "output")


class Trace(NamedTuple):
    """Where the forward pass stopped being finite."""

    op: str | None
    weight: torch.Tensor | None  # of the nearest layer
    relation: str  # of the op to that layer
    bad: list[torch.Tensor]  # for the first few tensors that were not finite and have the rows in their own order
    reason: str | None = None  # of a loss, which then also knows best which rows are bad


def walk(root: Node) -> Iterator[tuple[Node, Path]]:
    """Nearest first."""
    queue, seen = collections.deque([(root, ())]), {root}
    while queue and len(seen) < _MOST_NODES:
        node, path = queue.popleft()
        yield node, path
        for place, (before, _) in enumerate(node.next_functions):
            if before is not None and before not in seen:
                seen.add(before)
                queue.append((before, (*path, place)))  # type: ignore[arg-type]


def follow(node: Node, path: Path) -> Node | None:
    for place in path:
        steps = node.next_functions
        if place >= len(steps) or (node := steps[place][0]) is None:
            return None
    return node


def op_of(node: Node) -> str:
    name = re.sub(r"^.*::|Backward\d*$", "", node.name())
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_risky(node: Node) -> bool:
    """True for an op that can make NaN or infinity from finite values, forwards or backwards."""
    if node.name() == "PowBackward0":
        power = node._saved_exponent
        return isinstance(power, complex) or bool(power < 1 or power % 1)
    return bool(_RISKY.match(node.name()))


def weights_of(root: Node) -> list[torch.Tensor]:
    return [node.variable for node, _ in walk(root) if hasattr(node, "variable")]


def places_to_watch(root: Node, size: int) -> list[tuple[str, Path, bool]]:
    """The risky ops near the output, and (marked True) the first layer, where a bad gradient is still in its row."""
    nodes = list(walk(root))
    risky = [(node.name(), path, False) for node, path in nodes if len(path) <= _NEAR and is_risky(node)]
    layers = [
        (compat.sequence_number(node), node.name(), path)
        for node, path in nodes
        if _WEIGHTED.search(node.name()) and compat.may_have_rows(node, size)
    ]
    # Elsewhere a gradient that is finite at the output stays so, unless the run diverges.
    may_spoil = any(is_risky(node) or not _SAFE.match(node.name()) for node, _ in nodes)
    first = min(layers, default=None) if may_spoil else None
    return risky[:_MOST_RISKY] + ([(first[1], first[2], True)] if first else [])


def nearest_weight(root: Node) -> torch.Tensor | None:
    return next(
        (node.variable for node, _ in walk(root) if isinstance(getattr(node, "variable", 0), torch.nn.Parameter)), None
    )


def trace(root: Node) -> Trace | None:
    """None if all is finite, as far as the graph still shows."""
    nodes = sorted((node for node, _ in walk(root) if not hasattr(node, "variable")), key=compat.sequence_number)
    # A mask is made of -inf, so that counts only in a layer's input, or where nothing else is found.
    for is_bad in (is_spoiled, torch.isneginf):
        first, masks, in_order = None, list[torch.Tensor](), True
        for node in nodes:
            if first is None and (of_a_loss := _of_a_loss(node)):
                return of_a_loss
            for name in _VALUES:
                values = compat.saved(node, name)
                is_data = (
                    values is not None and values.is_floating_point() and not isinstance(values, torch.nn.Parameter)
                )
                test = _is_not_finite if _WEIGHTED.search(node.name()) else is_bad
                if values is not None and is_data and (bad := test(compat.plain(values))).any():
                    first = first or _origin(node, name, values)
                    masks += [leading(bad).cpu()] if in_order else []
            in_order &= not _REORDERING.search(node.name())
            if len(masks) > 8:
                break
        if first is not None:
            return first._replace(bad=masks)
    return None


def is_spoiled(values: torch.Tensor) -> torch.Tensor:
    return values.isnan() | values.isposinf()


def _is_not_finite(values: torch.Tensor) -> torch.Tensor:
    return ~values.isfinite()


def leading(bad: torch.Tensor) -> torch.Tensor:
    return bad.flatten(2).any(2) if bad.dim() > 2 else bad


def _origin(node: Node, name: str, values: torch.Tensor) -> Trace:
    if name in ("result", "output"):
        return Trace(op_of(node), nearest_weight(node), "in or after", [])
    if values.grad_fn is None:
        weight = nearest_weight(node) if _WEIGHTED.search(node.name()) else None
        return Trace(None if weight is not None else op_of(node), weight, "in the input of", [])
    for before, path in walk(values.grad_fn):
        if _WEIGHTED.search(before.name()) or len(path) > _NEAR:
            break
        if is_risky(before):
            return Trace(op_of(before), nearest_weight(before), "after", [])
    return Trace(None, nearest_weight(values.grad_fn), "in or after", [])


def _of_a_loss(node: Node) -> Trace | None:
    """These losses are not finite for some finite inputs."""
    name = node.name()
    losses = compat.saved(node, "result0") if "CtcLoss" in name else None
    if losses is not None and losses.isinf().any() and not getattr(node, "_saved_zero_infinity", False):
        return Trace("ctc_loss", None, "", [losses.isinf().cpu()], "has fewer frames than its target needs")
    target, scores = (compat.saved(node, each) if "NllLoss" in name else None for each in ("target", "self"))
    if target is None or scores is None or scores.dim() < 2 or scores.isnan().any():
        return None
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # some versions give it unsigned
    if (counts := target != ignored).any():
        chosen = scores.detach().gather(1, (target.long() * counts).unsqueeze(1)).squeeze(1)
        bad = chosen.isinf() & counts
        reason = "has a label whose logit is -inf, as when it is masked"
        return Trace("nll_loss", None, "", [leading(bad).cpu()], reason) if bad.any() else None
    reason = f"has only the label {ignored}, which the loss ignores, so its mean is 0/0"
    return Trace("nll_loss", None, "", [leading(~counts).cpu()], reason) if node._saved_reduction == 1 else None
