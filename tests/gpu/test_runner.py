"""The runner behind `tools/dev test-gpu`, on commands that need no build."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from checks import choose, main_checks
from runner import DETAIL_CHARACTERS, Check, Runner


def python(name, code, seconds=60, **options):
    return Check(name, [sys.executable, "-c", code], seconds, **options)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(*checks, cores=4):
        passed = Runner(checks, tmp_path, cores).run()
        return passed, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def has_ended(process):
    for _ in range(500):
        try:
            if Path(f"/proc/{process}/stat").read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_figures_are_shown_as_a_range(run):
    lines = '["off by {:.1f} s", 3, 1]\n["fine"]\n["off by {:.1f} s", 2]\n["{} calls", 4]\n'
    code = f"import os; open(os.environ['PPC_FIGURES'], 'w').write({lines!r})"
    passed, output = run(python("one", code))
    assert passed and output.startswith("ok      one")
    assert " s  off by 1.0 to 3.0 s; fine; 4 calls\n1 of 1 passed" in output


def test_a_failure_stops_only_what_needs_it(run, tmp_path):
    code = "[print('error', i) for i in range(9999)]; raise ValueError('the cause')"
    passed, output = run(python("a", code), python("b", "", needs="a"), python("c", ""), cores=1)
    assert not passed and len(output) < DETAIL_CHARACTERS
    assert "ValueError: the cause\nok      c" in output
    assert "1 of 3 passed" in output and "FAILED: a; not run: b." in output
    assert "error 0\n" in (tmp_path / "a.log").read_text()


def test_a_hang_is_located_and_leaves_no_process(run, tmp_path):
    code = """
import subprocess, time
def stuck_here(): time.sleep(600)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
stuck_here()
"""
    passed, output = run(python("hangs", code, seconds=5), python("next", "", is_alone=True))
    assert not passed and output.startswith("HUNG    hangs")
    assert "in stuck_here" in output and "ok      next" in output
    assert has_ended((tmp_path / "hangs.log").read_text().split()[0])


def test_checks_run_side_by_side_unless_one_must_be_alone(run):
    def meets(own, other):
        wait = f"while not os.path.exists('{other}'): time.sleep(0.01)"
        end = f"time.sleep(0.3); os.mkdir('{own}-ended')"
        return python(own, f"import os, time\nos.mkdir('{own}')\n{wait}\n{end}", ranks=2)

    alone = python("alone", "import os; os.rmdir('a-ended'); os.rmdir('b-ended')", is_alone=True)
    assert run(meets("a", "b"), meets("b", "a"), alone, cores=8)[0]


def test_a_signal_ends_the_run_with_a_summary(run):
    code = f"import os, time; os.kill({os.getpid()}, {int(signal.SIGTERM)}); time.sleep(600)"
    passed, output = run(python("long", code), python("later", ""), cores=1)
    assert not passed and "STOPPED: long; not run: later." in output


def test_a_named_check_brings_its_build():
    chosen = choose(main_checks(Path(), 1), ["zero", "memory"])
    assert [each.name for each in chosen] == ["build", "memory", "zero", "memory-others"]
