"""Every code is explained, and its examples do what they say."""

import re

import pytest

NOT_FROM_A_FILE = {"run-failed", "internal-error"}
DEFAULTS = {
    "cluster": "cluster { nodes: 1 devices_per_node: 2 pipeline: 2 }",
    "batch": "batch { micro: 8 }",
}


def model_around(example):
    lines = example.splitlines()

    def tensors(side):
        return (
            " ".join(line for line in lines if line.startswith(side)) or f"{side} {{ dtype: U8 }}"
        )

    cost = "cost { activation_bytes: 1000000000 }"
    symbols = [f"symbols {{ name: '{name}' min: 1 max: 100000 }}" for name in "xyz"]
    return "\n".join(
        [
            f"layers {{ {tensors('outputs')} {cost} }}",
            f"layers {{ {tensors('inputs')} outputs {{ dtype: F32 }} {cost} }}",
            *(line for line in lines if not line.startswith(("inputs", "outputs"))),
            *(text for field, text in DEFAULTS.items() if f"{field} {{" not in example),
            *(symbols if "x*x" in example else []),
        ]
    )


def check(ppc, example):
    if re.match(r"\d", example):
        return ["verify", ppc.write("example.csv", example)]
    return ["compile", ppc.write("example.txtpb", model_around(example)), "--solver-limit", 50000]


def test_examples_give_their_code_and_their_fixes_pass(ppc):
    codes = [entry["code"] for entry in ppc.json("explain")["codes"]]
    assert len(codes) == 18
    for code in codes:
        about = ppc.json("explain", code)
        assert about["bad"].splitlines()[-1] in ppc.run("explain", code).stdout
        if code in NOT_FROM_A_FILE:
            continue
        status = {"bad-input": 2, "undecided": 3}.get(code, 1)
        errors = ppc.errors(*check(ppc, about["bad"]), status=status)
        assert {error["code"] for error in errors} == {code}
        ppc.run(*check(ppc, about["good"]))


@pytest.mark.parametrize("typed", ["shape_mismatch", "Shape-Mismatch"])
def test_a_misspelt_code_gets_a_suggestion(ppc, typed):
    assert "`shape-mismatch`" in ppc.errors("explain", typed, status=2)[0]["help"]
