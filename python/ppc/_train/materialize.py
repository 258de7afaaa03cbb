"""Puts a rank's own layers on its device, and gives values to those on the meta device."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer, Piece, reset_method, unshelled
from ppc._cluster import absent
from ppc._cluster.distributed import own_random_state
from ppc._pretrained.catalog import tensors_of
from ppc._pretrained.origin import spared
from ppc._train.unset import Watch, clear, follows_from_clear, follows_from_mark, forget, mark, note

Initializer = Callable[[nn.Module], object]
Tensors = Set[torch.Tensor]


def move(layers: dict[int, Layer], device: torch.device) -> None:
    for layer in layers.values():
        for member in layer.members.values():
            member.to(device)


def reserve(layers: dict[int, Layer], device: torch.device, tensors: Tensors) -> None:
    """Gives memory to these tensors on the meta device, and leaves them unset."""
    for layer in layers.values():
        for module, name in slots(layer.modules(), tensors):
            if (tensor := getattr(module, name)).is_meta:
                absent.set_storage(tensor, torch.empty_like(tensor, device=device))
                mark(tensor)
            note(module, name, None, layer)


def initialize(
    layers: dict[int, Layer],
    device: torch.device,
    init: Initializer | None,
    blank: Tensors,
    awaited: Tensors,
) -> None:
    """Gives values to the `blank` tensors. The `awaited` ones get theirs later, and stay unset."""
    # Which modules need values is settled first, since a tied tensor gets them only once.
    empty = {
        index: [each for each in layer.modules() if _is_empty(each, blank, awaited)]
        for index, layer in layers.items()
    }
    for index, modules in empty.items():
        _check_initializer(layers[index], modules, init, blank)
    left = set(blank)
    with spared(awaited):
        for index, layer in layers.items():
            if empty[index]:
                left -= _initialize(layer, index, empty[index], device, init, left, awaited)


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)))


def slots(modules: Iterable[nn.Module], tensors: Tensors) -> list[tuple[nn.Module, str]]:
    """Where the modules keep these tensors."""
    return [
        (module, name)
        for module in modules
        for name, each in (*module._parameters.items(), *module._buffers.items())
        if each is not None and each in tensors
    ]


@contextmanager
def seeded(index: int, device: torch.device) -> Iterator[None]:
    """Each layer has a seed of its own, so that its values do not depend on the partition."""
    with own_random_state(device), torch.no_grad():
        seed = (torch.initial_seed() + 1 + index) % (1 << 63)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def _is_empty(module: nn.Module, blank: Tensors, awaited: Tensors) -> bool:
    """A parent counts too if nothing below it has values, since it may set its children's."""
    below = {each for each in tensors_of(module) if each not in awaited}
    return not blank.isdisjoint(own_tensors(module)) or (bool(below) and below <= blank)


def _check_initializer(
    layer: Layer, modules: list[nn.Module], init: Initializer | None, blank: Tensors
) -> None:
    for module, _ in slots(modules, blank):
        if init is None and not isinstance(layer.module, Piece) and reset_method(module) is None:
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
    blank: Tensors,
    awaited: Tensors,
) -> set[torch.Tensor]:
    """What had values keeps them. So a tied tensor's first layer decides, as across ranks."""
    places = slots(modules, blank)
    every = set().union(*map(tensors_of, modules))
    kept = {
        each: each.detach().clone() for each in every if each not in blank and each not in awaited
    }
    watch = Watch(layer.modules())
    new = {getattr(*slot) for slot in places}
    for tensor in new:
        if tensor.is_meta:
            absent.set_storage(tensor, torch.empty_like(tensor, device=device))

    def run(prepare: Callable[[torch.Tensor], None]) -> None:
        for tensor in new:
            prepare(tensor)
        with seeded(index, device):
            for module in reversed(modules):  # Children first, as a constructor does it.
                _fill(layer, module, init)
            for tensor, value in kept.items():
                tensor.copy_(value)
        for tensor in every & awaited:
            mark(tensor)

    run(mark)
    masks = (
        (slot, follows_from_mark(getattr(*slot)))
        for slot in places
        if getattr(*slot, None) is not None
    )
    suspects = {slot: mask for slot, mask in masks if mask.any()}
    forget(new)
    if suspects:
        # A second run, from other contents, tells a mark that was left from a value just like it.
        run(clear)
        unset = {slot: mask & follows_from_clear(getattr(*slot)) for slot, mask in suspects.items()}
        for (module, name), mask in unset.items():
            if mask.any():
                note(module, name, mask, layer)
    watch.resume()
    return new


def _fill(layer: Layer, module: nn.Module, init: Initializer | None) -> None:
    if init is not None:
        init(unshelled(module))
    elif isinstance(layer.module, Piece):
        layer.module.initialize(unshelled(module))
    elif reset := reset_method(module):
        reset()
