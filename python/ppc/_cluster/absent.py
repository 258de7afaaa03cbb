"""Takes the values out of the tensors that other ranks train, so that stale ones cannot be used.

A tensor is changed in place, since optimizers, ties and the modules themselves refer to it. It
keeps its shape and type, frees its memory, and refuses everything that would read it. The meta
device would not do: torch.save writes such tensors, and some operators take them without a word.
"""

import functools
import itertools
import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._cluster.team import is_dense

# The functions that need no values, besides those that get an attribute.
_DESCRIBING = re.compile(
    "__(dir|len|set)__|_has_compatible_shallow_copy_type|dim|element_size|get_device|ndimension"
    "|nelement|numel|size|is_(complex|floating_point|inference)|requires_grad_|register_.*hook"
    "|(empty|full|ones|zeros)_like|new_(empty|full|ones|zeros)"
)
_CONVERTING = ("bfloat16", "cpu", "cuda", "double", "float", "half", "to")
_SETTING_FOR = {"fully_shard": "zero=3", "parallelize_module": "tensor=N and tp_plan="}

STATE_DICT = (
    "call `state = pipe.full_state_dict()` on every rank; on rank 0, pass that to torch.save, "
    "`model.save_pretrained(folder, state_dict=state)` or `model.load_state_dict(state)`"
)
WHOLE_MODEL = f"call `pipe.save_pretrained(folder)` on every rank; or {STATE_DICT}"

_ONLY_FOR_NAMES = ContextVar("only_for_names", default=False)


@dataclass
class History:
    has_trained: bool = False


@dataclass(frozen=True)
class Absence:
    name: str
    rank: int | None  # one that has the values; None if a sharded tensor has taken its place
    history: History  # of the pipeline


class _Absent:
    _absence: Absence
    _own_class: type
    _own_stride: tuple[int, ...]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensor = next(_absent_in((args, kwargs)))
        if name in ("stride", "is_contiguous"):
            like = torch.empty_strided(tensor.shape, tensor._own_stride, device="meta")
            return function(like, *args[1:], **kwargs)
        # A state dict taken as the starting point is still good for this rank's layers. After
        # training it fails at once, before torch.save has opened a file and so emptied it.
        may_copy = _ONLY_FOR_NAMES.get() or not tensor._absence.history.has_trained
        if name in ("detach", "clone") and may_copy:
            copy = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            _empty(copy, tensor._absence)
            return copy
        attribute = getattr(function.__self__, "__name__", "") if name == "__get__" else None
        if attribute == "is_meta":
            return True
        if attribute is None and not _DESCRIBING.fullmatch(name) and name not in _CONVERTING:
            tensor.refuse()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
        if attribute not in (None, "grad") and isinstance(result, torch.Tensor):
            tensor.refuse()
        if name in _CONVERTING and args[0] is tensor and result is not tensor:
            result = result.detach()
            _empty(result, tensor._absence)
        return result

    def refuse(self) -> NoReturn:
        for frame, _ in traceback.walk_stack(None):
            if setting := _SETTING_FOR.get(name := frame.f_code.co_name):
                raise bad_input(
                    f"`{self._absence.name}` was given to {name}, but a ppc.Pipeline has it "
                    "already, and such parameters are not supported",
                    f"leave the model whole, and pass {setting} to ppc.parallelize",
                )
        if self._absence.rank is None:
            raise bad_input(
                f"`{self._absence.name}` has no values: a ppc.Pipeline has sharded it, and put "
                "another tensor in its place",
                "make the optimizer after the pipeline, from pipe.parameters(). If another layer "
                "needs this tensor, register it there too",
            )
        raise bad_input(
            f"`{self._absence.name}` has no values here: a ppc.Pipeline put its layer on rank "
            f"{self._absence.rank}",
            f"for the trained model, {WHOLE_MODEL}. For the untrained one, copy.deepcopy it "
            "before you make the Pipeline. If another layer needs this tensor, register it there "
            "too",
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse()

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.refuse()

    def __repr__(self) -> str:
        return f"<`{self._absence.name}`, whose values are on rank {self._absence.rank}>"


def _absent_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _Absent):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _absent_in(each)


@functools.cache
def _absent_class(kind: type) -> type:
    return type(f"Absent{kind.__name__}", (_Absent, kind), {})


@contextmanager
def only_for_names() -> Iterator[None]:
    """Lets a library take state dicts, as before training. Their values still cannot be used."""
    token = _ONLY_FOR_NAMES.set(True)
    try:
        yield
    finally:
        _ONLY_FOR_NAMES.reset(token)


def is_absent(value: object) -> bool:
    return isinstance(value, _Absent)


def is_replaced(value: object) -> bool:
    return isinstance(value, _Absent) and value._absence.rank is None


def replace(tensor: torch.Tensor, name: str) -> None:
    """For good: no module has it any more."""
    _empty(tensor, Absence(name, None, History(has_trained=True)))


def require_values(tensor: torch.Tensor) -> None:
    if isinstance(tensor, _Absent):
        tensor.refuse()


def saved_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's own that a state dict holds. No load could bring the others back."""
    own = (*module._parameters.items(), *module._buffers.items())
    unsaved = module._non_persistent_buffers_set
    return [(name, each) for name, each in own if each is not None and name not in unsaved]


def remove(module: nn.Module, tensor: torch.Tensor, absence: Absence) -> None:
    """Until `restore`, or a `load_state_dict` that reaches the module."""
    if not is_absent(tensor):
        _empty(tensor, absence)
    vars(module)["_load_from_state_dict"] = functools.partial(_load, module)


def remove_extra_state(module: nn.Module, absence: Absence) -> None:
    """The module's state dict then has a tensor in its place, which cannot be saved."""
    stand_in = torch.empty(0, device="cpu")
    remove(module, stand_in, absence)
    vars(module)["get_extra_state"] = functools.partial(next, itertools.repeat(stand_in))


def lacks_extra_state(module: nn.Module) -> bool:
    return "get_extra_state" in vars(module)


def restore_extra_state(module: nn.Module) -> None:
    vars(module).pop("get_extra_state", None)


def _empty(tensor: torch.Tensor, absence: Absence) -> None:
    tensor.grad = None
    stride = tensor.stride() if tensor.layout == torch.strided else ()
    vars(tensor).update(_absence=absence, _own_class=type(tensor), _own_stride=stride)
    if is_dense(tensor) and not tensor.is_meta:
        # What bypasses Python, as TorchScript does, computes NaN.
        value = math.nan if tensor.is_floating_point() else 0
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.new_full((), value).expand(tensor.shape)
    kind: type = type(tensor)
    tensor.__class__ = _absent_class(kind)


def restore(tensor: torch.Tensor) -> None:
    """Makes it an ordinary tensor again, which the caller must fill."""
    stride = tensor._own_stride
    tensor.__class__ = tensor._own_class
    del tensor._absence, tensor._own_class, tensor._own_stride
    if is_dense(tensor):
        device = "cpu" if tensor.is_meta else tensor.device
        with torch.inference_mode(tensor.is_inference()):
            like = torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device="meta")
            set_storage(tensor, torch.empty_like(like, device=device))


def set_storage(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """In place, so that every module that shares the tensor still does."""
    if not tensor.is_meta:
        tensor.data = values
        return
    values = torch.Tensor._make_subclass(type(tensor), values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def _absences(module: nn.Module) -> dict[torch.Tensor, Absence]:
    return {each: each._absence for _, each in saved_tensors(module) if is_absent(each)}


@contextmanager
def removed_again_on_error(model: nn.Module) -> Iterator[None]:
    tensors = {module: _absences(module) for module in model.modules()}
    others = {each: each.get_extra_state()._absence for each in tensors if lacks_extra_state(each)}
    try:
        yield
    except BaseException:
        for module, absences in tensors.items():
            for tensor, absence in absences.items():
                remove(module, tensor, absence)
        for module, absence in others.items():
            remove_extra_state(module, absence)
        raise


def forget_if_whole(module: nn.Module) -> None:
    if not _absences(module) and not lacks_extra_state(module):
        vars(module).pop("_load_from_state_dict", None)


def _load(module: nn.Module, *arguments: Any, **keywords: Any) -> None:
    """Stands in for the module's `_load_from_state_dict`. What that writes is back."""

    def stamp(tensor: torch.Tensor) -> object:
        is_tracked = is_dense(tensor) and not tensor.is_inference()
        return (tensor.data_ptr(), tensor._version) if is_tracked else object()

    absent = _absences(module)
    for tensor in absent:
        restore(tensor)
    stamps = {tensor: stamp(tensor) for tensor in absent}
    try:
        type(module)._load_from_state_dict(module, *arguments, **keywords)
    finally:
        state, prefix = arguments[:2]
        named = {each for name, each in saved_tensors(module) if prefix + name in state}
        for tensor, absence in absent.items():
            if tensor not in named or stamp(tensor) == stamps[tensor]:
                _empty(tensor, absence)
        if f"{prefix}_extra_state" in state:
            restore_extra_state(module)
        forget_if_whole(module)
