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
from .buffers import FREE, LARGE, LEASED, Buffer, BufferId, BufferPool

_LONGEST_IN_THE_PIPE = 3500  # bytes; a write below PIPE_BUF is atomic
_SMALLEST_MESSAGE_BUFFER = 64 * 1024

# The buffers that a worker has made since its last message, each with the handle by which the main process maps it.
_Announcements = list[tuple[BufferId, Any]]

# torch's queue unpickles a message with no word of whose it is, so the message names its receiver by a token.
_receivers: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()
# While a thread unpickles a batch, this holds the `buffers` of its worker, and the `deferred` storages of its message.
_arriving = threading.local()


class Unsendable(Exception):
    """A batch cannot leave its worker, for the reason in `__cause__`."""


class _Call:
    """An object that unpickles as the result of `function(*arguments)`, which is then run in the main process."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _TrialPickler(ForkingPickler):
    """Pickles as torch's queue would, but puts a 0 in the place of each tensor that torch can send."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.requires_grad and not value.is_leaf:
            return NotImplemented  # torch refuses it, and that error is wanted.
        return int, ()


def pickling_error(value: Any) -> Exception | None:
    """Return the reason why `value` cannot be sent, if there is one. No tensor is moved to shared memory for this."""
    try:
        _TrialPickler(io.BytesIO()).dump(value)
    except Exception as error:
        return error
    return None


class _DeferredStorage(NamedTuple):
    """A small storage that may outlive its batch, as a dataset's table does. That shows once the batch is gone."""

    storage: weakref.ref[torch.UntypedStorage]
    contents: bytes

    def pickled(self) -> bytes:
        """Return the storage as torch shares it if it is still alive, and else a copy of its contents."""
        storage = self.storage()
        if storage is not None:
            with contextlib.suppress(OSError, RuntimeError):  # Shared memory or descriptors have run short.
                return bytes(ForkingPickler.dumps(storage))
        return pickle.dumps(_Call(_storage_from, self.contents))


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Return True if its storage, dtype, offset, shape and strides are all that there is to this tensor."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


class _BatchPickler(ForkingPickler):
    """Pickles one batch. Ordinary tensors go into the pickle or into buffers, and all others are left to torch."""

    def __init__(self, file: io.BytesIO, pool: BufferPool, batch: Any) -> None:
        super().__init__(file)
        self._pool = pool
        self._batch = batch
        self._has_had_a_trial = False
        self._storages: dict[torch.UntypedStorage, _Call | None] = {}  # None for one that torch sends
        self.deferred: list[_DeferredStorage] = []
        self.used_buffers: list[Buffer] = []

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a tensor or a storage. `NotImplemented` leaves a value to pickle and to torch."""
        if type(value) is torch.UntypedStorage:
            return self._reduce_storage(value)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if _is_ordinary(value):
            storage = value.untyped_storage()
            if storage not in self._storages:
                self._storages[storage] = self._pack(storage, value.nbytes)
            packed = self._storages[storage]
            if packed is not None:
                return _tensor_on, (packed, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
        self._raise_if_unsendable()
        return NotImplemented

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        """Return how to pickle the storage of a tensor that torch sends, such as a subclass's.

        If an ordinary tensor is on it too, and has been packed, both must arrive on that one storage.
        """
        packed = self._storages.setdefault(storage, None)
        if packed is None:
            return NotImplemented
        return operator.getitem, ([packed], 0)  # Pickle asks for a call, and this one just returns `packed`.

    def _raise_if_unsendable(self) -> None:
        """Make sure that the whole batch will get there, since only the receiver frees what torch has shared."""
        if self._has_had_a_trial:
            return
        self._has_had_a_trial = True
        error = pickling_error(self._batch)
        if error is not None:
            raise error

    def _pack(self, storage: torch.UntypedStorage, size_in_use: int) -> _Call | None:
        """Return the call that makes this storage in the main process, or None to leave it to torch."""
        size = storage.nbytes()
        address = storage.data_ptr()
        if not size:
            return None
        if address in self._pool.taken:  # The batch was stacked straight into a buffer.
            return self._in_buffer(address, size)
        may_serve_other_batches = size_in_use < size or storage.is_shared()
        if size < LARGE:
            contents = ctypes.string_at(address, size)
            if not may_serve_other_batches:
                return _Call(_storage_from, contents)
            self.deferred.append(_DeferredStorage(weakref.ref(storage), contents))
            return _Call(_deferred_storage, len(self.deferred) - 1)
        if may_serve_other_batches:
            return None
        buffer = self._pool.take(size)
        if buffer is None:
            return None
        ctypes.memmove(buffer.address, address, size)
        return self._in_buffer(buffer.address, size)

    def _in_buffer(self, address: int, size: int) -> _Call:
        """Return the call that makes a storage on the buffer at this address."""
        buffer_id, buffer = self._pool.taken[address]
        self.used_buffers.append(buffer)
        return _Call(_leased_storage, buffer_id, size)


def _storage_from(data: bytes) -> torch.UntypedStorage:
    """In the main process, return a storage that holds a copy of these bytes."""
    memory = torch.UntypedStorage(len(data))
    ctypes.memmove(memory.data_ptr(), data, len(data))
    # Sending a tensor to another process moves its storage, while NumPy arrays made from it still point here. So the
    # memory has an owner of its own, which stays for as long as the storage does.
    storage: torch.UntypedStorage = memory[:]
    vars(storage)["_memory"] = memory
    return storage


def _deferred_storage(number: int) -> torch.UntypedStorage:
    """In the main process, return a storage that has come beside the arriving batch."""
    storage: torch.UntypedStorage = pickle.loads(_arriving.deferred[number])
    return storage


def _leased_storage(buffer_id: BufferId, size: int) -> torch.UntypedStorage:
    """In the main process, return a storage on a worker's buffer. The worker gets it back when the storage is freed."""
    buffer: Buffer = _arriving.buffers[buffer_id]
    storage = buffer.tensor(size, torch.uint8).untyped_storage()
    buffer.lease_to(storage)
    return storage


def _tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """In the main process, return the tensor that a worker has described."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


class Sender:
    """A worker's end of the transport. Each batch goes through `serialize`, and then through `send`."""

    def __init__(self, token: str, worker: int, pool: BufferPool) -> None:
        self._token = token
        self._worker = worker
        self._pool = pool
        self._deferred: list[_DeferredStorage] = []

    def serialize(self, batch: Any) -> bytes:
        """Return the pickled batch, or raise `Unsendable`. Its buffers are leased only once it is sure to be sent."""
        try:
            file = io.BytesIO()
            pickler = _BatchPickler(file, self._pool, batch)
            pickler.dump(batch)
        except Exception as error:
            raise Unsendable from error
        finally:
            self._pool.begin()
        for buffer in pickler.used_buffers:
            buffer.state = LEASED
        self._deferred = pickler.deferred
        return file.getvalue()

    def send(self, contents: tuple[Any, ...]) -> Any:
        """Return what the fetcher hands to torch. In the main process, `contents` go to the receiver.

        The caller has let go of the batch by now, so a storage that is still alive belongs to the dataset.
        """
        deferred = [storage.pickled() for storage in self._deferred]
        self._deferred = []
        message = pickle.dumps((self._take_announcements(), deferred, contents), 5)
        if len(message) <= _LONGEST_IN_THE_PIPE:
            return _Call(_receive, self._token, self._worker, message)
        # The size is a power of two, so that the next message, which may be a little longer, fits too.
        size = max(_SMALLEST_MESSAGE_BUFFER, 1 << len(message).bit_length())
        buffer = self._pool.take(size, purpose="message")
        if buffer is None:
            return _Call(_receive, self._token, self._worker, message)
        buffer.data(len(message))[:] = message
        buffer.state = LEASED
        buffer_id, _ = self._pool.taken[buffer.address]
        return _Call(_receive, self._token, self._worker, (buffer_id, self._take_announcements(), len(message)))

    def _take_announcements(self) -> _Announcements:
        announcements = self._pool.unannounced
        self._pool.unannounced = []
        return announcements


class Receiver:
    """The main process's end of the transport. It owns the buffers that workers have announced, which go when it goes.

    It calls `arrived` with the contents of each message. A batch that `Sender.serialize` has made can be unpickled only
    inside that call.
    """

    def __init__(self, token: str, arrived: Callable[[tuple[Any, ...]], Any]) -> None:
        self._arrived = arrived
        self._buffers: dict[int, dict[BufferId, Buffer]] = collections.defaultdict(dict)  # by worker
        _receivers[token] = self

    def close(self) -> None:
        """Let go of all buffers. One that a batch is on stays mapped until that batch is gone."""
        self._buffers.clear()

    def release_buffers(self) -> None:
        """Free the memory of an epoch whose last batch has arrived. Persistent workers make new buffers in the next."""
        for buffers in self._buffers.values():
            for buffer in buffers.values():
                buffer.release_when_unused()
        self.close()

    def open(self, worker: int, message: bytes | tuple[BufferId, _Announcements, int]) -> Any:
        """Return what `arrived` makes of a worker's message. A long one comes as the buffer that holds it."""
        buffers = self._buffers[worker]
        if isinstance(message, bytes):
            announcements, deferred, contents = pickle.loads(message)
        else:
            buffer_id, announcements, size = message
            _map_announced(buffers, announcements)  # The message's own buffer may be new.
            announcements, deferred, contents = pickle.loads(buffers[buffer_id].data(size))
            buffers[buffer_id].state = FREE
        if announcements:
            _map_announced(buffers, announcements)
        _arriving.buffers = buffers
        _arriving.deferred = deferred
        try:
            return self._arrived(contents)
        finally:
            _arriving.buffers = _arriving.deferred = None


def _map_announced(buffers: dict[BufferId, Buffer], announcements: _Announcements) -> None:
    """Map a worker's new buffers into this process, each in the place of any earlier one with its id."""
    for buffer_id, handle in announcements:
        buffers[buffer_id] = Buffer(shared.receive(handle))


def _receive(token: str, worker: int, message: Any) -> Any:
    """Open a worker's message. The main process runs this as torch's queue unpickles what `Sender.send` returned."""
    return _receivers[token].open(worker, message)
