from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ppc._base.errors import Diagnostic
from ppc._cluster.distributed import Rendezvous
from ppc._train.runner import Runner

def render(diagnostics: Iterable[Diagnostic], /) -> str: ...
def closest(word: str, candidates: Sequence[str], /) -> str: ...
def schedule_names() -> list[str]: ...
def save_model(json: str, path: str, /) -> None: ...
def compile(json: str, name: str, effort: int, /) -> Plan: ...
def load_plan(path: str, /) -> Plan: ...
def without_padding(tensors: Iterable[Tensor], rows: int, real_rows: int, /) -> list[Tensor]: ...
def count_tokens(labels: Tensor, ignored: int, /) -> float: ...
def stray_leaves(outputs: Iterable[Tensor], known: Iterable[Tensor], /) -> list[Tensor]: ...
def backward_input(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor], /
) -> PendingWeightGradients: ...

class Expr:
    kind: str
    operands: list[Expr]

class TensorType:
    name: str
    dtype: str
    shape: list[Expr]
    requires_grad: bool

class Layer:
    inputs: list[TensorType]
    outputs: list[TensorType]
    reads: list[int]
    recompute: bool

class Stage:
    first_layer: int
    layer_count: int
    rank: int

class Sizes:
    world: int
    pipeline: int
    data: int
    micro: int
    eval_micro: int
    accumulation: int

class Feed:
    samples: int
    exact_shares: bool
    drops: bool
    pads: bool
    def rows(self) -> list[tuple[int, int]]: ...

class Symbol:
    name: str
    min: int
    max: int
    typical: int | None
    by_microbatch: bool

class Job:
    symbols: list[Symbol]
    sizes: Sizes
    data: list[TensorType]
    train: Feed
    eval: Feed | None
    def layer_assumptions(self) -> list[str]: ...

class Microbatch:
    padding_rows: int
    def fields(self) -> dict[str, Tensor]: ...

class Plan:
    proved: list[str]
    assumed: list[str]
    warnings: list[Diagnostic]
    job: Job
    def digest(self) -> str: ...
    def model_json(self) -> str: ...
    def stages(self) -> list[Stage]: ...
    def layers(self) -> list[Layer]: ...
    def ties(self) -> list[list[int]]: ...
    def simulate(self) -> tuple[int, float, list[int]]: ...
    def save(self, path: str, /) -> None: ...

class Prover:
    def find(
        self, ranges: Sequence[tuple[str, int, int]], conditions: Sequence[str], /
    ) -> dict[str, int] | None: ...

class PendingWeightGradients:
    def accumulate(self) -> None: ...

class Executor:
    def __init__(
        self,
        plan: Plan,
        rendezvous: Rendezvous,
        make_layer: Callable[[int], Runner],
        options: dict[str, Any],
        /,
    ) -> None: ...
    def close(self) -> None: ...
    def job(self) -> Job: ...
    def cut(self, batch: dict[str, Tensor], training: bool, /) -> list[Microbatch]: ...
    def pad(self, fields: dict[str, Tensor], training: bool, /) -> Microbatch: ...
    def train_step(
        self,
        microbatches: list[Microbatch],
        total_weight: float | None,
        loss_scale: float,
        counts: Sequence[float] = (),
        on_totals: Callable[[list[float]], object] | None = None,
        metrics: Callable[[], Tensor | None] | None = None,
    ) -> float: ...
    def eval_step(self, microbatches: list[Microbatch], /) -> None: ...
    def finish_eval(self, metrics: Callable[[], Tensor | None] | None = None) -> float: ...
    def metrics(self) -> list[float]: ...
    def clip(self, max_norm: float, loss_scale: float, /) -> tuple[float, bool]: ...
    def write_trace(self, path: str, /) -> None: ...
    def abandon(self, reason: str, /) -> None: ...
    def position(self) -> tuple[int, int]: ...
