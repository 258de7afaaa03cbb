"""Stops PyTorch's own `clip_grad_norm_` on one stage, whose norm is not the model's."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.utils import clip_grad

from ppc._base.errors import bad_input

_STAGES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def guard(stage: nn.Module) -> None:
    _install()
    _STAGES.add(stage)


@functools.cache
def _install() -> None:
    """At the step that scales, so that it holds under whatever name the function was imported."""
    scale = clip_grad._clip_grads_with_norm_

    @functools.wraps(scale)
    def checked(parameters: Iterable[nn.Parameter], *arguments: Any, **keywords: Any) -> Any:
        given = set(map(id, parameters))
        for stage in _STAGES:
            trained = {id(each) for each in stage.parameters() if each.grad is not None}
            if trained and trained <= given:
                raise bad_input(
                    "torch.nn.utils.clip_grad_norm_ would clip by the norm of this rank's layers "
                    "alone",
                    "call pipe.clip_grad_norm_(max_norm) on every rank",
                )
        return scale(parameters, *arguments, **keywords)

    clip_grad._clip_grads_with_norm_ = checked
