"""Which weights of a model are cut over which group, and what its modules then do differently."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ppc._base.errors import bad_input, unknown_name
from ppc._base.layers import Layer, unshelled
from ppc._base.spreading import Axes, Styles, is_dtensor
from ppc._pretrained.catalog import base_of, is_a, whole_of
from ppc._spread import experts


@dataclass(frozen=True)
class Cut:
    dimension: int | None = None  # over the tensor group
    is_expert: bool = False  # and so cut along the first, over the expert group

    def local_shape(self, weight: torch.Tensor, axes: Axes) -> list[int]:
        shape = list(weight.shape)
        if self.dimension is not None:
            shape[self.dimension] //= axes.tensor
        if self.is_expert:
            shape[0] //= axes.expert
        return shape


def modules_by_name(layers: list[Layer]) -> dict[str, nn.Module]:
    """As in the unsplit model, without PEFT's wrapper."""
    if (whole := whole_of(layers)) is not None:
        return dict(base_of(whole).named_modules(remove_duplicate=False))
    return {
        name: each
        for layer in layers
        for path, member in layer.members.items()
        for name, each in member.named_modules(prefix=path, remove_duplicate=False)
    }


def refuse_distributed(module: nn.Module, title: str) -> None:
    """Their collectives would be on groups, and at times, that the plan knows nothing of."""
    for name, each in module.named_modules():
        where = f"`{name}` of {title}" if name else title
        if is_a(each, "torch.distributed.fsdp", "FSDPModule") or is_a(
            each, "torch.distributed.fsdp", "FullyShardedDataParallel"
        ):
            raise bad_input(
                f"{where} was given to fully_shard or FSDP, whose parameters are not supported",
                "leave the model whole, and pass zero=3 to ppc.parallelize or ppc.compile",
            )
    for name, weight in module.named_parameters():
        if is_dtensor(weight):
            raise bad_input(
                f"`{name}` of {title} is a DTensor, as after parallelize_module, and such "
                "parameters are not supported",
                "leave the model whole, and pass tensor=N and tp_plan= to ppc.parallelize; the "
                "plan takes the same styles. If an earlier ppc.Pipeline has sharded it, load its "
                "full_state_dict() into a new model",
            )


def may_be_cut(layers: list[Layer], styles: Styles) -> bool:
    model = base_of(whole) if (whole := whole_of(layers)) is not None else None
    if styles != Styles() or getattr(model, "_tp_plan", None):
        return True
    return any(map(_is_named_as_experts, (x for layer in layers for x in layer.modules())))


def _is_named_as_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts") and experts.count_experts(module) is not None


class Cutting:
    def __init__(
        self,
        layers: list[Layer],
        axes: Axes,
        styles: Styles,
        mesh: Callable[[], DeviceMesh],
        group: Callable[[str], dist.ProcessGroup],
    ) -> None:
        self.cuts: dict[torch.Tensor, Cut] = {}
        self.attributes: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # while they compute
        self.cuts_sequence = False
        self._looks: dict[nn.Module, str] = defaultdict(str)
        self._axes = axes
        self._modules = modules_by_name(layers) if axes.tensor * axes.expert > 1 else {}
        self._names = {each: name for name, each in reversed(self._modules.items())}
        if axes.tensor > 1:
            self._cut_tensors(styles, mesh()["tensor"])
        if axes.expert > 1:
            self._cut_experts(styles, group("expert"))

    def look_of(self, modules: list[nn.Module]) -> tuple[str, ...]:
        return tuple(self._looks.get(unshelled(each), "") for each in modules)

    def _forward_of(self, module: nn.Module) -> Callable[..., Any]:
        return self.attributes[module].get("forward", module.forward)  # type: ignore[no-any-return]

    def _cut_tensors(self, styles: Styles, mesh: DeviceMesh) -> None:
        from ppc._spread import styles as applying  # DTensor is slow to import.
        from ppc._spread.tensor_plans import read_plan

        size = self._axes.tensor
        plan = read_plan(self._modules, styles.tp_plan, size, styles.sequence_parallel)
        self.cuts_sequence, dimensions = plan.cuts_sequence, dict(plan.cuts)
        for module, listed in plan.styles.items():
            for style in listed:
                forward, cuts = applying.apply(
                    style, self._names[module], module, self._forward_of(module), mesh
                )
                self.attributes[module]["forward"] = forward
                self._looks[module] += f"{type(style).__name__}{vars(style)}"
                dimensions |= cuts
        seen: dict[torch.Tensor, tuple[str, int | None]] = {}
        for module, path in self._names.items():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                title, dimension = f"{path}.{name}", dimensions.get((module, name))
                other, theirs = seen.setdefault(weight, (title, dimension))
                if theirs != dimension:
                    raise bad_input(
                        f"`{title}` is tied to `{other}`, but tp_plan cuts the two differently",
                        'cut an embedding with "embedding_rowwise" and its head with '
                        '"colwise_gather_output", or leave both whole',
                    )
                if dimension is not None:
                    _check_divides(title, weight.size(dimension), "tensor", size)
                    self.cuts[weight] = Cut(dimension)
                    self._looks[module] += f"{name}{dimension}"

    def _cut_experts(self, styles: Styles, group: dist.ProcessGroup) -> None:
        found = self._find_experts(styles)
        if not found:
            raise bad_input(
                f"expert is {self._axes.expert}, but the model has no module of experts that ppc "
                "knows",
                f'name those modules, as in experts=["blocks.*.experts"]; {experts.FORM}',
            )
        for module in found:
            name, count = self._names[module], experts.count_experts(module)
            for buffer, _ in module.named_buffers():
                raise bad_input(
                    f"the experts of `{name}` have the buffer `{buffer}`, which cannot be spread",
                    "make it an nn.Parameter with requires_grad=False, and the experts on its "
                    "first axis",
                )
            if count is None:
                raise bad_input(f"the experts of `{name}` cannot be spread", experts.FORM)
            if not self.cuts.keys().isdisjoint(module.parameters()):
                raise bad_input(f"tp_plan cuts the experts of `{name}`", "leave them out of it")
            _check_divides(name, count, "expert", self._axes.expert)
            self.cuts |= dict.fromkeys(module.parameters(), Cut(is_expert=True))
            dispatcher = experts.Dispatcher(name, module, self._forward_of(module), count, group)
            self.attributes[module]["forward"] = dispatcher
            self._looks[module] += "experts"
            for key in ("num_experts", "num_local_experts"):
                if vars(module).get(key) == count:
                    self.attributes[module][key] = count // self._axes.expert

    def _find_experts(self, styles: Styles) -> list[nn.Module]:
        if styles.experts is None:
            return list(filter(_is_named_as_experts, self._names))
        from ppc._spread.tensor_plans import matches

        patterns = [styles.experts] if isinstance(styles.experts, str) else styles.experts
        found: dict[nn.Module, None] = {}
        for pattern in patterns:
            if not (named := [x for name, x in self._modules.items() if matches(name, pattern)]):
                raise unknown_name("module in experts,", pattern, list(self._modules))
            found |= dict.fromkeys(named)
        return list(found)


def _check_divides(name: str, size: int, setting: str, parts: int) -> None:
    if size % parts:
        raise bad_input(
            f"{setting} is {parts}, which does not divide the size {size} of `{name}`",
            "choose a size that does, or leave that module whole",
        )
