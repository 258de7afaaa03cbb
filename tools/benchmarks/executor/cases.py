"""What both sides of the executor benchmark are asked to run, and what they report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    schedule: str  # a Schedule.Kind
    blocks: tuple[int, ...]  # Linear + ReLU blocks in each stage
    width: int
    rows: int  # in a microbatch
    steps: int  # in a turn
    microbatches: int = 32
    ranks: int = 2
    evaluate: bool = False


@dataclass
class Measurement:
    step_ms: list[float]  # of one turn, on the rank that took longest
    loss: float
    gradient_squares: float
    receive_bytes: int  # on the rank that has most
    heap_growth: int = 0  # from a tenth of the steps to the last, on the rank that has most
