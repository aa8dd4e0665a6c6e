"""The last part of a diagnosis: saying how far the evidence goes, and advising no further."""

from __future__ import annotations

import os

from .._core.evidence import Evidence, Source, with_listed_file
from .._core.faults import Fault
from .._core.findings import Finding, names_a_sample
from . import files, images

SCAN_DATASET = "safeloader.scan(dataset) lists every bad sample and groups them by cause"
SCAN_LOADER = "safeloader.scan(loader) lists every bad sample and groups them by cause"
_REPLAY = "to trace it to its file or transform by loading it again, pass replay=True or set SAFELOADER_REPLAY=1"
_ROTATED = (
    "the file is sound, but has an EXIF rotation, which swaps its sides in some readers: "
    "use ImageOps.exif_transpose(Image.open(path))"
)

_RESTORE = "the file does not exist: restore it, or take its sample off the dataset's list"
_REPAIR = "repair or remove the file"
_REPAIR_A_PART = "repair or remove this part of the file"
_REPAIR_ONE_OF_SEVERAL = (
    "repair the file, or leave out the sample with safeloader.exclude; deleting it could mispair the others"
)
_REPLACE = 'to train on past bad samples, pass on_error="replace"'
ADVICE_TO_LEAVE_OUT = frozenset({_RESTORE, _REPAIR, _REPAIR_A_PART, _REPAIR_ONE_OF_SEVERAL, _REPLACE})


def conclude(fault: Fault, scan_advice: str | None = SCAN_DATASET, offer_replay: bool = False) -> None:
    """Settle the file and blame of a finding about one sample, and give it a next step if it has no help line."""
    if not names_a_sample(fault.finding):
        return

    if fault.listed is not None:
        fault.finding = with_listed_file(fault.finding, fault.listed, "folder")
    images.advise_on_the_image(fault)
    rotated = images.rotated_photo(fault)
    if rotated is not None:
        read = [Source(path) for path in fault.finding.files]
        files.add_evidence(fault, Evidence("odd", Source(rotated), read))
        fault.amend(help=(_ROTATED,), blame="nothing", origin=None)

    if fault.finding.blame is None:
        fault.amend(blame="unconfirmed")
    if not fault.finding.help:
        fault.advise(*_general_advice(fault, scan_advice))
    if offer_replay and _replay_would_tell_more(fault):
        fault.advise(_REPLAY)


def _general_advice(fault: Fault, scan_advice: str | None) -> list[str]:
    """Return the help lines for a fault that no hint fits."""
    finding = fault.finding
    lines = [line for line in (_about_the_file(finding), scan_advice) if line]
    if finding.action == "raised" and not fault.fatal and finding.check != "worker-died":
        lines.append(_REPLACE)
    return lines


def _replay_would_tell_more(fault: Fault) -> bool:
    if fault.aspect == "raised":
        return fault.finding.file is None  # the traceback has shown the transform
    return fault.aspect != "other"


def _about_the_file(finding: Finding) -> str | None:
    """Return what to do about the finding's file. Removal is advised only for one that is proven to be at fault."""
    if finding.file is None:
        return None

    is_local = "://" not in finding.file
    if finding.check == "load" and is_local and not os.path.lexists(finding.file):
        folder = os.path.dirname(finding.file) or os.curdir
        if not os.path.isdir(folder):
            return "neither the file nor its folder exists: check the path, the working directory and the mount"
        return _RESTORE

    if finding.blame != "file":
        return None
    if finding.member:
        return _REPAIR_A_PART
    if len(finding.files) > 1:
        return _REPAIR_ONE_OF_SEVERAL
    return _REPAIR
