"""Users' own batch functions: here, in a script, and on the queue."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.tasks.query.steps import functions
from support import cli, convert, verify, write_h5, write_numbered
from support.frames import as_lists, convert_frame, rows_of
from support.s3 import upload
from support.servers import RedisServer, Worker

MODULE = """
import argparse
import shardmill as sm

GAINS = {"n": 10}
options = argparse.Namespace(bias=0)
calls = []

def scaled(values):
    return values * GAINS["n"] + options.bias

@sm.batch_function
def amplify(batch, offset=0):
    calls.append(1)
    if (batch["n"] < 0).any():
        raise ValueError("negative")
    return {"big": scaled(batch["n"]) + offset}
"""


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(functions, "_registry", {})


@pytest.fixture
def inputs(tmp_path):
    return write_numbered(tmp_path / "in", [2, 3])


def define(code, module="gains"):
    """As a notebook's cell does: with no file behind it."""
    exec(code, namespace := {"__name__": module})
    return namespace


def test_a_function_adds_and_replaces_columns_between_other_steps(inputs, out):
    @sm.batch_function("own name")
    def describe(batch):
        batch["x"] *= 2
        return batch | {
            "counts": [np.arange(n) for n in batch["n"]],
            "words": [f"{source}:{n}" for source, n in zip(batch["_source"], batch["n"], strict=True)],
            "odd": [n if n % 2 else None for n in batch["n"]],
            "pair": {"a": batch["n"], "b": -batch["n"]},
        }

    frame = sm.read(inputs, where="n > 1").map_batches(describe)
    frame["total"] = frame.counts.sum() + frame.x[0] + frame.pair.b
    dataset = convert_frame(frame, out, shard_size=50)
    assert dataset["total"].tolist() == [3, 6, 10]
    assert as_lists(dataset["counts"]) == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]
    assert dataset["words"].tolist() == ["f1.h5:2", "f1.h5:3", "f1.h5:4"]
    assert dataset["odd"].tolist() == [None, 3, None]
    assert verify(out) == []


def test_columns_that_a_function_hands_back_keep_their_types(tmp_path):
    table = pa.table(
        {"kind": pa.array(["a"]).dictionary_encode(), "at": pa.array([1], pa.timestamp("s", "UTC"))}
    )
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    frame = sm.read(tmp_path / "a.arrow")
    assert frame.map_batches(sm.batch_function(lambda batch: batch)).schema == frame.schema


def test_a_function_sees_only_the_columns_that_it_names(inputs):
    names = sm.batch_function(lambda batch: {"seen": [" ".join(batch)] * len(batch["n"])})
    assert rows_of(sm.read(inputs).map_batches(names, "n"), "seen") == ["n"] * 5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["n"], "return a dict"),
        (lambda batch: {"y": batch["n"].sum()}, "a value for each row"),
        (lambda batch: {"y": [object()] * len(batch["n"])}, "cannot be stored"),
        (lambda batch: batch["typo"], r"raised KeyError: 'typo' \(line \d+ of .*test_functions.py\)"),
    ],
)
def test_a_faulty_function_fails_before_the_work_starts(inputs, out, function, message):
    with pytest.raises(sm.UsageError, match=message):
        convert_frame(sm.read(inputs).map_batches(sm.batch_function(function)), out)


def test_a_function_must_be_registered_under_a_name_of_its_own(inputs):
    with pytest.raises(sm.UsageError, match=r"decorate it with @sm\.batch_function"):
        sm.read(inputs).map_batches(np.copy)
    define(MODULE)
    with pytest.raises(sm.UsageError, match="gains already has a batch function 'amplify'"):
        define(MODULE, "other")
    with pytest.raises(sm.UsageError, match="stored as JSON"):
        sm.read(inputs).map_batches("amplify", offset=float("nan"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("+ offset", "+ offset + 1", 11),
        ('"n": 10', '"n": 20', 20),
        ("values *", "values +", 11),
        ("bias=0", "bias=2", 12),
        ("offset=0", "offset=5", 15),
    ],
)
def test_a_resumed_job_never_mixes_the_results_of_an_edited_function(inputs, out, old, new, expected):
    write_h5(inputs / "f2.h5", {"n": [-1], "x": np.ones((1, 8), "f4")})
    define(MODULE)
    frame = sm.read(inputs).map_batches("amplify")
    with pytest.raises(sm.JobError, match=r"f2.h5: the batch function 'amplify' raised ValueError: negative"):
        convert_frame(frame, out, shard_size=100)
    define(MODULE.replace(old, new))
    assert convert_frame(frame, out, shard_size=100, on_error="skip")["big"][1] == expected


@pytest.mark.parametrize(
    ("setting", "use"),
    [
        ("K = {{}}", "K['k']"),
        ("K = []", "K[0]"),
        ("import pandas; K = pandas.Series({{'k': {}}})", "K['k']"),
        ("import torch; K = torch.tensor({}.0, requires_grad=True)", "K.item()"),
        ("import torch; K = torch.nn.PReLU(init={}.0)", "K.weight.item()"),
    ],
)
def test_a_changed_setting_is_an_edit_wherever_it_is_kept(setting, use):
    found = set()
    for gain in (2, 3, 2):
        function = f"@sm.batch_function\ndef times(batch): return {{'big': batch['n'] * {use}}}"
        kept = define(f"import shardmill as sm\n{setting.format(gain)}\n{function}")["K"]
        if isinstance(kept, dict | list):  # Filled after the function is defined, as from a file of settings.
            kept.update(k=gain) if isinstance(kept, dict) else kept.append(gain)
        found.add(functions.fingerprint_of("times"))
    assert len(found) == 2


def test_an_edit_to_a_module_that_the_function_imports_as_it_runs_is_an_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helpers.py").write_text("GAIN = 2\ndef scale(n): return n * GAIN")

    @sm.batch_function
    def scaled(batch):
        from late_helpers import scale

        if not batch:
            import late_helpers.absent  # noqa: F401

        return {"big": scale(batch["n"])}

    before = functions.fingerprint_of("scaled")
    assert functions.fingerprint_of("scaled") == before
    sys.modules["late_helpers"].GAIN = 3
    assert functions.fingerprint_of("scaled") != before


def test_a_change_in_place_to_a_ragged_row_is_refused_and_not_lost(tmp_path):
    for length in (2, 3):
        write_h5(tmp_path / f"in/{length}.h5", {"z": np.ones((4, length), "c8")})
    convert(tmp_path / "in", tmp_path / "ragged")

    @sm.batch_function
    def doubled(batch):
        for row in batch["z"]:
            row *= 2
        return batch

    with pytest.raises(sm.UsageError, match="read-only"):
        sm.read(tmp_path / "ragged").map_batches(doubled).head()


def test_comments_and_state_are_no_edit(inputs, out):
    define(MODULE)
    frame = sm.read(inputs).map_batches("amplify")
    convert_frame(frame, out)
    for code in ("", "# A comment\n\n" + MODULE):
        define(code)
        convert_frame(frame, out, performed := [])
        assert [unit.kind for unit in performed] == ["list"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_script_with_no_guard_runs_its_own_functions(inputs, out, request, is_remote):
    location = upload(inputs, f"{request.getfixturevalue('bucket')}/in") if is_remote else str(inputs)
    script = f"""{MODULE}
frame = sm.read({location!r}).map_batches(amplify, offset=1)
print(frame.head(1)["big"])
print(frame.convert({str(out)!r})["big"].tolist(), sm.verify({str(out)!r}, sources=True).rows)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[1]\n[1, 11, 21, 31, 41] 5\n", done.stderr


def test_a_function_can_use_torch_after_the_script_has_started_its_threads(inputs, out):
    script = f"""
import shardmill as sm, torch
torch.set_num_threads(2)
@sm.batch_function
def embed(batch):
    return {{"e": torch.ones(1 << 20).add(1)[: len(batch["n"])]}}
frame = sm.read({str(inputs)!r}).map_batches(embed)
frame.head()
print(frame.convert({str(out)!r})["e"].sum(), torch.get_num_threads())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "10.0 2\n", done.stderr


def test_a_frame_converts_from_a_pool_of_the_callers(inputs, out):
    script = f"""
import multiprocessing, shardmill as sm
def count(condition):
    return len(sm.read({str(inputs)!r}, where=condition).convert({str(out)!r}))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(count, ["n > 1"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[3]\n", done.stderr


def test_the_command_line_applies_functions_from_imported_modules(inputs, out, tmp_path):
    (tmp_path / "gains.py").write_text(MODULE)
    steps = ["--map", "amplify", "--where", "big > 20", "--import", "gains"]
    assert cli("convert", inputs, "-o", out, *steps, cwd=tmp_path).returncode == 0
    assert sm.open(out)["big"].tolist() == [30, 40]
    assert cli("verify", out, "--sources", "--import", "gains", cwd=tmp_path).returncode == 0
    with pytest.raises(sm.UsageError, match="name that module with --import"):
        convert(write_numbered(inputs, [2, 3, 1]), out, mode="sync")


def test_a_worker_runs_only_the_imported_functions_that_the_job_recorded(inputs, tmp_path):
    (tmp_path / "gains.py").write_text(MODULE)
    frame = sm.read(inputs).map_batches(define(MODULE)["amplify"])
    frame = frame.zip(sm.read(inputs, set="m=n+1")[["m"]])
    with (
        RedisServer(tmp_path) as redis,
        Worker(
            redis.url,
            tmp_path,
            "--import=gains",
            env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        ).ready(),
    ):
        dataset = frame.submit(tmp_path / "same", redis=redis.url).wait()
        assert (dataset["big"].tolist(), dataset["m"].tolist()) == ([0, 10, 20, 30, 40], [1, 2, 3, 4, 5])
        define(MODULE.replace("10", "20"))
        with pytest.raises(sm.UsageError, match="differs from the one that the job recorded"):
            frame.submit(tmp_path / "edited", redis=redis.url).wait()
        with pytest.raises(sm.UsageError, match="'<lambda>' is not registered here"):
            sm.read(inputs).map_batches(sm.batch_function(lambda batch: {})).submit(
                tmp_path / "no", redis=redis.url
            ).wait()


def sized(batch):
    return {"size": np.full(len(batch["n"]), len(batch["n"])), "twice": batch["n"] * 2}


@pytest.mark.parametrize("width", [8, 200_000])
def test_a_function_gets_the_batch_size_that_it_asks_for_however_wide_the_rows(tmp_path, width):
    sm.batch_function(sized)
    frame = sm.read(write_numbered(tmp_path / "in", [23], width)).map_batches(sized, batch_size=10)
    frame["row"] = frame.row_index()
    batch = frame.drop("x").head(23)
    assert batch["size"].tolist() == [10] * 20 + [3] * 3
    assert batch["twice"].tolist() == (batch["row"] * 2).tolist() == list(range(0, 46, 2))
    with pytest.raises(sm.UsageError, match="batch_size must be at least 1"):
        frame.map_batches(sized, batch_size=0)


def halved_when_odd(batch, scale=1):
    return {"y": [n / 2 if n % 2 else n * scale for n in batch["n"].tolist()]}


@pytest.mark.parametrize(
    "then",
    [
        lambda df: df,
        lambda df: df.shuffle(0).sort("n"),
        lambda df: sm.range(5).zip(df),
        lambda df: df.windows(2, pad="edge").explode(["n", "y"]).unique("n"),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_function_may_give_integers_for_one_batch_and_floats_for_another(tmp_path, out, then, batch_size):
    sm.batch_function(halved_when_odd)
    frame = sm.read(write_numbered(tmp_path / "in", [1, 3, 1]), rows="slices")[["n"]]
    frame = then(frame.map_batches(halved_when_odd, batch_size=batch_size))
    assert convert_frame(frame, out)["y"].tolist() == rows_of(frame, "y") == [0, 0.5, 2, 1.5, 4]
    assert verify(out) == []


def test_a_function_s_integers_are_never_rounded_to_floats(tmp_path, out):
    sm.batch_function(halved_when_odd)
    frame = sm.read(write_numbered(tmp_path / "in", [2, 1]), rows="slices")
    with pytest.raises(sm.JobError, match="do not fit the column's type"):
        convert_frame(frame.map_batches(halved_when_odd, scale=2**55 + 1), out)


def test_a_function_that_is_given_no_row_leaves_the_columns_that_can_be_known(tmp_path):
    negated = sm.batch_function(lambda batch: {"minus": -batch["n"]}, name="negated")
    frame = sm.read(write_numbered(tmp_path, [3])).filter("n > 9").map_batches(negated)
    assert frame.columns == frame.sort("minus").columns == frame.explode("minus").columns == ["n", "x"]
    assert frame.assign(half=sm.col("minus") / 2)[["n", "minus", "half"]].columns == ["n", "minus", "half"]
    with pytest.raises(sm.UsageError, match="no column 'm'"):
        sm.read(tmp_path).filter("n > 9").map_batches(negated, "m").columns  # noqa: B018
