"""The dispatch mode through which every operator of the job passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from _ppc_patches import wrap
from torch.utils import _python_dispatch as dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from _ppc_dry import facts
from _ppc_dry.hollow import blocks, places, signatures, special
from _ppc_dry.hollow.calls import Call
from _ppc_dry.hollow.signatures import Operator, tensors_in

Route = Callable[[Any, Any, dict[str, Any]], Any]
_KEYS = torch._C.DispatchKey
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN = torch.Tensor.__torch_dispatch__
_UNTOUCHED_SPACES = ("c10d", "prim", "profiler", "inductor")
_UNTOUCHED = (
    "_unsafe_view",
    "set_",
    "is_same_size",
    "is_set_to",
    "_has_compatible",
    "sym_",
    "_fused_sdp_choice",
)
_OWN_KERNELS = (_KEYS.CPU, _KEYS.CompositeExplicitAutograd)
_COMPOSED_SPACES = ("_c10d_functional", "_dtensor")


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """For the dry run's own work on bytes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


@contextlib.contextmanager
def _turned_on() -> Iterator[None]:
    # Otherwise torch.tensor moves its result to the device where no mode sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _pass_on(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return overload(*args, **kwargs)


def _resize(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = overload(*args, **kwargs)
    if not result.is_meta:
        blocks.note_size(result)
    return result


def _reinterpret(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The bytes of a constant mean another number in another dtype."""
    if (block := blocks.find_block(args[0])) and any(each.fill for each in block.values):
        with turned_off():
            blocks.fill_in_constants(blocks.storage_of(args[0]))
    return overload(*args, **kwargs)


def _look_inside(overload: Any, args: Any, kwargs: dict[str, Any], key: Any = _KEYS.CPU) -> Any:
    """Runs a kernel that is made of other operators, which may communicate."""
    with _turned_on():
        return overload.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _is_abstract(tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    if torch._C._get_dispatch_mode(_FAKE) is not None:
        return True
    if (device := kwargs.get("device")) is not None:
        return bool(device.type == "meta")
    return True in [each.is_meta for each in tensors]


def _route_of_arithmetic(overload: Any) -> Route:
    operator = Operator(overload)
    handle = special.handler_for(operator) if overload.namespace == "aten" else Call.perform
    definition = torch._library.custom_ops.OPDEFS.get(overload._schema.name)
    if definition is not None:
        handle = special.skip_by_fake_kernel

    def route(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if _is_abstract(tensors, kwargs):
            return overload(*args, **kwargs)
        if True in [each.layout is not torch.strided or each.is_nested for each in tensors]:
            signatures.refuse_layout(operator)
        if definition is not None:
            key = _KEYS.CUDA if "cuda" in definition._backend_fns else _KEYS.CPU
            with facts.trying_a_kernel(overload._schema.name):
                return _look_inside(overload, args, kwargs, key)
        with torch._C.DisableTorchFunction():
            return handle(Call(operator, args, kwargs, tensors))

    return route


def _route_of_composition(overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (_pass_on if _is_abstract(tensors_in(args), kwargs) else _look_inside)(
        overload, args, kwargs
    )


def _route_of_higher_order(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Such an operator is Python that calls other operators."""
    kernels = operator.py_kernels
    kernel = kernels.get(_KEYS.CUDA) or kernels.get(_KEYS.CompositeExplicitAutograd)
    if kernel is None or _is_abstract(tensors_in(args), kwargs):
        return operator(*args, **kwargs)
    with _turned_on():
        return kernel(*args, **kwargs)


def _choose_route(overload: Any) -> Route:
    if isinstance(overload, torch._ops.HigherOrderOperator):
        return _route_of_higher_order
    name = overload._schema.name.partition("::")[2]
    if name in ("resize_", "resize_as_"):
        return _resize
    if overload is torch.ops.aten.view.dtype:
        return _reinterpret
    if overload.namespace in _COMPOSED_SPACES or name == "_pack_padded_sequence":
        return _route_of_composition
    if overload.namespace in _UNTOUCHED_SPACES or name.startswith(_UNTOUCHED):
        return _pass_on
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    if has_kernel(_KEYS.CompositeImplicitAutograd) and not any(map(has_kernel, _OWN_KERNELS)):
        return _route_of_composition  # Under inference_mode, autograd has not taken it apart.
    if overload.is_view or torch.Tag.inplace_view in overload.tags:
        return _pass_on
    return _route_of_arithmetic(overload)


class _Hollow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._routes: dict[int, Route] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if types and any(each.__torch_dispatch__ is not _PLAIN for each in types):
            if torch._subclasses.FakeTensor in types:
                return overload(*args, **(kwargs or {}))
            return NotImplemented  # A DTensor, say, comes back as plain tensors.
        route = self._routes.get(id(overload))  # An operator's own hash is in Python, and slow.
        if route is None:
            route = self._routes[id(overload)] = _choose_route(overload)
        if route is _pass_on:
            return overload._op(*args, **kwargs) if kwargs else overload._op(*args)
        return route(overload, args, kwargs or {})


_MODE = _Hollow()


def _start_thread(start: Any, thread: Any) -> None:
    with _turned_on():
        start(thread)


@contextlib.contextmanager
def _disable_other_modes(disable: Any) -> Iterator[Any]:
    """ppc's capture steps out of its own modes, and must still find the device there."""
    stays = places.of_executor >= 0 and _MODE in dispatch._get_current_dispatch_mode_stack()
    with disable() as modes, _turned_on() if stays else contextlib.nullcontext():
        yield modes


def install() -> None:
    wrap(dispatch, "_disable_current_modes", _disable_other_modes)
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    wrap(threading.Thread, "_bootstrap_inner", _start_thread)
