"""The rules for traces, on logs that are written here, so that they need no PyTorch."""

import json
import random

import pytest


class Rank:
    def __init__(self, job, rank):
        self.job, self.rank, self.entries, self.posts, self.groups = job, rank, [], 0, 0
        self.add("start", format="ppc-trace", version=1)
        for line in range(20):
            self.add("site", id=line, frames=[{"file": "train.py", "line": line, "function": "f"}])
        self.group("0", range(job.world), job.backend, job.eager)
        self.call("init_process_group")

    def add(self, event, **fields):
        self.job.clock += 1
        self.entries.append({"event": event, **fields, "us": self.job.clock})

    def group(self, name, ranks, backend="gloo", eager=False):
        self.add("group", id=self.groups, name=name, ranks=[*ranks], backend=backend, eager=eager)
        self.groups += 1

    def post(self, op, shape=None, line=1, group=0, dtype="float32", **fields):
        if shape is not None:
            fields["out" if op == "recv" else "in"] = [[dtype, shape]]
        self.add("post", id=self.posts, group=group, site=line, op=op, **fields)
        self.posts += 1
        return self.posts - 1

    def wait(self, post, ends=True):
        self.add("wait", id=post, site=1)
        if ends:
            self.add("done", id=post)

    def call(self, *args, ends=True, **fields):
        self.wait(self.post(*args, **fields), ends)


class Job:
    def __init__(self, ppc, world=2, backend="gloo", eager=False):
        self.ppc, self.world, self.backend, self.eager, self.clock = ppc, world, backend, eager, 0
        self.ranks = [Rank(self, rank) for rank in range(world)]

    def save(self, unfinished=(), folder=lambda rank: "trace"):
        for each in self.ranks:
            end = [] if each.rank in unfinished else [{"event": "end", "us": self.clock}]
            text = "".join(json.dumps(entry) + "\n" for entry in each.entries + end)
            self.ppc.write(f"{folder(each.rank)}/rank-{each.rank}-of-{self.world}.jsonl", text)

    def errors(self, *words, unfinished=()):
        self.save(unfinished)
        done = self.ppc.run("verify", "trace", "--format", "json", *words, status=None)
        errors = json.loads(done.stdout)["diagnostics"]
        assert (done.returncode == 0) == (errors == [])
        return errors

    def codes(self, *words, **options):
        return [error["code"] for error in self.errors(*words, **options)]

    def message(self, source, target, sent, received=None, line=1, **fields):
        self.ranks[source].call("send", sent, line, peer=target, **fields)
        self.ranks[target].call("recv", received or sent, line + 1, peer=source, **fields)


@pytest.mark.parametrize(
    "sent, received, codes",
    [
        ([4, 8], [32], []),
        ([2, 3, 8], [6, 8], []),
        ([1, 5, 8], [5, 1, 8], []),
        ([4, 8], [8, 4], ["shape-mismatch"]),
        ([4, 8], [8, 8], ["shape-mismatch"]),
        ([0, 8], [8], ["shape-mismatch"]),
    ],
)
def test_shapes(ppc, sent, received, codes):
    job = Job(ppc)
    job.message(0, 1, sent, received)
    assert job.codes() == codes


def test_what_follows_from_a_fault_is_left_out(ppc):
    job = Job(ppc, 3)
    job.message(1, 2, [4], [8], line=3)
    job.message(2, 0, [8], [4], line=5)
    job.ranks[0].call("barrier")
    (error,) = job.errors()
    assert [where["line"] for where in error["locations"]] == [3, 4]


def test_independent_faults_are_all_reported_and_replicas_once(ppc):
    job = Job(ppc, 6)
    job.message(0, 1, [4], [8], line=3)
    job.message(2, 3, [4], [8], line=3)
    job.message(4, 5, [4], [8], line=7)
    first, second = job.errors()
    assert "these lines also fail on rank 2" in first["notes"]
    assert second["witness"] == {"rank": 4, "peer": 5}


def test_the_skipped_call_is_found_among_calls_that_look_alike(ppc):
    job = Job(ppc)
    for rank, lines in zip(job.ranks, ([3, 4, 5, 6], [3, 5, 6]), strict=True):
        for line in lines:
            rank.call("all_reduce", [2], line)
    (error,) = job.errors()
    assert error["locations"][-1]["line"] == 4
    assert "rank 1 seems to have skipped" in error["locations"][-1]["label"]


def types(*sizes):
    return [["float32", [size]] for size in sizes]


@pytest.mark.parametrize(
    "op, first, second",
    [
        ("broadcast", {"root": 0}, {"root": 1}),
        ("all_reduce", {"reduce": "sum"}, {"reduce": "max"}),
        ("all_reduce", {"in": types(2)}, {"in": [["int32", [2]]]}),
        ("all_gather", {"in": types(2), "out": types(2, 2)}, {"in": types(3), "out": types(3, 3)}),
        ("gather", {"in": types(2), "out": types(2, 2), "root": 0}, {"in": types(3), "root": 0}),
        ("scatter", {"out": types(3), "root": 1}, {"in": types(2, 2), "out": types(2), "root": 1}),
        (
            "all_to_all",
            {"in": types(1, 2), "out": types(1, 1)},
            {"in": types(1, 1), "out": types(1, 1)},
        ),
        (
            "reduce_scatter_tensor",
            {"in": types(4), "out": types(2)},
            {"in": types(6), "out": types(3)},
        ),
    ],
)
def test_collective_arguments(ppc, op, first, second):
    job = Job(ppc)
    job.ranks[0].call(op, **first)
    job.ranks[1].call(op, **second)
    assert job.codes() == ["collective-mismatch"]


def test_groups_entered_in_opposite_orders(ppc):
    job = Job(ppc)
    for rank in job.ranks:
        rank.group("1", [0, 1])
        rank.call("barrier", group=rank.rank, ends=False)
    assert job.codes(unfinished=[0, 1]) == ["deadlock"]


@pytest.mark.parametrize(
    "backend, eager, codes",
    [("gloo", False, ["unmatched-send"]), ("nccl", False, ["unmatched-send"]), ("nccl", True, [])],
)
def test_a_batched_send_into_a_lone_receive(ppc, backend, eager, codes):
    job = Job(ppc, 2, backend, eager)
    job.ranks[0].call("send", [2], peer=1, batch=1)
    job.ranks[1].call("recv", [2], peer=0)
    assert job.codes() == codes


@pytest.mark.parametrize("group, codes", [(0, ["deadlock"]), (1, [])])
def test_a_gloo_group_beside_nccl_keeps_gloos_rules(ppc, group, codes):
    job = Job(ppc, 2, "nccl")
    for rank in job.ranks:
        rank.group("1", [0, 1])
        for post in [
            rank.post(op, [2], peer=1 - rank.rank, group=group) for op in ("send", "recv")
        ]:
            rank.wait(post)
    assert job.codes() == codes


@pytest.mark.parametrize("default", ["undefined", "cuda:nccl", "cpu:gloo,cuda:nccl", "ucc"])
def test_only_a_known_host_backend_escapes_nccls_rules(ppc, default):
    job = Job(ppc, 2, default)
    for rank in job.ranks:
        rank.group("1", [0, 1], "nccl")
        for post in [rank.post(op, [2], peer=1 - rank.rank) for op in ("send", "recv")]:
            rank.wait(post)
    assert job.codes() == ["deadlock"]


@pytest.mark.parametrize("barrier, codes", [(False, ["collective-mismatch"]), (True, [])])
def test_the_first_batch_of_a_group_needs_every_member(ppc, barrier, codes):
    job = Job(ppc, 3)
    for rank in job.ranks * barrier:
        rank.call("barrier")
    job.message(0, 1, [2], batch=1 + barrier)
    assert job.codes() == codes


def test_on_nccl_the_rank_that_never_came_is_blamed_and_not_those_that_aborted(ppc):
    job = Job(ppc, 3, "nccl")
    for rank in job.ranks[:2]:
        rank.call("all_reduce", [2])
    ppc.write("trace/rank-2-of-3.stack", '  File "train.py", line 17 in save\n')
    (error,) = job.errors(unfinished=range(3))
    assert (error["witness"], error["locations"][0]["line"]) == ({"rank": 2}, 17)


def random_sound_job(ppc, chance):
    job = Job(ppc, chance.randint(2, 4))
    for _ in range(12):
        if chance.random() < 0.3:
            for rank in job.ranks:
                rank.call("all_reduce", [3])
        else:
            job.message(*chance.sample(range(job.world), 2), [chance.randint(1, 3)])
    return job


@pytest.mark.parametrize("seed", range(25))
def test_a_sound_run_that_is_cut_anywhere_blames_no_call(ppc, seed):
    chance = random.Random(seed)
    job = random_sound_job(ppc, chance)
    assert job.codes("--cross-check") == []
    for rank in job.ranks:
        del rank.entries[chance.randint(25, len(rank.entries)) :]
    assert job.codes("--cross-check", unfinished=range(job.world)) == ["run-failed"]


@pytest.mark.parametrize("seed", range(25))
def test_one_lost_call_is_never_passed(ppc, seed):
    chance = random.Random(seed)
    job = random_sound_job(ppc, chance)
    posts = [(r, e) for r in job.ranks for e in r.entries if e["event"] == "post" and e["id"] > 0]
    rank, post = chance.choice(posts)
    rank.add("refused", id=post["id"], error="ValueError: caught and ignored")
    assert job.codes() != []


def test_relying_on_concurrent_streams_is_stated_and_warned_of(ppc):
    job = Job(ppc)
    for rank in job.ranks:
        rank.group("1", [0, 1])
        for post in [rank.post("barrier", group=group) for group in (rank.rank, 1 - rank.rank)]:
            rank.wait(post)
    job.save()
    report = ppc.json("verify", "trace")
    assert any("really run concurrently" in line for line in report["assumed"])
    (warning,) = report["diagnostics"]
    assert (warning["severity"], warning["code"]) == ("warning", "deadlock")
    assert job.codes("--semantics", "strict") == ["deadlock"]
    assert job.codes("--semantics", "posted") == []


@pytest.mark.parametrize("world", [3, 5])
def test_a_cycle_through_batches_names_every_rank_in_it(ppc, world):
    """Rank 1 receives and then sends. The other ranks' batches tie its two calls together."""
    job = Job(ppc, world)
    job.ranks[1].call("recv", [2], line=3, peer=0, batch=1)
    job.ranks[1].call("send", [2], line=4, peer=2, batch=2)
    for rank in job.ranks[:1] + job.ranks[2:]:
        rank.post("recv", [2], line=10 + rank.rank, peer=(rank.rank - 1) % world, batch=1)
        rank.call("send", [2], line=10 + rank.rank, peer=(rank.rank + 1) % world, batch=1)
    (error,) = job.errors("--semantics", "strict")
    assert error["message"] == f"{world} ranks wait for each other in a cycle"
    lines = [where["line"] for where in error["locations"]]
    assert lines == [3, 10, *range(9 + world, 11, -1)]
    assert "until rank 0 ends the batch that has a send of f32[2] to rank 1" in error["notes"][0]
    assert "until rank 1 reaches a send of f32[2] to rank 2" in error["notes"][world - 1]


def test_background_waits_are_said_to_be_left_out(ppc):
    job = Job(ppc)
    for rank in job.ranks:
        rank.add("wait", id=rank.post("barrier"), site=1, background=True)
    job.save()
    assert "2 waits on background threads" in " ".join(ppc.json("verify", "trace")["assumed"])


def test_a_cycle_on_background_threads_is_not_blamed_on_the_network(ppc):
    job = Job(ppc)
    for rank in job.ranks:
        rank.group("1", [0, 1])
        for group in (rank.rank, 1 - rank.rank):
            post = rank.post("barrier", group=group)
            rank.add("wait", id=post, site=1, background=True)
            rank.add("done", id=post, error="RuntimeError: Timed out")
    (error,) = job.errors()
    assert "4 waits on background threads" in " ".join(error["notes"])
    assert "probably a deadlock" in error["help"]


def test_a_gap_is_never_passed(ppc):
    job = Job(ppc)
    job.ranks[1].add("gap", why="a new operator")
    job.save()
    (error,) = ppc.errors("verify", "trace", status=3)
    assert error["message"] == "the log of rank 1 has a gap: a new operator"


def test_a_failed_command_is_never_passed(ppc):
    ppc.write("trace/outcome.json", '{"status": 3, "timed_out": false}')
    assert Job(ppc).codes() == ["run-failed"]


def test_a_rank_that_never_came(ppc):
    job = Job(ppc)
    del job.ranks[1], job.ranks[0].entries[-1]
    assert job.codes(unfinished=[0]) == ["world-size-mismatch"]


def test_the_traces_of_several_nodes(ppc):
    Job(ppc).save(folder=lambda rank: f"trace/node-{rank}")
    ppc.json("verify", "trace")
    assert "no log of rank 1" in ppc.errors("verify", "trace/node-0", status=2)[0]["message"]


def test_a_line_cut_by_a_kill_is_dropped_and_windows_line_ends_are_read(ppc):
    job = Job(ppc)
    job.message(0, 1, [4], [8])
    job.save(unfinished=[1])
    log = ppc.folder / "trace" / "rank-1-of-2.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b'{"event": "po')
    assert [error["code"] for error in ppc.errors("verify", "trace")] == ["shape-mismatch"]


@pytest.mark.parametrize(
    "old, new, words",
    [
        ('"version": 1', '"version": 2', "format version"),
        ('"peer": 0', '"peer": 7', "impossible peer"),
        ('"peer": 0', '"peer": 0 0', "not a JSON object"),
        ('"op": "recv"', '"op": 3', "wrong type"),
        ('"post", "id": 1', '"post", "id": 2', "out of sequence"),
        ('"wait", "id": 1', '"wait", "id": 9', "impossible post"),
        ('"ranks": [0, 1]', '"ranks": [0]', "lacks this one"),
    ],
)
def test_a_damaged_log(ppc, old, new, words):
    job = Job(ppc)
    job.message(0, 1, [4])
    job.save()
    log = ppc.folder / "trace" / "rank-1-of-2.jsonl"
    log.write_text(log.read_text().replace(old, new))
    (error,) = ppc.errors("verify", "trace", status=2)
    assert words in error["message"]
    assert error["locations"][0]["line"] > 0
