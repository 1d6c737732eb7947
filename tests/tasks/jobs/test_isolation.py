"""A client that a fork would break works in every kind of job, whatever the caller has done with it."""

import os
import signal
import subprocess
import sys

import psutil
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.plugin import Entry, InputError, TransientError
from support import cli, clients
from support.servers import PATIENCE, PYTHONPATH, is_alive, until


@pytest.fixture
def environment(tmp_path):
    """It has the reader installed, and `tmp_path` has a table of five rows with an input that names it."""
    from deltalake import write_deltalake

    write_deltalake(tmp_path / "table", pa.table({"n": range(5)}))
    (tmp_path / "a.delta-path").write_text(str(tmp_path / "table"))
    package = tmp_path / "site/clients-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: clients\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[shardmill.sources]\nthrough-delta = support.clients:FORMAT\n")
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(package.parent), PYTHONPATH])}


def test_a_script_may_use_the_client_itself_and_give_a_batch_function(environment, tmp_path):
    script = """
import deltalake, shardmill as sm
deltalake.DeltaTable("table").to_pyarrow_table()
@sm.batch_function
def tenfold(batch):
    return {"big": batch["n"] * 10}
ds = sm.read("a.delta-path").map_batches(tenfold).convert("out")
print(ds["big"].tolist(), ds["is_direct"].any(), sm.convert("a.delta-path", "plain")["is_direct"].all())
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[0, 10, 20, 30, 40] False True\n", done.stderr


@pytest.mark.parametrize("imports", [[], ["--import=used"]])
def test_the_command_uses_the_client_directly_unless_it_ran_the_users_code(environment, tmp_path, imports):
    (tmp_path / "used.py").write_text("import deltalake\ndeltalake.DeltaTable('table').to_pyarrow_table()")
    done = cli("convert", "a.delta-path", "-o", "out", *imports, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sm.open(tmp_path / "out")["is_direct"].tolist() == [not imports] * 5


def test_calls_keep_their_types_and_may_interleave_or_stop_early():
    entry = Entry("key", 2, "stamp")
    pairs = zip(clients.doubled(entry, times=3), clients.doubled(entry), strict=False)
    assert [(first.size, second.size) for first, second in pairs] == [(4, 4)] * 2
    del pairs
    assert list(clients.doubled(entry, 1)) == [Entry("key", 4, "stamp")]


def test_an_interpreter_is_reused_until_it_dies_or_the_environment_changes(monkeypatch):
    (first,), (again,) = clients.process_id(), clients.process_id()
    assert first == again != os.getpid()
    monkeypatch.setenv("PGPASSWORD", "new")
    (second,) = clients.process_id()
    os.kill(second, signal.SIGKILL)
    # It looks dead once its first thread is, but its pipe stays open until the last one is.
    os.waitid(os.P_PID, second, os.WEXITED | os.WNOWAIT)
    (third,) = clients.process_id()
    assert len({first, second, third}) == 3


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("input", InputError, "^the cause$"),
        ("memory", TransientError, "the cause"),
        ("other", RuntimeError, "KeyError: 'the cause'"),
        ("die", TransientError, "stopped with status"),
    ],
)
def test_an_error_keeps_its_kind(how, error, words):
    with pytest.raises(error, match=words):
        list(clients.failing(how))


def test_a_hung_client_ends_with_its_caller():
    script = "from support import clients\nfor pid in clients.failing('hang'): print(pid, flush=True)"
    env = {**os.environ, "PYTHONPATH": PYTHONPATH}
    with subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE) as caller:
        client = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    until(lambda: not is_alive(client), PATIENCE)
