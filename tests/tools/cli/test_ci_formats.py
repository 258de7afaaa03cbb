"""SARIF logs and GitHub's annotations, and the places in them."""

import json
import shutil

import pytest
from models import chain

FAULTY = chain().replace("F32", "F16", 2)


@pytest.fixture(autouse=True)
def outside_github(monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


def sarif(ppc, *words, **options):
    log = json.loads(ppc.run(*words, "--format", "sarif", status=None, **options).stdout)
    assert log["version"] == "2.1.0" and "2.1.0" in log["$schema"]
    (run,) = log["runs"]
    assert run["columnKind"] == "unicodeCodePoints"
    for rule in run["tool"]["driver"]["rules"]:
        for text in (rule[key]["text"] for key in ("shortDescription", "fullDescription", "help")):
            assert text and not set("{}") & set(text.replace("{{", "").replace("}}", ""))
    return run


def place(result):
    where = result["locations"][0]["physicalLocation"]
    return where["artifactLocation"]["uri"], *where["region"].values()


def annotated_file(ppc, *words, **options):
    output = ppc.run(*words, "--format", "github", status=1, **options).stdout
    return output.removeprefix("::error file=").partition(",")[0]


def test_sarif(ppc):
    ppc.write("my dir/é.csv", "0F0,0B0\n1B0,1F0\n")
    run = sarif(ppc, "verify", "my dir/é.csv")
    (result,) = run["results"]
    assert result["level"] == "error"
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20dir/%C3%A9.csv"},
        "region": {"startLine": 2, "startColumn": 1},
    }


def test_github_annotations_keep_text_as_text(ppc):
    ppc.write("a,b:c\t.csv", "0F0,0B0,100%\n")
    (line,) = ppc.run("verify", "a,b:c\t.csv", "--format", "github", status=2).stdout.splitlines()
    assert line.startswith("::error file=a%2Cb%3Ac\t.csv,line=1,col=9,title=bad-input::")
    assert "`100%25`%0A" in line


def test_every_result_has_a_location(ppc):
    ppc.write("model.txtpb", chain())
    for name in ("one", "two"):
        (ppc.folder / name).mkdir()
    for command, files in [
        ("verify one two missing.pb", ["one", "two", "missing.pb"]),
        ("compile model.txtpb -o plan.yaml", ["model.txtpb"]),
        ("compile model.txtpb --exact", ["model.txtpb"]),
        ("export model.txtpb --to html -o model.txtpb", ["model.txtpb"]),
        ("import --model model.txtpb --set x -o out.pb", ["model.txtpb"]),
    ]:
        results = sarif(ppc, *command.split())["results"]
        assert [place(result) for result in results] == [(file, 1, 1) for file in files]


def test_a_usage_error_is_a_failed_invocation(ppc):
    run = sarif(ppc, "verify")
    (invocation,) = run["invocations"]
    assert run["results"] == [] and not invocation["executionSuccessful"]
    assert "required" in invocation["toolExecutionNotifications"][0]["message"]["text"]


def test_text_is_never_taken_for_a_placeholder_or_a_link(ppc):
    ppc.write("model.txtpb", chain().replace('reads: "x"', 'reads: "{0}[a](1)"'))
    (result,) = sarif(ppc, "compile", "model.txtpb")["results"]
    assert r"`{{0}}\[a\](1)`" in result["message"]["text"]


@pytest.mark.parametrize(
    "command, text, word",
    [
        ("compile", '\tname: "é😀"\tnmae: 1', "nmae"),
        ("compile", '\tname: "é😀"\tversion: x', "x"),
        ("compile", '\tname: "é😀"\t' + chain().replace('"8"', '"n"', 1), "data"),
        ("import -o out.pb --hf-config", '{"a": "é😀", "model_type": 1}', '"model_type"'),
        ("verify", "0F0,0B0,é😀,0F1x", "0F1x"),
    ],
)
def test_columns_count_characters(ppc, command, text, word):
    ppc.write("input.csv", text)
    results = sarif(ppc, *command.split(), "input.csv")["results"]
    assert ("input.csv", 1, text.index(word) + 1) in map(place, results)


@pytest.mark.parametrize("marked_by", [".git", "GITHUB_WORKSPACE"])
def test_paths_start_at_the_root_of_the_repository(ppc, monkeypatch, marked_by):
    model = ppc.write("repo/models/m.txtpb", FAULTY)
    root = ppc.folder / "repo"
    if marked_by == ".git":
        (root / ".git").mkdir()
    else:
        monkeypatch.setenv(marked_by, str(root))
    (root / "models/link.txtpb").symlink_to("m.txtpb")
    for path in (model, "./m.txtpb", "../models/m.txtpb", "link.txtpb"):
        assert annotated_file(ppc, "compile", path, cwd=model.parent) == "models/m.txtpb"
    ppc.run("compile", model, "--no-verify", cwd=root)
    assert annotated_file(ppc, "verify", "../plan.pb", cwd=model.parent) == "models/m.txtpb"
    outside = ppc.write("other.txtpb", FAULTY)
    assert place(sarif(ppc, "compile", outside, cwd=root)["results"][0])[0] == outside.as_uri()


@pytest.mark.parametrize("plan", ["plan.pb", "models/plan.pb", "build/deep/plan.pb"])
def test_a_binary_plan_points_at_its_model(ppc, plan):
    ppc.write("models/m.txtpb", FAULTY)
    (ppc.folder / "build/deep").mkdir(parents=True)
    ppc.run("compile", "models/m.txtpb", "--no-verify", "-o", plan)
    assert annotated_file(ppc, "verify", plan) == "models/m.txtpb"
    place = ppc.errors("verify", f"../{plan}", cwd=ppc.folder / "build")[0]["locations"][0]
    assert (place["file"], place["line"]) == ("../models/m.txtpb", 3)


def test_a_plan_that_has_moved_still_finds_its_model(ppc):
    ppc.write("models/m.txtpb", FAULTY)
    (ppc.folder / "build").mkdir()
    ppc.run("compile", "models/m.txtpb", "--no-verify", "-o", "build/plan.pb")
    shutil.move(ppc.folder / "build/plan.pb", ppc.folder)
    assert annotated_file(ppc, "verify", "plan.pb") == "models/m.txtpb"
