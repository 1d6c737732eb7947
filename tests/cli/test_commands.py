import json
import os
import pty
import subprocess
import sys

import pytest

import shardmill as sm
from shardmill.report.outcomes import printable
from support import cli, convert, verify, write_numbered


@pytest.fixture
def inputs(tmp_path):
    return write_numbered(tmp_path / "in", [300, 200])


def assert_clean_failure(result, status, out, *phrases):
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
    assert not (out / "data").exists()
    with pytest.raises(sm.UsageError):
        sm.open(out)


def test_convert_prints_the_plan_and_a_rerun_does_nothing(inputs, out):
    first = cli("convert", inputs, "-o", out)
    assert "x float32[8]" in first.stderr
    assert "500 rows" in first.stdout
    again = json.loads(cli("convert", inputs, "-o", out, "--json").stdout)
    assert (again["state"], again["rows"]) == ("unchanged", 500)
    assert cli("verify", out, "--sources").stdout.startswith("OK")


def test_inspect_lists_roles_and_writes_nothing(inputs, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    result = cli("inspect", "in", cwd=tmp_path)
    assert ["column", "x", "float32[8]"] in [line.split()[:3] for line in result.stdout.splitlines()]
    assert "@index" in result.stdout
    assert sorted(tmp_path.rglob("*")) == before


def test_each_bad_file_is_named_with_its_cause(inputs, out):
    (inputs / "empty.h5").write_bytes(b"")
    (inputs / "cut.h5").write_bytes((inputs / "f0.h5").read_bytes()[:-100])
    (inputs / "notes.h5").write_text("These are notes.")
    result = cli("convert", inputs, "-o", out)
    assert_clean_failure(result, 1, out, "3 of 5 files failed", "--on-error skip")
    causes = dict(line.strip().split(": ", 1) for line in result.stderr.splitlines()[-3:])
    assert len(set(causes.values())) == 3
    assert causes.keys() == {"empty.h5", "cut.h5", "notes.h5"}


def test_a_missing_input_is_a_wrong_call(tmp_path, out):
    result = cli("convert", tmp_path / "nowhere/*.h5", "-o", out, "--json")
    assert_clean_failure(result, 2, out, "nowhere/*.h5 matches no file")
    assert json.loads(result.stdout)["exit_status"] == 2
    assert not out.exists()


def test_an_unwritable_output_is_named(inputs):
    out = inputs / "f0.h5" / "out"
    assert_clean_failure(cli("convert", inputs, "-o", out), 1, out, "f0.h5")


def test_a_wrong_option_says_how_to_write_it(inputs, out):
    assert_clean_failure(cli("convert", inputs, "-o", out, "--shard-size", "lots"), 2, out, "256MB")


def test_help_loads_no_heavy_library():
    result = cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert loaded.isdisjoint({"numpy", "pyarrow", "h5py", "celery", "redis", "rich"})


def test_converting_loads_only_what_it_needs(inputs, out):
    result = cli("convert", inputs, "-o", out, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pyarrow" in loaded
    assert loaded.isdisjoint({"pandas", "pyarrow.compute", "celery", "redis", "obstore"})


INTERRUPT_AT_IMPORT = """
import signal, sys
module = sys.argv.pop(1)
sys.addaudithook(lambda event, given: event == "import" and given[0] == module and signal.raise_signal(2))
from shardmill.cli import main
main()
"""


@pytest.mark.parametrize("module", ["click", "shardmill.cli.jobs", "pyarrow"])
def test_ctrl_c_while_starting_prints_no_traceback(inputs, out, module):
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT, module, "convert", inputs, "-o", out]
    assert_clean_failure(subprocess.run(command, capture_output=True, text=True), 130, out)


def test_names_cannot_steer_a_terminal():
    assert printable("a\x1b[2Jé\r") == "a\\x1b[2Jé\\r"


SLOW_JOB = """
import time
import shardmill.report.progress
from shardmill.tasks.jobs.units import Outcome
from shardmill.worker.status import Status

def statuses():
    for done in range(6):
        yield Status(id="j", output="o", stage="convert", rows=done, nbytes=done << 20, total_bytes=9 << 20)
        time.sleep(0.1)
    yield Status(id="j", output="o", outcome=Outcome("committed"))

shardmill.report.progress._LINE_EVERY_SECONDS = 0.2
shardmill.report.progress.follow(statuses())
"""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(is_terminal):
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, "-c", SLOW_JOB], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert all(word in shown for word in ("rows", "MB/s", "left"))
    assert ("\x1b[" in shown) == is_terminal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": ""}, "an input is empty"),
        ({"output": ""}, "the output is empty"),
        ({"output": "a\0b"}, "null character"),
        ({"axis": 2**64}, "64 bits"),
        ({"shard_size": "99999999999TB"}, "64 bits"),
        ({"include": "\udcff"}, "not UTF-8"),
    ],
)
def test_an_argument_that_cannot_be_meant_is_refused(inputs, out, monkeypatch, arguments, cause):
    monkeypatch.chdir(inputs)
    with pytest.raises(sm.UsageError, match=cause):
        sm.convert(**{"inputs": inputs, "output": out} | arguments)


def test_a_set_of_inputs_is_read_in_natural_order(tmp_path, out):
    files = set(write_numbered(tmp_path / "in", [1] * 12).iterdir())
    assert convert(files, out, shard_size=1e6)["n"].tolist() == list(range(12))


def test_no_dataset_is_started_among_the_parts_of_another(inputs, out):
    convert(inputs, out)
    with pytest.raises(sm.UsageError, match="holds the rows of the dataset"):
        convert(inputs, out / "data")
    assert verify(out) == []


def test_a_path_given_to_import_is_a_wrong_call(inputs, out):
    assert_clean_failure(cli("convert", inputs, "-o", out, "--import", "./steps.py"), 2, out, "without .py")
