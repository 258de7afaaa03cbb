"""Hugging Face configs that transformers must build, and the Python process that does it."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hugging_face_client import CLUSTER, block_costs, build, count, import_config

pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 1024,
}
TEXT = {**SIZES, "vocab_size": 1000, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BERT = {**SIZES, "model_type": "bert", "architectures": ["BertForMaskedLM"], "vocab_size": 1000}
VISION = {"depth": 2, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 512}


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PPC_PYTHON", sys.executable)


@pytest.fixture(scope="module")
def describer():
    spec = importlib.util.spec_from_file_location(
        "describe_model", Path(__file__).parents[3] / "python" / "describer" / "describe_model.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def use_script(ppc, monkeypatch, body, name="fake python"):
    path = ppc.write(name, f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PPC_PYTHON", str(path))
    return path


@pytest.fixture
def import_quickly(ppc, monkeypatch, describer):
    """Describes the model in this process, which has loaded transformers already."""

    def run(config, *words, vocabulary=0, status=0):
        try:
            answer = describer.describe({"config": config, "vocabulary": vocabulary})
        except describer.RefusedError as error:
            answer = dict(zip(("refused", "detail"), error.args, strict=True))
        ppc.write("answer.json", json.dumps(answer))
        use_script(ppc, monkeypatch, "cat answer.json")
        words += ("--vocab-size", vocabulary) if vocabulary else ()
        return import_config(ppc, config, *words, status=status)

    return run


def test_a_real_process_runs_no_code_of_the_model(ppc):
    for name in ("own.py", "json.py", "torch.py"):
        ppc.write(name, "open('ran', 'w')")
    config = {**BERT, "auto_map": {"AutoConfig": "own.Config"}, "note": 'é "\\\n'}
    report = import_config(ppc, config)
    assert report["parameters"] == count(build(ppc, BERT, "BertForMaskedLM"))
    assert "sequences have 512 tokens (--seq-len)" in report["assumed"]
    assert report["ties"]
    assert not (ppc.folder / "ran").exists()


@pytest.mark.parametrize(
    "model_class, keys, kinds, listed",
    [
        ("Qwen3NextForCausalLM", {"model_type": "qwen3_next", **TEXT, **EXPERTS}, "aaab", "scans"),
        ("Mamba2ForCausalLM", {"model_type": "mamba2", "num_hidden_layers": 2}, "aa", "scans"),
        (
            "NemotronHForCausalLM",
            {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*M"},
            "abca",
            "scans",
        ),
        (
            "T5ForConditionalGeneration",
            {"model_type": "t5", "num_layers": 3},
            "abbcdd",
            "cross-attention",
        ),
        ("ViTForImageClassification", {"model_type": "vit", **SIZES}, "aaaa", "have 197 tokens"),
        ("SwinModel", {"model_type": "swin"}, "abcd", "stages differ"),
        (
            "Qwen3VLForConditionalGeneration",
            {"model_type": "qwen3_vl", "text_config": TEXT, "vision_config": VISION},
            "aaaa",
            "vision tower",
        ),
        ("LlamaForSequenceClassification", {"model_type": "llama", **TEXT}, "aaaa", "2 outputs"),
        ("LlamaModel", {"model_type": "llama", **TEXT}, "aaaa", "no head"),
        (
            "OPTForCausalLM",
            {"model_type": "opt", **SIZES, "word_embed_proj_dim": 256},
            "aaaa",
            "256 wide",
        ),
        ("AlbertForMaskedLM", {"model_type": "albert", **SIZES}, "a", "states 4 layers"),
    ],
)
def test_kinds_of_model(ppc, import_quickly, model_class, keys, kinds, listed):
    config = {**keys, "architectures": [model_class]}
    report = import_quickly(config)
    assert report["parameters"] == count(build(ppc, config, model_class))
    state = block_costs(report, "parameter_bytes")
    assert "".join("abcd"[list(dict.fromkeys(state)).index(each)] for each in state) == kinds
    assert listed in " ".join(report["assumed"] + report["not_modelled"])
    ppc.json("compile", "out.json")


@pytest.mark.parametrize(
    "model_class, keys",
    [
        ("MistralModel", {"model_type": "mistral", **TEXT, "sliding_window": 512}),
        ("Qwen3MoeModel", {"model_type": "qwen3_moe", **TEXT, **EXPERTS, "mlp_only_layers": [1]}),
        ("DeepseekV3Model", {"model_type": "deepseek_v3", "num_hidden_layers": 4}),
        ("GPT2Model", {"model_type": "gpt2", "n_layer": 2}),
    ],
)
def test_both_routes_give_a_block_the_same_cost(ppc, import_quickly, model_class, keys):
    """A class without a head is not in the table."""
    words = ("--tensor", 2, "--expert", 1 + ("Moe" in model_class))
    native = import_config(ppc, keys, *words)
    built = import_quickly({**keys, "architectures": [model_class]}, *words)
    for field in ("forward_us", "activation_bytes", "parameter_bytes"):
        assert block_costs(built, field) == pytest.approx(block_costs(native, field), rel=2e-3)


@pytest.mark.parametrize("keys", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_attention_in_both_directions_takes_longer(ppc, import_quickly, keys):
    config, words = {"model_type": "gemma", **TEXT}, ("--seq-len", 2**18)
    causal = block_costs(import_config(ppc, config, *words), "forward_us")[0]
    both = block_costs(import_quickly({**config, **keys}, *words), "forward_us")[0]
    assert both == pytest.approx(2 * causal, rel=0.1)


def test_the_class_where_the_config_names_none_or_another(ppc, import_quickly):
    true = count(build(ppc, BERT, "BertForMaskedLM"))
    assert import_quickly({**BERT, "architectures": None})["parameters"] == true
    report = import_quickly({**BERT, "architectures": ["OwnForMaskedLM"]})
    assert report["parameters"] == true
    assert "stands in for `OwnForMaskedLM`" in report["not_modelled"][0]


def test_the_option_replaces_the_vocabulary(ppc, import_quickly):
    report = import_quickly(BERT, vocabulary=1024)
    assert report["parameters"] == count(
        build(ppc, {**BERT, "vocab_size": 1024}, "BertForMaskedLM")
    )
    assert "any table" in import_quickly({"model_type": "vit"}, vocabulary=8, status=2)


OWN_CODE = {"auto_map": {"AutoModel": "own.Model"}}


@pytest.mark.parametrize(
    "config, named",
    [
        ({"model_type": "lama"}, "knows the model type `lama`"),
        ({"model_type": "own", **OWN_CODE}, "needs the model's own code"),
        ({**BERT, "architectures": ["BertForRanking"], **OWN_CODE}, "`BertForRanking` is not in"),
        ({**BERT, "num_attention_heads": 1, "hidden_size": 2**26}, "check the config's sizes"),
    ],
)
def test_models_that_cannot_be_read(import_quickly, config, named):
    assert named in import_quickly(config, status=2)


def test_what_transformers_raises_is_passed_on(ppc):
    said = import_config(ppc, {**BERT, "num_attention_heads": 7}, status=2)
    assert "`config.json` cannot be read with transformers" in said
    assert "not a multiple of the number of attention heads (7)" in said


@pytest.mark.parametrize(
    "body, named",
    [
        (f'exec "{sys.executable}" -S -E "$@"', "has no torch and no transformers"),
        ("exec ./absent", "cannot be started"),
        ("echo first >&2; echo broken >&2; exit 3", "status 3 and no answer (broken)"),
        ("kill -9 $$", "signal 9"),
    ],
)
def test_a_python_that_does_not_answer(ppc, monkeypatch, body, named):
    use_script(ppc, monkeypatch, body)
    said = import_config(ppc, BERT, status=2)
    assert named in said
    assert "pip install torch transformers" in said


def test_the_next_python_on_the_path_is_tried(ppc, monkeypatch):
    use_script(ppc, monkeypatch, """echo '{"refused": "missing"}'""", "bin/python3")
    use_script(ppc, monkeypatch, """echo '{"refused": "failed", "detail": "2nd"}'""", "bin/python")
    monkeypatch.delenv("PPC_PYTHON")
    monkeypatch.setenv("PATH", str(ppc.folder / "bin"))
    assert "2nd" in import_config(ppc, BERT, status=2)


def becomes_true(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_ended(id_file):
    try:
        return ") Z" in Path("/proc", id_file.read_text().strip(), "stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_the_deadline_ends_all_that_python_started(ppc, monkeypatch):
    use_script(ppc, monkeypatch, "sleep 100 & echo $! > id; wait")
    monkeypatch.setenv("PPC_PYTHON_TIMEOUT", "2")
    assert "did not build the model in 2 seconds" in import_config(ppc, BERT, status=2)
    assert becomes_true(lambda: has_ended(ppc.folder / "id"))


def test_python_ends_when_ppc_is_killed(ppc, monkeypatch):
    use_script(ppc, monkeypatch, "echo $$ > new; mv new id; exec sleep 100")
    config = ppc.write("config.json", json.dumps(BERT))
    words = ["import", "--hf-config", config, *CLUSTER, "-o", "m.pb"]
    with subprocess.Popen([ppc.program, *map(str, words)], cwd=ppc.folder) as process:
        assert becomes_true((ppc.folder / "id").exists)
        process.kill()
    assert becomes_true(lambda: has_ended(ppc.folder / "id"))
