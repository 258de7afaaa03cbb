"""Runs a model with real data and no weights, so that masks and offsets steer it as they would.

What is computed from the weights is a fake tensor. Where the code needs the values of one, as a
router does, it gets made-up ones. Integers are always really computed, so they stay consistent.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ppc._base.capturing import capturing
from ppc._base.operators import by_name, reads_only_the_type, written_by
from ppc._cluster.absent import is_absent
from ppc._cluster.distributed import own_random_state
from ppc._fakes.fake_run import quietly
from ppc._fakes.stand_ins import StandIns, Store, standing_in
from ppc._split.quick_fakes import active_fake_mode, fake, outline, run_fake
from ppc._split.structures import operands_in
from ppc._state.containers import Container

SMALL = 1 << 22  # elements
UNIT = (0, 1)  # It suits probabilities too.
OTHER_RANGES = ((-8, 8), (8, 9))
_AFFORDABLE = 1 << 25
_SOFTMAXES = (torch.ops.aten._softmax, torch.ops.aten._safe_softmax)
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_continuous(tensor: torch.Tensor) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def with_values(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy, or ones in place of a tensor that has no values."""
    if tensor.is_meta or is_absent(tensor) or isinstance(tensor, FakeTensor):
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
    return tensor.detach().to(device, copy=True)


def stand_in_for(tensor: torch.Tensor, buffers: set[int], device: torch.device) -> torch.Tensor:
    is_weight = isinstance(tensor, nn.Parameter) or tensor.requires_grad or id(tensor) in buffers
    if active_fake_mode() or (is_continuous(tensor) and (is_weight or tensor.is_meta)):
        return fake(tensor.shape, tensor.dtype, device)
    if isinstance(tensor, nn.Parameter):  # It is quantized, and may be large.
        return fake(tensor.shape, tensor.dtype, device)
    return with_values(tensor, device if is_weight or tensor.is_meta else tensor.device)


class MadeUpValues(TorchDispatchMode):
    """It counts the operations that drew random numbers, and those that needed values."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.looks = 0
        self.has_made_up = False
        self.range = UNIT  # of its values
        self.attended: set[int] = set()  # the lengths that attention or a softmax ran over
        self._known: dict[Any, Any] = {}

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if operation is torch.ops.prim.device.default and isinstance(arguments[0], FakeTensor):
            return arguments[0].fake_device
        if operation.namespace == "prim":
            return operation(*arguments, **keywords)
        operands = operands_in((*arguments, *keywords.values()))
        looks = _needs_values(operation, operands)
        self.looks += looks
        if operation.__name__.startswith("_scaled_dot_product"):
            self.attended.add(arguments[1].size(-2))
        elif operation.overloadpacket in _SOFTMAXES and arguments[0].dim():
            self.attended.add(arguments[0].size(arguments[1]))
        if _draws(operation, arguments, keywords):
            self.draws += 1
            torch.default_generator.manual_seed(0)  # So that all runs take the same branches.
        if not operands and _is_large_size(arguments[0] if arguments else ()):  # as for a mask
            return run_fake(operation, arguments, keywords)
        if not any(isinstance(each, FakeTensor) for each in operands):
            result = operation(*arguments, **keywords)
            return _cleared(operation, result)
        written = []
        if operation._schema.is_mutable:
            written = written_by(operation, by_name(operation, arguments, keywords))
        if real := [each for each in written if not isinstance(each, FakeTensor)]:
            if len(written) == 1 and is_continuous(real[0]):
                return real[0]
            return self._really(operation, arguments, keywords)
        if looks:
            return self._really(operation, arguments, keywords)
        try:
            result = run_fake(operation, arguments, keywords)
        except Exception:  # The real kernel has the last word.
            if operation.is_view or sum(each.numel() for each in operands) > _AFFORDABLE:
                raise
            return self._really(operation, arguments, keywords)
        outputs = operands_in([result])
        if operation.is_view or written or any(each.numel() > SMALL for each in outputs):
            return result
        if reads_only_the_type(operation):
            return _cleared(operation, self._really(operation, arguments, keywords, keep=True))
        if (outputs and not is_continuous(outputs[0])) or operation.overloadpacket in _RANKING:
            return self._integers(operation, arguments, keywords, operands)
        return result

    def _integers(self, operation: Any, arguments: Any, keywords: Any, operands: Any) -> Any:
        """Made-up values follow from their types, so every router gives the same result."""
        if not all(isinstance(each, FakeTensor) for each in operands):
            return self._really(operation, arguments, keywords)
        key = operation, self.range, outline(arguments), outline(tuple(keywords.items()))
        if key not in self._known:
            self._known[key] = self._really(operation, arguments, keywords)
        return tree_map_only(torch.Tensor, torch.clone, self._known[key])

    def _really(self, operation: Any, arguments: Any, keywords: Any, keep: bool = False) -> Any:
        given = {id(each): each for each in operands_in((*arguments, *keywords.values()))}
        made = {
            key: _made_up(each, self.range)
            for key, each in given.items()
            if isinstance(each, FakeTensor)
        }
        self.has_made_up |= not keep
        given |= {id(each): given[key] for key, each in made.items()}
        real = tree_map_only(FakeTensor, lambda each: made[id(each)], (arguments, keywords))

        def returned(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in given:
                return given[id(tensor)]
            if keep or not is_continuous(tensor):
                return tensor
            return fake(tensor.shape, tensor.dtype, tensor.device)

        return tree_map_only(torch.Tensor, returned, operation(*real[0], **real[1]))


_RANKING = {getattr(torch.ops.aten, each) for each in ("topk", "sort", "max", "min", "kthvalue")}


def _draws(operation: Any, arguments: Any, keywords: Any) -> bool:
    """Attention has the tag even with no dropout."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    is_attention = operation.__name__.startswith("_scaled_dot_product")
    return not is_attention or bool(by_name(operation, arguments, keywords).get("dropout_p"))


def _is_large_size(value: Any) -> bool:
    return isinstance(value, list | tuple) and math.prod(value) > SMALL


def _needs_values(operation: Any, operands: list[torch.Tensor]) -> bool:
    if operation is torch.ops.aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in operands[1:])
    return not _NEEDS_VALUES.isdisjoint(operation.tags)


def _cleared(operation: Any, result: Any) -> Any:
    return result.zero_() if "empty" in operation.__name__ and result.numel() <= SMALL else result


def _made_up(tensor: torch.Tensor, between: tuple[int, int]) -> torch.Tensor:
    shape = tensor.shape if tensor.numel() <= _AFFORDABLE else tensor.shape[-1:]
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    if is_continuous(tensor):
        values = between[0] + values * (between[1] - between[0])
    elif between != UNIT:
        values = values < 0.5
    return values.to(tensor.device, tensor.dtype).expand(tensor.shape)


@contextmanager
def without_weights(
    containers: Sequence[Container],
    modules: Sequence[nn.Module],
    device: torch.device,
    planted: Sequence[Store] = (),
) -> Iterator[StandIns]:
    """Whatever the modules store meanwhile is undone."""
    buffers = {id(each) for module in modules for each in module._buffers.values()}
    make = functools.partial(stand_in_for, buffers=buffers, device=device)
    with capturing(), standing_in(containers, make, planted) as stand_ins:
        yield stand_ins


@contextmanager
def made_up_values(device: torch.device, between: tuple[int, int] = UNIT) -> Iterator[MadeUpValues]:
    with own_random_state(device), MadeUpValues() as values:
        values.range = between
        yield values


@contextmanager
def hollow_run(device: torch.device, autocast: torch.dtype | None) -> Iterator[MadeUpValues]:
    precision = torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False)
    with (
        quietly(),
        torch.inference_mode(False),
        torch.enable_grad(),
        precision,
        made_up_values(device) as values,
    ):
        yield values
