"""Sends a layer's calls on the trainer's own process groups to the plan's, which checks them."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from ppc._spread.groups import PlanGroup

_METHODS = [
    name
    for name, value in vars(PlanGroup).items()
    if callable(value) and hasattr(dist.ProcessGroup, name) and not name.startswith("__")
]
# Gives the group that takes a call, or None outside the passes of layers.
Redirect = Callable[[dist.ProcessGroup], dist.ProcessGroup | None]


@functools.cache
def install(redirect: Redirect, is_in_pass: Callable[[], bool]) -> None:
    for name in _METHODS:
        setattr(dist.ProcessGroup, name, _redirected(name, redirect))

    backend_of = dist.get_backend

    def get_backend(group: dist.ProcessGroup | None = None) -> Any:
        return group.getBackendName() if isinstance(group, PlanGroup) else backend_of(group)

    dist.get_backend = dist.distributed_c10d.get_backend = get_backend

    def resolving(resolve: Any) -> Any:
        def resolved(*arguments: Any, **keywords: Any) -> Any:
            found = resolve(*arguments, **keywords)
            if not isinstance(found, str) or not is_in_pass():
                return redirect(found) or found if isinstance(found, dist.ProcessGroup) else found
            group = redirect(dist.distributed_c10d._resolve_process_group(found))
            return found if group is None else group.group_name

        return resolved

    # PyTorch 2.13 has both, and its collectives use the first.
    name = "_resolve_group" if hasattr(functional, "_resolve_group") else "_resolve_group_name"
    setattr(functional, name, resolving(getattr(functional, name)))
    wrap = functional._maybe_wrap_tensor
    # The result is there already. A tensor that only stands for it could not be sent.
    functional._maybe_wrap_tensor = lambda x: functional.wait_tensor(x) if is_in_pass() else wrap(x)


def _redirected(name: str, redirect: Redirect) -> Callable[..., Any]:
    own = getattr(dist.ProcessGroup, name)

    def call(group: dist.ProcessGroup, /, *arguments: Any, **keywords: Any) -> Any:
        if (other := redirect(group)) is None:
            return own(group, *arguments, **keywords)
        return getattr(other, name)(*arguments, *keywords.values())

    return call
