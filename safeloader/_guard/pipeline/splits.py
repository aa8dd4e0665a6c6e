"""`split-overlap` and `class-mismatch`: an evaluation against the training that came before it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.datasets import length, spread
from ..._core.findings import Finding
from ..._core.history import EpochFacts
from ..._core.listing import is_a_folder, listing_of
from ..._core.text import brief, cut
from .members import Indices, Members, bases_of, draws_all, members_of, parts_of, reach
from .scale import Inputs

_EXAMPLES = 5


class Signature(NamedTuple):
    """Equal for the epochs of one loader, until its dataset or sampler is given other indices."""

    loader: Any
    data: tuple[Any, ...]  # equal for other loaders too, if they have that dataset and those indices


def signature_of(facts: EpochFacts) -> Signature:
    dataset, sampler = facts.dataset(), facts.sampler()
    held = [getattr(each, "__dict__", {}).get("indices") for each in (dataset, sampler)]
    return Signature(facts.loader, (id(dataset), length(dataset), *((id(each), length(each)) for each in held)))


class Split:
    """What is known of the data behind one loader. It holds nothing of the dataset but numbers."""

    members: Members | None
    numberings: list[dict[Any, Any]]

    def __init__(self, facts: EpochFacts, earlier: Iterable[Split]) -> None:
        dataset, sampler = facts.dataset(), facts.sampler()
        bases = bases_of(dataset)
        self.inputs = Inputs(bases)
        self._dataset, self._data = facts.dataset, signature_of(facts).data
        self._draws_all = draws_all(sampler, dataset)

        # Some programs make a new loader for each epoch, or for each step.
        twin = next((split for split in earlier if self._has_the_samples_of(split)), None)
        if twin is not None:
            self.members, self.numberings = twin.members, twin.numberings
            return
        self.members = members_of(dataset, reach(sampler, dataset))
        self.numberings = list(filter(None, map(_numbering, bases)))

    def _has_the_samples_of(self, other: Split) -> bool:
        is_same_dataset = self._data == other._data and self._dataset() is other._dataset()
        return is_same_dataset and self._draws_all and other._draws_all


def overlap(evaluated: Split, facts: EpochFacts, trained: Sequence[Split], ever: Sequence[Split]) -> Finding | None:
    """Compare an evaluation, whose epoch has these `facts`, with the latest training and with all of it."""
    members = [split.members for split in (evaluated, *ever)]
    if evaluated.members is None or evaluated.members.reuses_files or any(each is None for each in members):
        return None
    by_content = all(each.by_content is not None for each in members if each is not None)
    ours, theirs = _identities([evaluated], by_content), _identities(trained, by_content)
    shared = np.isin(ours, theirs)
    if not shared.any():
        return None
    # A split that lies wholly around or inside the training data is evaluated on purpose.
    if np.isin(theirs, ours).all() or np.isin(ours, _identities(ever, by_content)).all():
        return None
    return Finding(
        "split-overlap",
        f"the splits overlap: {shared.sum():,} of the {len(ours):,} evaluation samples are trained on",
        details=(f"among them are the evaluation's samples {', '.join(_examples(facts, shared))}",),
        help=("cut both splits from one order, as random_split does; scan(train, against=validation) lists all",),
    )


def _identities(splits: Sequence[Split], by_content: bool) -> Indices:
    distinct = {id(split.members): split.members for split in splits if split.members is not None}
    arrays: list[Any] = [members.by_content if by_content else members.by_object for members in distinct.values()]
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _examples(facts: EpochFacts, is_shared: Indices) -> list[str]:
    """Return the index, and any file, of the first few shared samples."""
    dataset = facts.dataset()
    examples: list[str] = []
    start = 0
    for part in parts_of(dataset, reach(facts.sampler(), dataset)):
        places = np.flatnonzero(is_shared[start : start + len(part.inner)])[: _EXAMPLES - len(examples)]
        start += len(part.inner)
        listing = listing_of(part.dataset) if len(places) else None
        for place in places:
            file = "" if listing is None else f" ({cut(listing.path(part.inner[place]), 80)})"
            examples.append(f"{part.outer[place]}{file}")
    return examples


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
