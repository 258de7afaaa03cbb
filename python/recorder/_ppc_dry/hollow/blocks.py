"""What is known of each storage: where it pretends to be, and the value of each of its ranges.

Functions that touch bytes must be called with the dry run's dispatch mode off.
"""

import bisect
import ctypes
import zlib
from typing import Any

import torch

from _ppc_dry.hollow import values
from _ppc_dry.hollow.memory import Allocation, ledgers
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.places import HOST
from _ppc_dry.hollow.values import CONSTANT, HOLLOW, LARGE, MOST_MADE_UP, TRUE, WRITTEN, Value

_HASHED_BYTES = 1 << 16
storage_of = torch._C.TensorBase.untyped_storage


class Block:
    __slots__ = ("allocation", "dtype", "is_weight", "pinned", "place", "size", "starts", "values")

    def __init__(self, size: int, place: int, value: Value) -> None:
        self.size = size
        self.place = place
        self.starts = [0]
        self.values = [value]
        self.dtype = torch.uint8  # of its constants
        self.pinned = False
        self.is_weight = False
        self.allocation: Allocation | None = ledgers[place].allocate(size) if place >= 0 else None

    def __del__(self) -> None:
        if self.allocation is not None:
            self.allocation.ledger.free(self.allocation)

    def move(self, place: int) -> None:
        self.place = place
        self.resize(self.size)

    def resize(self, size: int) -> None:
        before = self.allocation
        self.allocation = ledgers[self.place].allocate(size) if self.place >= 0 else None
        if before is not None:
            before.ledger.free(before)
        kept = max(1, bisect.bisect_left(self.starts, size))
        del self.starts[kept:], self.values[kept:]
        self.size = size

    def label(self, kind: str) -> None:
        if self.allocation is not None:
            self.allocation.kind = kind

    def overlapping(self, start: int, stop: int) -> slice:
        first = bisect.bisect_right(self.starts, start) - 1
        return slice(first, max(first + 1, bisect.bisect_left(self.starts, stop)))

    def assign(self, start: int, stop: int, value: Value) -> None:
        if start == 0 and stop >= self.size:
            self.starts, self.values = [0], [value]
            return
        covered = self.overlapping(start, stop)
        if self.values[covered] == [value]:
            return
        starts, held = [start], [value]
        if self.starts[covered.start] < start:
            starts.insert(0, self.starts[covered.start])
            held.insert(0, self.values[covered.start])
        if stop < (self.starts[covered.stop] if covered.stop < len(self.starts) else self.size):
            starts.append(stop)
            held.append(self.values[covered.stop - 1])
        self.starts[covered], self.values[covered] = starts, held


def attach(storage: Any, place: int, value: Value) -> Block:
    """A storage's Python object lasts as long as the storage does, and with it the block."""
    block = storage._ppc_block = Block(storage.nbytes(), place, value)
    return block


def block_in(storage: Any) -> Block:
    """A storage that no operator made, such as NumPy's, holds true values on the host."""
    return storage.__dict__.get("_ppc_block") or attach(storage, HOST, TRUE)


def block_of(tensor: torch.Tensor) -> Block:
    return block_in(storage_of(tensor))


def note_size(tensor: torch.Tensor) -> None:
    """After an operator that may have resized its storage."""
    storage = storage_of(tensor)
    if (block := block_in(storage)).size != storage.nbytes():
        block.resize(storage.nbytes())


def extent(tensor: torch.Tensor) -> int:
    """The elements from a tensor's first to its last."""
    if tensor.is_contiguous():
        return int(tensor.numel())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + int(sum((size - 1) * step for size, step in steps))


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + extent(tensor) * tensor.element_size()


def read(tensor: torch.Tensor, block: Block | None = None) -> Value:
    block = block or block_of(tensor)
    if len(block.values) == 1:
        return block.values[0]
    value = values.merge(block.values[block.overlapping(*_byte_range(tensor))])
    if value.state == CONSTANT and value.fill is None and extent(tensor) > MOST_MADE_UP:
        return value._replace(state=HOLLOW, stand_in=True)  # It is too large to fill in.
    return value


def write(tensor: torch.Tensor, value: Value) -> None:
    """For a written value, the caller has written the bytes, and called `fill_in` before that."""
    if tensor.numel() == 0:
        return
    block = block_of(tensor)
    if extent(tensor) > tensor.numel():  # What lies in the gaps stays.
        value = values.merge([value, read(tensor, block)])
        if value.state == CONSTANT and value.fill is None:
            value = value._replace(state=HOLLOW, stand_in=True)
    if value.state == CONSTANT and value.fill:
        block.dtype = tensor.dtype
    block.assign(*_byte_range(tensor), value)


def seed_of(tensor: torch.Tensor, value: Value) -> int:
    if value.state != WRITTEN:
        return value.seed
    size = min(extent(tensor) * tensor.element_size(), _HASHED_BYTES)
    return zlib.crc32(ctypes.string_at(tensor.data_ptr(), size)) if tensor.data_ptr() else 0


def fill_in(tensor: torch.Tensor) -> None:
    """Writes the bytes that were left unwritten, from the tensor's first element to its last."""
    block, width = block_of(tensor), tensor.element_size()
    start, stop = _byte_range(tensor)
    if start == stop or stop > block.size:
        return
    covered = block.overlapping(start, stop)
    bounds = [start, *block.starts[covered][1:], stop]
    for low, high, value in zip(bounds, bounds[1:], block.values[covered], strict=False):
        if value.state != WRITTEN:
            part = native.empty(0, dtype=tensor.dtype)
            part.set_(storage_of(tensor), low // width, ((high - low) // width,))
            values.make_up(part, _at(value, low))
            block.assign(low, high, value.as_written())


def fill_in_constants(storage: Any) -> None:
    """For whoever sees only bytes. It leaves alone a storage that is hollow anywhere, or huge."""
    block = block_in(storage)
    size = block.size // block.dtype.itemsize
    if size <= MOST_MADE_UP and all(each.state != HOLLOW for each in block.values):
        fill_in(native.empty(0, dtype=block.dtype).set_(storage, 0, (size,)))


def _at(value: Value, offset: int) -> Value:
    return value._replace(seed=value.seed + offset) if offset else value


def realize(tensor: torch.Tensor, value: Value) -> torch.Tensor:
    """A tensor with bytes for the value. The original stays hollow, so reading changes no seed."""
    if value.state == WRITTEN:
        return tensor
    if value.state == CONSTANT and value.fill is None:
        fill_in(tensor)  # Parts of it are written.
        return tensor
    offset = tensor.storage_offset() * tensor.element_size()
    return values.make_up(native.empty(tensor.shape, dtype=tensor.dtype), _at(value, offset))


def bytes_of(tensor: torch.Tensor, value: Value) -> bytes:
    real = realize(tensor, value).contiguous()
    return ctypes.string_at(real.data_ptr(), real.nbytes) if real.nbytes else b""


def put(tensor: torch.Tensor, source: torch.Tensor, value: Value) -> None:
    """Copies real bytes into a tensor, unless it is spread over too much that is unwritten."""
    if extent(tensor) > tensor.numel() and read(tensor).state != WRITTEN:
        if extent(tensor) > MOST_MADE_UP:
            return write(tensor, Value(HOLLOW, seed_of(source, TRUE), None, True, *value[4:]))
        fill_in(tensor)
    tensor.data.copy_(source)  # `data` leaves autograd's count of versions alone.
    write(tensor, value.as_written())


def settle(tensor: torch.Tensor, value: Value) -> None:
    """Gives a tensor an unwritten value, with bytes if it is tiny or must have them."""
    # Between the elements of a strided slice lie others, whose true values must last.
    is_strided = extent(tensor) > tensor.numel() and value.state == CONSTANT
    is_kept = is_strided and tensor.numel() <= LARGE and read(tensor).state != HOLLOW
    if is_kept or tensor.numel() <= values.TINY:
        put(tensor, values.make_up(native.empty(tensor.shape, dtype=tensor.dtype), value), value)
    else:
        write(tensor, value)


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor within a DTensor or another wrapper."""
    while type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def find_block(tensor: torch.Tensor) -> Block | None:
    """For any tensor that a script may hold. Sparse, meta and fake ones have none."""
    try:
        with torch._C.DisableTorchFunction():  # The job's own modes must not see this.
            found: Block | None = storage_of(innermost(tensor)).__dict__.get("_ppc_block")
    except (NotImplementedError, RuntimeError):
        return None
    return found


def place_of(tensor: torch.Tensor) -> int:
    block = find_block(tensor)
    return int(vars(tensor).get("_ppc_place", HOST)) if block is None else block.place
