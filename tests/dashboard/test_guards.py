import os
import socket
import struct
import sys
from urllib.parse import quote, urlencode

import psutil
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from shardmill.dashboard.guard import Guard
from support import cli, convert
from support.dashboard import Dashboard

TOKEN = "a long secret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def locked(site):
    env = {"SHARDMILL_TOKEN": TOKEN, "SHARDMILL_ALLOW_HOSTS": "Mill.example, https://other.example:8443/"}
    with Dashboard("--redis", site.redis.url, "--read-only", env=env) as dashboard:
        yield dashboard


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:9000", "LOCALHOST", "127.0.0.1", "[::1]:8765")),
        *(
            (host, 400)
            for host in ("mill.example", "localhost.example", "127.0.0.1.example", "192.0.2.1", "")
        ),
    ],
)
def test_by_default_only_loopback_names_are_answered(site, host, status):
    assert site.dashboard.get("/api/jobs", Host=host).status == status
    assert site.dashboard.get("/healthz", Host=host).json == {"status": "ok"}


def test_further_names_are_answered_when_allowed(locked):
    hosts = ("mill.example", "other.example:443", "third.example")
    assert [locked.get("/", Host=host, **BEARER).status for host in hosts] == [200, 200, 400]


def test_off_loopback_any_address_is_answered_but_not_any_name():
    def check(host):
        scope = {"type": "http", "method": "GET", "headers": [(b"host", host.encode())]}
        Guard(TOKEN, [], is_local=False).check_sender(Request(scope))

    for host in ("192.0.2.1:8765", "[2001:db8::1]:8765", socket.gethostname()):
        check(host)
    with pytest.raises(HTTPException, match="--allow-host"):
        check("mill.example")


if sys.platform == "linux":  # No other system names the user at the far end of a connection.

    def test_with_no_token_another_user_of_the_machine_is_refused(monkeypatch):
        def visit(client):
            with client, socket.create_server(("127.0.0.1", 0)) as listener:
                client.connect(listener.getsockname())
                scope = {"type": "http", "client": client.getsockname(), "server": listener.getsockname()}
                Guard("", [], is_local=True).check_visitor(Request(scope))

        visit(socket.socket())
        if os.geteuid():
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            stranger = socket.socket()
        else:  # Root is always let in, but can make a socket as someone else.
            os.seteuid(65534)
            stranger = socket.socket()
            os.seteuid(0)
        with pytest.raises(HTTPException, match="another user"):
            visit(stranger)

    @pytest.mark.parametrize("is_reset", [False, True])
    def test_with_no_token_a_client_that_has_hung_up_is_refused_as_unknown(is_reset):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with socket.create_connection(listener.getsockname()) as client:
                scope = {"type": "http", "client": client.getsockname(), "server": listener.getsockname()}
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
            with pytest.raises(HTTPException, match="another user"):
                Guard("", [], is_local=True).check_visitor(Request(scope))


def test_secrets_leave_the_command_line_and_still_count(site, inputs, out):
    convert(inputs.folder, out)
    url = site.redis.url if "@" in site.redis.url else site.redis.url.replace("://", "://:@")
    with Dashboard(out, "--redis", url, f"--token={TOKEN}") as dashboard:
        shown = " ".join(psutil.Process(dashboard.process.pid).cmdline())
        assert dashboard.get("/api/jobs", **BEARER).status == 200
        assert dashboard.get("/api/jobs").status == 401
    assert TOKEN not in shown
    assert url not in shown


def test_nothing_but_the_probe_and_the_styles_is_served_without_the_token(site, locked, waiting):
    job = f"/jobs/{waiting.id}"
    for path in (
        "/",
        job,
        f"{job}/dataset",
        "/api/jobs",
        f"/api{job}",
        "/api/workers",
        "/metrics",
        "/nowhere",
    ):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer "}):
            answer = locked.get(path, **headers)
            assert answer.status == 401
            assert waiting.output not in answer.text
            assert f":{site.redis.port}" not in answer.text
    assert locked.post(f"/api{job}/cancel").status == 401
    assert [locked.get(path).status for path in ("/healthz", "/static/page.css")] == [200, 200]
    assert [locked.get(path, **BEARER).status for path in ("/", job, "/metrics")] == [200] * 3


@pytest.mark.parametrize(
    ("back", "place"), [("jobs/0a1b", "./jobs/0a1b"), ("//mill.example", "./"), ("?q=a+b", "./?q=a+b")]
)
def test_signing_in_sets_a_cookie_and_stays_on_the_site(locked, back, place):
    answer = locked.post("/login", urlencode({"token": TOKEN, "back": back}))
    assert (answer.status, answer.headers["Location"]) == (303, place)
    cookie = answer.headers["Set-Cookie"].partition(";")[0]
    assert locked.get("/api/jobs", Cookie=cookie).status == 200
    assert locked.get("/api/jobs", Cookie=cookie[:-1]).status == 401


def test_a_wrong_or_endless_token_signs_nobody_in(locked):
    for token, status in (("", 401), ("wrong", 401), ("x" * 20_000, 413)):
        answer = locked.post("/login", urlencode({"token": token}))
        assert (answer.status, answer.headers["Set-Cookie"]) == (status, None)


def test_actions_come_only_from_the_dashboards_own_pages(site, waiting):
    dashboard, cancel = site.dashboard, f"/api/jobs/{waiting.id}/cancel"
    for headers in (
        {"Origin": "https://mill.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert dashboard.post(cancel, **headers).status == 403
    assert dashboard.get(cancel).status == 405
    assert waiting.status().state == "queued"
    assert "frame-ancestors 'none'" in dashboard.get("/").headers["Content-Security-Policy"]
    assert dashboard.post(cancel, Origin=dashboard.url).json["state"] == "cancelled"


def test_a_read_only_dashboard_offers_and_takes_no_action(site, locked, waiting):
    assert "data-post" in site.dashboard.get(f"/jobs/{waiting.id}").text
    assert "data-post" not in locked.get(f"/jobs/{waiting.id}", **BEARER).text
    for action in ("cancel", "retry", "skip"):
        assert "read-only" in locked.post(f"/api/jobs/{waiting.id}/{action}", **BEARER).json["error"]
    assert waiting.status().state == "queued"


def test_only_the_datasets_of_known_jobs_are_opened(site, inputs, out):
    convert(inputs.folder, out)
    stored = next(out.glob("__shardmill__/jobs/*")).name
    for name in (quote(str(out), safe=""), stored, "0" * 12, f"{stored}:states"):
        assert site.dashboard.get(f"/api/jobs/{name}/dataset").status == 404
    assert site.dashboard.get(f"/dataset?location={out}").status == 404


@pytest.mark.parametrize("arguments", [["--host", "0.0.0.0"], ["--allow-host", "mill.example"]])
def test_it_does_not_start_open_to_others_without_a_token(site, arguments):
    result = cli("dashboard", "--redis", site.redis.url, "--token", " ", *arguments, timeout=60)
    assert result.returncode == 2
    assert "SHARDMILL_TOKEN" in result.stderr


def test_a_port_in_use_and_a_missing_dataset_are_explained(site, tmp_path):
    for arguments, words in (([], "another --host or --port"), ([tmp_path], "there is no dataset")):
        result = cli("dashboard", "--redis", site.redis.url, "--port", site.dashboard.port, *arguments)
        assert result.returncode == 2
        assert words in result.stderr
