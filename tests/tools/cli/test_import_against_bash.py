"""Random scripts, run by bash with a launcher that prints its arguments, and imported by ppc."""

import json
import random
import shutil
import subprocess

import pytest
from test_import import LAYERS

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(BASH is None, reason="needs bash")
START = "A=3; B=10; S=7B; E=; W='a b'; M=1; F=\n"


class Writer:
    """`unknown` are conditions that only a run decides."""

    def __init__(self, seed, unknown=()):
        self.chance, self.unknown, self.functions = random.Random(seed), list(unknown), 0

    def pick(self, *choices):
        return self.chance.choice(choices)

    def formula(self, depth=2):
        if depth == 0:
            return self.pick("A", "$B", "0", "2", "M", "-A", "!E")
        left, right = self.formula(depth - 1), self.formula(depth - 1)
        operator = self.pick(
            *["+", "-", "*", "<", "<=", "==", "!=", "&&", "||", "&", "|", "^", ">"]
        )
        return self.pick(
            f"{left} {operator} {right}", f"({left}) % 3", f"({left} ? {right} : 7 / 2)", left
        )

    def term(self):
        text = self.pick("$S", '"$S"', '"$E"', "$E", '"$W"', "x$E", "${S%B}", "${S,,}", "${E:-x}")
        number = self.pick("$A", '"$B"', "3", "${#S}", "$M")
        other = self.pick("7B", "7*", '"7*"', "''", "?b", "[0-9]", "x", '"a b"')
        return self.pick(
            f"{text} {self.pick('=', '==', '!=')} {other}",
            f"{number} {self.pick('-eq', '-ne', '-lt', '-le', '-gt', '-ge')} {self.pick(3, 9)}",
            f"{self.pick('-z', '-n')} {text}",
            text,
        )

    def condition(self, depth=2):
        if depth > 0 and self.chance.random() < 0.5:
            left, right = self.condition(depth - 1), self.condition(depth - 1)
            return self.pick(f"{left} && {right}", f"{left} || {right}", f"! {{ {left}; }}")
        if self.unknown and self.chance.random() < 0.3:
            return self.pick(*self.unknown)
        return self.pick(
            f"[ {self.term()} ]",
            f"test {self.term()}",
            f'[ $A -gt 2 {self.pick("-a", "-o")} ! "$S" = {self.pick("7B", "x")} ]',
            f"[[ {self.term()} ]]",
            f"[[ ! ( {self.term()} ) {self.pick('&&', '||')} {self.term()} ]]",
            f"[[ $S =~ {self.pick('^[0-9]+B$', '^(1|3)B', 'b')} ]]",
            f"(( {self.formula()} ))",
            self.pick("true", "false"),
        )

    def statement(self, depth=2, jump=":"):
        if depth == 0:
            return self.pick(
                f"M=$(( (M * 3 + {self.chance.randint(1, 9)}) % 1009 + 1 ))",
                f"M={self.chance.randint(1, 99)}",
                f"A=$(( ({self.formula()}) % 50 ))",
                f"S={self.pick('7B', '13b', '')}",
                f'F="$F --micro-batch-size {self.chance.randint(1, 9)}"',
                self.pick("F=", 'F="--lr 1 $F"', 'F+=" --seed 2"'),
                jump,
            )
        one, two, three = (self.statement(depth - 1, jump) for _ in range(3))
        test = self.condition()
        self.functions += 1
        name = f"f{self.functions}"
        in_function = self.statement(depth - 1, "return 1")
        in_loop = self.statement(depth - 1, self.pick("break", "continue"))
        return self.pick(
            f"if {test}; then {one}; fi",
            f"if {test}; then {one}; elif {self.condition()}; then {two}; else {three}; fi",
            f"{test} && {one} || {two}",
            f"case $S in 1*|x) {one};; '') {two} {self.pick(';;', ';&', ';;&')} *) {three};; esac",
            f"{{ for i in 1 2; do {in_loop}; {self.statement(0)}; done; :; }}",
            f"{{ {name}() {{ {in_function}; {self.statement(0)}; }}; {name}; }}",
            f"( {self.statement(0)} ); {one}",
        )

    def script(self, statements):
        body = "\n".join(self.statement() for _ in range(statements))
        return f"{START}{body}\nlaunch --micro-batch-size $M $F\n"


def by_bash(ppc, text, **environment):
    stub = 'launch() { printf "%s\\n" "$@"; }\n'
    done = subprocess.run(
        [BASH, "-fc", stub + text],
        cwd=ppc.folder,
        env={"PATH": "", **environment},
        capture_output=True,
        text=True,
        check=True,
    )
    words = done.stdout.split()
    return int(words[len(words) - words[::-1].index("--micro-batch-size")])


def by_ppc(ppc, text, *words):
    files = ("--model", ppc.write("m.txtpb", LAYERS), "--megatron", ppc.write("job.sh", text))
    done = ppc.run("import", *files, *words, "-o", "o.pb", "--format", "json", status=None)
    report = json.loads(done.stdout)
    return report["batch"]["micro"] if report["ok"] else report["diagnostics"][0]["help"]


@pytest.mark.parametrize(
    "start",
    [
        "A=4; export A=2 M=$A",
        "A=4; f() { local A=2 B=$A; M=$B; }; f",
        "O=$IFS; IFS=,; IFS=$O; S=SMALL; [ $S = SMALL ] && M=4",
        "IFS=,; unset IFS; L='a b c d'; A=($L); M=${#A[@]}",
        "IFS=:; L=a::4:2; set -- $L; M=$3",
        'IFS=,; A=(1 2); [ "${A[*]}" = 1,2 ] && M=4',
        "A=(1 4); A=3; M=${A[1]}",
        "A=(--seed=1 --micro-batch-size 4); A+=' --lr 1'; F=${A[@]}",
        "X=1; unset X; M=${X-4}",
        "X=1; unset X; [[ -v X ]] || M=4",
        'F=$(echo -e "--seed 1\\n--micro-batch-size 4")',
        "M=4; M=2 && true & wait",
        "echo 'declare M=4' > m.sh; source ./m.sh big",
        "echo M=3 > m.sh; echo 'M=$((M + 1))' >> m.sh; builtin source ./m.sh",
    ],
)
def test_idioms_are_followed_as_bash_does(ppc, start):
    text = f"M=2; F=\n{start}\nlaunch --micro-batch-size $M $F\n"
    assert by_ppc(ppc, text) == by_bash(ppc, text) == 4


def test_known_conditions_are_decided_as_bash_does(ppc):
    for seed in range(120):
        text = Writer(seed).script(6)
        assert by_ppc(ppc, text) == by_bash(ppc, text), text


def test_an_import_holds_however_unknown_conditions_turn_out(ppc):
    worlds = [{"X": x, "Y": y} for x in ("", "1") for y in ("", "1")]
    imported = 0
    for seed in range(80):
        text = Writer(seed, ['[ "$X" = 1 ]', "[[ -n $Y ]]"]).script(3)
        results = [by_bash(ppc, text, **world) for world in worlds]
        result = by_ppc(ppc, text)
        if isinstance(result, str):
            assert "--set" in result, text
            assert by_ppc(ppc, text, "--set", "X=1", "--set", "Y=") == results[2], text
        else:
            assert set(results) == {result}, text
            imported += 1
    assert 15 < imported < 70
