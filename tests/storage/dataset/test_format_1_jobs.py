"""Jobs that release 0.1.0 finished stay finished, verify, and go on in their own way of reading."""

import base64
import json
import os
import runpy
import shutil
from pathlib import Path

import msgspec
import pytest

import shardmill as sm
from shardmill.tasks.jobs.state import RunState
from support import convert, verify

HERE = Path(__file__).parent
MADE = runpy.run_path(str(HERE / "make_format_1_jobs.py"))
JOBS, MADE_IN = MADE["JOBS"], MADE["MADE_IN"]


def relocated(value, root):
    """A decoded decision, with the folder that it was made in replaced at any depth."""
    if isinstance(value, bytes) and MADE_IN.encode() in value:
        return msgspec.msgpack.encode(relocated(msgspec.msgpack.decode(value), root))
    if isinstance(value, dict):
        return {key: relocated(inner, root) for key, inner in value.items()}
    if isinstance(value, list):
        return [relocated(inner, root) for inner in value]
    return value.replace(MADE_IN, str(root)) if isinstance(value, str) else value


@pytest.fixture
def root(tmp_path):
    root = shutil.copytree(HERE / "format-1-jobs", tmp_path / "jobs")
    for path in root.rglob("*.*"):
        if path.suffix == ".json":
            record = relocated(json.loads(path.read_text()), root)
            if origin := record.get("origin"):
                decision = relocated(base64.b64decode(origin["layout"]["decision"]), root)
                origin["layout"]["decision"] = base64.b64encode(decision).decode()
            path.write_text(json.dumps(record))
        os.utime(path, ns=(MADE["MODIFIED_NS"],) * 2)
    return root


def manifests(out):
    return sorted(path.name for path in (out / "__shardmill__/manifests").iterdir())


@pytest.mark.parametrize("name", JOBS)
def test_a_finished_job_verifies_and_running_it_again_does_nothing(root, name):
    assert verify(root / name) == []
    assert RunState.load(str(root / name)).outcome().state == "committed"
    expected = {"steps": [0, 2, 3], "concat": [0, 1, 2, 3] * 2}.get(name, [0, 1, 2, 3])
    assert JOBS[name](root, progress=False)["n"].tolist() == expected
    assert manifests(root / name) == ["00000001.json"]


@pytest.mark.parametrize(
    ("name", "columns", "numbers"),
    [
        ("arrow", ["n", "x"], [0, 1, 2, 3, 1, 2]),
        ("parquet", ["hidden", "n", "x"], [0, 1, 2, 3, 1, 2]),
        ("steps", ["hidden", "n", "x", "twice"], [0, 2, 3, 2]),
    ],
)
def test_an_append_keeps_the_way_of_reading(root, name, columns, numbers):
    MADE["write_h5"](root / "h5/c.h5", 1, 2)
    dataset = convert(root / "h5", root / name, mode="append")
    assert (dataset.columns, dataset["n"].tolist()) == ([*columns, "_source"], numbers)
    assert verify(root / name) == []


def test_an_append_keeps_the_items(root):
    MADE["write_groups"](root / "runs/c.h5", 4)
    assert convert(root / "runs", root / "groups", mode="append")[5]["_source"] == "c.h5::run_5"


def test_an_append_to_a_table_keeps_text_that_would_now_be_dates(root):
    (root / "csv/b.csv").write_text("n;day\n4;16.02.2024\n")
    assert list(convert(root / "csv", root / "table", mode="append")["day"][3:]) == [
        "15.02.2024",
        "16.02.2024",
    ]
    assert verify(root / "table") == []


def test_a_concatenation_takes_new_files_of_its_sides(root):
    MADE["write_h5"](root / "h5/c.h5", 9, 2)
    assert JOBS["concat"](root, mode="append", progress=False)["n"].tolist()[-2:] == [9, 10]


def test_rows_from_memory_take_more(root):
    dataset = sm.write({"n": [4]}, root / "written", mode="append")
    assert (dataset["n"].tolist(), dataset.sources) == ([0, 1, 2, 3, 4], ["memory", "memory-2"])
    assert verify(root / "written", sources=False) == []
