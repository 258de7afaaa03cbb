"""PyTorch's CSV schedules, and the formats for CI."""

import json

import pytest
from models import chain

CLEAN = "0F0,0F1,3F0,3I0,3W0,(3F1;0B0)OVERLAP_F_B,3B1,0I1,0W1\n1F0,2F0,1F1,2F1,2B0,1B0,2B1,1B1\n"


def codes(ppc, text, *flags):
    report = json.loads(
        ppc.run("verify", ppc.write("s.csv", text), "--format=json", *flags, status=None).stdout
    )
    return sorted({each["code"] for each in report["diagnostics"]})


def order_read_from(ppc, content):
    model = ppc.write("model.txtpb", chain(microbatches=2))
    ppc.run("compile", model, "--schedule", ppc.write("in.csv", content))
    ppc.run("export", "plan.pb", "--to", "torch-csv", "-o", "out.csv")
    return (ppc.folder / "out.csv").read_text()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        CLEAN.replace(",", " , ").replace("\n", ",,,\n\n,,\n"),
        "# by hand\n" + CLEAN.lower(),
        CLEAN.replace(",", "\t"),
    ],
)
def test_a_schedule_as_people_save_it(ppc, content):
    assert order_read_from(ppc, content) == CLEAN.replace("(3F1;0B0)OVERLAP_F_B", "3F1,0B0")


@pytest.mark.parametrize(
    "cell",
    [
        "0F1junk",
        "0F",
        "0F-1",
        "0Backward3",
        "0UNSHARD5",
        "F0",
        "(0F1;0B0)F",
        "0F1 0B1",
        "0F99999999999",
    ],
)
def test_a_cell_that_torch_half_reads_is_refused(ppc, cell):
    (error,) = ppc.errors("verify", ppc.write("s.csv", f"\n0F0, {cell},0B0\n"), status=2)
    assert (error["locations"][0]["line"], error["locations"][0]["column"]) == (2, 6)


def test_faults_of_a_schedule(ppc):
    assert codes(ppc, "0F0,0F1,0B1,0B0") == []
    assert codes(ppc, "0F1,0F0,0B1,0B0") == ["bad-dataflow"]  # PyTorch would mix up the losses.
    assert codes(ppc, "0F0,0B0\n2F0,2B0") == ["bad-partition"]
    assert codes(ppc, "0F0,0B0,1W0\n1F0,1I0") == ["bad-dataflow"]
    assert codes(ppc, "0UNSHARD,0F0,0B0,0REDUCE_GRAD,0RESHARD") == []
    assert codes(ppc, "0UNSHARD,0F0,0B0,0RESHARD") == ["bad-dataflow"]
    assert codes(ppc, "0F0,0SEND_F0,0B0,0REDUCE_GRAD") == ["bad-dataflow"]
    assert codes(ppc, "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1") == []
    assert codes(ppc, "0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1F1,1B0,1B1") == ["deadlock"]
    assert codes(ppc, "(0F0;0B0)OVERLAP_F_B") == ["bad-dataflow"]
    assert codes(ppc, CLEAN, "--world-size", 6) == []
    assert codes(ppc, CLEAN, "--world-size", 3) == ["world-size-mismatch"]


def test_the_report_says_what_was_not_checked(ppc):
    report = ppc.json("verify", ppc.write("schedule.txt", CLEAN), "--cross-check")
    assert any("shapes" in line and "not checked" in line for line in report["assumed"])
    assert any("Z3" in line for line in report["proved"])


def test_a_compute_order_must_suit_its_model(ppc):
    def compile_with(text, **model):
        ppc.write("model.txtpb", chain(**model))
        words = ["compile", "model.txtpb", "--schedule", ppc.write("s.csv", text)]
        return [error["code"] for error in ppc.errors(*words)]

    assert compile_with(CLEAN, microbatches=3) == ["batch-mismatch"]
    assert compile_with(CLEAN, microbatches=2, ranks=4) == ["world-size-mismatch"]
    assert compile_with(CLEAN, microbatches=2, layers=3) == ["bad-partition"]
    assert compile_with("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", microbatches=2) == ["deadlock"]


def test_several_files_give_the_worst_status(ppc, samples):
    good, bad = samples / "schedules/1f1b.csv", samples / "schedules/hangs-on-nccl.csv"
    assert [entry["ok"] for entry in ppc.json("verify", bad, good, status=1)["files"]] == [
        False,
        True,
    ]
    assert len(ppc.errors("verify", "missing.csv", bad, good, status=2)) == 2


def test_a_schedule_in_the_wrong_place_is_named(ppc):
    assert "is a schedule" in ppc.run("compile", ppc.write("s.csv", CLEAN), status=2).stderr
    model = ppc.write("model.txtpb", chain())
    assert "kind: ZB_V" in ppc.run("compile", model, "--schedule", "zb_v", status=2).stderr
