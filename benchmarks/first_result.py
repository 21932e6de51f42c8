"""One sample of the load phase, in a new process: from a saved model to its first result.

Usage: first_result.py RUNNER MODEL THREADS INPUTS.npz RESULTS.npz. Prints seconds and peak bytes.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

LoadAndRun = Callable[[str, int, list[np.ndarray]], Sequence[np.ndarray]]
# Freeing a model is no part of the time.
KEPT = []


def import_ferrule() -> LoadAndRun:
    from ferrule import load

    def load_and_run(path: str, threads: int, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        model = load(path, threads=threads)
        KEPT.append(model)
        return model(inputs)

    return load_and_run


def import_onnxruntime() -> LoadAndRun:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def load_and_run(path: str, threads: int, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        KEPT.append(session)
        names = [argument.name for argument in session.get_inputs()]
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return load_and_run


def main(runner: str, model: str, threads: str, inputs: str, results: str) -> None:
    load_and_run = {"load": import_ferrule, "onnxruntime": import_onnxruntime}[runner]()
    arrays = list(np.load(inputs).values())
    start = time.perf_counter()
    outputs = load_and_run(model, int(threads), arrays)
    seconds = time.perf_counter() - start
    # Unlike getrusage's peak, this one does not start from the parent's.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    np.savez(results, *outputs)
    print(seconds, int(peak[1]) * 1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
