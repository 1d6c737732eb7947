"""The Celery app. Celery delivers the units and runs them; the ledger decides which to send, and sends them.

No other module imports Celery. This one and ledger/celery.lua use parts of it that are not public, so check
both before raising its upper bound in pyproject.toml.

`celery -A shardmill.worker.app:tools` gives Celery's own tools the Redis that SHARDMILL_REDIS names.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import redis
from celery import Celery
from celery.app.trace import setup_worker_optimizations
from celery.worker import state
from celery.worker.consumer import Consumer

from shardmill.tasks.jobs.units import StageName
from shardmill.worker.queue.ledger.server import PREFIX, TIMEOUTS, Server


class _PromptConsumer(Consumer):
    """Tries to reconnect every two seconds at most, where Celery's own backs off to thirty."""

    def ensure_connected(self, conn: Any) -> Any:
        return conn.ensure_connection(
            interval_start=0.5, interval_step=0.5, interval_max=2, callback=state.maybe_shutdown
        )


class _App(Celery):
    """Connects to our Redis, whatever the CELERY_BROKER_ variables, which outrank any setting, may name."""

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self.conf.changes["broker_url"], **options)

    connection_for_write = connection_for_read


def make_app(server: Server, run: Callable[[str, str], None]) -> Celery:
    """Make the app, whose every task calls `run` with the ids of a job and of a unit."""
    app = _App("shardmill", backend="disabled", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=_broker_url(server.settings),
        broker_use_ssl=_tls(server.settings),
        broker_transport_options={
            "global_keyprefix": PREFIX,
            "ack_emulation": False,
            "socket_keepalive": True,
            **TIMEOUTS,
        },
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_acks_late=False,  # Leases bring back lost units, and far sooner.
        task_ignore_result=True,
        worker_prefetch_multiplier=0,  # No limit is needed: a slot asks for a message only when it is idle.
        worker_enable_prefetch_count_reduction=False,
    )

    def run_unit(job: str, unit: str) -> None:
        run(job, unit)

    for name in ("advance", *typing.get_args(StageName)):
        app.task(run_unit, name=f"shardmill.{name}", shared=False)
    return app


class UnitConsumer:
    """Takes the messages of some queues one at a time, and calls `run` for each. Every slot forks one."""

    def __init__(
        self, server: Server, run: Callable[[str, str], None], queues: Sequence[str], *, events: bool
    ) -> None:
        self._app, self._queues, self._events = make_app(server, run), queues, events
        setup_worker_optimizations(self._app)

    def consume(self, hostname: str) -> None:
        """Take messages until `stop` is called."""
        self._app.WorkController(
            hostname=hostname,
            queues=[f"queue.{queue}" for queue in self._queues],
            pool_cls="solo",  # It takes no message while a task runs, so no unit ever waits behind another.
            concurrency=1,
            consumer_cls=_PromptConsumer,
            task_events=self._events,
            without_heartbeat=not self._events,
            without_gossip=True,
            without_mingle=True,
        ).start()

    def stop(self) -> None:
        """Make `consume` end after the running unit. A signal handler may call this."""
        state.should_stop = 0  # The exit status.


def _broker_url(settings: dict[str, Any]) -> str:
    user, password = (quote(settings.get(name) or "", safe="") for name in ("username", "password"))
    login, database = f"{user}:{password}@" if password else "", settings.get("db", 0)
    if "path" in settings:
        return f"redis+socket://{login}{quote(settings['path'])}?virtual_host={database}"
    host = f"[{settings['host']}]" if ":" in settings["host"] else settings["host"]
    return f"redis://{login}{host}:{settings['port']}/{database}"


def _tls(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return the TLS settings, if any. By default they check the certificate, which Celery would not."""
    if settings.get("connection_class") is not redis.SSLConnection:
        return None
    given = {name: value for name, value in settings.items() if name.startswith("ssl_")}
    return {"ssl_cert_reqs": "required", **given}


def __getattr__(name: str) -> Celery:
    if name != "tools":
        raise AttributeError(name)
    return make_app(Server(), _refuse)


def _refuse(job: str, unit: str) -> None:
    raise RuntimeError("start workers with `shardmill worker`, which also keeps their leases")
