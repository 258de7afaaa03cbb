"""Gives each fake tensor a label that says how it was computed, so that two runs can be compared.

Equal labels mean equal values, and what is only logged never enters a result's label. A small
tensor that depends on no data is really computed and labelled by its values, so a table is the same
whoever built it, and at whatever length. A large one is the same if it was built in the same way.
"""

import ctypes
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ppc._base.operators import by_name, reads_only_the_type, tensors_in, written_by
from ppc._cluster.absent import is_absent
from ppc._fakes.guesses import Guesser

_aten = torch.ops.aten
_MOST_ELEMENTS = 1 << 20
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_QUESTIONS = (_aten._local_scalar_dense, _aten.equal, _aten.allclose)
_BATCH_NORMS = (_aten.native_batch_norm, _aten.cudnn_batch_norm, _aten._native_batch_norm_legit)


@dataclass(frozen=True)
class Probe:
    """Values to try where another layer could leave any."""

    truth: bool
    number: float


@dataclass(frozen=True)
class Mark:
    """What is remembered of a fake tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    label: int
    values: torch.Tensor | None = field(compare=False)
    constant: bool = False
    view: tuple[tuple[int, ...], int] | None = None  # strides and offset, if its label needs them


@dataclass
class _Memory:
    """What a tensor and its views share."""

    label: int
    known: bool = False  # Its values are computed.
    constant: bool = False  # They depend on no input, weight or chance.
    from_input: bool = False
    foreign: bool = False  # It depends on what another layer left.
    original: torch.Tensor | None = None  # the user's tensor, which outlasts the run


def storage_of(tensor: torch.Tensor) -> int:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or is_absent(tensor))
    return int(tensor.untyped_storage()._cdata) if dense else id(tensor)


class Labels(TorchDispatchMode):
    """`changed` has the storages of the user's tensors that count as written by another layer."""

    def __init__(
        self, seed: str, changed: Mapping[int, int], probe: Probe, guesser: Guesser
    ) -> None:
        super().__init__()
        self._guesser = guesser
        self._seed = seed
        self._changed = changed
        self._probe = probe
        self._memories: dict[int, _Memory] = {}
        self._values: dict[int, torch.Tensor] = {}  # by the id of the fake tensor
        self._symbols: dict[sympy.Expr, sympy.Symbol] = {}
        self._alive: list[Any] = []
        self.written: dict[int, torch.Tensor] = {}  # the user's tensors, by storage
        self.probed = False  # The layer asked about a foreign value.
        self.failure: Exception | None = None  # of a kernel, on the layer's input

    def add_input(self, tensor: torch.Tensor, number: int) -> None:
        self._set(tensor, _Memory(hash((self._seed, number)), from_input=True))

    def add_stand_in(self, tensor: torch.Tensor, original: torch.Tensor) -> None:
        self._set(tensor, self._memory(original), self._values.get(id(original)))

    def plant(self, mark: Mark, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(mark.shape, dtype=mark.dtype, device=device)
        if mark.view:
            strides, offset = mark.view
            last = sum((size - 1) * step for size, step in zip(mark.shape, strides, strict=True))
            tensor = tensor.new_empty(offset + last + 1).as_strided(mark.shape, strides, offset)
        with _disable_current_modes():
            values = None if mark.values is None else mark.values.clone()
        known = values is not None
        # Questions about a large constant get the answers that they would if the layer built it.
        memory = _Memory(mark.label, known, mark.constant, foreign=not mark.view)
        self._set(tensor, memory, values)
        return tensor.requires_grad_(mark.requires_grad)

    def mark(self, tensor: torch.Tensor) -> Mark:
        shape = tuple(size if isinstance(size, int) else 2 for size in tensor.shape)
        memory, values = self._memory(tensor), self._known(tensor, math.inf)
        mark = Mark(shape, tensor.dtype, tensor.requires_grad, self.of(tensor), values)
        if self._known(tensor) is not None:
            return replace(mark, constant=True)
        exact = all(isinstance(size, int) and size > 0 for size in tensor.shape)
        if memory.constant and exact and tensor.layout == torch.strided:
            view = tensor.stride(), int(tensor.storage_offset())
            return replace(mark, label=memory.label, constant=True, view=view)
        return mark

    def any_hooked(self) -> bool:
        return any(isinstance(each, FakeTensor) and each._backward_hooks for each in self._alive)

    def of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor):
            if (values := self._known(value)) is not None:
                return hash((digest(values), values.shape, values.dtype))
            dense = value.layout == torch.strided and not value.is_nested
            view = (*value.shape, *value.stride(), value.storage_offset()) if dense else ()
            label = self._memory(value).label
            return hash((label, value.dtype, value.requires_grad, *map(self.of, view)))
        if isinstance(value, _SYMBOLIC):
            expr = value.node.expr
            return hash(expr.xreplace({s: self._symbols.get(s, _SIZE) for s in expr.free_symbols}))
        plain = isinstance(value, int | float | complex | str | torch.dtype)
        return hash(repr(value) if plain else type(value))

    def _set(self, tensor: torch.Tensor, memory: _Memory, values: Any = None) -> None:
        self._alive.append(tensor)
        self._memories[storage_of(tensor)] = memory
        if values is not None:
            self._values[id(tensor)] = values

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        key = storage_of(tensor)
        real = not isinstance(tensor, FakeTensor)
        if key not in self._memories and not real:
            self._set(tensor, _Memory(0))
        elif key not in self._memories:
            changed = key in self._changed
            constant = not (changed or tensor.requires_grad) and type(tensor) is torch.Tensor
            known = constant and _is_readable(tensor)
            label = hash((key, self._changed.get(key)))
            self._set(tensor, _Memory(label, known, constant, foreign=changed, original=tensor))
        if real and self._memories[key].known and id(tensor) not in self._values:
            with _disable_current_modes():
                self._set(tensor, self._memories[key], tensor.detach().cpu())
        return self._memories[key]

    def _known(self, tensor: torch.Tensor, most: float = _MOST_ELEMENTS) -> torch.Tensor | None:
        values = self._values.get(id(tensor)) if self._memory(tensor).known else None
        return values if values is not None and values.numel() <= most else None

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if operation.namespace == "prim":
            return operation(*arguments, **keywords)
        operands = [] if reads_only_the_type(operation) else tensors_in((arguments, keywords))
        memories = [self._memory(each) for each in operands]
        if operation.overloadpacket in _QUESTIONS and any(each.foreign for each in memories):
            return self._answer(operation, arguments, keywords, operands)
        try:
            result = operation(*arguments, **keywords)
        except Exception as error:
            self.failure = error if any(each.from_input for each in memories) else None
            raise
        if operation is _aten.lift_fresh.default:  # as in `torch.tensor(1.0)`
            values = self._known(arguments[0], math.inf)
            with _disable_current_modes():
                copy = None if values is None else values.clone()
            label, known = 0 if copy is None else digest(copy), copy is not None
            self._set(result, _Memory(label, known, constant=known), copy)
        elif operation.is_view:
            self._follow_view(operation, arguments, keywords, result)
        else:
            self._follow(operation, arguments, keywords, operands, result)
        return result

    def _answer(self, operation: Any, arguments: Any, keywords: Any, operands: Any) -> Any:
        if all(self._known(each) is not None for each in operands):
            return self._compute(operation, arguments, keywords)
        self.probed = True
        reads_one = operation.overloadpacket is _aten._local_scalar_dense
        if not reads_one or operands[0].dtype == torch.bool:
            return self._guesser.answer_with(self._probe.truth)
        return self._probe.number if operands[0].is_floating_point() else round(self._probe.number)

    def _follow_view(self, operation: Any, arguments: Any, keywords: Any, result: Any) -> None:
        memory, views = self._memory(arguments[0]), tensors_in(result)
        known = self._known(arguments[0], math.inf) is not None
        values = tensors_in(self._compute(operation, arguments, keywords)) if known else []
        for index, view in enumerate(views):
            self._set(view, memory, values[index] if values else None)

    def _follow(
        self, operation: Any, arguments: Any, keywords: Any, operands: Any, result: Any
    ) -> None:
        named = by_name(operation, arguments, keywords)
        written, statistics = written_by(operation, named), []
        if operation.overloadpacket in _BATCH_NORMS and named["training"]:  # It only writes them.
            statistics = tensors_in([named.pop(f"running_{x}", None) for x in ("mean", "var")])
        if reads_only_the_type(operation):
            named["self"] = [*arguments[0].shape, arguments[0].dtype]
        random = torch.Tag.nondeterministic_seeded in operation.tags
        parts = (operation, self._seed * random, *named, *map(self.of, tree_leaves(named)))
        label, results = hash(parts), tensors_in(result)
        if isinstance(result, _SYMBOLIC):
            self._symbols[result.node.expr] = sympy.Symbol(str(label))
        memories = [self._memory(each) for each in operands]
        constant = (
            not random
            and operation.namespace == "aten"
            and all(each.constant for each in memories)
            and not any(isinstance(each, _SYMBOLIC) for each in tree_leaves(named))
            and all(self._memory(each).original is None for each in written + statistics)
        )
        computable = (
            constant
            and all(self._known(each) is not None for each in operands)
            and all(type(n := each.numel()) is int and n <= _MOST_ELEMENTS for each in results)
        )
        values = tensors_in(self._compute(operation, arguments, keywords)) if computable else []
        from_input = any(each.from_input for each in memories)
        foreign = any(each.foreign for each in memories)
        for index, tensor in enumerate((*results, *written, *statistics)):
            memory = self._memory(tensor)
            memory.label, memory.known = hash((label, index)), bool(values)
            memory.constant, memory.from_input, memory.foreign = constant, from_input, foreign
            if index < len(values):
                self._set(tensor, memory, values[index])
            if memory.original is not None:
                self.written[storage_of(memory.original)] = memory.original

    def _compute(self, operation: Any, arguments: Any, keywords: Any) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if reads_only_the_type(operation):
                    return torch.empty((), dtype=value.dtype).expand(value.shape)
                return self._values[id(value)]
            if isinstance(value, _SYMBOLIC):
                raise ValueError("it depends on the data")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        try:
            with _disable_current_modes():
                result = operation(*tree_map(real, arguments), **tree_map(real, keywords))
                return result.zero_() if "empty" in operation.__name__ else result
        except Exception:  # The label then says how it was computed.
            return None


_SIZE = sympy.Symbol("size")


def _is_readable(tensor: torch.Tensor) -> bool:
    near = tensor.is_cpu or (not tensor.is_meta and tensor.numel() <= _MOST_ELEMENTS)
    return near and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def digest(values: torch.Tensor) -> int:
    with _disable_current_modes():
        dense = values.resolve_conj().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes)) if dense.nbytes else 0
