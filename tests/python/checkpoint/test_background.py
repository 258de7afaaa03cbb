"""Checkpoints that are written while training goes on."""

import copy
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest import mock

import ppc
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import launcher
from ranks import run
from saving import linears, pipeline, refused, train


@contextmanager
def disk(before_writing):
    write = dcp.FileSystemWriter.write_data

    def write_later(*arguments):
        before_writing()
        return write(*arguments)

    with mock.patch.object(dcp.FileSystemWriter, "write_data", write_later):
        yield


def is_full():
    raise OSError("No space left on device")


def it_holds_the_state_at_the_call(rank, folder, counts):
    pipe = pipeline(linears(), counts)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
    train(pipe, optimizer)
    extra, gate = {"seen": [1]}, threading.Event()
    expected = copy.deepcopy((dict(pipe.state_dict()), optimizer.state_dict()["state"]))
    with disk(gate.wait):
        saving = ppc.save_checkpoint(folder, pipe, optimizer, extra, background=True)
        train(pipe, optimizer)
        extra["seen"].append(2)
        assert not saving.done() and not (folder / ".metadata").exists()
        pipe.full_state_dict()  # The ranks can meet meanwhile.
        threading.Timer(0.1, gate.set).start()
        assert ppc.load_checkpoint(folder, pipe, optimizer) == {"seen": [1]}
    assert saving.done()
    saving.wait()
    found = dict(pipe.state_dict()), optimizer.state_dict()["state"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with refused("already holds a checkpoint"):
        ppc.save_checkpoint(folder, pipe, background=True)


def a_failure_is_raised_on_every_rank(rank, folder):
    pipe = pipeline(linears())
    with disk(is_full if rank == 1 else lambda: None):
        saving = ppc.save_checkpoint(folder / "full", pipe, background=True)
        with refused("failed on rank 1: No space left") as caught:
            saving.wait()
        assert caught.value.culprit == 1
        ppc.save_checkpoint(folder / "unheeded", pipe, background=True)
        with refused("unheeded` failed on rank 1"):
            ppc.save_checkpoint(folder / "next", pipe)
    assert not list(folder.glob("*/.metadata"))
    ppc.save_checkpoint(folder / "next", pipe, background=True).wait()
    assert (folder / "next/.metadata").exists()
    with refused("rank 1 is in ppc.save_checkpoint in the background, but rank 0"):
        ppc.save_checkpoint(folder / "mixed", pipe, background=rank == 1)


def a_stuck_disk_is_blamed(rank, folder):
    pipe, gate = pipeline(linears(), timeout=4), threading.Event()
    with disk(gate.wait if rank == 1 else lambda: None):
        saving = ppc.save_checkpoint(folder, pipe, background=True)
        if rank == 0:
            with refused("timeout of 4 s: rank 1 is missing"):
                saving.wait()
        dist.barrier()
        gate.set()
        with refused("rank 1 is missing"):
            saving.wait()
    assert not (folder / ".metadata").exists()


def closing_waits(folder):
    pipe, gate = pipeline(linears()), threading.Event()
    with disk(gate.wait):
        saving = ppc.save_checkpoint(folder, pipe, background=True)
        threading.Timer(0.1, gate.set).start()
        pipe.close()
        assert saving.done() and (folder / ".metadata").exists()


def saves(rank, folder):
    it_holds_the_state_at_the_call(rank, folder / "stages", (2, 2))
    it_holds_the_state_at_the_call(rank, folder / "replicas", (4,))
    a_failure_is_raised_on_every_rank(rank, folder / "failures")
    closing_waits(folder / "closed")
    a_stuck_disk_is_blamed(rank, folder / "stuck")


def test_saving_in_the_background(tmp_path):
    run(2, saves, tmp_path)


SCRIPT = """
import sys, threading
import ppc, torch
import torch.distributed.checkpoint as dcp

write = dcp.FileSystemWriter.write_data

def write_after_the_script_has_ended(*arguments):
    threading.main_thread().join()
    if sys.argv[2] == "full":
        raise OSError("No space left on device")
    return write(*arguments)

dcp.FileSystemWriter.write_data = write_after_the_script_has_ended
torch.distributed.init_process_group("gloo")
ppc.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), extra={"step": 7}, background=True)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("world", "room"), [(2, "enough"), (1, "full")])
def test_the_exit_waits_and_fails_with_the_save(tmp_path, world, room):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path), room]
    with launcher(world) as environments:
        ranks = [
            subprocess.Popen(command, env=os.environ | each, stderr=subprocess.PIPE, text=True)
            for each in environments
        ]
        try:
            errors = [each.communicate(timeout=240)[1] for each in ranks]
        finally:
            for each in ranks:
                each.kill()
    if room == "full":
        assert ranks[0].returncode == 1 and "No space left" in errors[0]
        assert not (tmp_path / ".metadata").exists()
    else:
        assert [each.returncode for each in ranks] == [0, 0], errors
        assert ppc.load_checkpoint(tmp_path, torch.nn.Linear(2, 2)) == {"step": 7}
