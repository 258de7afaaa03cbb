"""Generators of a device: like CUDA's, each is a seed and an offset."""

import contextlib
import struct
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from _ppc_dry.hollow.native import native

_STATE = struct.Struct("<Qq")
_CpuGenerator: Any = torch.Generator
# The dispatcher hands an operator a new Python object for the same generator.
_by_address: Any = weakref.WeakValueDictionary()


class _AnyGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    """Takes the place of torch.Generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        is_cuda = torch.device(device).type == "cuda"
        return DeviceGenerator(torch.device(device)) if is_cuda else _CpuGenerator(device)


class DeviceGenerator(_CpuGenerator):
    def __new__(cls, device: torch.device) -> Any:
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        _by_address[self._cdata] = self
        self._device = device
        self._counter = [67280421310721, 0]  # PyTorch's default seed, and the offset

    def __reduce__(self) -> Any:
        return DeviceGenerator, (self._device,), self.get_state()

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> "DeviceGenerator":
        self._counter[:] = int(seed) % (1 << 64), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(_CpuGenerator().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._counter[0]

    def get_offset(self) -> int:
        return self._counter[1]

    def set_offset(self, offset: int) -> "DeviceGenerator":
        self._counter[1] = offset
        return self

    def get_state(self) -> torch.Tensor:
        return native.tensor(list(_STATE.pack(*self._counter)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> "DeviceGenerator":
        self._counter[:] = _STATE.unpack(bytes(state.tolist()).ljust(16, b"\0")[-_STATE.size :])
        return self

    __setstate__ = set_state

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator(self._device).set_state(self.get_state())

    def graphsafe_get_state(self) -> "DeviceGenerator":
        return DeviceGenerator(self._device).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: "DeviceGenerator") -> "DeviceGenerator":
        self._counter = other._counter
        return self

    def draw(self) -> int:
        self._counter[1] += 4
        return hash(tuple(self._counter))


default_generator = DeviceGenerator(torch.device("cuda"))


def draw(generator: Any, on_device: bool) -> int:
    """A seed for one operator, from the generator that it would have advanced."""
    if generator is not None and generator._cdata in _by_address:
        return int(_by_address[generator._cdata].draw())
    if on_device:
        return default_generator.draw()
    return int(native.empty((), dtype=torch.int64).random_(generator=generator))


@contextlib.contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Lends the host's generator to a device's operator, since not all of them take one."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed % (1 << 63))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
