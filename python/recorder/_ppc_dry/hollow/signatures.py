"""What an operator's schema says of it, and the sizes of its results, each worked out once."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from _ppc_dry import facts
from _ppc_dry.hollow.native import native

# The work of a model proper. On a device it is never done, however small it is.
_HEAVY = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "embedding", "native_dropout"}
_HEAVY_PARTS = ("convolution", "attention", "_mm", "rnn", "embedding_", "_fused_")
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"}
_OVERWRITING |= {"exponential_", "_foreach_copy_", "_foreach_zero_"}
_MOST_REMEMBERED = 20_000
FAKE_KERNEL = "give it a fake kernel with torch.library.register_fake, or turn it off for this run"


class Operator:
    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload = overload
        self.name: str = schema.name.partition("::")[2]
        self.seed = zlib.crc32(schema.name.encode())
        self.parameters = [each.name for each in schema.arguments]
        self.mutated = [
            each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        outs = {each.name for each in schema.arguments if each.is_out}
        # What these hold before the call does not matter.
        self.overwritten = set(self.mutated) if self.name in _OVERWRITING else outs
        self.is_heavy = self.name in _HEAVY or any(part in self.name for part in _HEAVY_PARTS)
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.is_pointwise = torch.Tag.pointwise in overload.tags
        self.takes_device = "device" in self.parameters
        self.reads_only_sizes = self.name.endswith("_like") or self.name.startswith("new_")

    def argument(self, name: str, args: Any, kwargs: dict[str, Any], default: Any = None) -> Any:
        index = self.parameters.index(name)
        return args[index] if index < len(args) else kwargs.get(name, default)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    operand: int | None  # which of the call's tensors it is, if it is not a new one


class Results(NamedTuple):
    leaves: list[Any]  # a Layout for each tensor
    structure: Any  # None for a lone tensor
    fresh: list[Layout]


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) in (list, tuple):
            found += tensors_in(each)
    return found


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (value.shape, value.stride(), value.dtype)
    if type(value) in (list, tuple):
        return tuple([_key(each) for each in value])
    return (type(value), value) if type(value) in (int, bool) else value


def _on_meta(tensor: Tensor) -> Tensor:
    return native.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _for_each_channel(tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tuple(tensor.new_empty(tensor.shape[1], dtype=dtype) for _ in range(count))


# SyncBatchNorm's kernels, which only CUDA has.
_WITHOUT_A_META_KERNEL: dict[str, Any] = {
    "batch_norm_stats": lambda x, *_: _for_each_channel(x, 2),
    "batch_norm_gather_stats_with_counts": lambda x, *_: _for_each_channel(x, 2),
    "batch_norm_backward_reduce": lambda x, *_: _for_each_channel(x, 4),
    "batch_norm_elemt": lambda x, *_: native.empty_like(x),
    "batch_norm_backward_elemt": lambda x, *_: native.empty_like(x),
}


def _work_out(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Results:
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    if "generator" in kwargs:
        kwargs["generator"] = None
    if operator.takes_device:
        kwargs["device"] = torch.device("meta")
    operands = [id(each) for each in tensors_in((*args, *kwargs.values()))]
    result = _WITHOUT_A_META_KERNEL.get(operator.name, operator.overload)(*args, **kwargs)
    leaves, structure = tree_flatten(result)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if leaf.layout is not torch.strided:
                raise NotImplementedError("its result is sparse")
            operand = operands.index(id(leaf)) if id(leaf) in operands else None
            leaves[index] = Layout(leaf.shape, leaf.stride(), leaf.dtype, leaf.numel(), operand)
    fresh = [each for each in leaves if isinstance(each, Layout) and each.operand is None]
    return Results(leaves, None if isinstance(result, Tensor) else structure, fresh)


_known: dict[Any, Results | None] = {}


def results_of(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Results | None:
    """None if only the data can tell. A call that PyTorch would refuse raises as it would."""
    # A rate that changes at each step changes no size.
    ignores_floats = operator.is_pointwise or operator.name.startswith("_foreach")
    given = [float if ignores_floats and type(each) is float else _key(each) for each in args]
    named = [(name, _key(each)) for name, each in kwargs.items() if name != "generator"]
    key = (operator, torch.get_default_dtype(), *given, *named)
    if key not in _known:
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        try:
            _known[key] = _work_out(operator, args, kwargs)
        except RuntimeError as error:
            lacks_kernel = isinstance(error, NotImplementedError) or any(
                words in str(error).lower()
                for words in ("meta tensor", " meta ", "fake impl", "output_size")
            )
            if not lacks_kernel:
                raise
            _known[key] = None
    return _known[key]


def give_up(operator: Operator, why: str) -> Any:
    name = operator.overload._schema.name
    facts.give_up(f"the operator `{name}` can be neither skipped nor run: {why}", FAKE_KERNEL)


def refuse_layout(operator: Operator) -> None:
    facts.give_up(
        f"the operator `{operator.overload._schema.name}` has a sparse or nested tensor, which a "
        "dry run cannot follow",
        "use dense tensors for this run",
    )
