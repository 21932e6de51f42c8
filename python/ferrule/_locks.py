"""A lock that a forked child never finds held.

A child has only the thread that forked. If another was compiling, the child would wait for ever on
its locks, and would keep the changes that capture makes to torch's global state. So a fork waits
until no other thread holds or awaits any of these locks.
"""

import os
import threading


class _Users:
    def __init__(self) -> None:
        self._mutex = threading.RLock()
        self._idle = threading.Condition(self._mutex)
        self._threads: list[int] = []  # once for each time that it holds or awaits a lock

    def enter(self) -> None:
        with self._mutex:
            self._threads.append(threading.get_ident())

    def leave(self) -> None:
        with self._mutex:
            self._threads.remove(threading.get_ident())
            if not self._threads:
                self._idle.notify_all()

    def before_fork(self) -> None:
        self._mutex.acquire()
        # A thread that forks while it holds a lock may be the one that the others wait for.
        if threading.get_ident() not in self._threads:
            self._idle.wait_for(lambda: not self._threads)

    def after_fork(self) -> None:
        self._mutex.release()


_USERS = _Users()
os.register_at_fork(
    before=_USERS.before_fork, after_in_parent=_USERS.after_fork, after_in_child=_USERS.after_fork
)


class RLock:
    """Like `threading.RLock`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def acquire(self, blocking: bool = True) -> bool:
        _USERS.enter()
        acquired = False
        try:
            acquired = self._lock.acquire(blocking)
        finally:
            if not acquired:
                _USERS.leave()
        return acquired

    def release(self) -> None:
        self._lock.release()
        _USERS.leave()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
