"""Refuses a layer that uses or trains a tensor which is not its own.

That works in one process. In a pipeline the other layer may be on another rank, or at work on
another microbatch, and the loss would be wrong without a word.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ppc._base.errors import bad_input
from ppc._base.layers import Layer

_PASS_IT_ON = (
    "return it as a tensor beside the output, and have each layer between pass it on; if it is "
    "only logged, store `value.detach().mean()`"
)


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


def check_operation(
    foreign: Mapping[int, str], mode: FakeTensorMode, operation: Any, operands: list[torch.Tensor]
) -> None:
    """`foreign` has the names of the other layers' trainable parameters, by id."""
    for tensor in operands:
        if name := foreign.get(id(tensor)):
            raise Intrusion(
                f"`{name}`, which belongs to another layer",
                "make it a parameter of this module too, which ties the two; for a penalty on all "
                "weights, use the optimizer's weight_decay",
            )
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is not mode:
            raise cached_fake()
    in_place = operation.overloadpacket.__name__.endswith("_")
    to_outside = in_place and operands and not isinstance(operands[0], FakeTensor)
    if to_outside and torch.is_grad_enabled() and any(each.requires_grad for each in operands[1:]):
        raise Intrusion(
            "a tensor outside its modules to collect values that carry a gradient", _PASS_IT_ON
        )


@contextmanager
def guarding_data() -> Iterator[None]:
    """No mode sees `tensor.data = value`, which would leave the user's tensor with no data."""
    outer = vars(torch.Tensor).get("__setattr__")
    plain: Any = torch.Tensor.__setattr__

    def assign(tensor: torch.Tensor, name: str, value: Any) -> None:
        if name != "data" or isinstance(tensor, FakeTensor) or not _is_faking():
            plain(tensor, name, value)
        elif (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
            tensor.data.copy_(value.detach())  # It is seen, and has no effect.
        else:
            raise Intrusion(
                "`.data =` to change the type of a tensor outside its modules",
                "assign the new tensor to an attribute instead",
            )

    torch.Tensor.__setattr__ = assign
    try:
        yield
    finally:
        if outer is None:
            del torch.Tensor.__setattr__
        else:
            torch.Tensor.__setattr__ = outer


def _is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _leaves_under(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction():  # A mode would take these for the layer's own reads.
        pending = [each.grad_fn for each in outputs]
    seen, leaves = {None}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (each for each, _ in node.next_functions)
            if isinstance(node, torch._C._functions.AccumulateGrad):
                leaves.append(node.variable)
    return leaves


def check_leaves(
    layer: Layer,
    outputs: list[torch.Tensor],
    known: Iterable[torch.Tensor],
    stand_ins: Iterable[torch.Tensor],
) -> None:
    """A gradient for any other tensor would reach no optimizer and no other replica."""
    lasting, owned = set(map(id, stand_ins)), {id(each): each for each in known}
    for leaf in _leaves_under(outputs):
        if id(leaf) in owned:
            continue
        if isinstance(leaf, FakeTensor) and not (
            id(leaf) in lasting or isinstance(leaf, nn.Parameter)
        ):
            raise bad_input(
                f"{layer.title} makes a tensor that requires a gradient, which no stage would own",
                "make it without requires_grad=True: a sum can start from a plain zero",
                layer.location,
            )
        raise bad_input(
            f"{layer.title} uses a trainable tensor of shape {list(leaf.shape)} that is not among "
            "its parameters",
            "register it as a parameter or submodule, not in a plain list or a closure; or freeze "
            "it with requires_grad_(False)",
            layer.location,
        )
