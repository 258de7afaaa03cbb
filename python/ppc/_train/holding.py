"""Which ranks hold each module's state, and what it takes to keep the other copies from use."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer, unshelled
from ppc._cluster import absent
from ppc._cluster.team import Team
from ppc._model.plan import Plan
from ppc._train import unset

Ranks = frozenset[int]


@dataclass(frozen=True)
class _Home:
    ranks: Ranks
    team: Team  # of the pipeline that put the module there


# It outlasts a pipeline, since the next one on the same layers has to fetch what that one trained.
_HOMES: weakref.WeakKeyDictionary[nn.Module, _Home] = weakref.WeakKeyDictionary()


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


class Holding:
    """One pipeline's placement of the modules. It keeps none of them alive."""

    def __init__(self, plan: Plan, layers: list[Layer], rank: int) -> None:
        self.history = absent.History()
        self._rank = rank
        names: dict[nn.Module, str] = {}
        ranks: dict[nn.Module, set[int]] = defaultdict(set)
        for stage in plan.stages:
            for layer in (layers[index] for index in stage.layers):
                for path, member in layer.members.items():
                    # A loss with only constants, such as class weights, stays usable everywhere.
                    if member is layer.loss_fn and not has_parameters(member):
                        continue
                    for name, module in member.named_modules(prefix=path):
                        module = unshelled(module)
                        if module._parameters or module._buffers or _has_extra_state(module):
                            names.setdefault(module, name)
                            ranks[module].update(plan._ranks_of(stage.rank))
        self._places = [(weakref.ref(each), names[each], frozenset(ranks[each])) for each in names]

    def _modules(self) -> list[tuple[nn.Module, str, Ranks]]:
        found = ((module(), name, ranks) for module, name, ranks in self._places)
        return [(module, name, ranks) for module, name, ranks in found if module is not None]

    def fetch(self) -> None:
        """Brings here the modules that an earlier pipeline left on other ranks."""
        modules = self._modules()
        moves = [
            (module, name, _HOMES[module], ranks - _HOMES[module].ranks)
            for module, name, ranks in modules
            if module in _HOMES and ranks - _HOMES[module].ranks
        ]
        if moves:
            with moves[0][2].team.meeting("ppc.Pipeline") as meeting:
                outgoing: dict[int, dict[tuple[str, str, str], object]] = defaultdict(dict)
                for module, name, home, targets in moves:
                    if self._rank == min(home.ranks):
                        state = _state_of(module)
                        for target in targets:
                            outgoing[target] |= {(name, *key): each for key, each in state.items()}
                sources = {min(home.ranks) for _, _, home, to in moves if self._rank in to}
                by_name = {name: module for module, name, _, _ in moves}
                # All of it first, so that a failure leaves no tensor that only looks filled.
                received = dict(meeting.exchange(outgoing, sources))
                meeting.decide()
            for (name, kind, key), value in sorted(received.items(), key=lambda item: item[0]):
                _set_state(by_name[name], kind, key, value)
        for module, _, ranks in modules:
            if self._rank in ranks:
                for _, tensor in absent.saved_tensors(module):
                    absent.require_values(tensor)
                absent.forget_if_whole(module)

    def claim(self, team: Team) -> None:
        for module, _, ranks in self._modules():
            _HOMES[module] = _Home(ranks, team)
        self.release()

    def check(self) -> None:
        for module, name, ranks in self._modules():
            if _HOMES[module].ranks != ranks:
                raise bad_input(
                    f"a later Pipeline has moved `{name}` to other ranks",
                    "use that one; for two that run side by side, give each its own copy.deepcopy "
                    "of the layers",
                )

    def release(self) -> None:
        """Empties the other ranks' tensors: at the start, and when a load has filled them again."""
        modules = self._modules()
        foreign = [each for each in modules if self._rank not in each[2]]
        for module, name, ranks in foreign:
            if _has_extra_state(module) and not absent.lacks_extra_state(module):
                absence = absent.Absence(f"{name}._extra_state", min(ranks), self.history)
                absent.remove_extra_state(module, absence)
        filled = [
            (module, tensor, absent.Absence(f"{name}.{key}", min(ranks), self.history))
            for module, name, ranks in foreign
            for key, tensor in absent.saved_tensors(module)
            if not absent.is_absent(tensor)
        ]
        if not filled:
            return
        own = (module for module, _, ranks in modules if self._rank in ranks)
        held = {tensor for module in own for tensor in _own_tensors(module).values()}
        for module, tensor, absence in filled:
            if tensor not in held:
                absent.remove(module, tensor, absence)


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    own = (*module._parameters.items(), *module._buffers.items())
    return {name: each for name, each in own if each is not None}


def _state_of(module: nn.Module) -> dict[tuple[str, str], object]:
    """The kinds sort in the order in which they have to be set."""
    unset.refuse_any([module])
    state: dict[tuple[str, str], object] = {}
    for name, tensor in _own_tensors(module).items():
        absent.require_values(tensor)
        state["data", name] = tensor.detach()
        if tensor.requires_grad:
            state["gradient", name] = tensor.grad
    if _has_extra_state(module):
        state["other", ""] = module.get_extra_state()
    return state


def _set_state(module: nn.Module, kind: str, name: str, value: torch.Tensor) -> None:
    if kind == "other":
        absent.restore_extra_state(module)
        module.set_extra_state(value)
    elif kind == "gradient":
        tensor = getattr(module, name)
        tensor.grad = value if value is None else value.to(tensor.device)
    else:
        set_tensor(module, name, value)


def set_tensor(module: nn.Module, name: str, value: torch.Tensor) -> None:
    """In place where it can: a buffer may have been made, or have grown, on another rank."""
    tensor = getattr(module, name, None)
    if absent.is_absent(tensor):
        absent.restore(tensor)
    if tensor is None or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        setattr(
            module, name, value if tensor is None or tensor.is_meta else value.to(tensor.device)
        )
    elif tensor.is_meta:
        absent.set_storage(tensor, value)
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(value)
