"""Listen, and serve the dashboard until a signal stops it."""

import contextlib
import ipaddress
import os
import signal
import socket
from collections.abc import Callable, Sequence

import uvicorn

from shardmill.dashboard.guard import Guard
from shardmill.dashboard.site import Site
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import absolute, open_store
from shardmill.worker.queue.ledger.server import Server

_GRACE_SECONDS = 3


class Dashboard:
    """A server for the jobs of `redis`, the dataset at `location`, or both. It takes its port at once."""

    def __init__(
        self,
        redis: Server | None,
        location: str | None,
        *,
        host: str,
        port: int,
        token: str,
        names: Sequence[str],
        is_read_only: bool,
    ) -> None:
        if location is not None:
            from shardmill.storage.dataset.manifest import load_manifest

            load_manifest(open_store(location := absolute(location)))
        try:
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (socket.gaierror, UnicodeError):
            raise UsageError(
                f"--host {host!r} is not an address: use 127.0.0.1, or 0.0.0.0 for all"
            ) from None
        address = ipaddress.ip_address(place[0])
        if not token and (names or not address.is_loopback):
            raise UsageError(
                f"other machines could reach the dashboard at {names[0] if names else host}, so it needs a "
                "token: set SHARDMILL_TOKEN to a long secret, such as `openssl rand -hex 24` prints"
            )
        guard = Guard(token, [host, *names], is_local=address.is_loopback)
        self._app = Site(redis, location, guard, is_read_only=is_read_only).app()
        try:
            self._listener = socket.create_server(place, family=family)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}): "
                "choose another --host or --port"
            ) from None
        # Without this, an answer's body would wait 40 ms for its headers to be acknowledged.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = socket.gethostname() if address.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._listener.getsockname()[1]}/"

    def run(self, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            self._app,
            log_level="warning",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        # Once it has shut down, uvicorn raises the signal again.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            announce()
            uvicorn.Server(config).run([self._listener])
