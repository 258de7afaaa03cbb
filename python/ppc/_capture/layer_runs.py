"""Runs a layer on fake tensors amid what other layers left, and notes what it gives and leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_flatten_with_path

from ppc._base.errors import Error
from ppc._base.expressions import Point
from ppc._base.layers import split_metrics
from ppc._base.values import flatten
from ppc._fakes import isolation
from ppc._fakes.fake_ops import LikeReal
from ppc._fakes.fake_run import Call, FakeRun, Path, faking, is_fault
from ppc._fakes.guesses import Heard, Way
from ppc._fakes.labels import Labels, Mark, Probe, storage_of
from ppc._fakes.side_losses import Backward
from ppc._fakes.stand_ins import StandIns, Store, attributes_of
from ppc._state.containers import MEMOIZED, Container, Slot
from ppc._state.objects import ABSENT, map_members, members
from ppc._state.unsettled import ASK, settled, unsettled

USUAL = Probe(False, 0.625)


@dataclass(frozen=True, eq=False)
class SideEffect:
    """A write to a container's entry, a tensor, or an attribute of the output with that index."""

    writer: str
    target: Container | torch.Tensor | int
    key: Any
    value: Any  # with a Mark for each fake tensor
    before: Any = ABSENT
    is_unchanged: bool = False

    @property
    def slot(self) -> Slot:
        if isinstance(self.target, Container):
            return self.target.slot(self.key)
        if isinstance(self.target, torch.Tensor):
            return storage_of(self.target), None
        return self.target, self.key

    @property
    def name(self) -> str:
        if isinstance(self.target, int):
            return f"the attribute `{self.key}` of a tensor"
        if isinstance(self.target, Container) and not isinstance(self.key, str):
            return f"`{self.target.name}`"
        return f"`{self.key}`" if self.key else "a tensor"

    @property
    def has_data(self) -> bool:
        """Whether a tensor in it depends on an input, a weight or chance."""
        return any(isinstance(each, Mark) and not each.constant for each in members([self.value]))


@dataclass(frozen=True)
class Scene:
    """All that a run depends on, other than the layer."""

    point: Point
    way: Way = field(default_factory=Way)
    numbers: Sequence[SideEffect] = ()  # will have other values in later steps
    planted: Sequence[SideEffect] = ()
    probe: Probe = USUAL
    restored: Sequence[Container] = ()  # are put back whole
    microbatches: int = 1
    watch: bool = True  # as for `standing_in`


@dataclass
class Outcome:
    results: dict[Any, int] = field(default_factory=dict)  # labels of outputs and gradients
    side_effects: list[SideEffect] = field(default_factory=list)
    passed: dict[int, int] = field(default_factory=dict)  # for an output that is an input, which
    side_loss: Error | None = None
    error: BaseException | None = None
    kernel_failed: bool = False  # on the layer's input
    heard: Heard = field(default_factory=Heard)
    probed: bool = False
    filled_cache: bool = False


def run_amid(call: Call, scene: Scene) -> Outcome:
    return _LayerRun(call, scene).perform()


class _LayerRun(FakeRun):
    def __init__(self, call: Call, scene: Scene) -> None:
        super().__init__(call, scene.point, symbolic=False)
        self._scene = scene
        self._outcome = Outcome()

    def perform(self) -> Outcome:
        """Code that raises after a question about the data is a check, which good data passes."""
        with faking():
            while True:
                path = self._go(self._scene.way)
                if not path.error or is_fault(path) or not self._guesser.avoid_last_answer():
                    return replace(self._outcome, heard=self._guesser.heard)

    def _attempt(self) -> Path:
        call, scene = self._call, self._scene
        ASK.set(self._guesser.answer)
        outcome = self._outcome = Outcome()
        changed = {x.slot[0]: 1 for x in scene.planted if isinstance(x.target, torch.Tensor)}
        labels = self._labels = Labels(call.layer.name, changed, scene.probe, self._guesser)
        like_real = LikeReal(
            self._guesser, partial(isolation.check_operation, call.foreign, self._mode)
        )
        numbers = [replace(each, value=unsettled(each.value)) for each in scene.numbers]
        planted = [Store(container, {}) for container in scene.restored] + [
            Store(each.target, {each.key: self._filled(each.value)})
            for each in (*numbers, *scene.planted)
            if isinstance(each.target, Container)
        ]
        with self._standing_in(planted, scene.watch) as weights:
            pairs = zip(weights.originals, weights.tensors, strict=True)
            storages = [(original, tensor, storage_of(tensor)) for original, tensor in pairs]
            for original, tensor, _ in storages:
                labels.add_stand_in(tensor, original)
            try:
                with self._mode:
                    for microbatch in range(scene.microbatches):
                        self._run(microbatch, like_real, weights)
            except (Exception, SystemExit, isolation.Intrusion) as error:
                outcome.error, outcome.kernel_failed = error, error is labels.failure
        for original, tensor, storage in storages:
            if storage_of(tensor) != storage:  # as after `buffer.data = value`
                labels.written[storage_of(original)] = original
        outcome.probed = labels.probed
        self._read_side_effects(weights)
        raised = outcome.error if isinstance(outcome.error, Exception) else None
        return Path(self._point, (), error=raised, from_kernel=raised is like_real.failure)

    def _run(self, microbatch: int, like_real: LikeReal, weights: StandIns) -> None:
        call, labels, outcome = self._call, self._labels, self._outcome
        leaves = [self._fake(each) for each in (*call.inputs.types, *call.target.types)]
        given = [each.clone() for each in leaves]
        for index, tensor in enumerate(given):
            labels.add_input(tensor, microbatch * len(given) + index)
        for each in self._scene.planted:
            if isinstance(each.target, int) and each.value is not ABSENT:
                vars(given[each.target])[each.key] = self._filled(each.value)
        count = len(call.inputs.types)
        with like_real, labels:
            result = call.run_with_metrics(given[:count], given[count:])
        tensors = self._read_result(microbatch, result, given[:count])
        trained = [x for x in leaves + weights.tensors if x.requires_grad and type(x) is FakeTensor]
        backward = Backward(call.layer)
        with like_real, labels:
            backward.run(tensors, trained, labels.any_hooked())
        outcome.side_loss = outcome.side_loss or backward.fault
        for index, tensor in enumerate(trained):
            if tensor.grad is not None:
                outcome.results[microbatch, "gradient", index] = labels.of(tensor.grad)
                tensor.grad = None

    def _read_result(self, microbatch: int, result: Any, inputs: list[Any]) -> list[torch.Tensor]:
        layer, outcome = self._call.layer, self._outcome
        output, metrics = split_metrics(result) if layer.loss_fn else (result, {})
        layout, tensors = flatten(output, "the output")
        outcome.results[microbatch, "layout"] = hash(repr(layout))
        for path, value in tree_flatten_with_path((tensors, metrics))[0]:
            outcome.results[microbatch, str(path)] = self._labels.of(value)
        positions = {id(each): index for index, each in enumerate(inputs)}
        for index, tensor in enumerate(tensors):
            if id(tensor) in positions:
                outcome.passed[index] = positions[id(tensor)]
            for name, value in attributes_of(tensor).items():
                outcome.side_effects.append(
                    SideEffect(layer.name, index, name, self._marked(value))
                )
        return tensors

    def _read_side_effects(self, weights: StandIns) -> None:
        writer, outcome = self._call.layer.name, self._outcome
        for store in weights.stores:
            if store.container.is_opaque:
                outcome.filled_cache |= isinstance(store.container.holder, MEMOIZED)
                continue
            for key, value in store.written.items():
                before = store.before[key]
                if value is not weights.by_original.get(id(before)):  # as after `buffer += 1`
                    entry = key, self._marked(value), before, key in store.unchanged
                    outcome.side_effects.append(SideEffect(writer, store.container, *entry))
        names = {container.identity: container.name for container in self._call.containers()}
        for tensor in self._labels.written.values():
            outcome.side_effects.append(SideEffect(writer, tensor, names.get(id(tensor)), None))

    def _marked(self, value: Any) -> Any:
        def mark(each: Any) -> Any:
            if isinstance(each, FakeTensor):
                return self._labels.mark(each)
            made_up = {torch.SymFloat: USUAL.number, torch.SymInt: 3, torch.SymBool: True}
            return made_up.get(type(each), settled(each))

        return map_members(value, mark)

    def _filled(self, value: Any) -> Any:
        def fill(each: Any) -> Any:
            return self._labels.plant(each, self._call.device) if isinstance(each, Mark) else each

        with self._mode:
            return map_members(value, fill)
