"""Splits, captures, compiles and starts a model in one call."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ppc._base.errors import Error, bad_input, unknown_name
from ppc._base.executor import load_executor
from ppc._base.garbage import collecting_rarely
from ppc._base.layers import Layer, LossFunction, read_layers
from ppc._base.spreading import Styles
from ppc._base.values import flatten
from ppc._capture.capture import capture, choose_autocast, ready_to_spread
from ppc._choice.choosing import LIMITS
from ppc._choice.layouts import Request
from ppc._cluster import distributed, dry_run
from ppc._model.data import Data, Dim, Dynamic
from ppc._model.model import Model
from ppc._model.plan import prove
from ppc._model.settings import Settings, checked, left_open, needs_hardware, with_cluster
from ppc._pretrained.conversions import widen
from ppc._split import hugging_face
from ppc._split.blocks import Blocks
from ppc._split.pieces import ModelLoss
from ppc._split.program import Program
from ppc._split.split import Split, check_model, cut
from ppc._split.structures import Path, leaves, mapped
from ppc._split.study import Study, is_large
from ppc._spread.cutting import refuse_distributed
from ppc._spread.spread import Spread
from ppc._train.pipeline import Pipeline
from ppc._whole.agreeing import from_first_rank, weakest_device
from ppc._whole.batches import Form, is_number, plain
from ppc._whole.choosing import agreed_plan
from ppc._whole.joining import join_layers
from ppc._whole.pipeline import ModelPipeline
from ppc._whole.rehearsal import LayerFailedError, Rehearsals
from ppc._whole.sampled import capture_sampled
from ppc._whole.sizes import Explorer, Sizes, Tensors
from ppc._whole.spreading import sample_again

_FAR_LIMIT = 1 << 20  # of a size for which nobody states one
_CLUSTER = {"world_size", "nodes", "devices_per_node", "pipeline", "data"}


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


@collecting_rarely()
def parallelize(
    model: nn.Module,
    example: Any,
    *,
    loss_fn: LossFunction | None = None,
    metrics: Callable[[Any, Any], Mapping[Any, Any]] | None = None,
    blocks: Blocks | None = None,
    **options: Any,
) -> Pipeline:
    """A pipeline that trains the model as it is. Every rank makes this call.

    Args:
        model: Any module with repeated blocks. It may be on the meta device.
        example: A batch, as the model is called with it; rank 0's counts. With `loss_fn`, `(x, y)`.
        loss_fn: Takes the model's output and `y`. Default: the loss that the model returns.
        metrics: Takes the model's output and the batch, or `y`, and returns sums or means by name.
        blocks: Where to cut: the name of a list of modules, a class, or the modules themselves.
        options: The keywords of `ppc.capture`, `ppc.compile` and `ppc.Pipeline`. Where a size of
            the layout, `zero` or `recompute` is "auto", `pipe.plan.choice` has what was chosen.
    """
    load_executor()  # If it cannot run, say so before the long work.
    check_model(model)
    refuse_distributed(model, "the model")
    groups = _keywords_of(capture), list(Settings.__annotations__), _keywords_of(Pipeline)
    for name in options.keys() - set().union(*groups):
        raise unknown_name("keyword", name, sorted({"loss_fn", "metrics", "blocks"}.union(*groups)))
    capturing, settings, starting = (
        {name: options[name] for name in group if options.get(name) is not None} for group in groups
    )
    settings = checked(settings)  # type: ignore[arg-type]
    device = distributed.choose_device(options.get("device"), [Layer("", model)])
    capturing["device"] = starting["device"] = device
    autocast = choose_autocast(options.get("autocast"), device)
    given = _read_example(example, loss_fn)
    seconds = starting.get("startup_timeout", 600)
    # Replicas have batches of their own, from which they would make different plans.
    x, y, numbers = from_first_rank(lambda: mapped(given, _to_send), device, seconds)
    if needs_hardware(settings):
        settings["hardware"] = weakest_device(device, seconds)
    if distributed.world_size() is None and not _CLUSTER & (settings.keys() - left_open(settings)):
        settings["world_size"] = 1

    if "pretrained" in starting:
        widen(model)
    y = x if loss_fn is None else y
    program = Program(model, True, loss_fn, metrics, numbers)
    program.fit_to(x)
    # Until the trials have shown which fields have rows, any optional one may be left empty.
    program.omitted_if_empty = _optional(program, x)
    alone = Spread([], None, Styles(), device)
    with alone.running():
        split = cut(Study(program, (x, y), device, autocast), blocks)
        loss = ModelLoss(split.shared, split.findings[None].has_metrics)
        layers = read_layers(split.pieces, loss)
        main = _main_field(program, x)
        rows = len(_tensors(x, "x")[main])
        request = Request.of(settings, rows) if left_open(settings) else None
        if request is None:
            _add_batch_sizes(settings, rows)
        largest = request.fixed["global_batch"] if request and request.chooses_micro else 1
        micro = (request.fixed if request else settings).get("micro", largest)
        sizes = _explore(split, layers, x, y, main, micro)
    proves_memory = bool(LIMITS & settings.keys())

    def read(is_bounded: bool) -> Model:
        with alone.running():
            return _capture(split, layers, (x, y), sizes, dict(capturing), is_bounded, alone)

    # In a dry run all ranks would find the same, and they share one machine's cores.
    reads_once = dry_run.is_running() and proves_memory and "profile" not in capturing
    if request:
        if sizes.attends_over_rows:
            request = replace(request, mixes_rows="the model attends along the first axis")
        elif loss.has_sides:
            request = replace(request, mixes_rows="a router's loss is no mean over the rows")
        plan = agreed_plan(request, read, proves_memory, reads_once, layers, device, seconds)
    else:
        settings = with_cluster(settings)
        if reads_once:
            captured = from_first_rank(lambda: prove(read(True), settings).model, device, seconds)
        else:
            captured = read(proves_memory)
        plan = prove(captured, settings)
    form = Form(x, main, sizes.without_rows, sizes.by_row, sizes.attends_over_rows)
    with alone.running():
        join_layers(split, plan)
    return ModelPipeline(plan, split, loss, form, **starting)


def _read_example(example: Any, loss_fn: Any) -> tuple[Any, Any, frozenset[str]]:
    if loss_fn is not None and not (isinstance(example, tuple | list) and len(example) == 2):
        raise bad_input(
            "there is a loss_fn, but the example is not a pair",
            "pass example=(x, y), where x is what the model takes and y what loss_fn compares with",
        )
    if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
        raise bad_input("loss_fn is not a function", "pass loss_fn(output, y)")
    x, y = example if loss_fn is not None else (example, None)
    numbers = (
        (name for name, each in x.items() if is_number(each)) if isinstance(x, Mapping) else ()
    )
    layout, tensors = flatten((plain(x), y), "the example")
    return *layout.build(tensors), frozenset(numbers)


def _to_send(path: Path, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().to("meta" if is_large(leaf) or leaf.is_meta else "cpu", copy=True)


def _tensors(value: Any, root: str) -> Tensors:
    layout, tensors = flatten(value, f"`{root}`")
    return dict(zip(layout.names(root), tensors, strict=True))


def _optional(program: Program, x: Any) -> frozenset[str]:
    fields = x.items() if isinstance(x, dict) else ()
    names = (name for name, each in fields if isinstance(each, torch.Tensor) and each.dim())
    return frozenset(filter(program.is_optional, names)) - program.numbers


def _main_field(program: Program, x: Any) -> str:
    """The one whose first axis is the rows."""
    tensors = {name: each for name, each in _tensors(x, "x").items() if each.dim() and each.numel()}
    if not tensors:
        raise bad_input("the example has no rows", "give a batch of tensors, with at least one row")
    if (name := f"x.{hugging_face.main_input(program.model) or 'input_ids'}") in tensors:
        return name
    order = [f"x.{each}" for each in program.parameter_names]
    listed = sorted(tensors, key=lambda name: order.index(name) if name in order else len(order))
    return next((name for name in listed if tensors[name].dim() > 1), listed[0])


def _add_batch_sizes(settings: dict[str, Any], rows: int) -> None:
    """What is left open follows from the example, taken as one replica's batch."""
    if "global_batch" not in settings:
        if "micro" not in settings:
            settings["micro"] = -(-rows // settings.get("accumulation", rows))
        settings.setdefault("accumulation", -(-rows // settings["micro"]))


def _as_batch(program: Program, x: Any, y: Any, tensors: Tensors) -> tuple[Any, Any]:
    """In the form of the example."""
    roots = {"x": x} | ({} if program.has_own_loss else {"y": y})
    layouts = {root: flatten(each, root)[0] for root, each in roots.items()}
    values = [each.build(map(tensors.get, each.names(root))) for root, each in layouts.items()]
    return values[0], values[-1]


def _explore(split: Split, layers: list[Layer], x: Any, y: Any, main: str, micro: int) -> Sizes:
    program, layout = split.shared.program, flatten(x, "x")[0]

    def run(tensors: Tensors, counts_work: bool = False) -> Any:
        return rehearsals.run(*_as_batch(program, x, y, tensors), counts_work)

    example = _tensors(x, "x") | ({} if program.has_own_loss else _tensors(y, "y"))
    fields = program.fields_of(layout.build(layout.names("x")))
    optional, numbers, ignored = (
        {name for each in group for _, name in leaves(fields[each])}
        for group in (
            program.omitted_if_empty,
            program.numbers,
            fields.keys() - split.findings[None].router.tracer.touched - program.numbers,
        )
    )
    with split.study.without_weights() as (stand_ins, made_up):
        rehearsals = Rehearsals(layers, split.study.device, stand_ins, made_up)
        try:
            seen = run(example, counts_work=True)
        except LayerFailedError as error:
            raise error.__cause__ or error from None
        rehearsals.refuse_sizes_from_values(x, y, seen)
        sizes = Explorer(example, main, run, optional, ignored, numbers).explore(seen, micro)
    program.omitted_if_empty &= {each.removeprefix("x.") for each in sizes.without_rows}
    return sizes


def _capture(
    split: Split,
    layers: list[Layer],
    example: tuple[Any, Any],
    sizes: Sizes,
    options: dict[str, Any],
    proves_memory: bool,
    alone: Spread,
) -> Model:
    loss, has_own_loss = layers[-1].loss_fn, split.shared.program.has_own_loss
    assert loss
    options.setdefault("name", type(hugging_face.unwrapped(split.shared.program.model)).__name__)
    stated = options.pop("dynamic", None)
    if stated is not None or proves_memory or options.get("profile"):
        dynamic = (
            _dimensions(sizes, is_open=False) if stated is None else _with_roots(stated, example)
        )
        try:
            return capture(
                split.pieces, loss, example, dynamic=_mirrored(dynamic, has_own_loss), **options
            )
        except Error as error:
            if error.code != "undecided" or proves_memory or options.get("profile"):
                raise
    data = Data(example, _mirrored(_dimensions(sizes, is_open=True), has_own_loss))
    model = capture_sampled(split, layers, data, sizes, options["name"])
    styles = Styles(**{name: options[name] for name in vars(Styles()) if name in options})
    as_batch = functools.partial(_as_batch, split.shared.program, *example)
    again = functools.partial(sample_again, split, layers, data, sizes, as_batch)
    return ready_to_spread(model, layers, styles, alone.was_asked, again)


def _dimensions(sizes: Sizes, is_open: bool) -> Dynamic:
    """Where they are not open, the example is the largest batch."""
    point = sizes.point(sizes.samples[0][0])
    dynamic: dict[str, dict[int, Dim]] = {}
    for (field, axis), name in sizes.symbols.items():
        least, size = int(field not in sizes.without_rows), point[name]
        if is_open:
            dim = Dim(name, least, max(_FAR_LIMIT, 16 * size), typical=size)
        elif field in sizes.without_rows and axis:
            continue
        else:
            dim = Dim(name, 2 * least, max(size, 1))
        dynamic.setdefault(field, {})[axis] = dim
    return dynamic


def _with_roots(dynamic: Dynamic, example: tuple[Any, Any]) -> Dynamic:
    """A field of the batch may be named without "x."."""
    keys = example[0] if isinstance(example[0], dict) and isinstance(dynamic, Mapping) else ()
    return (
        {f"x.{name}" if name in keys else name: dynamic[name] for name in dynamic}
        if keys
        else dynamic
    )


def _mirrored(dynamic: Dynamic, has_own_loss: bool) -> Dynamic:
    if not has_own_loss or not isinstance(dynamic, Mapping):
        return dynamic
    of_x = {name: axes for name, axes in dynamic.items() if name[:1] != "y"}
    return of_x | {f"y{name[1:]}": axes for name, axes in of_x.items()}
