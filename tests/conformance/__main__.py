"""Runs PyTorch's OpInfo database through ferrule.optimize, and compares with eager."""

import argparse
import atexit
import fnmatch
import gc
import os
import random
import sys
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

from tests.conformance import entry, report, trial, workers
from tests.conformance.sample import Sample
from tests.conformance.store import Store, build_key
from tests.conformance.trial import NATIVE, REFUSED, UNCAPTURABLE, WRONG

REQUIRED_SHARE = 0.8
_RESULTS = Path(__file__).parents[2] / "build" / "conformance.jsonl"


def parser():
    result = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    add = result.add_argument
    add("entries", nargs="*", default=["*"], help="names or patterns, such as 'linalg.*'")
    add("--dtypes", nargs="+", choices=report.DTYPES, default=report.DTYPES)
    add("--samples", type=int, metavar="N", help="run N samples of each, and never torch.export")
    add("--slice", type=int, metavar="N", help="run only N pairs of an entry and a dtype")
    add("--seed", type=int, default=0, help="decides what --samples and --slice choose")
    add("--dynamic", action="store_true", help="compile with dynamic_shapes=True")
    add("--target", default="cpu", help="as for ferrule.optimize, or 'device' for eager on it")
    statuses = (NATIVE, REFUSED, UNCAPTURABLE, WRONG)
    add("--status", nargs="+", choices=statuses, help="run again what last had such a status")
    add("--fresh", action="store_true", help="run again what this build has run already")
    add("--keep-stale", action="store_true", help="accept the stored results of other builds")
    add("--results", type=Path, default=_RESULTS, metavar="FILE", help="where results are kept")
    add("--page", type=Path, metavar="FILE", help="write the report; needs every result")
    add("--jobs", type=int, default=1, help="the number of worker processes")
    add("--timeout", type=float, default=300, help="seconds until a sample counts as hung")
    return result


def select(options, database, store):
    for pattern in options.entries:
        if not fnmatch.filter(database.ENTRIES, pattern):
            parser().error(f"OpInfo has no entry that matches {pattern!r}")
    pairs = [
        (name, dtype)
        for dtype in options.dtypes
        for name in database.ENTRIES
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.entries)
        and database.supports(name, dtype)
    ]
    if options.status:
        last = store.latest()
        pairs = [pair for pair in pairs if pair in last and last[pair]["status"] in options.status]
    if options.slice is not None:
        pairs = random.Random(options.seed).sample(pairs, min(options.slice, len(pairs)))
    return pairs


def warm_up(exports):
    """Loads once, before the workers are forked, what each of them would load."""
    os.environ["FERRULE_CACHE_BYTES"] = "0"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sample = Sample(torch.neg, (torch.ones(2),), {})
    trial.judge("neg", "float32", sample)
    if exports:
        trial.is_capturable(sample)
    gc.freeze()  # so that no worker copies or scans these objects
    atexit.register(gc.unfreeze)


def describe(record):
    counts = ", ".join(f"{count} {status}" for status, count in record["samples"].items())
    lines = [f"{record['status']}: {record['name']} {record['dtype']} ({counts})"]
    return "\n".join(lines + [f"    {why}  {sample}" for why, sample in record["reasons"]])


def main(arguments=None):
    options = parser().parse_args(arguments)
    is_partial = options.entries != ["*"] or set(options.dtypes) != set(report.DTYPES)
    if options.page and (is_partial or options.samples or options.slice or options.status):
        parser().error("--page needs every result; run the selection first, without it")
    if options.page and options.dynamic:
        parser().error("--page reports on fixed sizes; leave out --dynamic")
    if options.page and options.target != "cpu":
        parser().error("--page reports on the cpu; leave out --target")
    if options.jobs < 1:
        parser().error("--jobs must be at least 1")
    from tests.conformance import database  # slow, so after the checks

    store = Store(options.results, build_key() + options.target.removeprefix("cpu"))

    def is_usable(record):
        same_samples = (record["limit"], record["seed"]) == (options.samples, options.seed)
        is_current = options.keep_stale or record["build"] == store.build
        same_sizes = record.get("dynamic", False) == options.dynamic
        return is_current and same_sizes and (record["limit"] is None or same_samples)

    pairs = select(options, database, store)
    known = {} if options.fresh or options.status else store.latest(is_usable)
    settings = options.samples, options.seed, options.dynamic
    jobs = [entry.Job(*pair, *settings) for pair in pairs if pair not in known]
    print(f"{len(jobs)} to run, {len(pairs) - len(jobs)} kept from {options.results}", flush=True)
    warm_up(exports=options.samples is None)
    trial.target = options.target  # only now, since a driver would not survive the fork
    finished = workers.run_all(jobs, database.samples, options.jobs, options.timeout)
    tqdm.monitor_interval = 0  # its thread would not survive a fork
    for job, steps in tqdm(finished, total=len(jobs), disable=None, leave=False):
        known[job.name, job.dtype] = store.add(entry.summarize(job, steps))

    records = [known[pair] for pair in pairs]
    for record in records:
        if record["status"] == WRONG or (record["reasons"] and not options.page):
            print(describe(record))
    print(report.totals(records))
    passed = all(record["status"] != WRONG for record in records)
    if options.page:
        options.page.write_text(report.page(records))
        share = report.native_share([record for record in records if record["dtype"] == "float32"])
        if share < REQUIRED_SHARE:
            print(f"{share:.1%} of float32 is native, and {REQUIRED_SHARE:.0%} is required")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
