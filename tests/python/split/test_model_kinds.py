"""The kinds of model in transformers and timm, and the ways in which people train them."""

import pytest
import torch
import torch.nn.functional as F
from ranks import run
from split.comparing import accumulated, assert_same_step, join, start

transformers = pytest.importorskip("transformers")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
IMAGE_TOKEN = 49


def words(rows, length):
    generator = torch.Generator().manual_seed(rows + length)
    return torch.randint(3, 40, (rows, length), generator=generator)


def text(rows=5, length=8):
    ids, mask = words(rows, length), torch.ones(rows, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def llama(**options):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, **SMALL, **options)
    )


def bert():
    config = transformers.BertConfig(vocab_size=50, num_labels=3, **SMALL, **NO_DROPOUT)
    batches = [text(*each) | {"labels": words(each[0], 1)[:, 0] % 3} for each in ((5, 8), (3, 11))]
    return transformers.BertForSequenceClassification(config), batches


def masked_bert():
    config = transformers.BertConfig(vocab_size=50, **SMALL, **NO_DROPOUT)
    return transformers.BertForMaskedLM(config), [text(), text(3, 11)]


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SMALL)
    batches = [
        {"pixel_values": torch.randn(rows, 3, 8, 8), "labels": torch.arange(rows) % 3}
        for rows in (5, 1)
    ]
    return transformers.ViTForImageClassification(config), batches


def t5():
    """In the example, the labels are as long as the input by chance."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    batches = [text(), text(3, 11) | {"labels": text(3, 4)["labels"]}]
    return transformers.T5ForConditionalGeneration(config), batches


def whisper():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
    }
    tokens = {f"{each}_token_id": 1 for each in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=50, d_model=16, num_mel_bins=6, max_source_positions=10, **sizes, **tokens
    )
    batches = [
        {"input_features": torch.randn(rows, 6, 20), "labels": text(rows, length)["labels"]}
        for rows, length in ((5, 8), (3, 5))
    ]
    return transformers.WhisperForConditionalGeneration(config), batches


def lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = llama()
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, config), [text(), text(3, 11)]


def partly_frozen():
    model = llama()
    for each in (model.model.embed_tokens, *model.model.layers[:2]):
        each.requires_grad_(False)
    return model, [text(), text(3, 11)]


def compiled_blocks():
    model = llama()
    model.model.layers[0].compile(backend="aot_eager")
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="aot_eager")
    return model, [text(4, 8)]


def as_from_pretrained():
    """In eval mode, where the dropout is off."""
    return llama(attention_dropout=0.5).eval(), [text(), text(3, 11)]


def eager_experts():
    options = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    config = transformers.MixtralConfig(vocab_size=50, **SMALL, **options)
    return transformers.MixtralForCausalLM(config), [text(), text(3, 11)]


def follow_one_process(rank, makers, schedule):
    join()
    for make in makers:
        torch.manual_seed(0)
        model, batches = make()
        pipe, reference = start(model, batches[0], schedule=schedule)
        assert any(each.recompute for each in pipe.plan._layers) == (make is lora)
        for batch in map(transformers.BatchEncoding, batches):
            assert_same_step(pipe, reference, pipe.train_step(batch), reference(**batch).loss)
        expected = reference.eval()(**batches[0]).loss
        torch.testing.assert_close(pipe.evaluate(batches[:1]), expected)


def test_encoders_and_encoder_decoders():
    run(2, follow_one_process, [bert, masked_bert, vit, t5, whisper], "zb_v")


def test_as_people_train_them():
    pytest.importorskip("peft")
    makers = [lora, partly_frozen, compiled_blocks, as_from_pretrained, eager_experts]
    run(2, follow_one_process, makers, "one_f_one_b")


def test_train_and_eval_reach_the_code_between_the_blocks():
    config = transformers.OPTConfig(vocab_size=50, ffn_dim=8, word_embed_proj_dim=16, **SMALL)
    model = transformers.OPTForCausalLM(config).eval()
    pipe, reference = start(model, text())
    expected = reference(**text()).loss
    torch.testing.assert_close(pipe.train_step(text()), expected)
    pipe.train()
    assert model.model.decoder.training and abs(pipe.train_step(text()) - expected) > 1e-5
    torch.testing.assert_close(pipe.eval_step(text()), expected)
    assert model.training


def test_an_adapter_on_a_model_in_eval_mode_is_switched_to_training_later():
    peft = pytest.importorskip("peft")
    model = llama().eval()
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    pipe, reference = start(model, text())
    model.train()
    assert_same_step(pipe, reference, pipe.train_step(text()), reference(**text()).loss)
    assert any(each.recompute for each in pipe.plan._layers)


def accuracy(output, batch):
    labels = batch["labels"][:, 1:]
    right = output.logits[:, :-1].argmax(-1) == labels
    return {"accuracy": right.sum() / (labels != -100).sum()}


def test_metrics_beside_a_router_loss():
    options = {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(vocab_size=41, **SMALL, **options)
    batch = text(6, 40)
    pipe, reference = start(transformers.MixtralForCausalLM(config), batch, metrics=accuracy)
    parts = [{name: each[at : at + 2] for name, each in batch.items()} for at in (0, 2, 4)]
    counts = [int((each["labels"][:, 1:] != -100).sum()) for each in parts]
    loss, metrics = pipe.train_step(batch)
    expected = accumulated([reference(**each).loss for each in parts], counts)
    assert_same_step(pipe, reference, loss, expected)
    torch.testing.assert_close(metrics, accuracy(reference(**batch), batch))


def packs_sequences(rank):
    join()
    torch.manual_seed(0)
    samples = [{"input_ids": words(1, length)[0].tolist()} for length in (5, 3, 8, 4, 6)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    pipe, reference = start(llama(), collate(samples[:2]))
    (parts,) = pipe.loader(samples, collate_fn=collate)
    assert len(parts) == 3
    alone = [torch.tensor([each["input_ids"]]) for each in samples]
    losses = [reference(each, labels=each).loss for each in alone]
    expected = accumulated(losses, [each.numel() - 1 for each in alone])
    assert_same_step(pipe, reference, pipe.train_step(parts), expected)


def test_packed_sequences_do_not_see_each_other():
    run(2, packs_sequences)


def llava_batch(images, length=12):
    """`images` has each row's number of them."""
    batch = text(len(images), length)
    for row, count in enumerate(images):
        batch["input_ids"][row, : 4 * count] = IMAGE_TOKEN
    return batch | ({"pixel_values": torch.randn(sum(images), 3, 8, 8)} if any(images) else {})


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SMALL),
        text_config=transformers.LlamaConfig(vocab_size=50, **SMALL),
        image_token_index=IMAGE_TOKEN,
    )
    parts = [llava_batch([2, 1]), llava_batch([0, 0], 7), llava_batch([1], 9)]
    return transformers.LlavaForConditionalGeneration(config), llava_batch([1, 1]), parts


def qwen_batch(grids, length=12):
    """A row has one image of that many patches, or none."""
    batch = text(len(grids), length)
    for row, grid in enumerate(grids):
        if grid:
            batch["input_ids"][row, 1 : 1 + grid[0] * grid[1] // 4] = IMAGE_TOKEN
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).int()
    if sizes := [(1, *each) for each in grids if each]:
        batch["image_grid_thw"] = torch.tensor(sizes)
        batch["pixel_values"] = torch.randn(sum(h * w for _, h, w in sizes), 24)
    return batch


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        vision_config={
            "depth": 2,
            "embed_dim": 16,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        },
        text_config={"vocab_size": 50, "num_key_value_heads": 2, "rope_parameters": rope, **SMALL},
        image_token_id=IMAGE_TOKEN,
    )
    parts = [qwen_batch([None, (4, 6)]), qwen_batch([None], 7), qwen_batch([(2, 2), (2, 4)], 9)]
    model = transformers.Qwen2VLForConditionalGeneration(config)
    return model, qwen_batch([(4, 4), (2, 4)]), parts


def sees_pictures(rank):
    join()
    for make in (llava, qwen_vl):
        torch.manual_seed(0)
        model, example, parts = make()
        pipe, reference = start(model, example, schedule="zb_v")
        counts = [int((each["labels"][:, 1:] != -100).sum()) for each in parts]
        expected = accumulated([reference(**each).loss for each in parts], counts)
        assert_same_step(pipe, reference, pipe.train_step(parts), expected)
        whole = llava_batch([1] * 5) if make is llava else qwen_batch([None] * 5)
        assert_same_step(pipe, reference, pipe.train_step(whole), reference(**whole).loss)


def test_vision_and_language():
    run(2, sees_pictures)


def trains_a_resnet(rank):
    import timm

    join()
    torch.manual_seed(0)
    model = timm.create_model(
        "resnet18", num_classes=3, channels=(8, 8, 16, 16), zero_init_last=False
    )
    x, y = torch.randn(6, 3, 64, 64), torch.arange(6) % 3
    pipe, reference = start(model, (x, y), loss_fn=F.cross_entropy)
    assert len(pipe.plan.model.layers) == 10
    # Batch norm sees one microbatch at a time.
    losses = [F.cross_entropy(reference(a), b) for a, b in zip(x.split(2), y.split(2), strict=True)]
    assert_same_step(pipe, reference, pipe.train_step(x, y), sum(losses) / 3)
    for name, buffer in pipe.named_buffers():
        torch.testing.assert_close(buffer, reference.get_buffer(name))


def test_a_timm_resnet():
    pytest.importorskip("timm")
    run(2, trains_a_resnet)
