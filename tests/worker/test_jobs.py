"""Submitting, following and steering jobs, from Python and from the command line."""

import json
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import psutil
import pyarrow.dataset
import pytest

import shardmill as sm
from support import cli, convert
from support.servers import PATIENCE, shards_done, until
from support.traps import Inputs, dawdle, hold


def test_the_commands_run_a_job_and_describe_it(shared, inputs, out):
    def run(*arguments):
        result = cli(*arguments, "--redis", shared.url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    inputs.trap("f2.h5", hold)
    job_id = json.loads(run("submit", inputs, "-o", out, "--shard-size=32KiB", "--json"))["id"]
    until(lambda: shards_done(shared.monitor.job(job_id)) == 5)
    assert re.search(r"running.*5/6 shards, 25 rows.*convert +f2.h5", run("status", job_id), re.DOTALL)
    assert re.search(f"{job_id} +running.*1 of 2 busy", run("status"), re.DOTALL)
    late = cli("wait", job_id, "--timeout=0", "--redis", shared.url)
    assert (late.returncode, "goes on" in late.stderr) == (1, True)
    inputs.release("f2.h5")
    assert "30 rows in 6 parts" in run("wait", out)
    assert json.loads(run("status", out, "--json"))["state"] == "committed"
    inputs.assert_converted(out)


def test_submitting_loads_neither_celery_nor_arrow_nor_numpy(shared, inputs, out):
    command = [sys.executable, "-X", "importtime", "-m", "shardmill", "submit", inputs, "-o", out]
    result = subprocess.run([*command, "--redis", shared.url], capture_output=True, text=True, check=True)
    loaded = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert loaded & {"redis", "celery", "kombu", "pyarrow", "numpy", "h5py"} == {"redis"}
    sm.Job(result.stdout.strip(), redis=shared.url).wait(PATIENCE)


@pytest.mark.corpus
def test_telescope_data_is_the_same_from_both_runners_and_from_h5py(shared, corpus, tmp_path):
    pattern = "hdf5/hera__zen.2457698.403*.uvh5"
    arrays = []
    for path in sorted(corpus.glob(pattern)):
        with h5py.File(path) as file:
            arrays.append(file["Data/visdata"][:])
    expected = np.concatenate(arrays)
    queued = sm.submit(corpus / pattern, tmp_path / "queued", include="Data/*", redis=shared.url).wait(
        PATIENCE
    )
    local = convert(corpus / pattern, tmp_path / "local", include="Data/*")
    assert (len(arrays), queued.schema) == (2, local.schema)
    for dataset in (queued, local):
        found = dataset["Data/visdata"]
        assert (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    table = pyarrow.dataset.dataset(tmp_path / "queued/data", format="arrow").to_table()
    column = table["Data/visdata"].combine_chunks()
    for name in ("real", "imag"):
        assert column.field(name).to_numpy_ndarray().tobytes() == getattr(expected, name).tobytes()


def test_submitting_a_finished_job_again_does_nothing(shared, inputs, out):
    first = shared.submit(inputs, out)
    first.wait(PATIENCE)
    again = shared.submit(inputs, out)
    again.wait(PATIENCE)
    assert (again.id, again.status().state) == (first.id, "unchanged")
    assert again.resume().status().state == "unchanged"
    assert {len(inputs.readers(f"f{index}.h5")) for index in range(6)} == {1}


def test_submitting_a_running_job_again_takes_it_over(shared, inputs, out):
    inputs.trap("f2.h5", hold)
    first = shared.submit(inputs, out)
    until(lambda: shards_done(first.status()) == 5)
    shared.submit(inputs, out)
    until(lambda: len(inputs.readers("f2.h5")) == 2)
    inputs.release("f2.h5")
    first.wait(PATIENCE)
    inputs.assert_converted(out)
    assert len(inputs.readers("f1.h5")) == 1


def test_verify_runs_on_a_named_queue_and_leaves_no_work_behind(shared, inputs, out):
    convert(inputs, out, shard_size="32KiB")
    verdict = sm.verify(out, sources=True, queue="default", redis=shared.url, progress=False)
    assert (verdict.rows, verdict.files, verdict.problems) == (30, 6, [])
    assert not list(out.glob("__shardmill__/verify/**/tables/*"))
    part = sorted((out / "data").iterdir())[2]
    part.write_bytes(part.read_bytes()[:-1])
    result = cli("verify", out, "--queue=default", "--wait", "--json", "--redis", shared.url)
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.returncode, problem.split()[:2]) == (1, [f"data/{part.name}", "has"])
    with pytest.raises(sm.UsageError, match="no dataset"):
        sm.verify(out / "elsewhere", queue="default", redis=shared.url)
    assert not (out / "elsewhere").exists()


def test_merge_runs_on_a_named_queue(shared, inputs, tmp_path, out):
    convert(inputs, tmp_path / "first")
    result = cli("merge", tmp_path / "first", "-o", out, "--queue=default", "--json", "--redis", shared.url)
    job = sm.Job(json.loads(result.stdout)["id"], redis=shared.url)
    job.wait(PATIENCE)
    assert job.status().action == "merge"
    inputs.assert_converted(out)


def test_cancel_stops_running_units_and_resume_keeps_finished_ones(shared, inputs, out):
    inputs.trap("f2.h5", hold)
    job = shared.submit(inputs, out)
    until(lambda: shards_done(job.status()) == 5)
    assert "is cancelled" in cli("cancel", job.id, "--redis", shared.url).stdout
    until(lambda: not psutil.pid_exists(inputs.readers("f2.h5")[0]))
    with pytest.raises(sm.JobError, match="cancelled"):
        job.wait(PATIENCE)
    assert not (out / "data").exists()
    inputs.release("f2.h5")
    assert cli("resume", job.id, "--wait", "--redis", shared.url).returncode == 0
    inputs.assert_converted(out)
    assert len(inputs.readers("f1.h5")) == 1
    assert job.cancel().state == "committed"


def test_a_cancelled_job_stays_so_when_redis_loses_it(fleet, inputs, out):
    job = fleet.submit(inputs, out)
    job.cancel()
    fleet.redis.client.flushall()
    assert job.status().state == "cancelled"
    fleet.redis.stop()
    assert sm.Job(out, redis=fleet.url).status().state == "cancelled"


def test_a_job_whose_output_was_deleted_can_be_cancelled(fleet, inputs, out):
    job = fleet.submit(inputs, out)
    shutil.rmtree(out)
    assert (job.cancel().state, out.exists()) == ("cancelled", False)


def test_cancel_lets_a_commit_finish(shared, inputs, out):
    inputs.trap("commit", dawdle, "publish")
    job = shared.submit(inputs, out)
    until(lambda: inputs.readers("commit"))
    assert job.cancel().state == "committed"
    inputs.assert_converted(out)


@pytest.mark.parametrize("remedy", ["repair", "skip", "skip, and then repair"])
def test_failures_are_grouped_by_cause_and_can_be_retried_or_skipped(shared, inputs, out, remedy):
    broken = ["f4.h5", "f5.h5"]
    whole = {name: (inputs.folder / name).read_bytes() for name in broken}
    for name in broken:
        (inputs.folder / name).write_bytes(b"")
    job = shared.submit(inputs, out)
    with pytest.raises(sm.JobError, match=r"f4\.h5, f5\.h5: ") as raised:
        job.wait(PATIENCE)
    assert [failure.file for failure in raised.value.failures] == broken
    assert [(found.count, sorted(found.files)) for found in shared.monitor.causes(job.id)] == [(2, broken)]
    if "skip" in remedy:
        job.resume(on_error="skip").wait(PATIENCE)
        inputs.assert_converted(out, without=broken)
    if "repair" in remedy:
        for name in broken:
            (inputs.folder / name).write_bytes(whole[name])
        job.resume().wait(PATIENCE)
        inputs.assert_converted(out)
    assert len(inputs.readers("f1.h5")) == 1


def test_a_named_queue_is_served_only_by_its_workers(shared, inputs, out):
    job = shared.submit(inputs, out, queue="gpu")
    notice = next(status.notice for status in job.statuses(PATIENCE) if status.notice)
    assert "shardmill worker --queue gpu" in notice
    assert job.status().state == "queued"
    job.resume(queue="default").wait(PATIENCE)
    inputs.assert_converted(out)


def test_a_small_job_does_not_wait_for_a_large_one(shared, inputs, tmp_path, out):
    many = Inputs(tmp_path / "many", files=80, rows=1)
    for index in range(80):
        many.trap(f"f{index}.h5", dawdle)
    large = shared.submit(many, tmp_path / "large")
    until(many.read_counts)
    assert shared.redis.client.llen("shardmill:queue.default") <= 2
    small = shared.submit(inputs, out)
    until(small.outcome)
    assert large.cancel().state == "cancelled"
    inputs.assert_converted(out)


def test_a_worker_that_cannot_see_the_inputs_says_so(shared, tmp_path, out):
    result = cli("submit", tmp_path / "mount/*.h5", "-o", out, "--wait", "--redis", shared.url)
    assert result.returncode == 2
    assert re.search(f"the worker on .* cannot see {tmp_path}/mount", result.stderr)


def test_a_worker_that_cannot_see_the_output_says_so_and_goes_on_once_it_can(fleet, inputs, tmp_path, out):
    job = fleet.submit(inputs, out)
    out.rename(tmp_path / "unmounted")
    fleet.start_worker(slots=1)
    until(lambda: job.status().message)
    assert f"cannot see the output {out}" in next(job.statuses()).notice
    assert not out.exists()
    (tmp_path / "unmounted").rename(out)
    job.wait(PATIENCE)
    inputs.assert_converted(out)


def test_a_missing_mount_is_blamed_on_no_file(fleet, inputs, tmp_path, out):
    worker = fleet.start_worker("--grace=0", slots=1)
    inputs.trap("f2.h5", hold)
    job = fleet.submit(inputs.folder / "*.h5", out, on_error="skip")
    until(lambda: inputs.readers("f2.h5"))
    worker.process.terminate()
    worker.process.wait(PATIENCE)
    inputs.release("f2.h5")
    inputs.folder.rename(tmp_path / "unmounted")
    fleet.start_worker(slots=1)
    until(lambda: f"cannot see the input folder {inputs}" in job.status().message)
    (tmp_path / "unmounted").rename(inputs.folder)
    job.wait(PATIENCE)
    inputs.assert_converted(out)


def test_a_spec_of_a_newer_format_is_refused_by_name(fleet, inputs, out):
    job = fleet.submit(inputs, out)
    (stored,) = out.glob("__shardmill__/jobs/*.spec.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format_version": 99, "options": "new"}))
    fleet.start_worker(slots=1)
    with pytest.raises(sm.JobError, match=r"the worker on .* format version 99.*upgrade shardmill"):
        job.wait(PATIENCE)


def test_log_lines_are_json_on_request_and_name_job_unit_and_file(shared, inputs, out):
    (inputs.folder / "f1.h5").write_bytes(b"")
    job = shared.submit(inputs, out, on_error="skip")
    job.wait(PATIENCE)
    lines = [line for line in map(json.loads, shared.worker.log.splitlines()) if line.get("job") == job.id]
    assert all(line["unit"] for line in lines)
    assert {line["file"] for line in lines if line["level"] == "warning"} == {"f1.h5"}
    assert {line["file"] for line in lines if line["message"].startswith("convert")} == {
        f"f{index}.h5" for index in (0, 2, 3, 4, 5)
    }


@pytest.mark.parametrize("name", ["x" * 101, "a b", "a,b", "é"])
def test_a_queue_with_an_awkward_name_is_refused(shared, inputs, out, name):
    with pytest.raises(sm.UsageError, match="cannot name a queue"):
        shared.submit(inputs, out, queue=name)
    assert not out.exists()


def test_an_export_runs_on_the_queue_with_its_state_elsewhere(shared, inputs, out, tmp_path):
    place = ["-o", out, "--to=hdf5", "--state", tmp_path / "state", "--shard-size=32KiB"]
    done = cli("export", inputs, *place, "--queue=default", "--wait", "--redis", shared.url)
    assert f"{out} holds 30 rows in 6 parts" in done.stdout, done.stderr
    assert sm.Job(tmp_path / "state", redis=shared.url).wait(progress=False).rows == 30
    assert sorted(path.name for path in out.iterdir() if not path.name.startswith("__")) == [
        f"part-{number:05}.h5" for number in range(6)
    ]
