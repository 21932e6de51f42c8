"""Measures the tables that compare no runners row by row."""

import functools
import time
from collections.abc import Callable

from benchmarks.kernels import balance, calls, limits, tuning
from benchmarks.phases import Plan
from benchmarks.results import Results

NAMES = ("matmul", "streams", "call", "attention", "balance", "tuning")


def measure(plan: Plan, names: list[str], results: Results) -> None:
    most = max(plan.threads)
    makers: dict[str, Callable[[], str]] = {
        "matmul": functools.partial(limits.matmuls, plan.threads),
        "streams": functools.partial(limits.streams, plan.threads),
        "call": calls.small_call,
        "attention": functools.partial(calls.attention_memory, most),
        "balance": functools.partial(balance.balance, plan.models),
        "tuning": functools.partial(tuning.gains, plan.models, most),
    }
    for name in names:
        if name in NAMES and not (plan.resume and name in results.tables):
            results.record_table(name, makers[name]())
            print(f"{time.strftime('%X')} {name}", flush=True)
