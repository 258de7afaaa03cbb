"""Runs a model on its example with no weights, and finds its blocks and its cuts."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from ppc._base.errors import Error, Location, bad_input
from ppc._base.layers import Layer, own_frame, split_metrics
from ppc._fakes.side_losses import Backward
from ppc._fakes.stand_ins import Store
from ppc._split import hollow, hugging_face
from ppc._split.blocks import Finder, starts_of
from ppc._split.cuts import choose_cuts
from ppc._split.interception import from_root
from ppc._split.program import Fields, Program
from ppc._split.quick_fakes import fake, fake_mode
from ppc._split.routes import Route, Router
from ppc._split.structures import Path, leaves, mapped
from ppc._split.tracing import Tracer, Value, has_tensors
from ppc._state import generators
from ppc._state.containers import MEMOIZED
from ppc._state.reach import find_containers


def is_large(leaf: Any) -> bool:
    """Such a field, like an image, is sent only as far as it is read."""
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dim() > 2


@dataclass
class Findings:
    """Of the model in one mode."""

    router: Router
    routes: list[Route]
    results: list[Any]  # the labels of what the run returned
    stores: list[Store]  # what it left in Python objects
    writes_data: bool
    has_metrics: bool


class Study:
    def __init__(
        self,
        program: Program,
        example: tuple[Any, Any],
        device: torch.device,
        autocast: torch.dtype | None,
    ) -> None:
        self.program, self.device, self.autocast = program, device, autocast
        self._fields, self._target = program.fields_of(example[0]), example[1]
        model = program.model
        hugging_face.remove_gradient_hooks(model)
        self.layer = Layer(type(model).__name__, model, program.loss_fn)
        self.containers = find_containers(self.layer)
        self._modules = {path: each for path, each in model.named_modules() if has_tensors(each)}
        self.large_fields = {path for path, each in leaves(self._fields) if is_large(each)}

    @contextmanager
    def without_weights(
        self, planted: Sequence[Store] = ()
    ) -> Iterator[tuple[Any, hollow.MadeUpValues]]:
        with (
            hollow.without_weights(
                self.containers, self.layer.modules(), self.device, planted
            ) as stand_ins,
            hollow.hollow_run(self.device, self.autocast) as made_up,
        ):
            yield stand_ins, made_up

    @contextmanager
    def tracer(self, planted: Sequence[Store] = ()) -> Iterator[tuple[Tracer, Any]]:
        model = self.program.model
        own = set(map(id, (*model.parameters(), *model.buffers())))
        with self.without_weights(planted) as (stand_ins, made_up):
            holders = (each.holder for each in self.containers)
            sources = [each for each in holders if isinstance(each, generators.KINDS[1:])]
            yield Tracer(self._modules, stand_ins, made_up, own, sources), stand_ins

    def batch(self, tracer: Tracer) -> tuple[Fields, Any]:
        def field(path: Path, leaf: Any) -> Any:
            if path in self.large_fields:
                tensor = fake(leaf.shape, leaf.dtype, self.device)
                tracer.add_value(tensor, hash(path), frozenset(path[:1]))
                return tensor
            return data(path, leaf)

        def data(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                leaf = hollow.with_values(leaf, self.device)
                tracer.add_data(leaf, path[0])
            return leaf

        fields = self.program.as_given(self._fields)
        return mapped(fields, field), mapped(self._target, data, (None,))

    def run_whole(self, fields: Fields, target: Any) -> Any:
        return self.program.finish(self.program.call(fields), target)

    def trace(self, blocks: list[nn.Module] | None) -> tuple[Findings, list[nn.Module]]:
        with self.tracer() as (tracer, stand_ins):
            fields, target = self.batch(tracer)
            with self._blaming_the_example(), tracer.tracing():
                result = from_root(lambda: self.run_whole(fields, target))
            tensors = [each for _, each in leaves(result) if isinstance(each, torch.Tensor)]
            labels = list(map(tracer.label, tensors))
            values = [found for each in tensors if (found := tracer.value_of(each))]
            loss = self._loss_in(result, tracer)
            self._refuse_side_losses(tensors, stand_ins.tensors, tracer.hooked)
        if hugging_face.keep_collecting_hooks(self.program.model, stand_ins.stores):
            return self.trace(blocks)
        stores = self.beyond_caches(stand_ins.stores)
        given = dict(leaves(fields))
        writes_data = any(isinstance(x, torch.Tensor) and x._version for x in given.values())
        model = self.program.model
        if blocks is None:
            blocks = Finder(model, tracer.calls, self._optional_fields(given)).find()
        if not (starts := starts_of(blocks, model, tracer.calls)):
            raise bad_input(
                f"{type(model).__name__} calls no repeated blocks between which it could be cut",
                'name its blocks, as in blocks=["encoder", "decoder"]; or give ppc.capture a list '
                "of layers",
            )
        large = {path: tracer.values[id(given[path])] for path in self.large_fields & given.keys()}
        cuts = choose_cuts(tracer, starts, loss)
        router = Router(tracer, cuts, values, large, self.program.has_own_loss)
        return Findings(router, [], labels, stores, writes_data, isinstance(result, tuple)), blocks

    def beyond_caches(self, stores: list[Store]) -> list[Store]:
        """Python's own: those of `functools`, `copy` and `warnings`."""
        memoized = (each.holder for each in self.containers if isinstance(each.holder, MEMOIZED))
        tables = set(map(id, gc.get_referents(*memoized)))
        return [
            each
            for each in stores
            if not (each.container.is_opaque or id(each.container.holder) in tables)
            if each.written.keys() - {"__slotnames__", "__warningregistry__"}
        ]

    def _optional_fields(self, given: dict[Path, Any]) -> set[Any]:
        """Beside text, that is all that describes pictures or sound."""
        main = self._fields.get(hugging_face.main_input(self.program.model) or "input_ids")
        if not isinstance(main, torch.Tensor) or main.is_floating_point():
            return set()
        return {
            path[0]
            for path, each in given.items()
            if isinstance(each, torch.Tensor) and self.program.is_optional(path[0])
            if each.shape[:2] != main.shape[:2]
        }

    def _loss_in(self, result: Any, tracer: Tracer) -> Value | None:
        if not self.program.computes_loss:
            return None
        loss = split_metrics(result)[0]
        if not isinstance(loss, torch.Tensor) or loss.dim() or not loss.is_floating_point():
            raise bad_input(
                f"the loss is {getattr(loss, 'shape', type(loss).__name__)}, and not one "
                "floating-point scalar tensor",
                "return one number for the batch, or (loss, metrics) with the metrics in a dict",
            )
        if (value := tracer.value_of(loss)) is None:
            raise bad_input("the loss does not depend on the model", "compute it from the output")
        return value

    def _refuse_side_losses(
        self, outputs: list[torch.Tensor], weights: list[torch.Tensor], hooked: bool
    ) -> None:
        backward = Backward(self.layer)
        trained = [each for each in weights if isinstance(each, FakeTensor) and each.requires_grad]
        with fake_mode():
            backward.run(outputs, trained, hooked)
        if backward.fault:
            raise backward.fault

    @contextmanager
    def _blaming_the_example(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise bad_input(
                f"{self.layer.name} fails on the example, which ppc runs with no values for the "
                f"weights: {cause_of(error)}",
                "check that plain PyTorch runs this example; the cause above has the traceback. "
                "Code that needs real values can be skipped under `if ppc.is_capturing():`",
                *place_of(error),
            ) from error


def cause_of(error: BaseException) -> str:
    if isinstance(error, Error):
        return error.diagnostics[0].message
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def place_of(error: BaseException | None) -> list[Location]:
    frame = own_frame(error)
    return [Location(f"`{frame.name}`", frame.filename, frame.lineno or 0)] if frame else []
