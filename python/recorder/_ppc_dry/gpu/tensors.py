"""Makes a tensor say that it is on the device where its block pretends to be, and move as one."""

import functools
from typing import Any

import torch
import torch.utils._device
from _ppc_patches import wrap
from torch import Tensor

from _ppc_dry.hollow import blocks, mode, places, reads, values
from _ppc_dry.hollow.blocks import place_of
from _ppc_dry.hollow.calls import is_float
from _ppc_dry.hollow.places import HOST
from _ppc_dry.hollow.values import HOLLOW, LARGE, MOST_MADE_UP, TINY, WRITTEN, Value

_Base = torch._C.TensorBase
_CPU = torch.device("cpu")
_KINDS = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16},
    **{"Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool},
}


@functools.cache
def _cuda(index: int) -> torch.device:
    return torch.device("cuda", index)


def _device(tensor: Tensor) -> torch.device:
    place = place_of(tensor)
    return _cuda(place) if place >= 0 else _Base.device.__get__(tensor)


def _move(tensor: Tensor, device: torch.device, dtype: Any, copy: bool, layout: Any) -> Tensor:
    given = {} if layout is None else {"memory_format": layout}
    dtype = dtype or tensor.dtype
    target = places.of_device(device)
    if device.type not in ("cpu", "cuda") or tensor.is_meta or isinstance(tensor, _Fake):
        return _Base.to(tensor, _CPU if target >= 0 else device, dtype, False, copy, **given)
    if target == max(HOST, place_of(tensor)):
        return _Base.to(tensor, dtype, False, copy, **given)
    device = _CPU if target == HOST else _cuda(target)
    return torch.ops.aten._to_copy(tensor, dtype=dtype, device=device, pin_memory=False, **given)


_Fake = torch._subclasses.FakeTensor


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if (not args and "device" not in kwargs) or (args and type(args[0]) is torch.dtype):
        return _Base.to(tensor, *args, **kwargs, **({"copy": True} if copy else {}))
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if len(args) == 4:
        args, copy = args[:-1], args[-1]
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    return _move(tensor, device or tensor.device, dtype, copy, layout)


def _to_cuda(
    tensor: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Tensor:
    return _move(
        tensor, torch.device("cuda" if device is None else device), None, False, memory_format
    )


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if dtype is None:
        name = _Base.type(tensor)
        return name.replace("torch.", "torch.cuda.") if place_of(tensor) >= 0 else name
    if isinstance(dtype, torch.dtype):
        return _Base.type(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    kind = _KINDS.get(name.rpartition(".")[2].removesuffix("Tensor"), torch.get_default_dtype())
    return _move(tensor, torch.device("cuda" if "cuda" in name else "cpu"), kind, False, None)


def _pin(tensor: Tensor, device: Any = None) -> Tensor:
    if place_of(tensor) >= 0:
        raise RuntimeError(f"cannot pin '{_type(tensor)}' only dense CPU tensors can be pinned")
    if _is_pinned(tensor):
        return tensor
    return torch.ops.aten._to_copy(tensor, device=_CPU, pin_memory=True)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    block = blocks.find_block(tensor)
    return block is not None and block.pinned


def _with_bytes(data: Any, found: list[Value]) -> Any:
    """C++ reads a list's members unseen. Adds the values of the stand-ins among them to `found`."""
    if isinstance(data, list | tuple):
        is_plain = len(data) > TINY and not isinstance(data[0], Tensor)
        return data if is_plain else [_with_bytes(each, found) for each in data]
    if isinstance(data, float) and (lately_read := reads.value_of(data)) is not None:
        found.append(lately_read)
    if (
        not isinstance(data, Tensor)
        or type(data).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return data
    if (value := blocks.read(data)).stand_in:
        found.append(value)
    with mode.turned_off():
        return blocks.realize(data, value)


def _from_data(make: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """torch.tensor and its kin move and pin in C++, where there is no device."""
    device, pinned = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
    if len(args) == 2:  # as_tensor(data, dtype, device)
        *args, device = args  # type: ignore[assignment]
    if device is None and not isinstance(data, Tensor):
        device = torch.utils._device.CURRENT_DEVICE
    if device is not None and torch.device(device).type not in ("cpu", "cuda"):
        return make(data, *args, device=device, **kwargs)
    needs_gradient = kwargs.pop("requires_grad", False)
    with torch._C.DisableTorchFunction():
        found: list[Value] = []
        tensor = make(
            data if isinstance(data, Tensor) else _with_bytes(data, found), *args, **kwargs
        )
        if found:
            blocks.write(tensor, values.merge(found).as_written())
    tensor = _pin(tensor) if pinned else tensor if device is None else tensor.to(device)
    return tensor.requires_grad_() if needs_gradient else tensor


def _new_tensor(
    tensor: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any
) -> Tensor:
    device = tensor.device if device is None else device
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device, **kwargs)


def _new(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _Base.new(tensor, *args).to(kwargs.get("device", tensor.device))


def _to_list(tensor: Tensor) -> Any:
    plain = blocks.innermost(tensor)
    if plain is not tensor or blocks.find_block(tensor) is None:
        return _Base.tolist(tensor)
    value = blocks.read(tensor)
    reads.note("a list", value, is_float(tensor.dtype))
    with mode.turned_off():
        return _Base.tolist(blocks.realize(tensor, value))


def _to_numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if force:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if place_of(tensor) >= 0:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    if blocks.innermost(tensor) is tensor and blocks.find_block(tensor) is not None:
        value = blocks.read(tensor)
        reads.note("an array", value, is_float(tensor.dtype))
        # The array shares the bytes, and may be written to.
        if value.state != HOLLOW or blocks.extent(tensor) <= MOST_MADE_UP:
            with mode.turned_off():
                if value.fill == 0 and value.state != WRITTEN and blocks.extent(tensor) > LARGE:
                    blocks.write(tensor, value.as_written())
                blocks.fill_in(tensor)
    return _Base.numpy(tensor)


def _format_contents(describe: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if blocks.innermost(tensor) is tensor and blocks.find_block(tensor) is not None:
        value = blocks.read(tensor)
        reads.note("text", value)
        with mode.turned_off():
            if tensor.numel() <= LARGE:
                tensor = blocks.realize(tensor, value)
            tensor = (
                tensor.detach().clone()
                if tensor.numel() <= LARGE
                else torch.zeros(()).expand(tensor.shape)
            )
    return describe(tensor, *args, **kwargs)


class _LegacyType(type):
    """torch.cuda.FloatTensor and the like."""

    dtype: torch.dtype

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype is cls.dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> Tensor:
        return getattr(torch, cls.__name__)(*args).to(device)


def _set_default_type(set_type: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    set_type(name.replace(".cuda", ""))
    torch.set_default_device("cuda" if "cuda" in name else None)


def _make_wrapper(make: Any, *args: Any, **kwargs: Any) -> Any:
    """Its place is that of the tensor within, if it has one."""
    if kwargs.get("device") is None or (device := torch.device(kwargs["device"])).type != "cuda":
        return make(*args, **kwargs)
    wrapper = make(*args, **kwargs | {"device": _CPU})
    vars(wrapper)["_ppc_place"] = places.current if device.index is None else device.index
    return wrapper


def _group_by_device(group: Any, lists: Any, with_indices: bool = False) -> Any:
    groups: dict[Any, Any] = {}
    for (_, dtype), (members, indices) in group(lists, True).items():
        for k, index in enumerate(indices):
            own = groups.setdefault((members[0][k].device, dtype), ([[] for _ in members], []))
            for part, whole in zip(own[0], members, strict=True):
                part += whole[k : k + 1]
            own[1].extend([index] if with_indices else [])
    return groups


def install() -> None:
    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda tensor: place_of(tensor) >= 0)
    Tensor.is_cpu = property(lambda tensor: _device(tensor).type == "cpu")
    Tensor.get_device = lambda tensor: max(HOST, place_of(tensor))
    Tensor.to, Tensor.cuda, Tensor.type = _to, _to_cuda, _type
    Tensor.cpu = lambda tensor, memory_format=None: _move(tensor, _CPU, None, False, memory_format)
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor.pin_memory, Tensor.is_pinned = _pin, _is_pinned
    Tensor.record_stream = lambda tensor, stream: None
    Tensor.new_tensor, Tensor.new = _new_tensor, _new
    Tensor.tolist, Tensor.numpy = _to_list, _to_numpy
    wrap(torch._tensor_str, "_tensor_str", _format_contents)
    Tensor._make_wrapper_subclass = staticmethod(
        functools.partial(_make_wrapper, _Base._make_wrapper_subclass)
    )
    torch.utils._device._device_constructors()  # It remembers the functions as they are now.
    for name in ("tensor", "as_tensor", "asarray"):
        wrap(torch, name, _from_data)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    wrap(torch._C, "_set_default_tensor_type", _set_default_type)
    for kind, dtype in _KINDS.items():
        members = {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, kind + "Tensor", _LegacyType(kind + "Tensor", (), members))
