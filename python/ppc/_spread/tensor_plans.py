"""Works out each module's styles: from the user's `tp_plan`, or from a transformers model's."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

from ppc._base.errors import bad_input, unknown_name
from ppc._pretrained.catalog import is_a, is_tuner
from ppc._spread.styles import Resharding, Slot, Style, SummedGradients

_SEQUENCE = Shard(1)
# These take whole tensors and give whole ones, so each can be left out by itself.
_WHOLE_TO_WHOLE: dict[str, Callable[[], Style]] = {
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "colwise_rep": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "rowwise_rep": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_BY_NAME: dict[str, Callable[[], Style]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "replicated_with_grad_allreduce": SummedGradients,
    **_WHOLE_TO_WHOLE,
}


@dataclass
class TensorPlan:
    styles: dict[nn.Module, list[Style]] = field(default_factory=lambda: defaultdict(list))
    cuts: dict[Slot, int] = field(default_factory=dict)  # for weights whose code takes them as cut
    cuts_sequence: bool = False


def matches(name: str, pattern: str) -> bool:
    """A wildcard stays within one part of the name."""
    names, patterns = name.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatch.fnmatchcase, names, patterns))


def read_plan(
    modules: Mapping[str, nn.Module], given: Mapping[str, Any] | None, size: int, by_sequence: bool
) -> TensorPlan:
    """`modules` has the unwrapped model under "", if there is one."""
    plan = TensorPlan()
    chosen = _own_choice(modules, size) if given is None else _users_choice(modules, given, plan)
    if not chosen and not plan.cuts:
        raise bad_input(
            f"tensor is {size}, but nothing says how to cut this model",
            'pass tp_plan=, such as {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}; the '
            "styles of torch.distributed.tensor.parallel work too",
        )
    plan.cuts_sequence = by_sequence or any(map(_cuts_sequence, chosen.values()))
    if given is None or by_sequence:
        _add_regions(modules, chosen, plan, by_sequence)
    for name, style in chosen.items():
        for module, each in _through_adapters(name, modules[name], style):
            plan.styles[module].insert(0, each)
    return plan


def _users_choice(
    modules: Mapping[str, nn.Module], given: Mapping[str, Any], plan: TensorPlan
) -> dict[str, Style]:
    if not isinstance(given, Mapping):
        raise bad_input(f"tp_plan is a {type(given).__name__}", "give a dict of names and styles")
    weights = {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in modules.items()
        for name, each in module._parameters.items()
        if each is not None
    }
    chosen: dict[str, Style] = {}
    for pattern, style in given.items():
        known = weights if isinstance(style, Shard) else modules
        if not (names := [name for name in known if matches(name, str(pattern))]):
            what = "parameter" if isinstance(style, Shard) else "module"
            similar = (
                re.sub(r"(?<![^.])\d+(?=\.)", "*", x) if "*" in pattern else x for x in known
            )
            raise unknown_name(f"{what} in tp_plan,", pattern, list(dict.fromkeys(similar)))
        if isinstance(style, Shard):
            plan.cuts |= {weights[x]: style.dim % getattr(*weights[x]).dim() for x in names}
        elif isinstance(style, ParallelStyle):
            chosen |= dict.fromkeys(names, style)
        elif style in _BY_NAME:
            chosen |= {name: _BY_NAME[style]() for name in names}
        else:
            raise unknown_name("style", style, list(_BY_NAME))
    return chosen


def own_plan(model: nn.Module | None) -> dict[str, str]:
    is_pretrained = is_a(model, "transformers.modeling_utils", "PreTrainedModel")
    return dict(getattr(model, "_tp_plan", None) or {}) if is_pretrained else {}


def _own_choice(modules: Mapping[str, nn.Module], size: int) -> dict[str, Style]:
    """What PyTorch has no style for stays whole, with the modules beside it."""
    model: Any = modules.get("")
    if not (patterns := own_plan(model)):
        return {}
    _check_heads(model.config.get_text_config(), size)
    names = [*modules, *(name for name, _ in model.named_parameters(remove_duplicate=False))]
    listed = {x: style for each, style in patterns.items() for x in names if matches(x, each)}
    embeddings = model.get_input_embeddings()
    listed |= {name: "embedding_rowwise" for name, each in modules.items() if each is embeddings}
    unfit = {name for name, style in listed.items() if not _fits(modules.get(name), style, size)}
    spoilt = {_parent(name) for name in unfit if listed[name] not in _WHOLE_TO_WHOLE}
    kept = {
        name: style
        for name, style in listed.items()
        if name not in unfit and (_parent(name) not in spoilt or style in _WHOLE_TO_WHOLE)
    }
    # A tied weight is cut for all its modules, or for none.
    cut = {each for name in kept for each in modules[name].modules()}
    whole = {x for each in modules.values() if each not in cut for x in each.parameters(False)}
    return {
        name: _BY_NAME[style]()
        for name, style in kept.items()
        if whole.isdisjoint(modules[name].parameters()) or style not in _WHOLE_TO_WHOLE
    }


def _check_heads(config: Any, size: int) -> None:
    for name in ("num_attention_heads", "num_key_value_heads"):
        if isinstance(count := getattr(config, name, None), int) and count % size:
            raise bad_input(
                f"tensor is {size}, which does not divide the model's {name} of {count}",
                "choose a size that does, since each rank computes whole heads",
            )


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _fits(module: nn.Module | None, style: str, size: int) -> bool:
    if module is None or style not in _BY_NAME:
        return False
    if style == "replicated_with_grad_allreduce":
        return True
    base = module.get_base_layer() if _is_plain_lora(module) else module
    if type(base) is nn.Embedding and style == "embedding_rowwise":
        is_plain = base is module and base.max_norm is None and not base.sparse
        return is_plain and base.num_embeddings % size == 0
    is_linear = type(base).forward is nn.Linear.forward
    return is_linear and base.weight.size(int(style.startswith("rowwise"))) % size == 0


def _is_plain_lora(module: Any) -> bool:
    return is_a(module, "peft.tuners.lora.layer", "Linear") and not module.lora_variant


def _through_adapters(name: str, module: Any, style: Style) -> list[tuple[nn.Module, Style]]:
    """Of LoRA's two factors, the one on the side that is cut takes the style of the base."""
    if not is_tuner(module) or not isinstance(style, ColwiseParallel | RowwiseParallel):
        return [(module, style)]
    if not _is_plain_lora(module):
        raise bad_input(
            f"`{name}` has an adapter that cannot be cut",
            "use plain LoRA, or zero= without tensor=",
        )
    by_columns = isinstance(style, ColwiseParallel)
    cut, uncut = (module.lora_B, module.lora_A)[:: 1 if by_columns else -1]
    found = [(each, style) for each in (module.get_base_layer(), *cut.values())]
    layouts = style.input_layouts if by_columns else style.output_layouts
    if not layouts[0].is_replicate():
        found += [(each, SummedGradients()) for each in uncut.values()]
    return found


def _cuts_sequence(style: Style) -> bool:
    layouts = (
        x
        for each in vars(style).values()
        if isinstance(each, tuple | dict)
        for x in (each.values() if isinstance(each, dict) else each)
    )
    return isinstance(style, SequenceParallel) or _SEQUENCE in layouts


def _is_plain(style: Style | None, kind: type, field_name: str, layout: Any) -> bool:
    return type(style) is kind and getattr(style, field_name) == (layout,)


def _add_regions(
    modules: Mapping[str, nn.Module], chosen: dict[str, Style], plan: TensorPlan, by_sequence: bool
) -> None:
    """A region, such as an attention, has children that are cut by columns and then by rows."""
    exits = [
        name
        for name, style in chosen.items()
        if _is_plain(style, RowwiseParallel, "input_layouts", Shard(-1))
        if not isinstance(modules[name], nn.Embedding)
    ]
    regions = {_parent(name) for name in exits}
    blocks = [
        name
        for name in modules
        if name and isinstance(modules.get(_parent(name)), nn.ModuleList)
        if any(_parent(each) in (name, _parent(name)) or each == name for each in regions)
    ]
    if by_sequence and not blocks:
        raise bad_input(
            "sequence_parallel is set, but no list of blocks has modules that are cut by rows",
            "give tp_plan the layouts yourself, with SequenceParallel and Shard(1)",
        )
    for region in regions:
        gathers = by_sequence and _parent(region) in blocks
        shares = _shares_input(region, modules[region], chosen)
        if gathers or shares:
            before = _SEQUENCE if gathers else Replicate(), Replicate()
            plan.styles[modules[region]].append(Resharding(before, gives_dtensor=shares))
        if gathers:
            for name in (each for each in exits if _parent(each) == region):
                chosen[name] = RowwiseParallel(output_layouts=_SEQUENCE)
    if by_sequence:
        _cut_blocks(modules, blocks, regions, plan)


def _shares_input(name: str, region: nn.Module, chosen: dict[str, Style]) -> bool:
    """Only the projections of an attention or an MLP are known to be all that reads its input."""
    holders = {x: each for x, each in region.named_children() if list(each.parameters())}
    return (
        type(region).__name__.endswith(("Attention", "MLP"))
        and not list(region.parameters(recurse=False))
        and all(f"{name}.{x}" in chosen and not is_tuner(each) for x, each in holders.items())
    )


def _cut_blocks(
    modules: Mapping[str, nn.Module], blocks: list[str], regions: set[str], plan: TensorPlan
) -> None:
    """Between its regions, a block holds only this rank's part of the sequence."""
    cut, gather = (Replicate(), _SEQUENCE), (_SEQUENCE, Replicate())
    for name in blocks:
        block, (parent, _, index) = modules[name], name.rpartition(".")
        before, after = (f"{parent}.{int(index) + step}" in blocks for step in (-1, 1))
        if name in regions or list(block.parameters(recurse=False)):
            raise bad_input(
                f"`{name}` has weights beside its attention, its MLP and its norms, so its "
                "sequence cannot be cut",
                "leave out sequence_parallel, or give tp_plan the layouts yourself",
            )
        for child_name, child in block.named_children():
            if f"{name}.{child_name}" in regions or not list(child.parameters()):
                continue
            is_norm = type(child).__name__.endswith(("LayerNorm", "RMSNorm"))
            plan.styles[child].append(SummedGradients() if is_norm else Resharding(gather, cut))
        ends = None if before else cut, None if after else gather
        if any(ends):
            plan.styles[block].append(Resharding(*ends))
