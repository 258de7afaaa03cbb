"""What a convolution allocates on the CPU, in whichever of three ways the processor runs it.

PyTorch's own kernels unfold the whole input. oneDNN works on blocks of channels, and where it has
no such kernel, unfolds one row at a time. What it has depends on the instruction set, so the
figures are the most over AVX2 and AVX-512.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppc._costs.kernels import Kernel, Operand

_BLOCK = 16  # of channels with AVX-512; AVX2 has 8


def _blocked(tensor: "Operand", axes: tuple[int, ...] = (1,)) -> int:
    padded = [
        -(-size // _BLOCK) * _BLOCK if axis in axes else size
        for axis, size in enumerate(tensor.shape)
    ]
    return int(math.prod(padded) * tensor.dtype.itemsize)


@dataclass(frozen=True)
class Convolution:
    makes: str  # "y", or the gradient of "x" or "w"
    results: tuple["Operand", ...]
    x: "Operand"
    w: "Operand"
    y: "Operand"
    stride: int  # This and the next two are the largest over the axes.
    padding: int
    dilation: int
    transposed: bool
    groups: int

    @classmethod
    def of(cls, kernel: "Kernel") -> "Convolution":
        if kernel.name == "convolution":
            x, w, _, *steps, transposed, _, groups = kernel.arguments
            makes, y = "y", kernel.results[0]
        else:
            y, x, w, _, *steps, transposed, _, groups, _ = kernel.arguments
            makes = "x" if kernel.name.endswith("input") else "w"
        stride, padding, dilation = map(max, steps)
        return cls(makes, kernel.results, x, w, y, stride, padding, dilation, transposed, groups)

    def peak_bytes(self) -> int:
        """With its results."""
        width = self.x.dtype.itemsize
        small = self._rows == 1 and self.groups == 1 and self.x.elements <= 20480
        narrow = len(self.w.shape) == 3 or min(self.w.shape[-2:]) <= 3
        if width > 4 or (small and narrow):
            return self._unfolded()
        return max(
            self._in_blocks(),
            0 if self._is_regular else self._row_by_row(),
            # Only some processors have oneDNN for 16 bits.
            self._unfolded() if width == 2 or (self._rows == 1 and self._is_volume) else 0,
        )

    def _unfolded(self) -> int:
        plain = self._window == 1 and (self.stride, self.padding, self.dilation) == (1, 0, 1)
        scratch = 0 if plain and not (self.transposed or self._is_volume) else self._columns
        # The gradient of a bias is summed in 32 bits.
        widened = 2 * self.y.bytes if len(self.results) > 1 and self.y.dtype.itemsize == 2 else 0
        if self.transposed and self._is_volume:
            scratch += widened + self.x.bytes + self.y.bytes // self.y.shape[1]
        parts = self.x.bytes + self.y.bytes + self.w.bytes if self.groups > 1 else 0
        results = sum(each.bytes for each in self.results)
        return results + max(scratch, widened) + parts + self._weight_copy

    def _row_by_row(self) -> int:
        result = self.results[0].bytes
        sums = 4 * self.w.bytes if self.makes == "w" else 0
        biased = result if self.transposed and self.makes == "y" else 0
        turned = max(self.x.bytes, self.y.bytes) // self._rows if self.x.channels_last else 0
        scratch = self._one_row + sums + biased + turned + 2 * self._weight_copy + 1024
        return result + max(result, scratch)

    def _in_blocks(self) -> int:
        """oneDNN copies the operands to its layout, computes, frees them, and copies back."""
        x, y = _blocked(self.x), _blocked(self.y)
        w = _blocked(self.w, (0,) if self._is_depthwise else (0, 1))
        if self.x.channels_last and self.groups > 1 and not self._is_depthwise:
            w *= -(-_BLOCK * self.groups // self.w.shape[0])  # Each group is padded.
        given = 0 if self._reads_in_place else x
        working = given + w + y + self._tables() + self._weight_copy
        if self.makes == "y":
            return max(working + y * self.transposed, y + self.y.bytes * (1 + self.transposed))
        if self.makes == "x":
            return max(working + x - given, x + self.x.bytes * (1 + (self.stride > 1)))
        one_row = 2 * ((x + y) // self._rows + w) if self.x.dtype.itemsize == 2 else 0
        return max(working + one_row, w + self.w.bytes + 2 * self._weight_copy)

    def _tables(self) -> int:
        uneven = self.groups > 1 and self.w.shape[1] % _BLOCK and self.w.shape[1] > 1
        gathers = self.stride > 1 and self._window == 1
        unfolded = 2 * self._one_row if uneven or gathers else 0
        # In this direction a stride makes the tensor larger.
        if self.makes == ("y" if self.transposed else "x") and (self.stride > 1 or self.transposed):
            wide = self.y if self.transposed else self.x
            line = _blocked(wide) // self._rows // math.prod(wide.shape[2:-1])
            return unfolded + max((96 << 10) + 128 * self._window, int((self.stride + 3) * line))
        return unfolded + (12 << 10 if self.w.channels_last or self.x.channels_last else 1 << 10)

    @property
    def _is_regular(self) -> bool:
        """Whether every processor has a kernel on blocks for it."""
        channels = self.w.shape[0] // self.groups, self.w.shape[1]
        even = self.groups == 1 or not any(each % _BLOCK for each in channels)
        return (
            (even or (self._is_depthwise and not self._is_volume))
            and max(self.w.shape[2:]) <= 7
            and self.padding <= (0 if self._is_volume and self.makes == "w" else 3)
            and self.dilation == 1
        )

    @property
    def _reads_in_place(self) -> bool:
        """As it does an image's few channels."""
        few = self.x.shape[1] == 3 or (self.x.shape[1] < 3 and self.makes == "y")
        plain = self.groups == 1 and self._window > 1 and not self.transposed
        return bool(few and plain and self.x.contiguous)

    @property
    def _columns(self) -> int:
        """Of the whole input, unfolded so that the convolution is a matrix product."""
        wide, narrow = (self.y, self.x) if self.transposed else (self.x, self.y)
        return int(narrow.bytes // narrow.shape[1] * wide.shape[1] * self._window)

    @property
    def _one_row(self) -> int:
        return self._columns // (self._rows * self.groups)

    @property
    def _weight_copy(self) -> int:
        """The weight is brought to the input's order of axes."""
        return self.w.bytes if self.x.channels_last and not self.w.channels_last else 0

    @property
    def _rows(self) -> int:
        return max(1, int(self.x.shape[0]))

    @property
    def _window(self) -> int:
        return int(math.prod(self.w.shape[2:]))

    @property
    def _is_volume(self) -> bool:
        return len(self.w.shape) == 5

    @property
    def _is_depthwise(self) -> bool:
        return bool(1 < self.groups == self.x.shape[1] == self.y.shape[1])
