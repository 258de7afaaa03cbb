"""Refuses a layer that reaches another one other than through its input.

That works in one process. In a pipeline the other layer may be on another rank, or at work on
another microbatch, and the loss would be wrong without a word.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ppc._errors import bad_input
from ppc._layers import Layer
from ppc._stand_ins import Store, map_tensors


class Intrusion(BaseException):
    """What the layer uses, and the remedy. Not an Exception, which its own code might catch."""

    def refuse(self, layer: Layer) -> NoReturn:
        what, remedy = self.args
        raise bad_input(f"{layer.title} uses {what}", remedy, layer.location_of(self)) from None


def cached_fake() -> Intrusion:
    return Intrusion(
        "a tensor with no data, from a cache that capture could not undo",
        "keep that cache in an attribute of the module",
    )


@dataclass(frozen=True)
class Surroundings:
    """What the other layers hold."""

    parameters: Mapping[int, str] = field(default_factory=dict)  # the trainable ones' names, by id
    stores: tuple[Store, ...] = ()  # as `trapped` gives them


class _Trap(torch.Tensor):
    """Stands where an earlier layer left a tensor."""

    origin: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        found: list[torch.Tensor] = []
        map_tensors((args, kwargs), found.append)
        origin = next((each.origin for each in found if type(each) is _Trap), "a layer")
        raise Intrusion(
            f"a tensor that was left by {origin}, which may be on another rank",
            "return that tensor beside the output, and have each layer between pass it on",
        )


def trapped(
    layer: Layer, stores: Iterable[Store], is_activation: Callable[[torch.Tensor], bool]
) -> tuple[Store, ...]:
    """The stores that hold activations, with traps in their stead. Cached tables are harmless."""
    kept = []
    for store in stores:
        contents = dict(store.contents)
        for key, value in store.written.items():
            held: list[torch.Tensor] = []
            map_tensors(value, held.append)
            if any(isinstance(each, FakeTensor) and is_activation(each) for each in held):
                trap = torch.empty(0, device="cpu").as_subclass(_Trap)
                name = key if isinstance(key, str) else store.place.name
                trap.origin = f"layer `{layer.name}` in `{name}`"
                contents[key] = map_tensors(value, lambda _, trap=trap: trap)  # type: ignore[misc]
        if any(contents[key] is not store.contents[key] for key in store.written):
            kept.append(replace(store, contents=contents))
    return tuple(kept)


def check_operand(surroundings: Surroundings, mode: FakeTensorMode, tensor: torch.Tensor) -> None:
    if name := surroundings.parameters.get(id(tensor)):
        raise Intrusion(
            f"`{name}`, which belongs to another layer",
            "make it a parameter of this module too, which ties the two; for a penalty on all "
            "weights, use the optimizer's weight_decay",
        )
    if isinstance(tensor, FakeTensor) and tensor.fake_mode is not mode:
        raise cached_fake()


def check_leaves(
    layer: Layer, outputs: list[torch.Tensor], known: Iterable[torch.Tensor | None]
) -> None:
    """A gradient for any other tensor would reach no optimizer and no other replica."""
    allowed = set(map(id, known))
    seen: set[Any] = {None}
    open_nodes: list[Any] = [each.grad_fn for each in outputs]
    while open_nodes:
        node = open_nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        open_nodes += [each for each, _ in node.next_functions]
        if node.name().endswith("AccumulateGrad") and id(node.variable) not in allowed:
            raise bad_input(
                f"{layer.title} uses a trainable tensor of shape {list(node.variable.shape)} that "
                "is not among its parameters",
                "register it as a parameter or submodule, not in a plain list or a closure; or "
                "freeze it with requires_grad_(False)",
                layer.location,
            )
