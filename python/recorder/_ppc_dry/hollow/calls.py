"""One call of an operator, which is either really run or skipped."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from _ppc_dry import progress
from _ppc_dry.hollow import blocks, overflow, places, randomness, reads, signatures, values
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.places import HOST, UNPLACED
from _ppc_dry.hollow.signatures import Layout, Operator, Results, tensors_in
from _ppc_dry.hollow.values import (
    CONSTANT,
    HOLLOW,
    LARGE,
    MOST_MADE_UP,
    SMALL,
    TINY,
    WRITTEN,
    Value,
)

_CPU = torch.device("cpu")


def is_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


class Call:
    def __init__(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor] | None = None,
    ) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.tensors = tensors_in((*args, *kwargs.values())) if tensors is None else tensors
        self.blocks = [blocks.block_of(each) for each in self.tensors]
        self.mutated: list[Tensor] = []
        self.overwritten: list[Tensor] = []
        for name in operator.mutated:
            found = tensors_in((operator.argument(name, args, kwargs),))
            self.mutated += found
            self.overwritten += found if name in operator.overwritten else []
        # The tensors whose contents matter, with their values.
        self.inputs: list[tuple[Tensor, Value]] = []
        if not operator.reads_only_sizes:
            ignored = [id(each) for each in self.overwritten]
            for tensor, block in zip(self.tensors, self.blocks, strict=True):
                if id(tensor) in ignored:
                    ignored.remove(id(tensor))
                    continue
                value = blocks.read(tensor, block)
                if block.is_weight and not value.from_model:
                    value = value._replace(from_model=True)
                self.inputs.append((tensor, value))
        self.pinned = False
        self.place = self._find_place()

    def _find_place(self) -> int:
        place = max([block.place for block in self.blocks], default=UNPLACED)
        if self.operator.takes_device:
            device, pinned = self.kwargs.get("device"), self.kwargs.pop("pin_memory", None)
            self.pinned, self.kwargs["device"] = bool(pinned), _CPU
            # Only a call from Python says whether to pin, and only there does "cpu" mean the host.
            if device is not None and (device.type != "cpu" or pinned is not None):
                return places.of_device(device)
            if not self.tensors:
                return places.of_cpp_allocation()
        for tensor in self.mutated:
            if (block := blocks.block_of(tensor)).place == UNPLACED and place != UNPLACED:
                block.move(place)
        return blocks.block_of(self.mutated[0]).place if self.mutated else place

    def argument(self, name: str, default: Any = None) -> Any:
        return self.operator.argument(name, self.args, self.kwargs, default)

    def results(self) -> Results | None:
        return signatures.results_of(self.operator, self.args, self.kwargs)

    def heritage(self) -> Value:
        """The flags that a result takes over from the inputs."""
        stand_in, from_model, overflowed = progress.is_capturing and self.place >= 0, False, False
        for _, value in self.inputs:
            stand_in |= value.stand_in
            from_model |= value.from_model
            overflowed |= value.overflowed
        return Value(WRITTEN, 0, None, stand_in, from_model, overflowed)

    def refuse_mixed_places(self) -> None:
        if self.place < 0 or progress.in_backward():
            return
        for tensor, block in zip(self.tensors, self.blocks, strict=True):
            if block.place == HOST and tensor.dim() > 0 and tensor.numel() > 0:
                # PyTorch's C++ may have meant to move it, and seen no need.
                if not self.operator.is_heavy and places.caller().startswith("torch.nn.functional"):
                    return
                if places.caller() == places.EXECUTOR:  # Its C++ cannot tell the two apart.
                    return
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:{self.place} and cpu! (in {self.operator.name})"
                )

    # Choosing

    def perform(self) -> Any:
        operator = self.operator
        if operator.is_pointwise or operator.is_heavy or operator.name == "cat":
            self.refuse_mixed_places()
        is_heavy = operator.is_heavy and self.place >= 0
        has_hollow_floats = any(
            value.state == HOLLOW and tensor.numel() > TINY and is_float(tensor.dtype)
            for tensor, value in self.inputs
        )
        results = self.results()
        if results is None:
            return self.run_regardless()
        if is_heavy or has_hollow_floats or not self._is_cheap(results):
            return self.skip(results, self.stand_in(results))
        try:
            return self.run()
        except NotImplementedError:  # It has no kernel for the CPU, or none for this dtype.
            return self.skip(results, self.stand_in(results))

    def _is_cheap(self, results: Results) -> bool:
        made = [(each.numel, each.dtype) for each in results.fresh]
        made += [(each.numel(), each.dtype) for each in self.mutated]
        used = [(each.numel(), each.dtype) for each, _ in self.inputs]
        largest = max([size for size, _ in made + used], default=0)
        for tensor in self.mutated:
            if blocks.read(tensor).state != WRITTEN:
                largest = max(largest, blocks.extent(tensor))
        if largest <= TINY:
            return True
        if not any(is_float(dtype) for _, dtype in made + used):
            are_known = self.inputs and all(value.state != HOLLOW for _, value in self.inputs)
            is_data = self.place < 0 and (are_known or self.operator.name in _ORDERS)
            return bool(is_data) or largest <= LARGE
        if any(not is_float(dtype) for _, dtype in made + used):
            return largest <= LARGE
        if all(size <= TINY for size, _ in made):
            return largest <= LARGE
        return largest <= SMALL and not self.heritage().stand_in

    # Running

    def run_regardless(self) -> Any:
        """For an operator whose results' sizes only the data can tell."""
        if any(v.state != WRITTEN and t.numel() > MOST_MADE_UP for t, v in self.inputs):
            signatures.give_up(self.operator, "it has no fake kernel, and its operands are large")
        if torch.Tag.dynamic_output_shape in self.operator.overload.tags:
            reads.note(f"the size of `{self.operator.name}`", self.heritage())
        try:
            return self.run()
        except NotImplementedError:
            signatures.give_up(self.operator, "it has no fake kernel, and none for the CPU")

    def run(self) -> Any:
        mutated = [id(each) for each in self.mutated]
        for tensor in self.mutated:
            is_replaced = any(tensor is each for each in self.overwritten)
            if not is_replaced or blocks.extent(tensor) > tensor.numel():
                blocks.fill_in(tensor)
        real = {
            id(tensor): blocks.realize(tensor, value)
            for tensor, value in self.inputs
            if value.state != WRITTEN and id(tensor) not in mutated
        }
        args, kwargs = self.args, self.kwargs
        if real:
            args = _replaced(args, real)
            kwargs = dict(zip(kwargs, _replaced(kwargs.values(), real), strict=True))
        if self.operator.is_random and self.place >= 0:
            with randomness.drawing_from(randomness.draw(kwargs.get("generator"), True)):
                kwargs = kwargs | ({"generator": None} if "generator" in kwargs else {})
                result = self.operator.overload(*args, **kwargs)
        else:
            result = self.operator.overload(*args, **kwargs)
        value = self.heritage()
        for tensor in self.mutated:
            blocks.note_size(tensor)
            blocks.write(tensor, _as_computed(tensor, value))
        for tensor in tensors_in((result,)):
            if tensor.layout is not torch.strided or tensor.is_nested:
                signatures.refuse_layout(self.operator)
            if "_ppc_block" not in (storage := blocks.storage_of(tensor)).__dict__:
                blocks.attach(storage, self.place, _as_computed(tensor, value)).pinned = self.pinned
        return result

    # Skipping

    def stand_in(self, results: Results) -> Value:
        """The value of this call's results if it is skipped."""
        operator = self.operator
        parts = [blocks.seed_of(tensor, value) for tensor, value in self.inputs]
        parts += [hash(each) for each in self.args if type(each) in (int, float) and each == each]
        if operator.is_random and "attention" not in operator.name:
            parts.append(randomness.draw(self.kwargs.get("generator"), self.place >= 0))
        *_, from_model, overflowed = self.heritage()
        ends_tiny = bool(results.fresh) and all(each.numel <= TINY for each in results.fresh)
        if self.place >= 0 and (operator.is_heavy or (ends_tiny and not from_model)):
            # Real ranks have different data, even where a script makes up the same for all.
            factors = self.inputs[1:3] if "add" in operator.name else self.inputs[:2]
            if not all(value.from_model or tensor.requires_grad for tensor, value in factors):
                parts.append(progress.rank)
            from_model = True
            overflowed |= overflow.strikes()
        # Weights that took an overflow would keep it for ever, and hide the next one.
        overflowed &= not (progress.in_optimizer and bool(self.mutated))
        return Value(HOLLOW, hash((operator.seed, *parts)), None, True, from_model, overflowed)

    def skip(self, results: Results, value: Value) -> Any:
        made = []
        for index, leaf in enumerate(results.leaves):
            if not isinstance(leaf, Layout):
                made.append(leaf)
            elif leaf.operand is None:
                own = value._replace(seed=value.seed + index) if index else value
                made.append(self.allocate(leaf, own))
            else:
                made.append(tensor := self.tensors[leaf.operand])
                if tensor.shape != leaf.shape:  # an `out` of another size
                    blocks.note_size(tensor.resize_(leaf.shape))
        for tensor in self.mutated:
            blocks.settle(tensor, _for(tensor.dtype, value))
        return made[0] if results.structure is None else tree_unflatten(made, results.structure)

    def allocate(self, layout: Layout, value: Value) -> Tensor:
        tensor = native.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=_CPU)
        value = _for(layout.dtype, value)
        if layout.numel <= TINY and value.state != WRITTEN:
            values.make_up(tensor, value)
            value = value.as_written()
        block = blocks.attach(blocks.storage_of(tensor), self.place, value)
        block.pinned, block.dtype = self.pinned, layout.dtype
        return tensor


# A sampler's indices must be true, however many there are.
_ORDERS = ("arange", "randperm")


def _replaced(arguments: Any, real: dict[int, Tensor]) -> list[Any]:
    return [
        _replaced(each, real) if type(each) in (list, tuple) else real.get(id(each), each)
        for each in arguments
    ]


def _for(dtype: torch.dtype, value: Value) -> Value:
    return value._replace(overflowed=False) if value.overflowed and not is_float(dtype) else value


def _as_computed(tensor: Tensor, value: Value) -> Value:
    """The script may have cleared an overflow, as with `where`."""
    if value.overflowed and (not tensor.is_floating_point() or tensor.float().isfinite().all()):
        return value._replace(overflowed=False)
    return value


def is_uniform(value: Value) -> bool:
    return value.state == CONSTANT and value.fill is not None


def is_unbounded(number: Any) -> bool:
    return isinstance(number, float) and abs(number) == math.inf
