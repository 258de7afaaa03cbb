"""What passes between layers: tensors, in tuples, lists, dicts or dataclasses."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ppc._base.errors import bad_input
from ppc._base.expressions import Expr, to_text

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "bool",
}
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


@dataclass(frozen=True)
class TensorType:
    name: str
    dtype: torch.dtype
    sizes: tuple[Expr, ...]
    requires_grad: bool = False

    @property
    def shape(self) -> tuple[str, ...]:
        """As in a model file, such as ("b", "s", "768")."""
        return tuple(to_text(size) for size in self.sizes)

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{', '.join(self.shape)}]"


def check_sendable(tensor: torch.Tensor, what: str) -> None:
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise bad_input(
            f"{what} is {tensor.dtype} with layout {tensor.layout}, which a plan cannot carry",
            f"make it a dense tensor of {', '.join(map(str, DTYPE_NAMES))}",
        )


@dataclass(frozen=True)
class Layout:
    """A value with its tensors taken out. A pytree would need the user's classes registered."""

    kind: type | None  # torch.Tensor, a container's type, or None for a constant
    keys: tuple[Any, ...] = ()
    children: tuple["Layout", ...] = ()
    constant: Any = None

    @property
    def is_sequence(self) -> bool:
        return self.kind is not None and issubclass(self.kind, tuple | list)

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        tensors = iter(tensors)
        if self.kind is None:
            return self.constant
        if self.kind is torch.Tensor:
            return next(tensors)
        members = [child.build(tensors) for child in self.children]
        if self.is_sequence:
            return self.kind(*members) if hasattr(self.kind, "_fields") else self.kind(members)
        named = dict(zip(self.keys, members, strict=True))
        return named if self.kind is dict else self.kind(**named)

    def leaves(self, path: str) -> Iterator[tuple[str, "Layout"]]:
        if self.kind is None or self.kind is torch.Tensor:
            yield path, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.leaves(f"{path}.{key}")

    def names(self, root: str) -> list[str]:
        """Of the tensors, such as "x.attention_mask"."""
        return [path for path, leaf in self.leaves(root) if leaf.kind is not None]

    def constants(self, root: str) -> dict[str, Any]:
        return {path: leaf.constant for path, leaf in self.leaves(root) if leaf.kind is None}


TENSOR = Layout(torch.Tensor)


def flatten(value: Any, what: str) -> tuple[Layout, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    return _flatten(value, what, tensors), tensors


def _flatten(value: Any, what: str, tensors: list[torch.Tensor]) -> Layout:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TENSOR
    if isinstance(value, _CONSTANTS):
        return Layout(None, constant=value)
    kind: type = type(value)
    if isinstance(value, tuple | list):
        members: dict[Any, Any] = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        members = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        kind, members = dict, dict(value)
    else:
        raise bad_input(
            f"{what} holds a {kind.__name__}, which cannot pass between ranks",
            "use tensors and constants, in tuples, lists, dicts or dataclasses; "
            "a later layer can read a size from a tensor's shape",
        )
    children = tuple(_flatten(member, what, tensors) for member in members.values())
    return Layout(kind, tuple(members), children)


def layout_from_names(names: Sequence[str]) -> Layout:
    """The way back from `Layout.names`, for plain tuples and dicts of tensors."""
    if not names:
        return Layout(None)
    if len(names) == 1 and "." not in names[0]:
        return TENSOR
    if not all("." in name for name in names):
        return Layout(tuple, tuple(range(len(names))), (TENSOR,) * len(names))
    groups: dict[str, list[str]] = {}
    for name in names:
        rest = name.partition(".")[2]
        groups.setdefault(rest.partition(".")[0], []).append(rest)
    children = tuple(layout_from_names(group) for group in groups.values())
    if all(key.isdigit() for key in groups):
        return Layout(tuple, tuple(range(len(groups))), children)
    return Layout(dict, tuple(groups), children)


@dataclass(frozen=True)
class Values:
    """The type of a whole value."""

    layout: Layout
    types: tuple[TensorType, ...]

    def without_gradients(self) -> "Values":
        types = (dataclasses.replace(each, requires_grad=False) for each in self.types)
        return Values(self.layout, tuple(types))

    def __str__(self) -> str:
        text = ", ".join(map(str, self.types))
        return text if self.layout == TENSOR else f"({text})"


NOTHING = Values(Layout(None), ())
