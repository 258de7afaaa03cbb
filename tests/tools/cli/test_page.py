"""The exported page, in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest
from models import chain

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium")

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
"""


def ask(ppc, source, script):
    """Exports `source`, runs `script` in the page as a user's actions, and returns its result."""
    ppc.run("export", source, "--to", "html", "-o", "page.html")
    page = (ppc.folder / "page.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    probe = f"""<script>{HELPERS}
        document.body.dataset.answer = JSON.stringify((() => {{ {script} }})());</script>"""
    path = ppc.write("probed.html", page + probe)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1400,900", "--dump-dom"]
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
        """const [x, y] = middleOf(3, 100), before = view.to - view.from;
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
