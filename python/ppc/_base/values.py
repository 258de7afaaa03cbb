"""What passes between layers: tensors, in tuples, lists, dicts or dataclasses."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ppc._base.errors import bad_input
from ppc._base.expressions import Expr, to_text
from ppc._base.spreading import is_dtensor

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
_LEAVES = (torch.Tensor, type(None), bool, int, float, str, torch.dtype)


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
    if is_dtensor(tensor):
        raise bad_input(
            f"{what} is a DTensor, which cannot pass from layer to layer",
            "give the last style in the layer use_local_output=True, or call to_local()",
        )
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise bad_input(
            f"{what} is {tensor.dtype} with layout {tensor.layout}, which a plan cannot carry",
            f"make it a dense tensor of {', '.join(map(str, DTYPE_NAMES))}",
        )


@dataclass(slots=True)
class _Container:
    """Stands for a container of any class in a pytree, so that none of the user's is registered."""

    kind: type
    members: dict[Any, Any]


def _wrapped(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return _Container(type(value), dict(enumerate(value)))
    if dataclasses.is_dataclass(value):
        names = (each.name for each in dataclasses.fields(value))
        return _Container(type(value), {name: getattr(value, name) for name in names})
    return _Container(dict, dict(value)) if isinstance(value, Mapping) else value


def _rebuilt(members: Iterable[Any], context: tuple[type, tuple[Any, ...]]) -> Any:
    kind, keys = context
    if issubclass(kind, tuple | list):
        return kind(*members) if hasattr(kind, "_fields") else kind(members)
    named = dict(zip(keys, members, strict=True))
    return named if kind is dict else kind(**named)


pytree.register_pytree_node(
    _Container,
    lambda node: (list(map(_wrapped, node.members.values())), (node.kind, tuple(node.members))),
    _rebuilt,
)


def _paths(spec: pytree.TreeSpec, root: str) -> list[str]:
    if spec.is_leaf():
        return [root]
    children = zip(spec.context[1], spec.children(), strict=True)
    return [path for key, child in children for path in _paths(child, f"{root}.{key}")]


@dataclass(frozen=True)
class Layout:
    """A value with its tensors taken out."""

    spec: pytree.TreeSpec
    leaves: tuple[Any, ...]  # each a constant, or the class torch.Tensor
    kind: type | None = None  # of the outermost container
    keys: tuple[Any, ...] = ()

    @property
    def is_sequence(self) -> bool:
        return self.kind is not None and issubclass(self.kind, tuple | list)

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        left = iter(tensors)
        return self.spec.unflatten([next(left) if x is torch.Tensor else x for x in self.leaves])

    def named(self, root: str) -> Iterator[tuple[str, Any]]:
        return zip(_paths(self.spec, root), self.leaves, strict=True)

    def names(self, root: str) -> list[str]:
        """Of the tensors, such as "x.attention_mask"."""
        return [path for path, leaf in self.named(root) if leaf is torch.Tensor]

    def constants(self, root: str) -> dict[str, Any]:
        return {path: leaf for path, leaf in self.named(root) if leaf is not torch.Tensor}


TENSOR = Layout(pytree.tree_structure(0), (torch.Tensor,))


def flatten(value: Any, what: str) -> tuple[Layout, list[torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return TENSOR, [value]
    # Other classes stay leaves even if they are registered, since they may hide tensors.
    leaves, spec = pytree.tree_flatten(_wrapped(value), lambda each: type(each) is not _Container)
    for leaf in leaves:
        if not isinstance(leaf, _LEAVES):
            raise bad_input(
                f"{what} holds a {type(leaf).__name__}, which cannot pass between ranks",
                "use tensors and constants, in tuples, lists, dicts or dataclasses; "
                "a later layer can read a size from a tensor's shape",
            )
    kept = tuple(torch.Tensor if isinstance(each, torch.Tensor) else each for each in leaves)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    return Layout(spec, kept, *spec.context or ()), tensors


def layout_from_names(names: Sequence[str]) -> Layout:
    """The way back from `Layout.names`, for plain tuples and dicts of tensors."""
    return flatten(_value_with(names) if names else None, "")[0]


def _value_with(names: Sequence[str]) -> Any:
    if not all("." in name for name in names):
        return torch.empty(0) if len(names) == 1 else (torch.empty(0),) * len(names)
    groups: dict[str, list[str]] = {}
    for name in names:
        rest = name.partition(".")[2]
        groups.setdefault(rest.partition(".")[0], []).append(rest)
    members = {key: _value_with(group) for key, group in groups.items()}
    return tuple(members.values()) if all(key.isdigit() for key in groups) else members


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


NOTHING = Values(flatten(None, "")[0], ())
