"""Says why a layer failed on what the previous one returned."""

import inspect
from dataclasses import replace

import torch

from ppc._base.errors import Diagnostic, Error
from ppc._base.expressions import describe
from ppc._base.layers import own_frame
from ppc._base.values import DTYPE_NAMES, TENSOR, TensorType, Values
from ppc._fakes.fake_run import Call, Path, fails_to_unpack, needs_data, run_at_sizes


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


def _classify(call: Call, path: Path) -> tuple[str, str]:
    """Where no class tells two causes apart, the text does. The layer is refused either way."""
    if needs_data(path.error):
        return "undecided", (
            "capture has no data: write `t.item()` for `int(t)` or `float(t)`; skip other such "
            "code under `if ppc.is_capturing():`, or put in its stead any that gives the same types"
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
    message = f"{call.layer.title} fails on its input: {source} {call.inputs}"
    where = (call.layer.location_of(path.error),)
    return Error([Diagnostic(code, message, remedy, where, tuple(notes), dict(path.point))])
