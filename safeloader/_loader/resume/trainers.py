"""Where a trainer's loop is when it saves a loader's state. That can be behind the loader, or past its epoch's end."""

from __future__ import annotations

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..._core.boundary import not_checked
from ..._core.findings import Finding
from ..._core.history import NOTHING
from ..._core.text import error_text

_FIT_LOOP_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_NEAREST_CALLERS = 12  # The fit loop is five calls away, or a few more through the user's own `state_dict`.


class LoopPlace(NamedTuple):
    """Where a training loop goes on after a checkpoint, relative to the batches that its loader has given."""

    is_over: bool = False  # True if it needs no more batches of this epoch
    batches_back: int = 0  # how many of the last batches it needs again
    leaves_an_iterator_unused: bool = False  # True if it calls `iter` once more before the next epoch


def lightning_place(deliveries: int, say: Callable[[Finding], None]) -> LoopPlace | None:
    """Return where Lightning will go on, if it is Lightning that asks for a loader's state.

    `deliveries` is the number of batches that the loader's present iterator has given.
    """
    fit_loop = _calling_fit_loop()
    if fit_loop is None:
        return None
    try:
        return _place_of(fit_loop, deliveries)
    except Exception as error:  # These counters are private to Lightning, and saving a checkpoint must not fail.
        say(_unknown_lightning(error))
    return None


def has_no_use_for_a_state(loader: DataLoader[Any], say: Callable[[Finding], None]) -> bool:
    """Return True if a trainer hands this loader a state, though it will take no resumed epoch from it.

    After tuning, Lightning counts from batch 0. Under Accelerate's `dispatch_batches`, only rank 0 reads its loader.
    """
    wrapper = accelerates_wrapper(loader)
    if _dispatches(wrapper):
        return bool(wrapper.state.process_index)
    fit_loop = _calling_fit_loop()
    if fit_loop is None:
        return False
    try:
        return not fit_loop.epoch_loop.restarting
    except Exception as error:  # This flag is private to Lightning.
        say(_unknown_lightning(error))
    return False


def is_called_by_lightning() -> bool:
    """Return True while Lightning saves or loads a loader's state."""
    return _calling_fit_loop() is not None


def _unknown_lightning(error: Exception) -> Finding:
    problem = (
        f"the loader's state is not matched to Lightning's step, whose counters it cannot read ({error_text(error)})"
    )
    return not_checked(problem, "a resume may miss a batch or cut an epoch short; please report your Lightning version")


def _calling_fit_loop() -> Any:
    """Return Lightning's fit loop if the call comes from it. It passes a loader nothing that leads to its trainer."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _NEAREST_CALLERS):
        if frame.f_globals.get("__name__") in _FIT_LOOP_MODULES:
            if frame.f_code.co_name in ("on_save_checkpoint", "_load_combined_loader_states"):
                return frame.f_locals.get("self")
    return None


def _place_of(fit_loop: Any, deliveries: int) -> LoopPlace:
    progress = fit_loop.epoch_loop.batch_progress
    fetcher = fit_loop._data_fetcher  # None once `fit` has returned
    is_at_the_end = progress.is_last_batch or getattr(fetcher, "done", False)
    back = _steps_to_repeat(progress)
    if is_at_the_end and back:
        return LoopPlace(batches_back=back)
    if is_at_the_end:  # The loader may not know: Lightning never exhausts one that has a length.
        return LoopPlace(is_over=True, leaves_an_iterator_unused=fit_loop.trainer.validating)

    fetches_ahead = fetcher is None or hasattr(fetcher, "prefetch_batches")
    if fetches_ahead and fit_loop.max_batches == float("inf"):
        back += 1
    combined = fit_loop._combined_loader._iterator
    if combined is not None and deliveries == combined._idx + 1:  # A later one of several loaders has raised.
        back += 1
    return LoopPlace(batches_back=back)


def _steps_to_repeat(progress: Any) -> int:
    """Return 1 if Lightning runs its present step again after a resume, and else 0."""
    total = progress.total
    if total.ready == total.started == total.processed == total.completed + 1:  # how it knows `on_train_batch_end`
        return 0
    return int(progress.current.ready > progress.current.completed)


def accelerates_wrapper(loader: DataLoader[Any]) -> Any:
    """Return the prepared loader that this one is inside, if `wrap` has been called on that, and else None."""
    return vars(loader).get("_ahead_of", NOTHING)()


def _dispatches(wrapper: Any) -> bool:
    return type(wrapper).__name__ == "DataLoaderDispatcher"


def synchronized_generator(loader: DataLoader[Any]) -> Any:
    """Return the generator that Accelerate sets to rank 0's before each epoch, if there is one."""
    wrapper = accelerates_wrapper(loader)
    if "generator" in (getattr(wrapper, "rng_types", None) or ()):
        return wrapper.synchronized_generator
    return None


def refresh_accelerates_state(loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
    """Give a prepared loader the state to answer with. By itself it asks for one only as it fetches a batch."""
    wrapper = accelerates_wrapper(loader)
    if wrapper is not None:
        wrapper.dl_state_dict = dict(state)


def restorer_of_accelerates_state(loader: DataLoader[Any]) -> Callable[[], None]:
    """Return a function that gives a prepared loader its present state back, for when its next fetch raises.

    It asks for a new state just before that fetch, while it holds a batch that it then never yields.
    """
    wrapper = accelerates_wrapper(loader)
    if wrapper is None:
        return NOTHING
    present = wrapper.dl_state_dict
    weak_loader = weakref.ref(loader)

    def restore() -> None:
        if (loader := weak_loader()) is not None:
            refresh_accelerates_state(loader, present)

    return restore


def state_before_this_round(loader: DataLoader[Any], deliveries: int) -> dict[str, Any] | None:
    """Return a prepared loader's last state, while it is fetching the next batches for all its ranks. Else None.

    Under `dispatch_batches` it asks before each of them, and keeps the last answer, though it has yielded none.
    """
    wrapper = accelerates_wrapper(loader)
    if not _dispatches(wrapper) or wrapper.split_batches or wrapper.submesh_tp:
        return None
    if wrapper.end_of_dataloader or deliveries % wrapper.state.num_processes == 0:
        return None
    return dict(wrapper.dl_state_dict)
