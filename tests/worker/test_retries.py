"""One retry policy, for both runners."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import shardmill as sm
from support import cli, write_h5
from support.servers import PATIENCE, PYTHONPATH, until
from support.traps import (
    ONE_FILE,
    ask_for_too_much,
    crash,
    fail_once,
    hang,
    hit_a_bad_sector,
    hold,
    lose_the_mount,
    run_out_of_memory,
)


def start_convert(inputs, out, *arguments):
    command = [sys.executable, "-m", "support.trapped", "convert", inputs, "-o", out, "--json", *arguments]
    env = {**os.environ, "PYTHONPATH": PYTHONPATH, "TRAPPED_BACKOFF": "0.002"}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(params=["local", "queue"])
def run_skipping(request, inputs, out):
    """Converts all files as one shard, and returns the cause for each that failed."""

    def locally(time_limit):
        arguments = ["--on-error=skip", "--shard-size=1MB", f"--time-limit={time_limit}"]
        stdout, stderr = start_convert(inputs, out, *arguments).communicate(timeout=PATIENCE)
        assert "Traceback" not in stderr
        return {failure["file"]: failure["cause"] for failure in json.loads(stdout)["failures"]}

    def queued(time_limit):
        fleet = request.getfixturevalue("shared")
        job = fleet.submit(inputs, out, on_error="skip", shard_size="1MB", time_limit=time_limit)
        until(job.outcome)
        return {failure.file: failure.cause for failure in job.outcome().failures}

    return locally if request.param == "local" else queued


def test_files_that_crash_the_reader_fail_alone_and_by_name(run_skipping, inputs, out):
    inputs.trap("f1.h5", crash, "probe")
    inputs.trap("f3.h5", crash)
    inputs.trap("f4.h5", run_out_of_memory)
    causes = run_skipping(time_limit=PATIENCE)
    assert list(causes) == ["f1.h5", "f3.h5", "f4.h5"]
    assert "SIGSEGV" in causes["f1.h5"]
    assert "SIGSEGV" in causes["f3.h5"]
    assert "memory" in causes["f4.h5"]
    assert [len(inputs.readers(file)) for file in ("f3.h5", "f4.h5")] == [3, 3]
    inputs.assert_converted(out, without=causes)


def test_a_file_that_hangs_the_reader_fails_alone_and_by_name(run_skipping, inputs, out):
    inputs.trap("f3.h5", hang)
    causes = run_skipping(time_limit=2)
    assert list(causes) == ["f3.h5"]
    assert "--time-limit" in causes["f3.h5"]
    inputs.assert_converted(out, without=causes)


def test_a_passing_io_error_is_retried_and_bad_input_is_not(run_skipping, inputs, out):
    inputs.trap("f1.h5", fail_once)
    (inputs.folder / "f4.h5").write_bytes(b"not HDF5")
    assert list(run_skipping(time_limit=PATIENCE)) == ["f4.h5"]
    assert len(inputs.readers("f1.h5")) == 2
    inputs.assert_converted(out, without=["f4.h5"])


def test_a_file_that_keeps_raising_io_or_memory_errors_fails_alone(run_skipping, inputs, out):
    inputs.trap("f1.h5", hit_a_bad_sector)
    inputs.trap("f3.h5", ask_for_too_much)
    causes = run_skipping(time_limit=PATIENCE)
    assert ("check its disk" in causes["f1.h5"], "more memory" in causes["f3.h5"]) == (True, True)
    assert [len(inputs.readers(file)) for file in causes] == [6, 3]
    inputs.assert_converted(out, without=["f1.h5", "f3.h5"])


def test_an_outage_of_storage_stops_the_run_and_skips_no_file(run_skipping, inputs, out):
    inputs.trap("f1.h5", lose_the_mount)
    assert run_skipping(time_limit=PATIENCE) == {}
    assert (len(inputs.readers("f1.h5")), (out / "data").exists()) == (6, False)
    inputs.release("f1.h5")
    assert run_skipping(time_limit=PATIENCE) == {}
    inputs.assert_converted(out)


@pytest.mark.parametrize("where", ["here", "on the queue"])
def test_ctrl_c_stops_convert_and_resume_goes_on(shared, inputs, out, where):
    inputs.trap("f2.h5", hold)
    with start_convert(inputs, out, "--workers=1", f"--shard-size={ONE_FILE}") as process:
        until(lambda: inputs.readers("f2.h5"))
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    inputs.release("f2.h5")
    with pytest.raises(sm.UsageError, match="not started on the queue"):
        sm.Job(out, redis=shared.url).wait(PATIENCE)
    arguments = ["--import=support.trapped"] if where == "here" else ["--queue=default", "--wait"]
    result = cli(
        "resume", out, *arguments, "--redis", shared.url, env={**os.environ, "PYTHONPATH": PYTHONPATH}
    )
    assert "30 rows" in result.stdout
    inputs.assert_converted(out)
    assert [len(inputs.readers(f"f{index}.h5")) for index in range(4)] == [1, 1, 2, 1]
    assert sm.Job(out, redis=shared.url).status().queue == ("" if where == "here" else "default")


def test_a_refused_convert_leaves_no_output(tmp_path, out):
    write_h5(tmp_path / "split.h5", {"train/x": np.zeros((50, 9)), "test/x": np.zeros((40, 9))})
    result = cli("convert", tmp_path / "split.h5", "-o", out, "--set=y=missing + 1")
    assert (result.returncode, out.exists()) == (2, False)


def test_convert_says_when_it_replaced_a_dead_process(inputs, out):
    inputs.trap("f2.h5", hold)
    process = start_convert(inputs, out, f"--shard-size={ONE_FILE}")
    os.kill(until(lambda: inputs.readers("f2.h5"))[0], signal.SIGKILL)
    inputs.release("f2.h5")
    _, stderr = process.communicate(timeout=PATIENCE)
    assert (
        stderr.count("Replaced the process that had f2.h5, on try 1: the process reading it was killed") == 1
    )
    inputs.assert_converted(out)
