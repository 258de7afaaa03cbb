"""The parts of a plan, as the compiler has read them from its model."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Size:
    text: str
    kind: str  # the name of SymPy's class, where it has one
    operands: list["Size"]

    @classmethod
    def read(cls, record: Any) -> Self:
        return cls(record["text"], record["kind"], list(map(Size.read, record["operands"])))

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class TensorType:
    name: str
    dtype: str
    shape: list[Size]
    requires_grad: bool

    @classmethod
    def read(cls, record: Any) -> Self:
        return cls(**record | {"shape": list(map(Size.read, record["shape"]))})


@dataclass(frozen=True)
class Layer:
    inputs: list[TensorType]
    outputs: list[TensorType]
    reads: list[int]
    recompute: bool

    @classmethod
    def read(cls, record: Any) -> Self:
        inputs, outputs = (list(map(TensorType.read, record[x])) for x in ("inputs", "outputs"))
        return cls(inputs, outputs, record["reads"], record["recompute"])


@dataclass(frozen=True)
class Stage:
    first_layer: int
    layer_count: int
    rank: int


@dataclass(frozen=True)
class Sizes:
    world: int
    pipeline: int
    data: int
    tensor: int
    expert: int
    zero: int
    shard: int
    micro: int
    eval_micro: int
    accumulation: int


@dataclass(frozen=True)
class Feed:
    samples: int
    rows: list[tuple[int, int]]  # the ranges of a microbatch's rows
    exact_shares: bool
    drops: bool
    pads: bool

    @classmethod
    def read(cls, record: Any) -> Self:
        return cls(**record | {"rows": list(map(tuple, record["rows"]))})


@dataclass(frozen=True)
class Symbol:
    name: str
    min: int
    max: int
    typical: int | None
    by_microbatch: bool


@dataclass(frozen=True)
class Job:
    symbols: list[Symbol]
    sizes: Sizes
    data: list[TensorType]
    train: Feed
    eval: Feed | None
    layers_communicate: bool
    layer_assumptions: list[str]

    @classmethod
    def read(cls, record: Any) -> Self:
        return cls(
            [Symbol(**each) for each in record["symbols"]],
            Sizes(**record["sizes"]),
            list(map(TensorType.read, record["data"])),
            Feed.read(record["train"]),
            record["eval"] and Feed.read(record["eval"]),
            record["layers_communicate"],
            record["layer_assumptions"],
        )
