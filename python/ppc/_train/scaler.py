"""Dynamic loss scaling for fp16, with one decision for all ranks."""

import math
from typing import Any

import torch

from ppc._base.errors import bad_input
from ppc._train.pipeline import Pipeline


class GradScaler:
    """Used in place of torch.amp.GradScaler, which would let each rank skip steps of its own.

    loss = pipe.train_step(x, y, loss_scale=scaler.scale)
    scaler.step(pipe, optimizer, max_norm=1.0)
    optimizer.zero_grad()
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (0 < init_scale < math.inf and 0 < backoff_factor < 1 <= growth_factor < math.inf):
            raise bad_input(
                "a setting of the GradScaler is out of range",
                "make init_scale positive, backoff_factor below 1 and growth_factor at least 1",
            )
        self.scale = float(init_scale)
        self._growth_factor = growth_factor
        self._backoff_factor = backoff_factor
        self._growth_interval = growth_interval
        self._good_steps = 0

    def step(
        self, pipe: Pipeline, optimizer: torch.optim.Optimizer, max_norm: float = math.inf
    ) -> bool:
        """Unscales, clips and steps, unless any rank overflowed. Says whether it stepped."""
        if not math.isfinite(pipe.clip_grad_norm_(max_norm)):
            self.scale *= self._backoff_factor
            self._good_steps = 0
            return False
        optimizer.step()
        self._good_steps += 1
        if self._good_steps >= self._growth_interval:
            self.scale *= self._growth_factor
            self._good_steps = 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_steps = state["scale"], state["good_steps"]
