"""`SafeDataLoader`, `wrap` and `safe_collate`: three ways to put a `CheckedCollate` into a loader's `collate_fn`."""

from __future__ import annotations

import inspect
import pickle
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Generic, Protocol, TypedDict, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert
from typing_extensions import Unpack

from .._checks.main_guard import missing_main_guard
from .._core.checks import MisplacedCheckError
from .._core.errors import OriginalError, sample_error
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Mode, OnError, Options, Rule, suggestion
from .._diagnose.workers import unpicklable
from . import compat
from .collate import CheckedCollate
from .options import NAMES, GivenOptions, read_options, start_log
from .resume.progress import Progress, TrackedSampler
from .resume.trainers import refresh_accelerates_state
from .settings import or_torchs
from .setup_watch import refused_as_empty, start_method_of
from .state import LoaderState
from .stats import LoaderStats, time_epoch
from .trainers import innermost_loader, sampler_id, share_on_rebuild, shuffles

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader")
_Value = TypeVar("_Value")

_KEYWORD_DEFAULTS = {"prefetch_factor": None, "persistent_workers": False, "pin_memory_device": "", "in_order": True}


class _LaterArguments(TypedDict):
    """Arguments that a later torch adds. They pass at run time, and none is listed, so a type checker sees a slip."""


class _CollateWithFindings(Protocol):
    """What `safe_collate` returns, as a user's type checker sees it."""

    findings: list[Finding]

    def __call__(self, samples: Any, /) -> Any: ...


class _Fallback(Generic[_Value]):
    """A read-only property that gives way to an attribute of the same name, which a program may set for its own use."""

    def __init__(self, read: Callable[[Any], _Value]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, loader: Any, owner: type | None = None) -> _Value:
        if loader is None:
            return self  # type: ignore[return-value]
        return self._read(loader)


class CheckedLoader(DataLoader[_T_co]):
    """What `SafeDataLoader` and a wrapped loader have in common.

    Whatever is assigned to its `collate_fn` is wrapped in a `CheckedCollate` with the present options. So
    `loader.collate_fn = loader.collate_fn` is how a change of the options takes effect.
    """

    _safe_options: Options
    _safe_state: LoaderState
    _foreign_names: Collection[str] = ()  # names of options that the program uses for attributes of its own
    _iterator: Any
    collate_fn: Any

    @_Fallback
    def findings(self) -> list[Finding]:
        """What this loader has reported: all of it, or the first and the latest 500."""
        return self._safe_state.journal.findings

    @_Fallback
    def indices(self) -> list[Any] | None:
        """The dataset indices in the batch last yielded, substitutes included. None where they are not known."""
        if self._safe_options.mode == "off":
            return None
        fetched = self._safe_state.history.fetched(sampler_id(self))
        is_ahead = fetched.is_ahead()
        if is_ahead is None:
            return None
        if is_ahead:  # A wrapper has fetched one batch more than it has yielded.
            return fetched.before
        return fetched.last

    @_Fallback
    def stats(self) -> LoaderStats:
        """The `batches` of the present or last epoch, and the seconds that the loop spent `waiting` and `working`."""
        return self._safe_state.timing.stats()

    def __setattr__(self, name: str, value: Any) -> None:
        """Put the checks around a new `collate_fn`, and apply a new value of an option."""
        if name == "collate_fn":
            value = self._with_checks(_without_checks(value))
        elif name in NAMES and name not in self._foreign_names:
            if hasattr(self, "_safe_options"):  # A subclass may set attributes before it calls our constructor.
                self._set_option(name, value)
        super().__setattr__(name, value)

    def _with_checks(self, collate: Any) -> Any:
        """Return what goes into `collate_fn` for this collate of the user's."""
        if self._safe_options.mode == "off":
            return or_torchs(collate, self.batch_sampler is not None)
        state = self._safe_state
        state.sampler_ids.add(sampler_id(self))
        return CheckedCollate(collate, self._safe_options, state, state.journal.findings)

    def _set_option(self, name: str, value: Any) -> None:
        """Change an option from the next epoch on.

        A value that the option cannot have, as in `loader.mode = "train"`, is the program's own, and changes nothing.
        """
        try:
            options = read_options({name: value}, self._safe_options, resets=True)
        except MisplacedCheckError:  # The id of one of the guard's checks can only be meant for us.
            raise
        except (TypeError, ValueError):
            if type(self) is SafeDataLoader and _is_surely_meant_for_us(name, value):
                raise
            self._safe_state.own_attributes[name] = value
            return
        start_log(options)
        if hasattr(type(self), "_stock"):  # A wrapped loader has its options on its class.
            type(self)._safe_options = options
        else:
            self._safe_options = options
        _apply_options(self)

    def __iter__(self) -> Any:
        """Begin an epoch. If a worker that is not forked cannot be started, the error says why."""
        if getattr(getattr(self, "_iterator", None), "has_lost_workers", False):
            self._iterator = None  # torch would use it again, for its persistent workers.
        try:
            return self._begin_epoch()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            self._raise_explained(error, _pickling_finding(self, error))
            raise
        except (ConnectionError, EOFError) as error:  # A new worker has died before it has read its arguments.
            if self.num_workers:
                self._raise_explained(error, missing_main_guard(start_method_of(self)))
            raise

    def _begin_epoch(self) -> Any:
        began = time.perf_counter()
        state = self._safe_state
        if _saves_with_ours(self):
            sampler = super()._index_sampler
            iterator = _progress_of(self).begin_epoch(self, sampler, state, self._safe_options, super().__iter__)
        else:
            iterator = super().__iter__()
        if compat.is_torchs_kind(iterator):
            time_epoch(iterator, state.timing, began)
        return iterator

    @property
    def _index_sampler(self) -> Any:
        """The sampler that torch draws from. An iterator gets it behind a stand-in that notes the epoch's position."""
        sampler = super()._index_sampler
        progress = vars(self).get("_safe_progress")
        if progress is None or progress.starting is None:
            return sampler
        return TrackedSampler(sampler, progress)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place in the run, as a small dict that loads under `weights_only=True`."""
        if not _saves_with_ours(self):
            return super().state_dict()  # type: ignore[misc, no-any-return]
        return _progress_of(self).save(self, self._safe_state, self._safe_options)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next epoch give the batches that the loop had not been given when the state was saved.

        If the state does not fit this loader, that epoch begins anew with a `resume` warning.

        Raises:
            TypeError: The state is no dict.
            ValueError: The dict is no state, is damaged, or has a later version.
        """
        if _saves_with_ours(self):
            _progress_of(self).load(self, state_dict, self._safe_state, self._safe_options)
        else:
            super().load_state_dict(state_dict)  # type: ignore[misc]

    def _raise_explained(self, error: Exception, finding: Finding | None) -> None:
        """Raise the finding as an error that is also of this one's class, unless there is none or its check is off."""
        options = self._safe_options
        if finding is None or options.mode == "off" or finding.check in options.ignore:
            return
        (finding,) = self._safe_state.journal.record([finding], options)
        raise sample_error(finding, OriginalError.of(error, keep_class=True)) from error

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes for a copy or a pickle, which starts with a state of its own."""
        left_behind = ("_safe_state", "_safe_progress", "_ahead_of")
        return {name: value for name, value in vars(self).items() if name not in left_behind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _safe_state=LoaderState(None, state.get("dataset")))
        self.collate_fn = self.collate_fn


class SafeDataLoader(CheckedLoader[_T_co]):
    """A `DataLoader` that checks every sample and names the one at fault.

    The arguments up to `in_order` are `DataLoader`'s, and mean what they mean there. Any that a later torch adds is
    passed on too. `in_order=False` needs torch 2.6 or newer.

    An option may also be set as an attribute, as in `loader.schema = "3×H×W"`. That applies from the next epoch, and
    keeps the other options. A value that the option cannot have, as in `loader.mode = "train"`, is the program's own
    attribute and changes nothing. Only a bad `on_error`, `max_errors` or schema string raises, and so does an id of the
    guard's in `ignore` or `enforce`. A program may also set `findings`, `stats` and `indices` for its own use.

    Args:
        schema: What one sample looks like, such as `"3×H×W"` or `("float32[T, 80]", "int[] in 0..9")`.
        mode: `"strict"`, `"warn"` or `"off"`. By default `SAFELOADER_MODE`, else strict.
        on_error: `"raise"`, `"replace"` or `"drop"`: what to do with a bad sample. By default the mode decides.
        max_errors: How many samples an epoch may leave out: a count, a share or `math.inf`. A share allows 10 plus
            that share of the samples seen. By default 0.05.
        source: A function from index to file path, where the file is not found without it. It serves one dataset.
        ignore: The id of one of the loader's checks to switch off, or several. An id of the guard's raises
            `ValueError`.
        replay: Whether a bad sample may be loaded again, in a child process, to find its file and transform. By default
            `SAFELOADER_REPLAY`, else only for an error that is about to be raised.
        validate: Your own rule for a sample. Returning False or a reason, or raising, makes the sample bad. Of a list
            of rules, the first that refuses is reported.
        validate_batch: The same for a collated batch. Its finding has the `batch_indices`.
        enforce: The id of one of the loader's warnings to treat as an error, or several.
        retries: How many more times a load is tried after a transient error, such as a time-out. By default 0.

    Attributes:
        findings (list[Finding]): What this loader has reported: all of it, or the first and the latest 500.
        stats (LoaderStats): The batches of the present or last epoch, and how long the loop waited for them.
        indices (list[Any] | None): The dataset indices of the batch that this thread got last, substitutes included,
            in the order that the collate was given them. It is None for a stream, in off mode, where another thread
            fetches ahead, and while Accelerate runs a copy in its place that has not been given to `wrap`.
    """

    # An option that was not given reads as its default. A program may keep values of its own under these names.
    schema: Any = None
    mode: Any
    on_error: Any = None
    max_errors: Any = None
    source: Any = None
    ignore: Any = ()
    replay: Any = None
    validate: Any = None
    validate_batch: Any = None
    enforce: Any = ()
    retries: Any = None

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        schema: Any = None,
        mode: Mode | None = None,
        on_error: OnError | None = None,
        max_errors: int | float | None = None,
        source: Callable[[Any], Any] | None = None,
        ignore: str | Iterable[str] = (),
        replay: bool | None = None,
        validate: Rule | Sequence[Rule] | None = None,
        validate_batch: Rule | Sequence[Rule] | None = None,
        enforce: str | Iterable[str] = (),
        retries: int | None = None,
        **others: Unpack[_LaterArguments],
    ) -> None:
        # An iterator could be read only once, and a trainer that rebuilds the loader reads these again.
        if isinstance(ignore, Iterator):
            ignore = tuple(ignore)
        if isinstance(enforce, Iterator):
            enforce = tuple(enforce)
        given = {
            "schema": schema,
            "mode": mode,
            "on_error": on_error,
            "max_errors": max_errors,
            "source": source,
            "ignore": ignore,
            "replay": replay,
            "validate": validate,
            "validate_batch": validate_batch,
            "enforce": enforce,
            "retries": retries,
        }
        inherited = None
        if isinstance(collate_fn, CheckedCollate):
            given = _without_the_programs_own(given, collate_fn)
            inherited = collate_fn.options_for(dataset, bool(shuffle))
        # torch's constructor sets `collate_fn`, which needs these two.
        self._safe_state = _state_for(dataset, collate_fn)
        self._safe_options = start_log(read_options(given, inherited))
        self._show_options(given | {"mode": self._safe_options.mode})
        keywords = _without_torchs_defaults(
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **others,
        )
        try:
            super().__init__(
                dataset,
                batch_size,
                shuffle,
                sampler,
                batch_sampler,
                num_workers,
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                **keywords,
            )
        except TypeError:
            _refuse_unknown_arguments(keywords)
            raise
        except ValueError as error:
            self._raise_explained(error, refused_as_empty(dataset, error))
            raise
        share_on_rebuild(self)

    def _show_options(self, given: dict[str, Any]) -> None:
        """Store the options as attributes, from which Lightning rebuilds a loader.

        A subclass's own attributes and methods of the same names stay as they are.
        """
        for name, value in given.items():
            is_the_subclasses = getattr(type(self), name, None) != getattr(SafeDataLoader, name, None)
            if name in vars(self):
                self._safe_state.own_attributes[name] = vars(self)[name]
            elif not is_the_subclasses and not _is_default(value):
                vars(self)[name] = value


def wrap(loader: _Loader, **options: Unpack[GivenOptions]) -> _Loader:
    """Put the checks on a loader that someone else built, and return that same loader.

    It gains the attributes and methods of a `SafeDataLoader`, but keeps any of those names that it already has. If its
    class has a `state_dict`, it keeps `load_state_dict` too. A type checker still sees the class that was passed in.

    Args:
        loader: A `DataLoader`, or the wrapper that Accelerate, Fabric or webdataset has put around one.
        **options: Those of `SafeDataLoader`, from `schema` to `retries`.
    """
    inner: Any = innermost_loader(loader)
    if inner is None:
        raise TypeError(f"wrap takes a DataLoader, not a {type(loader).__name__}; for a dataset, use SafeDataLoader")
    add_checks(inner, dict(options))
    if "base_dataloader" in vars(loader):  # Accelerate's wrapper fetches ahead, and passes `.findings` on by itself.
        vars(inner)["_ahead_of"] = weakref.ref(loader)
        if _saves_with_ours(inner):
            refresh_accelerates_state(inner, inner.state_dict())
    elif inner is not loader:
        vars(loader).setdefault("findings", inner._safe_state.journal.findings)
    return loader


def safe_collate(
    collate_fn: Callable[[Any], Any] | None = None, **options: Unpack[GivenOptions]
) -> _CollateWithFindings:
    """Return a collate function with the checks, for code that builds its own loader.

    It may serve several loaders, and its `.findings` has those of them all. Loaders with the same dataset, kind of
    sampler and batch size count as one that a trainer has rebuilt. In off mode the result is a plain collate function,
    which has no `.findings`.

    Args:
        collate_fn: Your own collate. By default torch's.
        **options: Those of `SafeDataLoader`, from `schema` to `retries`.
    """
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError("safe_collate takes a collate function: write safe_collate() or safe_collate(pad, schema=...)")
    inherited = None
    findings: list[Finding] = []
    if isinstance(collate_fn, CheckedCollate):
        inherited = collate_fn.options
        findings = collate_fn.findings
    parsed = start_log(read_options(options, inherited))
    collate: Callable[[Any], Any] | None = _without_checks(collate_fn)
    if parsed.mode != "off":
        return CheckedCollate(collate, parsed, None, findings)
    if collate is None:
        collate = _as_torch_would
    return cast(_CollateWithFindings, collate)


def add_checks(loader: Any, given: dict[str, Any], foreign: Collection[str] = ()) -> None:
    """Put the checks on a `DataLoader`, or change the options of one that has them.

    The attributes that it has under the names of options stay its own, and so do those named in `foreign`.
    """
    options = start_log(read_options(given, _present_options(loader)))
    if getattr(loader, "_initial_iter_for_state_dict", False):
        # A `StatefulDataLoader` has made its iterator early, to save its state. A new one must go on from there.
        loader.load_state_dict(loader.state_dict())
    if isinstance(loader, SafeDataLoader):
        for name, value in (given | {"mode": options.mode}).items():
            if name not in loader._safe_state.own_attributes:
                vars(loader)[name] = value
        vars(loader)["_safe_options"] = options  # Lightning would record an assignment, and repeat it on a rebuild.
    elif isinstance(loader, CheckedLoader):
        stock = getattr(loader, "_stock", type(loader))
        loader.__class__ = _wrapped_class(stock, options, loader._safe_state, loader._foreign_names)
    else:
        state = _state_for(loader.dataset, loader.collate_fn)
        names_in_use = [name for name in NAMES if hasattr(loader, name)]
        loader.__class__ = _wrapped_class(type(loader), options, state, {*foreign, *names_in_use})
    _apply_options(loader)


def _progress_of(loader: CheckedLoader[Any]) -> Progress:
    """Return the loader's own progress. Loaders that share a `LoaderState` may each be in an epoch of their own."""
    if "_safe_progress" not in vars(loader):
        vars(loader)["_safe_progress"] = Progress()
    progress: Progress = vars(loader)["_safe_progress"]
    return progress


def _saves_with_ours(loader: CheckedLoader[Any]) -> bool:
    """Return False if a wrapped class, or another base of a subclass, has a `state_dict`. The loader keeps that."""
    return not hasattr(super(CheckedLoader, loader), "state_dict")


def _present_options(loader: DataLoader[Any]) -> Options | None:
    """Return the options that a loader or its collate already has, if any."""
    if isinstance(loader, CheckedLoader):
        return loader._safe_options
    if isinstance(loader.collate_fn, CheckedCollate):
        return loader.collate_fn.options_for(loader.dataset, shuffles(loader))
    return None


def _apply_options(loader: CheckedLoader[Any]) -> None:
    """Have the next epoch run with the loader's present options."""
    loader.collate_fn = loader.collate_fn
    loader._iterator = None  # Persistent workers have the old ones.


def _wrapped_class(stock: Any, options: Options, state: LoaderState, foreign: Collection[str]) -> Any:
    """Return a subclass of `stock` for one wrapped loader, under the same name.

    The options and the state live on the class, so that they survive a trainer's rebuild even where the constructor
    drops `collate_fn`.
    """

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would look this class up by its name, and find the stock one.
        return _rewrapped, (stock, self._safe_options, foreign), self.__getstate__()

    body = {
        "__module__": stock.__module__,
        "__reduce_ex__": reduce,
        "_safe_options": options,
        "_safe_state": state,
        "_stock": stock,
        "_foreign_names": foreign,
    }
    for name in ("indices", "findings", "stats", "state_dict", "load_state_dict"):
        if hasattr(stock, name):  # The class has its own use for the name.
            body[name] = inspect.getattr_static(stock, name)
    metaclass = type(stock)
    return metaclass(stock.__name__, (CheckedLoader, stock), body)


def _rewrapped(stock: type, options: Options, foreign: Collection[str]) -> Any:
    """Return an empty wrapped loader, for pickle or `copy` to fill. Pickles refer to this function by its name."""
    return object.__new__(_wrapped_class(stock, options, LoaderState(), foreign))


def _without_checks(collate: Any) -> Any:
    """Return the user's own collate, which may be inside one of ours."""
    if isinstance(collate, CheckedCollate):
        return collate.collate
    return collate


def _state_for(dataset: Any, collate: Any) -> LoaderState:
    """Return the state for a loader of this dataset that has been given this collate.

    A trainer's rebuild passes the collate of one of our loaders back in, with the same dataset, and shares its state.
    """
    if not isinstance(collate, CheckedCollate):
        return LoaderState(None, dataset)
    if collate.owner is None:  # It is a `safe_collate`, whose `.findings` has those of every loader that it serves.
        return LoaderState(Journal(shared=collate.findings), dataset)
    if collate.owner.dataset_id == id(dataset):
        return collate.owner
    return LoaderState(None, dataset)


def _without_the_programs_own(given: dict[str, Any], collate: CheckedCollate) -> dict[str, Any]:
    """Return the options without the program's own attributes, which Lightning passes back in when it rebuilds."""
    if collate.owner is None:
        return given
    own = collate.owner.own_attributes
    return {name: value for name, value in given.items() if name not in own or own[name] is not value}


def _is_default(value: Any) -> bool:
    """Return True for None and `()`. It does not use `==`, which a program's value may answer with an array."""
    if type(value) is tuple:
        return not value
    return value is None


def _is_surely_meant_for_us(name: str, value: Any) -> bool:
    """Return True if a bad value is a slip. The other options have names that programs use for ends of their own."""
    if name == "schema":
        return isinstance(value, str)
    return name in ("on_error", "max_errors")


def _without_torchs_defaults(**keywords: Any) -> dict[str, Any]:
    """Return the keyword arguments that `DataLoader` must be given. Not every torch has all that we list."""
    for name, default in _KEYWORD_DEFAULTS.items():
        if keywords[name] == default:
            del keywords[name]
    return keywords


def _refuse_unknown_arguments(names: Iterable[str]) -> None:
    """Raise for a name that neither `DataLoader` nor we take. torch's own error could not suggest one of ours."""
    known = [*inspect.signature(DataLoader.__init__).parameters, *NAMES]
    for name in names:
        if name in known:
            continue
        if name in _KEYWORD_DEFAULTS:
            raise TypeError(f"the DataLoader of torch {torch.__version__} has no argument {name!r}") from None
        raise TypeError(f"SafeDataLoader has no argument {name!r}{suggestion(name, known)}") from None


def _pickling_finding(loader: CheckedLoader[Any], error: Exception) -> Finding | None:
    """Return the finding that names the part of the loader that could not go to a worker, if that is the error."""
    options = loader._safe_options
    if not loader.num_workers or options.mode == "off" or "transfer" in options.ignore:
        return None
    return unpicklable(
        error,
        dataset=loader.dataset,
        worker_init_fn=loader.worker_init_fn,
        validate=options.validate,
        validate_batch=options.validate_batch,
        collate_fn=_without_checks(loader.collate_fn),
    )


def _as_torch_would(samples: Any) -> Any:
    """Collate as `DataLoader` does by default. This is what `safe_collate()` returns when the checks are off."""
    if isinstance(samples, list):
        return default_collate(samples)
    return default_convert(samples)
