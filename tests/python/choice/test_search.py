"""`ppc.compile` with "auto", beside a search that compiles every layout."""

import functools
import itertools
import json
import types
from dataclasses import replace

import ppc
import pytest
import torch
from ppc._choice.bounds import Bounds
from ppc._choice.search import Search
from ppc._choice.simulator import Simulator
from ppc._costs import hardware
from torch import nn

AUTO = dict.fromkeys(("pipeline", "zero", "micro"), "auto")
JOB = {"nodes": 2, "devices_per_node": 2, "global_batch": 8, "internode_gbps": 1}


def layers(width=256, count=4, middle=nn.GELU):
    with torch.device("meta"):
        return [
            nn.Sequential(nn.Linear(width, 4 * width), middle(), nn.Linear(4 * width, width))
            for _ in range(count)
        ]


@functools.cache
def captured(cut=False, count=4):
    x = torch.zeros(2, 1024, 256)
    plan = {"*.0": "colwise", "*.2": "rowwise"} if cut else None
    given = layers(count=count)
    return ppc.capture(given, nn.functional.mse_loss, (x, x), device="cpu", tp_plan=plan)


def every_step(model, tensors=(1,), recomputes=(False,), **job):
    names = "pipeline", "tensor", "zero", "micro", "recompute"
    for values in itertools.product((1, 2, 4), tensors, range(4), (1, 2, 4, 8), recomputes):
        data = 4 // (values[0] * values[1])
        if not data or values[3] * data > 8 or (values[2] and data == 1):
            continue
        try:
            plan = ppc.compile(model, **dict(zip(names, values, strict=True)), **JOB | job)
        except ppc.Error:
            continue
        yield plan.simulate().step_seconds


@pytest.mark.parametrize("gbps", [0.1, 400])
def test_no_layout_is_faster(gbps):
    model, job = captured(cut=True), {"internode_gbps": gbps}
    plan = ppc.compile(model, **AUTO, tensor="auto", **JOB | job)
    assert plan.simulate().step_seconds == min(every_step(model, tensors=(1, 2), **job))
    assert plan.micro * plan.accumulation * plan.data == 8
    again = ppc.compile(model, **JOB | job | dict(plan.choice.settings))
    assert (again.digest, again.choice) == (plan.digest, None)


def test_a_limit_changes_the_choice_and_no_layout_that_fits_is_faster():
    model = captured()
    free = ppc.compile(model, **AUTO, recompute="auto", **JOB)
    assert free.choice.settings["recompute"] == []
    with pytest.raises(ppc.Error, match=r"no layout fits in 1\.00 MiB") as caught:
        ppc.compile(model, **AUTO, recompute="auto", memory_bytes=1 << 20, **JOB)
    least = caught.value.diagnostics[0].witness["needed_bytes"]
    most = max(free.simulate().peak_bytes)
    for limit in (least, (least + most) // 2):
        plan = ppc.compile(model, **AUTO, recompute="auto", memory_bytes=limit, **JOB)
        assert plan.choice.settings != free.choice.settings
        assert "a proved peak" in str(plan.choice)
        steps = every_step(model, recomputes=(False, [1], [1, 2], True), memory_bytes=limit)
        assert plan.simulate().step_seconds == min(steps)
    with pytest.raises(ppc.Error, match="no layout fits"):
        ppc.compile(model, **AUTO, recompute="auto", memory_bytes=least - 1, **JOB)


def test_what_is_passed_over_for_its_recomputation_would_not_have_won(monkeypatch):
    model, runs, run = captured(count=40), [], Simulator.run
    monkeypatch.setattr(Simulator, "run", lambda *given: runs.append(1) or run(*given))

    def choices():
        runs.clear()
        job = JOB | AUTO | {"recompute": "auto", "schedule": "auto", "internode_gbps": 10}
        return [ppc.compile(model, memory_bytes=x << 20, **job).digest for x in (200, 350)]

    pruned, few = choices(), len(runs)
    monkeypatch.setattr(Search, "_time_to_fit", lambda *given: 0)
    monkeypatch.setattr(Bounds, "learn", lambda *given: None)
    assert choices() == pruned
    assert few < len(runs)


def test_a_tensor_size_is_not_captured_if_a_smaller_one_waits_too_long():
    model = captured(cut=True)
    model = replace(model, _respreading=replace(model._respreading, known={}))
    links = {"world_size": 4, "global_batch": 8, "latency_us": 0, "bytes_per_second": 1e7}
    assert ppc.compile(model, **AUTO, tensor="auto", **links).tensor == 1
    assert [each.tensor for each in model._respreading.known] == [2]


def test_layers_that_are_alike_are_simulated_as_the_plan_has_them():
    given, x = layers(count=9), torch.zeros(2, 8, 256)
    given[6][0].weight = given[2][0].weight
    model = ppc.capture(given, nn.functional.mse_loss, (x, x), device="cpu")
    job = JOB | {"pipeline": 2, "zero": 1, "micro": 2, "schedule": "zb_v", "recompute": [3, 4, 8]}
    expected = ppc.compile(model, **job).simulate()
    found = Simulator(model).run(model._last_settings)
    assert found["time"] / 1e9 == expected.step_seconds
    assert found["peak_bytes"] == max(expected.peak_bytes)


def test_the_schedule_is_chosen_with_the_rest():
    model, job = captured(), JOB | {"internode_gbps": 10, "pipeline": 4, "micro": "auto"}
    plan = ppc.compile(model, schedule="auto", **job)
    usual, *others = (
        min(
            ppc.compile(model, **job | {"micro": x}, schedule=name).simulate().step_seconds
            for x in (1, 2, 4, 8)
        )
        for name in ("one_f_one_b", "gpipe", "zb_h1", "zb_h2")
    )
    assert plan.simulate().step_seconds <= min(others) < usual


def test_the_error_names_settings_that_fit():
    model, job = captured(), JOB | {"pipeline": "auto", "micro": 2}
    with pytest.raises(ppc.Error) as caught:
        ppc.compile(model, memory_bytes=1, **job)
    limit = caught.value.diagnostics[0].witness["needed_bytes"] - 1
    with pytest.raises(ppc.Error, match=r"it fits with .*micro=1"):
        ppc.compile(model, memory_bytes=limit, **job)


def test_what_is_fixed_or_left_out_stays(capsys):
    plan = ppc.compile(captured(), pipeline="auto", data=2, tensor="auto", expert="auto", **JOB)
    sizes = plan.pipeline, plan.tensor, plan.expert, plan.zero, plan.micro, plan.accumulation
    assert (sizes, plan.schedule) == ((2, 1, 1, 0, 4, 1), "one_f_one_b")
    assert capsys.readouterr().err == f"ppc: {plan.choice}\n"
    simulation = plan.simulate()
    assert sum(simulation.seconds_by_part.values()) == pytest.approx(simulation.step_seconds)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batch": None, "micro": 2, "accumulation": 4}, "give global_batch="),
        ({"micro": "auto", "last_batch": "drop"}, "which samples are dropped"),
        ({"micro": 3}, "no layout of 4 layers on 4 ranks has a global batch of 8, with micro=3"),
        ({"micro": "Auto"}, 'or "auto"'),
        ({"shard": "auto"}, "shard is 'auto'"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ppc.Error, match=message):
        ppc.compile(captured(), pipeline="auto", **JOB | settings)


def test_batch_statistics_keep_the_batch_whole():
    x, norm = torch.zeros(2, 8, 256), lambda: nn.BatchNorm1d(8)
    model = ppc.capture(layers(middle=norm), nn.functional.mse_loss, (x, x), device="cpu")
    plan = ppc.compile(model, **AUTO, **JOB)
    assert (plan.data, plan.micro) == (1, 8)
    assert "has batch statistics" in str(plan.choice)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, 64, 64))

    def forward(self, tokens, indices, weights):
        results = torch.einsum("th,tkho->tko", tokens, self.weight[indices])
        return (results * weights.unsqueeze(2)).sum(1)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 4), Experts()

    def forward(self, x):
        weights, indices = self.router(x).softmax(-1).topk(2)
        return self.experts(x, indices, weights)


def test_an_exchange_of_tokens_is_priced_for_an_even_routing():
    x = torch.zeros(2, 64)
    model = ppc.capture([Routed()], nn.functional.mse_loss, (x, x), device="cpu")
    job = {"world_size": 2, "global_batch": 8, "bytes_per_second": 1e6, "latency_us": 0}
    plan = ppc.compile(model, expert="auto", **job)
    assert plan.expert == 2  # The tokens are fewer bytes than the experts' gradients.
    # Half of 4 x 2 rows leave, and come back; so does the results' gradient. Four counts go first.
    sent = 3 * 4 * 2 * 64 * 4 + 4 * 8
    assert plan.simulate().seconds_by_part["expert"] == pytest.approx(sent / 2 / 1e6)


def test_a_plan_without_state_still_matches_its_model(tmp_path):
    ppc.compile(captured(), world_size=2, micro=2, memory_bytes=1e12).save(tmp_path / "plan.json")
    document = json.loads((tmp_path / "plan.json").read_text())
    for layer in document["model"]["layers"]:
        del layer["cost"]["state"], layer["cost"]["optimizer_us"]
    (tmp_path / "plan.json").write_text(json.dumps(document))
    assert ppc.load_plan(tmp_path / "plan.json", captured()).micro == 2


def test_a_plan_that_was_sharded_by_hand_lacks_the_padding_and_is_refused(tmp_path):
    job = {"world_size": 2, "data": 2, "micro": 2, "memory_bytes": 1e12}
    paths = [tmp_path / "whole.json", tmp_path / "sharded.json"]
    for zero, path in enumerate(paths):
        ppc.compile(captured(), zero=zero, **job).save(path)
    whole, sharded = (json.loads(each.read_text()) for each in paths)
    sharded["model"]["layers"] = whole["model"]["layers"]
    paths[1].write_text(json.dumps(sharded))
    with pytest.raises(ppc.Error, match=r"parameter_bytes is .*, but the plan has"):
        ppc.load_plan(paths[1], captured())


def test_given_links_win():
    def step(**links):
        settings = {"pipeline": 1, "micro": "auto"} | JOB | links
        return ppc.compile(captured(), **settings).simulate().step_seconds

    assert step(internode_gbps=100) < step() < step(latency_us=1e6)
    assert step(bytes_per_second=1e6) == step(bytes_per_second=1e6, internode_gbps=100) > step()


@pytest.mark.parametrize(
    ("name", "gib", "generation", "known", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 39.5, (8, 0, 108), "a100-40gb", 312 * 0.71),
        ("NVIDIA H100 80GB HBM3", 79.2, (9, 0, 132), "h100", 989 * 0.59),
        ("NVIDIA RTX A1000", 8, (8, 6, 71), "NVIDIA RTX A1000", 362 * 0.59 / 2),
    ],
)
def test_a_gpu_is_known_by_its_name_or_its_properties(
    monkeypatch, name, gib, generation, known, tflops
):
    numbers = dict(zip(("major", "minor", "multi_processor_count"), generation, strict=True))
    properties = types.SimpleNamespace(name=name, total_memory=int(gib * 2**30), **numbers)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    found = hardware.of_device(torch.device("cuda"))
    assert (found.name, found.half.flops) == (known, pytest.approx(tflops * 1e6))
    assert found.usable_bytes == pytest.approx((gib - 3) / 1.06 * 2**30)
    smaller = hardware.Hardware("other", found.half, found.single, 1 << 30)
    assert hardware.weakest([found, smaller]).total_bytes == 1 << 30
