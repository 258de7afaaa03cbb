"""The steps of action.yml. `find` gets the wheel, and `check` installs it and runs it."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(os.environ["RUNNER_TEMP"]) / "ppc-action"
WHEELS = WORK / "wheels"
BUILT_FROM = "CMakeLists.txt pyproject.toml cmake compiler python schemas tools verifier"
STATUSES = (2, 1, 3, 0)  # from the one that wins, as in `ppc verify`


def fail(message: str) -> NoReturn:
    escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    print(f"::error title=ppc::{escaped}")
    sys.exit(2)


def tell_runner(file: str, line: str) -> None:
    with open(os.environ[file], "a") as commands:
        print(line, file=commands)


def download_release() -> bool:
    """Only the tag of this very version has a wheel of these sources."""
    version = re.findall(r"project\(ppc VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0]
    if os.environ.get("ACTION_REF") != f"v{version}":
        return False
    name = f"ppc_pipeline-{version}-py3-none-manylinux_2_28_x86_64.whl"
    repository = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['ACTION_REPOSITORY']}"
    address = f"{repository}/releases/download/v{version}/{name}"
    try:
        with urllib.request.urlopen(address, timeout=60) as response:
            (WHEELS / name).write_bytes(response.read())
    except OSError as error:  # as for a private repository
        print(f"ppc is built from source, since {address} could not be downloaded: {error}")
        return False
    return True


def digest_of_sources() -> str:
    digest = hashlib.sha256()
    for top in (ROOT / name for name in BUILT_FROM.split()):
        for path in sorted([top, *top.rglob("*")]):
            if path.is_file() and path.suffix != ".pyc":
                digest.update(os.fsencode(path.relative_to(ROOT)) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def find() -> int:
    shutil.rmtree(WORK, ignore_errors=True)
    WHEELS.mkdir(parents=True)
    if given := paths_of("wheel"):
        if len(given) > 1:
            fail(f"`wheel` matches {', '.join(given)}; name one of them")
        shutil.copy(given[0], WHEELS)
    elif not download_release():
        tell_runner("GITHUB_OUTPUT", f"folder={WHEELS}")
        tell_runner("GITHUB_OUTPUT", f"key=ppc-wheel-{digest_of_sources()}")
    return 0


def paths_of(name: str) -> list[str]:
    """A pattern that matches nothing is an error, or the job would pass with nothing proved."""
    paths = []
    for line in filter(None, map(str.strip, os.getenv(f"INPUT_{name.upper()}", "").splitlines())):
        found = [line] if os.path.exists(line) else sorted(glob.glob(line, recursive=True))
        if not found:
            fail(
                f"`{name}` has {line}, which matches no file; check the repository out first, and "
                "give one path or pattern on each line"
            )
        paths += [os.path.join(".", each) if each.startswith("-") else each for each in found]
    return paths


def install() -> Path:
    """Only the command goes on the path, so that the job keeps its own Python."""
    site, folder = WORK / "site", WORK / "bin"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]
    subprocess.run([*pip, "--target", str(site), *map(str, WHEELS.glob("*.whl"))], check=True)
    folder.mkdir()
    (folder / "ppc").symlink_to(site / "ppc" / "bin" / "ppc")
    tell_runner("GITHUB_PATH", str(folder))
    return folder / "ppc"


def check() -> int:
    models, files, command = paths_of("compile"), paths_of("verify"), install()
    ranks = os.getenv("INPUT_WORLD_SIZE", "").strip()
    sized = [f"--world-size={ranks}"] if ranks else []

    def ppc(*arguments: str) -> int:
        status = subprocess.run([command, *arguments, "--format=github"]).returncode
        return status if status in STATUSES else 1

    statuses = [0]
    for model in models:
        plan = str(WORK / "plan.pb")
        status = ppc("compile", model, "-o", plan)
        statuses.append(ppc("verify", plan, *sized) if sized and not status else status)
    if files:
        statuses.append(ppc("verify", *files, *sized))
    return min(statuses, key=STATUSES.index)


if __name__ == "__main__":
    sys.exit({"find": find, "check": check}[sys.argv[1]]())
