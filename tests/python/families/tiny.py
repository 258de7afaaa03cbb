"""Tiny random models of every causal family of transformers, and padded batches for them."""

import re

import torch
import transformers
from families.overrides import OVERRIDES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4
VOCABULARY = 128
MOST_PARAMETERS = 20_000_000
IGNORED = -100

# The families' names for each size. A size of 0 turns a part off, and stays.
SIZES = {
    name: size
    for size, names in [
        (LAYERS, "num_hidden_layers num_layers n_layer n_layers num_blocks"),
        (LAYERS, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
        (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
        (32, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim embedding_size"),
        (32, "word_embed_proj_dim attention_hidden_size lru_width"),
        (2, "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
        (2, "encoder_attention_heads decoder_attention_heads"),
        (2, "num_encoder_attention_heads num_decoder_attention_heads"),
        (2, "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads"),
        (16, "head_dim global_head_dim v_head_dim d_head kv_channels index_head_dim"),
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head"),
        (16, "swa_head_dim dim_head attention_head_size mamba_head_dim"),
        (2, "swa_num_attention_heads swa_num_key_value_heads mamba_dt_rank time_step_rank"),
        (16, "kv_lora_rank q_lora_rank hidden_size_per_layer_input qk_head_dim"),
        (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank"),
        (8, "state_size mamba_d_state ssm_state_size"),
        (48, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size"),
        (48, "feed_forward_size"),
        (48, "ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner d_ff dff dim_ff"),
        (16, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
        (16, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k"),
        (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
        (4, "mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size"),
        (6, "sliding_window sliding_window_size attention_chunk_size"),  # Shorter than the rows.
        (1, "depth"),  # of a vision tower
    ]
    for name in names.split()
}
# Some configs have no default for these, and derive no value either.
REQUIRED = {"num_key_value_heads", "head_dim", "n_routed_experts", "num_experts_per_tok"}
RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_rate|jitter|noise")
SPECIAL_TOKEN = re.compile(r"token_(id|index)$|^(bos|eos|pad|unk|mask)_index$")


def each_kind(per_layer):
    """A list with an entry for each layer, cut down so that every kind of entry stays."""
    kinds = [each for i, each in enumerate(per_layer) if each not in per_layer[:i]]
    return [kinds[i % len(kinds)] for i in range(LAYERS)]


def shrink(config, overrides):
    """The arguments for a tiny config of the same class."""
    values = config.to_dict()
    depths = [values.get(name) for name in SIZES if "layer" in name]
    tiny = {}
    for name, value in values.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            tiny[name] = type(part)(**shrink(part, overrides.get(name, {})))
        elif name in SIZES and (type(value) is int or (value is None and name in REQUIRED)):
            tiny[name] = 0 if value == 0 else SIZES[name]
        elif RANDOMNESS.search(name) and type(value) in (int, float):
            tiny[name] = type(value)(0)
        elif SPECIAL_TOKEN.search(name) and isinstance(value, int | list):
            tiny[name] = 0 if name.startswith("pad") else 1
        elif isinstance(value, list) and len(value) > LAYERS and len(value) in depths:
            tiny[name] = [SIZES[name]] * LAYERS if name in SIZES else each_kind(value)
        elif name in ("is_decoder", "output_router_logits"):
            tiny[name] = True
        elif name in ("router_aux_loss_coef", "aux_loss_coef"):
            tiny[name] = 0.1
    if "qk_rope_head_dim" in tiny:
        tiny.pop("head_dim", None)  # It is derived from that one.
    parts = {
        name for name, value in tiny.items() if isinstance(value, transformers.PreTrainedConfig)
    }
    return tiny | {name: value for name, value in overrides.items() if name not in parts}


def config_of(name):
    kind = transformers.CONFIG_MAPPING[name]
    return kind(**shrink(kind(), OVERRIDES.get(name, {})))


def batch_for(name, lengths):
    """Rows of these lengths, padded on the right."""
    generator = torch.Generator().manual_seed(sum(lengths))
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, IGNORED),
    }
    if name == "git":  # Its loss skips an image's tokens, even where there is no image.
        batch["pixel_values"] = torch.randn(len(lengths), 3, 32, 32, generator=generator)
    if name == "jetmoe":  # Its forward does not read this from the config.
        batch["output_router_logits"] = True
    return batch


def build(name):
    """A model in train mode that draws no random numbers, and a batch of four rows."""
    config = config_of(name)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{name} still has {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():  # A gate that starts at zero would hide its branch.
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model, batch_for(name, [12, 9, 5, 8])
