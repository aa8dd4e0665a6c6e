"""`split-overlap`, `class-mismatch` and `input-scale`: an evaluation against the training that came before it."""

from __future__ import annotations

import collections
import functools
import os
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.datasets import length, spread
from ..._core.findings import Finding
from ..._core.history import EpochFacts
from ..._core.listing import is_a_folder
from ..._core.sketch import Sketch
from ..._core.text import brief, cut
from .members import bases_of, identities, parts_of, reach

BATCHES_OF_INPUTS = 8
_EXAMPLES = 5
_SCALING = ("Normaliz", "ToTensor", "ToDtype", "ConvertImageDtype", "ScaleIntensity", "ToFloat")


class Split:
    """What is known of the data behind one loader. It keeps no dataset alive."""

    def __init__(self, facts: EpochFacts) -> None:
        dataset = facts.dataset()
        self.signature = signature_of(facts)
        self.parts = parts_of(dataset, reach(facts.sampler(), dataset))
        bases = bases_of(dataset)
        self.numberings = [numbering for base in bases if (numbering := _numbering(base))]
        self.scaling = _scaling_steps(bases[0]) if len(bases) == 1 else None
        self.inputs: collections.deque[Sketch] = collections.deque(maxlen=BATCHES_OF_INPUTS)


def signature_of(facts: EpochFacts) -> tuple[Any, ...]:
    """Equal for the epochs of one loader, until its dataset or sampler is given other indices."""
    dataset, sampler = facts.dataset(), facts.sampler()
    held = [getattr(each, "__dict__", {}).get("indices") for each in (dataset, sampler)]
    return facts.loader, id(dataset), length(dataset), *((id(each), length(each)) for each in held)


def overlap(evaluated: Split, trained: Sequence[Split], ever: Sequence[Split]) -> Finding | None:
    """A split that lies wholly inside or around the training data is evaluated on purpose."""
    if not evaluated.parts or not all(split.parts for split in ever):
        return None
    ours, theirs = identities(evaluated.parts), identities([part for split in trained for part in split.parts])
    shared = np.isin(ours, theirs)
    if not shared.any() or np.isin(theirs, ours).all():
        return None
    if np.isin(ours, identities([part for split in ever for part in split.parts])).all():
        return None
    if any(part.listing is not None for part in evaluated.parts) and 2 * len(np.unique(ours)) < len(ours):
        return None  # many samples are cut from each file
    places = ((part, number) for part in evaluated.parts for number in range(len(part.inner)))
    examples = [
        f"{part.outer[number]}" + (f" ({cut(part.listing.path(part.inner[number]), 80)})" if part.listing else "")
        for _, (part, number) in zip(range(_EXAMPLES), (place for place, is_shared in zip(places, shared) if is_shared))
    ]
    return Finding(
        "split-overlap",
        f"the splits overlap: {shared.sum():,} of the {len(ours):,} evaluation samples are trained on",
        details=(f"among them are the evaluation's samples {', '.join(examples)}",),
        help=("cut both splits from one order, as random_split does; scan(train, against=validation) lists all",),
    )


def _numbering(dataset: Any) -> dict[Any, Any] | None:
    held = getattr(dataset, "__dict__", {})
    if held.get("target_transform") is not None:
        return None
    if is_a_folder(dataset):  # a program may renumber `samples`, and leave `class_to_idx` as it was
        samples, root = dataset.samples, os.path.join(dataset.root, "")
        pairs = [samples[row] for row in spread(len(samples), 20_000)]
        return {str(path).removeprefix(root).partition(os.sep)[0]: label for path, label in pairs}
    numbering = held.get("class_to_idx", held.get("label2id"))
    is_torchvisions = hasattr(dataset, "find_classes")  # whose `__getitem__` is overridden, and may renumber
    return dict(numbering) if isinstance(numbering, dict) and not is_torchvisions else None


def class_mismatch(evaluated: Split, ever: Sequence[Split]) -> Finding | None:
    known = [numbering for split in ever for numbering in split.numberings]
    for ours in evaluated.numberings:
        if any(ours.items() <= theirs.items() or theirs.items() <= ours.items() for theirs in known):
            continue
        for theirs in known:
            small, large = sorted((set(ours), set(theirs)), key=len)
            moved = [name for name in ours if name in theirs and ours[name] != theirs[name]]
            if moved and len(theirs) > 1 and small <= large and 2 * len(small) >= len(large):
                lacking = "evaluation" if len(ours) < len(theirs) else "training"
                absent = sorted(large - small, key=str)
                return Finding(
                    "class-mismatch",
                    f"class {brief(moved[0])} is {theirs[moved[0]]} in training, but {ours[moved[0]]} in evaluation",
                    details=(
                        f"the numbers differ for {len(moved)} of {len(small)} classes"
                        + f", since {lacking} lacks {brief(absent)}" * bool(absent),
                    ),
                    help=("each dataset numbers its own classes: make the labels of both from one class_to_idx",),
                )
    return None


def _scaling_steps(dataset: Any) -> dict[str, str] | None:
    """The transforms that change the scale: the text of each, by its name. None if there is no chain to look into."""
    chain = getattr(dataset, "__dict__", {}).get("transform")
    if not isinstance(getattr(chain, "__dict__", {}).get("transforms"), (list, tuple)):
        return None
    steps, found = [chain], {}
    for step in steps:
        inner = getattr(step, "__dict__", {}).get("transforms")
        steps += inner if isinstance(inner, (list, tuple)) and len(steps) < 256 else ()
        if "Lambda" in (name := type(step).__name__) or isinstance(step, (types.FunctionType, functools.partial)):
            return None  # it may scale
        if any(word in name for word in _SCALING):
            found[name] = ascii([vars(step).get(key) for key in ("mean", "std", "scale")])
    return found


class Scale(NamedTuple):
    mean: float
    spread: float
    low: float
    high: float
    negative: float  # the share that is well below 0

    def __str__(self) -> str:
        return f"mean {self.mean:.3g} and spread {self.spread:.3g}"


def _scale_of(split: Split) -> Scale | None:
    values = torch.cat(
        [each.values.flatten().cpu().double() for each in split.inputs if each.values is not None] or [torch.empty(0)]
    )
    values = values[values.isfinite()]
    if len(values) < 64 or not values.std():
        return None
    # A few wild values are a sample's fault, and no matter of scale.
    low, high = values.quantile(torch.tensor([0.005, 0.995], dtype=torch.float64, device="cpu")).tolist()
    values = values.clamp(low, high)
    return Scale(values.mean().item(), values.std().item(), low, high, (values < -0.3).double().mean().item())


def _plainly_differ(one: Scale, other: Scale, steps_differ: bool) -> bool:
    """Augmentation and noise can widen the spread severalfold, and a new domain can move the mean."""
    narrow, wide = sorted((one, other), key=lambda scale: scale.spread)
    sizes = sorted(np.hypot(scale.mean, scale.spread) for scale in (one, other))
    is_unit = narrow.low >= 0 and narrow.high <= 1
    is_centred = wide.negative > 0.1 and wide.mean < narrow.mean - 0.2
    is_standard = abs(one.mean) < 0.3 and 0.7 < one.spread < 1.4
    if steps_differ:
        return wide.spread > 1.7 * narrow.spread or abs(one.mean - other.mean) > wide.spread
    return bool(sizes[1] > 20 * sizes[0] or (is_unit and is_centred) or (is_standard and sizes[1] > 10 * sizes[0]))


def input_scale(evaluated: Split, ever: Sequence[Split]) -> Finding | None:
    if not evaluated.inputs or (ours := _scale_of(evaluated)) is None:
        return None
    rank = len(evaluated.inputs[0].shape)
    pairs = [(split, _scale_of(split)) for split in ever if split.inputs and len(split.inputs[0].shape) == rank]
    causes = [_cause(split.scaling, evaluated.scaling) for split, _ in pairs]
    if not pairs or not all(
        scale and _plainly_differ(scale, ours, bool(cause)) for (_, scale), cause in zip(pairs, causes)
    ):
        return None
    return Finding(
        "input-scale",
        f"the model's inputs have {ours} in evaluation, but had {pairs[-1][1]} in training",
        origin=causes[-1],
        help=("scale both alike, in the transforms and in the loop",),
    )


def _cause(trained: dict[str, str] | None, evaluated: dict[str, str] | None) -> str | None:
    if trained is None or evaluated is None:
        return None
    # ToTensor and ToDtype do one job, so only a side that has neither lacks it.
    for side, has, lacks in (("evaluation", trained, evaluated), ("training", evaluated, trained)):
        for name in sorted(has, key=lambda name: "Normaliz" not in name):
            if not any(("Normaliz" in name) == ("Normaliz" in other) for other in lacks):
                return f"the {side} transforms lack {name}"
    differing = [name for name in trained if evaluated.get(name, trained[name]) != trained[name]]
    return f"{differing[0]} has other settings in evaluation" if differing else None
