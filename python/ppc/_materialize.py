"""Puts a rank's own layers on its device, and gives values to those on the meta device."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import nn

from ppc._distributed import own_random_state
from ppc._errors import bad_input, warn
from ppc._layers import Layer, Piece

Initializer = Callable[[nn.Module], object]


def place(layers: dict[int, Layer], device: torch.device, init: Initializer | None) -> None:
    # Which modules need values is settled first, since a tied tensor leaves `meta` only once.
    empty = {index: list(filter(_is_empty, layer.modules())) for index, layer in layers.items()}
    for index, modules in empty.items():
        _check_initializer(layers[index], modules, init)
    finished: set[torch.Tensor] = set()
    for index, layer in layers.items():
        if empty[index]:
            _initialize(layer, index, empty[index], device, init, finished)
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
                "give it one, or pass Pipeline an init= function that fills a module's own tensors",
                layer.location,
            )


def _initialize(
    layer: Layer,
    index: int,
    modules: list[nn.Module],
    device: torch.device,
    init: Initializer | None,
    finished: set[torch.Tensor],
) -> None:
    """Each layer has a seed of its own, so that its values do not depend on the partition."""
    tied = {
        each: each.detach().clone()
        for module in modules
        for each in _own_tensors(module)
        if each in finished
    }
    for tensor in (each for module in modules for each in _meta_tensors(module)):
        _allocate(tensor, device)
        finished.add(tensor)
    with own_random_state(device), torch.no_grad():
        seed = (torch.initial_seed() + 1 + index) % (1 << 63)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        for module in reversed(modules):  # Children first, as a constructor does it.
            _fill(layer, module, init)
        for tensor, value in tied.items():  # Its first layer decides, as it does across ranks.
            tensor.copy_(value)
        for module in modules:
            _zero_unset(layer, module, finished)


def _zero_unset(layer: Layer, module: nn.Module, allocated: set[torch.Tensor]) -> None:
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    for name, tensor in (each for each in own if each[1] in allocated):
        unset = tensor.isnan()
        if unset.numel() and unset.all():
            warn(
                f"`{name}` of a {type(module).__name__} in layer `{layer.name}` was on the meta "
                "device and is now all zeros; set it in reset_parameters or init=, or load it"
            )
        tensor.masked_fill_(unset, 0)


def _fill(layer: Layer, module: nn.Module, init: Initializer | None) -> None:
    if init is not None:
        init(module)
    elif isinstance(layer.module, Piece):
        layer.module.initialize(module)
    elif reset := _reset_method(module):
        reset()


def _allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """In place, so that every module that shares the tensor still does."""
    real = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, real)
