"""What every export does, whatever its sink, as users call it."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path
from subprocess import run

import h5py
import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.plugin.contracts.read_back import comparable
from shardmill.plugin.contracts.sinks import sample_columns
from shardmill.storage.errors import UsageError
from support import cli, convert, export, write_h5, write_numbered


@pytest.fixture
def numbered(tmp_path):
    return write_numbered(tmp_path / "in", [3, 3])


@pytest.mark.parametrize("sink", ["lance", "delta", "iceberg"])
def test_the_command_writes_a_table_that_reads_back(sink, tmp_path, out):
    pixels = np.arange(256, dtype="u1").reshape(4, 8, 8)
    write_h5(tmp_path / "a.h5", {"x": pixels, "n": range(4)}, {"gain": np.float32("inf")})
    done = cli("export", tmp_path / "a.h5", "-o", out, "--to", sink)
    assert "holds 4 rows" in done.stdout, done.stderr
    assert ("x from uint8[8, 8] to int" in done.stderr) == (sink != "lance")
    assert comparable(convert(out, tmp_path / "back").to_arrow()["x"]) == pixels.tolist()
    (constants,) = out.glob("__constants__/*")
    assert json.loads(constants.read_text())["value"] == "Infinity"


@pytest.mark.parametrize(
    ("sink", "unlike"), [("hdf5", "decimal words record"), ("webdataset", "decimal record")]
)
def test_files_read_back_equal_from_each_store(sink, unlike, place, tmp_path):
    columns = {name: column for name, column in sample_columns().items() if name not in unlike.split()}
    original = sm.write(pa.table(columns), tmp_path / "original")
    export(write_h5(tmp_path / "old.h5", {"n": [1, 2]}), place, sink)
    export(original, place, sink, mode="overwrite")
    back = convert(place, tmp_path / "back").to_arrow()
    found = {name.partition(".")[0]: comparable(back[name]) for name in back.schema.names}
    assert back["optional" if sink == "hdf5" else "optional.npy"].type == pa.int64()
    if sink == "hdf5":
        assert (back["bytes"].type, back["zoned"].type) == (pa.large_binary(), columns["zoned"].type)
    assert {name: found[name] for name in columns} == {
        name: comparable(each) for name, each in columns.items()
    }


def test_frames_and_subsets_go_to_their_splits(numbered, tmp_path, out):
    ds, df = convert(numbered, tmp_path / "ds"), sm.read(numbered)
    assert sm.export({"a": ds.subset([0, 4]), "b": df[df["n"] > 3]}, out, "hdf5", progress=False).rows == 4
    for split, numbers in {"a": [0, 4], "b": [4, 5]}.items():
        with h5py.File(out / split / "part-00000.h5") as file:
            assert file["n"][:].tolist() == numbers


def test_an_output_within_the_inputs_is_not_read_and_strangers_stay(numbered):
    export(numbered, out := numbered / "out", "hdf5", shard_size=1)
    assert export(numbered, out, "hdf5").state == "unchanged"
    (out / "notes.h5").write_text("mine")
    export(numbered / "f0.h5", out, "hdf5", mode="overwrite")
    assert sorted(os.listdir(out)) == ["__constants__", "__shardmill__", "notes.h5", "part-00000.h5"]


def test_an_append_that_would_repeat_or_misfit_rows_is_refused(numbered, tmp_path, out):
    export(numbered, out, "hdf5")
    with pytest.raises(UsageError, match="other settings"):
        export(numbered, out, "hdf5", mode="append", where="n > 0")
    with pytest.raises(UsageError, match=r"no column .*'more'"):
        export(write_h5(tmp_path / "g.h5", {"n": [7, 8], "more": [1, 2]}), out, "hdf5", mode="append")
    write_numbered(numbered, [4])
    with pytest.raises(UsageError, match=r"have changed \(f0\.h5"):
        export(numbered, out, "hdf5", mode="append")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "parquet"}, "convert --format parquet"),
        ({"to": "hdf5", "mode": "sync"}, "no mode sync"),
        ({"to": "hdf5", "sink_options": {"level": 1}}, "its options are compression, source"),
        ({"to": "lance", "set": "`a.b`=n"}, "a dot in its name"),
    ],
)
def test_a_refusal_leaves_no_output(numbered, out, options, message):
    with pytest.raises(UsageError, match=message):
        sm.export(numbered, out, progress=False, **options)
    assert not out.exists()


def test_a_dataset_and_an_export_do_not_share_a_folder(numbered, out, tmp_path):
    convert(numbered, out)
    with pytest.raises(UsageError, match="holds a dataset"):
        export(numbered, out, "hdf5", mode="overwrite")
    export(numbered, tmp_path / "files", "hdf5")
    with pytest.raises(UsageError, match="holds an export"):
        convert(numbered, tmp_path / "files")


@pytest.mark.parametrize(
    ("name", "remedy"), [("x.h5", "export --to hdf5"), ("x.parquet", "--format parquet")]
)
def test_convert_points_away_from_the_name_of_a_file(numbered, tmp_path, name, remedy):
    with pytest.raises(UsageError, match=remedy):
        convert(numbered, tmp_path / name)
    assert len(convert(numbered, tmp_path / "y.parquet", format="parquet")) == 6


def test_the_manuals_sink_installs_runs_and_passes_the_contract(tmp_path):
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text().partition("## Adding a sink")[2]
    code, toml, command, test = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)
    ((group, points),) = tomllib.loads(toml)["project"]["entry-points"].items()
    (info := tmp_path / "shardmill_feather-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shardmill-feather\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nfeather = {points['feather']}\n")
    (tmp_path / "shardmill_feather.py").write_text(code)
    (tmp_path / "test_mine.py").write_text(test)
    write_numbered(tmp_path / "samples", [3, 3])
    setting = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert "holds 6 rows" in cli(*command.split()[1:], **setting).stdout
    done = run(
        [sys.executable, "-m", "pytest", "-q", "-k", "library"], capture_output=True, text=True, **setting
    )
    assert "1 passed" in done.stdout, done.stdout
