"""However a local run is stopped, no process is left, and running it again finishes it."""

import io
import os
import signal
import subprocess
import sys

import psutil
import pytest

import shardmill as sm
from shardmill.worker.helper import _items
from support import convert
from support.servers import PATIENCE, PYTHONPATH, is_alive, until
from support.traps import ONE_FILE, hang, hold

# The helper is a fresh process, so it is told of the traps by the module that it starts.
CALLER = """
import sys, numpy, shardmill as sm, shardmill.api as api
plain = api.in_helper
api.in_helper = lambda _, *rest: plain("support.trapped:run_locally", *rest)
try:
    sm.convert(sys.argv[1], sys.argv[2])
except KeyboardInterrupt:
    pass
"""


def start(*arguments):
    env = {**os.environ, "PYTHONPATH": PYTHONPATH}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a process when its parent dies")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("caller", ["command", "Python"])
def test_not_even_a_hung_reader_outlives_its_caller(inputs, out, caller, stop):
    inputs.trap("f2.h5", hang)
    arguments = (
        ["-c", CALLER, inputs] if caller == "Python" else ["-m", "support.trapped", "convert", inputs, "-o"]
    )
    with start(*arguments, out) as process:
        until(lambda: inputs.readers("f2.h5"))
        processes = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if stop == signal.SIGINT else os.kill)(
            process.pid, stop
        )  # Ctrl-C reaches the whole group.
        try:
            until(lambda: not any(map(is_alive, processes)))
        finally:
            for orphan in filter(is_alive, processes):
                orphan.kill()
        assert "Traceback" not in process.stderr.read()
    inputs.release("f2.h5")
    convert(inputs, out)
    inputs.assert_converted(out)


def test_a_helper_that_is_killed_in_the_middle_of_a_line_gives_a_plain_error():
    with pytest.raises(sm.ShardmillError, match="stopped with status -9"):
        list(_items(lambda: -9, io.BytesIO(b"[0,1]\n[0,"), int))


def test_cancel_stops_a_convert_at_its_next_shard(shared, inputs, out):
    inputs.trap("f2.h5", hold)
    options = ["--workers=1", f"--shard-size={ONE_FILE}"]
    with start("-m", "support.trapped", "convert", inputs, "-o", out, *options) as process:
        until(lambda: inputs.readers("f2.h5"))
        state = sm.Job(out, redis=shared.url).cancel().state
        inputs.release("f2.h5")
        assert (state, process.wait(PATIENCE)) == ("cancelled", 1)
    assert sorted(inputs.read_counts()) == ["f0.h5", "f1.h5", "f2.h5"]
