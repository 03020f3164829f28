"""Compare every architecture in transformers with the CPU, and print the figures.

The exit status is 0 only if no result is wrong, and 98% of the architectures that ran pass.
"""

import argparse
import collections
import pathlib
import re
import sys
import zlib

from conformance.sweep import ROOT, read_results, run_and_record
from conformance.workers import Worker

from architectures.checks import all_checks

_REQUIRED = 0.98


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--resume", action="store_true", help="keep earlier results, and run what is missing")
    add("--only", metavar="REGEX", help="keep earlier results, and run just these model types")
    add("--part", default="1/1", metavar="I/N", help="run the I-th of N parts")
    add("--workers", type=int, default=2)
    add("--timeout", type=int, default=1800, help="seconds after which a check counts as a crash")
    add("--results", type=pathlib.Path, default=ROOT / "build/architectures.jsonl")
    return parser.parse_args(arguments)


def _mixed(key):
    """An order in which any beginning or part is a sample of all kinds of model."""
    return zlib.crc32(key[1].encode())


def pending(keys, results, options):
    index, count = map(int, options.part.split("/"))
    return [
        key
        for key in sorted(keys, key=_mixed)
        if _mixed(key) % count == index - 1
        and re.fullmatch(options.only or ".*", key[1])
        and not (options.resume and key in results)
    ]


def report(keys, results):
    """The lines to print, and whether the sweep passes."""
    by_type = collections.defaultdict(list)
    for key in keys:
        by_type[key[1]].append(results.get(key))
    finished = {name: each for name, each in by_type.items() if None not in each}
    ran = [each for each in finished.values() if any(x.kind != "void" for x in each)]
    failures = [outcome for each in ran for outcome in each if outcome.failed]
    passed = len(ran) - len({outcome.entry for outcome in failures})
    whole = sum(x.mode == "whole" and x.kind == "pass" for each in ran for x in each)
    summary = (
        f"{len(finished)} of {len(by_type)} architectures tried, {len(ran)} run on the CPU, "
        f"{passed} pass, {whole} compile to one program"
    )
    is_wrong = any(outcome.kind == "wrong" for outcome in failures)
    return [*map(str, failures), summary], not is_wrong and passed >= _REQUIRED * len(ran) > 0


def main(arguments=None):
    options = parse_options(arguments)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if not (options.resume or options.only or options.part != "1/1"):
        options.results.unlink(missing_ok=True)
    workers = [Worker(all_checks, 6 << 30, options.timeout) for _ in range(options.workers)]
    keys = list(all_checks())
    try:
        todo = pending(keys, read_results(options.results), options)
        run_and_record(workers, todo, options.results)
    finally:
        for worker in workers:
            worker.stop()
    lines, passes = report(keys, read_results(options.results))
    print(*lines, sep="\n")
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
