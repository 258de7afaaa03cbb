"""What a range of bytes holds, whether or not those bytes were ever written.

A stand-in has a seed: a hash of the operators and operands that led to it. So ranks that did the
same work, or took part in one reduction, have equal stand-ins, and other ranks have different ones.
Only numbers go into a seed, since the hash of a string differs between processes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from _ppc_dry.hollow.native import native

# In elements. Floating-point work is done up to TINY on stand-ins, and up to SMALL on true values.
# Work that involves integers, or that ends in a tiny result, is done up to LARGE.
TINY = 1 << 10
SMALL = 1 << 16
LARGE = 1 << 21
MOST_MADE_UP = 1 << 24  # where there is no way around it

WRITTEN, CONSTANT, HOLLOW = range(3)


class Value(NamedTuple):
    state: int
    seed: int = 0  # unless it is written; then its bytes say it all
    fill: Any = None  # a constant's number, or the range of hollow integers
    stand_in: bool = False
    from_model: bool = False  # it depends on weights or on other ranks, and is not just data
    overflowed: bool = False

    def as_written(self) -> "Value":
        return self._replace(state=WRITTEN, seed=0, fill=None)


TRUE = Value(WRITTEN)
UNSET = Value(CONSTANT, fill=0)


def constant(number: Any, like: Value = TRUE) -> Value:
    seed = hash(number) if number == number else 1  # The hash of a NaN is its address.
    return Value(CONSTANT, seed, number, like.stand_in, like.from_model, like.overflowed)


def merge(values: Sequence[Value]) -> Value:
    first = values[0]
    if values.count(first) == len(values):
        return first
    states, seeds, _, stand_ins, from_models, overflows = zip(*values, strict=True)
    state = max(states)
    return Value(state, hash(seeds), None, any(stand_ins), any(from_models), any(overflows))


_generator = torch.Generator()


def seeded(seed: int) -> torch.Generator:
    return _generator.manual_seed(seed & 0x7FFF_FFFF_FFFF_FFFF)


def make_up(tensor: torch.Tensor, value: Value) -> torch.Tensor:
    """Fills a tensor with what an unwritten value stands for."""
    if value.state == CONSTANT:
        return tensor.fill_(value.fill or 0)
    generator = seeded(value.seed)
    if tensor.dtype is torch.bool:
        return tensor.random_(generator=generator)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        if value.fill is None:
            return tensor.zero_()  # Zero is an index into anything.
        return tensor.random_(value.fill.start, value.fill.stop, generator=generator)
    if value.overflowed:
        return tensor.copy_(native.tensor(math.nan))
    # From 1/4 to 4: positive, and on both sides of the thresholds that scripts tend to have.
    return tensor.copy_(native.empty(tensor.shape).uniform_(-2, 2, generator=generator).exp2_())
