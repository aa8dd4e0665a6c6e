"""The last step of a diagnosis: say how far the evidence goes, and advise no further."""

from __future__ import annotations

import os

from .._core.faults import Fault
from .._core.findings import Finding, amend, names_a_sample, with_listed_file
from .excuses import rotated_photo
from .images import advise_on_the_image

SCAN_DATASET = "safeloader.scan(dataset) lists every bad sample and groups them by cause"
SCAN_LOADER = SCAN_DATASET.replace("dataset", "loader")
_REPLAY = "to trace it to its file or transform by loading it again, pass replay=True or set SAFELOADER_REPLAY=1"


def conclude(fault: Fault, scan_advice: str | None = SCAN_DATASET, offer_replay: bool = False) -> None:
    """Settle the file of a finding about one sample, and give it a next step if no better one was found."""
    if not names_a_sample(fault.finding):
        return
    if fault.listed is not None:
        fault.finding = with_listed_file(fault.finding, fault.listed, "folder")
    advise_on_the_image(fault)
    if rotated := rotated_photo(fault):
        others = [path for path in fault.finding.files if path != rotated[0]]
        fault.amend(file=rotated[0], files=(rotated[0], *others), evidence="odd", help=(rotated[1],), blame="nothing")
        fault.amend(origin=None)
    finding = fault.finding = amend(fault.finding, blame=fault.finding.blame or "unconfirmed")
    if not finding.help:
        fault.advise(*filter(None, (_about_the_file(finding), scan_advice)))
        if finding.action == "raised" and not fault.fatal and finding.check != "worker-died":
            fault.advise('to train on past bad samples, pass on_error="replace"')
    if offer_replay and fault.aspect != "other" and (finding.file is None or fault.aspect != "raised"):
        fault.advise(_REPLAY)


def _about_the_file(finding: Finding) -> str | None:
    if finding.file is None:
        return None
    if finding.check == "load" and "://" not in finding.file and not os.path.lexists(finding.file):
        folder = os.path.dirname(finding.file) or os.curdir
        if not os.path.isdir(folder):
            return "neither the file nor its folder exists: check the path, the working directory and the mount"
        return "the file does not exist: restore it, or take its sample off the dataset's list"
    if finding.blame != "file":
        return None
    if finding.member:
        return "repair or remove this part of the file"
    if len(finding.files) > 1:
        return "repair the file, or leave out the sample with safeloader.exclude; deleting it could mispair the others"
    return "repair or remove the file"
