"""Keeps an object in a forked process, where its thread pools cannot disturb another's.

Forking shares the imports and the model's weights, so a worker starts at once and costs little
memory. The parent must stay on one torch thread, since OpenMP's pool does not survive a fork.
"""

import ctypes
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any

PR_SET_PDEATHSIG = 1
PATIENCE_SECONDS = 1200


class Failure(Exception):
    """A worker raised an exception, died or hung."""


class Worker:
    """Calls methods of the child's copy of `servant`. Between calls the child is stopped."""

    def __init__(self, servant: object) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(servant, theirs))
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.finish()

    def begin(self, method: str, *arguments: Any) -> None:
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGCONT)
            self.connection.send((method, arguments))

    def finish(self) -> Any:
        if not self.connection.poll(PATIENCE_SECONDS):
            self._process.kill()
            raise Failure(f"no answer in {PATIENCE_SECONDS} s")
        try:
            succeeded, answer = self.connection.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            raise Failure(f"the process ended with status {self._process.exitcode}") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if not succeeded:
            raise Failure(answer)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve(servant: object, connection: Connection) -> None:
    # A stopped process would never notice that its parent is gone.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((True, getattr(servant, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((False, " ".join(f"{type(error).__name__}: {error}".split())[:200]))
