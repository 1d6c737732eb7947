"""Jobs that read a versioned table, under the real runners: lost versions, and passwords."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.storage.secrets import secret_variable
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.jobs.state import RunState
from shardmill.worker.retry import RESTART_NOTICE
from support import cli, paged_reader
from support.dashboard import Dashboard
from support.datasets import advance_to, numbers
from support.lakes import Delta, numbered
from support.servers import PYTHONPATH, RedisServer, Worker

GO_ON_LOCALLY = """
import sys
from shardmill.tasks.jobs.state import RunState
from shardmill.worker.local import run_locally

for status in run_locally(RunState.load(sys.argv[1]).spec):
    print(status.notice)
"""


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_job_whose_version_is_vacuumed_starts_again(request, tmp_path, out, is_queued):
    table = Delta(tmp_path / "t").append(numbered([0])).append(numbered([1]))
    if is_queued:
        fleet = request.getfixturevalue("fleet")
        job = fleet.submit(table.folder, out)
    else:
        RunState(make_spec("convert", table.folder, out)).save()
    advance_to(RunState.load(str(out)), "convert")
    table.append(numbered([2])).compact()
    table.clean()
    if is_queued:
        fleet.start_worker()
        job.wait(60)
        said = [event.detail for event in fleet.monitor.events(job.id)]
    else:
        said = subprocess.check_output([sys.executable, "-c", GO_ON_LOCALLY, out], text=True).splitlines()
    assert said.count(RESTART_NOTICE) == 1
    assert sorted(numbers(out)) == [0, 1, 2]


@pytest.fixture
def plugin_path(tmp_path):
    """Install the paged reader, whose client quotes the password in its errors."""
    (info := tmp_path / "site/paged-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: paged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[shardmill.sources]\npaged = support.paged_reader:FORMAT\n")
    with mock.patch.dict(FORMATS, paged=paged_reader.FORMAT), mock.patch.dict(os.environ):
        yield os.pathsep.join([str(info.parent), PYTHONPATH])


def test_a_password_reaches_no_spec_queue_log_or_page(plugin_path, tmp_path):
    tables, kept = tmp_path / "tables", tmp_path / "kept"
    kept.mkdir()
    environment = {"PYTHONPATH": plugin_path, secret_variable("paged://me@host"): "hunter/2"}
    os.environ[secret_variable("paged://me@host")] = "hunter/2"
    # With this, Redis's file has every command that wrote, even to keys that are since gone.
    with RedisServer(kept, "--appendonly", "yes", "--appendfsync", "always") as redis:
        jobs = {}
        for name in ("fine", "list", "probe", "convert"):
            paged_reader.commit(tables / name, {"a": [0]}, password="hunter/2")
            url = f"paged://me:hunter%2F2@host{tables / name}?token=hunter4"
            jobs[name] = sm.submit(url, kept / name, redis=redis.url)
            if name != "fine":  # The password stops working just before the stage of this name.
                advance_to(RunState.load(str(kept / name)), name)
                paged_reader.commit(tables / name, {"a": [0]}, password="changed")
        with Worker(redis.url, kept, env=environment) as worker:
            assert len(jobs["fine"].wait(60)) == 1
            for name in ("list", "probe", "convert"):
                with pytest.raises(sm.JobError, match=r"the password \*\*\* is wrong"):
                    jobs[name].wait(60)
        with Dashboard(env={"SHARDMILL_REDIS": redis.url}) as dashboard:
            paths = ["/", *(f"{api}/jobs/{job.id}" for job in jobs.values() for api in ("", "/api"))]
            pages = [dashboard.get(path).text for path in paths]
        status = cli("status", jobs["convert"].id, "--redis", redis.url)
        queued = b"".join(path.read_bytes() for path in kept.rglob("*.aof"))
    assert all("paged://me@host" in text for text in [*pages, worker.log, status.stdout + status.stderr])
    assert b"is wrong" in queued
    assert "hunter" not in "".join(pages) + status.stdout + status.stderr
    assert not [path for path in kept.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]
