"""Operators that need more than the general rule. Each takes a Call, and returns its result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from _ppc_dry.hollow import blocks, overflow, places, reads, signatures, values
from _ppc_dry.hollow.calls import Call, is_float, is_unbounded, is_uniform
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.signatures import Layout, Operator, Results
from _ppc_dry.hollow.values import (
    HOLLOW,
    LARGE,
    MOST_MADE_UP,
    SMALL,
    TINY,
    TRUE,
    UNSET,
    WRITTEN,
    Value,
)

aten = torch.ops.aten
Handler = Callable[[Call], Any]
_MOST_COPIED = 1 << 28  # true integers, such as a pickled object
_handlers: dict[str, Handler] = {}


def handler_for(operator: Operator) -> Handler:
    if operator.name in _handlers:
        return _handlers[operator.name]
    if operator.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return _each_in_turn
    return _fold if operator.is_pointwise and not operator.is_random else Call.perform


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def _results(call: Call) -> Results:
    results: Results = call.results() or signatures.give_up(call.operator, "it has no fake kernel")
    return results


def skip_by_fake_kernel(call: Call) -> Any:
    return call.skip(_results(call), call.stand_in(_results(call)))


# Making and copying


@_handles("empty empty_like empty_strided new_empty new_empty_strided empty_permuted")
def _empty(call: Call) -> Any:
    if call.tensors and call.tensors[0].is_meta:
        return call.skip(_results(call), UNSET)
    tensor = call.operator.overload(*call.args, **call.kwargs)
    # C++ writes to small ones behind the dispatcher's back.
    is_small = tensor.numel() <= (TINY if is_float(tensor.dtype) else SMALL)
    block = blocks.attach(blocks.storage_of(tensor), call.place, TRUE if is_small else UNSET)
    block.pinned = call.pinned
    if not is_small and places.caller() == places.DDP:
        block.label("gradients")  # a bucket
    return tensor


@_handles("zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full fill_")
def _fill(call: Call) -> Any:
    name = call.operator.name
    number = 0 if "zero" in name else 1 if "ones" in name else call.args[-1]
    like = call.heritage()
    if isinstance(number, Tensor):
        number = blocks.realize(*call.inputs[0]).item()
    return call.skip(_results(call), values.constant(number, like))


@_handles("randint randint_like")
def _random_integers(call: Call) -> Any:
    results = _results(call)
    if call.mutated or results.fresh[0].numel <= LARGE:
        return call.run()
    low = call.argument("low") if "low" in call.operator.parameters else 0
    bounds = range(low, int(call.argument("high")))
    return call.skip(results, call.stand_in(results)._replace(fill=bounds))


@_handles("_to_copy clone copy_")
def _copy(call: Call) -> Any:
    """A copy keeps its value, seed and all."""
    results = _results(call)
    source, value = call.inputs[0]
    target = call.mutated[0] if call.mutated else results.fresh[0]
    size = call.mutated[0].numel() if call.mutated else results.fresh[0].numel
    if is_uniform(value):
        number = native.tensor(value.fill, dtype=source.dtype).to(target.dtype).item()
        return call.skip(results, values.constant(number, value))
    if value.state == HOLLOW and size > TINY:
        fill = None if is_float(target.dtype) else value.fill
        return call.skip(results, value._replace(fill=fill))
    are_integers = not is_float(source.dtype) and not is_float(target.dtype)
    if are_integers and value.state == WRITTEN and (size <= LARGE or _is_bytes(source, size)):
        return call.run()
    return call.perform()


def _is_bytes(tensor: Tensor, size: int) -> bool:
    return tensor.dtype is torch.uint8 and tensor.dim() == 1 and size <= _MOST_COPIED


@_handles("any all")
def _check(call: Call) -> Any:
    """A test of many stand-ins finds nothing amiss. Otherwise rejection sampling would not end."""
    tensor, value = call.inputs[0]
    results = _results(call)
    if value.state != HOLLOW or tensor.dtype is not torch.bool or results.leaves[0].numel > 1:
        return _fold(call)
    return call.skip(results, values.constant(call.operator.name == "all", value))


@_handles("bitwise_or bitwise_and logical_or logical_and")
def _join_tests(call: Call) -> Any:
    if any(value.state != HOLLOW for _, value in call.inputs):
        return _fold(call)
    return skip_by_fake_kernel(call)


@_handles("amax amin")
def _fold(call: Call) -> Any:
    """On constants, one element does for all."""
    if not call.inputs or not all(is_uniform(value) for _, value in call.inputs):
        return call.perform()
    results = _results(call)
    if len(results.leaves) != 1 or call.overwritten:
        return call.perform()
    ones = {
        id(tensor): native.full((1,) * tensor.dim(), value.fill, dtype=tensor.dtype)
        for tensor, value in call.inputs
    }
    kwargs = {name: ones.get(id(each), each) for name, each in call.kwargs.items()}
    number = call.operator.overload(*[ones.get(id(each), each) for each in call.args], **kwargs)
    return call.skip(results, values.constant(number.item(), call.heritage()))


def _each_in_turn(call: Call) -> Any:
    """Each member of the lists gets a value of its own."""
    count = len(call.args[0])
    made: list[Tensor] = []
    packs_scalars = "scalars" in call.operator.parameters
    for index in range(count):
        args = [
            each[index : index + 1]
            if type(each) is list or (packs_scalars and isinstance(each, Tensor))
            else each
            for each in call.args
        ]
        one = Call(call.operator, args, dict(call.kwargs))
        if call.operator.name == "_foreach_copy_":
            _copy(Call(_COPY, (args[0][0], args[1][0]), {}))
        elif call.operator.name == "_foreach_zero_":
            blocks.settle(args[0][0], values.constant(0))
        elif call.operator.name.startswith("_fused_"):
            _step_fused(one)
        else:
            made += one.perform() or []
    return made if call.operator.overload._schema.returns else None


_COPY = Operator(aten.copy_.default)
_NOTHING = Results([None], torch.utils._pytree.tree_structure(None), [])


def _step_fused(call: Call) -> None:
    """The schema has the gradient among what is written, but it keeps its value."""
    call.mutated = [each for each in call.mutated if each is not call.args[1][0]]
    call.skip(_NOTHING, call.stand_in(_NOTHING))


# Reading on the host


@_handles("_local_scalar_dense")
def _item(call: Call) -> Any:
    tensor, value = call.inputs[0]
    number = call.operator.overload(blocks.realize(tensor, value))
    reads.note("a number", value, is_float(tensor.dtype))
    return reads.hand_out(number, value)


def _are_alike(call: Call) -> bool | None:
    """None unless both operands are hollow."""
    if len(call.inputs) != 2 or any(value.state != HOLLOW for _, value in call.inputs):
        return None
    (x, of_x), (y, of_y) = call.inputs
    return bool(x.shape == y.shape and of_x.seed == of_y.seed and not of_x.overflowed)


@_handles("equal allclose")
def _equal(call: Call) -> Any:
    reads.note(f"the result of `{call.operator.name}`", call.heritage())
    if (alike := _are_alike(call)) is not None:
        return alike
    (x, of_x), (y, of_y) = call.inputs
    if is_uniform(of_x) and is_uniform(of_y):
        return x.shape == y.shape and of_x.fill == of_y.fill
    return (x.numel() <= MOST_MADE_UP or of_x.state == of_y.state == WRITTEN) and call.run()


@_handles("_assert_async _assert_tensor_metadata _linalg_check_errors")
def _assert(call: Call) -> Any:
    if call.heritage().stand_in or any(each.numel() > LARGE for each in call.tensors):
        return None
    return call.run()


# Tests for being finite


def _answer_test(call: Call, if_finite: bool) -> Any:
    value = call.heritage()
    overflow.note_test(value.overflowed)
    return call.skip(_results(call), values.constant(if_finite != value.overflowed, value))


@_handles("isnan isinf isposinf isneginf")
def _is_not_finite(call: Call) -> Any:
    if call.heritage().stand_in and is_float(call.args[0].dtype):
        return _answer_test(call, False)
    return _fold(call)


@_handles("eq ne")
def _compare(call: Call) -> Any:
    """PyTorch's `isfinite` is (x == x) * (abs(x) != inf)."""
    x, y = call.args[:2]
    is_eq = call.operator.name == "eq"
    if call.heritage().stand_in and is_float(x.dtype):
        if x is y or is_unbounded(y):
            return _answer_test(call, is_eq == (x is y))
        if _are_alike(call):
            return call.skip(_results(call), values.constant(is_eq, call.heritage()))
    return _fold(call)


@_handles("nan_to_num nan_to_num_")
def _clear_overflow(call: Call) -> Any:
    call.inputs = [(tensor, value._replace(overflowed=False)) for tensor, value in call.inputs]
    return call.perform()


@_handles("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(call: Call) -> None:
    gradients, found, _ = call.args
    value = values.merge([TRUE, *map(blocks.read, gradients)])
    if value.stand_in:
        overflow.note_test(value.overflowed)
        flags = value._replace(overflowed=False)
        blocks.settle(found, values.constant(float(value.overflowed or found.item()), flags))


# Indices


def _put_indices(indices: Tensor, made_up: Tensor) -> None:
    blocks.put(indices, made_up, blocks.read(indices))


@_handles("topk")
def _top(call: Call) -> Any:
    """Routes unevenly: low indices are likelier, and which those are depends on the seed."""
    scores, value = call.inputs[0]
    results = _results(call)
    if value.state != HOLLOW or scores.numel() <= TINY or results.leaves[1].numel > LARGE:
        return call.perform()
    stand_in = call.stand_in(results)
    best, indices = call.skip(results, stand_in)
    dim = call.argument("dim", -1)
    rows, choices = indices.movedim(dim, -1).shape, scores.shape[dim]
    first = native.rand(*rows[:-1], 1, generator=values.seeded(stand_in.seed)).pow_(1.25) * choices
    chosen = (first.long() + native.arange(rows[-1]) + stand_in.seed % choices) % choices
    _put_indices(indices, chosen.movedim(-1, dim))
    return best, indices


@_handles("argmax argmin max min multinomial median mode kthvalue")
def _choose(call: Call) -> Any:
    scores, value = call.inputs[0]
    results = _results(call)
    last = results.leaves[-1]
    if value.state != HOLLOW or last.dtype is not torch.int64 or not is_float(scores.dtype):
        return call.perform()
    dim = call.argument("dim") if "dim" in call.operator.parameters else -1
    choices = scores.numel() if dim is None or scores.dim() == 0 else scores.shape[dim]
    return call.skip(results, call.stand_in(results)._replace(fill=range(choices)))


@_handles("sort")
def _sort(call: Call) -> Any:
    """The indices must be a permutation."""
    return call.run() if call.args[0].numel() <= LARGE else call.perform()


def _chosen_by(mask: Tensor, call: Call) -> Tensor:
    value = blocks.read(mask)
    if value.state != WRITTEN and mask.numel() > LARGE * 32:
        signatures.give_up(call.operator, "its size depends on a very large mask")
    reads.note("the size of a selection", value)
    return blocks.realize(mask, value)


@_handles("index masked_select")
def _select(call: Call) -> Any:
    """A mask decides the size. What it selects from can stay hollow."""
    source, chooser = call.args[:2]
    if call.operator.name == "masked_select":
        mask = _chosen_by(chooser, call)
        count = int(mask.expand(torch.broadcast_shapes(mask.shape, source.shape)).count_nonzero())
        layout = Layout((count,), (1,), source.dtype, count, None)
        results = Results([layout], None, [layout])
    elif any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in chooser):
        indices: list[Tensor | None] = []
        for each in chooser:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            indices += _chosen_by(each, call).nonzero().unbind(1) if is_mask else [each]
        results = _results(Call(call.operator, (source, indices), {}))
    else:
        return call.perform()
    value: Value = call.inputs[0][1]
    if source.numel() <= TINY or (value.state != HOLLOW and source.numel() <= LARGE):
        return call.run()
    return call.skip(results, call.stand_in(results))
