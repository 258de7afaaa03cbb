"""A varied dozen of transformers' families match one process. `tools/dev sweep-models` has all."""

import pytest

pytest.importorskip("transformers")

from families.trial import Mismatch, Reference, Verdict, combine, compare_steps, try_family

DOZEN = [
    *("llama", "gpt2", "qwen3", "opt", "bloom"),
    *("gemma2", "gemma3n_text"),  # sliding windows; keys and values that later blocks share
    *("mixtral", "deepseek_v3", "gpt_oss", "jetmoe"),  # experts
    *("mamba2", "qwen3_next"),  # recurrences
]


@pytest.mark.parametrize("name", DOZEN)
def test_it_matches_one_process_on_1f1b_and_zb_v(name):
    for verdict in try_family(name, ["one_f_one_b", "zb_v"]):
        assert verdict.kind == "matches", verdict.detail


@pytest.mark.parametrize("factor", [0, 1.01, float("nan")])
def test_a_small_gradient_that_is_off_is_noticed(factor):
    loss, gradients = expected = Reference("mixtral").steps["the example"]
    name = "model.layers.3.self_attn.q_proj.weight"
    with pytest.raises(Mismatch, match=name):
        compare_steps("a step", (loss, gradients | {name: gradients[name] * factor}), expected)


def test_a_parameter_that_no_rank_holds_is_wrong():
    ranks = [Verdict("matches", elsewhere={"a", "b"}), Verdict("matches", elsewhere={"b", "c"})]
    assert combine(ranks) == Verdict("WRONG", "no rank holds b")
