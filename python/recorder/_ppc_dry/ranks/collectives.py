"""For each c10d operator: what a member gives, and what it does with all that the members gave."""

from collections.abc import Callable
from typing import Any, NamedTuple

from _ppc_calls import OPERATORS, tensors_in
from torch import Tensor

from _ppc_dry.ranks.parcels import Parcel, deliver, deliver_reduced, pack

Gifts = list[list[Parcel]]  # by member


class Share(NamedTuple):
    gift: list[Parcel]
    take: Callable[[Gifts], None] | None
    # Where members' signatures differ, the verifier is sure to find a fault.
    signature: str


def _types(tensors: list[Tensor]) -> str:
    return " ".join(f"{each.dtype} {each.numel()}" for each in tensors)


def _rows(tensor: Tensor, splits: list[int], members: int) -> list[Tensor]:
    if not splits and tensor.shape[0] % members != 0:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    if splits and (len(splits) != members or sum(splits) != tensor.shape[0]):
        raise RuntimeError("Split sizes doesn't match total dim 0 size, or the group size")
    return list(tensor.split(splits or [tensor.shape[0] // members] * members))


def _require_multiple(whole: Tensor, part: Tensor, members: int) -> None:
    if whole.dtype != part.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != part.numel() * members:
        raise ValueError(
            f"a tensor of {whole.numel()} elements is not world_size ({members}) times one of "
            f"{part.numel()}"
        )


class Member:
    def __init__(self, operator: str, arguments: dict[str, Any], index: int, size: int) -> None:
        self.name, reads, fills = OPERATORS[operator]
        self.arguments = arguments
        self.index = index
        self.size = size
        self.inputs: list[Tensor] = tensors_in(arguments[reads]) if reads else []
        self.outputs: list[Tensor] = tensors_in(arguments[fills]) if fills else []
        self.root: int = arguments.get("root_rank", -1)

    def share(self, reduction: str) -> Share:
        if "root_rank" in self.arguments and not 0 <= self.root < self.size:
            raise ValueError(f"invalid root rank {self.root}, in a group of {self.size}")
        self.reduction = reduction
        kind = self.name.removesuffix("_coalesced").removeprefix("monitored_")
        gift, take, types = getattr(self, "_" + kind)()
        name = "send" if self.name == "recv" else self.name
        return Share(gift, take, f"{name} {self.root} {reduction} {types}")

    def _barrier(self) -> Share:
        return Share([], None, "")

    def _send(self) -> Share:
        return Share([pack(self.inputs[0])], None, _types(self.inputs))

    def _recv(self) -> Share:
        return Share([], lambda gifts: deliver(self.outputs[0], gifts[0]), _types(self.outputs))

    def _broadcast(self) -> Share:
        gift = [pack(self.inputs[0])] if self.index == self.root else []
        return Share(gift, lambda g: deliver(self.inputs[0], g[self.root]), _types(self.inputs))

    def _all_reduce(self) -> Share:
        def take(gifts: Gifts) -> None:
            for k, tensor in enumerate(self.inputs):
                deliver_reduced(tensor, [gift[k] for gift in gifts], self.reduction)

        return Share([pack(each, self.size) for each in self.inputs], take, _types(self.inputs))

    def _reduce(self) -> Share:
        share = self._all_reduce()
        return share if self.index == self.root else share._replace(take=None)

    def _all_gather(self) -> Share:
        def take(gifts: Gifts) -> None:
            parcels = [parcel for gift in gifts for parcel in gift]
            for tensor, parcel in zip(self.outputs, parcels, strict=False):
                deliver(tensor, [parcel])

        return Share([pack(each, self.size) for each in self.inputs], take, "")

    _gather = _all_gather

    def _all_gather_into_tensor(self) -> Share:
        def take(gifts: Gifts) -> None:
            for k, tensor in enumerate(self.outputs):
                deliver(tensor, [gift[k] for gift in gifts])

        for whole, part in zip(self.outputs, self.inputs, strict=True):
            _require_multiple(whole, part, self.size)
        return Share([pack(each, self.size) for each in self.inputs], take, _types(self.inputs))

    def _reduce_scatter(self) -> Share:
        def take(gifts: Gifts) -> None:
            parts = [parcel for gift in gifts for parcel in gift[self.index :][:1]]
            deliver_reduced(self.outputs[0], parts, self.reduction)

        return Share([pack(each, self.size**2) for each in self.inputs], take, "")

    def _reduce_scatter_tensor(self) -> Share:
        def take(gifts: Gifts) -> None:
            for k, tensor in enumerate(self.outputs):
                parts = [self._slice(gift[k], tensor.nbytes) for gift in gifts]
                deliver_reduced(tensor, parts, self.reduction)

        for whole, part in zip(self.inputs, self.outputs, strict=True):
            _require_multiple(whole, part, self.size)
        return Share([pack(each, self.size) for each in self.inputs], take, _types(self.inputs))

    def _slice(self, parcel: Parcel, size: int) -> Parcel:
        value = parcel.value._replace(seed=parcel.value.seed + self.index)
        return Parcel(value, parcel.data and parcel.data[self.index * size :][:size])

    def _scatter(self) -> Share:
        def take(gifts: Gifts) -> None:
            deliver(self.outputs[0], gifts[self.root][self.index :][:1])

        return Share([pack(each, self.size) for each in self.inputs], take, "")

    def _all_to_all(self) -> Share:
        def take(gifts: Gifts) -> None:
            for tensor, gift in zip(self.outputs, gifts, strict=False):
                deliver(tensor, gift[self.index :][:1])

        return Share([pack(each, self.size**2) for each in self.inputs], take, "")

    def _all_to_all_single(self) -> Share:
        self.inputs = _rows(self.inputs[0], self.arguments["input_split_sizes"], self.size)
        self.outputs = _rows(self.outputs[0], self.arguments["output_split_sizes"], self.size)
        return self._all_to_all()
