"""Run the code that uses a fork-unsafe client in a process where that is safe.

A fork of a clean process (see `processes`) runs it directly. Any other process, such as a notebook or its
fork, hands it to a fresh interpreter and gets MessagePack and Arrow back. Nothing is pickled.
"""

import contextlib
import functools
import inspect
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import typing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, ParamSpec, TypeVar

import msgspec
import pyarrow as pa

from shardmill.storage import errors
from shardmill.tasks.jobs.faults import is_transient
from shardmill.tasks.jobs.processes import is_fork_of_clean_process

P = ParamSpec("P")
T = TypeVar("T")

_BATCH, _ITEM, _ERROR, _END = b"batch", b"item", b"error", b"end"  # Each is followed by its payload.
_ERRORS = (
    errors.InputError,
    errors.UsageError,
    errors.SnapshotLost,
    errors.StorageError,
    errors.ShardmillError,
)

_idle: dict[int, list["_Interpreter"]] = {}  # By process id, since a fork must leave its parent's alone.


def isolated(generator: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """Decorate a generator that uses a client which does not survive a fork.

    It must be defined at the top of an importable module. Its arguments and items are anything that msgspec
    encodes, and are decoded as its annotations say; the items may also be Arrow record batches. What it keeps
    between calls, such as a connection, is only a cache: the next call may run in another process.

    Example:
        @isolated
        def scan(path: str, version: int) -> Iterator[pa.RecordBatch]:
            yield from DeltaTable(path, version=version).to_pyarrow_dataset().to_batches()
    """

    @functools.wraps(generator)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Iterator[T]:
        if is_fork_of_clean_process():
            return generator(*arguments, **keywords)
        return _call_elsewhere(generator, inspect.signature(generator).bind(*arguments, **keywords).arguments)

    return call


class _Interpreter:
    """A fresh process that serves one call at a time, and ends when this process does."""

    def __init__(self) -> None:
        self.setting = _setting()
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                env=self.setting.environment,
                pass_fds=[theirs.fileno()],
            )

    def end(self) -> int:
        with self._process, self.pipe:
            self._process.kill()
        return self._process.returncode


class _Setting(NamedTuple):
    """What an interpreter inherits. One that has other credentials or paths than its caller is not reused."""

    environment: dict[str, str]
    folder: str


def _setting() -> _Setting:
    return _Setting({**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, os.getcwd())


def _take_interpreter() -> _Interpreter:
    with contextlib.suppress(LookupError):
        while (interpreter := _idle[os.getpid()].pop()).setting != _setting() or interpreter.pipe.poll():
            interpreter.end()  # An idle pipe has something to read only once its process has died.
        return interpreter
    return _Interpreter()


def _call_elsewhere(generator: Callable[..., Any], arguments: dict[str, Any]) -> Iterator[Any]:
    (item_type,) = typing.get_args(typing.get_type_hints(generator).get("return", Iterator[Any]))
    request = msgspec.msgpack.encode((f"{generator.__module__}:{generator.__qualname__}", arguments))
    interpreter = _take_interpreter()
    try:
        interpreter.pipe.send_bytes(request)
        while True:
            kind, payload = interpreter.pipe.recv_bytes(), interpreter.pipe.recv_bytes()
            if kind == _BATCH:
                yield pa.ipc.open_stream(payload).read_next_batch()
            elif kind == _ITEM:
                yield msgspec.msgpack.decode(payload, type=item_type)
            else:
                break
    except (EOFError, OSError):
        raise errors.TransientError(f"a client's process stopped with status {interpreter.end()}") from None
    except BaseException:  # The caller has stopped early, and the rest of the items are in the way.
        interpreter.end()
        raise
    _idle.setdefault(os.getpid(), []).append(interpreter)
    if kind == _ERROR:
        name, message = msgspec.msgpack.decode(payload)
        raise getattr(errors, name, RuntimeError)(message)


def _answers(request: bytes) -> Iterator[tuple[bytes, Any]]:
    """Make a call, and yield the kind and payload of each message that answers it."""
    try:
        name, given = msgspec.msgpack.decode(request, type=tuple[str, dict[str, msgspec.Raw]])
        generator = pkgutil.resolve_name(name).__wrapped__
        types = typing.get_type_hints(generator)
        arguments = {key: msgspec.msgpack.decode(raw, type=types.get(key, Any)) for key, raw in given.items()}
        for item in generator(**arguments):
            is_batch = isinstance(item, pa.RecordBatch)
            yield (_BATCH, _serialized(item)) if is_batch else (_ITEM, msgspec.msgpack.encode(item))
        yield _END, b""
    except Exception as error:
        yield _ERROR, msgspec.msgpack.encode(_described(error))


def _serialized(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _described(error: Exception) -> tuple[str, str]:
    """Return the name of the shardmill error that stands for this one, if any does, and its message."""
    if is_transient(error):
        return errors.TransientError.__name__, str(error)
    known = next((kind for kind in _ERRORS if isinstance(error, kind)), None)
    return (known.__name__, str(error)) if known else ("", f"{type(error).__name__}: {error}")


def _serve(pipe: Connection) -> None:
    def end_with_caller() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_caller, daemon=True).start()  # Even while a client hangs.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for kind, payload in _answers(pipe.recv_bytes()):
                pipe.send_bytes(kind)
                pipe.send_bytes(payload)
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
