"""Run a generator that forks a pool, in a helper process, and read its items as lines of JSON.

A caller may have threads, which makes forking it unsafe, and may have no `__main__` guard, which rules out
spawning it again. So the helper is usually a fresh interpreter. It is a fork of the caller for frames, whose
batch functions no other process could import from a notebook, and where that is as safe as a fresh start.
`shardmill.api` chooses.
"""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import typing
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn, TypeVar

import msgspec

from shardmill.storage.errors import ShardmillError, UsageError
from shardmill.tasks.jobs.processes import declare_clean, importing

T = TypeVar("T")


def is_untouched() -> bool:
    """Whether this process has neither NumPy nor a second thread, so that a fork of it is as good as new."""
    threads = "/proc/self/task"  # It shows the threads of compiled libraries too.
    return "numpy" not in sys.modules and os.path.isdir(threads) and len(os.listdir(threads)) == 1


@contextlib.contextmanager
def in_helper(generator: str, argument: msgspec.Struct, item: type[T]) -> Iterator[Iterator[T]]:
    """Run `module:function` in a fresh interpreter, and give its items. It stops when the block ends."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ours, theirs = os.pipe()  # Not standard output, where users' functions and C libraries may print.
    command = [sys.executable, "-P", "-m", __name__, generator, str(theirs)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs]) as helper,
        open(ours, "rb") as lines,
    ):
        os.close(theirs)
        try:
            assert helper.stdin
            with helper.stdin:
                helper.stdin.write(msgspec.json.encode(argument))
            yield _items(helper.wait, lines, item)
        finally:
            helper.terminate()


@contextlib.contextmanager
def in_fork(generator: str, argument: msgspec.Struct, item: type[T]) -> Iterator[Iterator[T]]:
    """As `in_helper`, in a copy of this process."""
    ours, theirs = os.pipe()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # Or the copy would write the same text again.
    is_clean = is_untouched()
    if not (helper := os.fork()):
        os.close(ours)
        if is_clean:
            declare_clean()
        _serve_as_fork(generator, argument, theirs)
    os.close(theirs)
    statuses: list[int] = []

    def wait() -> int:
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(helper, 0)[1]))
        return statuses[0]

    try:
        with open(ours, "rb") as lines:
            yield _items(wait, lines, item)
    finally:
        if not statuses:
            os.kill(helper, signal.SIGTERM)
            wait()


def _serve_as_fork(generator: str, argument: msgspec.Struct, descriptor: int) -> NoReturn:
    """Run the generator and exit. Whatever happens, a fork must not go on with the caller's program."""
    try:
        with importing():
            import multiprocessing

            function = pkgutil.resolve_name(generator)
        multiprocessing.current_process().daemon = False  # A caller in a pool could not start one.
        _serve(function, argument, descriptor)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _items(wait: Callable[[], int], lines: IO[bytes], item: type[T]) -> Iterator[T]:
    for line in lines:
        if not line.endswith(b"\n"):  # The helper was killed as it wrote.
            break
        exit_status, payload = msgspec.json.decode(line, type=tuple[int, msgspec.Raw])
        if exit_status:
            error = UsageError if exit_status == UsageError.exit_status else ShardmillError
            raise error(msgspec.json.decode(payload))
        yield msgspec.json.decode(payload, type=item)
    if status := wait():
        raise ShardmillError(f"the working process stopped with status {status}: run again to resume")


def _serve(function: Callable[[Any], Iterator[Any]], argument: msgspec.Struct, descriptor: int) -> None:
    signal.set_wakeup_fd(-1)  # A notebook's event loop would take these signals for its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as lines:
        try:
            for item in function(argument):
                lines.write(msgspec.json.encode((0, item)) + b"\n")
                lines.flush()
        except ShardmillError as error:
            lines.write(msgspec.json.encode((error.exit_status, str(error))) + b"\n")
    os._exit(0)  # Tearing down the imported libraries takes longer than a small job.


def _main(generator: str, descriptor: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: sys.exit(1))
    declare_clean()
    with importing():
        function = pkgutil.resolve_name(generator)
    argument_type = next(iter(typing.get_type_hints(function).values()))
    _serve(function, msgspec.json.decode(sys.stdin.buffer.read(), type=argument_type), descriptor)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
