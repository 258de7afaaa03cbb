"""Recognizes what from_pretrained left on the meta device, which must never get random values."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._pretrained.catalog import adapter_tensors
from ppc._pretrained.source import Source

_FLAG = (
    "_is_hf_initialized"  # transformers sets it on what it loads, and initializes no such tensor
)


def _came_from_files(module: nn.Module) -> bool:
    return "_weight_conversions" in vars(module)


def once_loaded(whole: nn.Module | None, blank: Set[torch.Tensor]) -> set[torch.Tensor]:
    """Those of the tensors with no values for which from_pretrained had found some."""
    found = {each for each in blank if vars(each).get(_FLAG)}
    for model in filter(_came_from_files, whole.modules() if whole is not None and blank else ()):
        parameters = set(model.parameters()) - adapter_tensors(model.modules())
        if not any(vars(each).get(_FLAG) for each in parameters):  # copy.deepcopy drops the flag.
            found |= blank & parameters
    return found


def name_of(model: nn.Module) -> str | None:
    """What from_pretrained was given, if it made this model."""
    return str(model.name_or_path) if _came_from_files(model) else None


def require_unambiguous(source: Source, weights: Path) -> None:
    """A model does not remember the `subfolder` or `variant` that from_pretrained was given."""
    patterns = ("*/model*.safetensors", "model.*.safetensors")
    if other := next((each for name in patterns for each in weights.parent.glob(name)), None):
        raise bad_input(
            f"the model is on the meta device, and does not tell whether from_pretrained took "
            f"`{weights.name}` or `{other.relative_to(weights.parent)}` of `{source.name}`",
            "name the weights to load, with pretrained=",
        )


@contextmanager
def spared(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Meanwhile, a transformers model's `_init_weights` spends no time on these."""
    flagged = [each for each in tensors if not vars(each).get(_FLAG)]
    for tensor in flagged:
        vars(tensor)[_FLAG] = True
    try:
        yield
    finally:
        forget(flagged)


def forget(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        vars(tensor).pop(_FLAG, None)
