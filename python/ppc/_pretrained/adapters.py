"""PEFT's adapters: their first values, and their names on disk."""

import copy
import importlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import unshelled
from ppc._cluster import absent
from ppc._pretrained.catalog import adapter_tensors, is_a, is_copier, tensors_of

# Adapters with the same tensors compute something else if they differ in one of these.
_DECISIVE = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "alora_invocation_tokens")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq")


def configs_of(whole: nn.Module | None) -> Mapping[str, Any]:
    return getattr(whole, "peft_config", None) or {}


def added_tensors(modules: list[nn.Module]) -> set[torch.Tensor]:
    """All that PEFT has added. A model's own initializer would give them the wrong values."""
    copiers = filter(is_copier, map(unshelled, modules))
    copies = (tensors_of(each) - tensors_of(each.original_module) for each in copiers)
    return adapter_tensors(modules).union(*copies)


def initialize(
    modules: Iterable[nn.Module],
    blank: Set[torch.Tensor],
    loaded: Set[torch.Tensor],
    configs: Mapping[str, Any],
) -> set[torch.Tensor]:
    """Does what PEFT would have done with a base model that has values. Returns what it has set.

    Another kind of adapter stays without values, so it has to be loaded.
    """
    done: set[torch.Tensor] = set()
    for module in dict.fromkeys(map(unshelled, modules)):
        if is_copier(module):
            original = _named_tensors(module.original_module)
            for each in module.modules_to_save.values():
                for name, tensor in _named_tensors(each).items():
                    if tensor in blank and original[name] not in blank:
                        done.add(tensor.copy_(original[name]))
        elif is_a(module, "peft.tuners.lora.layer", "LoraLayer"):
            for name in module.r:
                done |= _initialize_lora(module, name, blank, loaded, configs.get(name))
    return done


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers()))


def _initialize_lora(
    layer: Any, name: str, blank: Set[torch.Tensor], loaded: Set[torch.Tensor], config: Any
) -> set[torch.Tensor]:
    if name in layer.lora_A:
        parts = [layer.lora_A[name], layer.lora_B[name]]
        a, b = (each.weight for each in parts)
        tensors = tensors_of(parts[0]) | tensors_of(parts[1])
    else:
        parts, a, b = [], layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        tensors = {a, b}
    how = getattr(config, "init_lora_weights", True)
    is_fresh = tensors <= blank
    if is_fresh:
        # One for inference was loaded, and lost its values to the meta device.
        if getattr(config, "inference_mode", False) or how not in (True, False, "gaussian", "eva"):
            return set()
        for part in parts:
            part.reset_parameters()
        for tensor in () if parts else tensors:
            tensor.normal_()
        layer.reset_lora_parameters(name, True if how == "eva" else how)
    done = tensors if is_fresh else set()
    if name in layer.lora_magnitude_vector and not blank & tensors_of(layer.get_base_layer()):
        dora = layer.lora_magnitude_vector[name]
        # DoRA starts at the norm of the base weight, which a load may just have changed.
        is_outdated = layer.get_base_layer().weight in loaded and dora.weight not in loaded
        if dora.weight in blank or (is_outdated and not (a.any() and b.any())):
            twin = copy.copy(dora)  # It replaces its parameter, which the pipeline holds on to.
            twin._parameters = {}
            base, scaling = layer.get_base_layer(), layer.scaling[name]
            twin.update_layer(base_layer=base, lora_A=a, lora_B=b, scaling=scaling)
            done.add(dora.weight.copy_(twin.weight))
    return done


def _changes_the_base(how: object) -> bool:
    return str(how).lower().startswith(_CHANGING_THE_BASE)


def require_plain_base(configs: Mapping[str, Any]) -> None:
    for config in configs.values():
        if _changes_the_base(how := getattr(config, "init_lora_weights", True)):
            raise bad_input(
                f"init_lora_weights={how!r} changes the base model's weights, so they cannot be "
                "loaded afterwards",
                "apply it to a model that has its values, and pass no pretrained=",
            )


def require_same_kind(peft: Any, saved: Mapping[str, Any], source: str) -> None:
    config = peft.peft_config[peft.active_adapter]
    decisive = [*_DECISIVE]
    starts = (saved.get("init_lora_weights"), getattr(config, "init_lora_weights", None))
    decisive += ["init_lora_weights"] * any(map(_changes_the_base, starts))
    for name in decisive:
        ours, theirs = getattr(config, name, None), saved.get(name)
        if (ours or None) != (theirs or None):
            raise bad_input(
                f"the adapter `{source}` has {name}={theirs!r}, but the model's has {ours!r}",
                f"make the model with the adapter's settings, as `PeftConfig.from_pretrained"
                f"({source!r})` gives them, and inference_mode=False",
            )


def saved_state(peft: Any, adapter: str, embeddings: bool | str) -> dict[str, torch.Tensor]:
    """The model's own tensors, under the keys that PEFT writes."""
    select = importlib.import_module("peft").get_peft_model_state_dict
    with absent.only_for_names():
        state = peft.state_dict(keep_vars=True)
        return dict(select(peft, state, adapter, save_embedding_layers=embeddings))
