"""Starts the `ppc` command, and says what was built. It runs on Python 3.9, without PyTorch."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NoReturn


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or ()]


def compiled_folder() -> Path:
    """An editable install keeps the compiled parts apart from the sources."""
    for folder in _folders("ppc"):
        if (folder / "build.txt").is_file():
            return folder
    raise ImportError(
        f"{Path(__file__).parent.parent} holds only the sources of ppc. Install it with "
        "`pip install`, or run `tools/dev build` and start Python with `tools/dev run`."
    )


# The second is empty where the executor was not built.
VERSION, TORCH_VERSION = (compiled_folder() / "build.txt").read_text().splitlines()


def executor_obstacle(installed_torch: str | None) -> tuple[str, str] | None:
    """The cause and the remedy, if the executor cannot run."""
    build = "`pip install --force-reinstall --no-deps --no-cache-dir .` in a checkout of ppc"
    if not TORCH_VERSION:
        return (
            "this needs the executor, and the installed wheel of ppc comes without it",
            f"build it for your PyTorch with {build} (docs/install.md)",
        )
    # PyTorch has no stable C++ interface: another version would crash, or worse, not crash.
    if installed_torch != TORCH_VERSION:
        found = f"PyTorch {installed_torch}" if installed_torch else "no PyTorch"
        return (
            f"ppc's executor was built against PyTorch {TORCH_VERSION}, but {found} is installed",
            f"install that version, or build the executor again with {build}",
        )
    return None


def _installed_torch() -> str | None:
    """Importing it would take seconds."""
    files = [each / "version.py" for each in _folders("torch")]
    text = "".join(each.read_text() for each in files if each.is_file())
    found = re.search(r"^__version__\b.*?['\"](.+?)['\"]", text, re.MULTILINE)
    return found[1] if found else None


def check_python_package() -> None:
    """The wheel asks only for what the command needs."""
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("`import ppc` needs Python 3.11 or newer; the `ppc` command does not")
    installed = importlib.import_module("torch").__version__ if _folders("torch") else "none"
    if [int(each) for each in re.findall(r"\d+", installed)[:2]] < [2, 11]:
        raise ImportError(
            f"`import ppc` needs PyTorch 2.11 or newer, but {installed} is installed: "
            "run `pip install --upgrade torch`. The `ppc` command works without it."
        )


def main() -> NoReturn:
    if sys.argv[1:2] == ["run"] and (obstacle := executor_obstacle(_installed_torch())):
        print("error[bad-input]: {}\n  help: {}".format(*obstacle), file=sys.stderr)
        sys.exit(2)
    # `ppc import` starts Python for some Hugging Face configs.
    os.environ.setdefault("PPC_PYTHON", sys.executable)
    os.execv(compiled_folder() / "bin" / "ppc", ["ppc", *sys.argv[1:]])
