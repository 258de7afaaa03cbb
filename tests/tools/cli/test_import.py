"""`ppc import`, on Hugging Face configs, DeepSpeed configs and hostfiles."""

import json

import pytest

LAYERS = """
layers { name: "a" outputs { dtype: F32 shape: ["b", "4"] requires_grad: true }
         cost { forward_us: 10 activation_bytes: 100 parameter_bytes: 7 } }
layers { name: "b" inputs { dtype: F32 shape: ["b", "4"] requires_grad: true }
         outputs { dtype: F32 requires_grad: true } }
cluster { nodes: 1 devices_per_node: 4 }
"""
KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
CLUSTER = ("--nodes", 1, "--devices-per-node", 8)


def run(ppc, *words, status=0, **files):
    """Returns the report, with the model that was written under "written"."""
    for option, content in files.items():
        path = ppc.write(option, json.dumps(content) if isinstance(content, dict) else content)
        words += ("--" + option.replace("_", "-"), path.name)
    output = ppc.folder / "out.json"
    output.unlink(missing_ok=True)
    report = ppc.json("import", *words, "-o", output, status=status)
    assert output.exists() == (status == 0)
    return {**report, "written": json.loads(output.read_text()) if status == 0 else None}


def batch_of(report):
    return tuple(
        int(report["written"]["batch"][key]) for key in ("global", "micro", "accumulation")
    )


def said(report):
    return " ".join(f"{each['message']} {each['help']}" for each in report["diagnostics"])


@pytest.mark.parametrize(
    "given, resolved",
    [
        ((64, 4, None), (64, 4, 4)),
        ((64, "auto", 2), (64, 8, 2)),
        ((None, 4, 3), (48, 4, 3)),
        ((64, None, None), (64, 16, 1)),
        (("auto", 4, None), (16, 4, 1)),
    ],
)
def test_batch_sizes_are_resolved(ppc, given, resolved):
    assert (
        batch_of(run(ppc, model=LAYERS, deepspeed=dict(zip(KEYS, given, strict=True)))) == resolved
    )


@pytest.mark.parametrize(
    "given, status, named",
    [
        (("auto", "auto", "auto"), 2, KEYS[1]),
        (("auto", 4, "auto"), 2, "--accumulation"),
        ((64, "auto", "auto"), 2, "--accumulation"),
        ((None, None, 2), 2, KEYS[1]),
        ((100, 8, None), 2, KEYS[2]),
        ((64, 4, 2), 1, KEYS[0]),
        ((0, 4, None), 2, KEYS[0]),
        ((64, "4", None), 2, KEYS[1]),
        ((64, 2.5, None), 2, KEYS[1]),
        ((64, "Auto", None), 2, 'write "auto"'),
        ((1e30, 4, None), 2, KEYS[0]),
    ],
)
def test_batch_sizes_that_cannot_be(ppc, given, status, named):
    config = dict(zip(KEYS, given, strict=True))
    assert named in said(run(ppc, model=LAYERS, deepspeed=config, status=status))


def test_options_fill_in_and_override(ppc):
    config = dict(zip(KEYS, (64, "auto", "auto"), strict=True))
    report = run(
        ppc, "--micro-batch", 2, "--global-batch", 32, "--stages", 2, model=LAYERS, deepspeed=config
    )
    assert batch_of(report) == (32, 2, 8)
    assert any("replaces the 64" in line for line in report["assumed"])


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"train_batch_size": 64,\r\n"train_micro_batch_size_per_gpu": 4,\r\n}\r\n',
        "# sizes\ntrain_batch_size : 6.4e1 // all\n/* one\n*/ train_micro_batch_size_per_gpu:\t4.0",
        "{'train_batch_size': 64, note: a } b, # c\n text: '''\n }\n '''\n"
        '"train_micro_batch_size_per_gp\\u0075": 4, list: [1 \n {a: null},]}',
    ],
)
def test_hjson(ppc, text):
    assert batch_of(run(ppc, model=LAYERS, deepspeed=text)) == (64, 4, 4)


@pytest.mark.parametrize(
    "text, words, line",
    [
        ('{\n"a": {"b": 1,\n"b": 2}}', "repeated", 3),
        ('{\n"train_batch_size": SIZE,\n}', "placeholder", 2),
        ('{"train_batch_size": 8,\n"fp16": {"enabled": True\n}}', "true or false", 2),
        ('{\n"train_batch_size": 8', "never closed", 1),
        ('{"train_batch_size": 8}\n}', "more text", 2),
        ('{"a": "b\n}', "never closed", 1),
        ("{a: " + "[" * 100_000, "nested", 1),
        ('{"train_batch_size": 8,\n"elasticity": {"enabled": true}}', "elasticity", 2),
        (
            '{"train_batch_size": 8, "fp16": {"enabled": true},\n"bf16": {"enabled": true}}',
            "F16",
            2,
        ),
    ],
    ids=range(9),
)
def test_bad_configs(ppc, text, words, line):
    report = run(ppc, model=LAYERS, deepspeed=text, status=2)
    assert words in said(report)
    assert report["diagnostics"][0]["locations"][0]["line"] == line


@pytest.mark.parametrize("stage, stages, status", [(1, 2, 0), (2, 2, 2), (3, 2, 2), (3, 1, 0)])
def test_zero_with_a_pipeline(ppc, stage, stages, status):
    config = {KEYS[1]: 1, "zero_optimization": {"stage": stage}}
    report = run(ppc, "--stages", stages, model=LAYERS, deepspeed=config, status=status)
    assert ("refuses ZeRO" in said(report)) == (status == 2)


def test_what_is_not_modelled_is_listed(ppc):
    config = {KEYS[1]: 1, "communication_data_type": "fp32", "amp": {"enabled": False}}
    config |= {"gradient_acumulation_steps": 4, "steps_per_print": 10}
    reduction, misspelt = run(ppc, model=LAYERS, deepspeed=config)["not_modelled"]
    assert "communication_data_type" in reduction
    assert f"did you mean `{KEYS[2]}`" in misspelt


def test_a_base_model_follows_the_precision_and_the_microbatch(ppc):
    config = {KEYS[1]: 6, "fp16": {"enabled": True}, "dataloader_drop_last": True}
    model = run(ppc, model=LAYERS + "batch { micro: 2 }", deepspeed=config)["written"]
    first, last = model["layers"]
    assert [t["dtype"] for t in first["outputs"] + last["inputs"] + last["outputs"]] == [
        "F16",
        "F16",
        "F32",
    ]
    assert first["cost"] == {"forward_us": 30, "activation_bytes": "300", "parameter_bytes": "7"}
    assert model["train_set"]["last_batch"] == "DROP"


def test_the_precision_hides_no_mismatch(ppc):
    run(
        ppc,
        model=LAYERS.replace("F32", "BF16", 1),
        deepspeed={KEYS[1]: 1, "fp16": {"enabled": True}},
    )
    assert ppc.errors("compile", "out.json")[0]["code"] == "dtype-mismatch"


@pytest.mark.parametrize(
    "base, words, resolved",
    [
        ("global: 64 micro: 4 accumulation: 4", ("--micro-batch", 2), (64, 2, 8)),
        ("global: 64 micro: 4 accumulation: 4", ("--global-batch", 128), (128, 4, 8)),
        ("micro: 4 accumulation: 4", ("--micro-batch", 2), (32, 2, 4)),
        ("global: 64 accumulation: 4", ("--global-batch", 32), (32, 2, 4)),
        ("global: 64 micro: 4", ("--megatron", "run --micro-batch-size 2"), (8, 2, 1)),
    ],
)
def test_one_batch_size_on_a_base_model(ppc, base, words, resolved):
    report = run(ppc, *words, model=f"{LAYERS} batch {{ {base} }}")
    assert batch_of(report) == resolved
    assert any("the base model's batch" in line for line in report["assumed"])


@pytest.mark.parametrize("words", [("--seq-len", 8), ("--dynamic-shape",), ("--tensor", 2)])
def test_options_that_leave_declared_layers_alone_are_listed(ppc, words):
    (line,) = run(ppc, *words, model=LAYERS + "batch { micro: 2 }")["not_modelled"]
    assert words[0] in line


def test_a_length_that_varies_on_deepspeed(ppc):
    model = LAYERS.replace('"4"', '"2 * s"')
    model += 'symbols { name: "s" min: 1 max: 8 varies: BY_MICROBATCH }'
    files = {"model": model, "deepspeed": {KEYS[1]: 2, "dataloader_drop_last": True}}
    assert "varies by microbatch" in said(run(ppc, "--stages", 2, **files))
    assert ppc.errors("compile", "out.json")[0]["code"] == "shape-mismatch"
    assert run(ppc, "--stages", 2, "--dynamic-shape", **files)["diagnostics"] == []
    ppc.json("compile", "out.json")


@pytest.mark.parametrize("layers", [{"hf_config": LLAMA}, {"model": LAYERS}])
def test_a_short_last_batch_on_deepspeed(ppc, layers):
    files = {**layers, "deepspeed": {KEYS[1]: 8, KEYS[2]: 4}}
    words = ("--nodes", 1, "--devices", 2, "--stages", 2, "--samples", 100)
    assert "4 rows into a buffer for 8, at step 4" in said(run(ppc, *words, **files))
    (error,) = ppc.errors("compile", "out.json")
    assert (error["code"], error["witness"]["b"], error["witness"]["step"]) == (
        "shape-mismatch",
        4,
        4,
    )
    for remedy in (["--dynamic-shape"], ["--last-batch", "drop"]):
        assert run(ppc, *words, *remedy, **files)["diagnostics"] == []
        ppc.json("compile", "out.json")


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=2\nc slots=2",
        "\ufeff# ours\r\n\r\n  a\t slots=2  # x\r\nb slots=2 max=4\r\nc slots = 2\r\n",
    ],
)
def test_hostfile(ppc, text):
    cluster = run(ppc, "--micro-batch", 1, model=LAYERS, hostfile=text)["written"]["cluster"]
    assert (cluster["nodes"], cluster["devices_per_node"]) == (3, 2)


@pytest.mark.parametrize(
    "text, words",
    [
        ("a slots=2\na slots=2", "repeated"),
        ("a slots=2\nb slots=4", "equal nodes"),
        ("a", "slots=8"),
        ("a slots=0", "slots=8"),
        ("# none", "no hosts"),
    ],
)
def test_bad_hostfiles(ppc, text, words):
    assert words in said(run(ppc, "--micro-batch", 1, model=LAYERS, hostfile=text, status=2))


def sizes(kind, layers, hidden, inner, heads, groups, vocabulary, **others):
    numbers = (kind, layers, hidden, inner, heads, vocabulary)
    return {**dict(zip(LLAMA, numbers, strict=True)), "num_key_value_heads": groups, **others}


# The counts are those of the published checkpoints.
@pytest.mark.parametrize(
    "config, parameters",
    [
        (
            {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257},
            124_439_808,
        ),
        (sizes("gpt_neox", 6, 512, 2048, 8, None, 50304), 70_426_624),
        (LLAMA, 6_738_415_616),
        (
            sizes(
                "qwen2_moe",
                24,
                2048,
                5632,
                16,
                16,
                151936,
                num_experts=60,
                num_experts_per_tok=4,
                moe_intermediate_size=1408,
                shared_expert_intermediate_size=5632,
            ),
            14_315_784_192,
        ),
        (
            sizes(
                "qwen3_moe",
                48,
                2048,
                6144,
                32,
                4,
                151936,
                head_dim=128,
                num_experts=128,
                num_experts_per_tok=8,
                moe_intermediate_size=768,
            ),
            30_532_122_624,
        ),
        (sizes("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True), 1_235_814_400),
        (sizes("mistral", 32, 4096, 14336, 32, 8, 32000), 7_241_732_096),
        (
            sizes(
                "mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2
            ),
            46_702_792_704,
        ),
        (sizes("qwen", 32, 4096, 22016, 32, None, 151936), 7_721_324_544),
        (sizes("qwen2", 28, 3584, 18944, 28, 4, 152064), 7_615_616_512),
        (
            sizes("qwen3", 28, 1024, 3072, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
            596_049_920,
        ),
    ],
)
@pytest.mark.parametrize("stages", [1, 2])
def test_families(ppc, config, parameters, stages):
    report = run(ppc, *CLUSTER, "--stages", stages, "--micro-batch", 1, hf_config=config)
    assert report["parameters"] == parameters
    assert ("ties" in report["written"]) == config.get("tie_word_embeddings", "n_embd" in config)
    ppc.json("compile", "out.json")


@pytest.mark.parametrize("device, status", [("h100", 0), ("v100-16gb", 1)])
def test_the_samples_get_a_verdict(ppc, samples, device, status):
    folder = samples / "import"
    files = (
        "--hf-config",
        folder,
        "--deepspeed",
        folder / "ds_config.json",
        "--hostfile",
        folder / "hostfile",
    )
    ppc.json(
        "import", *files, "--stages", 4, "--seq-len", 2048, "--device", device, "-o", "m.txtpb"
    )
    assert [error["code"] for error in ppc.errors("compile", "m.txtpb", status=status)] == [
        "out-of-memory"
    ] * status


@pytest.mark.parametrize(
    "config, words, status, named",
    [
        ({**LLAMA, "model_type": None}, CLUSTER, 2, "`model_type`"),
        ({**LLAMA, "hidden_size": None}, CLUSTER, 2, "hidden_size"),
        ({**LLAMA, "num_hidden_layers": 10**9}, CLUSTER, 2, "limit"),
        (LLAMA, (), 2, "--nodes"),
        (LLAMA, (*CLUSTER, "--device", "abacus"), 2, "h100"),
        (LLAMA, (*CLUSTER, "--stages", 3), 1, "pipeline 3"),
        (LLAMA, ("--nodes", 1, "--devices", 3, "--tensor", 3), 1, "number of heads"),
        (LLAMA, (*CLUSTER, "--stages", 2, "--layers-per-stage", "16,16"), 1, "34"),
    ],
)
def test_refusals(ppc, config, words, status, named):
    assert named in said(run(ppc, *words, "--micro-batch", 1, hf_config=config, status=status))


def test_an_input_is_never_overwritten(ppc):
    config = ppc.write("config.json", json.dumps(LLAMA))
    ppc.json(
        "import", "--hf-config", config, *CLUSTER, "--micro-batch", 1, "-o", "config.json", status=2
    )
    assert json.loads(config.read_text()) == LLAMA


@pytest.mark.parametrize("number", ["inf", "-inf", "nan"])
def test_the_numbers_that_python_adds_to_json(ppc, number):
    words = (*CLUSTER, "--stages", 4, "--micro-batch", 1, "--accumulation", "012")
    plain = run(ppc, *words, hf_config=LLAMA)
    assert batch_of(plain)[2] == 12
    unused = {"limit": [0, float(number)], "scale": float(number)}
    assert run(ppc, *words, hf_config={**unused, **LLAMA})["written"] == plain["written"]
    report = run(ppc, *words, hf_config={**LLAMA, "vocab_size": float(number)}, status=2)
    assert "must be a whole number" in report["diagnostics"][0]["message"]
