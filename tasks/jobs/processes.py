"""What is known of this process: whether it holds batch functions, and whether it is a safe fork.

Some clients (deltalake's, Hudi's, Flight SQL's) keep threads, and panic or hang in a fork of a process that
has used them. Nothing shows whether a user's code has, so a fork is safe only if its parent is known clean.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_clean_parent: int | None = None
_has_batch_functions = False


def declare_clean() -> None:
    """Record that this process is shardmill's own: it runs no code of the user's and uses no client."""
    global _clean_parent
    _clean_parent = os.getpid()
    # Each of its forks has a core to itself, so a pool of BLAS threads would only slow the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def declare_user_code() -> None:
    """Record that this process is about to run the user's code, which may use any client."""
    global _clean_parent
    _clean_parent = None


def is_fork_of_clean_process() -> bool:
    return _clean_parent not in (None, os.getpid())


def declare_batch_function() -> None:
    """Record that a batch function is registered, which only this process and its forks can call."""
    global _has_batch_functions
    _has_batch_functions = True


def has_batch_functions() -> bool:
    return _has_batch_functions


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hide from the garbage collector all that exists when the block ends. Never use it in a user's process.

    Imports make no garbage, and each fork would copy every page that its collector visits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
