"""Cuts a Hugging Face model into layers, without changing or tracing it.

The pieces call the model's own modules, and pass a dict from one to the next. Each block builds
its causal mask from the padding mask in it, which is far smaller to send.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Piece, require_plain
from ppc._cluster.absent import WHOLE_MODEL, is_absent

Passed = dict[str, Any]

# Beside the pieces, so that they neither keep their model alive nor take it into a copy.
_WHOLES: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def split(model: nn.Module) -> list[nn.Module]:
    """The embeddings, each block, and the head of a GPT-2 or Llama. They share its parameters.

    The first layer takes token ids, or `(input_ids, attention_mask)`, or a dict as a tokenizer
    returns it. The last returns the logits, or for a model with no head its hidden states.
    """
    kinds: dict[str, Any] = {each.__name__: each for each in type(model).__mro__}
    name = next((each for each in kinds if each in _FAMILIES), None)
    if name is None or not kinds[name].__module__.startswith("transformers."):
        raise bad_input(
            f"ppc.split does not know how to cut a {type(model).__name__}",
            f"it takes {', '.join(_FAMILIES)}; give ppc.capture other models as a list of layers",
        )
    (embeddings, block, blocks, norm), base, head = _FAMILIES[name]
    remedy = f"split a plain {name}, and add your own layers to the list"
    require_plain(model, kinds[name], remedy)
    inner = model.get_submodule(base.rstrip("."))
    require_plain(inner, type(inner), remedy)
    if getattr(model, "is_gradient_checkpointing", False):
        raise bad_input(
            "the model has gradient checkpointing on, which the plan would not know of",
            "turn it off, and pass recompute=True to ppc.compile",
        )
    count = len(model.get_submodule(base + blocks))
    return [
        embeddings(model, base),
        *(block(f"block{index}", model, f"{base}{blocks}.{index}") for index in range(count)),
        Head("head", model, base + norm, *head),
    ]


class _TransformersPiece(Piece):
    def __init__(self, name: str, whole: nn.Module, *paths: str) -> None:
        super().__init__(name, whole, {path: whole.get_submodule(path) for path in paths})
        self.paths = paths
        self.config = whole.config
        self.model_class = type(whole)
        _WHOLES[self] = weakref.ref(whole)

    def member(self, index: int) -> nn.Module:
        return self.get_submodule(self.paths[index])

    def initialize(self, module: nn.Module) -> None:
        # A model with only its configuration: the real one would keep all ranks' layers alive.
        skeleton = nn.Module.__new__(self.model_class)
        nn.Module.__init__(skeleton)
        skeleton.config = self.config
        skeleton._init_weights(module)

    def causal_mask(self, passed: Passed) -> torch.Tensor | None:
        from transformers.masking_utils import create_causal_mask

        padding, positions = passed.get("attention_mask"), passed.get("position_ids")
        return create_causal_mask(
            config=self.config,
            inputs_embeds=passed["hidden_states"],
            attention_mask=padding,
            past_key_values=None,
            position_ids=positions,
            # To see whether a mask could be skipped, each block would have to wait for the device.
            allow_is_causal_skip=padding is None,
        )


def _positions(input_ids: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    if given is not None:
        return given
    return torch.arange(input_ids.shape[1], device=input_ids.device).unsqueeze(0)


def _passed(hidden_states: torch.Tensor, padding: torch.Tensor | None, **rest: Any) -> Passed:
    mask = padding.bool() if padding is not None and padding.dim() == 2 else padding
    passed = {"hidden_states": hidden_states, "attention_mask": mask, **rest}
    return {name: value for name, value in passed.items() if value is not None}


class Gpt2Embeddings(_TransformersPiece):
    def __init__(self, whole: nn.Module, base: str) -> None:
        super().__init__("embeddings", whole, base + "wte", base + "wpe", base + "drop")

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> Passed:
        tokens, places, dropout = map(self.member, range(3))
        hidden = tokens(input_ids) + places(_positions(input_ids, position_ids))
        if token_type_ids is not None:
            hidden = hidden + tokens(token_type_ids)
        return _passed(dropout(hidden), attention_mask, position_ids=position_ids)


class Gpt2Block(_TransformersPiece):
    def forward(self, passed: Passed) -> Passed:
        hidden = self.member(0)(
            passed["hidden_states"],
            attention_mask=self.causal_mask(passed),
            position_ids=passed.get("position_ids"),
        )
        return {**passed, "hidden_states": hidden}


class LlamaEmbeddings(_TransformersPiece):
    def __init__(self, whole: nn.Module, base: str) -> None:
        super().__init__("embeddings", whole, base + "embed_tokens", base + "rotary_emb")

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> Passed:
        hidden = self.member(0)(input_ids)
        cos, sin = self.member(1)(hidden, _positions(input_ids, position_ids))
        return _passed(hidden, attention_mask, position_ids=position_ids, cos=cos, sin=sin)


class LlamaBlock(_TransformersPiece):
    def forward(self, passed: Passed) -> Passed:
        hidden = self.member(0)(
            passed["hidden_states"],
            attention_mask=self.causal_mask(passed),
            position_ids=passed.get("position_ids"),
            position_embeddings=(passed["cos"], passed["sin"]),
        )
        return {**passed, "hidden_states": hidden}


class Head(_TransformersPiece):
    def forward(self, passed: Passed) -> torch.Tensor:
        members = map(self.member, range(len(self.paths)))
        return functools.reduce(lambda x, member: member(x), members, passed["hidden_states"])


_GPT2 = (Gpt2Embeddings, Gpt2Block, "h", "ln_f")
_LLAMA = (LlamaEmbeddings, LlamaBlock, "layers", "norm")
# The family, the path to the model without its head, and the head.
_FAMILIES: dict[str, tuple[tuple[Any, Any, str, str], str, tuple[str, ...]]] = {
    "GPT2LMHeadModel": (_GPT2, "transformer.", ("lm_head",)),
    "GPT2Model": (_GPT2, "", ()),
    "LlamaForCausalLM": (_LLAMA, "model.", ("lm_head",)),
    "LlamaModel": (_LLAMA, "", ()),
}
