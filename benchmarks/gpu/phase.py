"""Measures each table in a process of its own, since no driver survives a fork."""

import contextlib
import time

from benchmarks.gpu import cuda, device, opencl
from benchmarks.results import Results
from benchmarks.worker import Failure, Worker

TABLES = {
    "clblast": opencl.matmuls,
    "fusion": opencl.fusion,
    "operators": device.operators,
    "first-step": device.first_step,
    "cuda": cuda.models,
}


class _Maker:
    def make(self, name: str) -> str:
        return TABLES[name]()


def measure(names: list[str], resume: bool, results: Results) -> None:
    for name in names:
        if name not in TABLES or (resume and name in results.tables):
            continue
        try:
            with contextlib.closing(Worker(_Maker())) as worker:
                results.record_table(name, worker.call("make", name))
            print(f"{time.strftime('%X')} {name}", flush=True)
        except Failure as failure:
            print(f"Skipping {name}: {failure}", flush=True)
