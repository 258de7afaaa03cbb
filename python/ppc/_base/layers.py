"""The user's modules as the layers of a model: their names, calls and shared parameters."""

import inspect
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch
from torch import nn

from ppc._base.errors import PACKAGE_FOLDER, Location, bad_input
from ppc._base.values import DTYPE_NAMES, Layout, Values

Layers: TypeAlias = Iterable[nn.Module]
LossFunction: TypeAlias = Callable[[Any, Any], Any]

LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE_FOLDER)


def own_frame(error: BaseException | None) -> traceback.FrameSummary | None:
    """The innermost line of the user's code that an exception went through."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    own = [each for each in frames if not each.filename.startswith((*LIBRARY_FOLDERS, "<"))]
    return own[-1] if own else None


def split_metrics(result: Any) -> tuple[Any, dict[Any, Any]]:
    """What `loss_fn` returned, as its loss and its metrics."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
        return result[0], result[1]
    return result, {}


class Shell(nn.Module):
    """A module's own parameters and buffers, without its children, which other layers hold."""

    owner: nn.Module

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        object.__setattr__(self, "owner", owner)
        _share_tensors(self, owner)


def _share_tensors(module: nn.Module, source: nn.Module) -> None:
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(source)[table]


def unshelled(module: nn.Module) -> nn.Module:
    return module.owner if isinstance(module, Shell) else module


def attach(root: nn.Module, path: str, member: nn.Module | nn.Parameter) -> None:
    """Registers a module or parameter under a dotted name, with empty modules on the way."""
    names = path.split(".") if path else []
    last = "" if isinstance(member, Shell) else names.pop()
    for name in names:
        root = root._modules.setdefault(name, nn.Module())
    if isinstance(member, Shell):
        _share_tensors(root, member)
    else:
        (root._modules if isinstance(member, nn.Module) else root._parameters)[last] = member


class Piece(nn.Module):
    """A layer that `ppc.split` cut from the model `whole`. Its members keep their names there.

    Two pieces with the same `likeness` run the same code around their members.
    """

    whole: nn.Module

    def __init__(self, name: str, whole: nn.Module, members: dict[str, nn.Module]) -> None:
        super().__init__()
        object.__setattr__(
            self, "whole", whole
        )  # No submodule, or its parameters would be this layer's.
        self.name = name
        self.members = members
        self.likeness: Hashable = None
        self.recompute = False  # The model had gradient checkpointing on here.
        self.training = whole.training
        for path, member in members.items():
            attach(self, path, member)

    def train(self, mode: bool = True) -> Self:
        """The code around its members asks the whole model for the mode."""
        self.whole.train(mode)
        super().train(mode)
        return self

    def initialize(self, module: nn.Module) -> None:
        """Gives values to the tensors of one submodule that was on the meta device."""
        raise NotImplementedError


class OwnLoss(nn.Module):
    """The `loss_fn` that `ppc.parallelize` cuts from the end of a model.

    A router's auxiliary loss is no mean over anything. With `keeps_sides_apart`, a
    call returns the main loss alone, to be read, and the whole as its attribute `with_sides`.

    With `skips_data`, a call on fake tensors takes the example's way up to the loss.
    """

    def __init__(self, loss_fn: LossFunction | None) -> None:
        super().__init__()
        self.loss_fn: Any
        self.has_sides = self.keeps_sides_apart = self.skips_data = False
        self.outputs: Values | None = None  # what the last layer gives it, if that is known
        object.__setattr__(self, "loss_fn", loss_fn)
        if isinstance(loss_fn, nn.Module):  # Its tensors keep their names.
            _share_tensors(self, loss_fn)
            object.__setattr__(self, "_modules", loss_fn._modules)

    def model_output(self, output: Any, target: Any) -> Any:
        """What the unsplit model would have returned, less what other stages keep."""
        raise NotImplementedError


@dataclass(frozen=True)
class Layer:
    """The last layer includes the loss, so that no stage ends before it and sends the logits."""

    name: str
    module: nn.Module
    loss_fn: LossFunction | None = None

    @property
    def members(self) -> dict[str, nn.Module]:
        """By their names in the unsplit model."""
        if isinstance(self.module, Piece):
            members = dict(self.module.members)
        else:
            members = {self.name: self.module}
        if isinstance(self.loss_fn, nn.Module):
            members["loss_fn"] = self.loss_fn
        return members

    def modules(self) -> list[nn.Module]:
        roots = [self.module, *self.members.values()]
        return list(dict.fromkeys(module for root in roots for module in root.modules()))

    @property
    def around(self) -> list[nn.Module]:
        """The modules whose code it runs, though it holds no more than a part of them."""
        found = [self.module.whole] if isinstance(self.module, Piece) else []
        found += [self.loss_fn.loss_fn] if isinstance(self.loss_fn, OwnLoss) else []
        return [each for each in found if isinstance(each, nn.Module)]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """A parameter comes once for each of its names."""
        for path, member in self.members.items():
            yield from member.named_parameters(path, remove_duplicate=False)

    def parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(parameter for _, parameter in self.named_parameters()))

    def buffers(self) -> list[torch.Tensor]:
        found = (each for module in self.modules() for each in module.buffers(recurse=False))
        return list(dict.fromkeys(found))

    @property
    def title(self) -> str:
        return f"layer `{self.name}`" + (" with the loss" if self.loss_fn else "")

    @property
    def location(self) -> Location:
        label = f"layer `{self.name}` ({type(self.module).__name__})"
        code = getattr(inspect.unwrap(self.module.forward), "__code__", None)
        return Location(label, code.co_filename, code.co_firstlineno) if code else Location(label)

    def location_of(self, error: BaseException | None) -> Location:
        frame, place = own_frame(error), self.location
        return Location(place.label, frame.filename, frame.lineno or 0) if frame else place

    def ways_to_call(self, layout: Layout) -> list[bool]:
        """Whether to unpack a tuple or dict into arguments, the likelier answer first."""
        are_keywords = layout.kind is dict and all(isinstance(key, str) for key in layout.keys)
        if not layout.is_sequence and not are_keywords:
            return [False]
        arguments = layout.keys if layout.is_sequence else ()
        keywords = {} if layout.is_sequence else dict.fromkeys(layout.keys)
        return [True] * self.accepts(*arguments, **keywords) + [False] * self.accepts(0) or [True]

    def accepts(self, /, *arguments: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(self.module.forward).bind(*arguments, **keywords)
        except TypeError:
            return False
        except ValueError:
            return True  # A built-in function has no signature to tell.
        return True

    def call(self, value: Any, unpack: bool) -> Any:
        if not unpack:
            return self.module(value)
        return self.module(**value) if isinstance(value, dict) else self.module(*value)


def require_plain(whole: nn.Module, kind: Any, remedy: str) -> None:
    """The pipeline calls the parts of a model, and never the model itself."""
    overrides = type(whole).forward is not kind.forward or "forward" in vars(whole)
    hooks = (whole._forward_pre_hooks, whole._forward_hooks)
    if overrides or any((*hooks, whole._backward_pre_hooks, whole._backward_hooks)):
        raise bad_input(
            f"{type(whole).__name__} has {'a forward' if overrides else 'hooks'} of its own, "
            "which the layers would leave out",
            remedy,
        )


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def refuse_lazy(module: nn.Module, title: str) -> None:
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise bad_input(
            f"{title} is lazy, and its sizes are not known yet",
            "run the model once on a batch, or give the sizes",
        )


def read_layers(layers: Layers, loss_fn: LossFunction) -> list[Layer]:
    if isinstance(layers, nn.Sequential | nn.ModuleList):
        require_plain(
            layers,
            nn.Sequential if isinstance(layers, nn.Sequential) else nn.ModuleList,
            "move that code into a layer; or if it only chains them, pass list(layers)",
        )
        named = list(layers._modules.items())  # named_children would skip a module's second use
    elif isinstance(layers, Iterable):
        named = [(str(index), module) for index, module in enumerate(layers)]
    else:
        raise bad_input(
            f"a {type(layers).__name__} is not a list of layers",
            "pass a list of nn.Module or an nn.Sequential; ppc.parallelize takes a whole model",
        )
    if not named or not callable(loss_fn) or isinstance(loss_fn, type):
        raise bad_input(
            "loss_fn is not a function" if named else "there are no layers",
            "pass the layers, and then loss_fn(output, y)",
        )
    for name, module in named:
        if not isinstance(module, nn.Module):
            raise bad_input(f"layer {name} is a {type(module).__name__}", "make it an nn.Module")
        refuse_lazy(module, f"layer {name}")
    return [
        Layer(
            module.name if isinstance(module, Piece) else name,
            module,
            loss_fn if index + 1 == len(named) else None,
        )
        for index, (name, module) in enumerate(named)
    ]


def shared_parameters(layers: list[Layer]) -> list[tuple[nn.Parameter, tuple[int, ...]]]:
    """Each parameter that several layers hold, with their indices. A frozen one starts equal."""
    holders: dict[nn.Parameter, list[int]] = {}
    for index, layer in enumerate(layers):
        for parameter in layer.parameters():
            holders.setdefault(parameter, []).append(index)
    return [
        (parameter, tuple(indices))
        for parameter, indices in holders.items()
        if len(indices) > 1 and (parameter.requires_grad or parameter.dtype in DTYPE_NAMES)
    ]
