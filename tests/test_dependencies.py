"""A folder uses only those that are listed before it, and no other library's private headers."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Each library's folders from the lowest, and the libraries that it may use.
LIBRARIES = {
    "schemas": ("base expr model io", ""),
    "verifier": ("core solver schedule plan trace", "schemas"),
    "compiler": ("simulate schedules search passes estimate frontends tune", "schemas"),
    "compiler/driver": ("", "schemas compiler verifier"),
    "executor": (
        "launch transport faults groups autograd layers gradients step",
        "schemas verifier",
    ),
}
# A public header belongs to the folder of the source with its name, or else to the one given here.
HEADERS = {
    "schemas": {
        "arithmetic": "base",
        "explanation": "base",
        "limits": "base",
        "model_sizes": "model",
    },
    "verifier": {"options": "core", "explanations": "core", "trace_wording": "trace"},
    "compiler": {"options": "search", "framework": "estimate"},
    "executor": {"run_error": "launch", "transport": "transport"},
}
# The packages of one tuple do not use each other.
PACKAGES = [
    ("_base",),
    ("_cluster", "_state", "_costs"),
    ("_fakes", "_pretrained"),
    ("_model", "_loss", "_split", "_spread"),
    ("_capture", "_choice", "_train"),
    ("_checkpoint", "_whole"),
]


def sources(*folders):
    found = [path for each in folders for path in (ROOT / each).rglob("*")]
    return [path for path in found if path.suffix in (".h", ".cc")]


def includes(path):
    return re.findall(r'^#include "([^"]+)"', path.read_text(), re.MULTILINE)


def folder_of(library, path):
    private = ROOT / library / "src"
    if private in path.parents:
        return path.relative_to(private).parts[0]
    source = next(private.rglob(f"{path.stem}.cc"), None)
    return HEADERS[library].get(path.stem) or folder_of(library, source)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_direction_between_cpp_folders(library):
    order, allowed = (each.split() for each in LIBRARIES[library])
    paths, faults = sources(f"{library}/src", f"{library}/include"), []
    assert paths
    for path in paths:
        for name in includes(path):
            own = [ROOT / library / top / name for top in ("src", "include")]
            target = next((each for each in own if each.exists()), None)
            if target is None:
                is_fine = any(name.startswith(f"ppc/{each}/") for each in ["v1", *allowed])
            else:
                levels = [order and order.index(folder_of(library, e)) for e in (target, path)]
                is_fine = levels[0] <= levels[1]
            faults += [] if is_fine else [f"{path.relative_to(ROOT)} includes {name}"]
    assert faults == []


def test_programs_reach_the_libraries_through_public_headers_alone():
    paths = sources("python", "tools", "samples")
    private = {
        str(path.relative_to(ROOT / each / "src"))
        for each in LIBRARIES
        for path in sources(f"{each}/src")
    }
    assert paths and private
    reaching = [(p, n) for p in paths for n in includes(p) if n in private or ".." in n]
    assert reaching == []


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_the_direction_between_python_packages():
    level = {name: index for index, names in enumerate(PACKAGES) for name in names}
    paths, faults = list((ROOT / "python" / "ppc").glob("*/*.py")), []
    assert {path.parent.name for path in paths} == level.keys()
    for path in paths:
        for name in imports(path):
            top, package, *_ = *name.split("."), None
            if top != "ppc" or package in (path.parent.name, "_native"):
                continue
            if level.get(package, len(PACKAGES)) >= level[path.parent.name]:
                faults.append(f"{path.relative_to(ROOT)} imports {name}")
    assert faults == []
