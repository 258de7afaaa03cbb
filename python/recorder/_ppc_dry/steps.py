"""Follows the calls of the model and the optimizer's steps, and stops after `--steps`."""

import threading
import weakref
from typing import Any

import torch
from _ppc_patches import wrap
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _ppc_dry import hub, progress
from _ppc_dry.hollow import blocks, overflow
from _ppc_dry.hollow.memory import ledger
from _ppc_dry.ranks import world

_LABELLED_STEPS = 3  # By then all state exists. Later only what made a new peak is looked at.


def _label(tensor: Any, kind: str, is_weight: bool = False) -> None:
    if isinstance(tensor, torch.Tensor) and (block := blocks.find_block(tensor)) is not None:
        block.label(kind)
        block.is_weight |= is_weight


class _Steps:
    def __init__(self) -> None:
        self._last = hub.settings()["steps"]
        self._counts: Any = weakref.WeakKeyDictionary()  # of each optimizer
        self._modules: Any = weakref.WeakKeyDictionary()  # the outermost: the step last labelled
        self._model: Any = None  # the first module that was trained
        self._forwards = 0
        self._reported_peak = 0

    def call_module(self, call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return call(module, *args, **kwargs)
        if progress.module_depth == 0 and not progress.in_backward():
            self._enter_outermost(module)
        progress.module_depth += 1
        try:
            return call(module, *args, **kwargs)
        finally:
            progress.module_depth -= 1

    def _enter_outermost(self, module: Any) -> None:
        if type(module).__hash__ is None:
            return
        if self._modules.get(module, -1) < min(progress.steps_done, _LABELLED_STEPS):
            self._modules[module] = progress.steps_done
            self._label_module(module)
        if not torch.is_grad_enabled():
            return
        if self._model is None and any(each.requires_grad for each in module.parameters()):
            self._model = weakref.ref(module)
        if self._model is not None and self._model() is module:
            self._begin_forward()

    def _begin_forward(self) -> None:
        # An overflow may skip steps, so the second pass ends after as many calls as the first.
        setting = hub.settings()["overflow"] or {"forwards": {}}
        most = setting["forwards"].get(str(progress.rank))
        if self._forwards >= most if most else 0 < self._last <= progress.steps_done:
            self._pause()
        self._forwards += 1
        overflow.end_phase(has_stepped=False)
        progress.steps_at_forward, progress.has_run_backward = progress.steps_done, False

    def _pause(self) -> None:
        reply, _ = hub.ask("pause", forwards=self._forwards)
        if reply.get("end"):
            world.recorder.end()
            hub.stop()
        self._last = progress.steps_done + 1

    def backward(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            progress.has_run_backward = True

    @staticmethod
    def _label_module(module: Any) -> None:
        members = list(torch.nn.Module.modules(module))  # Frameworks redefine `buffers`.
        for parameter in (
            p for each in members for p in each._parameters.values() if p is not None
        ):
            _label(parameter, "parameters", is_weight=True)
            _label(getattr(parameter, "ds_tensor", None), "parameters")  # ZeRO-3's shard
            _label(getattr(parameter, "main_grad", parameter.grad), "gradients")
        for buffer in (buffer for each in members for buffer in each._buffers.values()):
            _label(buffer, "parameters", is_weight=True)

    def _label_optimizer(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:  # Those that no module holds are master copies.
                _label(parameter, "optimizer state")
                _label(parameter.grad, "gradients")
                for state in optimizer.state.get(parameter, {}).values():
                    _label(state, "optimizer state")
        for module in list(self._modules):
            self._label_module(module)

    def before_step(self, *_: Any) -> None:
        progress.in_optimizer = True

    def after_step(self, optimizer: Any, *_: Any) -> None:
        progress.in_optimizer = False
        count = self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if count <= _LABELLED_STEPS or ledger.peak > self._reported_peak:
            self._label_optimizer(optimizer)
        if count <= progress.steps_done:
            return
        progress.steps_done = count
        progress.steps_at_forward += self._model is None
        overflow.end_phase(has_stepped=True)
        world.note_step(count)
        if ledger.peak > self._reported_peak:
            self._reported_peak = ledger.peak
            ledger.report()
        hub.tell("step", count=count)
        # For a model that is no module, or whose `forward` is called directly.
        if 0 < self._last < count and not (hub.settings()["overflow"] and self._model):
            self._pause()


def install() -> None:
    steps = _Steps()
    wrap(torch.nn.Module, "_call_impl", steps.call_module)
    wrap(torch.autograd, "_engine_run_backward", steps.backward)
    register_optimizer_step_pre_hook(steps.before_step)
    register_optimizer_step_post_hook(steps.after_step)
