"""Cuts a whole model into layers, with no code for any one family."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ppc._base.errors import Diagnostic, Error, bad_input
from ppc._base.garbage import collecting_rarely
from ppc._base.layers import Piece, refuse_lazy
from ppc._base.modes import in_mode
from ppc._split import hugging_face
from ppc._split.blocks import Blocks, named_blocks
from ppc._split.checking import likeness, may_read_stores, plan_routes
from ppc._split.ownership import find_members
from ppc._split.pieces import FirstPiece, ModelPiece, Modes, Shared, modes_of
from ppc._split.program import Program
from ppc._split.routes import Route, Router
from ppc._split.study import Findings, Study
from ppc._split.tracing import Value


@dataclass
class Split:
    pieces: list[Piece]
    shared: Shared
    study: Study
    findings: dict[bool | None, Findings]  # by the mode; None is the present one
    reading_modes: list[bool | None]  # in which `may_read_stores` holds


def split(
    model: nn.Module, example: Any = None, *, blocks: Blocks | None = None
) -> list[nn.Module]:
    """A model as layers for `ppc.capture`: its embeddings, each block, and its head.

    They share its parameters, under the same names. The first takes what the model takes. The last
    returns what the model returns; for a transformers model, its logits or hidden states.

    Args:
        model: Any module with repeated blocks. It may be on the meta device.
        example: What it is called with: a dict of keywords, a tuple, or one tensor. A model of
            transformers that takes only text needs none.
        blocks: Where to cut: the name of a list of modules, a class, or the modules themselves.
    """
    check_model(model)
    example = hugging_face.default_example(model) if example is None else example
    if example is None:
        raise bad_input(
            f"ppc.split must run a {type(model).__name__} to cut it",
            "pass example=, with what the model is called with",
        )
    program = Program(model)
    program.fit_to(example)
    devices = (each.device for each in model.parameters() if not each.is_meta)
    device = next(devices, torch.device("cpu"))
    autocast = (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    )
    return list(cut(Study(program, (example, None), device, autocast), blocks).pieces)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise bad_input(f"a {type(model).__name__} is not a model", "pass an nn.Module")
    if hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        raise bad_input(
            "the model is compiled as a whole, so it cannot be cut",
            "compile its blocks instead, as in `for block in model.model.layers: block.compile()`",
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise bad_input(
            f"the model is wrapped in {type(model).__name__}",
            "pass model.module; ranks beyond pipeline= become data replicas",
        )
    refuse_lazy(model, "the model")


@collecting_rarely()
def cut(study: Study, blocks: Blocks | None) -> Split:
    """The layers have one type for all modes, which the model's present one decides."""
    model = study.program.model
    usual, found = study.trace(None if blocks is None else named_blocks(model, blocks))
    plan_routes(study, usual)
    router = usual.router
    around = [model, *(x.module for x in router.tracer.calls if router.is_cut(x))]
    present = modes_of(around)
    findings: dict[bool | None, Findings] = {None: usual}
    reading_modes: list[bool | None] = [None] * may_read_stores(study, usual)
    routes: dict[Modes, list[Route] | Diagnostic] = {present: usual.routes}
    for is_training in (True, False):
        with in_mode([study.layer], is_training):
            if (modes := modes_of(around)) == present:
                continue
            try:
                other = study.trace(found)[0]
                _align(other.router, router)
                plan_routes(study, other)
            except Error as error:  # The job may never need that mode.
                routes[modes] = _in_mode(error.diagnostics[0], is_training)
                continue
            reading_modes += [is_training] * may_read_stores(study, other)
            routes[modes] = other.routes
            findings[is_training] = other
    studied = list(findings.values())
    writes_data = any(each.writes_data for each in studied)
    shared = Shared(study.program, around, routes, study.large_fields, writes_data)
    members = find_members(model, [each.router for each in studied])
    pieces = [
        _piece(index, name, members[index], shared, studied)
        for index, name in enumerate(usual.router.cuts.names)
    ]
    return Split(pieces, shared, study, findings, reading_modes)


def _piece(
    index: int, name: str, members: dict[str, nn.Module], shared: Shared, studied: list[Findings]
) -> Piece:
    piece = (ModelPiece if index else FirstPiece)(name, members, shared, index)
    spans = [(each.router, each.router.spans[index], each.routes[index]) for each in studied]
    piece.likeness = tuple(likeness(*each) for each in spans)
    calls = (call for router, span, _ in spans for call in router.own_calls(span))
    piece.recompute = any(each.is_checkpointed for each in calls)
    return piece


def _in_mode(cause: Diagnostic, is_training: bool) -> Diagnostic:
    if is_training:
        remedy = "call model.train() before you split it"
        return replace(cause, message=f"in training mode, {cause.message}", help=remedy)
    return replace(cause, message=f"in eval mode, {cause.message}")


def _align(other: Router, usual: Router) -> None:
    """Puts what crosses each cut in the places that it has in the usual mode."""
    blocks = [[cut.mark for cut in each.cuts.between if cut.is_before] for each in (other, usual)]
    if other.cuts.names != usual.cuts.names or blocks[0] != blocks[1]:
        raise bad_input("the model runs other blocks", "run the same blocks in both modes")
    for index, (span, given) in enumerate(zip(other.spans[:-1], usual.spans, strict=False)):
        left = list(span.outputs)
        placed: list[Value | None] = []
        for wanted in given.outputs:
            found = next((each for each in left if _type_of(each) == _type_of(wanted)), None)
            placed.append(found)
            if found:
                left.remove(found)
            elif wanted and wanted.tensor.dim():
                left.append(wanted)  # Only a scalar, such as a side loss, can be made up.
                break
        if left:
            raise bad_input(
                f"the model passes other tensors on from `{usual.cuts.names[index]}`",
                "compute the same tensors in both modes",
            )
        span.outputs = other.spans[index + 1].inputs = placed
        span.zeros = [each.tensor.dtype for each in given.outputs if each]


def _type_of(value: Value | None) -> Any:
    return value and (value.tensor.shape, value.tensor.dtype)
