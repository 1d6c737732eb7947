"""Save modes, and what else may be in or near the output."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import JobError
from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.state import RunState
from support import convert, run, verify, write_h5
from support.datasets import assert_tidy, catalog, converted, numbers, part_names, write_rows

A_FILE = 40_000  # A shard size that packs one small file to a part.


def snapshot(output):
    return sorted(open_store(str(output)).walk())


def test_a_dataset_goes_through_every_mode(folder, place):
    convert(folder, place, shard_size=A_FILE)
    before, (a, b, c) = snapshot(place), part_names(place)
    for mode in ("create", "append", "sync", "ignore"):
        assert run(make_spec("convert", folder, place, mode=mode)).state == "unchanged"
    assert snapshot(place) == before

    write_rows(folder / "0.h5", [9])
    convert(folder, place, mode="append")
    assert_tidy(place, range(10))
    assert part_names(place)[:3] == [a, b, c]

    write_rows(folder / "b.h5", [30, 31])
    (folder / "a.h5").unlink()
    dataset = convert(folder, place, mode="sync")
    assert_tidy(place, [30, 31, 6, 7, 8, 9])
    assert part_names(place)[1] == c
    assert dataset.sources == ["b.h5", "c.h5", "0.h5"]
    assert [dataset.constants(source)["@first"] for source in dataset.sources] == [30, 6, 9]

    convert(folder, place, mode="overwrite", format="parquet")
    assert_tidy(place, [9, 30, 31, 6, 7, 8])


def test_create_names_what_changed_and_the_mode_to_use(folder, out):
    convert(folder, out)
    before = snapshot(out)
    with pytest.raises(UsageError, match=r"format was 'arrow' and is now 'parquet'.*--mode overwrite"):
        convert(folder, out, format="parquet")
    with pytest.raises(UsageError, match=r"exclude was \(\) and is now \('x',\)"):
        convert(folder, out, exclude="x", mode="append")
    write_rows(folder / "d.h5", [9])
    with pytest.raises(UsageError, match=r"\(new: d.h5\): use --mode append"):
        convert(folder, out)
    write_rows(folder / "b.h5", [9])
    (folder / "a.h5").unlink()
    with pytest.raises(UsageError, match=r"new: d.h5; changed: b.h5; gone: a.h5\): use --mode sync"):
        convert(folder, out)
    with pytest.raises(UsageError, match=r"changed \(b.h5\): use --mode sync"):
        convert(folder, out, mode="append")
    convert(folder / "absent", out, mode="ignore")
    assert snapshot(out) == before


@pytest.mark.parametrize("mode", ["append", "sync", "overwrite", "ignore"])
def test_every_mode_creates_a_missing_dataset(folder, out, mode):
    convert(folder, out, mode=mode)
    assert_tidy(out, range(9))


def test_files_that_join_inherit_the_settings_and_the_packing(folder, out):
    convert(folder, out, exclude="x", format="parquet", shard_size=A_FILE)
    write_rows(folder / "d.h5", [9])
    write_rows(folder / "e.h5", [10])
    assert convert(folder, out, mode="append").schema.names == ["n", "_source"]
    assert_tidy(out, range(11))
    assert len(part_names(out)) == 5


def test_syncing_a_file_within_a_large_part_leaves_one_part(tmp_path, out):
    for index in range(5):
        write_rows(tmp_path / "in" / f"{index}.h5", range(10_000))
    convert(tmp_path / "in", out, workers=1)
    before = part_names(out)
    write_rows(tmp_path / "in" / "0.h5", range(10_001))
    convert(tmp_path / "in", out, mode="sync")
    assert part_names(out)[1:] == before[1:]


@pytest.mark.parametrize("mode", ["sync", "overwrite"])
def test_an_input_that_matches_nothing_costs_no_rows(folder, out, tmp_path, mode):
    convert(folder, out)
    (tmp_path / "unmounted").mkdir()
    with pytest.raises(UsageError, match="unmounted matches no file"):
        convert([folder / "a.h5", tmp_path / "unmounted"], out, mode=mode)
    assert_tidy(out, range(9))


def test_append_gives_another_file_of_the_same_name_its_own(folder, out, tmp_path):
    convert(folder, out)
    write_rows(tmp_path / "other" / "a.h5", [50])
    assert convert(tmp_path / "other", out, mode="append").sources[-1] == "other/a.h5"
    assert run(make_spec("convert", [folder, tmp_path / "other"], out, mode="sync")).state == "unchanged"
    assert verify(out) == []


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("mode", ["append", "sync"])
def test_the_schema_widens_for_files_that_join(tmp_path, out, mode, format):
    write_h5(tmp_path / "in/a.h5", {"n": np.int16([1, 2]), "x": np.ones((2, 2, 3), "f4")})
    convert(tmp_path / "in", out, format=format, rows="slices")
    write_h5(tmp_path / "in/b.h5", {"n": [1 << 40], "x": np.zeros((1, 4, 3), "f4"), "y": [0.5]})
    dataset = convert(tmp_path / "in", out, mode=mode)
    assert_tidy(out, [1, 2, 1 << 40])
    assert dataset.schema.field("n").type == pa.int64()
    assert [x.shape for x in dataset["x"]] == [(2, 3), (2, 3), (4, 3)]
    assert dataset.to_arrow()["y"].to_pylist() == [None, None, 0.5]
    assert verify(out) == []


def test_a_file_that_fits_no_wider_schema_fails_by_name(folder, out):
    convert(folder, out)
    write_h5(folder / "d.h5", {"n": [b"text"], "x": np.zeros((1, 64), "f4")})
    with pytest.raises(JobError, match=r"d\.h5"):
        convert(folder, out, mode="append")
    assert numbers(out) == list(range(9))


def test_a_dataset_can_lose_all_its_rows_and_gain_more(folder, out):
    convert(folder, out)
    for name in "abc":
        write_rows(folder / f"{name}.h5", [])
    assert convert(folder, out, mode="sync").sources == ["a.h5", "b.h5", "c.h5"]
    assert_tidy(out, [])
    write_rows(folder / "b.h5", [4])
    convert(folder, out, mode="sync")
    assert_tidy(out, [4])


def test_a_dataset_and_its_inputs_can_move(folder, tmp_path):
    convert(folder, tmp_path / "first")
    out, moved = (tmp_path / "first").rename(tmp_path / "second"), folder.rename(tmp_path / "moved")
    assert run(make_spec("convert", moved, out)).state == "unchanged"
    write_rows(moved / "b.h5", [40])
    convert(moved, out, mode="sync")
    assert_tidy(out, [0, 1, 2, 40, 6, 7, 8])
    assert not (tmp_path / "first").exists()
    assert verify(out) == []


def test_an_unfinished_job_can_move(folder, tmp_path):
    (folder / "d.h5").write_bytes(b"bad")
    with pytest.raises(JobError):
        convert(folder, tmp_path / "first")
    out = (tmp_path / "first").rename(tmp_path / "second")
    convert(folder, out, performed := [], on_error="skip")
    assert_tidy(out, range(9))
    assert converted(performed) == []


@pytest.mark.parametrize("inside", [".", "sub/out"])
def test_an_input_folder_does_not_feed_on_its_output(tmp_path, inside):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "a.parquet")
    for mode in ("create", "create", "append", "sync", "overwrite"):
        assert convert(tmp_path, tmp_path / inside, format="parquet", mode=mode).sources == ["a.parquet"]


@pytest.mark.parametrize("stranger", ["data", "data/mine.arrow", "data/raw/mine.h5"])
def test_a_data_folder_of_the_users_is_refused(folder, place, stranger):
    open_store(place).write(stranger, b"precious")
    with pytest.raises(UsageError, match=f"{stranger} is no part of a dataset"):
        convert(folder, place, mode="overwrite")
    assert [entry.key for entry in snapshot(place)] == [stranger]


def test_only_files_that_we_wrote_are_deleted(folder, out):
    convert(folder, out)
    names = ["README", "data/part-00000001-mine.arrow", "__shardmill__/manifests/00000009.json.bak"]
    for name in names:
        (out / name).write_text("precious")
    convert(folder / "a.h5", out, mode="overwrite")
    assert numbers(out) == [0, 1, 2]
    assert [(out / name).read_text() for name in names] == ["precious"] * 3


@pytest.mark.parametrize("path", ["../in/a.h5", "data/part-/../../../in/a.h5", "README"])
def test_a_manifest_that_names_another_file_is_damaged(folder, out, path):
    convert(folder, out)
    (manifest,) = (out / "__shardmill__/manifests").iterdir()
    record = json.loads(manifest.read_text())
    record["parts"][0]["path"] = path
    manifest.write_text(json.dumps(record))
    with pytest.raises(JobError, match="is damaged"):
        convert(folder, out, mode="overwrite")
    with pytest.raises(StorageError, match="is damaged"):
        sm.open(out)


def test_a_dataset_that_lost_its_parts_is_not_called_finished(folder, out):
    convert(folder, out)
    shutil.rmtree(out / "data")
    with pytest.raises(JobError, match=r"has lost data/part-.*--mode overwrite"):
        convert(folder, out)
    convert(folder, out, mode="overwrite")
    assert_tidy(out, range(9))


def test_overwrite_mends_a_dataset_whose_catalog_is_damaged(folder, out):
    convert(folder, out)
    next(out.glob("__shardmill__/catalogs/*")).write_text("{")
    convert(folder, out, mode="overwrite")
    assert verify(out) == []


def test_discarding_a_run_spares_a_write_that_is_under_way(folder, out):
    def batches():
        yield from ({"n": [number]} for number in range(3))
        RunState(make_spec("convert", folder, out)).discard()

    sm.write(batches(), out, batched=True, shard_size=1)
    assert_tidy(out, range(3))


def test_a_refused_run_can_be_discarded_without_harm_to_others(folder, out):
    def refused():
        job = RunState(make_spec("convert", folder, out, mode="overwrite", shard_size=A_FILE))
        run(job.spec)
        job.discard()

    (folder / "d.h5").write_bytes(b"bad")
    refused()
    assert not out.exists()
    with pytest.raises(JobError):
        convert(folder, out, shard_size=A_FILE)
    refused()
    convert(folder, out, performed := [], on_error="skip")
    assert converted(performed) == []
    refused()
    assert len(catalog(out).parts) == 3
