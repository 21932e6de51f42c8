"""Runs jobs in other processes, so that a crash or a hang costs one sample and not the run."""

import collections
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import warnings

import torch

from tests.conformance import entry, trial
from tests.conformance.entry import Step
from tests.conformance.trial import WRONG, Outcome

_DEATH_LIMIT = 5  # for one job, which may be dying before it reaches any sample


def run_all(jobs, samples_of, processes, timeout):
    """Yields each job with its steps. `samples_of(name, dtype)` is called in the workers."""
    waiting = collections.deque(jobs)
    workers = [_Worker(samples_of, timeout) for _ in range(min(processes, len(waiting)))]
    try:
        while True:
            for worker in workers:
                if worker.job is None and waiting:
                    worker.begin(waiting.popleft())
            busy = [worker for worker in workers if worker.job is not None]
            if not busy:
                return
            multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
            for worker in busy:
                if worker.poll():
                    job, worker.job = worker.job, None
                    yield job, worker.steps
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, samples_of, timeout):
        self._samples_of, self._timeout = samples_of, timeout
        self.job = None
        self._start()

    def begin(self, job):
        self.job, self.steps, self._deaths = job, [], 0
        self._resume()

    def poll(self):
        """Takes in what has happened, and returns whether the job is finished."""
        try:
            while self.pipe.poll():
                if (step := self.pipe.recv()) is None:
                    return True
                self.steps.append(step)
                self._heard = time.monotonic()
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            return self._replace(f"crash: {signal.Signals(-code).name if code < 0 else code}")
        is_late = time.monotonic() - self._heard > self._timeout
        return is_late and self._replace(f"hang: no result in {self._timeout:g} s")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _replace(self, reason):
        self.steps.append(Step(Outcome(WRONG, reason), f"#{len(self.steps)} of those run"))
        self._deaths += 1
        self.stop()
        self._start()
        if self._deaths < _DEATH_LIMIT:
            self._resume()
        return self._deaths == _DEATH_LIMIT

    def _resume(self):
        self.pipe.send((self.job, len(self.steps)))
        self._heard = time.monotonic()

    def _start(self):
        # Forking is much quicker, but importing OpInfo starts NVIDIA's driver, which a fork breaks.
        spawns = trial.target != "cpu" and torch.cuda.is_available()
        context = multiprocessing.get_context("spawn" if spawns else "fork")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, self.pipe, self._samples_of, trial.target
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()


def _serve(pipe, other_end, samples_of, target):
    other_end.close()  # so that a worker ends when its parent is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(os.devnull, "w") as void:  # torch.export prints the graphs that it gives up on
        for descriptor in (1, 2):
            os.dup2(void.fileno(), descriptor)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    trial.target = target
    while True:
        job, done = pipe.recv()
        for step in entry.run(job, samples_of(job.name, job.dtype), done):
            pipe.send(step)
        pipe.send(None)
