"""Runs the manual's examples, and compares what they print with what the pages show.

A `console` block is run, and must fail just if it shows an error. A block that opens with
`# From FILE` must be an excerpt of that sample, and the page must run the sample. A block that
opens with `# Not run here: REASON` is passed over. A guide may have no other kind of block.
In output and in excerpts, `...` stands for what is left out.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT, blocks, commands

GUIDES = ["docs/check-my-job.md", "docs/choose-a-layout.md", "docs/train-my-model.md"]
PAGES = ["README.md", *GUIDES, "docs/torch-schedules.md"]
NOT_RUN = "# Not run here: "
BIN = Path(os.environ.get("PPC_BIN", ROOT / "build" / "bin"))
ENVIRONMENT = os.environ | {
    "PATH": os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]]),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # Or torchrun prints a banner.
}
# A dry run reports its progress by the clock.
PROGRESS = re.compile(r"^ppc dry-run: .*\d s(;.*)?\n", re.MULTILINE)
# Processors round differently, and training adds that up.
LOSS, LOSS_TOLERANCE = r"(?<=loss )\d+\.\d+", 1e-3


def shows(shown: str, actual: str) -> bool:
    pattern = ""
    for line in shown.splitlines():
        if line.strip() == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pieces = (re.escape(piece) for piece in re.sub(LOSS, "\0", line).split("..."))
            pattern += ".*".join(pieces).replace("\0", r"(\d+\.\d+)") + r"\n"
    found = re.fullmatch(pattern, actual)
    return found is not None and all(
        abs(float(one) - float(other)) <= LOSS_TOLERANCE
        for one, other in zip(re.findall(LOSS, shown), found.groups(), strict=True)
    )


def run(command: str, folder: Path) -> tuple[int, str]:
    environment = dict(ENVIRONMENT)
    if "dry-run" in command.split():
        del environment["CUDA_VISIBLE_DEVICES"]  # It would hide the pretended GPUs too.
    # The test already runs in the environment that `tools/dev run` would enter.
    process = subprocess.Popen(
        ["bash", "-c", command.removeprefix("tools/dev run ")],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        # On SIGTERM, torchrun and ppc stop the ranks that they started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    return process.returncode, PROGRESS.sub("", output)


def commands_of(page: str) -> list:
    consoles = [block for block in blocks(ROOT / page) if block.language == "console"]
    runnable = [block for block in consoles if not block.text.startswith(NOT_RUN)]
    return [command for block in runnable for command in commands(block)]


@pytest.mark.parametrize("page", PAGES)
def test_commands_print_what_is_shown(page, tmp_path):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    assert commands_of(page)
    for command in commands_of(page):
        status, output = run(command.text, tmp_path)
        report = f"$ {command.text}\n{page} shows:\n{command.output}\nbut it printed:\n{output}"
        if not shows(command.output, output):
            pytest.fail(report, pytrace=False)
        is_error = re.search(r"^(error\[|::error )", command.output, re.MULTILINE) is not None
        assert (status != 0) == is_error, f"`{command.text}` exited with {status}:\n{output}"


def unindented(text: str) -> str:
    return "".join(line.strip() + "\n" for line in text.splitlines())


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_shows_only_code_that_runs(page):
    for block in blocks(ROOT / page):
        first, _, rest = block.text.partition("\n")
        if block.language == "console" or first.startswith(NOT_RUN):
            continue
        assert first.startswith("# From samples/"), f"nothing checks this block:\n{block.text}"
        sample = first.removeprefix("# From ")
        source = unindented((ROOT / sample).read_text())
        assert shows(f"...\n{unindented(rest)}...", source), f"{sample} does not have:\n{rest}"
        assert any(sample in command.text.split() for command in commands_of(page))


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        ("peak 3.32 GiB\nstep 1 loss 2.5000\ndone", True),
        ("...\nstep 1 loss 2.5004\n...", True),
        ("peak ... GiB\n...", True),
        ("peak 3.33 GiB\n...", False),
        ("...\nstep 1 loss 2.5100\n...", False),
        ("peak 3.32 GiB\ndone", False),
        ("peak 3.32 GiB", False),
        ("peak ... done", False),
        ("", False),
    ],
)
def test_only_a_loss_and_what_is_left_out_may_differ(shown, is_right):
    assert shows(shown, "peak 3.32 GiB\nstep 1 loss 2.5000\ndone\n") == is_right
