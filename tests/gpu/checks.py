"""Builds ppc against this machine's PyTorch, and tries it on the GPU. See docs/gpu.md."""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from runner import Check, Runner

HERE = Path(__file__).resolve().parent
# Each process loads PyTorch, starts CUDA, and then takes turns on the GPU with a dozen others.
SECONDS = 180


def pytest(name: str, ranks: int, file: str, chosen: str = "", **options: object) -> Check:
    command = [sys.executable, "-m", "pytest", str(HERE / file), "-k", chosen, "-v", "-s"]
    command += ["--tb=short", "-p", "no:cacheprovider", "-p", "no:logging"]
    return Check(name, command, ranks=ranks, **{"seconds": SECONDS, "needs": "build"} | options)


def building(name: str, target: str, build: Path, cores: int) -> Check:
    command = ["cmake", "--build", str(build), "--parallel", str(cores), "--target", target]
    return Check(name, command, seconds=None)


def main_checks(build: Path, cores: int) -> list[Check]:
    """The most important come first. A rank's memory is counted apart from other processes'."""
    return [
        pytest("pytorch", 2, "test_commands.py", "plain_pytorch", needs=None),
        building("build", "ppc_wheel", build, cores),
        pytest("training", 4, "test_training.py", "clipping"),
        pytest("large-messages", 2, "test_training.py", "large_messages"),
        pytest("killed-rank", 2, "test_stopping.py", "killed or stuck"),
        pytest("memory", 2, "test_peak.py", "Llama"),
        pytest("recorder", 2, "test_commands.py", "recorded"),
        pytest("zero", 4, "test_sharding.py", "zero"),
        pytest("tensor", 4, "test_sharding.py", "tensor"),
        pytest("expert", 4, "test_sharding.py", "expert"),
        pytest("benchmark", 2, "test_commands.py", "benchmark", is_alone=True),
        pytest("16-bits", 2, "test_training.py", "16_bits"),
        pytest("checkpoint", 2, "test_training.py", "checkpoint or masks"),
        pytest("memory-others", 1, "test_peak.py", "not Llama"),
        pytest("ppc-run", 2, "test_commands.py", "rehearsed"),
    ]


def further_checks(build: Path, cores: int, has_gpu: bool) -> list[Check]:
    """Without a GPU, the C++ suites run on the CPU double."""
    ctest = ["ctest", "--test-dir", str(build)]
    label = "^gpu$" if has_gpu else "^double$"
    listed = subprocess.check_output([*ctest, "--label-regex", label, "--show-only=json-v1"])
    return [
        pytest("interrupts", 2, "test_stopping.py", "not killed and not stuck"),
        pytest("sample", 4, "test_sample.py", seconds=2 * SECONDS),
        building("cpp-build", "ppc_transport_tests", build, cores),
        *(
            Check(
                f"cpp-{test['name'].split('_')[-1]}",
                [*ctest, "--output-on-failure", "--no-tests=error", "-R", f"^{test['name']}$"],
                seconds=10 * SECONDS,
                ranks=4,
                needs="cpp-build",
                is_alone="failure" in test["name"],  # It has short timeouts.
            )
            for test in json.loads(listed)["tests"]
        ),
    ]


def choose(checks: list[Check], names: list[str]) -> list[Check]:
    """With the builds that they need. `cpp` stands for all that begin with `cpp-`."""
    chosen = [each for each in checks if {each.name, each.name.split("-")[0]} & set(names)]
    needed = {each.needs for each in chosen}
    return [each for each in checks if each in chosen or each.name in needed]


def set_environment(build: Path, has_gpu: bool) -> None:
    paths = [str(build / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        PPC_BIN=str(build / "bin"),
        PPC_REQUIRE_GPU=str(int(has_gpu)),
        OMP_NUM_THREADS="1",
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        # Ranks are forked, which CUDA refuses if an import has already asked it for a device.
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
    )
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if not has_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A check that hangs gets SIGABRT.


def main() -> int:
    names = ", ".join(each.name for each in main_checks(Path(), 1))
    parser = argparse.ArgumentParser("tools/dev test-gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"default: {names}")
    parser.add_argument("--all", action="store_true", help="then run interrupts, sample and cpp")
    parser.add_argument("--without-gpu", action="store_true", help="use CPU tensors and Gloo")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="default: build-gpu/logs")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cores", type=int, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    build, cores, has_gpu = arguments.build.resolve(), arguments.cores, not arguments.without_gpu

    checks = main_checks(build, cores)
    if arguments.all or arguments.names:
        checks += further_checks(build, cores, has_gpu)
    for name in arguments.names:
        if not choose(checks, [name]):
            known = ", ".join(each.name for each in checks)
            parser.error(f"there is no check `{name}`; choose from {known}")
    if arguments.names:
        checks = choose(checks, arguments.names)

    set_environment(build, has_gpu)
    where = "the GPU" if has_gpu else "CPU tensors and Gloo, which says nothing of a GPU"
    print(f"== running {len(checks)} checks on {where}; the build takes minutes", flush=True)
    logs = (arguments.logs or build / "logs").resolve()
    return 0 if Runner(checks, logs, cores).run() else 1


if __name__ == "__main__":
    sys.exit(main())
