"""`SafeDataLoader`, `wrap` and `safe_collate`."""

from __future__ import annotations

import inspect
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, Dataset, default_collate, default_convert

from .._core.errors import Cause, sample_error
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Options, suggestion
from .._diagnose.excuses import unpicklable
from .collate import CheckedCollate
from .link import or_torchs
from .options import NAMES, read_options, start_log
from .state import LoaderState
from .trainers import innermost_loader, sampler_id, share_on_rebuild, shuffles

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader")
_Value = TypeVar("_Value")


def _unwrapped(collate: Any) -> tuple[Any, CheckedCollate | None]:
    return (collate.collate, collate) if isinstance(collate, CheckedCollate) else (collate, None)


def _state_for(dataset: Any, earlier: CheckedCollate | None) -> LoaderState:
    """A trainer's rebuild passes our collate back in, with the same dataset."""
    if earlier is not None and earlier.owner is not None:
        return earlier.owner if earlier.owner.dataset_id == id(dataset) else LoaderState(None, dataset)
    return LoaderState(Journal(shared=earlier.findings if earlier else None), dataset)


def _is_surely_meant_for_us(name: str, value: Any) -> bool:
    """Return True if a bad value is a slip. The other options have names that programs use for ends of their own."""
    return name in ("on_error", "max_errors") or (name == "schema" and isinstance(value, str))


def _without_the_programs_own(given: dict[str, Any], earlier: CheckedCollate | None) -> dict[str, Any]:
    """Lightning rebuilds a loader from its attributes, and so passes the program's own ones back in as options."""
    if earlier is None or earlier.owner is None:
        return given
    own = earlier.owner.own_attributes
    return {name: value for name, value in given.items() if name not in own or own[name] is not value}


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
    """What `SafeDataLoader` and a wrapped loader have in common."""

    _safe_options: Options
    _safe_state: LoaderState
    _foreign_names: Collection[str] = ()  # of options, which the program uses for attributes of its own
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
        if (is_ahead := fetched.is_ahead()) is None:
            return None
        return fetched.before if is_ahead else fetched.last

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn":
            value = self._with_checks(_unwrapped(value)[0])
        elif name in NAMES and name not in self._foreign_names and hasattr(self, "_safe_options"):
            self._set_option(name, value)
        super().__setattr__(name, value)

    def _with_checks(self, collate: Any) -> Any:
        if self._safe_options.mode == "off":
            return or_torchs(collate, self.batch_sampler is not None)
        self._safe_state.sampler_ids.add(sampler_id(self))
        return CheckedCollate(collate, self._safe_options, self._safe_state, self._safe_state.journal.findings)

    def _set_option(self, name: str, value: Any) -> None:
        """A value that is no option's is the program's own, such as `loader.mode = "train"`, and changes nothing."""
        try:
            options = read_options({name: value}, self._safe_options, resets=True)
        except (TypeError, ValueError):
            if type(self) is SafeDataLoader and _is_surely_meant_for_us(name, value):
                raise
            self._safe_state.own_attributes[name] = value
            return
        start_log(options)
        if hasattr(type(self), "_stock"):
            type(self)._safe_options = options
        else:
            self._safe_options = options
        self.collate_fn = self.collate_fn
        self._iterator = None

    def __iter__(self) -> Any:
        if getattr(getattr(self, "_iterator", None), "has_lost_workers", False):
            self._iterator = None
        try:
            return super().__iter__()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            options, collate = self._safe_options, _unwrapped(self.collate_fn)[0]
            parts = {"dataset": self.dataset, "worker_init_fn": self.worker_init_fn, "validate": options.validate}
            checked = self.num_workers and options.mode != "off" and "transfer" not in options.ignore
            if not checked or not (finding := unpicklable(error, **parts, collate_fn=collate)):
                raise
            (finding,) = self._safe_state.journal.record([finding], options)
            raise sample_error(finding, Cause.of(error, keep_class=True)) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_safe_state", "_ahead_of")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _safe_state=LoaderState(None, state.get("dataset")))
        self.collate_fn = self.collate_fn


class SafeDataLoader(CheckedLoader[_T_co]):
    """A `DataLoader` that checks every sample and names the one at fault. It takes all of `DataLoader`'s arguments.

    Args:
        schema: What one sample looks like, such as `"3×H×W"` or `("float32[T, 80]", "int[] in 0..9")`.
        mode: `"strict"`, `"warn"` or `"off"`. By default `SAFELOADER_MODE`, else strict.
        on_error: `"raise"`, `"replace"` or `"drop"`: what to do with a bad sample, whatever the mode.
        max_errors: How many samples may be left out in an epoch: a count, or 10 plus a share of those seen (0.05).
        source: A function from index to file path, where the file is not found without it.
        ignore: The id of a check to switch off, or several.
        replay: Whether a bad sample may be loaded again, in a child process, to find its file and transform. By default
            `SAFELOADER_REPLAY`, else only for an error that is about to be raised.
        validate: Your own rule for a sample. Returning False or a reason, or raising, makes the sample bad.
        enforce: The id of a warning to treat as an error, or several.
        retries: How many more times a load is tried after a transient error, such as a time-out. By default 0.
    """

    __module__ = "safeloader"
    schema: Any = None
    on_error = max_errors = source = replay = validate = retries = None
    ignore: Any = ()
    enforce: Any = ()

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
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        schema: Any = None,
        mode: str | None = None,
        on_error: str | None = None,
        max_errors: int | float | None = None,
        source: Callable[[Any], Any] | None = None,
        ignore: str | Iterable[str] = (),
        replay: bool | None = None,
        validate: Callable[[Any], Any] | None = None,
        enforce: str | Iterable[str] = (),
        retries: int | None = None,
        **others: Any,
    ) -> None:
        if isinstance(ignore, Iterator):
            ignore = tuple(ignore)
        if isinstance(enforce, Iterator):
            enforce = tuple(enforce)
        values = schema, mode, on_error, max_errors, source, ignore, replay, validate, enforce, retries
        earlier = _unwrapped(collate_fn)[1]
        given = _without_the_programs_own(dict(zip(NAMES, values)), earlier)
        self._safe_state = _state_for(dataset, earlier)
        inherited = None if earlier is None else earlier.options_for(dataset, bool(shuffle))
        self._safe_options = start_log(read_options(given, inherited))
        self._show_options(given | {"mode": self._safe_options.mode})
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
                **others,
            )
        except TypeError:
            known = [*inspect.signature(DataLoader.__init__).parameters, *NAMES]
            for name in (name for name in others if name not in known):
                raise TypeError(f"SafeDataLoader has no argument {name!r}{suggestion(name, known)}") from None
            raise
        share_on_rebuild(self)

    def _show_options(self, given: dict[str, Any]) -> None:
        """Lightning rebuilds a loader from its attributes. A subclass's own attributes and methods stay as they are."""
        for name, value in given.items():
            is_the_subclasses = getattr(type(self), name, None) != getattr(SafeDataLoader, name, None)
            is_default = value is None or (type(value) is tuple and not value)
            if name in vars(self):
                self._safe_state.own_attributes[name] = vars(self)[name]
            elif not is_the_subclasses and not is_default:
                vars(self)[name] = value


def _wrapped_class(stock: Any, options: Options, state: LoaderState, foreign: Collection[str]) -> Any:
    """The checks live on the class, so that they survive a rebuild even where the constructor drops `collate_fn`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _rewrapped, (stock, self._safe_options, foreign), self.__getstate__()

    body = {
        "_safe_options": options,
        "_safe_state": state,
        "_stock": stock,
        "_foreign_names": foreign,
        "__reduce_ex__": reduce,
    }
    for name in ("indices", "findings"):
        if hasattr(stock, name):  # The class has its own use for the name.
            body[name] = inspect.getattr_static(stock, name)
    return type(stock)(stock.__name__, (CheckedLoader, stock), {**body, "__module__": stock.__module__})


def _rewrapped(stock: type, options: Options, foreign: Collection[str]) -> Any:
    return object.__new__(_wrapped_class(stock, options, LoaderState(), foreign))


def wrap(loader: _Loader, **options: Any) -> _Loader:
    """Put the checks on a loader that someone else built, and return it. The options are `SafeDataLoader`'s."""
    inner: Any = innermost_loader(loader)
    if inner is None:
        raise TypeError(f"wrap takes a DataLoader, not a {type(loader).__name__}; for a dataset, use SafeDataLoader")
    add_checks(inner, options)
    if "base_dataloader" in vars(loader):
        vars(inner)["_ahead_of"] = weakref.ref(loader)
    elif inner is not loader:
        vars(loader).setdefault("findings", inner._safe_state.journal.findings)
    return loader


def add_checks(loader: Any, given: dict[str, Any], foreign: Collection[str] = ()) -> None:
    """The loader's attributes that are named as options stay its own, and so do those in `foreign`."""
    earlier, ours = _unwrapped(loader.collate_fn)[1], isinstance(loader, CheckedLoader)
    inherited = None
    if ours:
        inherited = loader._safe_options
    elif earlier is not None:
        inherited = earlier.options_for(loader.dataset, shuffles(loader))
    options = start_log(read_options(given, inherited))
    if getattr(loader, "_initial_iter_for_state_dict", False):  # a StatefulDataLoader that has started early
        loader.load_state_dict(loader.state_dict())
    if isinstance(loader, SafeDataLoader):
        own = loader._safe_state.own_attributes
        shown = {name: value for name, value in (given | {"mode": options.mode}).items() if name not in own}
        vars(loader).update(shown, _safe_options=options)
    else:
        state = loader._safe_state if ours else _state_for(loader.dataset, earlier)
        foreign = loader._foreign_names if ours else {*foreign, *(name for name in NAMES if hasattr(loader, name))}
        loader.__class__ = _wrapped_class(getattr(loader, "_stock", type(loader)), options, state, foreign)
    loader.collate_fn = loader.collate_fn
    loader._iterator = None


def _as_torch_would(samples: Any) -> Any:
    return default_collate(samples) if isinstance(samples, list) else default_convert(samples)


def safe_collate(collate_fn: Callable[[Any], Any] | None = None, **options: Any) -> Callable[[Any], Any]:
    """The sample checks as a collate function, for code that builds its own loader. It takes the same options."""
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError("safe_collate takes a collate function: write safe_collate() or safe_collate(pad, schema=...)")
    collate, earlier = _unwrapped(collate_fn)
    parsed = start_log(read_options(options, earlier.options if earlier else None))
    if parsed.mode == "off":
        return collate if collate is not None else _as_torch_would
    return CheckedCollate(collate, parsed, None, earlier.findings if earlier else [])
