"""`resume`: a saved state that does not fit the loader that has loaded it."""

from __future__ import annotations

from .._core.findings import Finding


def cannot_resume(cause: str, epoch: int, batches: int, skips: bool, is_stream: bool = False) -> Finding:
    """Return the warning for a state that was saved after `batches`. If the loader `skips`, it has passed that many."""
    given = f"{batches:,} batches"
    if batches == 1:
        given = "1 batch"
    if skips:
        problem = f"epoch {epoch} may repeat some samples and miss others: {cause}"
        detail = f"this rank skips {given} like the other ranks, since the run would hang if it began anew alone"
    else:
        problem = f"epoch {epoch} begins anew: {cause}"
        detail = f"the state was saved after {given} of that epoch"
    advice = "to resume in mid-epoch, build the loader as it was; a sampler needs a seed, or a state_dict of its own"
    if is_stream:
        advice = "a stream resumes through its own state_dict() and load_state_dict(), in a loader built as it was"
    return Finding("resume", problem, "warning", action="delivered", details=(detail,), help=(advice,))


def state_not_used(epoch: int) -> Finding:
    """Return the warning for a state that one loader has loaded, while a trainer iterates a copy of that loader."""
    problem = f"the state of epoch {epoch} is not used: a trainer iterates a copy of the loader that loaded it"
    advice = (
        "under Accelerate, save and load the state of wrap(accelerator.prepare(loader)), or use skip_first_batches",
        "under Fabric, put the loader that setup_dataloaders returns in the state for fabric.save and fabric.load",
    )
    return Finding("resume", problem, "warning", action="delivered", help=advice)
