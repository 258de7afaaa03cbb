import json

import pytest
from models import chain


def test_simulate_reports_the_closed_form(ppc):
    ppc.run("compile", ppc.write("model.txtpb", chain(4, ranks=4, microbatches=8)))
    report = ppc.json("simulate", "plan.pb")
    assert report == ppc.json("simulate", "model.txtpb")
    assert report["step_time_us"] == report["issued_step_time_us"] == 6 * (8 + 3)
    assert report["bubble"] == pytest.approx(3 / 11)
    assert [rank["peak_activation_bytes"] for rank in report["ranks"]] == [256, 192, 128, 64]
    assert [rank["bytes_sent"] for rank in report["ranks"]] == [512, 1024, 1024, 512]
    assert "66.00 us" in ppc.run("simulate", "plan.pb").stdout


def test_simulate_shows_a_plan_that_does_not_fit_but_not_one_that_hangs(ppc):
    model = ppc.write("model.txtpb", chain(rest="schedule { activation_limit_bytes: 1 }"))
    assert ppc.json("simulate", model)["diagnostics"][0]["code"] == "out-of-memory"
    ppc.run("compile", model, "--no-verify", "-o", "plan.txtpb")
    text = (ppc.folder / "plan.txtpb").read_text()
    ppc.write("plan.txtpb", text.replace("ops { kind: RECV stage: 1 }", ""))
    assert ppc.errors("simulate", "plan.txtpb")[0]["code"] == "unmatched-send"


def test_compare_lists_every_schedule_and_names_the_fastest_that_fits(ppc):
    rest = "schedule { activation_limit_bytes: 300 } partition { layers_per_stage: [2, 2] }"
    report = ppc.json("simulate", ppc.write("model.txtpb", chain(rest=rest)), "--compare")
    rows = {row["schedule"]: row for row in report["schedules"]}
    assert len(rows) >= 12 and list(rows)[-1] == "AUTO"
    assert rows["ONE_F_ONE_B"]["fits"] and not rows["GPIPE"]["fits"]
    fastest = min(row["step_time_us"] for row in rows.values() if row["fits"])
    assert rows[report["fastest"]]["step_time_us"] == rows["AUTO"]["step_time_us"] == fastest
    few = ppc.run("simulate", ppc.write("model.txtpb", chain(2)), "--compare").stdout
    assert "2 layers cannot fill 4 stages" in few


def test_the_search_reports_its_bound_and_its_progress(ppc):
    rest = "schedule { kind: AUTO activation_limit_bytes: 700 } partition { placement: V }"
    model = ppc.write("model.txtpb", chain(16, ranks=8, microbatches=64, rest=rest))
    done = ppc.run("compile", model, "--effort", 2, "--format", "json")
    search = json.loads(done.stdout)["search"]
    assert search["step_time_us"] == ppc.json("simulate", "plan.pb")["step_time_us"]
    assert search["gap"] == pytest.approx(search["step_time_us"] / search["lower_bound_us"] - 1)
    assert "searching" in done.stderr
    small = ppc.write("model.txtpb", chain(microbatches=3, rest="schedule { kind: AUTO }"))
    assert ppc.json("compile", small, "--exact")["search"]["optimal"]
    ppc.errors("compile", ppc.write("model.txtpb", chain()), "--exact", status=2)


def test_perfetto_holds_the_simulated_timeline(ppc):
    model = ppc.write("model.txtpb", chain(rest="schedule { kind: ZB_V }"))
    ppc.run("export", model, "--to", "perfetto", "-o", "trace.json")
    events = json.loads((ppc.folder / "trace.json").read_text())["traceEvents"]
    compute = [event for event in events if event["ph"] == "X"]
    assert len({event["name"] for event in compute}) == 3 * 4 * 4
    step_time = ppc.json("simulate", model)["step_time_us"]
    assert max(event["ts"] + event["dur"] for event in compute) == step_time
    begun, ended = ({event["id"] for event in events if event["ph"] == ph} for ph in "be")
    assert begun == ended and len(begun) == 4 * 4


def test_perfetto_holds_the_chores_and_the_total_memory(ppc):
    text = chain(2, microbatches=2).replace("nodes: 1", "nodes: 2 bytes_per_second: 1e9")
    cost = "cost { parameter_bytes: 4000 state { gradient_bytes: 4000 } optimizer_us: 7 "
    model = ppc.write("model.txtpb", text.replace("cost { ", cost))
    ppc.run("export", model, "--to", "perfetto", "-o", "trace.json")
    events = json.loads((ppc.folder / "trace.json").read_text())["traceEvents"]
    report = ppc.json("simulate", model)
    for rank in report["ranks"]:
        own = [event for event in events if event["pid"] == rank["rank"] + 1]
        levels = [event["args"]["bytes"] for event in own if event["name"] == "total memory"]
        assert max(levels) == rank["peak_bytes"]
        for name, time in [("gradient reduction", 4), ("optimizer step", 7)]:
            start, end = (event["ts"] for event in own if event["name"] == name)
            assert end - start == pytest.approx(time)
    assert max(event.get("ts", 0) for event in events) == report["issued_step_time_us"]


def test_compare_counts_the_memory_of_evaluation(ppc):
    text = chain(rest="eval_set {} schedule { activation_limit_bytes: 999 }")
    model = ppc.write("model.txtpb", text.replace("micro: 2", "micro: 2 eval_micro: 20"))
    rows = {row["schedule"]: row for row in ppc.json("simulate", model, "--compare")["schedules"]}
    assert not rows["ONE_F_ONE_B"]["fits"] and rows["ZB_V"]["fits"]
