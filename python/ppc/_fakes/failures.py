"""Says why a layer failed on what the previous one returned."""

import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._base.errors import Diagnostic, Error
from ppc._base.expressions import Point, describe
from ppc._base.layers import own_frame
from ppc._base.operators import by_name, written_by
from ppc._base.values import DTYPE_NAMES, TENSOR, TensorType, Values
from ppc._fakes.fake_run import (
    Call,
    Path,
    concrete_shapes,
    fails_to_unpack,
    needs_data,
    run_at_sizes,
)
from ppc._fakes.labels import storage_of
from ppc._fakes.stand_ins import standing_in
from ppc._fakes.trials import for_real
from ppc._state.containers import Container

_MOST_TRIED_ELEMENTS = 1 << 26


def describe_error(path: Path) -> str:
    text = str(path.error).strip().partition("\n")[0]
    return f"at {describe(path.point)} it raises {type(path.error).__name__}: {text}".rstrip(": ")


def is_about_arity(call: Call, path: Path) -> bool:
    """Unpacking a lone tensor takes its rows apart, which would pass for a fault of sizes."""
    frame = own_frame(path.error)
    if fails_to_unpack(path.error) and frame:
        statement = frame.line or ""
        return not any(each in statement for each in (".shape", ".size(", "chunk(", "split("))
    if isinstance(path.error, IndexError) and call.inputs.layout.is_sequence and not call.unpack:
        return str(path.error) in ("tuple index out of range", "list index out of range")
    return isinstance(path.error, TypeError) and not _binds(call)


def _binds(call: Call) -> bool:
    layout = call.inputs.layout
    if not call.unpack:
        return call.layer.accepts(0)
    if layout.is_sequence:
        return call.layer.accepts(*layout.keys)
    return call.layer.accepts(**dict.fromkeys(map(str, layout.keys)))


def _works_on_first_member(call: Call, path: Path) -> bool:
    if call.inputs.layout == TENSOR or not call.inputs.types:
        return False
    alone = replace(call, inputs=Values(TENSOR, call.inputs.types[:1]), unpack=False)
    return run_at_sizes(alone, path.point).error is None


def _cast(values: Values, chosen: tuple[TensorType, ...], dtype: torch.dtype) -> Values:
    types = [
        replace(each, dtype=dtype, requires_grad=each.requires_grad and dtype.is_floating_point)
        if each in chosen
        else each
        for each in values.types
    ]
    return Values(values.layout, tuple(types))


def _working_dtype(call: Call, path: Path) -> str | None:
    """Names a cast of one tensor, or of all that share a dtype, with which the layer runs."""
    types = (*call.inputs.types, *call.target.types)
    groups: list[tuple[TensorType, ...]] = [(each,) for each in types]
    groups += [tuple(other for other in types if other.dtype == each.dtype) for each in types]
    for group in dict.fromkeys(groups):
        for dtype in (each for each in DTYPE_NAMES if each != group[0].dtype):
            inputs, target = (_cast(each, group, dtype) for each in (call.inputs, call.target))
            if run_at_sizes(replace(call, inputs=inputs, target=target), path.point).outputs:
                names = " and ".join(f"`{each.name}`" for each in group)
                return f"it runs with {names} as {dtype}, not {group[0].dtype}: cast on either side"
    return None


def _works_for_real(call: Call, point: Point) -> bool:
    """On zeros, with copies of its weights. False also if it is too large to try."""
    given = [
        list(zip(concrete_shapes(values, point), values.types, strict=True))
        for values in (call.inputs, call.target)
    ]
    sizes = [each.numel() for each in (*call.layer.parameters(), *call.layer.buffers())]
    if sum(sizes) + sum(math.prod(shape) for x in given for shape, _ in x) > _MOST_TRIED_ELEMENTS:
        return False

    def copy_of(weight: torch.Tensor) -> torch.Tensor:
        if weight.is_meta:
            return torch.zeros_like(weight, device=call.device)
        return weight.detach().to(call.device, copy=True)

    def zeros(shape: list[int], like: TensorType) -> torch.Tensor:
        tensor = torch.zeros(shape, dtype=like.dtype, device=call.device)
        return tensor.requires_grad_(like.requires_grad).clone()

    try:
        with (
            for_real(call.device),
            torch.enable_grad(),
            standing_in(call.containers(), copy_of),
            _Contained(call.containers()),
        ):
            call.run(*([zeros(*each) for each in group] for group in given))
    except (Exception, SystemExit):
        return False
    return True


class _Contained(TorchDispatchMode):
    """Keeps a real run from other ranks, and from writing to tensors that were not copied."""

    def __init__(self, containers: list[Container]) -> None:
        super().__init__()
        holders = (each.holder for each in containers)
        self._originals = {storage_of(x) for x in holders if isinstance(x, torch.Tensor)}

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        written = written_by(operation, by_name(operation, arguments, keywords or {}))
        if "c10d" in operation.namespace or self._originals & set(map(storage_of, written)):
            raise RuntimeError(f"{operation} would outlast the trial")
        return operation(*arguments, **(keywords or {}))


def _doubt(call: Call, path: Path) -> str | None:
    """Why the layer may be right, and capture at fault."""
    if needs_data(path.error):
        return "capture has no data: write `t.item()` for `float(t)` or `int(t)`"
    if path.trial and not path.trial.is_possible:
        return f"`{path.trial.operation}` fails on fake tensors: check its fake kernel"
    if path.heard.made_up and "dtype" not in str(path.error):
        return "capture has no data, so it had to make up an index or the length of a loop"
    if path.trial and path.trial.works():
        return f"PyTorch runs `{path.trial.operation}` on real tensors, but not on fake ones"
    if not (path.from_kernel or path.heard.answers) and _works_for_real(call, path.point):
        return "the layer runs on real tensors, but not on fake ones"
    return None


def _classify(call: Call, path: Path) -> tuple[str, str]:
    """Where no class tells two causes apart, the text does. The layer is refused either way."""
    if doubt := _doubt(call, path):
        return "undecided", (
            f"{doubt}; skip such code under `if ppc.is_capturing():`, or put in its stead any that "
            "gives the same types"
        )
    if is_about_arity(call, path) or _works_on_first_member(call, path):
        takes = ", ".join(inspect.signature(call.layer.module.forward).parameters)
        keys = call.inputs.layout.keys if call.inputs.layout.kind is dict else ()
        if "labels" in keys and "labels" not in takes:
            return "arity-mismatch", "take `labels` out of x, and pass it as y"
        return "arity-mismatch", f"make what is returned agree with forward({takes})"
    if remedy := _working_dtype(call, path):
        return "dtype-mismatch", remedy
    if "dtype" in str(path.error):
        return "dtype-mismatch", "cast one side; the cause above has the traceback"
    if isinstance(path.error, RuntimeError | AssertionError | ValueError | IndexError):
        return "shape-mismatch", "make the two agree; the cause above has the traceback"
    return "bad-input", "correct the layer; the cause above has the traceback"


def diagnose(call: Call, path: Path) -> Error:
    """For a layer that works for no sizes at all."""
    code, remedy = _classify(call, path)
    from_data = all(each.name.startswith("x") for each in call.inputs.types)
    source = "the example's x is" if from_data else "the layer before it returns"
    notes = [describe_error(path)] + [f"y is {call.target}"] * bool(call.target.types)
    if call.inputs.layout.kind is dict:
        notes.append(f"the input's keys are {', '.join(map(str, call.inputs.layout.keys))}")
    verdict = "cannot be captured" if code == "undecided" else "fails on its input"
    message = f"{call.layer.title} {verdict}: {source} {call.inputs}"
    where = (call.layer.location_of(path.error),)
    return Error([Diagnostic(code, message, remedy, where, tuple(notes), dict(path.point))])
