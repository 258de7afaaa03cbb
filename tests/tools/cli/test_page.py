"""The exported pages, in a real browser."""

import html
import json
import re
import shlex
import shutil
import subprocess

import pytest
from models import chain

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium")

TEXTS = """
const textsOf = (query) => [...document.querySelectorAll(query)].map((each) => each.textContent);
"""
HELPERS = """
const canvas = document.getElementById("timeline"), frame = canvas.getBoundingClientRect();
const at = (x, y) => ({ clientX: frame.left + x, clientY: frame.top + y });
const middleOf = (rank, box) =>
  [xOf((ranks[rank].start[box] + ranks[rank].end[box]) / 2), TOP + rank * rowHeight + 3];
const tipAt = (x, y) => {
  canvas.dispatchEvent(new PointerEvent("pointermove", at(x, y)));
  return document.getElementById("tip").textContent;
};
const pixelAt = (x, y) => [...canvas.getContext("2d").getImageData(x, y, 1, 1).data];
const press = (id) => { document.getElementById(id).click(); draw(); };
"""


GIB = 2**30
CLUSTER = "--nodes 2 --devices-per-node 8 --device h100 --memory-gib 16"
SIZES = "--global-batch 32 --micro-batch 2 --seq-len 8192"


def write_config(ppc, **changes):
    config = {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    }
    return ppc.write("config.json", json.dumps(config | changes))


def imported(ppc, options, **changes):
    options = shlex.split(f"{CLUSTER} {options}")
    ppc.run("import", "--hf-config", write_config(ppc, **changes), *options, "-o", "model.txtpb")
    return "model.txtpb"


def ask(ppc, source, script, *flags):
    """Exports `source`, and asks its timeline."""
    ppc.run("export", source, "--to", "html", "-o", "page.html")
    return ask_page(ppc, HELPERS + script, *flags)


def ask_page(ppc, script, *more_flags):
    """Runs `script` in page.html as a user's actions, and returns its result."""
    page = (ppc.folder / "page.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    probe = f"""<script>{TEXTS}
        document.body.dataset.answer = JSON.stringify((() => {{ {script} }})());</script>"""
    path = ppc.write("probed.html", page + probe)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1400,900", "--dump-dom"]
    flags += more_flags
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    done = subprocess.run(
        [BROWSER, *flags, *offline, f"--user-data-dir={ppc.folder / 'profile'}", path.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return json.loads(html.unescape(re.search(r'data-answer="([^"]*)"', done.stdout)[1]))


def test_llama_405b_can_be_zoomed_and_read(ppc, samples):
    answer = ask(
        ppc,
        samples / "models/llama3-405b.txtpb",
        """press("all");
        const [x, y] = middleOf(3, 100), before = view.to - view.from;
        const wheel = { deltaY: -400, ...at(x, y) };
        for (let i = 0; i < 3; i++) canvas.dispatchEvent(new WheelEvent("wheel", wheel));
        draw();
        return { zoom: before / (view.to - view.from), drift: middleOf(3, 100)[0] - x,
                 pixel: pixelAt(x - 12, y), tip: tipAt(x, y), stage: ranks[3].stage[100],
                 memory: !document.getElementById("memory-section").hidden };""",
    )
    assert answer["zoom"] > 15 and abs(answer["drift"]) < 25 and answer["pixel"][3] == 255
    assert f"of stage {answer['stage']}," in answer["tip"] and "layers: block" in answer["tip"]
    assert answer["memory"]


def test_the_page_names_the_layout_and_agrees_with_the_simulator(ppc):
    model = imported(ppc, "--dtype bf16 --stages 2 --tensor 4 --zero 3 --schedule ZB_V " + SIZES)
    report = ppc.json("simulate", model)
    answer = ask(
        ppc,
        model,
        """press("all");
        const [lane] = ranks[1].lanes, x = xOf((lane.start[0] + lane.end[0]) / 2);
        const [middle, top] = middleOf(0, 0);
        return { layout: textsOf("#layout span"), results: textsOf("#results span"), total,
                 peaks: textsOf("#peaks span"), curves: ranks.map((rank) => highest(rank.total)),
                 limit: measure().limit, drawn: showsLimit(measure()), pass: tipAt(middle, top),
                 lane: tipAt(x, TOP + rowHeight + boxHeight + 2), legend: textsOf("#legend span"),
                 estimated: textsOf("#estimated li") };""",
    )
    assert answer["layout"] == [
        "schedule ZB_V",
        "layout pipeline 2 \u00d7 tensor 4 \u00d7 context 1 \u00d7 data 2",
        "ZeRO 3",
        "stages 4",
        "microbatches 8 of size 2",
        "cluster 2 nodes \u00d7 8 h100",
    ]
    peaks = [rank["peak_bytes"] for rank in report["ranks"]]
    assert answer["total"] == round(1000 * report["issued_step_time_us"])
    assert answer["curves"] == peaks and answer["limit"] == 16 * GIB and answer["drawn"]
    assert answer["peaks"] == [f"rank {i}: {peak / GIB:.2f} GiB" for i, peak in enumerate(peaks)]
    assert answer["results"][0].startswith("estimated step time")
    assert answer["results"][1] == f"estimated peak memory {max(peaks) / GIB:.2f} GiB of 16.00 GiB"
    assert "fits in 16.00 GiB" in answer["estimated"][0]
    assert "collectives inside the layers" in answer["pass"]
    assert answer["lane"].startswith("weight gather of stage 1")
    assert {"weight gather", "gradient scatter", "optimizer step"} <= set(answer["legend"])


def test_the_sharding_of_another_framework_is_named(ppc):
    flags = "--bf16 --use-distributed-optimizer --num-experts 8 --expert-model-parallel-size 4"
    model = imported(
        ppc,
        f"{SIZES} --megatron='{flags}'",
        model_type="mixtral",
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    assert {"ZeRO 1", "expert 4"} <= set(ask(ppc, model, 'return textsOf("#layout span");'))


def test_an_order_from_elsewhere_is_not_given_the_name_of_the_models(ppc):
    order = ppc.write("order.csv", "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1\n")
    ppc.run("compile", ppc.write("model.txtpb", chain(microbatches=2)), "--schedule", order)
    answer = ask(ppc, "plan.pb", 'return textsOf("#layout span, #results span");')
    assert answer[0] == "schedule custom" and "step time 36.00 us" in answer


def test_a_long_step_opens_readable_and_is_summed_when_whole(ppc):
    rest = "schedule { kind: INTERLEAVED } partition { stages_per_rank: 4 }"
    answer = ask(
        ppc,
        ppc.write("model.txtpb", chain(64, ranks=16, microbatches=256, rest=rest)),
        """const width = xOf(ranks[0].end[0]) - LEFT;
        press("end");
        const end = view.to / total;
        press("all");
        const column = (x) => [1, boxHeight - 2].map((y) => pixelAt(x, TOP + 15 * rowHeight + y));
        return { width, end, overview: !byId("whole").hidden, idle: column(LEFT + 3),
                 busy: column(LEFT + 602),
                 paper: getComputedStyle(document.body).backgroundColor };""",
        "--blink-settings=preferredColorScheme=0",
    )
    assert answer["width"] == pytest.approx(16) and answer["end"] == pytest.approx(1)
    assert answer["overview"] and answer["paper"] == "rgb(20, 24, 30)"
    assert [pixel[3] for pixel in answer["idle"]] == [0, 0]
    forward, backward = answer["busy"]
    assert max(forward[:3]) == forward[2] > 0 and max(backward[:3]) == backward[1] > 0


def test_a_schedule_without_costs_is_drawn_as_lists(ppc):
    order = ppc.write("order.csv", "0F0,0B0\n1F0,1B0\n")
    tip = ask(ppc, order, "return tipAt(...middleOf(1, 1));")
    assert tip == "backward of stage 1, microbatch 0\nrank 1, operation 1"


def test_names_stay_text(ppc):
    name = "</script><img src=x onerror=document.title=1><!--"
    answer = ask(
        ppc,
        ppc.write("model.txtpb", chain(name=name, rest=f'name: "{name}"')),
        "return [document.title, document.images.length, tipAt(...middleOf(0, 0))];",
    )
    assert answer[:2] == [name, 0] and name in answer[2]


def test_the_deadlock_of_a_plan_is_drawn_in_place(ppc):
    ppc.run("compile", ppc.write("model.txtpb", chain(microbatches=2)), "-o", "plan.json")
    plan = json.loads((ppc.folder / "plan.json").read_text())
    ops = plan["train"]["ranks"][0]["ops"]
    ops.insert(2, ops.pop(next(i for i, op in enumerate(ops) if op["kind"] == "RECV")))
    answer = ask(
        ppc,
        ppc.write("plan.json", json.dumps(plan)),
        """const [x] = middleOf(0, 2);
        return { edge: pixelAt(x + 8, TOP), tip: tipAt(x, TOP + 5),
                 faults: document.getElementById("faults").textContent };""",
    )
    assert answer["edge"] == [0xC6, 0x28, 0x28, 255]
    assert answer["tip"].startswith("gradient receive of stage 0, microbatch 0")
    assert "2 ranks wait for each other" in answer["faults"]


def tuned(ppc, framework, config):
    options = f"{CLUSTER} --global-batch 32 --seq-len 2048 --for {framework} --html page.html"
    return ppc.json("tune", "--hf-config", config, *options.split())


def test_the_layouts_are_plotted_listed_and_ready_to_copy(ppc):
    layouts = tuned(ppc, "megatron", write_config(ppc))["layouts"]
    answer = ask_page(
        ppc,
        """const middle = (element) => {
          const { left, top, width, height } = element.getBoundingClientRect();
          return [left + width / 2, top + height / 2];
        };
        const hidden = points.filter((each) => document.elementFromPoint(...middle(each)) !== each);
        points[1].dispatchEvent(new FocusEvent("focus"));
        const tip = byId("tip").textContent, first = byId("settings").textContent;
        rows[2].click();
        byId("copy").click();
        return { hidden: hidden.length, tip, first, selected: getSelection().toString(),
                 best: textsOf(".best"), memory: textsOf("tbody td:nth-child(5)"),
                 places: stems.map(({ style }) => [style.left, style.top].map(parseFloat)),
                 limit: parseFloat(byId("limit").style.top), text: document.body.innerText };""",
    )
    assert answer["hidden"] == 0 and answer["best"] == ["1best"]
    assert answer["memory"][: len(layouts)] == [
        f"{layout['peak_bytes'] / GIB:.2f} GiB" for layout in layouts
    ]
    assert answer["tip"].startswith("Layout 2") and "estimate" in answer["text"]
    assert [answer["first"], answer["selected"]] == [layouts[0]["flags"], layouts[2]["flags"]]
    lefts, tops = zip(*answer["places"], strict=True)
    assert list(lefts) == sorted(lefts) and lefts[0] < lefts[-1]
    rooms = [16 * GIB - layout["peak_bytes"] for layout in layouts]
    drops = [top - answer["limit"] for top in tops[: len(layouts)]]
    assert max(drops) > 0
    assert drops == pytest.approx([room * max(drops) / max(rooms) for room in rooms], abs=0.1)


def test_the_layouts_page_has_deepspeeds_config_and_keeps_names_as_text(ppc):
    config = tuned(ppc, "deepspeed", write_config(ppc))["layouts"][0]["config"]
    name = "<img id=x>"  # A config cannot name its model, but the page must not rely on that.
    page = (ppc.folder / "page.html").read_text()
    ppc.write("page.html", page.replace('"name":"llama"', f'"name":"{name}"'))
    answer = ask_page(ppc, 'return [...textsOf("h1, #settings"), document.images.length];')
    assert answer[0] == f"Layouts of {name}" and json.loads(answer[1]) == config and answer[2] == 0
