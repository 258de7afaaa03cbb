"""The weights of a pipeline that cuts them over its tensor, expert or data axis.

Each has three forms. The trainer sees a DTensor of the whole shape. Its local tensor is the shard
that the executor holds. A layer computes with a third, which is whole along the data axis, and is
in its module only during a step.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ppc._base import core
from ppc._base.errors import bad_input
from ppc._base.layers import Layer
from ppc._base.spreading import GATHERED
from ppc._cluster import absent, dry_run, parts
from ppc._cluster.team import is_dense
from ppc._model.plan import Plan
from ppc._spread.groups import PlanGroup, PlanMesh, filling
from ppc._spread.spread import Spread
from ppc._train import unset

if TYPE_CHECKING:
    from ppc import _native


@dataclass
class _Weight:
    name: str
    working: nn.Parameter
    is_sharded: bool  # over the data axis
    shard: Any = None
    public: Any = None
    memory: int = 0  # what `public` was made with; `public.data = ...` changes it
    working_memory: int = 0


class Shards:
    def __init__(
        self, plan: Plan, layers: list[Layer], own: list[int], spread: Spread, device: torch.device
    ) -> None:
        """The layers keep their tensors until `cut`."""
        self._plan, self._axes, self._spread, self._device = plan, plan._axes, spread, device
        self._layers, self._own = layers, own
        self._rank = torch.distributed.get_rank()
        self._weights: dict[torch.Tensor, _Weight] = {}
        for name, weight in (each for index in own for each in layers[index].named_parameters()):
            if weight not in self._weights:
                self._weights[weight] = self._prepare(name, weight)
        self._meshes: dict[bool, Any] = {}

    def _prepare(self, name: str, weight: nn.Parameter) -> _Weight:
        if not is_dense(weight) or type(weight) is not nn.Parameter:
            raise bad_input(
                f"`{name}` is sparse, quantized or of a class of its own, so it cannot be sharded",
                "make it a plain nn.Parameter, or leave out zero=, tensor= and expert=",
            )
        _refuse_hooks(name, weight)
        cut, axes = self._spread.cut_of(weight), self._axes
        like = torch.empty_like(weight, device="meta")
        if (shape := cut.local_shape(weight, axes)) != list(weight.shape):
            like = like.new_empty(shape)
        working = nn.Parameter(torch.empty_like(like, device=self._device), weight.requires_grad)
        vars(working).update(vars(weight))
        may_shard = axes.shards(cut.is_expert) > 1 and weight.numel() > 0
        if may_shard and axes.zero == 3:
            working.untyped_storage().resize_(0)
        vars(working)[GATHERED] = is_sharded = may_shard and (
            weight.requires_grad or axes.zero == 3
        )
        return _Weight(name, working, is_sharded)

    def working(self, weight: torch.Tensor) -> nn.Parameter:
        return self._weights[weight].working

    def connect(self, executor: _native.Executor) -> None:
        self._executor = executor
        for weight, shard in zip(self._weights.values(), executor.parameters(), strict=True):
            weight.shard = shard
            weight.working_memory = weight.working.untyped_storage()._cdata

    def cut(self, index: int, loaded: Set[torch.Tensor]) -> None:
        """Takes this rank's part of a layer that has just been filled, and frees the rest.

        All copies start from the stage's first rank's values, unless each has `loaded` its own.
        """
        layer = self._layers[index]
        later = {x for i in self._own if i > index for x in self._layers[i].parameters()}
        weights = [each for each in layer.parameters() if each not in later]
        for tensor in (*weights, *layer.buffers()):
            if tensor not in loaded and is_dense(tensor) and tensor.device == self._device:
                for axis in ("data", "tensor"):
                    self._broadcast(tensor, self._axes.members(axis, self._rank))
        for weight in weights:
            self._replace(weight)

    def _broadcast(self, tensor: torch.Tensor, ranks: list[int]) -> None:
        if len(ranks) > 1 and 0 not in tensor.stride():
            with filling(tensor) as values:
                self._executor.between_steps(ranks, True).broadcast(values, 0)

    def _replace(self, original: nn.Parameter) -> None:
        weight, cut = self._weights[original], self._spread.cut_of(original)
        mesh = self._mesh(cut.is_expert)
        dimensions = {"tensor": cut.dimension, "expert": 0}
        if weight.is_sharded:
            shards = self._axes.shards(cut.is_expert)
            dimensions["shard"] = core.sharded_dimension(tuple(weight.working.shape), shards)
        placements = [
            Replicate() if (at := dimensions.get(name)) is None else Shard(at)
            for name in mesh.mesh_dim_names
        ]
        whole = torch.empty(original.shape, device="meta")
        spread = DTensor.from_local(
            _without_offset(weight.shard.detach()),
            mesh,
            placements,
            shape=whole.shape,
            stride=whole.stride(),
        )
        weight.shard.detach().copy_(parts.part_of(original.detach(), spread))
        weight.public = nn.Parameter(spread, original.requires_grad)
        weight.memory = weight.public.untyped_storage()._cdata
        vars(weight.public).update(vars(original))
        unset.follow(original, weight.public)
        for table, name in self._slots[original]:
            table[name] = weight.public
        absent.replace(original, weight.name)

    @functools.cached_property
    def _slots(self) -> dict[torch.Tensor, list[tuple[dict[str, Any], str]]]:
        """Where the model has each weight: a tied one also in other ranks' layers."""
        slots: dict[torch.Tensor, list[Any]] = {each: [] for each in self._weights}
        roots = (x for layer in self._layers for x in (*layer.modules(), *layer.around))
        for module in {each for root in dict.fromkeys(roots) for each in root.modules()}:
            for name, each in module._parameters.items():
                if each is not None and each in slots:
                    slots[each].append((module._parameters, name))
        return slots

    def _mesh(self, is_expert: bool) -> Any:
        """A weight is cut along the dimensions in their order, as the executor's shards are."""
        if is_expert not in self._meshes:
            axes, count = self._axes, self._axes.data * self._axes.tensor
            first = self._rank // count * count
            ranks = torch.arange(first, first + count, device="cpu")
            ranks = ranks.view(
                -1, axes.shards(is_expert), axes.expert if is_expert else 1, axes.tensor
            )
            ranks = ranks.permute(3, 2, 0, 1)
            at = (ranks == self._rank).nonzero()[0].tolist()
            groups = {}
            for axis, name in enumerate(("tensor", "expert", "copy", "shard")):
                members = ranks[(*at[:axis], slice(None), *at[axis + 1 :])].tolist()
                if len(members) > 1:
                    channel = self._executor.between_steps(members, False)
                    groups[name] = PlanGroup(members, self._rank, channel)
            self._meshes[is_expert] = PlanMesh(self._device, ranks.squeeze(), self._rank, groups)
        return self._meshes[is_expert]

    def finish(self, ties: dict[nn.Parameter, int]) -> None:
        """After the last `cut`. A tied weight starts from the values of its first layer."""
        plan, axes = self._plan, self._axes
        count = axes.data * axes.tensor
        for original in sorted(ties.keys() & self._weights.keys(), key=ties.__getitem__):
            tied = plan._proof.ties[ties[original]]
            holders = sorted({each.rank for each in plan.stages if set(tied) & set(each.layers)})
            step = axes.shard * axes.tensor
            ranks = [
                x * count + at for x in holders for at in range(self._rank % step, count, step)
            ]
            self._broadcast(self._weights[original].shard, ranks)
        self._weights = {each.public: each for each in self._weights.values()}
        layers = [self._layers[index] for index in self._own]
        self._spread.use(layers, {each.public: each.working for each in self._weights.values()})
        self._spread.cutting.cuts.clear()
        vars(self).pop("_slots", None)
        del self._layers, self._executor
        _guard_optimizers()
        DTensor._op_dispatcher._custom_op_handlers[torch.ops.aten._local_scalar_dense.default] = (
            _item
        )

    def check(self, training: bool) -> None:
        for weight in self._weights.values():
            public = weight.public
            if public.untyped_storage()._cdata != weight.memory:
                raise bad_input(
                    f"`{weight.name}` was given other memory, as by `.data = ...` or `.to(...)`, "
                    "which its shard does not follow",
                    "change it in place, as with `.copy_(...)`; convert the model before it is cut",
                )
            if training:
                _refuse_hooks(weight.name, public)
                weight.shard.requires_grad_(public.requires_grad)

    def check_layers_kept_them(self) -> None:
        for weight in self._weights.values():
            if weight.working.untyped_storage()._cdata != weight.working_memory:
                raise bad_input(
                    f"a layer gave `{weight.name}` other memory, as by `.data = ...`, which its "
                    "shard does not follow",
                    "change it in place between steps, or leave out zero=, tensor= and expert=",
                )

    @contextmanager
    def lending_gradients(self) -> Iterator[None]:
        """The executor adds to those that there are, in place, and makes the others."""
        for weight in self._weights.values():
            if (gradient := weight.public.grad) is not None:
                if gradient.placements != weight.public.placements:
                    gradient = gradient.redistribute(placements=weight.public.placements)
                    weight.public.grad = gradient
                weight.shard.grad = gradient._local_tensor
        try:
            yield
        finally:
            for weight in self._weights.values():
                local, weight.shard.grad = weight.shard.grad, None
                if local is not None and weight.public.grad is None:
                    weight.public.grad = parts.cut_as(weight.public, local.to_dense())


def _without_offset(part: torch.Tensor) -> torch.Tensor:
    """The same memory. PyTorch cannot copy a DTensor whose local tensor starts inside a storage."""
    if not part.storage_offset() or dry_run.is_running():
        return part
    if not part.numel():
        return torch.empty_like(part)
    storage = part.untyped_storage()[part.storage_offset() * part.element_size() :]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())


def _item(operation: Any, arguments: Any, keywords: Any) -> Any:
    """Of a norm or a sum, DTensor would give only this rank's term."""
    (value,) = arguments
    return operation(value.detach().full_tensor() if _is_ours(value) else value._local_tensor)


def _refuse_hooks(name: str, weight: torch.Tensor) -> None:
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        raise bad_input(
            f"`{name}` has a hook, but in a sharded model no rank has its whole gradient",
            "change its .grad after train_step instead",
        )


def _is_ours(weight: torch.Tensor) -> bool:
    return isinstance(weight, DTensor) and isinstance(weight.device_mesh, PlanMesh)


@functools.cache
def _guard_optimizers() -> None:
    """One that was made before the pipeline has the old tensors, and would train nothing."""
    checked: weakref.WeakSet[Any] = weakref.WeakSet()

    def check(optimizer: Any, *_: Any) -> None:
        if optimizer not in checked:
            weights = [x for each in optimizer.param_groups for x in each["params"]]
            for weight in filter(absent.is_replaced, weights):
                weight.refuse()
            if type(optimizer).__name__ == "Adafactor" and any(map(_is_ours, weights)):
                raise bad_input(
                    "Adafactor keeps statistics of whole rows and columns, which shards lack",
                    "use an element-wise optimizer or torch.optim.Muon, or do not shard the model",
                )
            checked.add(optimizer)

    register_optimizer_step_pre_hook(check)
