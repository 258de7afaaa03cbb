"""Trains a tiny model of each causal family of transformers, and compares it with one process.

It exits with 1 if a family is wrong or fails, or if a run over all of them has too few matches.
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import ranks
from families.tiny import FAMILIES
from families.trial import VERDICTS, try_family

FEWEST_MATCHES = 150
# Each rank is forked from one process, which has imported these.
WARM = [
    "families.trial",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
]


def read_options():
    parser = argparse.ArgumentParser(prog="tools/dev sweep-models", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--schedule", default="one_f_one_b")
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2)
    parser.add_argument("--jobs", type=int, default=1, help="families to try at once")
    parser.add_argument("--deadline", type=float, default=300, help="seconds for each family")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE.jsonl",
        help="add each result to it, and skip the families that it has for these settings",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in FAMILIES]:
        parser.error(f"transformers has no causal family {', '.join(unknown)}")
    if options.jobs < 1 or options.deadline <= 0:
        parser.error("--jobs and --deadline must be positive")
    return options


def earlier_results(options):
    if options.output is None or not options.output.exists():
        return {}
    results = map(json.loads, options.output.read_text().splitlines())
    settings = options.schedule, options.ranks
    return {
        each["family"]: each for each in results if (each["schedule"], each["ranks"]) == settings
    }


def result_of(name, options):
    start = time.monotonic()
    (verdict,) = try_family(name, [options.schedule], options.ranks)
    return {
        "family": name,
        "schedule": options.schedule,
        "ranks": options.ranks,
        "verdict": verdict.kind,
        "seconds": round(time.monotonic() - start, 1),
        "detail": verdict.detail,
    }


def show(result):
    """A refusal's reason is its first line, and a traceback's is its last."""
    lines = result["detail"].splitlines() or [""]
    reason = lines[0 if result["verdict"] == "refused" else -1]
    line = f"{result['family']:26} {result['verdict']:9} {result['seconds']:6.1f} s  {reason}"
    print(line.rstrip(), flush=True)


def new_results(names, options):
    ranks.DEADLINE_SECONDS = options.deadline
    ranks.CONTEXT.set_forkserver_preload(WARM)
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for done in as_completed([pool.submit(result_of, name, options) for name in names]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def summarize(results):
    for result in results:
        if result["verdict"] in ("WRONG", "failed"):
            print(f"\n{result['family']}: {result['verdict']}\n{result['detail']}")
    counts = Counter(each["verdict"] for each in results)
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in reversed(VERDICTS))
    print(f"\nOf {len(results)} families: {tally}")
    too_few = len(results) == len(FAMILIES) and counts["matches"] < FEWEST_MATCHES
    if too_few:
        print(f"At least {FEWEST_MATCHES} must match.")
    return int(too_few or counts["WRONG"] + counts["failed"] > 0)


def main():
    options = read_options()
    names = dict.fromkeys(options.families or FAMILIES)
    earlier = earlier_results(options)
    results = [earlier[name] for name in names if name in earlier]
    for result in results:
        show(result)
    for result in new_results([name for name in names if name not in earlier], options):
        if options.output:
            with options.output.open("a") as file:
                print(json.dumps(result), file=file)
        show(result)
        results.append(result)
    return summarize(results)


if __name__ == "__main__":
    sys.exit(main())
