"""Starts the `ppc` command, and checks PyTorch's version. Importing it does not import PyTorch."""

import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NoReturn


def _folder(package: str) -> Path | None:
    """Where the compiled parts lie. An editable install keeps them apart from the sources."""
    spec = importlib.util.find_spec(package)
    folders = [Path(each) for each in (spec and spec.submodule_search_locations) or ()]
    built = [each for each in folders if (each / "bin").is_dir() or (each / "build.txt").is_file()]
    return next(iter(built or folders), None)


def _read_build_record() -> list[str]:
    record = (_folder(__name__) or Path()) / "build.txt"
    if not record.is_file():
        raise ImportError(
            f"{record.parent.parent} holds only the sources of ppc. Install it with `pip install`, "
            "or run `tools/dev build` and start Python with `tools/dev run`."
        )
    return record.read_text().split()


VERSION, TORCH_VERSION = _read_build_record()


def check_torch(installed: str) -> None:
    """PyTorch has no stable C++ interface: another version would crash, or worse, not crash."""
    if installed != TORCH_VERSION:
        raise ImportError(
            f"ppc was built against PyTorch {TORCH_VERSION}, but PyTorch {installed} is installed. "
            f"Install that version, or build ppc again: "
            "`pip install --force-reinstall --no-deps --no-cache-dir` with ppc's source."
        )


def _installed_torch() -> str:
    folder = _folder("torch")
    text = (folder / "version.py").read_text() if folder else ""
    found = re.search(r"^__version__\b.*?['\"](.+?)['\"]", text, re.MULTILINE)
    if found is None:
        raise ImportError(f"this command needs PyTorch {TORCH_VERSION}, which is not installed")
    return found[1]


def main() -> NoReturn:
    if sys.argv[1:2] == ["run"]:
        try:
            check_torch(_installed_torch())
        except ImportError as error:
            print(f"error[bad-input]: {error}", file=sys.stderr)
            sys.exit(2)
    # `ppc import` starts Python for some Hugging Face configs.
    os.environ.setdefault("PPC_PYTHON", sys.executable)
    os.execv((_folder("ppc") or Path()) / "bin" / "ppc", ["ppc", *sys.argv[1:]])
