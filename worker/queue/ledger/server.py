"""The connection to Redis, and the script that does all our work there."""

import contextlib
import copy
import getpass
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shardmill.storage.errors import ShardmillError, UsageError

PREFIX = "shardmill:"
TIMEOUTS = {"socket_timeout": 10, "socket_connect_timeout": 5}
_DEFAULT_URL = "redis://localhost:6379"
_SCRIPT_FILES = ("celery", "tickets", "events", "failures", "jobs", "reconcile", "views")


class QueueError(ShardmillError):
    """Redis cannot be reached, or has refused a command."""


class Server:
    """A client of Redis, which connects on first use. `address` has no password, so it is safe to show."""

    def __init__(self, url: str | None = None) -> None:
        url = (url or os.environ.get("SHARDMILL_REDIS") or _DEFAULT_URL).strip()
        self.settings = _parse(url if "://" in url else f"redis://{url}")
        self.address = self.settings.get("path") or f"{self.settings['host']}:{self.settings['port']}"
        self.has_answered = False  # Until it has, a failure is more likely a wrong URL than an outage.
        self.caller = f"{_user()} on {socket.gethostname()}"  # Named in a job's log, for its actions.
        # After a failover, open connections still lead to the demoted server, and new ones to its successor.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ReadOnlyError,))
        settings: dict[str, Any] = {**TIMEOUTS, "retry": retry, **self.settings}
        self._client = redis.Redis.from_pool(redis.ConnectionPool(**settings))
        source = "\n".join(Path(__file__).with_name(f"{name}.lua").read_text() for name in _SCRIPT_FILES)
        self._script = self._client.register_script(source)

    def acting_for(self, caller: str) -> Self:
        """Return a client with the same connections, whose actions are logged under another name."""
        other = copy.copy(self)
        other.caller = caller
        return other

    def call(self, operation: str, answer: Any = Any, /, **given: Any) -> Any:
        """Run one of the script's operations, and decode its answer as the type `answer`."""
        arguments = msgspec.json.encode({name: value for name, value in given.items() if value is not None})
        with self._errors():
            reply = self._script(args=[operation, arguments])
        return msgspec.json.decode(reply, type=answer, strict=False)

    def upload_list(self, items: list[bytes]) -> str:
        """Upload a list in pieces, so that Redis serves others meanwhile. It expires unless it is kept."""
        key = f"{PREFIX}upload:{os.urandom(8).hex()}"
        with self._errors():
            for start in range(0, len(items), 2000):
                self._client.rpush(key, *items[start : start + 2000])
                self._client.expire(key, 600)
        return key

    def check(self) -> None:
        """Raise `QueueError` unless Redis answers."""
        with self._errors():
            self._client.ping()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
            self.has_answered = True
        except redis.AuthenticationError:
            raise QueueError(
                f"Redis at {self.address} wants another password: give it as redis://:PASSWORD@HOST:PORT"
            ) from None
        except (redis.ConnectionError, redis.TimeoutError) as error:
            cause = getattr(error.__context__, "strerror", None) or str(error).rstrip(".")
            advice = ": name a running one with --redis or SHARDMILL_REDIS, or start one with `shardmill up`"
            problem = f"cannot reach Redis at {self.address} ({cause})"
            raise QueueError(problem if self.has_answered else problem + advice) from None
        except redis.RedisError as error:
            # A demoted server has other refusals than READONLY, such as MASTERDOWN.
            self._client.connection_pool.disconnect(inuse_connections=False)
            answer = str(error).partition(", with args")[0]  # Those of a login hold the password.
            raise QueueError(f"Redis at {self.address} refused a command: {answer}") from None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def _parse(url: str) -> dict[str, Any]:
    """Return redis-py's settings for a URL, or raise `UsageError`."""
    # The URL and the parser's complaint may both hold the password, so neither is repeated.
    with contextlib.suppress(ValueError, TypeError, redis.RedisError):
        parts, settings = urlsplit(url), redis.connection.parse_url(url)
        if parts.query:
            redis.ConnectionPool(**settings).make_connection()  # Checks the options, and does not connect.
        if parts.scheme == "unix":
            return settings
        if "@" not in parts.path + parts.query + parts.fragment:
            return {"host": "localhost", "port": 6379, **settings}
    raise UsageError(
        "the Redis URL is not valid: write redis://[:PASSWORD@]HOST[:PORT][/DB], rediss://… or unix://PATH, "
        "with only redis-py's options after a ?, and any / ? # in the password percent-encoded"
    )
