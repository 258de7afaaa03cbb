"""Traces a model on an example, plans its layers, and checks them against the unsplit run."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from ppc._base.errors import Error, Location, bad_input
from ppc._base.layers import Layer, own_frame, split_metrics
from ppc._base.progress import progress
from ppc._fakes.side_losses import Backward
from ppc._fakes.stand_ins import Store
from ppc._split import hollow, hugging_face
from ppc._split.blocks import Finder, starts_of
from ppc._split.cuts import choose_cuts
from ppc._split.interception import from_root, location_of
from ppc._split.placeholders import Kinds
from ppc._split.program import Fields, Program
from ppc._split.quick_fakes import fake, fake_mode
from ppc._split.routes import Route, Router, Span
from ppc._split.running import Run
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


class _Untouchable:
    def __bool__(self) -> NoReturn:
        raise TypeError("this value was left by another run")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    def __hash__(self) -> int:
        return bool(self)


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
        self._layer = Layer(type(model).__name__, model, program.loss_fn)
        self.containers = find_containers(self._layer)
        self._modules = {path: each for path, each in model.named_modules() if has_tensors(each)}
        self.large_fields = {path for path, each in leaves(self._fields) if is_large(each)}

    @contextmanager
    def without_weights(
        self, planted: Sequence[Store] = ()
    ) -> Iterator[tuple[Any, hollow.MadeUpValues]]:
        with (
            hollow.without_weights(
                self.containers, self._layer.modules(), self.device, planted
            ) as stand_ins,
            hollow.hollow_run(self.device, self.autocast) as made_up,
        ):
            yield stand_ins, made_up

    @contextmanager
    def _tracer(self, planted: Sequence[Store] = ()) -> Iterator[tuple[Tracer, Any]]:
        model = self.program.model
        own = set(map(id, (*model.parameters(), *model.buffers())))
        with self.without_weights(planted) as (stand_ins, made_up):
            holders = (each.holder for each in self.containers)
            sources = [each for each in holders if isinstance(each, generators.KINDS[1:])]
            yield Tracer(self._modules, stand_ins, made_up, own, sources), stand_ins

    def _batch(self, tracer: Tracer) -> tuple[Fields, Any]:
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

        return mapped(self.program.as_given(self._fields), field), mapped(
            self._target, data, (None,)
        )

    def _whole(self, fields: Fields, target: Any) -> Any:
        return self.program.finish(self.program.call(fields), target)

    def trace(self, blocks: list[nn.Module] | None) -> tuple[Findings, list[nn.Module]]:
        with self._tracer() as (tracer, stand_ins):
            fields, target = self._batch(tracer)
            with self._blaming_the_example(), tracer.tracing():
                result = from_root(lambda: self._whole(fields, target))
            tensors = [each for _, each in leaves(result) if isinstance(each, torch.Tensor)]
            labels = list(map(tracer.label, tensors))
            values = [found for each in tensors if (found := tracer.value_of(each))]
            loss = self._loss_in(result, tracer)
            self._refuse_side_losses(tensors, stand_ins.tensors, tracer.hooked)
        if hugging_face.keep_collecting_hooks(self.program.model, stand_ins.stores):
            return self.trace(blocks)
        stores = self._beyond_caches(stand_ins.stores)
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

    def _beyond_caches(self, stores: list[Store]) -> list[Store]:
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
        backward = Backward(self._layer)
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
                f"{self._layer.name} fails on the example, which ppc runs with no values for the "
                f"weights: {_cause(error)}",
                "check that plain PyTorch runs this example; the cause above has the traceback. "
                "Code that needs real values can be skipped under `if ppc.is_capturing():`",
                *_place_of(error),
            ) from error

    def plan(self, findings: Findings) -> None:
        """Fills in the routes, once each layer has computed just what the unsplit model does."""
        router = findings.router
        findings.routes = router.routes()
        # Blocks that share nothing but tensors behave alike if they look alike.
        are_apart = not findings.stores and not any(
            call.shares_objects for span in router.spans for call in router.own_calls(span)
        )
        seen = set()
        with (
            self._tracer() as (tracer, stand_ins),
            tracer.tracing(),
            progress("checking the split", len(router.spans)) as report,
        ):
            remembered: dict[Any, Any] = {}
            # From the last, so that none finds what the one before it leaves, or cleans up after it.
            for done, (index, span) in enumerate(reversed(list(enumerate(router.spans)))):
                report(done, "")
                if are_apart and (look := likeness(router, span, findings.routes[index])) in seen:
                    continue
                seen.add(look if are_apart else None)
                if self._fault(findings, index, tracer, remembered):
                    span.opens_hooked = True
                    findings.routes = router.routes()
                    if fault := self._fault(findings, index, tracer, remembered):
                        raise fault
        self._refuse_leftovers(self._beyond_caches(stand_ins.stores), findings.stores)

    def _refuse_leftovers(self, stores: list[Store], of_whole: list[Store]) -> None:
        lasting = {id(each.container.holder) for each in of_whole}
        for store in (each for each in stores if id(each.container.holder) not in lasting):
            name = next(
                (key for key in store.written if isinstance(key, str)), store.container.name
            )
            raise bad_input(
                f"the model cannot be split, since its forward changes `{name}` and puts that back "
                "after later blocks, where a stage does not go on",
                "reset it at the start of forward, or in a `finally:`",
                self._layer.location,
            )

    def may_read_stores(self, findings: Findings) -> bool:
        """False if no layer looks at what an earlier run has left, unless it wrote that itself."""
        if not all(isinstance(each.container.holder, dict) for each in findings.stores):
            return True
        for value in (_Untouchable(), None) if findings.stores else ():
            planted = [Store(x.container, dict.fromkeys(x.written, value)) for x in findings.stores]
            with self._tracer(planted) as (tracer, _), tracer.tracing():
                for index in range(len(findings.routes)):
                    for each in planted:
                        each.container.update(each.written)
                    if self._fault(findings, index, tracer, {}):
                        return True
        return False

    def _fault(
        self, findings: Findings, index: int, tracer: Tracer, remembered: dict[Any, Any]
    ) -> Error | None:
        span = findings.router.spans[index]
        with torch._C.DisableTorchFunction():
            fields, target = self._batch(tracer)
            inputs = [self._as_sent(each, span, tracer) for each in span.inputs]
        kinds = Kinds(self.device, remembered)
        kinds.received.update(id(each) for path, each in leaves(fields) if is_large(each))
        cause: BaseException | None = None
        try:
            run = Run(findings.routes[index], inputs, kinds)
            result = run.perform(lambda: self._whole(fields, target))
        except Exception as error:
            cause = error
        else:
            with torch._C.DisableTorchFunction():
                if _agrees(result, span, findings, tracer):
                    return None
        names = findings.router.cuts.names
        how = "gives other results" if cause is None else f"fails ({_cause(cause)})"
        cut = span.start or span.end
        fault = bad_input(
            f"the model cannot be split, since {[*map('`{}`'.format, names), 'the loss'][index]} "
            f"{how} when the layers before it do not run with it",
            "it depends on a Python value that they leave behind, or on a tensor that they change "
            "in place. Pass that from block to block as a new tensor; or name larger blocks with "
            "blocks=",
            *(_place_of(cause) or ([location_of(cut.event.key)] if cut else [])),
        )
        fault.__cause__ = cause
        return fault

    def _as_sent(self, value: Value | None, span: Span, tracer: Tracer) -> torch.Tensor:
        if value is None:
            return torch.zeros((), device=self.device)
        version = value.at(int(span.low))
        tensor = value.tensor.detach().clone().requires_grad_(version.requires_grad).clone()
        tracer.add_value(tensor, version.label)
        return tensor


def _agrees(result: Any, span: Span, findings: Findings, tracer: Tracer) -> bool:
    if span.end is None:
        tensors = (each for _, each in leaves(result) if isinstance(each, torch.Tensor))
        return list(map(tracer.label, tensors)) == findings.results
    expected = (each.at(span.end.time) if each else None for each in span.outputs)
    return all(
        version is None or (tracer.label(each), each.requires_grad) == version[1:3]
        for each, version in zip(result, expected, strict=True)
    )


def likeness(router: Router, span: Span, route: Route) -> int:
    """Equal for layers that run the same operations on the same types."""
    types = [
        [
            each and (each.tensor.shape, each.tensor.dtype, each.tensor.requires_grad)
            for each in side
        ]
        for side in (span.inputs, span.outputs)
    ]
    passed = [span.inputs.index(each) if each in span.inputs else -1 for each in span.outputs]
    forms = [(each.form, [x.requires_grad for x in each.uses]) for each in router.operations(span)]
    fields = sorted(map(str, route.given_fields)), sorted(map(str, route.sent_fields))
    return hash(repr((types, passed, forms, fields, span.start is None, span.end is None)))


def _cause(error: BaseException) -> str:
    if isinstance(error, Error):
        return error.diagnostics[0].message
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def _place_of(error: BaseException | None) -> list[Location]:
    frame = own_frame(error)
    return [Location(f"`{frame.name}`", frame.filename, frame.lineno or 0)] if frame else []
