"""Sending a batch from a worker to the main process.

torch makes one shared-memory file for each tensor and pickles in a thread that swallows errors. Here the worker pickles
at once. Small storages travel inside the message, large ones in reused buffers. A long message goes in a buffer too, so
that what goes down the pipe is short enough to be written whole or not at all, even by a worker that is being killed.

A message is the bytes of the small storages, and then a pickle. That holds the pickled batch, whose tensors refer to
their storages by number, and a list that says where each storage is.

Tensors share memory in the loop when they would under `DataLoader`. Those on one storage arrive on one storage, and a
storage that the loop could share with the worker, or with another batch, travels as torch sends it.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from . import shared
from .buffers import CPU, FREE, LARGE, LEASED, Buffer, BufferId, BufferPool
from .mapped import MappedBuffers

_LONGEST_IN_THE_PIPE = 3500  # bytes; a write below PIPE_BUF is atomic
_SMALLEST_MESSAGE_BUFFER = 64 * 1024

# The buffers that a worker has made since its last message, each with the handle by which the main process maps it.
_Announcements = list[tuple[BufferId, Any]]

# Where a storage is: at an offset in the message or in a buffer, with its size; or in a pickle that torch has made.
_Location = tuple[int | BufferId, int] | bytes

# torch's queue unpickles a message with no word of whose it is, so the message names its receiver by a token.
_receivers: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()
# While a thread unpickles a batch, this holds the `storages` of its message.
_arriving = threading.local()


class Unsendable(Exception):
    """A batch cannot leave its worker, for the reason in `__cause__`."""


class Call:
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


class _SmallStorage(NamedTuple):
    """A copy of a small storage. The `original` is noted if it may outlive its batch, as a dataset's table does."""

    contents: bytes
    original: weakref.ref[torch.UntypedStorage] | None = None

    def shared_by_torch(self) -> bytes | None:
        """Return the original as torch shares it, if it is still alive now that its batch is gone."""
        if self.original is None:
            return None
        storage = self.original()
        if storage is not None:
            with contextlib.suppress(OSError, RuntimeError):  # Shared memory or descriptors have run short.
                return bytes(ForkingPickler.dumps(storage))
        return None


class _LargeStorage(NamedTuple):
    """A storage that is the first `size` bytes of a buffer."""

    buffer_id: BufferId
    buffer: Buffer
    size: int


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Return True if its storage, dtype, offset, shape and strides are all that there is to this tensor."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


class _BatchPickler(ForkingPickler):
    """Pickles one batch. Ordinary tensors go into the message or into buffers, and all others are left to torch."""

    def __init__(self, file: io.BytesIO, pool: BufferPool, batch: Any) -> None:
        super().__init__(file)
        self._pool = pool
        self._batch = batch
        self._has_had_a_trial = False
        self._numbers: dict[torch.UntypedStorage, int | None] = {}  # places in `packed`; None for one that torch sends
        self.packed: list[_SmallStorage | _LargeStorage] = []

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a tensor or a storage. `NotImplemented` leaves a value to pickle and to torch."""
        if type(value) is torch.UntypedStorage:
            return self._reduce_storage(value)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if _is_ordinary(value):
            storage = value.untyped_storage()
            if storage not in self._numbers:
                self._numbers[storage] = self._add(storage, value.nbytes)
            number = self._numbers[storage]
            if number is not None:
                return _tensor_on, (number, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
        self._raise_if_unsendable()
        return NotImplemented

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        """Return how to pickle the storage of a tensor that torch sends, such as a subclass's.

        If an ordinary tensor is on it too, and has been packed, both must arrive on that one storage.
        """
        number = self._numbers.setdefault(storage, None)
        if number is None:
            return NotImplemented
        return _arriving_storage, (number,)

    def _raise_if_unsendable(self) -> None:
        """Make sure that the whole batch will get there, since only the receiver frees what torch has shared."""
        if self._has_had_a_trial:
            return
        self._has_had_a_trial = True
        error = pickling_error(self._batch)
        if error is not None:
            raise error

    def _add(self, storage: torch.UntypedStorage, size_in_use: int) -> int | None:
        """Add a storage to `packed` and return its number, or return None to leave it to torch."""
        packed = self._pack(storage, size_in_use)
        if packed is None:
            return None
        self.packed.append(packed)
        return len(self.packed) - 1

    def _pack(self, storage: torch.UntypedStorage, size_in_use: int) -> _SmallStorage | _LargeStorage | None:
        size = storage.nbytes()
        address = storage.data_ptr()
        if not size:
            return None
        if address in self._pool.taken:  # The batch was stacked straight into a buffer.
            return _LargeStorage(*self._pool.taken[address], size)
        may_serve_other_batches = size_in_use < size or storage.is_shared()
        if size < LARGE:
            contents = ctypes.string_at(address, size)
            if may_serve_other_batches:
                return _SmallStorage(contents, weakref.ref(storage))
            return _SmallStorage(contents)
        if may_serve_other_batches:
            return None
        buffer = self._pool.take(size)
        if buffer is None:
            return None
        ctypes.memmove(buffer.address, address, size)
        return _LargeStorage(*self._pool.taken[buffer.address], size)


class _ArrivingStorages:
    """In the main process, the storages of the message at `address`. Each is made when it is first asked for."""

    def __init__(self, locations: list[_Location], address: int, buffers: dict[BufferId, Buffer]) -> None:
        self._locations = locations
        self._address = address
        self._buffers = buffers
        self._made: dict[int, torch.UntypedStorage] = {}

    def get(self, number: int) -> torch.UntypedStorage:
        if number not in self._made:
            self._made[number] = self._make(self._locations[number])
        return self._made[number]

    def _make(self, location: _Location) -> torch.UntypedStorage:
        if isinstance(location, bytes):
            storage: torch.UntypedStorage = pickle.loads(location)
            return storage
        place, size = location
        if isinstance(place, int):
            return _copied_storage(self._address + place, size)
        return _leased_storage(self._buffers[place], size)


def _copied_storage(address: int, size: int) -> torch.UntypedStorage:
    """In the main process, return a storage that holds a copy of these bytes."""
    memory = torch.UntypedStorage(size)
    ctypes.memmove(memory.data_ptr(), address, size)
    # Sending a tensor to another process moves its storage, while NumPy arrays made from it still point here. So the
    # memory has an owner of its own, which stays for as long as the storage does.
    storage: torch.UntypedStorage = memory[:]
    vars(storage)["_memory"] = memory
    return storage


def _leased_storage(buffer: Buffer, size: int) -> torch.UntypedStorage:
    """In the main process, return a storage on a worker's buffer. The worker gets it back when the storage is freed."""
    storage = buffer.tensor(size, torch.uint8).untyped_storage()
    buffer.lease_to(storage)
    return storage


def _arriving_storage(number: int) -> torch.UntypedStorage:
    """In the main process, return a storage of the batch that this thread is unpickling."""
    storages: _ArrivingStorages = _arriving.storages
    return storages.get(number)


def _tensor_on(
    number: int, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """In the main process, return the tensor that a worker has described. `number` is that of its storage."""
    return torch.empty(0, dtype=dtype, device=CPU).set_(_arriving_storage(number), offset, shape, strides)


class Sender:
    """A worker's end of the transport. Each batch goes through `serialize`, and then through `send`."""

    def __init__(self, token: str, worker: int, pool: BufferPool) -> None:
        self._token = token
        self._worker = worker
        self._pool = pool
        self._packed: list[_SmallStorage | _LargeStorage] = []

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
        self._packed = pickler.packed
        for storage in self._packed:
            if isinstance(storage, _LargeStorage):
                storage.buffer.state = LEASED
        return file.getvalue()

    def send(self, contents: tuple[Any, ...]) -> Any:
        """Return what the fetcher hands to torch. In the main process, `contents` go to the receiver.

        The caller has let go of the batch by now, so a storage that is still alive belongs to the dataset.
        """
        locations, parts = self._lay_out_storages()
        start = sum(map(len, parts))
        parts.append(pickle.dumps((self._take_announcements(), locations, contents), 5))
        size = start + len(parts[-1])
        buffer = None
        if size > _LONGEST_IN_THE_PIPE:
            # Its size is a power of two, so that the next message, which may be a little longer, fits too.
            buffer = self._pool.take(max(_SMALLEST_MESSAGE_BUFFER, 1 << size.bit_length()), purpose="message")
        if buffer is None:
            return Call(_receive, self._token, self._worker, b"".join(parts), start)
        buffer.write(parts)
        buffer.state = LEASED
        buffer_id, _ = self._pool.taken[buffer.address]
        return Call(_receive, self._token, self._worker, (buffer_id, self._take_announcements(), size), start)

    def _lay_out_storages(self) -> tuple[list[_Location], list[bytes]]:
        """Return where each storage of the batch will be, and the contents of those that begin the message."""
        locations: list[_Location] = []
        parts = []
        offset = 0
        for storage in self._packed:
            if isinstance(storage, _LargeStorage):
                locations.append((storage.buffer_id, storage.size))
                continue
            pickled = storage.shared_by_torch()
            if pickled is not None:
                locations.append(pickled)
                continue
            locations.append((offset, len(storage.contents)))
            parts.append(storage.contents)
            offset += len(storage.contents)
        self._packed = []
        return locations, parts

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
        self.buffers = MappedBuffers()
        _receivers[token] = self

    def open(self, worker: int, message: bytes | tuple[BufferId, _Announcements, int], start: int) -> Any:
        """Return what `arrived` makes of a message whose pickle is at `start`. A long one comes as its buffer."""
        buffers = self.buffers.of_worker(worker)
        if isinstance(message, bytes):
            return self._unpack(memoryview(bytearray(message)), start, buffers)
        buffer_id, announcements, size = message
        _map_announced(buffers, announcements)  # The message's own buffer may be new.
        buffer = buffers[buffer_id]
        try:
            return self._unpack(buffer.data(size), start, buffers)
        finally:
            buffer.state = FREE

    def _unpack(self, message: memoryview, start: int, buffers: dict[BufferId, Buffer]) -> Any:
        announcements, locations, contents = pickle.loads(message[start:])
        _map_announced(buffers, announcements)
        address = ctypes.addressof(ctypes.c_char.from_buffer(message))
        _arriving.storages = _ArrivingStorages(locations, address, buffers)
        try:
            return self._arrived(contents)
        finally:
            _arriving.storages = None


def _map_announced(buffers: dict[BufferId, Buffer], announcements: _Announcements) -> None:
    """Map a worker's new buffers into this process, each in the place of any earlier one with its id."""
    for buffer_id, handle in announcements:
        buffers[buffer_id] = Buffer(shared.receive(handle))


def _receive(token: str, worker: int, message: Any, start: int) -> Any:
    """Open a worker's message. The main process runs this as torch's queue unpickles what `Sender.send` returned."""
    return _receivers[token].open(worker, message, start)
