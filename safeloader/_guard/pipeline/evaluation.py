"""The checks of an evaluation against the training that came before it: its samples, its classes and its scale."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from ..._core.history import Batch, EpochFacts
from ..._core.listing import listing_of
from ..._core.text import brief, cut
from ..._core.unwrap import Indices, group_by_innermost
from .colours import Colours, are_alike, are_swapped, is_normalised_again
from .epochs import Epoch, EpochStart, PipelineFault, Split, Watcher
from .inputs import MOST_BATCHES, Inputs, Scale
from .members import Numbering, drawable_keys

_EXAMPLES = 5
_LEAST_BATCHES = 2  # of an evaluation, to judge its scale by
_ENOUGH_IMAGES = 64  # to tell that their colours are those of the training
_ALIKE = 1.3  # two loops scale alike if their factors differ by less


# split-overlap


def split_overlap(start: EpochStart) -> PipelineFault | None:
    """Return a fault if some of the evaluation's samples are in the latest training, and others in none."""
    # What was scored before it joined the training is a pool, as in pseudo-labelling, and no held-out split.
    if not start.is_new:
        return None
    split = start.epoch.split
    if split.members is None or split.members.reuses_files:
        return None
    all_trained = start.training.all_splits()
    by_content = True
    for each in (split, *all_trained):
        if each.members is None:
            return None
        if each.members.by_content is None:
            by_content = False

    evaluated = _sample_numbers([split], by_content)
    trained = _sample_numbers(start.training.latest.values(), by_content)
    is_shared = np.isin(evaluated, trained)
    if not is_shared.any():
        return None
    # A split that lies wholly around or inside the training data is evaluated on purpose.
    if np.isin(trained, evaluated).all() or np.isin(evaluated, _sample_numbers(all_trained, by_content)).all():
        return None
    return PipelineFault(
        f"the splits overlap: {is_shared.sum():,} of the {len(evaluated):,} evaluation samples are trained on",
        "cut both splits from one order, as random_split does; scan(train, against=validation) lists all",
        details=(f"among them are the evaluation's samples {', '.join(_examples(start.epoch.facts, is_shared))}",),
    )


def _sample_numbers(splits: Iterable[Split], by_content: bool) -> Indices:
    """Return the numbers of all the samples of these splits, of which several may share their `Members`."""
    distinct = {id(split.members): split.members for split in splits if split.members is not None}
    arrays = [np.empty(0, np.int64)]
    for members in distinct.values():
        if by_content and members.by_content is not None:
            arrays.append(members.by_content)
        else:
            arrays.append(members.by_object)
    return np.concatenate(arrays)


def _examples(facts: EpochFacts, is_shared: npt.NDArray[np.bool_]) -> list[str]:
    """Return the index, and any file, of the first few shared samples."""
    dataset = facts.dataset()
    examples: list[str] = []
    start = 0
    for group in group_by_innermost(dataset, drawable_keys(facts.sampler(), dataset)):
        end = start + len(group.inner)
        positions = np.flatnonzero(is_shared[start:end])[: _EXAMPLES - len(examples)]
        start = end
        if not len(positions):
            continue
        listing = listing_of(group.dataset)
        for position in positions:
            example = str(group.outer[position])
            if listing is not None:
                example += f" ({cut(listing.path(group.inner[position]), 80)})"
            examples.append(example)
    return examples


# class-mismatch


def class_mismatch(start: EpochStart) -> PipelineFault | None:
    """Return a fault if the evaluation numbers the classes of the training in another way."""
    of_training = [numbering for split in start.training.all_splits() for numbering in split.numberings]
    for evaluated in start.epoch.split.numberings:
        if any(_one_includes_the_other(evaluated, trained) for trained in of_training):
            continue
        for trained in of_training:
            fault = _renumbering(evaluated, trained)
            if fault is not None:
                return fault
    return None


def _one_includes_the_other(one: Numbering, other: Numbering) -> bool:
    return one.items() <= other.items() or other.items() <= one.items()


def _renumbering(evaluated: Numbering, trained: Numbering) -> PipelineFault | None:
    """Return a fault if both have much the same classes, and give some of them different labels."""
    fewer, more = sorted((set(evaluated), set(trained)), key=len)
    is_the_same_task = len(trained) > 1 and fewer <= more and 2 * len(fewer) >= len(more)
    moved = [name for name in evaluated if name in trained and evaluated[name] != trained[name]]
    if not moved or not is_the_same_task:
        return None
    detail = f"the numbers differ for {len(moved)} of {len(fewer)} classes"
    absent = sorted(more - fewer, key=str)
    if absent:
        lacking = "evaluation" if len(evaluated) < len(trained) else "training"
        detail += f", since {lacking} lacks {brief(absent)}"
    name = moved[0]
    return PipelineFault(
        f"class {brief(name)} is {trained[name]} in training, but {evaluated[name]} in evaluation",
        "each dataset numbers its own classes: make the labels of both from one class_to_idx",
        details=(detail,),
    )


# input-scale


class InputScale(Watcher):
    """Compares the inputs of an evaluation with those of the training, as soon as it has enough. It never waits."""

    def __init__(self, start: EpochStart) -> None:
        self._training = start.training
        self._has_passed_on_scale = False

    def see(self, epoch: Epoch, batch: Batch) -> PipelineFault | None:
        inputs = epoch.split.inputs
        is_last = epoch.is_over(batch.sample_count)
        needed = _LEAST_BATCHES
        if is_last:
            needed = min(needed, len(inputs.given))
        if len(inputs.given.arrived()) < needed:
            # Between the repeated calls for a batch its values are not final, so those wait for the next batch.
            self.is_waiting = len(inputs.given) >= needed and not epoch.repeats_calls
            return None
        self.is_waiting = False

        of_training = [split.inputs for split in self._training.all_splits()]
        # Unshuffled data may begin with a quiet class. So where no transform explains it, all of it must differ.
        has_seen_enough = is_last or not epoch.total or batch.known_samples.number >= MOST_BATCHES
        if not self._has_passed_on_scale:
            fault = _fault_of_scale(inputs, of_training)
            if fault is not None:
                self.is_done = fault.origin is not None or has_seen_enough
                return fault if self.is_done else None
            self._has_passed_on_scale = True
        return self._see_colours(epoch, is_last, of_training)

    def _see_colours(self, epoch: Epoch, is_last: bool, of_training: list[Inputs]) -> PipelineFault | None:
        """Judge the colours once the evaluation is over, since one class or scene may have any. Stop if all is well."""
        inputs = epoch.split.inputs
        of_training = [trained for trained in of_training if trained.are_images]
        if not inputs.are_images or not of_training:
            self.is_done = True
            return None
        if not is_last and epoch.batches < MOST_BATCHES:
            if epoch.batches.bit_count() == 1:
                self.is_done = _has_familiar_colours(inputs, of_training)
            return None
        if is_last and len(inputs.given.arrived()) < len(inputs.given):
            self.is_waiting = not epoch.repeats_calls
            return None
        self.is_done = True
        faults = [_fault_of_colours(inputs, trained) for trained in of_training]
        if None in faults or inputs.are_made_up():
            return None
        return faults[0]


def _has_familiar_colours(evaluated: Inputs, of_training: list[Inputs]) -> bool:
    """Return True if enough of the evaluation's images have been seen, and look like those of a training loader."""
    in_evaluation = evaluated.colours()
    if in_evaluation is None or len(in_evaluation.means) < _ENOUGH_IMAGES:
        return False
    in_training = (trained.colours() for trained in of_training)
    return any(colours is None or are_alike(colours, in_evaluation) for colours in in_training)


def _fault_of_colours(evaluated: Inputs, trained: Inputs) -> PipelineFault | None:
    """Return a fault if one side has the images of the other, with their channels swapped or normalised again."""
    in_evaluation = evaluated.colours()
    in_training = trained.colours()
    if in_evaluation is None or in_training is None:
        return None
    declared = trained.normalisations + evaluated.normalisations
    means = f"the channel means are {_means(in_training)} in training, and {_means(in_evaluation)} in evaluation"
    if are_swapped(in_training, in_evaluation, declared):
        return PipelineFault(
            "the first and third colour channels look swapped between training and evaluation, as in BGR and RGB",
            "cv2.imread gives BGR, and Pillow and torchvision give RGB: use cv2.cvtColor(image, cv2.COLOR_BGR2RGB)",
            details=(means,),
        )
    for side, own, other in (("evaluation", in_evaluation, in_training), ("training", in_training, in_evaluation)):
        if is_normalised_again(own, other, declared):
            return PipelineFault(
                f"the model's inputs look normalised twice in {side}, and once otherwise",
                "apply Normalize once: look in the dataset, its transforms, the collate_fn and the loop",
                details=(means,),
            )
    return None


def _means(colours: Colours) -> str:
    return ", ".join(f"{mean:.3g}" for mean in colours.means.mean(axis=0))


def _fault_of_scale(evaluated: Inputs, of_training: list[Inputs]) -> PipelineFault | None:
    """Return a fault if the evaluation's inputs differ from those of every training loader."""
    in_evaluation = evaluated.given.scale()
    if in_evaluation is None or evaluated.are_made_up():
        return None
    fault = None
    for trained in of_training:
        if trained.axes != evaluated.axes:
            continue
        in_training = trained.given.scale()
        origin = _origin_in_the_transforms(trained, evaluated)
        if in_training is None or not _plainly_differ(in_training, in_evaluation, transforms_differ=origin is not None):
            return None
        fault = PipelineFault(
            f"the model's inputs have {in_evaluation} in evaluation, but had {in_training} in training",
            "scale both alike, in the transforms and in the loop",
            origin=origin,
        )
    return fault


def _plainly_differ(trained: Scale, evaluated: Scale, transforms_differ: bool) -> bool:
    """Return True if the scales differ by more than augmentation, noise or a new domain would make them."""
    narrow, wide = sorted((trained, evaluated), key=lambda scale: scale.spread)
    if transforms_differ:
        return wide.spread > 1.7 * narrow.spread or abs(trained.mean - evaluated.mean) > wide.spread
    small, large = sorted(math.hypot(scale.mean, scale.spread) for scale in (trained, evaluated))
    is_standardised = abs(trained.mean) < 0.3 and 0.7 < trained.spread < 1.4
    greatest_ratio = 10 if is_standardised else 20
    if large > small * greatest_ratio:
        return True
    is_from_0_to_1 = narrow.low >= 0 and narrow.high <= 1
    is_centred = wide.negative > 0.1 and wide.mean < narrow.mean - 0.2
    return is_from_0_to_1 and is_centred


def _origin_in_the_transforms(trained: Inputs, evaluated: Inputs) -> str | None:
    """Return how the transforms differ. That explains nothing if one side makes up for it in its loop."""
    if trained.transforms is None or evaluated.transforms is None:
        return None
    difference = _difference(trained.transforms, evaluated.transforms)
    if difference is None:
        return None
    one = trained.factor_of_the_loop()
    other = evaluated.factor_of_the_loop()
    if one is None or other is None or max(one, other) > _ALIKE * min(one, other):
        return None
    return difference


def _difference(trained: dict[str, list[str]], evaluated: dict[str, list[str]]) -> str | None:
    """Return, in words, a scaling transform that one side lacks, repeats or has with other settings."""
    # ToTensor and ToDtype do one job, so only a side that has neither lacks it.
    for side, own, others in (("evaluation", evaluated, trained), ("training", trained, evaluated)):
        own_jobs = set(map(_normalises, own))
        for name in sorted(others, key=_normalises, reverse=True):
            if _normalises(name) not in own_jobs:
                return f"the {side} transforms lack {name}"
        uses = sum(len(own[name]) for name in own if _normalises(name))
        other_uses = sum(len(others[name]) for name in others if _normalises(name))
        if uses == 2 and other_uses == 1:
            return f"the {side} transforms have Normalize twice"
    for name, settings in trained.items():
        if evaluated.get(name, settings)[-1] != settings[-1]:
            return f"{name} has other settings in evaluation"
    return None


def _normalises(name: str) -> bool:
    return "Normaliz" in name
