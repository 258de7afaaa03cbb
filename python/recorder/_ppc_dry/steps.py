"""Follows the calls of the model and the optimizer's steps, and stops after `--steps`."""

import threading
import weakref
from typing import Any

import torch
from _ppc_patches import wrap
from _ppc_steps import StepCounter
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _ppc_dry import hub, progress
from _ppc_dry.hollow import labels, memory, overflow
from _ppc_dry.ranks import world

_LABELLED_STEPS = 3  # By then all state exists. Later only what made a new peak is looked at.
_TOLD = object()  # in place of a model whose calls are counted


class _Steps:
    def __init__(self) -> None:
        self._last = hub.settings()["steps"]
        self._counter = StepCounter()
        self._has_run_backward = False  # ever
        self._primed: Any = weakref.WeakSet()  # the optimizers whose first step trained nothing
        self._modules: Any = weakref.WeakKeyDictionary()  # the outermost: the step last labelled
        self._model: Any = None  # the first module that was trained
        self._forwards = 0
        self._forwards_at_step = 0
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
        if type(module).__hash__ is None or self._model is _TOLD:
            return
        self._label(module)
        if not torch.is_grad_enabled():
            return
        if self._model is None and any(each.requires_grad for each in module.parameters()):
            self._model = weakref.ref(module)
        if self._model is not None and self._model() is module:
            self._begin_forward()

    def rely_on_being_told(self) -> None:
        """For a trainer whose modules also run while it plans."""
        self._model = _TOLD

    def begin_step(self, module: Any) -> None:
        self._label(module)
        self._begin_forward()

    def _label(self, module: Any) -> None:
        if self._modules.get(module, -1) < min(progress.steps_done, _LABELLED_STEPS):
            self._modules[module] = progress.steps_done
            labels.label_module(module)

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
            self.note_backward()

    def note_backward(self) -> None:
        progress.has_run_backward = self._has_run_backward = True
        self._counter.note_backward()

    def before_step(self, *_: Any) -> None:
        progress.in_optimizer = True

    def after_step(self, optimizer: Any, *_: Any) -> None:
        progress.in_optimizer = False
        if not self._has_run_backward:  # DeepSpeed and checkpoint loaders step to make its state.
            self._primed.add(optimizer)
        count = self._counter.count(optimizer) - (optimizer in self._primed)
        has_grown = memory.sum_of_peaks() > self._reported_peak
        if count <= _LABELLED_STEPS or has_grown:
            labels.label_optimizer(optimizer)
            for module in list(self._modules):
                labels.label_module(module)
        if count <= progress.steps_done:
            return
        progress.steps_done = count
        progress.steps_at_forward += self._model is None
        overflow.end_phase(has_stepped=True)
        world.recorder.note_step(count)
        if has_grown:
            self._reported_peak = memory.sum_of_peaks()
            memory.report()
        hub.tell("step", count=count, forwards=self._forwards - self._forwards_at_step)
        self._forwards_at_step = self._forwards
        # For a model that is no module, or whose `forward` is called directly.
        if 0 < self._last < count and not (hub.settings()["overflow"] and self._model):
            self._pause()


STEPS = _Steps()


def install() -> None:
    wrap(torch.nn.Module, "_call_impl", STEPS.call_module)
    wrap(torch.autograd, "_engine_run_backward", STEPS.backward)
    register_optimizer_step_pre_hook(STEPS.before_step)
    register_optimizer_step_post_hook(STEPS.after_step)
