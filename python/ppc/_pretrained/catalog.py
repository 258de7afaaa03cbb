"""The tensors of a model, under their names without the wrappers of PEFT and torch.compile."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer, Piece, unshelled
from ppc._cluster.absent import STATE_DICT

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_ADAPTED = re.compile(
    r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


def whole_of(layers: Iterable[Layer]) -> nn.Module | None:
    """The model that the layers were cut from."""
    return next((each.module.whole for each in layers if isinstance(each.module, Piece)), None)


def is_a(value: object, module: str, name: str) -> bool:
    """Without importing the library: if nothing has, nothing is of its classes."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def peft_model(whole: nn.Module) -> nn.Module | None:
    whole = whole._modules.get("_orig_mod", whole)
    return whole if is_a(whole, "peft.peft_model", "PeftModel") else None


def base_of(whole: nn.Module) -> nn.Module:
    """The model inside the wrappers."""
    model = peft.get_base_model() if (peft := peft_model(whole)) else whole
    return model._modules.get("_orig_mod", model)


def is_tuner(module: nn.Module) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_copier(module: nn.Module) -> bool:
    """Whether it trains a copy of a module, as PEFT's `modules_to_save` do."""
    return is_a(module, "peft.utils.other", "ModulesToSaveWrapper")


def tensors_of(module: nn.Module) -> set[torch.Tensor]:
    return {*module.parameters(), *module.buffers()}


def adapter_tensors(modules: Iterable[nn.Module]) -> set[torch.Tensor]:
    """Those that PEFT has put beside the weights of the base model."""
    tuners = filter(is_tuner, map(unshelled, modules))
    return set().union(*(tensors_of(each) - tensors_of(each.get_base_layer()) for each in tuners))


def uncompiled(name: str) -> str:
    return _COMPILED.sub("", name)


def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its state dict, with the very tensors that it holds."""
    state: dict[str, torch.Tensor] = module.state_dict(keep_vars=True)
    own = tensors_of(module)
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value not in own:
            raise bad_input(
                f"`{name}` of the state dict is neither a parameter nor a buffer, and only those "
                "are read from safetensors and written to them",
                f"load with pipe.load_state_dict. To save, {STATE_DICT}",
            )
    return state


class Catalog:
    """A view of the model as it is now. `leave_out` is how the names of other tensors start."""

    def __init__(self, whole: nn.Module, leave_out: tuple[str, ...] = ()) -> None:
        self.peft: Any = peft_model(whole)
        self.model: Any = base_of(whole)
        self.is_transformers = is_a(self.model, "transformers.modeling_utils", "PreTrainedModel")
        self.adapter = adapter_tensors(whole.modules())
        self.state = {
            uncompiled(name): tensor
            for name, tensor in state_of(self.model).items()
            if not name.startswith(leave_out)
        }
        is_adapted = any(is_tuner(each) or is_copier(each) for each in whole.modules())
        # Of the base model. A tied tensor has several names, and a copy has those of its original.
        self.names: dict[torch.Tensor, list[str]] = defaultdict(list)
        self.tensors: dict[str, list[torch.Tensor]] = defaultdict(list)
        for name, tensor in self.state.items():
            if tensor not in self.adapter:
                name = _ADAPTED.sub("", name) if is_adapted else name
                self.names[tensor].append(name)
                self.tensors[name].append(tensor)
        self.names, self.tensors = dict(self.names), dict(self.tensors)

    def declared_ties(self) -> dict[str, str]:
        """What the configuration ties to what, whether or not the tensors are one."""
        ties = self.model.all_tied_weights_keys if self.is_transformers else {}
        return {a: b for a, b in ties.items() if a in self.tensors and b in self.tensors}

    def relatives(self, tensor: torch.Tensor) -> list[str]:
        """The names under which a file may have its values, if it has none of its own."""
        names = [
            name
            for own in self.names[tensor]
            for each in self.tensors[own]
            for name in self.names[each]
        ]
        ties = self.declared_ties()
        roots = {ties.get(name, name) for name in names}
        return [*names, *sorted(roots), *(name for name, root in ties.items() if root in roots)]

    def is_head(self, name: str) -> bool:
        """Whether it lies outside the base model of a transformers model."""
        if not self.is_transformers or self.model.base_model is self.model:
            return False
        return not name.startswith(f"{self.model.base_model_prefix}.")
