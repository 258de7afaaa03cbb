"""Chooses the answers for each run of a layer, until it has gone every way that it can.

Both answers to each question do not bound the memory, since two branches may add up. So all their
combinations are tried if they are few. Otherwise each answer is still tried once, as far as the
limit allows, and the search counts as incomplete.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ppc._fakes.guesses import MADE_UP_NUMBERS, Answer, Heard, Way
from ppc._state.generators import LUCKS

_MOST_RUNS = 64
_MOST_COMBINATIONS = 16  # of those that return
_MOST_DECISIONS = 64  # in one run


@dataclass(frozen=True)
class _Run:
    way: Way
    heard: Heard
    works: bool


_Fork = tuple[int, tuple[Answer, ...]]  # a luck, and the first answers of a run


def _lucks_to_try(run: _Run) -> int:
    return len(LUCKS) if run.heard.drew else len(MADE_UP_NUMBERS) * run.heard.made_up


class Ways:
    """Iterate over it, and `note` how each run went. `complete` holds if no way was left out."""

    def __init__(self) -> None:
        self.complete = True
        self._runs: list[_Run] = []
        self._tried: set[_Fork] = set()

    def __iter__(self) -> Iterator[Way]:
        way: Way | None = Way()
        while way is not None:
            yield way
            way = self._next()

    def note(self, way: Way, heard: Heard, works: bool) -> None:
        self._runs.append(_Run(way, heard, works))
        self.complete &= not (heard.drew or heard.made_up or heard.cut_short)

    def _next(self) -> Way | None:
        runs, last = self._runs, self._runs[-1]
        forks = self._open_forks()
        seen = {(each.site, each.truth) for run in runs for each in run.heard.answers}
        new = [(luck, x) for luck, x in forks if (x[-1].site, x[-1].truth) not in seen]
        if len(runs) >= _MOST_RUNS:
            self.complete &= not forks
            return None
        if not last.works and last.heard.answers:  # It may have failed a check.
            for fork in new:
                if fork[1][-1].site == last.heard.answers[-1].site:
                    return self._take(fork, last.way.usual)
        if not new and (lucks := max(map(_lucks_to_try, runs))):
            luck = 1 + max(run.way.luck for run in runs)
            return self._take((luck, self._way_to_numbers()), False) if luck < lucks else None
        if forks and not new:
            checks = self._checks()
            promising = sum(x[-1].site not in checks for _, x in forks)
            self.complete &= promising + sum(run.works for run in runs) <= _MOST_COMBINATIONS
        chosen = new or (forks if self.complete else [])
        return self._take(chosen[0], chosen[0][1][-1].truth) if chosen else None

    def _way_to_numbers(self) -> tuple[Answer, ...]:
        """Numbers may be made up only in one branch."""
        runs = sorted((x for x in self._runs if x.heard.made_up), key=lambda run: not run.works)
        return tuple(x for x in runs[0].heard.answers if not x.repeat) if runs else ()

    def _take(self, fork: _Fork, usual: bool) -> Way:
        self._tried.add(fork)
        given = {(each.site, each.repeat): each.truth for each in fork[1]}
        return Way(usual, given, self._checks(), fork[0])

    def _checks(self) -> dict[int, bool]:
        """The other answer, at each site where one has only ever been a failing run's last."""
        good = {(x.site, x.truth) for run in self._runs if run.works for x in run.heard.answers}
        ends = [x for run in self._runs if not run.works for x in run.heard.answers[-1:]]
        return {x.site: not x.truth for x in ends if (x.site, x.truth) not in good}

    def _open_forks(self) -> list[_Fork]:
        """A site in a loop keeps its first answer, unless the loop's length depends on answers."""
        lengths: dict[int, set[int]] = {}
        for run in self._runs:
            for site, repeat in {x.site: x.repeat for x in run.heard.answers if run.works}.items():
                lengths.setdefault(site, set()).add(repeat)
        taken, forks = set(self._tried), []
        for run in self._runs:
            path = [
                x for x in run.heard.answers if not x.repeat or len(lengths.get(x.site, ())) > 1
            ]
            self.complete &= len(path) <= _MOST_DECISIONS
            for index, each in enumerate(path[:_MOST_DECISIONS]):
                taken.add((run.way.luck, (*path[:index], each)))
                forks.append((run.way.luck, (*path[:index], each._replace(truth=not each.truth))))
        return [each for each in dict.fromkeys(forks) if each not in taken]
