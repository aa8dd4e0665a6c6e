"""`resume`: a saved state that does not fit the loader that has loaded it, or that the loop does not go on from."""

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


def state_loaded_too_late(epoch: int) -> Finding:
    """Return the warning for a state that was loaded while the loop already had its iterator."""
    problem = f"the state of epoch {epoch} is not used: the loop reads an iterator that was made before it was loaded"
    advice = "call load_state_dict() before iter(loader); a loader that makes its iterator in __init__ cannot resume"
    return Finding("resume", problem, "warning", action="delivered", help=(advice,))


def resume_used_up(epoch: int) -> Finding:
    """Return the warning for a resumed epoch from which the program took one batch before it began another epoch."""
    problem = f"the resumed epoch {epoch} was left after one batch, and a whole epoch begins in place of its rest"
    advice = "if that was a look such as next(iter(loader)), take it before load_state_dict()"
    return Finding("resume", problem, "warning", action="delivered", help=(advice,))


def state_not_used(epoch: int) -> Finding:
    """Return the warning for a state that one loader has loaded, while a trainer iterates a copy of that loader."""
    problem = f"the state of epoch {epoch} is not used: a trainer iterates a copy of the loader that loaded it"
    advice = (
        "under Accelerate, save and load the state of wrap(accelerator.prepare(loader)), or use skip_first_batches",
        "under Fabric, put the loader that setup_dataloaders returns in the state for fabric.save and fabric.load",
    )
    return Finding("resume", problem, "warning", action="delivered", help=advice)
