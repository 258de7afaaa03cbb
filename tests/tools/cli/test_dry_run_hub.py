"""The hub, the verdict and the report of `ppc dry-run`, on jobs that need no PyTorch."""

import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

GIB = 1 << 30
LOOP = "for _ in range(10**9):\n    me.all_reduce()\n    me.step()"


class Job:
    def __init__(self, ppc):
        self.ppc = ppc
        ppc.write("client.py", (Path(__file__).parent / "dry_run_client.py").read_text())

    def script(self, text):
        self.ppc.write("train.py", "import os, time; from client import *\n" + text)
        return ["--", sys.executable, "-S", "train.py"]

    def command(self, body, size=2, before="pass"):
        """The body begins at line 3."""
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        return self.script(
            f"def main(me):\n{body}\ndef before(me):\n    {before}\nlaunch(main, {size}, before)\n"
        )

    def report(self, *words, status):
        done = self.ppc.run("dry-run", "--format=json", *words, status=status, timeout=60)
        assert "ppc-dry-run-" not in done.stdout
        return json.loads(done.stdout)

    def passes(self, body, *options, **shape):
        return self.report(*options, *self.command(body, **shape), status=0)

    def error(self, body, *options, status=1, **shape):
        report = self.report(*options, *self.command(body, **shape), status=status)
        (error,) = (each for each in report["diagnostics"] if each["severity"] == "error")
        assert report["proved"] == []
        return error


@pytest.fixture
def job(ppc, tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch") / ("long" * 30)  # too long for a socket's name
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    yield Job(ppc)
    assert list(scratch.iterdir()) == []


def lines(diagnostic):
    return [each["line"] for each in diagnostic["locations"] if each["file"] == "train.py"]


def said(text, lines):
    return any(text in line for line in lines)


def test_payloads_reach_their_readers(job):
    report = job.passes(
        """
        reply, data = me.all_reduce(payload=bytes([me.rank]) * (me.rank << 20))
        assert reply["sizes"] == [rank << 20 for rank in range(4)]
        assert data == b"".join(bytes([rank]) * (rank << 20) for rank in range(4))
        if me.rank == 0:
            first, second = me.isend(1, payload=b"one"), me.isend(1, payload=b"two")
            assert not me.ask("poll", id=first)[0]["done"]
            me.store("set", "polled")
            assert me.wait(second)[1] == me.wait(first)[1] == b""
        if me.rank == 1:
            me.store("get", "polled")
            first, second = me.irecv(0), me.irecv(0)
            assert me.ask("poll", id=first)[0]["done"]
            assert me.wait(second) == ({"from": 0, "sizes": [3]}, b"two")
            assert me.wait(first)[1] == b"one"
        me.step()
        """,
        size=4,
    )
    facts = [report[key] for key in ("ranks", "nodes", "steps", "cut_short", "passes")]
    assert facts == [4, 2, 1, False, 1]
    assert said("no limit on memory was checked", report["assumed"])


def test_store(job):
    job.passes(
        """
        assert me.store("check", "a")[0] == {"found": False}
        assert [me.store("add", "a", amount=n)[0]["value"] for n in (5, -7)] == [5, -2]
        me.store("append", "a", b"x")
        assert me.store("get", "a")[1] == b"-2x"
        assert me.store("compare_set", "b", b"oldnew", expected_size=3)[1] == b"old"
        assert me.store("count")[0] == {"value": 1}
        assert me.store("compare_set", "b", b"old", expected_size=0)[1] == b"old"
        assert me.store("compare_set", "b", b"oddnew", expected_size=3)[1] == b"old"
        assert me.store("compare_set", "b", b"oldnew", expected_size=3)[1] == b"new"
        assert me.store("count", scope="other")[0] == {"value": 0}
        assert [me.store("delete", "b")[0]["found"] for _ in "12"] == [True, False]
        """,
        size=1,
    )


def test_text_report(job):
    body = """
        me.memory((me.rank + 1) << 30)
        me.tell("read", what="item() \\x1b[2J \\udcff")
        me.tell("assume", text="the moon is round")
        me.step()
    """
    text = job.ppc.run("dry-run", "--device=H100", *job.command(body)).stdout
    assert text.startswith("verified: 2 ranks on 1 node, 1 step\n  proved: ")
    assert "peak memory: 2.00 GiB of 80.00 GiB, on rank 1, in step 1, at train.py:3\n" in text
    assert "activations 1.50 GiB, parameters 512" in text and "from model.py:7" in text
    assert "train.py:4: item()" in text and "on all ranks" in text and "\x1b" not in text
    assert text.count("the moon is round") == 1


@pytest.mark.parametrize(
    "body, code, where",
    [
        ("me.all_reduce(4 + me.rank)", "collective-mismatch", [3, 3]),
        ("me.all_reduce(signature=f'on {me.rank}')", "collective-mismatch", [3, 3]),
        ("if me.rank: me.all_reduce()", "collective-mismatch", [3, 6]),
        ("me.wait(me.isend(0) if me.rank else me.irecv(1, 5))", "shape-mismatch", [3, 3]),
        ("me.wait(me.irecv(1 - me.rank))", "deadlock", [3, 3]),
        ("me.store('get', 'absent') if me.rank else me.all_reduce()", "deadlock", [3, 3]),
        ("assert me.rank\nme.all_reduce()", "run-failed", [3]),
        (
            "me.all_reduce()\nif me.rank: os.kill(os.getpid(), 9)\nme.all_reduce()",
            "run-failed",
            [3],
        ),
    ],
)
def test_faults_end_the_run_and_stay_in_its_trace(job, body, code, where):
    error = job.error(body, "-o", "kept")
    assert (error["code"], lines(error)) == (code, where)
    assert job.ppc.errors("verify", "kept")


def test_a_mismatch_is_found_before_all_ranks_have_joined(job):
    error = job.error("me.all_reduce(4 + me.rank)", size=3, before="time.sleep(me.rank // 2 * 50)")
    assert error["code"] == "collective-mismatch"


def test_a_late_rank_is_awaited(job):
    job.passes("me.all_reduce()", before="time.sleep(me.rank / 2)")


def test_another_thread_may_free_a_rank(job):
    job.passes(
        """
        def later():
            time.sleep(0.5)
            me.tell("store", scope="", verb="set", key="late")
        import threading; threading.Thread(target=later).start()
        me.store("get", "late", threads=2)
        """,
        size=1,
    )


@pytest.mark.parametrize(
    "before, code, words",
    [
        ("assert me.rank == 0", "run-failed", "rank 1 raised AssertionError"),
        ("assert False", "run-failed", "raised AssertionError"),
        ("me.rank and os._exit(7)", "run-failed", "task 1 of the job failed with status 7"),
        ("me.rank and os._exit(0)", "world-size-mismatch", "rank 1 never came"),
    ],
)
def test_a_rank_that_never_joins(job, before, code, words):
    error = job.error("me.all_reduce()", before=before)
    assert error["code"] == code and words in error["message"]


def test_a_fault_that_blocks_no_rank_ends_a_long_job(job):
    error = job.error(
        """
        for _ in range(10**9):
            me.tell("read", what="item()")
            for post in me.isend(1 - me.rank), me.irecv(1 - me.rank): me.wait(post)
            me.step()
        """
    )
    assert error["code"] == "deadlock" and not said("Gloo", error["notes"])
    assert said("stand-in", error["notes"])


@pytest.mark.parametrize(
    "body, status, code",
    [
        ("me.tell('undecided', message='m', help='h'); me.all_reduce()", 3, "undecided"),
        ("raise NotImplementedError", 3, "undecided"),
        ("me.tell('refuse', code='bad-input', message='m', help='h')", 2, "bad-input"),
    ],
)
def test_verdicts_of_the_job(job, body, status, code):
    assert job.error(body, "-o", "kept", status=status)["code"] == code
    assert job.ppc.errors("verify", "kept")


def test_steps(job):
    report = job.passes(LOOP, "--steps=3", "-o", "kept")
    assert (report["steps"], report["cut_short"]) == (3, True)
    assert "steps 1 to 3; nothing after them" in report["assumed"][0]
    assert job.ppc.json("verify", "kept")["assumed"][0] == report["assumed"][0]


def test_a_collective_that_the_last_step_lacks_is_followed_up(job):
    error = job.error(
        """
        for _ in range(9):
            me.all_reduce()
            if me.rank: me.all_reduce(5)
            me.step()
        """,
        "--steps=1",
    )
    assert error["code"] == "collective-mismatch"


def test_steps_hide_no_death(job):
    error = job.error("if me.rank: os.kill(os.getpid(), 11)\nme.step()", "--steps=1")
    assert "rank 1 was ended by signal 11" in error["message"]


def test_timeout(job):
    body = "me.all_reduce()\nif me.rank: time.sleep(50)\nme.all_reduce()"
    error = job.error(body, "--timeout=5", "-o", "kept")
    assert error["code"] == "run-failed" and "--steps" in error["help"] and lines(error) == [4]
    assert job.ppc.errors("verify", "kept")


def test_interrupt(job):
    command = job.command("me.all_reduce()\nprint('ready', flush=True)\n" + LOOP)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = [job.ppc.program, "dry-run", "--timeout=30", *command]
    with subprocess.Popen(words, cwd=job.ppc.folder, **pipes) as process:
        assert "ready" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "was interrupted" in errors and "verified" not in out


@pytest.mark.parametrize("options", [[], ["--steps=1"]])
def test_a_collective_under_a_ranks_own_overflow_test(job, options):
    error = job.error("if not me.overflows():\n    me.all_reduce()\nme.step()", "-okept", *options)
    assert error["code"] == "collective-mismatch"
    assert said("rank 1 overflow, and it sees that in the test at train.py:3", error["notes"])
    assert job.ppc.errors("verify", "kept")[0]["code"] == "collective-mismatch"


@pytest.mark.parametrize("response", ["pass", "raise ValueError", "os._exit(3)"])
def test_an_overflow_that_is_no_fault(job, response):
    report = job.passes(
        f"""
        if me.overflows(): {response}
        me.tell("finite_test", step=0, backward=False)
        me.all_reduce()
        """
    )
    assert report["passes"] == 2 and said("test at train.py:3", report["proved"])
    assert said("train.py:4, which saw no overflow", report["assumed"])


def test_out_of_memory_is_reported_beside_a_fault(job):
    body = """
        me.tell("out_of_memory", step=2 - (me.rank > 0), requested=1 << 29, live=1 << 30)
        me.memory((2 + me.rank) << 30)
        me.all_reduce()
        me.all_reduce(me.rank)
    """
    report = job.report("--memory-gib=1", *job.command(body, size=3), status=1)
    mismatch, memory = report["diagnostics"]
    assert (mismatch["code"], memory["code"]) == ("collective-mismatch", "out-of-memory")
    assert (memory["witness"]["rank"], memory["witness"]["step"], lines(memory)) == (1, 2, [3])
    assert said("3.00 GiB at its peak", memory["notes"]) and said("ranks 0 and 2", memory["notes"])
    assert report["rank_peak_bytes"] == [2 * GIB, 3 * GIB, 4 * GIB]
    assert (report["peak_bytes"], report["memory_limit_bytes"]) == (4 * GIB, GIB)


def test_warnings(job):
    report = job.passes("me.memory(1000 << 20)", "--memory-gib=1", "--nodes=4")
    codes = [each["code"] for each in report["diagnostics"]]
    assert codes == ["out-of-memory", "world-size-mismatch"]


def test_a_script_that_trains_alone(job):
    alone = "me = Process(); me.memory(64); me.tell('step', count=1)\n"
    report = job.report(*job.script(alone), status=0)
    assert (report["ranks"], report["steps"], report["rank_peak_bytes"]) == (1, 1, [64])
    paused = job.script(alone + "me.ask('pause', forwards=1); time.sleep(50)")
    assert job.report("--steps=1", *paused, status=0)["cut_short"]
    job.report(*job.script(alone + "sys.exit(4)"), status=1)


def test_a_command_that_trains_nothing(job):
    (error,) = job.report("--", "true", status=1)["diagnostics"]
    assert error["code"] == "run-failed" and "nothing was checked" in error["message"]


def test_a_command_that_leaves_its_ranks_behind(job):
    command = job.script(
        "if os.fork() == 0:\n"
        "    me = Rank(0, 1); me.join(); me.store('set', 'joined'); time.sleep(50)\n"
        "Process().store('get', 'joined')"
    )
    (error,) = job.report(*command, status=1)["diagnostics"]
    assert error["message"] == "the command ended with 1 rank still running"


def test_too_many_ranks(job):
    assert "at most 1,024" in job.error("pass", size=1025, status=2)["message"]


@pytest.mark.parametrize("header", ["[1]", "{", '{"op": "meet"}', '{"op": "step", "count": []}'])
def test_a_malformed_frame(job, header):
    frame = f"struct.pack('<II', {len(header)}, 0) + {header.encode()}"
    command = job.script(f"Process().socket.sendall({frame}); time.sleep(50)")
    assert job.report(*command, status=1)["diagnostics"][0]["code"] == "internal-error"


def test_the_folder_for_the_trace(job):
    notes = job.ppc.write("notes/mine.txt", "mine")
    job.report("-o", "notes", *job.command("pass"), status=2)
    job.report("-o", "notes/mine.txt/trace", *job.command("pass"), status=2)
    assert list(notes.parent.iterdir()) == [notes]
    job.passes("pass", "-o", "deep/kept", size=3)
    job.report("-o", "deep/kept", "--", "false", status=1)
    assert "3 ranks" in job.ppc.json("verify", "deep/kept")["proved"][0]
    job.passes("pass", "-o", "deep/kept")
    assert len(list((job.ppc.folder / "deep/kept").glob("*.jsonl"))) == 2


@pytest.mark.parametrize("words", [[], ["true"], ["--device=h1000", "--", "true"], ["--steps=0"]])
def test_usage(job, words):
    job.report(*words, status=2)
