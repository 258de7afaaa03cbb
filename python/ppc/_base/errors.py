"""The one exception type, and the diagnostics that it carries."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppc._base import library

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Location:
    label: str
    file: str = ""
    line: int = 0
    column: int = 0


@dataclass(frozen=True)
class Diagnostic:
    """The same record that the `ppc` command prints. `ppc explain CODE` describes each code."""

    code: str
    message: str
    help: str = ""
    locations: tuple[Location, ...] = ()
    notes: tuple[str, ...] = ()
    witness: Mapping[str, int] = field(default_factory=dict)
    severity: str = "error"

    def __str__(self) -> str:
        return _render([self])


def _render(diagnostics: Iterable[Diagnostic]) -> str:
    records = [
        vars(each) | {"locations": list(map(vars, each.locations)), "witness": None}
        for each in diagnostics
    ]
    return str(library.answer("render", diagnostics=records)["value"]).rstrip()


def read_diagnostics(records: Iterable[Any]) -> list[Diagnostic]:
    """From the form in which the C++ libraries give them."""
    return [
        Diagnostic(
            each["code"],
            each["message"],
            each["help"],
            tuple(Location(**at) for at in each["locations"]),
            tuple(each["notes"]),
            dict(each["witness"]),
            each["severity"],
        )
        for each in records
    ]


class Error(Exception):
    """A fault in the model, the plan or the run. `culprit` is the rank at fault in a failed run."""

    __module__ = "ppc"

    def __init__(self, diagnostics: Iterable[Diagnostic], culprit: int | None = None) -> None:
        self.diagnostics = tuple(diagnostics)
        self.culprit = culprit
        super().__init__(self.diagnostics, culprit)

    @property
    def code(self) -> str:
        """Of the first error."""
        return next(each.code for each in self.diagnostics if each.severity == "error")

    def __str__(self) -> str:
        return _render(self.diagnostics)


def fault(code: str, message: str, remedy: str, *locations: Location) -> Error:
    return Error([Diagnostic(code, message, remedy, locations)])


def bad_input(message: str, remedy: str, *locations: Location) -> Error:
    return fault("bad-input", message, remedy, *locations)


def warn(text: str) -> None:
    """Points at the trainer's line, however deep in the package this is called."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


def unknown_name(kind: str, name: object, known: Sequence[str]) -> Error:
    closest = library.answer("closest", word=str(name), candidates=list(known))["value"]
    remedy = f"did you mean `{closest}`?" if closest else f"choose from {', '.join(known)}"
    return bad_input(f"there is no {kind} `{name}`", remedy)
