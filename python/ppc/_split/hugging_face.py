"""The conventions of transformers and PEFT. None of this knows one family from another."""

import inspect
import sys
from typing import Any

import torch
from torch import nn

from ppc._fakes.stand_ins import Store

_INSTALLED = "_output_capturing_hooks_installed"


def is_pretrained(module: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def unwrapped(model: nn.Module) -> Any:
    """Without PEFT's wrapper, which passes its arguments on."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def positional_names(model: nn.Module) -> tuple[str, ...]:
    """As a tokenizer orders them. Some models take their cache as the second argument."""
    if main_input(model) != "input_ids":
        return ()
    return "input_ids", "attention_mask", "position_ids", "token_type_ids"


def main_input(model: nn.Module) -> str | None:
    inner = unwrapped(model)
    return str(inner.main_input_name) if is_pretrained(inner) else None


def default_example(model: nn.Module) -> Any:
    if main_input(model) != "input_ids" or unwrapped(model).config.is_encoder_decoder:
        return None
    return torch.zeros(2, 4, dtype=torch.int64, device="cpu")


def training_settings(model: nn.Module, signature: inspect.Signature) -> dict[str, Any]:
    """As in the Trainer. With a cache, packed sequences would attend to each other."""
    inner = unwrapped(model)
    if not is_pretrained(inner):
        return {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    has_cache = takes_any and hasattr(inner.config.get_text_config(), "use_cache")
    return {"use_cache": False} if has_cache or "use_cache" in signature.parameters else {}


def main_output(output: Any) -> Any:
    """The logits, or the hidden states of a model with no head."""
    library = sys.modules.get("transformers.utils.generic")
    if library is None or not isinstance(output, library.ModelOutput):
        return output
    if "logits" in output:
        return output["logits"]
    return next(each for name, each in output.items() if name != "loss")


def indivisible_classes(model: nn.Module) -> set[str]:
    models = filter(is_pretrained, model.modules())
    return {name for each in models for name in each._no_split_modules or ()}


def remove_gradient_hooks(model: nn.Module) -> None:
    """They serve reentrant checkpoints alone, and make a tensor that no stage would own."""
    for hooks in (module._forward_hooks for module in model.modules()):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
                del hooks[key]


def keep_collecting_hooks(model: nn.Module, stores: list[Store]) -> bool:
    """Installs for good those that a run installed, and ppc has undone. Says if there were any."""
    changed = {id(each.container.holder) for each in stores if _INSTALLED in each.written}
    models = [each for each in model.modules() if id(vars(each)) in changed]
    for each in models:
        sys.modules["transformers.utils.output_capturing"].maybe_install_capturing_hooks(each)
    return bool(models)


def initializers(whole: nn.Module) -> dict[nn.Module, Any]:
    """For each module, the `_init_weights` of the innermost pretrained model around it."""
    models = filter(is_pretrained, whole.modules())
    return {module: each._init_weights for each in models for module in each.modules()}
