"""Spreads a module's experts over a group, and takes each token to the ranks of its experts."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ppc._base.capturing import capturing, is_capturing
from ppc._base.errors import bad_input
from ppc._cluster import dry_run

_MOST_COPIED = 1 << 27  # elements
FORM = (
    "such a module is called as experts(tokens, indices, weights), with the shapes [T, H], [T, k] "
    "and [T, k], and each of its parameters has the experts on its first axis"
)


def count_experts(module: nn.Module) -> int | None:
    """None unless it has the form that transformers gives its experts."""
    sizes = {each.shape[:1] for each in (*module.parameters(), *module.buffers())}
    try:
        inspect.signature(module.forward).bind(None, None, None)
    except TypeError:
        return None
    is_stacked = any(each.dim() > 2 for each in module.parameters())
    return sizes.pop()[0] if is_stacked and len(sizes) == 1 else None


class ExchangeRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, arriving: Any, leaving: Any, group: Any) -> Tensor:
        context.way_back = leaving, arriving, group
        received = rows.new_empty(sum(arriving), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), arriving, leaving, group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return ExchangeRows.apply(gradient, *context.way_back), None, None, None


class Dispatcher:
    """In place of the module's `forward`, which it calls for this rank's experts alone."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Tensor],
        experts: int,
        group: dist.ProcessGroup,
    ) -> None:
        is_known = type(module).__module__.startswith("transformers.") or dry_run.is_running()
        self._unproved = None if is_known else module
        self._name, self._forward, self._experts, self._group = name, forward, experts, group
        self._local = experts // group.size()

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        tokens, indices, weights = self._read(*arguments, *keywords.values())
        choices = indices.size(1)
        if self._unproved is not None and is_capturing():
            self._check_weighing(self._unproved, tokens, weights)
            self._unproved = None
        order = indices.flatten().argsort(stable=True)
        arriving, leaving, local_indices = self._route(indices)
        rows = ExchangeRows.apply(tokens[order // choices], arriving, leaving, self._group)
        # One more row, so that experts with no tokens get zeros for a gradient, as in one process.
        rows = torch.cat([rows, rows.new_zeros(1, rows.size(1))])
        local_indices = torch.cat([local_indices, local_indices.new_zeros(1)]).unsqueeze(1)
        results = self._forward(rows, local_indices, weights.new_ones(local_indices.shape))[:-1]
        results = ExchangeRows.apply(results, leaving, arriving, self._group)
        results = results[order.argsort()].unflatten(0, (-1, choices))
        return (results * weights.unsqueeze(2)).sum(1).to(tokens.dtype)

    def _read(self, *given: Any) -> tuple[Tensor, Tensor, Tensor]:
        fits = len(given) == 3 and all(isinstance(x, Tensor) and x.dim() == 2 for x in given)
        if not fits or given[1].is_floating_point() or not given[2].is_floating_point():
            raise bad_input(f"the experts of `{self._name}` are called in another way", FORM)
        return given[0], given[1], given[2]

    def _check_weighing(self, module: nn.Module, tokens: Tensor, weights: Tensor) -> None:
        """On made-up values, it must give the weighed sum of its experts, called one at a time."""
        generator, device = torch.Generator().manual_seed(0), tokens.device
        rows, width, choices = 4, int(tokens.size(1)), int(weights.size(1))

        def made_up(shape: Sequence[int], like: Tensor) -> Tensor:
            values = torch.randn(shape, generator=generator, device="cpu")
            return values.to(device, like.dtype)

        def made_up_weight(like: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
            one = change(made_up(like.shape[1:], like)) / like.size(-1) ** 0.5
            return (
                one.expand(like.shape)
                if like.numel() > _MOST_COPIED
                else one.repeat(len(like), *[1] * one.dim())
            )

        slots = [
            (x._parameters, name, each)
            for x in module.modules()
            for name, each in x.named_parameters(recurse=False)
        ]
        modes = {each: vars(each)["training"] for each in module.modules()}

        def error_with(change: Callable[[Tensor], Tensor]) -> float:
            for table, name, each in slots:
                table[name] = made_up_weight(each, change)
            x = change(made_up((rows, width), tokens))
            w = made_up((rows, choices), weights).abs() + 1
            chosen = (torch.arange(choices, device=device) % self._local).repeat(rows, 1)
            together, ones = self._forward(x, chosen, w), w.new_ones(1, 1)
            apart = [
                sum(
                    w[t, k] * self._forward(x[t, None], chosen[t, k].view(1, 1), ones)
                    for k in range(choices)
                )
                for t in range(rows)
            ]
            return float((together - torch.cat(apart)).float().norm() / together.float().norm())

        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            capturing(False),
        ):
            try:
                module.train(False)
                if not math.isfinite(error := error_with(lambda values: values)):
                    error = error_with(Tensor.abs)  # for a root or a logarithm
            finally:
                for table, name, each in slots:
                    table[name] = each
                for each, mode in modes.items():
                    vars(each)["training"] = mode
        if not error <= 0.05:
            raise bad_input(
                f"`{self._name}` does not return the sum of the weights times the experts' results",
                "normalise the weights, or drop tokens, before the call; ppc takes each token to "
                "one expert at a time",
            )

    def _route(self, indices: Tensor) -> tuple[list[int], list[int], Tensor]:
        """The rows from and to each member, and the expert of each row that arrives."""
        size, chosen = self._group.size(), indices.flatten().long()
        sent = chosen.new_zeros(self._experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        received = torch.zeros_like(sent)  # An aborted transfer writes nothing.
        dist.all_to_all_single(received, sent, group=self._group)
        if is_capturing():  # Memory is proved for the worst: all members send everything here.
            most = chosen.numel()
            local = torch.arange(size * most, device=chosen.device) % self._local
            return [most] * size, [most] + [0] * (size - 1), local
        arriving, leaving = torch.stack([received, sent]).view(2, size, -1).sum(2).tolist()
        local = torch.arange(self._experts, device=chosen.device) % self._local
        return arriving, leaving, local.repeat_interleave(received, output_size=sum(arriving))
