"""Each build from source gives something that works outside the checkout.

It compiles the project, so it is slow where ccache is cold. pip fetches the build backend.
"""

import json
import os
import shlex
from pathlib import Path

import pytest
from installing import (
    ROOT,
    TRAINER,
    borrow_packages,
    libraries_of,
    make_environment,
    run,
    site_packages,
)

# With the flags and the folder depth of the development build, ccache has most of the objects.
LIKE_DEV = shlex.split(
    os.getenv("PPC_PIP_SETTINGS", "-Ccmake.define.PPC_WERROR=ON -Cbuild-dir=build-wheel")
)


@pytest.fixture
def user(tmp_path):
    make_environment(tmp_path)
    borrow_packages(tmp_path)
    return tmp_path


def pip(folder, *arguments):
    # A git URL is cloned under TMPDIR.
    cache = {"CCACHE_BASEDIR": str(folder)} if "git+" in arguments[-1] else {}
    run("venv/bin/python", "-m", "pip", *arguments, cwd=folder, TMPDIR=str(folder), **cache)


def assert_works(folder):
    package = Path(run("venv/bin/python", TRAINER, "train", cwd=folder).stdout.strip()).parent
    assert package == site_packages(folder) / "ppc"
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
    report = run("venv/bin/ppc", "compile", "model.pb", "--format", "json", cwd=folder).stdout
    assert json.loads(report)["verified"]
    run("venv/bin/ppc", "run", "plan.pb", "--nproc", "2", "--steps", "2", cwd=folder)

    for file in (*package.glob("bin/*"), *package.glob("*.so"), package / "lib/libppc_core.so"):
        carried = {
            name: path.parent
            for name, path in libraries_of(file).items()
            if name.startswith(("libprotobuf", "libabsl", "libz3", "libfmt"))
        }
        assert len(carried) >= 3 and set(carried.values()) == {package.resolve() / "lib"}, file


def test_an_outside_cmake_project(tmp_path):
    run(ROOT / "tools/dev", "build", "ppc_wheel", cwd=tmp_path)
    run("cmake", "--install", os.environ["PPC_BUILD_DIR"], "--prefix", "first", cwd=tmp_path)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    source = Path(__file__).parent / "consumer"
    run("cmake", "-GNinja", "-S", source, "-B", "build", f"-Dppc_ROOT={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run("build/consumer", cwd=tmp_path).stdout == "loss 6 gradient 3\n"
    model = ROOT / "samples" / "failures" / "tuple-arity.fixed.txtpb"
    run(prefix / "bin" / "ppc", "compile", model, cwd=tmp_path)


def test_the_executors_wheel_and_its_check_of_pytorch(user):
    pip(user, "wheel", "--no-deps", *LIKE_DEV, str(ROOT))
    pip(user, "install", str(next(user.glob("ppc_pipeline-*.whl"))))
    assert_works(user)

    record = site_packages(user) / "ppc" / "build.txt"
    record.write_text(record.read_text().split()[0] + "\n2.99.0\n")
    run("venv/bin/python", TRAINER, cwd=user)
    run("venv/bin/ppc", "verify", "plan.pb", cwd=user)
    for command in (["venv/bin/python", TRAINER, "train"], ["venv/bin/ppc", "run", "plan.pb"]):
        result = run(*command, cwd=user, check=False)
        assert result.returncode != 0 and "built against PyTorch 2.99.0, but" in result.stderr


def test_the_checkout(user):
    pip(user, "install", *LIKE_DEV, str(ROOT))
    assert_works(user)


def test_a_git_url(user):
    pip(user, "install", *LIKE_DEV, f"git+file://{ROOT}")
    assert_works(user)
