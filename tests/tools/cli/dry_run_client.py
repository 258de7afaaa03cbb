"""A job for the tests of the hub. It speaks the protocol and writes logs, with no PyTorch."""

import faulthandler
import json
import os
import signal
import socket
import struct
import sys
import time
import traceback

with open("/.ppc/settings.json") as file:
    settings = json.load(file)


def frames():
    stack = traceback.walk_stack(sys._getframe())
    return [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in stack
        if frame.f_code.co_filename != __file__
    ][:1]


class Process:
    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect("/.ppc/hub")
        self.replies = self.socket.makefile("rb")
        self.tell("hello", process=os.getpid(), main=True)

    def tell(self, op, payload=b"", **fields):
        header = json.dumps({"op": op, "frames": frames(), **fields}).encode()
        self.socket.sendall(struct.pack("<II", len(header), len(payload)) + header + payload)

    def ask(self, op, payload=b"", **fields):
        self.tell(op, payload, **fields)
        header, payload = map(self.replies.read, struct.unpack("<II", self.replies.read(8)))
        header = json.loads(header)
        if header.get("stop"):
            os._exit(0)
        return header, payload

    def store(self, verb, key="", payload=b"", scope="", **fields):
        return self.ask("store", payload, scope=scope, verb=verb, key=key, **fields)

    def memory(self, peak):
        parts = {"parameters": peak // 4, "activations": peak - peak // 4}
        lines = [{"file": "model.py", "line": 7, "bytes": peak // 2}]
        self.tell("memory", peak=peak, step=0, parts=parts, lines=lines)


class Rank(Process):
    def __init__(self, rank, size):
        super().__init__()
        self.rank, self.size, self.file = rank, size, None
        self.posts = self.sites = self.collectives = self.steps = 0
        self.threads = 1

    def log(self, event, **fields):
        print(json.dumps({"event": event, **fields, "us": time.time_ns() // 1000}), file=self.file)

    def site(self, where=None):
        self.log("site", id=self.sites, frames=where or frames())
        self.sites += 1
        return self.sites - 1

    def join(self):
        stem = f"/.ppc/trace/rank-{self.rank}-of-{self.size}"
        self.file = open(stem + ".jsonl", "w", buffering=1)  # noqa: SIM115
        stack = os.open(stem + ".stack", os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
        self.log("start", format="ppc-trace", version=1)
        self.log("group", id=0, name="0", ranks=[*range(self.size)], backend="nccl")
        self.post("init_process_group")
        place = {"job": "job", "task": self.rank, "node": self.rank // 2}
        self.ask("join", world="world", rank=self.rank, size=self.size, **place)

    def post(self, op, **fields):
        self.log("post", id=self.posts, op=op, group=0, site=self.site(), **fields)
        self.posts += 1
        return self.posts - 1

    def wait(self, post):
        self.log("wait", id=post, site=self.site())
        reply = self.ask("wait", id=post, threads=self.threads)
        self.log("done", id=post)
        return reply

    def all_reduce(self, size=4, payload=b"", signature=""):
        post = self.post("all_reduce", **{"in": [["float32", [size]]]})
        self.collectives += 1
        place = {"key": str(self.collectives), "index": self.rank, "members": self.size}
        self.tell("meet", payload, id=post, signature=signature or str(size), **place)
        return self.wait(post)

    def isend(self, peer, size=4, payload=b""):
        post = self.post("send", peer=peer, **{"in": [["float32", [size]]]})
        fields = {"channel": str(peer), "from": self.rank, "signature": str(size)}
        self.tell("send", payload, id=post, **fields)
        return post

    def irecv(self, peer, size=4):
        post = self.post("recv", peer=peer, out=[["float32", [size]]])
        self.tell("recv", id=post, channel=str(self.rank), signature=str(size), **{"from": peer})
        return post

    def step(self):
        self.steps += 1
        self.log("step", count=self.steps)
        self.tell("step", count=self.steps)
        if 0 < settings["steps"] <= self.steps:
            reply, _ = self.ask("pause", forwards=self.steps)
            if reply.get("end"):
                self.log("end")
                os._exit(0)

    def overflows(self):
        if not settings["overflow"]:
            self.tell("finite_test", step=self.steps, backward=True)
        elif settings["overflow"]["rank"] == self.rank:
            self.tell("overflow_seen")
            return True
        return False

    def run(self, main, before):
        try:
            before(self)
            self.join()
            main(self)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            where = [{"file": last.filename, "line": last.lineno, "function": last.name}]
            doubt = "it needs a GPU" if isinstance(error, NotImplementedError) else ""
            self.tell("raised", error=repr(error), frames=where, rank=self.rank, doubt=doubt)
            if self.file:
                self.log("end", error=repr(error), site=self.site(where))
            os._exit(1)
        self.log("end")
        os._exit(0)


def launch(main, size, before):
    launcher = Process()
    launcher.ask("launch", job="job", tasks=size, nodes=(size + 1) // 2)
    tasks = {}
    for rank in range(size):
        if (pid := os.fork()) == 0:
            Rank(rank, size).run(main, before)
        tasks[pid] = rank
    failed = False
    while tasks:
        pid, status = os.wait()
        status = os.waitstatus_to_exitcode(status)
        launcher.tell("task_end", job="job", task=tasks.pop(pid), status=status)
        failed |= status != 0
    sys.exit(failed)
