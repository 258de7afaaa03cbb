"""A job under `ppc dry-run` changes no file, and reaches no server or process."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest
from conftest import BIN

NOBODY = 65534
TEAM = 54321
IS_ROOT = os.geteuid() == 0
needs_root = pytest.mark.skipif(not IS_ROOT, reason="it mounts, or changes owners")
as_each_user = pytest.mark.parametrize(
    "user", ["caller", pytest.param("nobody", marks=needs_root)], indirect=True
)


class User:
    """Runs shell scripts as dry runs, in `folder`/work."""

    def __init__(self, folder, program, unprivileged):
        self.folder = folder
        self.work = folder / "work"
        self.work.mkdir()
        self.program = program
        self.ids = {"user": NOBODY, "group": NOBODY, "extra_groups": [TEAM]} if unprivileged else {}
        self.python = "/usr/bin/python3" if unprivileged else sys.executable
        self.environment = {**os.environ, "HOME": str(folder), "TMPDIR": str(folder / "tmp")}
        if unprivileged:
            self.environment["LD_LIBRARY_PATH"] = str(program.parent)
            os.chown(folder, NOBODY, NOBODY)
            os.chown(self.work, NOBODY, NOBODY)
        self.outside("mkdir ../tmp")

    def start(self, *command, **options):
        options = {"cwd": self.work, "env": self.environment, **self.ids, **options}
        return subprocess.Popen(list(map(str, command)), text=True, **options)

    def finish(self, *command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.start(*command, **{**pipes, **options}) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        return process.returncode, output

    def outside(self, script):
        status, output = self.finish("sh", "-ec", script)
        assert status == 0, output

    def command(self, script):
        return [self.program, "dry-run", "--", "sh", "-exc", f"{script}\necho finished-$((1+1))"]

    def dry_run(self, script, prefix=(), **options):
        """Every command of the script must succeed."""
        _, output = self.finish(*prefix, *self.command(script), **options)
        assert "finished-2" in output, output
        return output


@pytest.fixture(scope="module")
def public_program():
    """A copy of ppc and its libraries that any user can run."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        listing = subprocess.check_output(["ldd", BIN / "ppc"], text=True, timeout=60)
        for library in re.findall(r"=> (/\S+)", listing):
            if not library.startswith(("/lib", "/usr/lib")):
                shutil.copy(library, folder)
        yield Path(shutil.copy(BIN / "ppc", folder))


@pytest.fixture
def user(request):
    unprivileged = getattr(request, "param", "caller") == "nobody"
    program = request.getfixturevalue("public_program") if unprivileged else BIN / "ppc"
    # Such a name needs escaping in the kernel's table of mounts, and in an overlay's options.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ppc a,b") as folder:
        yield User(Path(folder), program, unprivileged)


def snapshot(folder):
    files = {}
    for path in folder.rglob("*"):
        if path.relative_to(folder).parts[0] != "tmp":
            status = path.lstat()
            content = path.read_bytes() if path.is_file() else None
            files[path] = (content, status.st_mode, status.st_ino, status.st_ctime_ns)
    return files


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path.parent.name] if word.encode() in path.read_bytes() else []
    return found


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@as_each_user
def test_files_are_intact_after_the_job_overwrites_and_deletes_them(user):
    user.outside("""
        mkdir -p checkpoint/step1 old ../data/deep
        for name in overwritten appended truncated renamed private deleted linked \\
            checkpoint/step1/weights old/weights ../data/a ../data/b ../data/deep/c; do
          echo real > $name
        done
        ln linked hard; ln -s "$HOME/data/b" soft
    """)
    before = snapshot(user.folder)
    user.dry_run("""
        holds() { test "$(cat "$1" | tr '\\n' ' ')" = "$2"; }
        echo new > overwritten;       holds overwritten 'new '
        echo new >> appended;         holds appended 'real new '
        truncate -s 0 truncated;      holds truncated ''
        mv renamed other;             holds other 'real '; test ! -e renamed
        chmod 600 private;            test $(stat -c %a private) = 600
        rm deleted;                   test ! -e deleted
        echo new > hard;              holds hard 'new '
        echo new > soft;              holds ../data/b 'new '
        echo new > "$HOME/data/a";    holds ../data/a 'new '
        mv checkpoint last;           holds last/step1/weights 'real '
        mkdir made; echo new > made/file; holds made/file 'new '
        rm -r old ../data;            test ! -e old; test ! -e ../data
    """)
    assert snapshot(user.folder) == before
    assert not list((user.folder / "tmp").iterdir())


@as_each_user
def test_shared_folders_can_be_read_and_written(user):
    name = f"ppc-test-{uuid.uuid4()}"
    shared = Path("/dev/shm") / name
    try:
        user.outside(f"echo real > {shared}")
        user.dry_run(f"""
            test $(cat {shared}) = real
            for folder in /dev/shm /tmp /var/tmp; do echo new > $folder/{name}; done
        """)
        assert shared.read_text() == "real\n"
        assert not Path("/tmp", name).exists() and not Path("/var/tmp", name).exists()
    finally:
        shared.unlink(missing_ok=True)


@needs_root
@pytest.mark.parametrize("user", ["nobody"], indirect=True)
def test_a_teams_folder_can_be_written(user):
    user.outside("mkdir logs; echo real > logs/train.log; chmod -R g+rwX . ..")
    for path in (user.folder, user.work, *user.work.rglob("*")):
        os.chown(path, 0, TEAM)
    before = snapshot(user.folder)
    user.dry_run(
        "echo new >> logs/train.log; test $(wc -l < logs/train.log) = 2; touch logs/a ../b"
    )
    assert snapshot(user.folder) == before


@needs_root
def test_root_can_rename_an_existing_folder(user):
    user.outside("mkdir checkpoint; echo real > checkpoint/weights")
    user.dry_run(f"""{user.python} -I -c 'import os; os.rename("checkpoint", "last")'""")
    assert os.listdir(user.work) == ["checkpoint"]


@needs_root
@as_each_user
def test_mounts_beneath_the_working_folder_are_protected_too(user):
    user.outside("""
        mkdir volume ../volume; echo real > ../volume/data; echo real > ../config
        touch config service; truncate -s 1G large; echo real > small
    """)
    ids = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups" if user.ids else ""
    mounts = f"""
        mount --bind ../volume volume; mount --bind ../config config
        mount --bind ../service service; mount -t tmpfs -o noexec none ../tmp
        exec {ids} "$@"
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(user.folder / "service"))
        user.ids = {}
        user.dry_run(
            """
            for name in volume/data config small; do
              test $(cat $name) = real; echo new > $name; test $(cat $name) = new
            done
            test $(stat -c %s large) = 1073741824; truncate -s 0 large || true
            test ! -S service
            grep -q libppc_hollow /proc/self/maps
            """,
            prefix=("unshare", "--mount", "sh", "-ec", mounts, "sh"),
        )
    assert (user.work / "large").stat().st_size == 1 << 30
    for name in ("volume/data", "config", "work/small"):
        assert (user.folder / name).read_text() == "real\n"


@needs_root
@pytest.mark.skipif(not Path("/dev/fuse").exists(), reason="it needs FUSE")
def test_a_mount_whose_server_is_dead_is_left_out(user):
    mounts = """
        mkdir ../dead; exec 7<> /dev/fuse
        mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 none ../dead
        exec "$@"
    """
    prefix = ("unshare", "--mount", "sh", "-ec", mounts, "sh")
    assert "dead does not answer" in user.dry_run('test -z "$(ls ../dead)"', prefix=prefix)


@as_each_user
def test_no_server_outside_is_reached(user):
    if not Path(user.python).exists():
        pytest.skip("this user has no Python")
    servers = [socket.socket(family) for family in (socket.AF_INET, *[socket.AF_UNIX] * 2)]
    addresses = [("127.0.0.1", 0), str(user.work / "service"), f"\0ppc-test-{uuid.uuid4()}"]
    with contextlib.ExitStack() as stack:
        for server, address in zip(servers, addresses, strict=True):
            stack.enter_context(server).bind(address)
            server.listen()
        (user.work / "service").chmod(0o777)
        (user.work / "client.py").write_text(f"""
import errno, socket
for family, address in {[(int(each.family), each.getsockname()) for each in servers]}:
    assert socket.socket(family).connect_ex(address) == errno.ECONNREFUSED
assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
assert socket.gethostname() == "node0"
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(("node1023", own.getsockname()[1]))
""")
        user.dry_run(f"{user.python} -I client.py")


@as_each_user
def test_no_process_or_descriptor_outside_is_seen(user):
    with open(user.folder / "open", "w") as file, user.start("sleep", "121") as process:
        try:
            user.dry_run(
                f"""
                if grep -qa 'sleep.12[1]' /proc/[0-9]*/cmdline; then exit 1; fi
                if kill {process.pid}; then exit 1; fi
                test ! -e /proc/$$/fd/{file.fileno()}
                test $(readlink /proc/$$/fd/0) = /dev/null
                """,
                pass_fds=[file.fileno()],
                stdin=subprocess.PIPE,
            )
            assert process.poll() is None
        finally:
            process.kill()


@as_each_user
def test_the_job_has_no_power_over_the_machine(user):
    output = user.dry_run("""
        grep CapBnd /proc/self/status
        test ! -w /proc/sys/vm/swappiness
        test -z "$(find /dev -type b -o -name 'nvidia*')"
        test -z "$(grep ' /sys' /proc/self/mounts | grep -v ' ro,')"
    """)
    dac_read_search, net_admin, sys_ptrace, sys_admin, mknod = 2, 12, 19, 21, 27
    kept = int(re.search(r"CapBnd:\s+(\w+)", output)[1], 16)
    assert not any(
        kept >> bit & 1 for bit in (dac_read_search, net_admin, sys_ptrace, sys_admin, mknod)
    )


def test_the_file_that_takes_the_output_is_only_added_to(user):
    log = user.folder / "log"
    log.write_text("earlier\n")
    with log.open("a") as file:
        user.finish(*user.command("echo later > /dev/stderr"), stderr=file)
    assert log.read_text().startswith("earlier\n") and "finished-2" in log.read_text()


@as_each_user
@pytest.mark.parametrize("end", [None, signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_running(user, end):
    mark = user.environment["MARK"] = str(uuid.uuid4())
    script = "setsid sleep 120 & echo started-$((1+1))" + ("; sleep 120" if end else "")
    with user.start(*user.command(script), stderr=subprocess.PIPE) as process:
        try:
            assert any("started-2" in line for line in process.stderr)
            if end:
                assert len(processes_with(mark)) > 2
                process.send_signal(end)
            process.communicate(timeout=60)
        finally:
            process.kill()
    wait_until(lambda: not processes_with(mark))


def test_the_variables_survive_a_job_script(user):
    user.dry_run("""
        test "${PATH%%:*}" = /.ppc/bin; test $HF_HUB_OFFLINE = 1; test $WANDB_MODE = disabled
        export PYTHONPATH=/mine LD_PRELOAD=
        test $(printenv PYTHONPATH) = /.ppc/python:/mine
        test $(PYTHONPATH=/mine:/.ppc/python printenv PYTHONPATH) = /mine:/.ppc/python
        test $(env -i /bin/bash -c 'echo $PYTHONPATH:$PPC_DRY_RUN') = /.ppc/python:/.ppc
    """)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs PyTorch")
def test_a_process_holds_terabytes_and_forks(user):
    (user.work / "hold.py").write_text("""
import ctypes, os, resource, threading, torch

blocks = [torch.empty(1 << 38, dtype=torch.uint8) for _ in range(16)]
assert ctypes.CDLL(None).ppc_hollow_allocations() >= 16
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
blocks[3][-1] = 7
if (child := os.fork()) == 0:
    os._exit(int(blocks[3][-1]))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
del blocks[3]
assert torch.empty(1 << 38, dtype=torch.uint8)[-1] == 0

def churn(number, results):
    sizes = [0, 1, 65535, 65536, 65537, 300_000] * 50
    for _ in range(3):
        held = [torch.full([size], number, dtype=torch.uint8) for size in sizes]
        results += [each.data_ptr() % 64 == 0 and bool((each == number).all()) for each in held]

results = []
threads = [threading.Thread(target=churn, args=(number, results)) for number in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert results == [True] * 3600

try:
    torch.empty(1 << 50)
except RuntimeError:
    pass
else:
    raise AssertionError("an impossible size must raise")
""")
    user.dry_run(f"{user.python} -E hold.py")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("job.sbatch", ["not executable", "-- sbatch job.sbatch"]),
        ("./job.sh", ["not executable", "-- bash ./job.sh"]),
        ("missing", ["cannot start `missing`", "No such file"]),
    ],
)
def test_a_command_that_cannot_start(ppc, name, words):
    ppc.write("job.sbatch", "#!/bin/sh\n")
    ppc.write("job.sh", "#!/bin/sh\n")
    done = ppc.run("dry-run", "--", name, status=2)
    assert all(word in done.stdout + done.stderr for word in words)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("echo 0 > /proc/sys/user/max_net_namespaces", ["cannot be isolated", "network"]),
        ("ulimit -v 64000000", ["ulimit -v", "address space"]),
    ],
)
def test_it_refuses_where_it_cannot_work(user, limit, words):
    if "ulimit" in limit and b"__asan_init" in user.program.read_bytes():
        pytest.skip("the sanitizer needs address space too")
    # The limit on namespaces holds only inside this new one.
    prefix = ("unshare", "--map-root-user", "sh", "-ec", f'{limit}; exec "$@"', "sh")
    status, output = user.finish(*prefix, *user.command("touch ran"))
    assert status == 2 and "bad-input" in output and all(word in output for word in words), output
    assert not (user.work / "ran").exists()
