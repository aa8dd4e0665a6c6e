"""Finding evidence about a sample's file in its one real load: what that opened, and what its failing frames hold."""

from __future__ import annotations

from typing import Any

from .._core.evidence import Evidence, Source, is_one_file
from .._core.faults import Fault
from .._workers.opened import BatchFiles
from . import field_match, files, sources


def find_evidence(fault: Fault, dataset: Any, key: Any, sample: Any, opened: BatchFiles | None) -> Evidence | None:
    """Return what the load shows. If it has raised, `sample` is a good one of the same batch."""
    error = None
    if fault.aspect == "raised":
        error = fault.error

    own = _opened_by_it_alone(fault, opened)
    held, given = files.from_frames(error)
    if opened is not None:
        held = [source for source in held if source.member or not opened.is_common(source.path)]
    candidates = sources.narrowest([*map(Source, own), *held])
    if not candidates:
        return None

    if files.failed_in_a_decoder(fault.error):
        decoded = given
        if decoded not in held:
            decoded = files.being_decoded(fault.error, candidates)
        if decoded is not None:
            return Evidence("decoding", decoded, candidates)

    only_a_list = Evidence(read=candidates)
    if not is_one_file(candidates) or not _has_opened_the_usual(fault, own, opened):
        return only_a_list
    if not field_match.came_from(fault, candidates[0], field_match.Load(dataset, key, sample, error)):
        return only_a_list
    if own:
        return Evidence("opened", read=candidates)
    return Evidence("frames", read=candidates)


def _opened_by_it_alone(fault: Fault, opened: BatchFiles | None) -> list[str]:
    """Return the data files that the sample has opened, and no good sample has."""
    if opened is None or fault.entry is None:
        return []
    return list(filter(sources.existing, opened.own(fault.entry)))


def _has_opened_the_usual(fault: Fault, own: list[str], opened: BatchFiles | None) -> bool:
    """Return True unless the sample has opened other kinds of file than good samples do, or fewer files."""
    if opened is None:
        return True
    if not all(map(opened.is_usual_kind, own)):
        return False
    # A load that has failed before its other files were opened does not show which of them is at fault.
    return len(own) >= opened.usual_count or files.failed_in_a_decoder(fault.error)
