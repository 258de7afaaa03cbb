"""`ppc import --megatron`: launch scripts, layouts and Megatron's constraints."""

import pytest
from test_import import LAYERS, batch_of, run, said

MODEL = "--hidden-size 64 --num-attention-heads 4 --seq-length 32 --vocab-size 128"
PP = "--pipeline-model-parallel-size"
LAYOUT = "--pipeline-model-parallel-layout"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
ENDS = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"


def with_flags(ppc, layers, ranks, flags, status=0):
    batch = "--micro-batch-size 1 --global-batch-size 12"
    text = f"{MODEL} --num-layers {layers} {PP} {ranks} {batch} {flags}"
    return run(ppc, "--nodes", 1, "--devices", ranks, "--megatron", text, status=status)


@pytest.mark.parametrize(
    "layers, ranks, flags, split",
    [
        (8, 4, "", [3, 2, 2, 3]),
        (8, 2, "--num-layers-per-virtual-pipeline-stage 2", [3, 2, 2, 3]),
        (6, 2, f"{CHUNKS} 4 {ENDS}", [1] * 8),
        (10, 4, f"{FIRST} 1 {LAST} 3", [2, 3, 3, 4]),
        (10, 3, f"{FIRST} 2 {CHUNKS} 2", [2, 2, 2, 1, 2, 3]),
        (4, 2, f"{LAYOUT} 'E|(t*2|)*2L'", [1, 2, 2, 1]),
        (4, 2, f"{LAYOUT} E|(t*2|)*2L", [1, 2, 2, 1]),
        (4, 2, f"{LAYOUT}=E|(t*2|)*2L", [1, 2, 2, 1]),
        (1, 4, f'{LAYOUT} "Et|*3L"', [2, 1, 1, 1]),
        (12, 2, f"{LAYOUT} 'Et*1,2|L'", [13, 1]),
        (3, 3, f"--mtp-num-layers 1 {LAYOUT} 'Ett|tm|L'", [3, 2, 1]),
    ],
)
def test_splits(ppc, layers, ranks, flags, split):
    model = with_flags(ppc, layers, ranks, flags)["written"]
    assert model["partition"]["layers_per_stage"] == split
    assert (model["schedule"].get("kind") == "INTERLEAVED") == (len(split) > ranks)
    ppc.json("compile", "out.json")


@pytest.mark.parametrize(
    "layers, ranks, flags, status, words",
    [
        (10, 4, "", 1, "10 layers cannot be spread"),
        (8, 2, f"{CHUNKS} 3", 1, "divided by 3"),
        (8, 2, f"{CHUNKS} 2 --no-overlap-p2p-communication", 1, "at least 3"),
        (8, 2, f"{FIRST} 3 {LAST} 3", 1, "2 other layers"),
        (8, 2, f"{FIRST} 3 {ENDS}", 1, "excludes"),
        (8, 4, f"{CHUNKS} 2 --global-batch-size 6", 1, "groups of 4"),
        (8, 2, "--micro-batch-size 5", 2, "--global-batch-size"),
        (2, 2, f"{LAYOUT} 'Et|t|L'", 1, "3 stages"),
        (2, 2, f"{LAYOUT} 'Et|L'", 1, "--num-layers is 2"),
        (2, 2, f"{LAYOUT} 'tE|tL'", 1, "one E"),
        (2, 2, f"{LAYOUT} 'EttL|'", 1, "stage is empty"),
        (4, 2, f"{LAYOUT} 'E((t)*2|)*2L'", 2, "stray"),
        (2, 2, f"{LAYOUT} 'Et |tL'", 2, "stray"),
        (2, 2, f"{LAYOUT} 'Et*99999999999999999999|L'", 2, "expands"),
    ],
)
def test_constraints(ppc, layers, ranks, flags, status, words):
    assert words in said(with_flags(ppc, layers, ranks, flags, status))


def script(ppc, text, *words, status=0):
    return run(ppc, *words, model=LAYERS, megatron=text, status=status)


@pytest.mark.parametrize(
    "text",
    [
        "--micro-batch-size 2\n# the whole\n--global_batch_size=64\n",
        "\ufeffM=2\r\nrun \\\r\n\t--micro-batch-size   $M \\  \r\n"
        " --global-batch-size 64 # all\r\n",
        'A=(\n --micro-batch-size 2 # rows\n)\nA+=(--global-batch-size "64")\n'
        'run "${A[@]}" 2>&1 | tee log',
        'export M=${M:-2}; G=$(( M * (2**3 + $M * 4) * 2 ))\nA=" --micro-batch-size ${M} \\\n"\n'
        'A="$A --global-batch-size $G"\nCMD="run $A"\necho --micro-batch-size 9\n'
        'srun bash -c "$CMD"',
        "cat > c.json <<EOT\nit's --micro-batch-size 9\nEOT\n"
        "run --micro-batch-size 2 `# rows` --global-batch-size 64",
        'ARGS="--micro-batch-size 2 --global-batch-size 64"',
        'A="--micro-batch-size 2"\nif [ -n "$X" ]; then A="$A --log-params-norm"; fi\n'
        "run $A --global-batch-size 64",
        "pip install --upgrade x\n"
        "run --micro-batch-size 8 --micro-batch-size 2 --global-batch-size 64",
        "M=2\nM=8 python prep.py\nM=4 run --micro-batch-size $M --global-batch-size 64",
        "f() { echo; }\n(cd x && ls)\nfor ((i=0; i<2; i++)); do ls; done\nls && ls\nM=2\n"
        "((M == 2)) && ls\nrun --micro-batch-size $M --global-batch-size 64",
        "if x; then run --micro-batch-size 2 --global-batch-size 64 --lr 1\n"
        "else run --micro-batch-size 2 --global-batch-size 64; fi",
    ],
    ids=range(11),
)
def test_scripts(ppc, text):
    assert batch_of(script(ppc, text)) == (64, 2, 8)


@pytest.mark.parametrize(
    "start",
    [
        "",
        "M=$1",
        "M=$(touch ran; echo 2)",
        "M=`touch ran`",
        "M=4\nif test -f x; then M=8; fi",
        "M=4\n[ -f x ] && M=8",
        "case $1 in\n a) M=4;;\n *) M=8;;\nesac",
        "for M in $(cat sizes); do :; done",
        "M=$((1 / 0))",
        "M=4\n[ -f x ] && { echo big; M=8; }",
        "M=4\n[ -f x ] && # large\n\n  M=8",
        "M=4\nprintf -v M 8",
    ],
)
def test_what_takes_running_the_script_is_named(ppc, start, monkeypatch):
    monkeypatch.setenv("M", "16")
    text = f"{start}\nrun --micro-batch-size $M"
    assert "--set" in said(script(ppc, text, status=2))
    assert batch_of(script(ppc, text, "--set", "M=2")) == (8, 2, 1)
    assert batch_of(script(ppc, text, "--micro-batch", 2)) == (8, 2, 1)
    assert not (ppc.folder / "ran").exists()


@pytest.mark.parametrize(
    "text, words",
    [
        ("run --micro-batch-size $ROWS", "$ROWS"),
        ('if x; then A="--fp16"; else A="--bf16"; fi\nrun --micro-batch-size 1 $A', "$A"),
        ("a --micro-batch-size 1\nb --micro-batch-size 2", "line 1"),
        ("run --micro-batch-size 'two", "never closed"),
        ("run --micro-batch-size two", "whole number"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 40, "expand"),
        ("A=" + "${B:-" * 1000, "nested"),
        ("echo hello", "no flags"),
        (
            f"if x; then\nrun --micro-batch-size 1 {PP} 2\nelse\nrun --micro-batch-size 1\nfi",
            "missing from the command on line 4",
        ),
        ("convert --tensor-model-parallel-size 4\nrun --micro-batch-size 1", "missing from"),
        (
            f"run --micro-batch-size 1\n[ -f x ] && exit\nrun --micro-batch-size 1 {PP} 2",
            "missing from",
        ),
        (f"run --micro-batch-size 1 \\\n# --fp16 \\\n {PP} 2", "a command of its own"),
        (
            "#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:8\nsrun run --micro-batch-size 1",
            "--devices-per-node",
        ),
        ("#SBATCH -N 2 -n 5\nsrun run --micro-batch-size 1", "evenly"),
    ],
    ids=range(14),
)
def test_bad_scripts(ppc, text, words):
    assert words in said(script(ppc, text, status=2))


def test_what_is_not_modelled_is_listed(ppc):
    text = "run --micro-batch-size 1 --lr 1 --no-rope-fusion --save $TO $MORE"
    listed = "\n".join(script(ppc, text)["not_modelled"])
    assert all(word in listed for word in ("--no-rope-fusion"))
    assert "--lr" not in listed


@pytest.mark.parametrize("layers, split", [(6, [3, 3]), (4, [3, 3]), (8, None)])
def test_stages_of_a_base_model(ppc, layers, split):
    hidden = '{ dtype: F32 shape: ["b", "4"] requires_grad: true }'
    middle = f'layers {{ name: "m" repeat: 4 inputs {hidden} outputs {hidden} }}'
    model = LAYERS.replace('layers { name: "b"', middle + ' layers { name: "b"')
    flags = f"--num-layers {layers} {PP} 2 --micro-batch-size 1"
    report = run(ppc, model=model, megatron=flags, status=0 if split else 1)
    if split:
        assert report["written"]["partition"]["layers_per_stage"] == split
    else:
        assert "the base model has 6 layers" in said(report)


def test_slurm_directives(ppc):
    text = "#SBATCH --nodes=3\n#SBATCH --gres=gpu:a100:2\n"
    text += "run --nnodes $SLURM_NNODES --micro-batch-size 1"
    assert script(ppc, text)["written"]["cluster"] == {"nodes": 3, "devices_per_node": 2}


@pytest.mark.parametrize(
    "directive, launcher, nodes, devices",
    [
        ("--nodes=4  # was --nodes=8", "srun python", 4, 8),
        ("-N 4", "srun python", 4, 8),
        ("-J name --exclusive -N4", "torchrun --nnodes $SLURM_NNODES", 4, 8),
        ("--nodes=4 --ntasks-per-node=4", "srun python", 4, 4),
        ("--nodes=4 --ntasks=8", "srun python", 4, 2),
        ("--nodes=4", "srun --label -N 2 python", 2, 8),
        ("--nodes=4", "srun -p gpu --nodes=2 --ntasks-per-node 2 python", 2, 2),
        ("--nodes=4", "srun python train.py -N 2", 4, 8),
        ("--nodes=4\nls\n#SBATCH --nodes=2", "srun python", 4, 8),
        ("--nodes=4 --ntasks-per-node=1", "srun torchrun --nproc_per_node 2", 4, 2),
        ("--time=1", "torchrun --standalone --nproc_per_node 2", 1, 2),
    ],
)
def test_the_cluster_of_a_launcher(ppc, directive, launcher, nodes, devices):
    text = f"#SBATCH --gres=gpu:8\n#SBATCH {directive}\n{launcher} train.py --micro-batch-size 1"
    assert script(ppc, text)["written"]["cluster"] == {"nodes": nodes, "devices_per_node": devices}


@pytest.mark.parametrize(
    "start, flags, listed",
    [
        ("source ./site.sh", "", "source ./site.sh"),
        (". site.sh", "", "site.sh"),
        ('eval "$(settings)"', "", "eval"),
        ("", "--deepspeed_config ds.json", "--deepspeed_config"),
        ("", "--deepspeed-activation-checkpointing", "--deepspeed-activation-checkpointing"),
    ],
)
def test_what_is_not_followed_is_listed(ppc, start, flags, listed):
    (line,) = script(ppc, f"{start}\npython x.py --micro-batch-size 1 {flags}")["not_modelled"]
    assert listed in line


def test_two_files_must_agree(ppc):
    files = {"megatron": "--micro-batch-size 1", "deepspeed": {"train_micro_batch_size_per_gpu": 2}}
    (error,) = run(ppc, model=LAYERS, **files, status=2)["diagnostics"]
    assert {where["file"] for where in error["locations"]} == set(files)


def test_the_sample(ppc, samples):
    report = run(ppc, "--megatron", samples / "import" / "pretrain.sh")
    assert report["written"]["partition"]["layers_per_stage"] == [4] * 8
    assert batch_of(report) == (128, 1, 32)
    ppc.json("compile", "out.json")
