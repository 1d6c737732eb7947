"""Real database servers on loopback. All but PostgreSQL are for tests marked `services`."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.servers import free_port, until
from support.services import program, serving

PASSWORD = "hunter/2 @x"  # Of the user `reader`, on each server.
IN_URL = "hunter%2F2%20%40x"


def _postgresql_program(name):
    """Debian keeps the server's programs off PATH."""
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert found, "the tests need PostgreSQL: run deploy/install-test-programs.sh"
    return found


@contextlib.contextmanager
def postgresql_server():
    """Yield the port of a server that trusts the user `postgres`, and asks all others for a password."""
    port, user = free_port(), "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        setup = [
            _postgresql_program("initdb"),
            "-N",
            "-A",
            "trust",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--no-locale",
        ]
        subprocess.run([*setup, folder], user=user, cwd=folder, check=True, capture_output=True)
        Path(folder, "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"
        )
        command = [
            _postgresql_program("postgres"),
            "-D",
            folder,
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
        ]
        with subprocess.Popen(command, user=user, cwd=folder, stderr=subprocess.DEVNULL) as server:
            try:
                state = Path(folder, "postmaster.pid")
                until(lambda: server.poll() is not None or (state.exists() and "ready" in state.read_text()))
                assert server.poll() is None, "PostgreSQL did not start"
                yield port
            finally:
                server.send_signal(signal.SIGQUIT)


@contextlib.contextmanager
def mysql_server(folder):
    """Yield the port of a server whose `root` has no password."""
    port, common = (
        free_port(),
        ["--no-defaults", f"--datadir={folder}/data", *["--user=root"] * (os.getuid() == 0)],
    )
    subprocess.run([program("mysqld"), *common, "--initialize-insecure"], check=True, capture_output=True)
    listening = [
        "--bind-address=127.0.0.1",
        f"--port={port}",
        "--mysqlx=OFF",
        "--socket=socket",
        "--skip-log-bin",
    ]
    with serving("mysqld", *common, *listening, port=port, folder=folder):
        yield port


@contextlib.contextmanager
def mongodb_server(folder, *, is_replica_set=True):
    import pymongo

    port = free_port()
    arguments = ["--dbpath", folder, "--bind_ip", "127.0.0.1", "--port", port, "--nounixsocket"]
    with serving("mongod", *arguments, *["--replSet", "r"] * is_replica_set, port=port, folder=folder):
        with pymongo.MongoClient("127.0.0.1", port, directConnection=True) as client:
            if is_replica_set:
                members = [{"_id": 0, "host": f"127.0.0.1:{port}"}]
                client.admin.command("replSetInitiate", {"_id": "r", "members": members})
            until(lambda: client.admin.command("hello")["isWritablePrimary"])
        yield port


@contextlib.contextmanager
def clickhouse_server(folder):
    """Yield the port of ClickHouse's own engine, behind a small imitation of its HTTP interface."""
    command = [sys.executable, "-P", Path(__file__).with_name("chdb_http.py"), folder, PASSWORD]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


@contextlib.contextmanager
def kafka_server():
    """Yield the address of librdkafka's mock broker, which makes any topic that is named."""
    from confluent_kafka import Producer

    owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = owner.list_topics(timeout=30).brokers.values()
    yield f"{broker.host}:{broker.port}"
    owner.close()
