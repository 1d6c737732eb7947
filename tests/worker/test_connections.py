"""Reaching Redis: passwords, TLS, a shared server, a private one, and none at all."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

import psutil
import pytest

import shardmill as sm
from shardmill.worker.app import make_app
from shardmill.worker.queue.ledger.monitor import Monitor
from shardmill.worker.queue.ledger.server import Server
from support import cli
from support.servers import PATIENCE, RedisServer, Worker, until

SECRET = "s3cr/et@:#pw"


@pytest.fixture
def closed_port():
    """Ours, so that nothing else can come to listen on it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("command", ["submit", "worker", "status", "wait", "cancel", "resume"])
def test_an_unreachable_redis_gives_one_line_and_leaves_nothing(command, closed_port, inputs, out):
    arguments = {"submit": [inputs, "-o", out], "worker": [], "status": []}.get(command, ["0123456789ab"])
    result = cli(
        command, *arguments, "--redis", f"redis://:hunter2@127.0.0.1:{closed_port}", timeout=PATIENCE
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"Error: cannot reach Redis at 127.0.0.1:{closed_port} (Connection refused)")
    assert (result.returncode, "hunter2" in line, out.exists()) == (1, False, False)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hun/ter2@127.0.0.1:1",
        "redis://me:2/hunter@127.0.0.1:1",
        "amqp://me:hunter2@127.0.0.1:1",
        "redis://:a@hun/ter@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1?timeuot=3",
    ],
)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(sm.UsageError, match="not valid") as raised:
        Server(url)
    assert "hun" not in str(raised.value)
    assert raised.value.__context__ is None


def test_an_unwritable_output_is_refused_before_anything_is_queued(fleet, inputs, tmp_path):
    (tmp_path / "file").touch()
    result = cli("submit", inputs, "-o", tmp_path / "file/out", "--redis", fleet.url)
    assert (result.returncode, len(result.stderr.splitlines()), fleet.monitor.jobs().total) == (1, 1, 0)
    assert str(tmp_path / "file") in result.stderr


def test_a_password_and_a_database_work_and_the_password_is_kept_nowhere(inputs, tmp_path, out):
    url = f"redis://:{quote(SECRET, safe='')}@127.0.0.1:{{port}}/3"
    with (
        RedisServer(tmp_path, "--requirepass", SECRET, url=url) as redis,
        Worker(redis.url, tmp_path, "--redis", redis.url) as worker,
    ):
        sm.submit(inputs, out, redis=redis.url).wait(PATIENCE)
        wrong = cli("status", "--redis", f"redis://:s3cr@127.0.0.1:{redis.port}")
        assert "wants another password" in wrong.stderr
        shown = [wrong.stderr, cli("status", "--json", "--redis", redis.url).stdout]
        stray = cli("worker", redis.url, "--json")
        assert json.loads(stray.stdout)["exit_status"] == 2
        shown += [stray.stdout, stray.stderr, make_app(Server(redis.url), print).conf.humanize()]
        shown += [
            " ".join(each.cmdline()) for each in (psutil.Process(worker.process.pid), *worker.descendants())
        ]
        redis.stop()
        until(lambda: "cannot reach Redis" in worker.log)
        stored = [path.read_text("latin-1") for path in out.rglob("*") if path.is_file()]
        assert not any("s3cr" in text for text in [worker.log, *shown, *stored])
    inputs.assert_converted(out)


def test_a_server_that_quotes_the_login_does_not_give_the_password_away(tmp_path):
    hidden = ["--rename-command", "AUTH", "", "--rename-command", "HELLO", ""]
    with RedisServer(tmp_path, *hidden, url="redis://127.0.0.1:{port}?protocol=2") as redis:  # noqa: SIM117
        with pytest.raises(sm.ShardmillError, match="unknown command") as raised:
            Server(f"redis://:hunter2@127.0.0.1:{redis.port}").check()
    assert "hunter2" not in str(raised.value)


def test_tls_works_and_checks_the_servers_certificate(inputs, tmp_path, out):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    url = f"rediss://127.0.0.1:{{port}}?ssl_ca_certs={certificate}"
    with (
        RedisServer(tmp_path, *settings, url=url, port_setting="--tls-port") as redis,
        Worker(redis.url, tmp_path),
    ):
        sm.submit(inputs, out, redis=redis.url).wait(PATIENCE)
        untrusting = Server(f"rediss://127.0.0.1:{redis.port}")
        with pytest.raises(sm.ShardmillError, match="CERTIFICATE_VERIFY_FAILED"):
            untrusting.check()
        with make_app(untrusting, print).connection_for_read() as connection:  # noqa: SIM117
            with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
                connection.connect()
    inputs.assert_converted(out)


def test_redis_can_be_shared_with_another_celery_app(fleet, closed_port, inputs, out):
    client, elsewhere = fleet.redis.client, f"redis://127.0.0.1:{closed_port}"
    client.lpush("celery", "theirs")
    theirs = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
    fleet.start_worker(env={f"CELERY_{name}": elsewhere for name in theirs})
    job = fleet.submit(inputs, out)
    job.wait(PATIENCE)
    assert [key for key in client.scan_iter() if not key.startswith(b"shardmill:")] == [b"celery"]
    assert client.lrange("celery", 0, -1) == [b"theirs"]
    lifetimes = [client.ttl(key) for key in client.scan_iter(f"*{job.id}*")]
    assert lifetimes
    assert all(0 < seconds <= 7 * 24 * 3600 for seconds in lifetimes)


def test_celerys_own_tools_see_the_named_tasks(shared):
    command = [sys.executable, "-m", "celery", "-A", "shardmill.worker.app:tools", "inspect", "registered"]
    environment = {**os.environ, "SHARDMILL_REDIS": shared.url}
    found = until(lambda: subprocess.run([*command, "--json"], env=environment, capture_output=True).stdout)
    assert all("shardmill.convert" in tasks for tasks in json.loads(found).values())


def test_events_name_each_task_for_flower(shared, inputs, out):
    app, names = make_app(Server(shared.url), print), set()

    def note(event):
        names.add(event["name"])
        receiver.should_stop = event["name"] == "shardmill.commit"

    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"task-received": note})
        receiver.on_consume_ready = lambda *_, **__: shared.submit(inputs, out)
        receiver.capture(timeout=PATIENCE, wakeup=False)
    assert {"shardmill.probe", "shardmill.plan", "shardmill.convert"} < names
    sm.Job(out, redis=shared.url).wait(PATIENCE)


def test_a_message_that_is_not_json_is_never_loaded(fleet, inputs, tmp_path, out):
    job = fleet.submit(inputs, out)
    message = json.loads(fleet.redis.client.lindex("shardmill:queue.default", 0))
    assert json.loads(message["body"])[0] == [job.id, "advance"]
    message["content-type"] = "application/x-python-serialize"
    message["body"] = f"cos\nmkdir\n(V{tmp_path}/loaded\ntR."
    fleet.redis.client.rpush("shardmill:queue.default", json.dumps(message))
    fleet.start_worker(slots=1)
    job.wait(PATIENCE)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(("stop", "is_port_free"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_up_serves_jobs_replaces_a_dead_worker_and_leaves_nothing_behind(
    inputs, out, closed_port, stop, is_port_free
):
    port = 0 if is_port_free else closed_port
    command = [sys.executable, "-m", "shardmill", "up", "--concurrency=1", "--json", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as up:
        try:
            started = json.loads(up.stdout.readline())
            folder = Path(started["redis"].removeprefix("unix://")).parent
            assert folder.stat().st_mode & 0o077 == 0
            if not is_port_free:  # This case also has its worker killed, and so replaced.
                (listed,) = Monitor(Server(started["redis"])).workers()
                worker = psutil.Process(int(listed.name.partition("@")[0]))
                worker.kill()
                until(lambda: not worker.is_running())
            job = sm.submit(inputs, out, redis=started["redis"])
            job.wait(PATIENCE)
            assert bool(started["dashboard"]) == is_port_free
            if is_port_free:
                with urlopen(f"{started['dashboard']}api/jobs") as page:
                    assert job.id in page.read().decode()
            processes = psutil.Process(up.pid).children(recursive=True)
        finally:
            up.send_signal(stop)
    assert (up.returncode, folder.exists()) == (0, False)
    assert not any(process.is_running() for process in processes)
    inputs.assert_converted(out)


def test_up_says_how_to_install_a_missing_server(tmp_path):
    result = cli("up", env={**os.environ, "PATH": str(tmp_path)})
    assert (result.returncode, "apt install redis-server" in result.stderr) == (1, True)


def test_a_worker_refuses_a_module_that_does_not_exist(shared):
    result = cli("worker", "--import=my_functions.py", "--redis", shared.url, timeout=PATIENCE)
    assert (result.returncode, "cannot import my_functions.py" in result.stderr) == (2, True)
