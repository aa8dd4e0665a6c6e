"""The collate function that carries the checks: the one thing that every trainer keeps when it rebuilds a loader."""

from __future__ import annotations

import dataclasses
import os
import threading
import uuid
import weakref
from typing import Any

from .._checks.drift import Steadiness
from .._policy import Ledger
from . import compat, spares
from .assemble import Assembler
from .delivery import Delivery, Doorstep
from .fetch import make_fetcher
from .link import Link
from .parcel import Draft
from .settings import Settings
from .transport import Receiver

_thread = threading.local()


class InCharge:
    """While a fetcher runs these checks, an inner collate with the same settings need not run them again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        vars(_thread).setdefault("settings", []).append(self._settings)

    def __exit__(self, *details: object) -> None:
        _thread.settings.pop()


class Checked:
    """Wraps `collate`, where None stands for torch's default. Seeing one of these, torch makes our fetcher."""

    def __init__(self, collate: Any, settings: Settings, ledger: Ledger | None = None) -> None:
        self.collate, self.settings = collate, settings
        self.link: Link | None = None
        self.sampler: bytes | None = None
        self.token = uuid.uuid4().hex
        self._set_up(ledger or Ledger())

    def _set_up(self, ledger: Ledger) -> None:
        compat.route_fetchers(Checked, make_fetcher)
        self.ledger, self.steadiness, self.in_charge = ledger, Steadiness(), InCharge(self.settings)
        self._direct: _Direct | None = None
        doorstep, me = Doorstep(), weakref.ref(self)
        self._receiver = Receiver(self.token, lambda parcel: doorstep.open(me(), parcel))  # type: ignore[arg-type]
        weakref.finalize(self, doorstep.abandon)

    @property
    def findings(self) -> list[Any]:
        return self.ledger.findings

    def linked(self, link: Link) -> Checked:
        """A copy for one of our own iterators."""
        twin = object.__new__(Checked)
        vars(twin).update(vars(self), link=link)
        return twin

    def __call__(self, samples: Any) -> Any:
        """Only code that bypasses our fetcher gets here."""
        if self._direct is None or self._direct.pid != os.getpid():
            self._direct = _Direct(self, batched=isinstance(samples, (list, tuple)))
        if self.settings in getattr(_thread, "settings", ())[-1:]:
            return self._direct.assembler.collate_fn(samples)
        with self.in_charge:
            return self._direct.run(samples)

    def __getattr__(self, name: str) -> Any:
        # Trainers look for attributes such as `tokenizer` on a collator.
        if name.startswith("__") or "collate" not in vars(self):
            raise AttributeError(name)
        return getattr(self.collate, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("collate") if "_receiver" in vars(self) and name not in vars(self) else None
        setattr(inner, name, value) if hasattr(inner, name) else super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {"collate": self.collate, "settings": self.settings, "link": self.link, "sampler": None}
        if not compat.is_spawning():
            return {**state, "token": uuid.uuid4().hex}
        # Only the main process calls `source`, so it may be a lambda.
        state["settings"] = dataclasses.replace(self.settings, source=None)
        if self.settings.options.rescue != "raised":
            state["sampler"] = spares.pickled_sampler()
        return {**state, "token": self.token}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up(Ledger())

    def __repr__(self) -> str:
        return f"safe_collate({'' if self.collate is None else repr(self.collate)})"


class _Direct:
    """The checks with nothing to go by but the samples: they are named by their place in the batch."""

    def __init__(self, checked: Checked, batched: bool) -> None:
        self.pid, self._lock = os.getpid(), threading.RLock()
        self.assembler = Assembler(checked.collate, checked.settings, None, batched=batched, stream=False, pool=None)
        self._checked = weakref.ref(checked)
        self._delivery: Delivery | None = None

    def run(self, samples: Any) -> Any:
        if self._delivery is None:
            self._delivery = Delivery(self._checked())  # type: ignore[arg-type]
            weakref.finalize(self, self._delivery.abandon)
        draft = Draft(list(samples) if self.assembler.batched else [samples])
        with self._lock:
            return self._delivery.open(self.assembler.assemble(draft))
