"""`SafeDataLoader`, `wrap` and `safe_collate`."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset, default_collate, default_convert

from .._findings import Finding
from .._options import NAMES, suggestion
from .._policy import Ledger
from . import compat
from .collate import Checked
from .settings import Settings
from .start import start

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader")


def _unwrapped(collate: Any) -> tuple[Any, Checked | None]:
    return (collate.collate, collate) if isinstance(collate, Checked) else (collate, None)


class Checking(DataLoader[_T_co]):
    """What `SafeDataLoader` and a wrapped loader have in common."""

    _settings: Settings
    _ledger: Ledger
    _ahead_of: weakref.ref[Any] | None = None
    _iterator: Any
    collate_fn: Any

    @property
    def findings(self) -> list[Finding]:
        """What this loader has reported: all of it, or the first and the latest 500."""
        return self._ledger.findings

    @property
    def indices(self) -> list[Any] | None:
        """The dataset indices in the batch last yielded, substitutes included. None for a stream."""
        outer = self._ahead_of() if self._ahead_of else None
        return self._ledger.yielded.indices[0 if outer is not None and not outer.end_of_dataloader else 1]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn":
            value = _unwrapped(value)[0]
            if self._settings.options.mode != "off":
                value = Checked(value, self._settings, self._ledger)
            elif value is None:
                value = default_collate if self._auto_collation else default_convert
        super().__setattr__(name, value)

    def __iter__(self) -> Any:
        if getattr(getattr(self, "_iterator", None), "has_lost_workers", False):
            self._iterator = None
        return super().__iter__()

    def _get_iterator(self) -> Any:
        make_stock = super()._get_iterator
        return start(self, self.collate_fn, make_stock) if isinstance(self.collate_fn, Checked) else make_stock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_ledger", "_ahead_of")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _ledger=Ledger())
        self.collate_fn = self.collate_fn


class SafeDataLoader(Checking[_T_co]):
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
    """

    __module__ = "safeloader"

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
        **others: Any,
    ) -> None:
        if isinstance(ignore, Iterator):
            ignore = tuple(ignore)
        given = dict(zip(NAMES, (schema, mode, on_error, max_errors, source, ignore, replay)))
        earlier = _unwrapped(collate_fn)[1]
        self._settings = Settings.read(given, earlier.settings if earlier else None)
        # A trainer's rebuild passes our collate back in, with the same dataset.
        rebuilt = earlier is not None and earlier.ledger.dataset in (None, id(dataset))
        self._ledger = earlier.ledger if earlier is not None and rebuilt else Ledger()
        self._ledger.dataset = id(dataset)
        vars(self).update(given, mode=self._settings.options.mode)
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
        compat.share_on_rebuild(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES:
            self._settings = Settings.read({option: vars(self).get(option) for option in NAMES} | {name: value})
            self.collate_fn = self.collate_fn
            self._iterator = None
        super().__setattr__(name, value)


def _wrapped_class(stock: Any, settings: Settings, ledger: Ledger) -> Any:
    """The checks live on the class, so that they survive a rebuild even where the constructor drops `collate_fn`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _rewrapped, (stock, settings), self.__getstate__()

    body = {"_settings": settings, "_ledger": ledger, "_stock": stock, "__reduce_ex__": reduce}
    return type(stock)(stock.__name__, (Checking, stock), {**body, "__module__": stock.__module__})


def _rewrapped(stock: type, settings: Settings) -> Any:
    return object.__new__(_wrapped_class(stock, settings, Ledger()))


def innermost_loader(loader: Any) -> Any:
    """The `DataLoader` that does the work, or None if this is no loader."""
    inner: Any = vars(loader).get("base_dataloader", loader) if hasattr(loader, "__dict__") else loader  # Accelerate's
    inner = getattr(inner, "__dict__", {}).get("_dataloader", inner)  # Fabric's
    stages = getattr(inner, "__dict__", {}).get("pipeline")  # webdataset's
    inner = stages[0] if isinstance(stages, list) and stages and not isinstance(inner, DataLoader) else inner
    return inner if isinstance(inner, DataLoader) else None


def wrap(loader: _Loader, **options: Any) -> _Loader:
    """Put the checks on a loader that someone else built, and return it. The options are `SafeDataLoader`'s."""
    inner = innermost_loader(loader)
    if inner is None:
        raise TypeError(f"wrap takes a DataLoader, not a {type(loader).__name__}; for a dataset, use SafeDataLoader")
    _extend(inner, options)
    if "base_dataloader" in vars(loader):
        vars(inner)["_ahead_of"] = weakref.ref(loader)  # Accelerate fetches one batch ahead of the one it yields
    elif inner is not loader:
        vars(loader)["findings"] = inner.findings
    return loader


def _extend(loader: Any, options: dict[str, Any]) -> None:
    earlier = _unwrapped(loader.collate_fn)[1]
    inherited = loader._settings if isinstance(loader, Checking) else earlier.settings if earlier else None
    settings = Settings.read(options, inherited)
    if getattr(loader, "_initial_iter_for_state_dict", False):  # a StatefulDataLoader that has started early
        loader.load_state_dict(loader.state_dict())
    if isinstance(loader, SafeDataLoader):
        vars(loader).update(options, _settings=settings, mode=settings.options.mode)
    else:
        ledger = loader._ledger if isinstance(loader, Checking) else earlier.ledger if earlier else Ledger()
        loader.__class__ = _wrapped_class(getattr(loader, "_stock", type(loader)), settings, ledger)
    loader.collate_fn = loader.collate_fn
    loader._iterator = None


def _as_torch_would(samples: Any) -> Any:
    return default_collate(samples) if isinstance(samples, list) else default_convert(samples)


def safe_collate(collate_fn: Callable[[Any], Any] | None = None, **options: Any) -> Callable[[Any], Any]:
    """The sample checks as a collate function, for code that builds its own loader. It takes the same options."""
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError("safe_collate takes a collate function: write safe_collate() or safe_collate(pad, schema=...)")
    collate, earlier = _unwrapped(collate_fn)
    settings = Settings.read(options, earlier.settings if earlier else None)
    if settings.options.mode == "off":
        return collate if collate is not None else _as_torch_would
    return Checked(collate, settings, earlier.ledger if earlier else None)
