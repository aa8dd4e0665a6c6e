"""What the checks of the scope "workers" look at: the facts that the workers have sent with their first batches."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple


class UsedGenerator(NamedTuple):
    """A random generator that the dataset holds, and from which a worker has drawn."""

    name: str  # The way to it from the dataset, such as "dataset.transform.rng".
    holder: str  # The name of the class that has it as an attribute.
    first_state: int  # A checksum of its state before the worker drew from it.
    present_state: int
    was_not_reseeded: bool  # It has surely run on from the first state.
    advice: str


class MovedFile(NamedTuple):
    """An open file that a worker has inherited, and whose position has moved since."""

    name: str  # The way to it from the dataset.
    path: str | None


@dataclasses.dataclass
class WorkerEvidence:
    """All that the workers have sent so far in one epoch or scan. The keys of the dicts are the workers' numbers."""

    digests: dict[int, list[int | None]] = dataclasses.field(default_factory=dict)  # Of a stream's first samples.
    used_generators: dict[int, list[UsedGenerator]] = dataclasses.field(default_factory=dict)
    moved_files: list[MovedFile] = dataclasses.field(default_factory=list)
    has_ended: bool = False  # No more will come.
