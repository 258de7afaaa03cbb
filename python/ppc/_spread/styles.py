"""Runs a module in one of PyTorch's parallel styles, on plain local weights.

The style is applied to a copy of the module that has no values. That copy keeps the style's hooks,
and shows how each weight is cut. A weight is a DTensor only while its module computes, so capture
and the executor see ordinary tensors, and the user's module is never changed.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from torch.utils._python_dispatch import _disable_current_modes

from ppc._base.errors import bad_input

Forward = Callable[..., Any]
Slot = tuple[nn.Module, str]


@dataclass(frozen=True)
class SummedGradients:
    """For uncut weights that each rank applies to its own part of an activation."""


@dataclass(frozen=True)
class Resharding:
    """Changes the layouts of a module's first input and first output, from one to another."""

    before: tuple[Placement, Placement] | None = None
    after: tuple[Placement, Placement] | None = None
    # Its projections then get one DTensor, and their input gradients take one sum between them.
    gives_dtensor: bool = False


Style: TypeAlias = ParallelStyle | SummedGradients | Resharding


class FromShard(torch.autograd.Function):
    """Unlike `DTensor.from_local`, a split backward pass leaves it for the second half."""

    @staticmethod
    def forward(context: Any, local: Tensor, spec: Any) -> Tensor:
        context.placements = spec.placements
        context.set_materialize_grads(False)
        return DTensor(local.detach(), spec, requires_grad=False)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        if gradient is not None and gradient.placements != context.placements:
            gradient = gradient.redistribute(placements=context.placements)
        return None if gradient is None else gradient._local_tensor, None


class FromCopy(FromShard):
    """For a weight that is not cut. Its gradient may need a sum."""


def apply(
    style: Style, name: str, module: nn.Module, forward: Forward, mesh: DeviceMesh
) -> tuple[Forward, dict[Slot, int]]:
    """The forward in that style, and the dimension along which each weight is cut."""
    if isinstance(style, Resharding):
        return _resharded(style, forward, mesh), {}
    twins: dict[nn.Module, nn.Module] = {}
    twin = _without_values(module, twins)
    if isinstance(style, SummedGradients):
        found = {slot: _replicated(each, mesh) for slot, each in _weights(twins)}
        return _with_weights(forward, found, summed=True), {}
    try:
        parallelize_module(twin, mesh, style, src_data_rank=None)
    except Exception as error:
        raise bad_input(
            f"{type(style).__name__} cannot be applied to `{name}`: {error}",
            "leave it out of tp_plan; zero= shards any kind of module",
        ) from error
    if type(twin) is not type(module) or "forward" in vars(twin):
        raise bad_input(
            f"{type(style).__name__} replaces the forward of `{name}`",
            "use a style that works with hooks, as those of torch.distributed.tensor.parallel do",
        )
    found = {slot: each for slot, each in _weights(twins) if isinstance(each, DTensor)}
    vars(twin)["forward"] = _with_weights(forward, found, summed=False)
    cuts = {slot: _cut_of(each, f"{name}.{slot[1]}") for slot, each in found.items()}
    return twin._call_impl, {slot: each for slot, each in cuts.items() if each is not None}


def _without_values(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    twin = twins[module] = copy.copy(module)
    attributes = vars(twin)
    attributes.pop("forward", None)
    attributes |= {name: OrderedDict() for name in attributes if "hooks" in name and name[0] == "_"}
    attributes["_buffers"] = {}
    attributes["_parameters"] = {
        name: each if each is None else nn.Parameter(blank_like(each), each.requires_grad)
        for name, each in module._parameters.items()
    }
    attributes["_modules"] = {
        name: each and _without_values(each, twins) for name, each in module._modules.items()
    }
    return twin


def blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _weights(twins: dict[nn.Module, nn.Module]) -> Iterator[tuple[Slot, Tensor]]:
    for module, twin in twins.items():
        yield from (((module, name), x) for name, x in twin._parameters.items() if x is not None)


def _replicated(weight: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(weight.detach(), mesh, [Replicate()], run_check=False)


def _cut_of(weight: Any, name: str) -> int | None:
    (placement,) = weight.placements
    if type(placement) not in (Shard, Replicate):
        raise bad_input(f"tp_plan places `{name}` as {placement}", "use Shard or Replicate")
    return placement.dim % weight.dim() if isinstance(placement, Shard) else None


def _with_weights(forward: Forward, weights: dict[Slot, Any], summed: bool) -> Forward:
    entries = [
        (module, name, FromShard if each.placements[0].is_shard() else FromCopy, each._spec)
        for (module, name), each in weights.items()
    ]

    def run(*arguments: Any, **keywords: Any) -> Any:
        plain = [module._parameters[name] for module, name, _, _ in entries]
        try:
            for (module, name, function, spec), local in zip(entries, plain, strict=True):
                weight = function.apply(local, spec)
                module._parameters[name] = (
                    weight.to_local(grad_placements=[Partial()]) if summed else weight
                )
            return forward(*arguments, **keywords)
        finally:
            for (module, name, _, _), local in zip(entries, plain, strict=True):
                module._parameters[name] = local

    return run if entries else forward


def _resharded(style: Resharding, forward: Forward, mesh: DeviceMesh) -> Forward:
    def moved(tensor: Tensor, layouts: tuple[Placement, Placement], local: bool) -> Tensor:
        whole = DTensor.from_local(tensor, mesh, layouts[:1], run_check=False)
        if layouts[0] != layouts[1]:
            whole = whole.redistribute(placements=layouts[1:])
        return whole.to_local() if local else whole

    def run(*arguments: Any, **keywords: Any) -> Any:
        if style.before and arguments:
            arguments = (moved(arguments[0], style.before, not style.gives_dtensor), *arguments[1:])
        elif style.before:
            key = "hidden_states" if "hidden_states" in keywords else next(iter(keywords))
            keywords[key] = moved(keywords[key], style.before, not style.gives_dtensor)
        output = forward(*arguments, **keywords)
        if style.after is None:
            return output
        if isinstance(output, Tensor):
            return moved(output, style.after, local=True)
        return (moved(output[0], style.after, local=True), *output[1:])

    return run


@contextmanager
def looking_into_dtensor(note_part: Callable[[Tensor, int | None], None]) -> Iterator[None]:
    """For capture. It tells of each local tensor that differs between the tensor group's ranks."""

    def hidden(propagate: Any, *arguments: Any) -> Any:
        # It finds a result's type by a run of full size, which is no work of the layer's.
        with _disable_current_modes():
            return propagate(*arguments)

    def cutting(cut: Any, *arguments: Any, **keywords: Any) -> Any:
        note_part(part := cut(*arguments, **keywords), None)
        return part

    def unwrapping(to_local: Any, whole: Any, **keywords: Any) -> Any:
        part = to_local(whole, **keywords)
        placements = dict(
            zip(whole.device_mesh.mesh_dim_names or (), whole.placements, strict=False)
        )
        if not (placement := placements.get("tensor", Replicate())).is_replicate():
            note_part(
                part, placement.dim % part.dim() - part.dim() if placement.is_shard() else None
            )
        return part

    wrapped = [
        (owner, name, getattr(owner, name), around)
        for owner, name, around in (
            (ShardingPropagator, "_propagate_tensor_meta_non_cached", hidden),
            (Shard, "_replicate_to_shard", cutting),
            (Partial, "_partition_value", cutting),
            (DTensor, "to_local", unwrapping),
        )
    ]
    for owner, name, own, around in wrapped:
        setattr(owner, name, lambda *x, _own=own, _around=around, **y: _around(_own, *x, **y))
    try:
        yield
    finally:
        for owner, name, own, _ in wrapped:
            setattr(owner, name, own)
