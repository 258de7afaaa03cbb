"""Our verdicts and exports against real two-rank runs of the installed PyTorch."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest
from models import chain

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def run_on_torch(ppc, samples, *orders):
    """Whether each schedule gave the gradients of one process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, samples / "torch_schedules.py", *orders],
            cwd=ppc.folder,
            env={**os.environ, **shared, "WORLD_SIZE": "2", "RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        output = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return {line.split()[0]: line.split()[1] == "right" for line in output[0].splitlines()}


def test_posted_passes_just_the_schedules_that_train_correctly(ppc, samples):
    outcomes = run_on_torch(ppc, samples)
    assert len(outcomes) == 10 and not all(outcomes.values())
    for name, right in outcomes.items():
        words = ["verify", f"schedules/{name}", "--semantics", "posted"]
        errors = ppc.errors(*words, status=0 if right else 1)
        assert right or "crossed-messages" in {error["code"] for error in errors}
        if "deferred" not in name:
            ppc.run("verify", f"schedules/{name}", "--semantics", "strict", "--cross-check")


def test_torch_trains_on_our_exported_orders(ppc, samples):
    model = ppc.write("model.txtpb", chain(6, microbatches=5))
    kinds = [row["schedule"] for row in ppc.json("simulate", model, "--compare")["schedules"]]
    for kind in kinds:
        ppc.write("model.txtpb", chain(6, microbatches=5, rest=f"schedule {{ kind: {kind} }}"))
        ppc.run("export", model, "--to", "torch-csv", "-o", f"{kind}.csv")
    orders = [f"{kind}.csv" for kind in kinds]
    assert run_on_torch(ppc, samples, *orders) == dict.fromkeys(orders, True)
