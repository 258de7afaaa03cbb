"""Records real PyTorch jobs on Gloo, and verifies their traces."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import Ppc

JOBS = Path(__file__).resolve().parent / "recorded" / "jobs.py"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    ppc = Ppc(tmp_path_factory.mktemp("jobs"))
    ppc.run(
        "record", "--timeout", 400, "--", sys.executable, JOBS, "trace", status=None, timeout=500
    )
    return ppc


def line_of(mark):
    lines = JOBS.read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if line.endswith(f"# at: {mark}"))


def lines_in(error):
    return [each.get("line") for each in error["locations"] if each["file"] == str(JOBS)]


def only_error(ppc, *words):
    (error,) = ppc.errors("verify", *words)
    return error


def posts(ppc, job, rank=0, event="post"):
    (log,) = (ppc.folder / job).glob(f"rank-{rank}-*.jsonl")
    entries = map(json.loads, log.read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


@pytest.mark.parametrize(
    "job",
    [
        *("batched_exchange", "functional_messages", "ring_of_batches", "every_collective"),
        *("ddp", "fsdp", "pipelining", "chosen_backends"),
    ],
)
def test_a_healthy_run_raises_no_alarm(recorded, job):
    report = recorded.json("verify", job, "--cross-check")
    assert report["diagnostics"] == []
    assert "only the run that was recorded" in report["assumed"][0]
    assert not any("no wait was seen" in line for line in report["assumed"])
    assert len(posts(recorded, job)) > 2


def test_ddp_gradient_reductions_are_recorded(recorded):
    reductions = [post for post in posts(recorded, "ddp") if post["op"] == "all_reduce"]
    assert [post["in"] for post in reductions] == [[["float32", [5 * 3 + 3]]]] * 3


def test_a_batch_keeps_its_boundaries(recorded):
    assert [post.get("batch") for post in posts(recorded, "batched_exchange")] == [None, 1, 1]


def test_a_batch_that_is_made_in_cpp_keeps_its_boundaries(recorded):
    batches = [post.get("batch") for post in posts(recorded, "functional_messages")]
    assert batches == [None, 1, 1, None]


def test_each_call_is_logged_with_the_backend_that_ran_it(recorded):
    groups = posts(recorded, "chosen_backends", event="group")
    reductions = [post for post in posts(recorded, "chosen_backends") if post["op"] == "all_reduce"]
    assert [groups[post["group"]]["backend"] for post in reductions] == ["cpu:gloo", "gloo"]


def test_losses_that_are_reduced_together_by_mistake(recorded):
    (warning,) = recorded.json("verify", "one_more_validation_batch")["diagnostics"]
    assert warning["code"] == "collective-mismatch"
    assert lines_in(warning) == [line_of("training"), line_of("validation")]


def test_lines_are_told_apart_behind_any_number_of_helpers(recorded):
    (warning,) = recorded.json("verify", "crossed_behind_helpers")["diagnostics"]
    for mark in ("deep-training", "deep-validation"):
        assert f"from jobs.py:{line_of(mark)}" in warning["message"]
    assert all(note.count(" < ") <= 3 for note in warning["notes"])
    sites = posts(recorded, "crossed_behind_helpers", event="site")
    assert all(len(each["frames"]) < 12 for each in sites)


def test_ranks_may_take_turns_to_run_out_of_data_under_join(recorded):
    assert recorded.json("verify", "uneven_inputs")["diagnostics"] == []


def test_a_skip_connection_is_reported_with_the_calls_of_all_ranks(recorded):
    (warning,) = recorded.json("verify", "skip_connection")["diagnostics"]
    labels = [where["label"] for where in warning["locations"]]
    assert labels == ["recv on rank 1", "send on rank 0", "recv on rank 2"]


def test_roots_are_global_ranks(recorded):
    broadcast = next(p for p in posts(recorded, "every_collective", 1) if p["op"] == "broadcast")
    assert broadcast["root"] == 2


def test_half_into_float(recorded):
    error = only_error(recorded, "half_into_float")
    assert error["code"] == "dtype-mismatch"
    assert error["message"] == "rank 0 sends f16[4, 8], but rank 1 receives f32[4, 8]"
    assert lines_in(error) == [line_of("half-send"), line_of("float-recv")]


def test_the_log_survives_an_abort(recorded):
    assert only_error(recorded, "receiver_aborts")["code"] == "shape-mismatch"


def test_broadcast_sizes(recorded):
    error = only_error(recorded, "broadcast_sizes")
    assert error["code"] == "collective-mismatch"
    assert "rank 0 has f32[4] where rank 1 has f32[5]" in error["message"]
    assert lines_in(error) == [line_of("broadcast")] * 2


def test_skipped_collective(recorded):
    error = only_error(recorded, "skipped_collective")
    assert error["code"] == "collective-mismatch"
    assert "rank 1 never does" in error["message"]
    assert lines_in(error)[0] == line_of("skipped")


def test_a_deadlock_that_gloo_hides(recorded):
    error = only_error(recorded, "both_isend_first")
    assert error["code"] == "deadlock"
    assert lines_in(error) == [line_of("isend")] * 2
    assert "this works on Gloo, but can hang on NCCL" in error["notes"]
    recorded.json("verify", "both_isend_first", "--semantics", "posted")


def test_a_hang_that_happened(recorded):
    error = only_error(recorded, "both_recv_first")
    assert error["code"] == "deadlock"
    assert lines_in(error) == [line_of("recv-first")] * 2


def test_a_rank_that_is_stuck_elsewhere(recorded):
    error = only_error(recorded, "one_rank_sleeps")
    assert (error["code"], error["witness"]) == ("run-failed", {"rank": 1})
    assert lines_in(error)[0] == line_of("sleep")


def test_the_first_exception_is_the_cause(recorded):
    error = only_error(recorded, "one_rank_raises")
    assert error["message"] == "rank 2 raised ValueError: no such shard"
    assert lines_in(error) == [line_of("raise")]


def test_a_skipped_new_group(recorded):
    error = only_error(recorded, "skipped_new_group")
    assert error["code"] == "collective-mismatch"
    assert line_of("new-group") in lines_in(error)


@pytest.mark.parametrize(
    "job, code", [("tags_cross", "crossed-messages"), ("any_source", "unmatched-recv")]
)
def test_what_only_gloo_can_do(recorded, job, code):
    assert only_error(recorded, job)["code"] == code
    recorded.json("verify", job, "--semantics", "posted")


@needs_torch
def test_torchrun(ppc, samples, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = ppc.run(
        "record",
        "-o",
        "my trace",
        "--timeout",
        100,
        "--",
        *ppc.torchrun,
        samples / "record" / "exchange.py",
    )
    assert "recorded 2 ranks; now run `ppc verify 'my trace'`" in done.stdout
    assert only_error(ppc, "my trace")["code"] == "deadlock"


# PyTorch is slow to import, so each case is a child, whose status the parent ignores.
ENDINGS = """
import os, sys, torch, torch.distributed as dist
for case in range(5):
    if os.fork() == 0:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.futures.wait_all([dist.all_reduce(torch.ones(1), async_op=True).get_future()])
        try:
            os._exit(3) if case == 0 else sys.exit(0 if case == 1 else 3)
        except SystemExit:
            if case < 3:
                raise
        finally:
            dist.destroy_process_group()
        if case == 3:
            sys.exit()
        break
    os.wait()
"""


@needs_torch
def test_exit_statuses_and_lists_of_futures(ppc, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ppc.run("record", "--timeout", 100, "--", sys.executable, ppc.write("job.py", ENDINGS))
    for case, failed in enumerate([True, False, True, False, False]):
        log = ppc.folder / "trace" / f"rank-0-of-1{f'.run-{case + 1}' if case else ''}.jsonl"
        ppc.write(f"{case}/rank-0-of-1.jsonl", log.read_text())
        if failed:
            assert only_error(ppc, case)["message"] == "rank 0 raised SystemExit: 3"
        else:
            assert "no wait was seen" not in " ".join(ppc.json("verify", case)["assumed"])


# Each child has a PyTorch that differs from the one that the recorder knows.
OTHER_PYTORCH = """
import os, torch, torch.distributed as dist
c10d = dist.distributed_c10d
for case in range(7):
    if os.fork() == 0:
        library = torch.library.Library("c10d", "FRAGMENT")
        if case == 0:
            del dist.Work.get_future
        if case == 1:
            c10d._new_process_group_helper = c10d._new_process_group_helper.__wrapped__
        if case == 2:
            del torch.library.Library.impl
        if case >= 5:
            torch.__version__ = "2.9.1" if case == 5 else "2.11.0a0+git"
        if case in (3, 4):
            library.define("new_(Tensor x, __torch__.torch.classes.c10d.ProcessGroup g) -> Tensor")
            library.impl("new_", lambda x, g: x + 1, "CPU")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if case == 3:
            assert torch.ops.c10d.new_(torch.ones(1), dist.group.WORLD.boxed()) == 2
        os._exit(0)
    assert os.wait()[1] == 0
"""


@needs_torch
def test_what_the_recorder_cannot_hook_is_a_gap(ppc, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ppc.run("record", "--timeout", 100, "--", sys.executable, ppc.write("job.py", OTHER_PYTORCH))
    gaps = ["hook `Work.get_future`", "init_process_group", "hook `c10d::", "new_: ", None]
    for case, gap in enumerate([*gaps, "PyTorch 2.9.1 is older than 2.11", None]):
        log = ppc.folder / "trace" / f"rank-0-of-1{f'.run-{case + 1}' if case else ''}.jsonl"
        ppc.write(f"{case}/rank-0-of-1.jsonl", log.read_text())
        if gap is None:
            assert ppc.json("verify", case)["diagnostics"] == []
        else:
            assert gap in ppc.errors("verify", case, status=3)[0]["message"]


# A child that starts a grandchild in a session of its own, as torchrun does. Both ignore SIGTERM
# if asked to.
FAMILY = """
import os, signal, sys, time
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
open(f"pid-{os.getpid()}", "w").close()
time.sleep(60)
"""


def survivors(ppc):
    ids = [path.name[4:] for path in ppc.folder.glob("pid-*")]
    assert len(ids) == 2
    return [each for each in ids if Path("/proc", each).exists()]


def test_the_timeout_ends_its_own_processes_and_no_others(ppc):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            done = ppc.run(
                "record", "--timeout", 2, "--", sys.executable, "-c", FAMILY, "stubborn", status=1
            )
            assert "stopped after 2 seconds" in done.stderr
            assert survivors(ppc) == []
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_stopping_ppc_stops_the_command(ppc):
    command = [ppc.program, "record", "--timeout", "50", "--", sys.executable, "-c", FAMILY]
    with subprocess.Popen(command, cwd=ppc.folder, stderr=subprocess.PIPE, text=True) as record:
        while len(list(ppc.folder.glob("pid-*"))) < 2 and record.poll() is None:
            time.sleep(0.05)
        record.send_signal(signal.SIGTERM)
        assert "interrupted" in record.communicate(timeout=60)[1]
    assert survivors(ppc) == []


def test_arguments_and_the_users_sitecustomize_are_kept(ppc, monkeypatch):
    ppc.write("mine/sitecustomize.py", "print('mine ran')")
    monkeypatch.setenv("PYTHONPATH", os.fspath(ppc.folder / "mine"))
    words = ["[a,b]", "--help", "$HOME", "", "--", "--format", "json"]
    done = ppc.run(
        "record", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words, status=1
    )
    assert done.stdout == f"mine ran\n{words}\n"
    assert "nothing was recorded" in done.stderr


def test_nothing_is_lost_to_a_mistake(ppc):
    notes = ppc.write("notes/outcome.json", "mine")
    assert "is not a trace" in ppc.run("record", "-o", "notes", "--", "true", status=2).stderr
    assert notes.read_text() == "mine"
    ppc.run("record", "--", "true", status=1)
    log = ppc.write("trace/rank-0-of-1.jsonl", "earlier")
    assert "cannot start" in ppc.run("record", "--", "./no-such-program", status=2).stderr
    assert log.read_text() == "earlier"
    assert "would be lost" in ppc.run("record", "--", "cat", log, status=2).stderr
    assert log.read_text() == "earlier"


# Ranks that start their logs at once, as init_process_group makes them do.
RANKS = """
import os, sys, _ppc_log
for rank in range(4):
    if os.fork() == 0:
        log = _ppc_log.Log("trace", rank, 4, sys.argv[1])
        if sys.argv[1] != "silent":
            log.write("post")
        log.end()
        os._exit(0)
for rank in range(4):
    os.wait()
sys.exit(int(sys.argv[2]))
"""


def record_ranks(ppc, mark, status=0):
    ppc.run("record", "--", sys.executable, "-c", RANKS, mark, status, status=status)
    return files_in(ppc.folder / "trace")


def files_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "command, status",
    [
        (["true"], 1),
        ([sys.executable, "tarin.py"], 1),
        (["sh", "-c", "kill -TERM $PPID; sleep 60"], 1),
        (["sh", "-c", "kill -KILL $PPID"], -signal.SIGKILL),
    ],
)
def test_a_run_that_records_nothing_leaves_the_earlier_trace(ppc, command, status):
    earlier = record_ranks(ppc, "first")
    ppc.run("record", "--", *command, status=status)
    assert files_in(ppc.folder / "trace") == earlier
    later = record_ranks(ppc, "second")
    assert later.keys() == earlier.keys() and len(later) == 5
    assert all("second" in text for text in later.values())
    assert not (ppc.folder / "trace/.recorder/earlier").exists()


def test_a_run_that_fails_keeps_the_earlier_trace_aside(ppc):
    earlier = record_ranks(ppc, "first")
    assert all("second" in text for text in record_ranks(ppc, "second", status=1).values())
    assert files_in(ppc.folder / "trace/.recorder/earlier") == earlier


@pytest.mark.parametrize("end, status", [("exit 0", 1), ("exit 3", 1), ("kill -KILL $PPID", -9)])
def test_runs_without_communication_never_displace_a_trace_that_has_some(ppc, end, status):
    earlier = record_ranks(ppc, "first")
    silent = "sh", "-c", f'"$0" -c "$1" silent 0; {end}', sys.executable, RANKS
    ppc.run("record", "--", *silent, status=status)
    again = ppc.run("record", "--", sys.executable, "-c", RANKS, "silent", 1, status=1)
    assert files_in(ppc.folder / "trace") == earlier
    assert "`ppc verify trace/.recorder/empty`" in again.stderr
    ppc.run("verify", "trace/.recorder/empty", status=1)
    assert all("second" in text for text in record_ranks(ppc, "second").values())
    assert not (ppc.folder / "trace/.recorder/empty").exists()


def test_a_rank_that_was_killed_while_it_moved_the_earlier_trace_loses_none_of_it(ppc):
    earlier = record_ranks(ppc, "first")
    move = "mv to-replace replacing; mkdir earlier; mv ../rank-1* earlier"
    ppc.run("record", "--", "sh", "-c", f"cd trace/.recorder; {move}", status=1)
    assert files_in(ppc.folder / "trace") == earlier


@pytest.mark.parametrize(
    "words", [[], ["true"], ["-o", "trace", "--"], ["--timeout", "-1", "--", "true"]]
)
def test_usage(ppc, words):
    assert "ppc record --help" in ppc.run("record", *words, status=2).stderr
