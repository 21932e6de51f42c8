"""Generates random programs from seeds, and compares Ferrule with eager on them.

    python tests/python/random_programs.py --seconds 600 --first 1000

A failure prints its seed and a script that repeats it. The end prints counts of what was checked.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import sys
import time
import traceback

from programs.generator import generate

# A fresh process takes over after so many, since Dynamo and sympy keep what they have seen.
SEEDS_PER_PROCESS = 300
PATIENCE_SECONDS = 900
MOST_REFUSED = 0.2  # for each call that matched


def refuses_too_much(counts):
    """Refusing is allowed, but a run that is mostly refused has checked nothing."""
    return counts["calls that were refused"] >= MOST_REFUSED * counts["calls that matched"]


def _failure(program):
    try:
        program.check()
    except Exception as error:
        return error
    return None


def _check(seed, simplify):
    """Returns the counts, and the text of a failure or None."""
    program = generate(seed)
    try:
        return program.check(), None
    except Exception as error:
        failure, kind = error, type(error)
    if simplify:
        program = program.simplified(lambda smaller: type(_failure(smaller)) is kind)
        failure = _failure(program) or failure
    trace = "".join(traceback.format_exception(failure, limit=-3, chain=False))
    return collections.Counter(), program.script() + trace


def _serve(connection, simplify):
    for seed in iter(connection.recv, None):
        connection.send(_check(seed, simplify))


@contextlib.contextmanager
def _worker(simplify):
    """In a process of its own, so that a crash or a hang is one more failure."""
    context = multiprocessing.get_context("spawn")  # OpenMP hangs in a fork of its user
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, simplify))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _outcomes(seeds, simplify):
    """Yields each seed with what `_check` returned for it."""
    seeds = iter(seeds)
    while True:
        with _worker(simplify) as worker:
            for _ in range(SEEDS_PER_PROCESS):
                if (seed := next(seeds, None)) is None:
                    return
                worker.send(seed)
                with contextlib.suppress(EOFError):
                    if worker.poll(PATIENCE_SECONDS):
                        yield seed, *worker.recv()
                        continue
                yield seed, collections.Counter(), f"a crash or a hang; see --print {seed}\n"
                break


def _parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=60, help="how long to run")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these seeds")
    parser.add_argument("--simplify", action="store_true", help="shorten each failing program")
    parser.add_argument("--print", type=int, metavar="SEED", help="only print this seed's script")
    return parser.parse_args()


def main():
    options = _parse_options()
    if options.print is not None:
        print(generate(options.print).script())
        return 0
    os.environ["FERRULE_CACHE_BYTES"] = "0"
    deadline = time.monotonic() + options.seconds
    total, failed = collections.Counter(), []
    seeds = options.seeds or range(options.first, sys.maxsize)
    for seed, counts, failure in _outcomes(seeds, options.simplify):
        total += counts + collections.Counter(programs=1)
        if failure:
            failed.append(seed)
            print(f"# Seed {seed} failed\n{failure}", flush=True)
        if not options.seeds and time.monotonic() > deadline:
            break
    for fact, count in sorted(total.items()):
        print(f"{count:8}  {fact}")
    print(f"Up to seed {seed}, {len(failed)} failed: {failed}")
    if not options.seeds and refuses_too_much(total):
        print("Too many calls were refused")
        return 1
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
