"""Reading and writing models and plans, and refusing what is neither."""

import json
import os
from pathlib import Path

import pytest
from models import chain

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
ENCODINGS = ["pb", "txtpb", "json"]


def refusal(ppc, *words):
    error = ppc.errors(*words, status=2)[0]
    assert error["code"] == "bad-input" and error["help"]
    return error


def compiled(ppc, content, name="model.txtpb", output="plan.json"):
    ppc.run("compile", ppc.write(name, content), "-o", output)
    return (ppc.folder / output).read_bytes()


def plan_of(ppc, content, name="model.txtpb"):
    plan = json.loads(compiled(ppc, content, name))
    del plan["source"]
    return plan


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_input_is_told_by_its_content(ppc, encoding):
    ppc.write("plan.bin", compiled(ppc, chain(), output=f"plan.{encoding}"))
    ppc.run("verify", "plan.bin")


def test_a_json_model_gives_the_same_plan_and_names_its_faults(ppc):
    plan = plan_of(ppc, chain())
    text = json.dumps(plan["model"], indent=2)
    assert plan_of(ppc, text, "model.json") == plan
    for old, new in [("repeat", "repaet"), ("F32", "F23")]:
        error = refusal(ppc, "compile", ppc.write("model.json", text.replace(old, new, 1)))
        assert new in error["message"] and "model.json" in error["message"]
    plan["model"]["layers"][2]["inputs"][0]["dtype"] = "F16"
    error = ppc.errors("compile", ppc.write("model.json", json.dumps(plan["model"])))[0]
    name = plan["model"]["layers"][2]["name"]
    assert error["locations"][0]["label"] == f"input 0 of layer `{name}`"


@pytest.mark.parametrize(
    "old, new, remedy",
    [
        ('"8"', "8", "go in quotes"),
        ("micro: 2", 'micro: "2"', "numbers do not"),
        ("micro: 2", "micro = 2", "`name: value`"),
        ("batch {", "// sizes\nbatch {", "`#`"),
        ('"8"', "\u201c8\u201d", "plain quotes"),
        ("batch {", "batch {{", "text format"),
    ],
)
def test_a_slip_in_a_text_model_has_its_line_and_a_remedy(ppc, old, new, remedy):
    error = refusal(ppc, "compile", ppc.write("model.txtpb", chain().replace(old, new, 1)))
    assert remedy in error["help"]
    assert error["locations"][0]["line"] == chain()[: chain().index(old)].count("\n") + 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "latin-1"])
def test_another_encoding_is_named_as_the_cause(ppc, encoding):
    for command, name, text in [
        (["compile"], "model.txtpb", chain()),
        (["compile"], "model", chain()),
        (["verify"], "order.csv", "0F0,0B0\n"),
        (["import", "-o", "out.pb", "--deepspeed"], "ds.json", "{}"),
    ]:
        error = refusal(ppc, *command, ppc.write(name, f"# caf\u00e9\n{text}".encode(encoding)))
        assert "UTF-8" in error["message"] and "encoding" in error["message"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: ("# a comment\n" + text).replace("\n", "\r").encode(),
        lambda text: ("# café\n" + text).encode(),
        lambda text: text.replace(" ", "\u00a0").encode(),
    ],
)
def test_a_model_as_editors_save_it(ppc, save):
    assert plan_of(ppc, save(chain()), "mes modèles/the model.txtpb") == plan_of(ppc, chain())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_name_keeps_its_invisible_characters(ppc, encoding):
    name = "\ufeffa\u00a0b\u200bc"
    model = plan_of(ppc, chain())["model"]
    model["layers"][0]["name"] = name
    ppc.write("model.json", json.dumps(model))
    ppc.run("import", "--model", "model.json", "-o", f"again.{encoding}")
    written = (ppc.folder / f"again.{encoding}").read_bytes()
    assert plan_of(ppc, written, "copy")["model"]["layers"][0]["name"] == name


def test_a_plan_does_not_say_where_things_lie_on_this_machine(ppc):
    assert compiled(ppc, chain(), "a/m.txtpb", "1.pb") == compiled(
        ppc, chain(), "b/m.txtpb", "2.pb"
    )


@pytest.mark.parametrize("command", ["compile", "verify", "simulate"])
def test_files_that_are_not_there_or_hold_nothing(ppc, command):
    assert "No such file" in refusal(ppc, command, "missing.pb")["message"]
    assert "`.`" in refusal(ppc, command, ".")["message"]
    assert "is empty" in refusal(ppc, command, ppc.write("empty.pb", " \n"))["message"]
    assert (
        "damaged" in refusal(ppc, command, ppc.write("x.pb", b"\x89PNG\r\n\x1a\n\0\0"))["message"]
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_of_the_other_kind_is_named(ppc, encoding):
    compiled(ppc, chain(), output=f"plan.{encoding}")
    assert "is a plan" in refusal(ppc, "compile", f"plan.{encoding}", "-o", "x.pb")["message"]
    model = FIXTURES / f"v1/model.{encoding}"
    if encoding == "json":
        model = ppc.write("model.json", json.dumps(plan_of(ppc, chain())["model"]))
    assert "is a model" in refusal(ppc, "verify", model)["message"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_plan_cut_anywhere_is_refused(ppc, encoding):
    whole = compiled(ppc, chain(2, microbatches=1), output=f"plan.{encoding}").rstrip(b"\n")
    cuts = {*range(1, len(whole), len(whole) // 40), *range(len(whole) - 16, len(whole))}
    files = [
        ppc.write(f"cut{cut}", whole[:cut])
        for cut in cuts
        if not whole[:cut].endswith(b"complete: t")
    ]
    assert not any(entry["ok"] for entry in ppc.json("verify", *files, status=2)["files"])


def test_an_unknown_binary_field_is_not_dropped(ppc):
    model = (FIXTURES / "v1/model.pb").read_bytes() + b"\xf8\x01\x01"
    assert "unknown fields" in refusal(ppc, "compile", ppc.write("model.pb", model))["message"]


def test_an_existing_output_survives_any_failure(ppc, samples):
    kept = ppc.write("plan.pb", "precious")
    ppc.run("compile", samples / "failures/mask-dtype.txtpb", status=1)
    ppc.run("compile", ppc.write("bad.txtpb", "layers {"), status=2)
    assert kept.read_text() == "precious"
    model = ppc.write("model.txtpb", chain())
    assert "would be lost" in refusal(ppc, "compile", model, "-o", model)["message"]
    assert "cannot write" in refusal(ppc, "compile", model, "-o", "no/folder.pb")["message"]
    assert "cannot tell" in refusal(ppc, "compile", model, "-o", "plan.yaml")["message"]
    assert model.read_text() == chain()
    assert {path.name for path in ppc.folder.iterdir()} == {"plan.pb", "bad.txtpb", "model.txtpb"}


@pytest.mark.parametrize(
    "spelling", ["input.json", "./sub/../input.json", "soft.json", "hard.json"]
)
def test_no_command_replaces_its_input(ppc, spelling):
    ppc.write("sub/model.txtpb", chain(2, microbatches=1))
    source = ppc.write("input.json", "")
    (ppc.folder / "soft.json").symlink_to(source)
    os.link(source, ppc.folder / "hard.json")
    commands = [
        (chain(), "compile"),
        ("0F0,0B0\n1F0,1B0\n", "compile sub/model.txtpb --schedule"),
        (chain(), "export --to html"),
        (chain(), "import --model"),
        *(
            ("{}", f"import --{kind}")
            for kind in ("hf-config", "deepspeed", "hostfile", "megatron")
        ),
    ]
    for content, command in commands:
        source.write_text(content)
        error = refusal(ppc, *command.split(), "input.json", "-o", spelling)
        assert "would be lost" in error["message"]
        assert source.read_text() == content


@pytest.mark.parametrize(
    "old, new, plain",
    [
        ("accumulation: 4", "accumulation: 012", "12"),
        ("accumulation: 4", "accumulation: 08", "8"),
        ("activation_bytes: 64", "activation_bytes:0064", "64"),
        ("forward_us: 2", "forward_us: 012.5", "12"),
        ("batch {", "partition { layers_per_stage: [2,010] } batch {", "10"),
    ],
)
def test_a_number_is_never_read_as_octal(ppc, old, new, plain):
    text = chain().replace(old, new, 1)
    error = refusal(ppc, "compile", ppc.write("model.txtpb", text))
    assert error["help"] == f"write `{plain}`"
    place = error["locations"][0]
    assert text.splitlines()[place["line"] - 1][place["column"] - 1 :].startswith("0")


def test_leading_zeros_that_mislead_no_one(ppc):
    text = (
        chain(name="b012")
        .replace('"8"', '"12"')
        .replace('"12"', '"012"', 2)
        .replace("micro: 2", "micro: 02 # 012\n")
    )
    plan = plan_of(ppc, text.replace("forward_us: 2", "forward_us: 20.012e-010"))
    assert plan["model"]["batch"]["micro"] == "2"
    plan["model"]["batch"] = {"micro": 2, "accumulation": "012"}
    model = ppc.write("model.json", json.dumps(plan["model"]))
    assert ppc.json("compile", model)["microbatches"] == 12
    error = ppc.errors("verify", "plan.pb", "--world-size", "012")[0]
    assert error["witness"]["world"] == 12


@pytest.mark.parametrize(
    "model",
    [
        chain(layers=4_000_000_000),
        chain(microbatches=10**12),
        chain(layers=4000, ranks=4000, microbatches=100_000),
        chain().replace("nodes: 1", "nodes: 4000000000"),
        chain().replace("micro: 2", "micro: 18446744073709551615"),
        chain().replace('"8"', '"' + "(" * 500 + "8" + ")" * 500 + '"'),
        chain(rest="partition { stages_per_rank: 4000000000 } schedule { kind: AUTO }"),
    ],
)
def test_a_model_past_a_limit_is_refused(ppc, model):
    assert "limit" in refusal(ppc, "compile", ppc.write("model.txtpb", model))["message"]


def test_a_file_past_the_size_limit_is_refused(ppc):
    with (ppc.folder / "huge.pb").open("wb") as file:
        file.truncate(2**31)
    assert "limit" in refusal(ppc, "verify", "huge.pb")["message"]


def test_format_version_1_still_opens(ppc):
    ppc.run("verify", FIXTURES / "v1/plan.pb", FIXTURES / "v1/plan.txtpb")
    text, binary = (plan_of(ppc, path.read_bytes()) for path in sorted(FIXTURES.glob("v1/model.*")))
    assert text == binary


def test_a_newer_version_is_refused_by_name(ppc):
    for kind, command in [("model", "compile"), ("plan", "verify")]:
        text = (FIXTURES / f"v1/{kind}.txtpb").read_text().replace("version: 1", "version: 3")
        for newer in (text, "novelty { size: 3 }\n" + text):
            assert "version 3" in refusal(ppc, command, ppc.write("new.txtpb", newer))["message"]


@pytest.mark.parametrize(
    "words",
    [[], ["frobnicate"], ["verify"], ["verify", "x", "--semantics", "lax"], ["compile", "-o"]],
)
def test_usage_errors_come_in_the_format_asked_for(ppc, words):
    refusal(ppc, *words)


@pytest.mark.parametrize("name", ["gpt3-175b", "bloom-176b", "megatron-1t", "llama3-405b"])
def test_the_published_models_verify(ppc, samples, name):
    assert ppc.json("compile", samples / f"models/{name}.txtpb")["verified"]


@pytest.mark.parametrize(
    "line, cause, remedy",
    [
        ("verify train.py", "is a script", "ppc dry-run --"),
        ("import --hf-config org/model -o m.pb", "no file or folder `org/model`", "download"),
        ("tnue", "tnue", "did you mean `tune`?"),
        ("tune --seqlen 8192", "--seqlen", "did you mean `--seq-len`?"),
        ("tune --seqlen=8192", "--seqlen", "did you mean `--seq-len`?"),
        ("dry-run python train.py", "[OPTIONS] -- COMMAND", "see `ppc dry-run --help`"),
        ("compile m.pb --effort 1k", "1k is not a whole number", "see `ppc compile --help`"),
        ("tune", "--hf-config is required", "see `ppc tune --help`"),
    ],
)
def test_first_mistakes(ppc, line, cause, remedy):
    ppc.write("train.py", "import torch\n")
    error = refusal(ppc, *line.split())
    assert cause in error["message"] and remedy in error["help"]


@pytest.mark.parametrize(
    "line, cause, remedy",
    [
        ("dry-run --devce h100 -- true", "--devce", "did you mean `--device`?"),
        ("record --timout 5 -- true", "--timout", "did you mean `--timeout`?"),
        ("verify --", "is required", "see `ppc verify --help`"),
    ],
)
def test_mistakes_before_the_dashes(ppc, line, cause, remedy):
    said = ppc.run(*line.split(), status=2).stderr
    assert cause in said and remedy in said
