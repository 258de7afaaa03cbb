"""What each function of PyTorch's API needs of the tensors that it is given."""

import functools
import re
from typing import Any

import torch

from ppc._split.structures import operands_in

_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}  # the attributes that are tensors
_DESCRIBING = {
    *("__get__", "__len__", "__dir__", "size", "dim", "ndimension", "numel", "nelement"),
    *("element_size", "get_device", "stride", "storage_offset", "is_contiguous", "is_inference"),
    *("is_floating_point", "is_complex", "is_signed", "is_tensor", "result_type"),
}
_FIRST_BY_TYPE = re.compile(r"\w+_like|new(_empty|_zeros|_ones|_full|_tensor)?")
_SECOND_BY_TYPE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_IN_PLACE = re.compile(
    r"\w*[^_]_|__(set|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__"
)
_DRAWING = re.compile(
    r"rand(n|int|perm)?(_like)?|\w*dropout\w*|gumbel_softmax|multinomial|poisson"
    r"|(bernoulli|normal|uniform|random|exponential|geometric|cauchy|log_normal|rrelu)_?"
)
# They return no tensor, and yet read no value.
ANNOTATING = {"register_hook", "retain_grad", "record_stream", "__set__"}


@functools.cache
def may_draw(name: str) -> bool:
    return _DRAWING.fullmatch(name) is not None


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    if name == "__get__" and (attribute := attribute_of(function)) in _VIEWS:
        return attribute
    return name


def attribute_of(getter: Any) -> str:
    return getattr(getter.__self__, "__name__", "")


def describes(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether it only tells the type of a tensor."""
    return name in _DESCRIBING or (name == "type" and len(arguments) == 1 and not keywords)


@functools.cache
def taken_by_type(name: str) -> int | None:
    """The position of an argument whose values do not matter."""
    if name in _SECOND_BY_TYPE:
        return 1
    return 0 if _FIRST_BY_TYPE.fullmatch(name) else None


def read_by(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
    if (position := taken_by_type(name)) is not None:
        arguments = arguments[:position] + arguments[position + 1 :]
    return operands_in((*arguments, *keywords.values()))


def written_by(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The tensor that it changes in place, if any."""
    in_place = arguments and (keywords.get("inplace") or _IN_PLACE.fullmatch(name))
    target = arguments[0] if in_place else keywords.get("out")
    return target if isinstance(target, torch.Tensor) else None
