"""Sending a batch from a worker to the main process.

torch makes one shared-memory file for each tensor and pickles in a thread that swallows errors. Here the worker pickles
at once. Small tensors travel inside the pickle, large ones in reused buffers. A long pickle goes in a buffer too, so
that what goes down the pipe is short enough to be written whole or not at all, even by a worker that is being killed.

Tensors share memory in the loop when they would under `DataLoader`. Those on one storage arrive on one storage, and a
storage that the loop could share with the worker, or with another batch, travels as torch sends it.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import io
import operator
import pickle
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from . import shared
from .buffers import FREE, LARGE, LEASED, Buffer, Place, Pool

_ATOMIC = 3500  # below PIPE_BUF
_SMALLEST_MAILBOX = 64 * 1024
_receivers: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()
_opening = threading.local()


class Unsendable(Exception):
    """A batch cannot leave its worker, for the reason in `__cause__`."""


class _Call:
    """Pickles as a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Rehearsal(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        sendable = isinstance(value, torch.Tensor) and (value.is_leaf or not value.requires_grad)
        return (int, ()) if sendable else NotImplemented


def pickling_error(value: Any) -> Exception | None:
    """Why `value` cannot be sent, found without moving any tensor to shared memory."""
    try:
        _Rehearsal(io.BytesIO()).dump(value)
    except Exception as error:
        return error
    return None


class _Undecided(NamedTuple):
    """A small storage that may outlive its batch, as a dataset's table does. That shows once the batch is gone."""

    storage: weakref.ref[torch.UntypedStorage]
    contents: bytes

    def pickled(self) -> bytes:
        storage = self.storage()
        if storage is not None:
            with contextlib.suppress(OSError, RuntimeError):  # Shared memory or descriptors have run short.
                return bytes(ForkingPickler.dumps(storage))
        return pickle.dumps(_Call(_storage_from, self.contents))


class _Packer(ForkingPickler):
    def __init__(self, file: io.BytesIO, pool: Pool, batch: Any) -> None:
        super().__init__(file)
        self._pool, self._unproven = pool, [batch]
        self._storages: dict[torch.UntypedStorage, _Call | None] = {}
        self.undecided: list[_Undecided] = []
        self.used: list[Buffer] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage:  # It is that of a tensor which torch sends, such as a subclass's.
            call = self._storages.setdefault(value, None)
            return NotImplemented if call is None else (operator.getitem, ([call], 0))
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        packed = self._tensor(value)
        # What torch shares is freed only by its receiver, so the batch must be sure to get there.
        if packed is NotImplemented and self._unproven and (error := pickling_error(self._unproven.pop())):
            raise error
        return packed

    def _tensor(self, value: torch.Tensor) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
            return NotImplemented
        if value.requires_grad or value.is_nested or value.is_quantized or value.is_conj() or value.is_neg():
            return NotImplemented
        storage = value.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = self._pack(storage, value.nbytes)
        if self._storages[storage] is None:
            return NotImplemented
        form = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor_on, (self._storages[storage], *form)

    def _pack(self, storage: torch.UntypedStorage, size_in_use: int) -> _Call | None:
        """Return the call that makes this storage in the main process, or None to leave it to torch."""
        size, address = storage.nbytes(), storage.data_ptr()
        if not size:
            return None
        pool = self._pool
        if address not in pool.taken:
            may_serve_others = size_in_use < size or storage.is_shared()
            if may_serve_others and size >= LARGE:
                return None
            if may_serve_others:
                self.undecided.append(_Undecided(weakref.ref(storage), ctypes.string_at(address, size)))
                return _Call(_decided_storage, len(self.undecided) - 1)
            if size < LARGE:
                return _Call(_storage_from, ctypes.string_at(address, size))
            if (spare := pool.take(size)) is None:
                return None
            ctypes.memmove(spare.address, address, size)
            address = spare.address
        place, buffer = pool.taken[address]
        self.used.append(buffer)
        return _Call(_leased_storage, place, size)


def _storage_from(data: bytes) -> torch.UntypedStorage:
    memory = torch.UntypedStorage(len(data))
    ctypes.memmove(memory.data_ptr(), data, len(data))
    # Sending a tensor to another process moves its storage, while NumPy arrays made from it still point here.
    storage: torch.UntypedStorage = memory[:]
    vars(storage)["_memory"] = memory
    return storage


def _decided_storage(number: int) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = pickle.loads(_opening.decided[number])
    return storage


def _leased_storage(place: Any, size: int) -> torch.UntypedStorage:
    buffer: Buffer = _opening.buffers[place]
    storage = buffer.tensor(size, torch.uint8).untyped_storage()
    buffer.lease_to(storage)
    return storage


def _tensor_on(storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


class Sender:
    """A worker's end."""

    def __init__(self, token: str, worker: int, pool: Pool) -> None:
        self._token, self._worker, self._pool = token, worker, pool
        self._undecided: list[_Undecided] = []

    def serialize(self, batch: Any) -> bytes:
        try:
            file = io.BytesIO()
            packer = _Packer(file, self._pool, batch)
            packer.dump(batch)
        except Exception as error:
            raise Unsendable from error
        finally:
            self._pool.begin()
        for buffer in packer.used:
            buffer.state = LEASED
        self._undecided = packer.undecided
        return file.getvalue()

    def send(self, contents: tuple[Any, ...]) -> Any:
        """Return what the fetcher hands to torch. In the main process, `contents` go to the receiver.

        The caller has let go of the batch by now, so a storage that is still alive belongs to the dataset.
        """
        pool = self._pool
        decided = [storage.pickled() for storage in self._undecided]
        self._undecided = []
        data = pickle.dumps((self._announcements(), decided, contents), 5)
        size = max(_SMALLEST_MAILBOX, 1 << len(data).bit_length())
        if len(data) <= _ATOMIC or (mailbox := pool.take(size, shelf="mail")) is None:
            return _Call(_receive, self._token, self._worker, data)
        mailbox.data(len(data))[:] = data
        mailbox.state = LEASED
        place = pool.taken[mailbox.address][0]
        return _Call(_receive, self._token, self._worker, (place, self._announcements(), len(data)))

    def _announcements(self) -> list[tuple[Place, Any]]:
        new, self._pool.unannounced = self._pool.unannounced, []
        return new


class Receiver:
    """The main process's end. It owns the buffers that workers have announced, which go when it goes.

    A batch that `Sender.serialize` has made can be unpickled only inside `arrived`.
    """

    def __init__(self, token: str, arrived: Callable[[tuple[Any, ...]], Any]) -> None:
        self._arrived = arrived
        self._buffers: dict[int, dict[Place, Buffer]] = collections.defaultdict(dict)
        _receivers[token] = self

    def close(self) -> None:
        self._buffers.clear()

    def release_buffers(self) -> None:
        """Free the memory of an epoch whose last batch has arrived. Persistent workers make new buffers in the next."""
        for buffers in self._buffers.values():
            for buffer in buffers.values():
                buffer.release_when_unused()
        self.close()

    def open(self, worker: int, data: Any) -> Any:
        buffers = self._buffers[worker]
        if isinstance(data, bytes):
            new, decided, contents = pickle.loads(data)
        else:
            place, new, size = data
            buffers.update((place, Buffer(shared.receive(handle))) for place, handle in new)
            new, decided, contents = pickle.loads(buffers[place].data(size))
            buffers[place].state = FREE
        for place, handle in new:
            buffers[place] = Buffer(shared.receive(handle))
        _opening.buffers, _opening.decided = buffers, decided
        try:
            return self._arrived(contents)
        finally:
            _opening.buffers = _opening.decided = None


def _receive(token: str, worker: int, data: Any) -> Any:
    return _receivers[token].open(worker, data)
