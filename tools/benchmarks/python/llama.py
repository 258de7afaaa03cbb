"""The Llama that the benchmarks train: as transformers has it, and cut by hand for PyTorch."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, block: nn.Module, rotation: Any) -> None:
        super().__init__()
        self.block = block
        self.rotation = rotation

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.block(hidden, position_embeddings=self.rotation)


@dataclass(frozen=True)
class Llama:
    blocks: int
    width: int
    heads: int
    vocabulary: int
    tokens: int
    microbatches: int  # of one row
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return (
            f"a Llama of {self.blocks} blocks of width {self.width} in "
            f"{str(self.dtype).removeprefix('torch.')}, "
            f"with {self.microbatches} microbatches of {self.tokens} tokens"
        )

    def model(self, device: torch.device) -> Any:
        """Every call gives the same weights."""
        config = transformers.LlamaConfig(
            num_hidden_layers=self.blocks,
            hidden_size=self.width,
            intermediate_size=self.width * 43 // 16,
            num_attention_heads=self.heads,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.tokens,
            use_cache=False,
        )
        torch.manual_seed(0)
        with device:
            return transformers.LlamaForCausalLM(config).to(self.dtype)

    def ids(self, device: torch.device) -> torch.Tensor:
        torch.manual_seed(1)
        return torch.randint(self.vocabulary, (self.microbatches, self.tokens)).to(device)

    def layers_per_stage(self, schedule: str) -> list[int]:
        """On two ranks. The embeddings and the head are layers too."""
        if schedule == "one_f_one_b":
            return [self.blocks // 2 + 1] * 2
        quarter = self.blocks // 4
        return [quarter + 1, quarter, quarter, quarter + 1]

    def cut_by_hand(self, whole: Any) -> list[nn.Module]:
        """It does the least that it can: no mask is built, and the rotations are computed once."""
        inner = whole.model
        positions = torch.arange(self.tokens, device=whole.device)[None]
        rotation = inner.rotary_emb(positions.to(self.dtype), positions)
        blocks = [_Block(block, rotation) for block in inner.layers]
        return [inner.embed_tokens, *blocks, nn.Sequential(inner.norm, whole.lm_head)]

    def loss_fn(self, whole: Any) -> Any:
        return partial(whole.loss_function, vocab_size=self.vocabulary)
