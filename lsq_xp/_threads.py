"""A pool of threads for work that releases the GIL.

Numba's own threading layers are not all safe under both threads and `fork`, and this one is.
"""

import contextlib
import contextvars
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="lsq_xp")


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _blas() -> list[Any]:
    import threadpoolctl  # only large jobs on the CPU need it

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def allowed() -> int:
    """The number of threads that every limit in force allows."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits += [library.num_threads for library in _blas()]
    for name in "OMP_NUM_THREADS", "NUMBA_NUM_THREADS":
        value = os.environ.get(name, "").partition(",")[0].strip()
        limits.append(int(value) if value.isdigit() else None)
    if numba := sys.modules.get("numba"):
        # Asking Numba for its count would start its threads. `threading_layer` raises until then.
        with contextlib.suppress(ValueError, AttributeError):
            numba.threading_layer()
            limits.append(numba.get_num_threads())
    return min((limit for limit in limits if limit), default=1)


def run(start: Callable[[], Callable[[Any], T]], tasks: Sequence[Any], most: int) -> list[T]:
    """Do the tasks on up to `most` threads, this one included, and return their results in order.

    Each thread calls `start` once, for the function that does a task.
    """
    waiting = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)

    def drain() -> None:
        try:
            work = start()
            while True:
                try:
                    index, task = waiting.popleft()
                except IndexError:
                    return
                results[index] = work(task)
        finally:  # after an error or Ctrl-C, the other threads stop too
            waiting.clear()

    helpers = []
    if min(most, len(tasks)) > 1:
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
            for _ in range(min(most, len(tasks), allowed()) - 1):
                helpers.append(_pool().submit(contextvars.copy_context().run, drain))
    try:
        drain()
    finally:
        for helper in helpers:
            # One that has not begun may be queued behind this very call.
            if not helper.cancel():
                helper.result()
    return results
