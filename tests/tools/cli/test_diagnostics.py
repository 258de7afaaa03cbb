"""The text that people read. After a deliberate change, run with PPC_UPDATE_SNAPSHOTS=1."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT
from models import chain

SNAPSHOTS = Path(__file__).parent / "snapshots"
FAILURES = sorted(
    path.name.removesuffix(".fixed.txtpb") for path in (ROOT / "samples/failures").glob("*.fixed.*")
)
BARRIER = "collectives { name: 'sync' kind: BARRIER "
FLAG = "symbols { name: 'overflow' max: 1 varies: BY_RANK }\n"
MODELS = {
    "axes": chain().replace("pipeline: 2", "pipeline: 2 tensor: 4"),
    "batch-not-divisible": chain().replace("accumulation: 4", "global: 7"),
    "partition": chain(rest="partition { layers_per_stage: [2, 1] }"),
    "partition-for-schedule": chain(rest="partition { stages_per_rank: 2 }"),
    "skipped-collective": chain(rest=FLAG + BARRIER + "when: '!overflow' }"),
    "uneven-evaluation": chain(
        rest="eval_set { samples: 17 sharding: EXACT }\n" + BARRIER + "phase: EVAL }"
    ).replace("nodes: 1", "nodes: 2"),
    "out-of-memory": chain(rest="schedule { kind: GPIPE activation_limit_bytes: 500 }"),
    "nothing-fits": chain(rest="schedule { kind: AUTO activation_limit_bytes: 100 }"),
    "misspelt-field": chain().replace("accumulation", "acumulation"),
    "misspelt-value": chain(rest="schedule { kind: gpipe }"),
    "bad-expression": chain(2).replace('"8"', '"8 // tp"', 1),
    "unknown-symbol": chain(2).replace('"8"', '"seq"', 1),
    "hidden-short-batch": chain(rest="train_set { samples: 11 }\nassume: 'b == 2'"),
}
SCHEDULES = {
    "compute-cycle": "0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n",
    "late-gradient": "0F0,0I0,0REDUCE_GRAD,0W0\n",
    "missing-send": "0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD\n1RECV_F0,1F0,1B0,1REDUCE_GRAD\n",
    "bad-cell": "0F0,,0F1junk\n",
}


def expect(name, text):
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("PPC_UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize("name", FAILURES)
def test_each_sample_failure_is_caught_and_its_fix_passes(ppc, samples, name):
    folder, plan = samples / "failures", ppc.folder / "plan.pb"
    expect(name, ppc.run("compile", f"{name}.txtpb", "-o", plan, cwd=folder, status=1).stderr)
    assert not plan.exists()
    ppc.run("compile", f"{name}.fixed.txtpb", "-o", plan, cwd=folder)
    ppc.run("verify", plan)


@pytest.mark.parametrize("name", [name for name in FAILURES if name != "batch-for-another-world"])
def test_verify_finds_the_same_fault_in_an_unverified_plan(ppc, samples, name):
    ppc.run("compile", samples / f"failures/{name}.txtpb", "--no-verify")
    assert ppc.run("verify", "plan.pb", status=1).stderr == (SNAPSHOTS / f"{name}.txt").read_text()


def test_a_plan_started_on_another_world(ppc, samples):
    ppc.run("compile", samples / "failures/batch-for-another-world.fixed.txtpb")
    expect("world-size", ppc.run("verify", "plan.pb", "--world-size", 1, status=1).stderr)
    expect("proved", ppc.run("verify", "plan.pb", "--world-size", 12).stdout)


@pytest.mark.parametrize("name", MODELS)
def test_model_faults(ppc, name):
    ppc.write("model.txtpb", MODELS[name])
    expect(name, ppc.run("compile", "model.txtpb", status=None).stderr)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_faults(ppc, name):
    ppc.write("schedule.csv", SCHEDULES[name])
    expect(name, ppc.run("verify", "schedule.csv", status=None).stderr)


def test_a_schedule_that_works_only_on_gloo(ppc, samples):
    folder = samples / "schedules"
    expect("hangs-on-nccl", ppc.run("verify", "hangs-on-nccl.csv", cwd=folder, status=1).stderr)
    warned = ppc.run("verify", "hangs-on-nccl.csv", "--semantics", "posted", cwd=folder).stderr
    assert warned.startswith("warning[deadlock]") and "can hang on NCCL" in warned


def test_an_edited_text_plan_is_reported_at_its_line(ppc):
    ppc.run("compile", ppc.write("model.txtpb", chain()), "-o", "plan.txtpb")
    text = (ppc.folder / "plan.txtpb").read_text()
    ppc.write("plan.txtpb", text.replace("    ops { kind: RECV stage: 1 }\n", ""))
    expect("edited-plan", ppc.run("verify", "plan.txtpb", status=1).stderr)
    (error,) = ppc.errors("verify", "plan.txtpb")
    assert "kind: SEND peer: 1" in text.splitlines()[error["locations"][0]["line"] - 1]


def test_a_flood_is_summarised(ppc):
    ppc.write("schedule.csv", "0F0,0B0,0F9999,0B9999\n")
    report = ppc.json("verify", "schedule.csv", status=1)
    assert len(report["diagnostics"]) + report["left_out"]["bad-dataflow"] == 2 * 9998
    text = ppc.run("verify", "schedule.csv", status=1).stderr
    assert text.endswith("... and 19,976 more of bad-dataflow\n")


def test_colour_only_on_a_terminal(ppc):
    def on_terminal(**variables):
        ours, theirs = pty.openpty()
        command = [ppc.program, "verify", ppc.folder / "missing.pb"]
        subprocess.run(command, stderr=theirs, env={"TERM": "xterm", **variables}, timeout=60)
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as screen:
            return screen.read(4096)

    assert b"\x1b[" in on_terminal()
    assert b"\x1b[" not in on_terminal(NO_COLOR="1")
    assert "\x1b[" not in ppc.run("verify", "missing.pb", status=2).stderr


def test_names_cannot_drive_the_terminal(ppc):
    ppc.write("model.txtpb", chain().replace('reads: "x"', r'reads: "\x1b[2J\n"'))
    assert r"`\x1b[2J\x0a`" in ppc.run("compile", "model.txtpb", status=2).stderr
