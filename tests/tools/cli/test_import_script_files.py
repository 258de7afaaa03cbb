"""The files that a launch script reads, starts and writes, such as DeepSpeed's config."""

import json

import pytest
from test_import import LAYERS, batch_of, run, said
from test_import_deepspeed import BF16, MODEL, block, zero
from test_import_scripts import RUN, asked, micro, script

JOB = (
    "deepspeed --num_nodes 1 --num_gpus 8 pretrain_gpt.py --micro-batch-size 1 --seq-length 64 "
    "--bf16 --no-pipeline-parallel --deepspeed --zero-stage 1 --deepspeed_config $CONFIG"
)
SIZES = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}
OFFLOADED = SIZES | BF16 | zero(2, offload_optimizer={"device": "cpu"})
TEXT = json.dumps(OFFLOADED, indent=1)


@pytest.mark.parametrize(
    "start",
    [
        "source set_env.sh",
        "cd big; source m.sh",
        'cd "$(dirname "$0")/big" || exit; source ./m.sh',
        "(cd small); source big/m.sh",
        "source small/all.sh",
        "echo M=4 > m.sh; source m.sh",
        "N=4; (cat > ./m.sh <<E\nM=$N\nE\n); source m.sh",
        "echo M=4 | tee m.sh; source m.sh",
    ],
)
def test_the_file_that_is_sourced(ppc, start):
    for name in ("set_env.sh", "big/m.sh", "common.sh"):
        ppc.write(name, "M=4")
    for name in ("m.sh", "small/common.sh"):
        ppc.write(name, "M=2")
    ppc.write("small/all.sh", "source common.sh")
    assert micro(ppc, f"M=1; {start}\n{RUN} $M") == 4


@pytest.mark.parametrize(
    "start, variables",
    [
        ("source conf/$S/m.sh", {"M", "S"}),
        ("cp big.sh m.sh; source m.sh", {"M"}),
        ("sed -i s/2/4/ m.sh; source m.sh", {"M"}),
        ("python settings.py > m.sh; source m.sh", {"M"}),
        ("python settings.py --out=m.sh; source m.sh", {"M"}),
        ("echo N=4 >> m.sh; source m.sh", {"M"}),
        ("[ -f x ] && echo M=4 > m.sh; source m.sh", {"M"}),
    ],
)
def test_a_file_of_the_same_name_is_not_taken(ppc, start, variables):
    ppc.write("m.sh", "M=2")
    assert asked(ppc, f"{start}\n{RUN} $M") == variables


@pytest.mark.parametrize(
    "start", ["nohup ./more.sh", "bash more.sh x.py", "bash more", "mpirun -np 4 more.sh x.py"]
)
def test_a_wrapper_adds_its_flags(ppc, start):
    for name in ("more.sh", "more"):
        ppc.write(name, 'run "$@" --micro-batch-size 4')
    assert micro(ppc, f"{start} --micro-batch-size 2") == 4


@pytest.mark.parametrize(
    "start, first_line, rows",
    [
        ("./launch", "", 4),
        ("./launch", "#!/usr/bin/env bash", 4),
        ("srun ./launch", "#!/bin/sh -e", 4),
        ("./launch", "#!/usr/bin/env python3", 2),
        ("venv/bin/python x.py", "", 2),
        ("torchrun --log-dir ./logs x.py", "", 2),
    ],
)
def test_a_wrapper_without_an_extension(ppc, start, first_line, rows):
    ppc.write("launch", f'{first_line}\nrun "$@" --micro-batch-size 4')
    assert micro(ppc, f"{start} --micro-batch-size 2") == rows


@pytest.mark.parametrize(
    "start, remedy", [("./launch", "put `launch` beside"), ("source f.sh; go", "put `f.sh` beside")]
)
def test_a_wrapper_that_is_not_found_is_refused(ppc, start, remedy):
    assert remedy in said(script(ppc, f"{start} x.py --micro-batch-size 2", status=2))


def test_a_command_may_list_very_many_data_files(ppc):
    paths = " ".join(f"1 /data/corpus/shard_{n}_text_document" for n in range(20_000))
    assert micro(ppc, f"run --micro-batch-size 2 --data-path {paths}") == 2


def test_a_function_of_a_missing_file_may_set_any_variable(ppc):
    text = "source f.sh; M=2; {}; python x.py --micro-batch-size $M"
    assert asked(ppc, text.format("choose_sizes")) == {"M"}
    assert micro(ppc, text.format("mkdir out; nvidia-smi; (choose_sizes)")) == 2


@pytest.mark.parametrize(
    "start, rows",
    [
        ("export M=4; srun", 4),
        ("export M=4; ssh node", 2),
        ("export M=4; env -i", 2),
        ("export M=4; env -u M", 2),
        ("export M=4; sudo", 2),
        ("export M=4; sudo -E", 4),
        ("export M=4; docker run image", 2),
        ("export M=4; docker run -e M image", 4),
        ("docker run --env=M=4 image", 4),
        ("export M=4; apptainer exec image", 4),
        ("export M=4; apptainer exec --cleanenv image", 2),
        ("export APPTAINERENV_M=4; apptainer exec --cleanenv image", 4),
        ("srun --export ALL,M=4", 4),
        ("export M=4; srun --export=N=1", 2),
        ("export M=4; unset M; M=8;", 2),
        ("docker run --env-file settings image", None),
        ("M=4; [ -f x ] && export M;", None),
    ],
)
def test_the_variables_that_a_launcher_passes_on(ppc, start, rows):
    ppc.write("inner.sh", f"{RUN} ${{M:-2}}")
    text = f"{start} bash inner.sh"
    if rows is None:
        assert asked(ppc, text, "--ignore-flag", "env-file") == {"M"}
    else:
        assert micro(ppc, text) == rows


@pytest.mark.parametrize(
    "text",
    [
        "ID=$(sbatch big.sh); sbatch --dependency=afterok:$ID convert.sh",
        f"N=4; cat > small.sh <<E\n#SBATCH -N $N\n{RUN} 1\nE\nsbatch small.sh",
        f"N=4; sbatch <<-E\n\t#SBATCH -N $N\n\t{RUN} 1\n\tE",
        f"N=4; cat <<E | sbatch\n#SBATCH -N $N\n{RUN} 1\nE",
    ],
)
def test_the_nodes_are_those_of_the_training(ppc, text):
    ppc.write("big.sh", f"#SBATCH -N 4\n{RUN} 1")
    ppc.write("small.sh", f"#SBATCH -N 2\n{RUN} 1")
    ppc.write("convert.sh", "#SBATCH -N 1\npython convert.py")
    assert script(ppc, text)["written"]["cluster"]["nodes"] == 4
    assert "different devices" in said(script(ppc, "sbatch big.sh; sbatch small.sh", status=2))


def with_config(ppc, start, *words, status=0, **files):
    text = f"CONFIG=$(dirname $0)/ds.json\n{start}\n{JOB}\n"
    return run(ppc, *words, hf_config=MODEL, megatron=text, status=status, **files)


def writes(text):
    return f"cat <<EOT > $CONFIG\n{text}\nEOT"


@pytest.mark.parametrize(
    "start",
    [
        writes(TEXT),
        "STAGE=2\n" + writes(TEXT.replace('"stage": 2', '"stage": $STAGE')),
        "[ -d data ] || exit 1\nCONFIG=./ds.$SLURM_JOBID.json\n" + writes(TEXT),
        writes('{"wandb": {"project": "$USER-$(date +%F)"}, "steps_per_print": $N,' + TEXT[1:]),
        f"CONFIG=$(mktemp); echo '{TEXT}' > $CONFIG; cat $CONFIG; cp $CONFIG $OUT/",
        f"f() {{\ncat <<EOT\n{TEXT}\nEOT\n}}\nf > $CONFIG",
        f"tee $CONFIG > /dev/null <<EOT\n{TEXT}\nEOT",
        f"echo -n '{TEXT[:40]}' > $CONFIG; echo '{TEXT[40:]}' >> $CONFIG",
    ],
    ids=range(8),
)
def test_a_config_that_the_script_writes_is_read(ppc, start):
    ppc.write("ds.json", json.dumps(SIZES | BF16))
    report = with_config(ppc, start)
    assert batch_of(report) == (32, 1, 4)
    assert block(report) == block(with_config(ppc, "", deepspeed=OFFLOADED))


def test_a_config_that_is_left_from_another_run_is_refused(ppc):
    assert batch_of(with_config(ppc, writes(TEXT), deepspeed=OFFLOADED)) == (32, 1, 4)
    for stale, key in (
        (OFFLOADED | zero(2), "offload_optimizer"),
        (OFFLOADED | zero(3, offload_optimizer={"device": "cpu"}), "stage"),
        (OFFLOADED | {"train_batch_size": 32}, "train_batch_size"),
    ):
        assert f"{key}`" in said(with_config(ppc, writes(TEXT), deepspeed=stale, status=2))
    other = OFFLOADED | {"gradient_accumulation_steps": 2}
    report = with_config(ppc, writes(TEXT), "--ignore-flag", "deepspeed-config", deepspeed=other)
    assert batch_of(report) == (16, 1, 2)


def test_the_variables_of_a_written_config_are_asked_for(ppc):
    start = writes(TEXT.replace('steps": 4', 'steps": $STEPS'))
    for files in ({}, {"deepspeed": OFFLOADED}):
        (error,) = with_config(ppc, start, status=2, **files)["diagnostics"]
        assert (error["help"], error["locations"][0]["line"]) == ("give --set STEPS=VALUE", 2)
    assert batch_of(with_config(ppc, start, "--set", "STEPS=3")) == (24, 1, 3)


@pytest.mark.parametrize(
    "start",
    [
        "sed s/STAGE/2/ template.json | sed s/STEPS/4/ > $CONFIG",
        writes(TEXT) + "\nsed -i s/cpu/none/ $CONFIG",
        writes(TEXT) + "\npython adjust.py $CONFIG",
        writes(TEXT) + "\nCONFIG=other/ds.json",
        f"if [ ! -f $CONFIG ]; then\n{writes(TEXT)}\nfi",
    ],
    ids=range(5),
)
def test_a_config_that_cannot_be_worked_out_must_be_given(ppc, start):
    assert "with --deepspeed" in said(with_config(ppc, start, status=2))
    report = with_config(ppc, start, deepspeed=OFFLOADED)
    assert any("another run" in line for line in report["assumed"])


def test_the_stage_does_not_stand_in_for_the_config(ppc):
    flags = "--micro-batch-size 1 --deepspeed --zero-stage 1 --deepspeed_config ds.json"
    assert "with --deepspeed" in said(with_config(ppc, "", status=2))
    assert "with --deepspeed" in said(run(ppc, model=LAYERS, megatron=flags, status=2))
    run(ppc, "--ignore-flag", "deepspeed-config", model=LAYERS, megatron=flags)
