"""Reads the flags of a program that a dry run stands in for, as getopt_long would."""

from __future__ import annotations

from typing import NoReturn

from _ppc_dry.launch import cluster

_MOST = 1 << 20


class Flags:
    """Each flag is written `name`, or `name/x` if it has the short form -x."""

    def __init__(self, program: str, with_value: str, without_value: str) -> None:
        self._program = program
        self._takes_value: dict[str, bool] = {}
        self._long_of: dict[str, str] = {}
        for listed, takes_value in ((with_value, True), (without_value, False)):
            for flag in listed.split():
                name, _, short = flag.partition("/")
                self._takes_value[name] = takes_value
                self._long_of[short] = name

    def _unknown(self, flag: str) -> NoReturn:
        cluster.refuse(
            f"{self._program} has the flag {flag}, which a dry run does not know, so it cannot "
            "tell where the command begins",
            "leave it out, or write it as --name=value, which is then ignored",
        )

    def _long(self, word: str) -> tuple[str, str | None]:
        name, equals, value = word[2:].partition("=")
        matches = [each for each in self._takes_value if each.startswith(name)]
        if name not in self._takes_value and len(matches) == 1:
            name = matches[0]
        if name not in self._takes_value and equals:
            cluster.assume(f"{self._program} --{name} changes nothing")
        elif name not in self._takes_value:
            self._unknown(word)
        return name, value if equals or not self._takes_value[name] else None

    def _short(self, word: str) -> list[tuple[str, str | None]]:
        name = self._long_of.get(word[1]) or self._unknown(word[:2])
        if self._takes_value[name]:
            return [(name, word[2:] or None)]
        return [(name, ""), *(self._short("-" + word[2:]) if word[2:] else ())]

    def parse(self, words: list[str]) -> tuple[dict[str, str], list[str]]:
        """The flags by their long names, and the words from the first that is no flag."""
        found, rest = {}, list(words)
        while rest and rest[0].startswith("-") and rest[0] != "-":
            word = rest.pop(0)
            if word == "--":
                break
            for name, value in [self._long(word)] if word.startswith("--") else self._short(word):
                if value is None and not rest:
                    cluster.refuse(f"{self._program} {word} lacks its value", "give it one")
                found[name] = rest.pop(0) if value is None else value
        return found, rest


def count(program: str, flag: str, text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        message = f"{program} {flag} is `{text}`, which is no positive whole number"
        cluster.refuse(message, "give a number; if it comes from a variable, check that it is set")
    if int(text) > _MOST:
        cluster.refuse(f"{program} {flag} is {text}, more than any cluster has", "correct it")
    return int(text)
