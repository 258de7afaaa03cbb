"""Runs a layer on other tensors than its own, and leaves it exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ppc._layers import Layer


@contextmanager
def standing_in(
    layer: Layer, make: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    """Yields the stand-ins. Whatever the layer stores meanwhile, such as a cache, is dropped."""
    made: dict[int, torch.Tensor] = {}

    def swapped(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in made:
                made[id(value)] = make(value).requires_grad_(value.requires_grad)
            return made[id(value)]
        if type(value) in (list, tuple):
            return type(value)(map(swapped, value))
        if type(value) is dict:
            return {key: swapped(member) for key, member in value.items()}
        return value

    saved = [(vars(module), dict(vars(module))) for module in layer.modules()]
    try:
        for state, original in saved:
            state.update(swapped(original))
        yield list(made.values())
    finally:
        for state, original in saved:
            state.clear()
            state.update(original)
