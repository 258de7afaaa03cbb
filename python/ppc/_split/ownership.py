"""Gives each of a model's parameters and buffers to the layers that use it."""

from collections import defaultdict

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Shell
from ppc._split.routes import Router
from ppc._split.tracing import has_tensors


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def find_members(model: nn.Module, routers: list[Router]) -> list[dict[str, nn.Module]]:
    """For each layer, by their paths. What no run uses goes with its neighbours."""
    last = len(routers[0].cuts.names) - 1
    paths = dict(model.named_modules(remove_duplicate=False))
    called: dict[nn.Module, set[int]] = defaultdict(set)
    used: dict[torch.Tensor, set[int]] = defaultdict(set)
    changed: set[torch.Tensor] = set()
    cut: set[nn.Module | None] = set()
    for router in routers:
        cut.update(each.module for each in router.tracer.calls if router.is_cut(each))
        for index, span in enumerate(router.spans):
            for call in router.own_calls(span):
                for module in call.module.modules() if call.module is not None else ():
                    called[module].add(min(index, last))
            for operation in router.operations(span):
                changed.update(operation.changes)
                for tensor in operation.uses:
                    used[tensor].add(min(index, last))
    holders = _holders(paths, called, used)
    for path, module in paths.items():
        for tensor in (x for x in _own_tensors(module) if x in changed and len(used[x]) > 1):
            raise bad_input(
                f"the model cannot be split, since several blocks use a tensor of `{path}` that "
                f"one of them changes, of shape {list(tensor.shape)}",
                "give each block a module of its own; or name larger blocks with blocks=",
            )
    members: list[dict[str, nn.Module]] = [{} for _ in range(last + 1)]
    shells: dict[nn.Module, Shell] = {}

    def give(path: str, module: nn.Module, layers: set[int]) -> None:
        """`layers` do not hold it yet."""
        inner = [holders[each] for each in module.modules() if each in holders]
        whole = layers.intersection(*inner) if path and module not in cut else set()
        for index in whole:
            members[index][path] = module
        for index in (layers - whole) & holders.get(module, set()):
            members[index][path] = shells.setdefault(module, Shell(module))
        for name, child in module._modules.items():
            if child is not None and has_tensors(child) and layers - whole:
                give(f"{path}.{name}".lstrip("."), child, layers - whole)

    give("", model, set(range(last + 1)))
    return members


def _holders(
    paths: dict[str, nn.Module],
    called: dict[nn.Module, set[int]],
    used: dict[torch.Tensor, set[int]],
) -> dict[nn.Module, set[int]]:
    """Of each module that has tensors of its own."""
    owners = {module: _own_tensors(module) for module in paths.values() if _own_tensors(module)}
    holders = {module: set(called[module]) for module in owners}
    having: dict[torch.Tensor, list[nn.Module]] = defaultdict(list)
    for module, tensors in owners.items():
        for tensor in tensors:
            having[tensor].append(module)
    for tensor, layers in used.items():
        holders[having[tensor][0]] |= layers.difference(*(holders[x] for x in having[tensor]))
    for module, tensors in owners.items():
        # Another name of a tied tensor lies with it.
        tied = [layer for x in tensors for other in having[x] for layer in holders[other]]
        holders[module] = holders[module] or set(sorted(tied)[:1])
    for path, module in paths.items():
        while module in holders and not holders[module]:
            path = path.rpartition(".")[0]
            near = [layer for each in paths[path].modules() for layer in holders.get(each, ())]
            holders[module] = {min(near, default=0)} if near or not path else set()
    return holders
