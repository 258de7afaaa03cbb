"""Repeats what an operator gave for the same types before, which is most of what capture runs.

PyTorch's own cache keeps nothing symbolic from one run to the next, and its entries for symbolic
sizes cost more to make than they save.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from ppc._base.operators import tensors_in
from ppc._fakes.kernel_gaps import FakeMode

_CONSTANTS = {
    *(type(None), bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Result(NamedTuple):
    sizes: tuple[Any, ...]  # each a number, or an expression with its value at the run's point
    strides: tuple[Any, ...]
    offset: Any
    elements: Any  # of its storage; None for a view of the first argument
    dtype: torch.dtype
    device: torch.device


Results = dict[Any, _Result]


class _UnusualError(Exception):
    """An argument that its type does not describe."""


@functools.cache
def _is_repeatable(operation: Any) -> bool:
    return (
        getattr(operation, "namespace", "") == "aten"
        and not operation._schema.is_mutable
        and _UNREPEATABLE.isdisjoint(operation.tags)
        and not operation.__name__.startswith("lift")
    )


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is FakeTensor
        and tensor.constant is None
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )


def _kept(size: Any) -> Any:
    return size if type(size) is int else (size.node.expr, size.node.hint)


class RecallingMode(FakeMode):
    """`results` may be shared by any runs, since its keys have all that each one has assumed."""

    def __init__(self, shapes: Any, results: Results) -> None:
        super().__init__(shape_env=shapes, allow_non_fake_inputs=True)
        self.cache_enabled = False
        self._shapes = shapes
        self._symbols = len(shapes.var_to_range)
        self._results = results
        self._made: dict[Any, torch.SymInt] = {}

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_repeatable(func) or (assumed := self._assumed()) is None:
            return super().dispatch(func, types, args, kwargs)
        try:
            key = func, assumed, self._key(args), self._key(tuple((kwargs or {}).items()))
        except _UnusualError:
            key = None
        # A backward pass leaves no conditions, so its results hold only for the run's own point.
        in_backward = self._shapes._suppress_guards_tls()
        for entry in ((key, False), (key, True))[: 1 + in_backward]:
            if result := self._results.get(entry):
                return self._repeat(result, args)
        taken = self._shapes.numbers_taken
        output = super().dispatch(func, types, args, kwargs)
        # An operator that asks about its sizes must run, so that the path gets the condition.
        asked = self._shapes.numbers_taken > taken or self._assumed() != assumed
        if key and not asked and (result := _read(output, args)):
            self._results[key, in_backward] = result
        return output

    def _assumed(self) -> Any:
        """None once there is a number from the data."""
        shapes = self._shapes
        if len(shapes.var_to_range) > self._symbols or shapes.deferred_runtime_asserts:
            return None
        return torch.get_default_dtype(), *(guard.expr for guard in shapes.guards)

    def _key(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, value
        if kind is torch.SymInt:
            return _kept(value)
        if kind in (list, tuple, torch.Size):
            return tuple(map(self._key, value))
        if not _is_plain(value) or value.fake_mode is not self:
            raise _UnusualError
        layout = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.fake_device, *map(_kept, layout)

    def _size(self, kept: Any) -> Any:
        from torch.fx.experimental.sym_node import SymNode  # slow to import

        if type(kept) is int:
            return kept
        if kept not in self._made:
            self._made[kept] = torch.SymInt(SymNode(kept[0], self._shapes, int, kept[1]))
        return self._made[kept]

    def _repeat(self, result: _Result, arguments: Any) -> FakeTensor:
        sizes, strides = (list(map(self._size, each)) for each in result[:2])
        with in_kernel_invocation_manager(self), torch._C._DisablePythonDispatcher():
            if result.elements is None:
                base = arguments[0]
            else:
                base = torch.empty([self._size(result.elements)], dtype=result.dtype, device="meta")
            meta = torch.as_strided(base, sizes, strides, self._size(result.offset))
        return FakeTensor(self, meta, result.device)


def _read(output: Any, arguments: Any) -> _Result | None:
    """None unless it has a storage of its own, or is a view of the first argument."""
    given = tensors_in(arguments)
    if not _is_plain(output) or any(output is each for each in given):
        return None
    storage, elements = output.untyped_storage(), None
    bases = [each for each in given if each.untyped_storage()._cdata == storage._cdata]
    if not bases:
        elements = _kept(storage.nbytes() // output.element_size())
    elif bases[0] is not arguments[0] or bases[0].dtype != output.dtype:
        return None
    sizes, strides = (tuple(map(_kept, each)) for each in (output.shape, output.stride()))
    offset = _kept(output.storage_offset())
    return _Result(sizes, strides, offset, elements, output.dtype, output.fake_device)
