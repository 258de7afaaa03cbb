"""Puts a rank's own layers on its device, and gives values to those on the meta device."""

import itertools
from collections.abc import Callable

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer, Piece, unshelled
from ppc._cluster import absent
from ppc._cluster.distributed import own_random_state
from ppc._train.unset import Watch, clear, follows_from_clear, follows_from_mark, mark, note

Initializer = Callable[[nn.Module], object]


def place(layers: dict[int, Layer], device: torch.device, init: Initializer | None) -> None:
    # Which modules need values is settled first, since a tied tensor leaves `meta` only once.
    empty = {index: list(filter(_is_empty, layer.modules())) for index, layer in layers.items()}
    for index, modules in empty.items():
        _check_initializer(layers[index], modules, init)
    for index, layer in layers.items():
        if empty[index]:
            _initialize(layer, index, empty[index], device, init)
        for member in layer.members.values():
            member.to(device)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)))


def _meta_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in _own_tensors(module) if each.is_meta]


def _is_empty(module: nn.Module) -> bool:
    """A parent counts too if all below it is on `meta`, since it may set its children's values."""
    below = [each.is_meta for each in itertools.chain(module.parameters(), module.buffers())]
    return bool(_meta_tensors(module)) or (bool(below) and all(below))


def _reset_method(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _check_initializer(layer: Layer, modules: list[nn.Module], init: Initializer | None) -> None:
    for module in filter(_meta_tensors, modules):
        if init is None and not isinstance(layer.module, Piece) and _reset_method(module) is None:
            raise bad_input(
                f"a {type(module).__name__} is on the meta device, and has no reset_parameters",
                "give it one, or pass Pipeline an init= function that fills a module's own "
                "tensors; for a transformers model, that is `init=model._init_weights`",
                layer.location,
            )


def _initialize(
    layer: Layer,
    index: int,
    modules: list[nn.Module],
    device: torch.device,
    init: Initializer | None,
) -> None:
    """What had values keeps them. So a tied tensor's first layer decides, as across ranks."""
    slots = [
        (module, name)
        for module in modules
        for name, each in (*module._parameters.items(), *module._buffers.items())
        if each is not None and each.is_meta
    ]
    every = (each for module in modules for each in (*module.parameters(), *module.buffers()))
    kept = {each: each.detach().clone() for each in set(every) if not each.is_meta}
    watch = Watch(layer.modules())
    new = list(dict.fromkeys(getattr(*slot) for slot in slots))
    for tensor in new:
        absent.set_storage(tensor, torch.empty_like(tensor, device=device))

    def run(prepare: Callable[[torch.Tensor], None]) -> None:
        for tensor in new:
            prepare(tensor)
        with own_random_state(device), torch.no_grad():
            # Each layer has a seed of its own, so that its values do not depend on the partition.
            seed = (torch.initial_seed() + 1 + index) % (1 << 63)
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            for module in reversed(modules):  # Children first, as a constructor does it.
                _fill(layer, module, init)
            for tensor, value in kept.items():
                tensor.copy_(value)

    run(mark)
    masks = (
        (slot, follows_from_mark(getattr(*slot)))
        for slot in slots
        if getattr(*slot, None) is not None
    )
    suspects = {slot: mask for slot, mask in masks if mask.any()}
    if suspects:
        # A second run, from other contents, tells a mark that was left from a value just like it.
        run(clear)
        unset = {slot: mask & follows_from_clear(getattr(*slot)) for slot, mask in suspects.items()}
        for (module, name), mask in unset.items():
            if mask.any():
                note(module, name, mask, layer)
    watch.resume()


def _fill(layer: Layer, module: nn.Module, init: Initializer | None) -> None:
    if init is not None:
        init(unshelled(module))
    elif isinstance(layer.module, Piece):
        layer.module.initialize(unshelled(module))
    elif reset := _reset_method(module):
        reset()
