"""Runs commands side by side, each with a deadline, and prints one line as each ends."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# For all failures together, since a machine that is lent may return only the end of the output.
DETAIL_CHARACTERS = 8000
_TELLING_LINE = re.compile(r"^E  |\berror\b|ERROR|Error\b|NCCL WARN")
_INNERMOST_FRAMES = re.compile(r"Current thread .*\n((?:  File .*\n){1,2})")


@dataclass(frozen=True)
class Check:
    name: str
    command: Sequence[str]
    seconds: float | None  # the deadline, if each rank has a core
    ranks: int = 1
    needs: str | None = None  # an earlier check, which must pass
    is_alone: bool = False


def _processes_of(leader: int) -> list[int]:
    """Those of its session, and their descendants, which may have started sessions of their own."""
    parents, found = {}, set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, _, session, *_ = path.read_text().rpartition(")")[2].split()
            parents[int(path.parent.name)] = int(parent)
            if int(session) == leader:
                found.add(int(path.parent.name))
    while children := {each for each, parent in parents.items() if parent in found} - found:
        found |= children
    return sorted(found)


def _figures(path: Path) -> str:
    """A line has a template and its numbers. Those of one template are shown as their range."""
    numbers: dict[str, list[float]] = {}
    for line in path.read_text().splitlines():
        template, *values = json.loads(line)
        numbers.setdefault(template, []).extend(values)

    def fill(template: str, values: list[float]) -> str:
        if not values:
            return template
        field = template[template.index("{") : template.index("}") + 1]
        ends = dict.fromkeys(field.format(each) for each in (min(values), max(values)))
        return template.replace(field, " to ".join(ends))

    return "; ".join(fill(*each) for each in numbers.items())


def _details(log: str, characters: int) -> str:
    """Where the processes were stopped, or else the errors, or else the end of the log."""
    lines = "".join(reversed(_INNERMOST_FRAMES.findall(log))).splitlines()
    lines = lines or list(filter(_TELLING_LINE.search, log.splitlines())) or log.splitlines()
    kept: list[str] = []
    for line in reversed(dict.fromkeys(lines)):
        line = "    " + re.sub(r"(?<![^\s\"])/\S*/", "", line.removeprefix("E  ").strip())[:200]
        characters -= len(line) + 1
        if characters < 0:
            break
        kept.insert(0, line)
    return "\n".join(kept)


class _Run:
    def __init__(self, check: Check, logs: Path, cores: int) -> None:
        self.check = check
        self.log = logs / f"{check.name}.log"
        self.figures = logs / f"{check.name}.figures"
        self.figures.write_text("")
        self.start = time.monotonic()
        variables = {"PPC_FIGURES": str(self.figures), "PYTHONFAULTHANDLER": "1"}
        self._seconds = check.seconds and check.seconds * max(1, check.ranks / cores)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                check.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )

    def verdict(self) -> str | None:
        if (status := self._process.poll()) is not None:
            return "FAILED" if status else "ok"
        return "HUNG" if self._seconds and time.monotonic() - self.start > self._seconds else None

    def end(self, shows_stacks: bool) -> None:
        processes = _processes_of(self._process.pid)
        if shows_stacks:  # Python writes them on SIGABRT. One at a time, or they would be mixed.
            self._signal(processes, signal.SIGSTOP)
            for process in reversed(processes):
                self._signal([process], signal.SIGABRT)
                self._signal([process], signal.SIGCONT)
                time.sleep(0.2)
        self._signal(processes, signal.SIGKILL)
        self._process.wait()

    @staticmethod
    def _signal(processes: list[int], number: int) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)


class Runner:
    """Starts the checks in their order, as soon as there is a core for each of their ranks."""

    def __init__(self, checks: Sequence[Check], logs: Path, cores: int) -> None:
        self._waiting = list(checks)
        self._running: list[_Run] = []
        self._verdicts: dict[str, str] = {}
        self._logs, self._cores = logs, cores
        self._detail_characters = DETAIL_CHARACTERS // min(len(checks), 16)
        self._is_stopped = False

    def run(self) -> bool:
        """Says whether all passed. SIGINT and SIGTERM end it early, but with its summary."""
        start = time.monotonic()
        self._logs.mkdir(parents=True, exist_ok=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_is_stopped", True))
        try:
            while (self._waiting or self._running) and not self._is_stopped:
                self._advance()
                time.sleep(0.05)
        finally:
            for run in list(self._running):
                self._conclude(run, "STOPPED")
        self._verdicts |= {each.name: "not run" for each in self._waiting}
        self._summarise(time.monotonic() - start)
        return set(self._verdicts.values()) == {"ok"}

    def _advance(self) -> None:
        for run in list(self._running):
            if verdict := run.verdict():
                self._conclude(run, verdict)
        while self._waiting and self._may_start(self._waiting[0]):
            check = self._waiting.pop(0)
            if check.needs is None or self._verdicts[check.needs] == "ok":
                self._running.append(_Run(check, self._logs, self._cores))
            else:
                self._verdicts[check.name] = "not run"

    def _may_start(self, check: Check) -> bool:
        if check.needs is not None and check.needs not in self._verdicts:
            return False
        together = [check, *(each.check for each in self._running)]
        fit = sum(each.ranks for each in together) <= self._cores
        return not self._running or (fit and not any(each.is_alone for each in together))

    def _conclude(self, run: _Run, verdict: str) -> None:
        seconds = time.monotonic() - run.start
        run.end(shows_stacks=verdict == "HUNG")
        self._running.remove(run)
        self._verdicts[run.check.name] = verdict
        line = f"{verdict:7} {run.check.name:15} {seconds:4.0f} s  {_figures(run.figures)}"
        run.figures.unlink()
        print(line.rstrip(), flush=True)
        if verdict in ("FAILED", "HUNG"):
            log = run.log.read_text(errors="replace")
            print(_details(log, self._detail_characters), flush=True)

    def _summarise(self, seconds: float) -> None:
        names: dict[str, list[str]] = {}
        for name, verdict in self._verdicts.items():
            names.setdefault(verdict, []).append(name)
        parts = [f"{len(names.pop('ok', []))} of {len(self._verdicts)} passed in {seconds:.0f} s"]
        parts += [f"{verdict}: {', '.join(each)}" for verdict, each in names.items()]
        print(f"{'; '.join(parts)}. The logs are in {self._logs}", flush=True)
