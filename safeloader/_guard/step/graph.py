"""Reading the autograd graph: where to watch its gradients, and where its saved tensors first stop being finite."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import compat

Node = Any
Path = tuple[int, ...]  # places in `next_functions`

_MOST_NODES, _MOST_RISKY, _NEAR = 50_000, 4, 12
_LAST_NODES = 24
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
    leaves = [node.variable for node, _ in walk(root) if hasattr(node, "variable")]
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


def computes_in_half(root: Node) -> bool:
    """Return True if any weight of the graph, or any result in it, is float16."""
    for node, _ in walk(root):
        if hasattr(node, "variable") and node.variable.dtype is torch.float16:
            return True
        if torch.float16 in compat.result_dtypes(node):
            return True
    return False


def ends_in_nan(root: Node) -> bool:
    """Return True if the last few ops of the forward pass have saved a tensor with a NaN in it."""
    for node, _ in itertools.islice(walk(root), _LAST_NODES):
        for name in _VALUES:
            values = compat.saved(node, name)
            if values is not None and values.is_floating_point() and values.isnan().any():
                return True
    return False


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
    """Return where the forward pass stopped being finite, or None if all is finite as far as the graph still shows."""
    nodes = sorted((node for node, _ in walk(root) if not hasattr(node, "variable")), key=compat.sequence_number)
    # A mask is made of -inf, so that counts only in a layer's input, or where nothing else is found.
    return _first_bad(nodes, is_spoiled) or _first_bad(nodes, torch.isneginf)


def _first_bad(nodes: list[Node], is_bad: Callable[[torch.Tensor], torch.Tensor]) -> Trace | None:
    first: Trace | None = None
    masks: list[torch.Tensor] = []
    in_order = True  # no op so far may have moved the rows
    in_order_since_a_layer = True  # a recurrent layer sorts its sequences, and puts them back ahead of the head
    for node in nodes:
        of_a_loss = _of_a_loss(node) if first is None else None
        if of_a_loss is not None:
            return of_a_loss if in_order_since_a_layer else of_a_loss._replace(bad=[])
        is_a_layer = bool(_WEIGHTED.search(node.name()))
        for name, values in _saved_data(node):
            plain = compat.plain(values)
            bad = ~plain.isfinite() if is_a_layer else is_bad(plain)
            if not bad.any():
                continue
            if first is None:
                first = _origin(node, name, values)
            if in_order:
                masks.append(leading(bad).cpu())
        if _REORDERING.search(node.name()):
            in_order = in_order_since_a_layer = False
        elif is_a_layer:
            in_order_since_a_layer = True
        if len(masks) > 8:
            break
    return None if first is None else first._replace(bad=masks)


def _saved_data(node: Node) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the node's saved floats that are no weights, with their names."""
    for name in _VALUES:
        values = compat.saved(node, name)
        if values is not None and values.is_floating_point() and not isinstance(values, torch.nn.Parameter):
            yield name, values


def is_spoiled(values: torch.Tensor) -> torch.Tensor:
    return values.isnan() | values.isposinf()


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
