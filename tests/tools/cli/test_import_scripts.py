"""How `ppc import --megatron` follows a shell script, and what it does when it cannot."""

import re

import pytest
from test_import import LAYERS, batch_of, run, said

RUN = "python train.py --micro-batch-size"


def script(ppc, text, *words, status=0):
    return run(ppc, *words, model=LAYERS, megatron=text, status=status)


def micro(ppc, text, *words):
    return batch_of(script(ppc, text, *words))[1]


def asked(ppc, text, *words):
    (error,) = script(ppc, text, *words, status=2)["diagnostics"]
    return set(re.findall(r"--set (\S+)=VALUE", error["help"]))


@pytest.mark.parametrize(
    "start",
    [
        'S=no; M=2; if [ "$S" = yes ]; then M=8; fi',
        "S=7B; if [ $S = 1B ]; then M=8; elif [[ $S == 7* ]]; then M=2; else M=4; fi",
        "S=b; case $S in\n --out-dir) M=8;;\n a|b) M=1 ;&\n c) M=$((M + 1));;\n *) M=4\nesac",
        "M=8; ! test 3 -lt 2 && (( M > 4 )) && M=2 || M=4",
        "M=2; [ -f x ] && [ a = b ] && M=8",
        "M=2; if [ -f x ]; then M=8; exit 1; fi",
        "if [ -f x ]; then M=2; else M=2; fi",
        'if [ -z "$M" ]; then M=2; fi',
        '[ -n "$M" ] || M=2',
        "if ! [[ $M ]]; then M=2; fi",
        "small() { M=2; }\nbig() { M=8; }\nsmall",
        "f() { local M=8; return; }\nfunction g {\n M=$1\n}\ng 2; f",
        "half() { echo $(($1 / 2)); }; M=$(half 4)",
        "M=2\n( M=8 ); echo | M=8; M=8 &",
        "M=1; let M=M*4; ((M -= 3)); : $((++M))",
        'M=4\neval "M=2"',
        "M=(4 8)\nM[0]=2",
        "declare -A R=([a]=8 [b]=2); K=b; M=${R[$K]}",
        "declare -i M=1; M+=1",
        "M=0; for i in a b; do M=$((M + 1)); done",
        "for ((M = 0; ; M++)); do [ $M = 2 ] && break; done",
        "M=2; while [ $# -gt 0 ]; do case $1 in --micro-batch-size) M=$2;; esac; shift; done",
        "M=2; while getopts m: o; do M=$OPTARG; done",
        "N=x/mbs-2.cfg; N=${N##*-}; M=${N%.*}",
        "N=m1; N=${N/m/}; M=`expr $N \\* 2`",
        "N=B; B=2; M=${!N}",
        "M=$(cat <<E\n2\nE\n)",
        "set -- 8 2; shift; M=$1",
        'M=2; source ~/venv/bin/activate; eval "$(conda shell.bash hook)"',
        "source /nowhere/site.sh; M=2",
        "unset PWD; cd; M=2",
        "M=2; source /opt/Ascend/toolkit/set_env.sh; . $SPACK_ROOT/share/spack/setup-env.sh",
        "M=2; D=x; " + "[ -d $D ] && D=$D/$D; " * 30,
    ],
)
def test_what_is_known_is_followed(ppc, start):
    assert micro(ppc, f"{start}\n{RUN} $M") == 2


@pytest.mark.parametrize(
    "start, variables",
    [
        ('M=2; [ "$BIG" = 1 ] && M=8', {"BIG"}),
        ('M=2; [ -n "$BIG" ] && M=8', {"BIG"}),
        ("SIZE=$1; case $SIZE in a) M=2;; *) M=8;; esac", {"SIZE"}),
        ("M=$((A * B))", {"A", "B"}),
        ("G=$(nvidia-smi -L | wc -l); M=$((G / 2))", {"G"}),
        ("M=2; f() { [ -f x ] && return; M=8; }; f", {"M"}),
        ("M=2; for i in 1 2; do [ -f $i ] && continue; M=8; done", {"M"}),
        ("M=2; A=2; B=2; while read x; do M=$A; A=$B; B=8; done", {"B"}),
        ("if [ -f x ]; then f() { M=2; }; else f() { M=8; }; fi; f", {"M"}),
        ("M=2; big() { M=8; }; $MODE", {"MODE"}),
        ("M=2; [ $BIG ] && f() { M=8; }; f", {"BIG"}),
        ("M=2; read M < file", {"M"}),
        ("M=2; source site.sh", {"M"}),
        ("source site.sh; M=${N:-2}", {"N"}),
        ("M=2; export $(cat .env)", {"M"}),
        ('M=2; eval "$(settings)"', {"M"}),
        ("M=2; source set_env.sh", {"M"}),
        ('M=2; while read k v; do printf -v "$k" %s $v; done < file', {"M"}),
        ("P=node; H=(${P}{1..4}); M=${#H[@]}", {"M"}),
        ("D=hosts; H=($D/*); M=${#H[@]}", {"M"}),
    ],
)
def test_what_is_not_known_is_asked_for(ppc, start, variables):
    assert asked(ppc, f"{start}\n{RUN} $M") == variables


def test_given_values_decide_conditions(ppc):
    text = f"M=2; [ $1 = big ] && M=8; case $SIZE in *B) M=$((M * 2));; esac\n{RUN} $M"
    assert micro(ppc, text, "--set", "1=big", "--set", "SIZE=7B") == 16
    assert micro(ppc, text, "--set", "@=small", "--set", "SIZE=") == 2


def test_all_missing_variables_are_named_at_once(ppc):
    text = (
        'G=$2; [ "$HALF" = 1 ] && P=--fp16\n'
        f"{RUN} $M --global-batch-size $G $P --tensor-model-parallel-size $TP --lr $LR "
        '--save $DIR/x $EXTRA "$@"'
    )
    assert asked(ppc, text) == {"M", "G", "HALF", "TP"}
    assert asked(ppc, text, "--tensor", 1) == {"M", "G", "HALF"}
    given = [word for each in ("M=2", "G=8", "HALF=0", "TP=1") for word in ("--set", each)]
    assert batch_of(script(ppc, text, *given)) == (8, 2, 1)


@pytest.mark.parametrize("word", ["$EXTRA", '"$@"', "--bf16 ${EXTRA}", "${EXTRA[@]}"])
def test_an_unset_variable_among_the_flags_is_assumed_empty(ppc, word):
    report = script(ppc, f"{RUN} 2 {word}")
    assert any("no further flags in `$" in line for line in report["assumed"])
    name = "@" if word == '"$@"' else "EXTRA"
    assert micro(ppc, f"{RUN} 2 {word}", "--set", f"{name}=--micro-batch-size 4") == 4


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} 2 $(cat more)",
        f"{RUN} 2 --use-flash-attn `cat more`",
        f"{RUN} 2 --ckpt-fully-parallel-load $(cat more)",
        f"MORE=$(python more.py); {RUN} 2 $MORE",
        f"source site.sh; {RUN} 2 $MORE",
        f'MORE="--lr 1"; source site.sh; {RUN} 2 $MORE',
        f"[ -f x ] && MORE=(--bf16); {RUN} 2 ${{MORE[@]}}",
        f"{RUN} 2 --$PRECISION",
        f"P=seed; [ -f x ] && P=bf16; {RUN} 2 --$P",
        f"mapfile -t MORE < more; {RUN} 2 ${{MORE[@]}}",
        "bash elsewhere.sh --micro-batch-size 2",
        "bash elsewhere.sh x.py --micro-batch-size 2",
        "nohup ./elsewhere.sh --micro-batch-size 2",
        "export A='--micro-batch-size 2'; bash elsewhere.sh",
        "torchrun pretrain_gpt.py $ALL",
    ],
)
def test_text_that_may_hold_flags_is_refused(ppc, text):
    assert re.search("--set|in its place|beside the script", said(script(ppc, text, status=2)))


def test_doubts_that_do_not_matter(ppc):
    text = (
        'A="--seed $(date +%s)"; [ -d ck ] && A="$A --load $(ls ck)"\n'
        "$(which python) x.py --micro-batch-size 2 $A --save $(pwd)/ck --data-path $(cat blend)"
    )
    assert micro(ppc, text) == 2


def test_flags_that_are_added_to_a_given_variable_stay(ppc):
    assert micro(ppc, f'A="$A --micro-batch-size 2"; {RUN} 8 $A', "--set", "A=") == 2


@pytest.mark.parametrize(
    "end, rows",
    [
        ("echo $JOB\nsrun bash -c '$START $JOB'", 2),
        ('echo $JOB\nsrun -N1 bash -lc "$START --node_rank \\$SLURM_PROCID $JOB" | tee log', 2),
        ('ssh node "cd x; $START $JOB"', 2),
        ("eval $START $JOB", 2),
        ("bash <<E\n$START $JOB --micro-batch-size 4\nE", 4),
        ("ssh node <<E\n$START $JOB --micro-batch-size 4\nE", 4),
        ('bash <<< "$START $JOB --micro-batch-size 4"', 4),
        ('[ -f x ] && exit; echo "$START $JOB --micro-batch-size 4" | bash', 4),
        ('ssh node "$START x.py --micro-batch-size 4" --lr 1', 4),
        ('$START $JOB "${NONE}--micro-batch-size" 4', 4),
        ("MORE='--micro-batch-size=4'; bash -c '$START $JOB $MORE'", 2),
        ("MORE='--micro-batch-size=4' bash -c '$START $JOB $MORE'", 4),
        ("$START $JOB --wandb-exp-name 'was --micro-batch-size 4'", 2),
        ("$START $JOB; exit\n$START $JOB --micro-batch-size 4", 2),
        ("if false; then $START $JOB; else $START $JOB --micro-batch-size 4; fi", 4),
        ("while true; do $START $JOB && break; sleep 9; done", 2),
    ],
)
def test_the_command_that_is_run(ppc, end, rows):
    start = 'export START="torchrun --nnodes 1 --nproc-per-node 2"\n'
    start += 'export JOB="pretrain_gpt.py --micro-batch-size 2"\n'
    assert batch_of(script(ppc, start + end)) == (2 * rows, rows, 1)


def test_two_commands_name_their_condition(ppc):
    assert asked(ppc, f"if [ $BIG = 1 ]; then {RUN} 8; else {RUN} 2; fi") == {"BIG"}


def test_files_beside_the_script_are_read(ppc):
    ppc.write("conf/small.sh", "M=2\n[ $M = 2 ] && return\nM=8\n")
    ppc.write("inner.sh", f"{RUN} $(($1 * N))\n")
    assert micro(ppc, f'M=8; S=small; . "$(dirname "$0")/conf/$S.sh"; {RUN} $M') == 2
    assert micro(ppc, "N=3 bash inner.sh 2") == 6
    assert asked(ppc, f"source conf/$S.sh; {RUN} $M") == {"S", "M"}
    (error,) = script(ppc, "N=3; bash inner.sh 2", status=2)["diagnostics"]
    assert "not exported" in error["message"]
    assert error["locations"][0]["file"] == "inner.sh"


@pytest.mark.parametrize(
    "options, variable, value",
    [
        ("--gpus-per-node=4", "SLURM_GPUS_PER_NODE", 4),
        ("--gres=gpu:a100:4", "SLURM_GPUS_ON_NODE", 4),
        ("-N 3 --ntasks-per-node 2", "SLURM_NTASKS", 6),
        ("-n6 --ntasks-per-node=2", "SLURM_JOB_NUM_NODES", 3),
        ("-n 6", "SLURM_NPROCS", 6),
        ("-c 12", "SLURM_CPUS_PER_TASK", 12),
        ("-G 16", "SLURM_GPUS", 16),
        ("--nodes=2-4", "SLURM_NNODES", None),
        ("--gres=gpu:4", "SLURM_GPUS_PER_NODE", None),
        ("--gres=gpu:4 --exclusive", "SLURM_GPUS_ON_NODE", None),
        ("--time=1", "{SLURM_NNODES:-1}", None),
    ],
)
def test_the_variables_of_slurm(ppc, options, variable, value):
    text = f"#!/bin/bash\n#SBATCH {options}\n{RUN} ${variable}"
    cluster = ("--nodes", 1, "--devices-per-node", 1)
    if value is None:
        assert asked(ppc, text, *cluster) == {variable.strip("{:-1}")}
    else:
        assert micro(ppc, text, *cluster) == value


def test_the_ranks_of_mpirun(ppc):
    report = script(ppc, "mpirun -np 8 python x.py --micro-batch-size 1")
    assert report["written"]["cluster"] == {"nodes": 2, "devices_per_node": 4}


def test_a_job_step_has_its_own_nodes(ppc):
    text = "#SBATCH -N 4\nsrun -N 2 bash -c 'torchrun --nnodes $SLURM_NNODES --nproc-per-node 1 "
    report = script(ppc, text + "x.py --micro-batch-size 1'")
    assert report["written"]["cluster"]["nodes"] == 2


@pytest.mark.parametrize(
    "text, words",
    [
        (f"if true; then\n{RUN} 2", "never closed"),
        (f"{RUN} 2\nfi", "would not expect `fi`"),
        (f"S=; [ -z $S ] && exit 1\n{RUN} 2", "exits here"),
        ("A='--micro-batch-size 2'; false && run x.py $A --bf16", "no flags"),
        (f"shopt -s nocasematch; {RUN} 2", "nocasematch"),
        (f"readonly M=4\nM=2\n{RUN} $M", "read-only"),
        (f"f() {{ f; }}; f; {RUN} 2", "nested"),
        ("while :; do " * 20 + "ls" + "; done" * 20, "expand"),
        ("import os\nos.system('run --micro-batch-size 2')", "is Python"),
        ("command: run --micro-batch-size 2\n", "is YAML"),
        ('{"args": "run --micro-batch-size 2"}', "is JSON"),
        ('[run]\nargs = "--micro-batch-size 2"', "is TOML"),
        ('{"train_batch_size": 2}', "--deepspeed"),
        ('{"hidden_size": 2, "model_type": "llama"}', "--hf-config"),
    ],
    ids=range(14),
)
def test_scripts_that_cannot_be_read(ppc, text, words):
    assert words in said(script(ppc, text, status=2))


def test_a_placeholder_does_not_swallow_the_next_flag(ppc):
    assert "placeholder" in said(script(ppc, f"{RUN} 2 --save <PATH TO IT> --fp16", status=2))


def test_a_script_with_several_arguments_can_be_given_them_at_once(ppc):
    text = f"M=$1; G=$2; {RUN} $M --global-batch-size $G"
    assert '--set @="..."' in said(script(ppc, text, status=2))
    assert micro(ppc, text, "--set", "@=2 8") == 2
