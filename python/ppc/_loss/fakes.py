"""Gives a loss tensors with no data to run on, and leaves it as it was."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor

from ppc._base.capturing import capturing
from ppc._base.expressions import Point, evaluate, symbol
from ppc._base.layers import Layer
from ppc._base.values import Values
from ppc._fakes.kernel_gaps import FakeMode
from ppc._fakes.stand_ins import StandIns, Store, standing_in
from ppc._loss.graph import Source
from ppc._loss.graph_builder import Recorder, Script
from ppc._state.reach import find_containers


@dataclass(frozen=True)
class Setting:
    """All that decides how the layers and the loss run, other than the rows."""

    layers: Sequence[Layer]
    unpack: Sequence[bool]
    x: Values
    y: Values
    last_inputs: Values
    loss_dtype: torch.dtype
    dims: Point  # a value of each that the plan allows
    micro: int
    eval_micro: int
    batch: int  # the rows of a whole step, over all replicas
    replicas: int
    device: torch.device
    autocast: torch.dtype | None


class Fakes:
    """Tensors with no data, for some number of rows and symbolic values of the other sizes."""

    def __init__(self, setting: Setting, rows: int, script: Script) -> None:
        from torch._dynamo.source import ConstantSource  # slow to import
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        shapes = script.shape_environment()
        self._setting = setting
        self._mode = FakeMode(shape_env=shapes, allow_non_fake_inputs=True)
        self._sizes: dict[str, Any] = {**setting.dims, "b": rows}
        self._originals: dict[int, torch.Tensor] = {}
        dims = {}
        for name, value in setting.dims.items():
            if value > 1:
                theirs = shapes.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
                self._sizes[name] = shapes.create_symintnode(theirs, hint=value)
                dims[theirs] = symbol(name)
        self.recorder = Recorder(dims, self._outside, script)
        loss_fn = setting.layers[-1].loss_fn
        self._holders = {
            id(value): (holder, name)
            for module in (loss_fn.modules() if isinstance(loss_fn, nn.Module) else ())
            for holder in (vars(module), module._buffers)
            for name, value in holder.items()
        }

    @contextmanager
    def running(self, all_layers: bool, planted: Sequence[Store] = ()) -> Iterator[StandIns]:
        setting, logger = self._setting, logging.getLogger("torch._subclasses.fake_tensor")
        layers = setting.layers if all_layers else setting.layers[-1:]
        containers = {id(each.holder): each for layer in layers for each in find_containers(layer)}
        disabled, logger.disabled = logger.disabled, True
        try:
            with (
                capturing(),
                warnings.catch_warnings(action="ignore"),
                torch.compiler.set_stance("force_eager"),
                torch.inference_mode(False),
                torch.enable_grad(),
                enable_python_dispatcher(),
                standing_in(list(containers.values()), self._stand_in, planted, True) as stand_ins,
                self._mode,
                torch.autocast(
                    setting.device.type, setting.autocast, setting.autocast is not None, False
                ),
            ):
                yield stand_ins
        finally:
            logger.disabled = disabled

    def _stand_in(self, like: torch.Tensor) -> torch.Tensor:
        device = like.device if like.dim() == 0 and like.is_cpu else self._setting.device
        with self._mode:
            fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        self._originals[id(fake)] = like
        return fake

    def _outside(self, tensor: torch.Tensor) -> tuple[Any, Callable[[], torch.Tensor] | None]:
        original = self._originals.get(id(tensor), tensor)
        if isinstance(original, FakeTensor | nn.Parameter) or original.requires_grad:
            return id(original), None
        if id(original) not in self._holders:
            return id(original), lambda: original
        holder, name = self._holders[id(original)]  # A move to the device replaces a buffer.
        return (id(holder), name), lambda: holder[name]

    def make(self, values: Values, source: Source) -> Any:
        tensors = []
        for each in values.types:
            shape = [evaluate(size, self._sizes) for size in each.sizes]
            tensor = torch.empty(shape, dtype=each.dtype, device=self._setting.device)
            tensors.append(tensor.requires_grad_(each.requires_grad).clone())
            self.recorder.add(tensors[-1], source, each.name, each.requires_grad)
        return values.layout.build(tensors)
