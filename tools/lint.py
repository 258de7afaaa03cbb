"""Runs clang-format, clang-tidy, ruff and mypy on the project's sources.

clang-tidy is slow, so a file that passed is skipped until it, a project header that it includes,
its flags or the configuration changes.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def sources(chosen: list[Path]) -> list[Path]:
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
        + [str(path.resolve()) for path in chosen],
        cwd=ROOT,
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    return sorted({ROOT / name for name in listing.split("\0") if (ROOT / name).is_file()})


def run(command: list[str], files: list[Path]) -> bool:
    if not files:
        return True
    return subprocess.run([*command, *map(str, files)], cwd=ROOT).returncode == 0


def flags_of(command: str) -> list[str]:
    """GCC's command line, less what Clang cannot use: its output and its precompiled header."""
    words = iter(shlex.split(command)[1:])
    flags = []
    for word in words:
        if word in ("-o", "-c"):
            next(words)
        elif word == "-include":
            header = next(words)
            flags += [] if "cmake_pch" in header else [word, header]
        elif word not in ("-Winvalid-pch", "-Werror"):
            flags.append(word)
    return flags


def fingerprint(source: Path, flags: list[str]) -> str:
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    pending, seen = [source, ROOT / ".clang-tidy", ROOT / "environment.yml"], set()
    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        text = path.read_text()
        digest.update(text.encode())
        for name in INCLUDE.findall(text):
            candidates = (folder / name for folder in (path.parent, *folders))
            pending += [candidate for candidate in candidates if candidate.is_file()][:1]
    return digest.hexdigest()


def tidy(source: Path, command: str, cache: Path) -> bool:
    flags = flags_of(command)
    passed = cache / fingerprint(source, flags)
    if passed.exists():
        return True
    # Clang does not search the compiler's own prefix for libraries' headers, as GCC does there.
    prefix = Path(shlex.split(command)[0]).parent.parent
    flags += ["-idirafter", str(prefix / "include"), "-Wno-unknown-warning-option"]
    result = subprocess.run(
        ["clang-tidy", "--quiet", str(source), "--", *flags], capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    passed.touch()
    return True


def tidy_all(files: list[Path], build: Path, cache: Path) -> bool:
    cache.mkdir(parents=True, exist_ok=True)
    database = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in database}
    built = [path for path in files if path in commands]
    with ThreadPoolExecutor(int(os.environ.get("PPC_JOBS", os.cpu_count() or 1))) as pool:
        results = list(pool.map(lambda path: tidy(path, commands[path], cache), built))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders; default: all")
    parser.add_argument("--fix", action="store_true", help="format in place, and check nothing")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "lint")
    arguments = parser.parse_args()

    files = sources(arguments.paths)
    cxx = [path for path in files if path.suffix in (".cc", ".h")]
    python = [path for path in files if path.suffix in (".py", ".pyi")]
    if arguments.fix:
        results = [
            run(["clang-format", "-i"], cxx),
            run(["ruff", "check", "--quiet", "--select", "I", "--fix"], python),
            run(["ruff", "format", "--quiet"], python),
        ]
    else:
        results = [
            run(["clang-format", "--dry-run", "--Werror"], cxx),
            run(["ruff", "format", "--check"], python),
            run(["ruff", "check"], python),
            run(["mypy"], [path for path in python if ROOT / "tests" not in path.parents]),
            tidy_all(cxx, arguments.build, arguments.cache),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
