"""Activation memory on a CPU, kept between calls.

glibc maps each large allocation anew and unmaps it when it is freed, so that every page of every activation
would be a page fault. Its settings are the whole process's, so they are changed only for as long as needed.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
# Only the main arena can hold large blocks, so new threads must use that one. glibc never lifts this limit.
_KEEP = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
_USUAL = {M_TRIM_THRESHOLD: 128 << 10, M_MMAP_MAX: 65536}
_libc = ctypes.CDLL(None)
_lock = threading.RLock()  # A garbage collection can end a user in the middle of another's change.
_users = 0


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """When the last user leaves, what was kept goes back to the system."""
    _add_user(1)
    try:
        yield
    finally:
        _add_user(-1)


def return_free_memory() -> None:
    _libc.malloc_trim(0)


def _add_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        for parameter, value in (_KEEP if _users else _USUAL).items():
            _libc.mallopt(parameter, value)
        if not _users:
            return_free_memory()
