"""Keeps a module that was captured in eval mode from training, where that changes what it does.

Capture has then seen neither the memory nor the side channels of its code for training.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer


class InEvalMode(NamedTuple):
    name: str
    kind: str  # its class, since layers that look alike are traced only once
    hides: bool  # It may depend on its mode without reading `training`.


@contextmanager
def noting_eval_mode(kinds: set[str]) -> Iterator[None]:
    """Adds the class of each module whose `training` is read meanwhile, and is false."""

    def read(module: nn.Module) -> Any:
        if "training" not in vars(module):
            raise AttributeError("training")  # A scripted module has it elsewhere.
        if not vars(module)["training"]:
            kinds.add(type(module).__name__)
        return vars(module)["training"]

    def write(module: nn.Module, mode: bool) -> None:
        vars(module)["training"] = mode

    nn.Module.training = property(read, write)
    try:
        yield
    finally:
        del nn.Module.training


def _named_modules(layer: Layer) -> dict[str, nn.Module]:
    """By names that do not depend on how the layers were listed."""
    modules = dict(layer.module.named_modules())
    if isinstance(layer.loss_fn, nn.Module):
        modules |= layer.loss_fn.named_modules(prefix="loss_fn")
    return modules


def in_eval_mode(layer: Layer) -> tuple[InEvalMode, ...]:
    return tuple(
        InEvalMode(name, type(module).__name__, _hides_mode(module))
        for name, module in _named_modules(layer).items()
        if not module.training
    )


def _hides_mode(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or type(module).train is not nn.Module.train


def that_must_stay(modules: Collection[InEvalMode], asked: set[str]) -> list[str]:
    """`asked` is what `noting_eval_mode` found in the runs of their layer."""
    # It may ask the whole model, whose mode changes with theirs.
    asks_another = not asked <= {each.kind for each in modules}
    return [each.name for each in modules if asks_another or each.hides or each.kind in asked]


def find(layer: Layer, names: Collection[str]) -> dict[nn.Module, str]:
    """The modules of these names, each with a title."""
    return {
        module: f"`{name}` of {layer.title}" if name else layer.title
        for name, module in _named_modules(layer).items()
        if name in names
    }


def refuse_training(modules: Mapping[nn.Module, str]) -> None:
    for module, title in modules.items():
        if module.training:
            raise bad_input(
                f"{title} was captured in eval mode, but is in training mode now, in which a "
                f"{type(module).__name__} may do what the proof does not cover",
                "call train() before ppc.capture, since from_pretrained returns a model in eval "
                "mode; or call eval() on this module again",
            )


def in_mode(layers: list[Layer], is_training: bool | None) -> AbstractContextManager[None]:
    """None leaves each module as it is."""
    return with_modes(layers, lambda each: each.training if is_training is None else is_training)


@contextmanager
def with_modes(layers: list[Layer], trains: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Not by `train()` or `eval()`, which some modules override to change their weights."""
    roots = {root for layer in layers for root in layer.around}
    modules = chain(*(layer.modules() for layer in layers), *(root.modules() for root in roots))
    modes = {module: module.training for module in modules}
    try:
        for module in modes:
            module.training = trains(module)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
