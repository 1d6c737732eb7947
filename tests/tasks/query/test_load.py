"""`sm.load`: against h5py, NumPy, Zarr and Pillow, with what it reads, its inputs and its mistakes."""

import os
from collections import Counter

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import zarr
from PIL import Image

import shardmill as sm
from shardmill.storage.inputs import InputFile
from shardmill.tasks.query.loading.loader import Loader
from support import convert, verify, write_h5
from support.frames import as_lists, convert_frame, rows_of, stored_rows


def catalogue(folder, name="catalogue.csv", **columns):
    pa.csv.write_csv(pa.table(columns), folder / name)
    return sm.read(folder / name)


def write_collection(folder, random):
    """Files of each kind that hold 12 slices under the name `vil`."""
    arrays = {
        name: random.normal(size=(12, 3, 2)) for name in ("plain.h5", "sub/chunks.h5", "c.npz", "d.zarr")
    }
    write_h5(folder / "plain.h5", {"vil": arrays["plain.h5"]})
    write_h5(folder / "sub/chunks.h5", {"vil": arrays["sub/chunks.h5"]}, chunks=(5, 2, 2), compression="gzip")
    np.savez_compressed(folder / "c.npz", vil=arrays["c.npz"], other=[1])
    zarr.open_group(folder / "d.zarr", mode="w").create_array("vil", data=arrays["d.zarr"], chunks=(4, 3, 2))
    return arrays


@pytest.mark.parametrize("seed", range(5))
def test_each_row_gets_the_slice_that_it_names(tmp_path, out, monkeypatch, seed):
    random = np.random.default_rng(seed)
    arrays = write_collection(tmp_path / "data", random)
    monkeypatch.setattr(
        "shardmill.tasks.query.loading.reader.FRAME_BATCH_BYTES", int(random.choice([150, 10**6]))
    )
    monkeypatch.setattr("shardmill.tasks.query.loading.loader.BATCH_BYTES", int(random.choice([100, 10**6])))
    files, kept = random.choice(list(arrays), 50).tolist(), random.random(50) < 0.7
    indices = pa.array(random.integers(12, size=50), mask=random.random(50) < seed % 2 * 0.3).to_pylist()
    frame = catalogue(tmp_path, file=files, at=indices, kept=kept)
    if seed > 2:
        frame = sm.read(convert_frame(frame, tmp_path / "stored", shard_size=100))
    frame["row"] = frame.row_index()
    frame["vil"] = sm.load(frame.file, path="vil", index=frame.at, root=tmp_path / "data")
    dataset = convert_frame(frame[frame.kept], out, shard_size=int(random.integers(100, 3000)))
    rows = np.flatnonzero(kept).tolist()
    expected = as_lists(None if indices[row] is None else arrays[files[row]][indices[row]] for row in rows)
    assert as_lists(stored_rows(dataset, "vil")) == as_lists(rows_of(frame[frame.kept], "vil")) == expected
    assert (dataset["row"].tolist(), dataset.sources) == (rows, ["catalogue.csv"])
    assert verify(out) == []


def test_a_path_may_end_in_an_index_as_in_seisbench(tmp_path):
    bucket = np.arange(60).reshape(3, 4, 5) * (1 + 1j)
    write_h5(tmp_path / "waveforms.hdf5", {"data/bucket0": bucket, "data/us$d": bucket[0]})
    frame = catalogue(tmp_path, trace=["bucket0$2,:3,:2", "us$d", "bucket0$1", "bucket0$:2,0,1:5:2"])
    frame["wave"] = sm.load("waveforms.hdf5", "data/" + frame.trace)
    expected = [bucket[2, :3, :2], bucket[0], bucket[1], bucket[:2, 0, 1:5:2]]
    assert as_lists(rows_of(frame, "wave")) == as_lists(expected)


def test_a_file_with_no_path_is_read_whole(tmp_path, out):
    pixels = [np.full((4, width, 3), width, np.uint8) for width in (2, 5)]
    Image.fromarray(pixels[0]).save(tmp_path / "a.png")
    np.save(tmp_path / "b.npy", pixels[1])
    catalogue(tmp_path, file=["b.npy", "a.png", str(tmp_path / "a.png")])
    dataset = convert(tmp_path / "catalogue.csv", out, set="image=load(file)")
    assert as_lists(stored_rows(dataset, "image")) == as_lists([pixels[1], pixels[0], pixels[0]])
    assert verify(out) == []
    grey = sm.load("a.png", reader_options={"mode": "L"}).size
    assert rows_of(catalogue(tmp_path, n=[0]).assign(size=grey), "size") == [8]


def test_only_kept_rows_are_loaded_and_a_shard_opens_each_file_once(tmp_path, out, monkeypatch):
    for name in "ab":
        write_h5(tmp_path / f"{name}.h5", {"x": np.arange(200)[:, None].repeat(100, 1)})
    frame = catalogue(tmp_path, file=["a.h5", "b.h5", "absent.h5"] * 50, at=np.arange(150))
    frame["x"] = sm.load(frame.file, "x", frame.at)
    frame = frame[frame.file != "absent.h5"]
    opened, loaded, real_open, real_load = Counter(), [], InputFile.open, Loader.load
    monkeypatch.setattr("shardmill.tasks.query.loading.reader.FRAME_BATCH_BYTES", 8000)
    monkeypatch.setattr(InputFile, "open", lambda file: opened.update([file.name]) or real_open(file))
    monkeypatch.setattr(Loader, "load", lambda *given: loaded.append(len(given[-1])) or real_load(*given))
    dataset = convert_frame(frame[frame.x[0] % 2 == 0], out, shard_size=10**6)
    assert dataset["at"].tolist() == [at for at in range(0, 150, 2) if at % 3 != 2]
    assert (opened["a.h5"], opened["b.h5"]) == (2, 2)  # By the planner, and by the one shard.
    assert (sum(loaded), max(loaded)) == (10 + 100, 10)  # The planner tries the first batch.


def test_a_small_table_is_sharded_by_what_it_loads_even_after_a_join(tmp_path, out):
    write_h5(tmp_path / "a.h5", {"x": np.arange(40)[:, None].repeat(1000, 1)})
    labels = catalogue(tmp_path, "labels.csv", at=np.arange(40), file=["a.h5"] * 40)
    frame = sm.read(write_h5(tmp_path / "t.h5", {"at": np.arange(40)[::-1], "rate": 5})).join(labels, "at")
    frame["x"] = sm.load(frame.file, "x", frame.at)
    dataset = convert_frame(frame, out, shard_size=80_000)
    assert dataset["x"][:, 0].tolist() == list(range(40))[::-1]
    assert (len(os.listdir(out / "data")), dataset.constants("t.h5")) == (4, {"rate": 5})
    assert verify(out) == []


@pytest.mark.parametrize(
    ("file", "path", "index", "message"),
    [
        ("gone.h5", "g/vil", 0, r"row 1 names gone.h5, which is not in .*set root"),
        ("../a.h5", "g/vil", 0, r"row 1 names '../a.h5', which is not under"),
        ("/a.h5", "g/vil", 0, r"row 1 names '/a.h5', which is not under"),
        ("a.h5", "g/vil", 3, r"row 1 names a.h5: g/vil has a length of 3, and so no index 3"),
        ("a.h5", "g/vil", -1, r"row 1 has the index -1"),
        ("a.h5", "g/vill", 0, r"row 1 names a.h5: it has no array 'g/vill': did you mean 'vil'"),
        ("a.h5", "g", 0, r"row 1 names a.h5: 'g' is a group"),
        ("a.h5", "g/vil$0", 0, r"row 1 names a.h5: g/vil cannot be cut as its path asks"),
        ("damaged.h5", "g/vil", 0, r"row 1 names damaged.h5: "),
    ],
)
def test_a_row_that_cannot_be_loaded_fails_by_name(tmp_path, out, file, path, index, message):
    write_h5(tmp_path / "a.h5", {"g/vil": [1, 2, 3]})
    (tmp_path / "damaged.h5").write_bytes(b"damaged")
    frame = catalogue(tmp_path, file=["a.h5", file], path=["g/vil", path], at=[0, index])
    with pytest.raises(sm.JobError, match=f"catalogue.csv: {message}"):
        convert_frame(frame.assign(x=sm.load(frame.file, frame.path, frame.at)), out)


def test_loaded_files_are_inputs_that_verify_and_sync_follow(tmp_path, out):
    (tables := tmp_path / "tables").mkdir()
    for name in "ab":
        write_h5(tables / f"{name}.h5", {"x": [1, 2]})
    catalogue(tables, "a.csv", file=["a.h5"], at=[1])
    frame = sm.read(tables / "*.csv", set="x=load(file, 'x', at)")
    assert convert_frame(frame, out)["x"].tolist() == [2]
    catalogue(tables, "b.csv", file=["b.h5"], at=[0])
    assert convert_frame(frame, out, mode="append")["x"].tolist() == [2, 1]

    with h5py.File(tables / "a.h5", "r+") as file:
        file["x"][1] = 7
    os.utime(tables / "a.h5", (1, 1))
    assert any("a.csv" in problem for problem in verify(out))
    with pytest.raises(sm.UsageError, match="--mode sync"):
        convert_frame(frame, out, mode="append")
    assert convert_frame(frame, out, mode="sync")["x"].tolist() == [7, 1]
    assert verify(out) == []


def test_a_repair_costs_only_the_shards_that_load_the_repaired_file(tmp_path, out):
    for number in range(40):
        write_h5(tmp_path / f"{number}.h5", {"x": np.full(1000, number)})
    whole = (tmp_path / "37.h5").read_bytes()
    (tmp_path / "37.h5").write_bytes(b"damaged")
    frame, performed = catalogue(tmp_path, file=[f"{number}.h5" for number in range(40)]), []
    frame["x"] = sm.load(frame.file, "x")
    with pytest.raises(sm.JobError, match=r"row 37 names 37\.h5"):
        convert_frame(frame, out, shard_size=40_000)
    (tmp_path / "37.h5").write_bytes(whole)
    assert convert_frame(frame, out, performed, shard_size=40_000)["x"][:, 0].tolist() == list(range(40))
    assert [unit.kind for unit in performed].count("convert") == 1


def test_a_frame_that_keeps_no_row_keeps_its_columns(tmp_path, out):
    frame = catalogue(tmp_path, file=["absent.npy"], n=[1])
    frame["x"] = sm.load(frame["file"])
    frame["peak"] = frame["x"].max()
    dataset = convert_frame(frame.filter("n > 1"), out)
    assert (len(dataset), dataset.schema.names[:4]) == (0, ["file", "n", "x", "peak"])


def test_the_plan_knows_that_loaded_arrays_differ_in_shape(tmp_path):
    for size in (2, 3):
        np.save(tmp_path / f"{size}.npy", np.ones(size))
    frame = catalogue(tmp_path, file=["2.npy", "3.npy"])
    assert frame.assign(x=sm.load(frame["file"])).schema.field("x").type == pa.large_list(pa.float64())
