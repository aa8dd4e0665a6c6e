"""Reading the autograd graph: where to watch its gradients, and where its saved tensors first stop being finite."""

from __future__ import annotations

import collections
import ctypes
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..stack import frames

Node = Any  # torch makes a class for each op's node at run time
Route = tuple[int, ...]  # from one node to an earlier one, as positions in `next_functions`

_MOST_NODES = 50_000
_MOST_RISKY = 4  # ops that get a hook
_NEAR = 12  # the longest route to a node that is near another
_LAST_NODES = 24
_MOST_MASKS = 8
_MOST_SUSPECTED_OPS = 3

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
_SAVED = ("self", "other", "input", "mat1", "mat2", "query", "key", "value", "target", "log_probs", "result", "output")


class NodeToWatch(NamedTuple):
    """A node that gets a hook. Each step has a new graph, so the node is found again by its route from the output."""

    name: str
    route: Route
    is_first_layer: bool  # otherwise it is a risky op


class NanOrigin(NamedTuple):
    """Where a step stopped being finite."""

    op: str | None
    weight: Tensor | None  # of the nearest layer
    relation: str  # of the op to that layer, in words
    bad: list[Tensor]  # for the first few tensors that were not finite and have the rows in their own order
    reason: str | None = None  # of a loss, which then also knows best which rows are bad


def walk(root: Node) -> Iterator[tuple[Node, Route]]:
    """Yield `root` and the nodes that lead to it, nearest first, each with its route."""
    queue: collections.deque[tuple[Node, Route]] = collections.deque([(root, ())])
    seen = {root}
    while queue and len(seen) < _MOST_NODES:
        node, route = queue.popleft()
        yield node, route
        for position, (before, _) in enumerate(node.next_functions):
            if before is not None and before not in seen:
                seen.add(before)
                queue.append((before, (*route, position)))


def follow(node: Node, route: Route) -> Node | None:
    """Return the node at the end of the route, or None if this graph has no such route."""
    for position in route:
        before = node.next_functions
        if position >= len(before):
            return None
        node = before[position][0]
        if node is None:
            return None
    return node


def op_of(node: Node) -> str:
    """Return the name of a node's op as users write it, such as `log_softmax` for `LogSoftmaxBackward0`."""
    name = re.sub(r"^.*::|Backward\d*$", "", node.name())
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_risky(node: Node) -> bool:
    """Return True for an op that can make NaN or infinity from finite values, forwards or backwards."""
    if node.name() == "PowBackward0":
        power = node._saved_exponent
        return bool(isinstance(power, complex) or power < 1 or power % 1 != 0)
    return bool(_RISKY.match(node.name()))


def _is_a_layer(node: Node) -> bool:
    return bool(_WEIGHTED.search(node.name()))


def may_reorder(node: Node) -> bool:
    """Return True for an op that may move rows, such as indexing or sorting."""
    return bool(_REORDERING.search(node.name()))


def joins_rows(node: Node) -> bool:
    """Return True for a `cat` along the first axis, whose pieces may come in any order."""
    return node.name().startswith("Cat") and getattr(node, "_saved_dim", 0) == 0


def shape_before_a_view(node: Node) -> tuple[int, ...]:
    """Return the shape that a `view` or `reshape` was given, and no axes for any other op."""
    if not re.match("(Unsafe)?View|Reshape", node.name()):
        return ()
    return tuple(getattr(node, "_saved_self_sym_sizes", ()))


def weights_of(root: Node) -> Iterator[Tensor]:
    """Yield the weights that lead to `root`, nearest first."""
    for node, _ in walk(root):
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.nn.Parameter):
            yield leaf


def nearest_weight(root: Node) -> Tensor | None:
    return next(weights_of(root), None)


def computes_in_half(root: Node) -> bool:
    """Return True if any weight of the graph, or any result in it, is float16."""
    for node, _ in walk(root):
        if hasattr(node, "variable") and node.variable.dtype is torch.float16:
            return True
        if torch.float16 in compat.result_dtypes(node):
            return True
    return False


def nodes_to_watch(root: Node, batch_size: int) -> list[NodeToWatch]:
    """Return the risky ops near the output, and the first layer, where a bad gradient is still in its own row."""
    nodes = list(walk(root))
    near = [(node, route) for node, route in nodes if len(route) <= _NEAR]
    risky = [NodeToWatch(node.name(), route, False) for node, route in near if _is_risky(node)]
    chosen = risky[:_MOST_RISKY]

    # Through safe ops a gradient that is finite at the output stays so, unless the run diverges.
    if not any(_is_risky(node) or not _SAFE.match(node.name()) for node, _ in nodes):
        return chosen
    layers = []
    for node, route in nodes:
        if _is_a_layer(node) and compat.may_have_rows(node, batch_size):
            layers.append((compat.sequence_number(node), node.name(), route))
    if layers:
        _, name, route = min(layers)
        chosen.append(NodeToWatch(name, route, True))
    return chosen


def differentiated_loss() -> Tensor | None:
    """Return the tensor that `backward` was called on. A GPU's pass runs in a thread that cannot tell."""
    for frame in frames():
        if frame.f_code is Tensor.backward.__code__:
            tensor: Tensor = frame.f_locals["self"]
            return tensor
    return None


def root_of_backward() -> Node | None:
    """Return the node at which the running backward pass began, if that is known."""
    loss = differentiated_loss()
    if loss is None:
        return None
    return loss.grad_fn


def suspected_ops_after(output: Node) -> str:
    """Return, in words, the ops that can make a NaN between the model's output and the loss."""
    root = root_of_backward()
    if root is None:
        return ""
    later = [node for node, _ in walk(root) if compat.sequence_number(node) > compat.sequence_number(output)]
    suspects = [node for node in later if "Loss" in node.name()]
    if not suspects:
        suspects = [node for node in later if _is_risky(node)]
    names = list(dict.fromkeys(map(op_of, suspects)))
    return " or ".join(names[:_MOST_SUSPECTED_OPS])


def is_nan_or_plus_inf(values: Tensor) -> Tensor:
    """Return where the values of a forward pass are bad. A mask is made of -inf, so that is not."""
    return values.isnan() | values.isposinf()


def over_two_axes(bad: Tensor) -> Tensor:
    """Return a mask reduced to its first two axes, since the batch may be on either."""
    if bad.dim() <= 2:
        return bad
    return bad.flatten(2).any(2)


def _saved_floats(node: Node) -> Iterator[tuple[str, Tensor]]:
    """Yield the float tensors that a node has saved for the backward pass, with their names."""
    for name in _SAVED:
        values = compat.saved(node, name)
        if values is not None and values.is_floating_point():
            yield name, values


def ends_in_nan(root: Node) -> bool:
    """Return True if the last few ops of the forward pass have saved a tensor with a NaN in it."""
    for node, _ in itertools.islice(walk(root), _LAST_NODES):
        if any(values.isnan().any() for _, values in _saved_floats(node)):
            return True
    return False


def find_nan_origin(root: Node) -> NanOrigin | None:
    """Return where the forward pass stopped being finite, or None if all is finite as far as the graph still shows."""
    ops = [node for node, _ in walk(root) if not hasattr(node, "variable")]
    ops.sort(key=compat.sequence_number)
    origin = _first_bad_op(ops, is_nan_or_plus_inf)
    if origin is None:  # a mask is made of -inf, so that counts only in a layer's input, or where nothing else is found
        origin = _first_bad_op(ops, torch.isneginf)
    return origin


def _first_bad_op(ops: list[Node], is_bad: Callable[[Tensor], Tensor]) -> NanOrigin | None:
    """Go through the ops in the order in which they ran, and return the first that has saved a bad value."""
    origin: NanOrigin | None = None
    masks: list[Tensor] = []
    in_order = True  # no op so far may have moved the rows
    in_order_since_a_layer = True  # a recurrent layer sorts its sequences, and puts them back ahead of the head
    for node in ops:
        if origin is None:
            in_a_loss = _origin_in_a_loss(node)
            if in_a_loss is not None:
                return in_a_loss if in_order_since_a_layer else in_a_loss._replace(bad=[])
        for name, values, bad in _bad_saved_tensors(node, is_bad):
            if origin is None:
                origin = _origin_of_saved(node, name, values)
            if in_order:
                masks.append(over_two_axes(bad).cpu())
        if may_reorder(node):
            in_order = False
            in_order_since_a_layer = False
        elif _is_a_layer(node):
            in_order_since_a_layer = True
        if len(masks) > _MOST_MASKS:
            break
    if origin is None:
        return None
    return origin._replace(bad=masks)


def _bad_saved_tensors(node: Node, is_bad: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each saved tensor that is no weight and has a bad value: its name, itself, and where it is bad."""
    for name, values in _saved_floats(node):
        if isinstance(values, torch.nn.Parameter):
            continue
        plain = compat.plain(values)
        bad = ~plain.isfinite() if _is_a_layer(node) else is_bad(plain)
        if bad.any():
            yield name, values, bad


def _origin_of_saved(node: Node, name: str, values: Tensor) -> NanOrigin:
    """Return where the bad `values` have come from, which the node has saved under this name."""
    if name in ("result", "output"):
        return NanOrigin(op_of(node), nearest_weight(node), "in or after", [])
    if values.grad_fn is None:  # no op of the graph has made them
        weight = nearest_weight(node) if _is_a_layer(node) else None
        if weight is None:
            return NanOrigin(op_of(node), None, "in the input of", [])
        return NanOrigin(None, weight, "in the input of", [])
    for before, route in walk(values.grad_fn):
        if _is_a_layer(before) or len(route) > _NEAR:
            break
        if _is_risky(before):
            return NanOrigin(op_of(before), nearest_weight(before), "after", [])
    return NanOrigin(None, nearest_weight(values.grad_fn), "in or after", [])


def _origin_in_a_loss(node: Node) -> NanOrigin | None:
    """Return the origin, if the node is a loss that has made NaN or infinity from inputs that look proper."""
    if "CtcLoss" in node.name():
        return _origin_in_ctc_loss(node)
    if "NllLoss" in node.name():
        return _origin_in_nll_loss(node)
    return None


def _origin_in_ctc_loss(node: Node) -> NanOrigin | None:
    losses = compat.saved(node, "result0")
    if losses is None or not losses.isinf().any() or getattr(node, "_saved_zero_infinity", False):
        return None
    return NanOrigin("ctc_loss", None, "", [losses.isinf().cpu()], "has fewer frames than its target needs")


def _origin_in_nll_loss(node: Node) -> NanOrigin | None:
    target = compat.saved(node, "target")
    scores = compat.saved(node, "self")
    if target is None or scores is None or scores.dim() < 2 or scores.isnan().any():
        return None
    # Some versions give it as an unsigned long of C, which has only 32 bits on Windows.
    ignored = ctypes.c_long(node._saved_ignore_index).value
    is_counted = target != ignored
    if is_counted.any():
        labels = target.long() * is_counted
        scores_of_labels = scores.detach().gather(1, labels.unsqueeze(1)).squeeze(1)
        bad = scores_of_labels.isinf() & is_counted
        if not bad.any():
            return None
        reason = "has a label whose logit is -inf, as when it is masked"
    else:
        takes_the_mean = node._saved_reduction == 1
        if not takes_the_mean:
            return None
        bad = ~is_counted
        reason = f"has only the label {ignored}, which the loss ignores, so its mean is 0/0"
    return NanOrigin("nll_loss", None, "", [over_two_axes(bad).cpu()], reason)
