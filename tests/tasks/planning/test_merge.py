"""Combine, compact and re-encode datasets."""

import numpy as np
import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.outcomes import JobError
from shardmill.storage.errors import UsageError
from support import cli, convert, merge, run, s3, verify, write_h5
from support.datasets import assert_tidy, catalog, converted, numbers, part_names, write_rows


@pytest.fixture
def three(folder, tmp_path):
    """A dataset for each file."""
    for name in "abc":
        convert(folder / f"{name}.h5", tmp_path / name)
    return [tmp_path / name for name in "abc"]


def test_datasets_are_combined_in_the_order_given(three, place):
    dataset = merge(three[::-1], place)
    assert_tidy(place, [6, 7, 8, 3, 4, 5, 0, 1, 2])
    assert [dataset.constants(source) for source in dataset.sources] == [{"@first": n} for n in (6, 3, 0)]
    assert (len(part_names(place)), verify(place)) == (1, [])
    assert run(make_spec("merge", three[::-1], place)).state == "unchanged"
    with pytest.raises(UsageError, match="already holds a dataset"):
        merge(three, place)


def test_the_command_merges(three, out):
    result = cli("merge", *three, "-o", out, "--format", "parquet")
    assert result.returncode == 0, result.stderr
    assert_tidy(out, range(9))


def test_a_merged_dataset_can_still_follow_its_files(three, folder, out):
    merge(three, out)
    write_rows(folder / "b.h5", [30])
    convert(folder, out, mode="sync")
    assert_tidy(out, [0, 1, 2, 30, 6, 7, 8])


def test_parts_that_need_no_change_are_copied_and_checked(three, out, tmp_path, monkeypatch):
    monkeypatch.delattr("shardmill.tasks.sinks.dataset.write_part")
    merge(three, out, shard_size=30_000)
    originals = [next((dataset / "data").iterdir()) for dataset in three]
    copies = [out / "data" / name for name in part_names(out)]
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in originals]
    originals[1].write_bytes(bytes(originals[1].stat().st_size))
    with pytest.raises(JobError, match="does not match its checksum"):
        merge(three, tmp_path / "again", shard_size=30_000)


def test_damage_in_a_part_is_not_rewritten_under_a_new_checksum(three, out):
    part = next((three[1] / "data").iterdir())
    part.write_bytes(part.read_bytes().replace(np.float32(4).tobytes(), np.float32(44).tobytes(), 1))
    with pytest.raises(JobError, match="does not match its checksum"):
        merge(three, out)


def test_a_dataset_is_split_and_compacted_in_place(tmp_path, out):
    convert(write_rows(tmp_path / "a.h5", range(1000)), out)
    with pytest.raises(UsageError, match="--mode overwrite"):
        merge(out, out)
    merge(out, out, mode="overwrite", shard_size=50_000)
    assert len(part_names(out)) == 6
    assert [bool(part.constants) for part in catalog(out).parts] == [True] + [False] * 5
    assert merge(out, out, mode="overwrite").constants("a.h5") == {"@first": 0}
    assert_tidy(out, range(1000))
    assert (len(part_names(out)), verify(out)) == (1, [])
    assert run(make_spec("merge", out, out, mode="overwrite")).state == "unchanged"


def test_compacting_in_place_leaves_full_parts_alone(folder, out):
    convert(folder, out, shard_size=40_000)
    before = part_names(out)
    merge(out, out, performed := [], mode="overwrite", shard_size=40_000)
    assert (converted(performed), part_names(out)) == ([], before)
    assert_tidy(out, range(9))


def test_every_encoding_leads_back_to_the_same_table(tmp_path, out):
    cube = np.random.default_rng(0).random((5, 2, 3), "f4")
    write_h5(tmp_path / "a.h5", {"n": np.arange(5), "cube": cube, "z": cube * 1j})
    original = convert(tmp_path / "a.h5", out, rows="slices").to_arrow()
    lists = merge(out, out, mode="overwrite", format="parquet", tensors="lists")
    assert lists.schema.field("cube").type == pa.list_(pa.list_(pa.float32(), 3), 2)
    assert_tidy(out, range(5))
    merge(out, out, mode="overwrite", compression="snappy", tensors="arrow")
    assert merge(out, out, mode="overwrite", format="arrow", compression="lz4").to_arrow().equals(original)
    assert verify(out) == []


def test_append_adds_each_dataset_once_and_keeps_the_parts(three, out):
    merge(three[:1], out)
    before = part_names(out)
    for _ in range(2):
        merge(three, out, mode="append")
        assert_tidy(out, range(9))
    assert part_names(out)[:1] == before
    with pytest.raises(UsageError, match="cannot sync"):
        merge(three, out, mode="sync")


def test_schemas_are_unified_or_the_conflict_is_named(three, tmp_path, out):
    convert(write_h5(tmp_path / "d.h5", {"n": np.int8([9]), "y": [0.5]}), tmp_path / "d", format="parquet")
    table = merge([three[2], tmp_path / "d"], out).to_arrow()
    assert_tidy(out, [6, 7, 8, 9])
    assert (table["y"].to_pylist(), table["x"].null_count) == ([None, None, None, 0.5], 1)
    convert(write_h5(tmp_path / "e.h5", {"n": [b"text"]}), tmp_path / "e")
    with pytest.raises((UsageError, JobError)) as caught:
        merge([three[0], tmp_path / "e"], tmp_path / "conflict", on_error="skip")
    assert all(str(name) in str(caught.value) for name in (three[0], tmp_path / "e"))


def test_files_of_one_name_are_named_from_a_folder_above(tmp_path, out):
    for day in (1, 2):
        write_rows(tmp_path / f"day{day}/scan.h5", [day])
        (tmp_path / f"day{day}/bad.h5").touch()
        convert(tmp_path / f"day{day}", tmp_path / f"out{day}", on_error="skip")
    dataset = merge([tmp_path / "out1", tmp_path / "out2"], out)
    assert dataset.to_arrow()["_source"].to_pylist() == dataset.sources == ["day1/scan.h5", "day2/scan.h5"]
    assert dataset.constants("day2/scan.h5") == {"@first": 2}
    assert [entry.file.name for entry in catalog(out).skipped] == ["day1/bad.h5", "day2/bad.h5"]
    assert verify(out) == []


def test_a_file_that_one_dataset_skipped_and_another_holds_is_not_skipped(folder, tmp_path, out):
    (folder / "d.h5").touch()
    convert(folder, tmp_path / "most", on_error="skip")
    convert(write_rows(folder / "d.h5", [9]), tmp_path / "rest")
    merge([tmp_path / "most", tmp_path / "rest"], out)
    assert (numbers(out), catalog(out).skipped) == (list(range(10)), [])


def test_rows_that_would_repeat_are_refused(three, folder, tmp_path, out):
    convert(tmp_path / "*/a.h5", tmp_path / "renamed")
    for datasets in ([three[0], three[0]], [three[0], tmp_path / "renamed"]):
        with pytest.raises(UsageError, match=r"a\.h5, whose rows would repeat"):
            merge(datasets, out)
    convert(write_rows(folder / "a.h5", [50]), tmp_path / "newer")
    with pytest.raises(UsageError, match="different versions"):
        merge([three[0], tmp_path / "newer"], out)
    with pytest.raises(UsageError, match="there is no dataset"):
        merge([three[0], folder], out)


def test_datasets_from_memory_merge_with_converted_ones(three, tmp_path, out):
    sm.write({"n": [20, 21]}, tmp_path / "w1")
    sm.write({"n": [22]}, tmp_path / "w2")
    merge([three[0], tmp_path / "w1"], out)
    for _ in range(2):
        dataset = merge(tmp_path / "w2", out, mode="append")
    assert_tidy(out, [0, 1, 2, 20, 21, 22])
    assert len(dataset.sources) == 3
    with pytest.raises(UsageError, match="not all read in one way"):
        convert(tmp_path / "in", out, mode="append")


def test_different_groups_of_one_file_merge(tmp_path, out):
    path = write_h5(tmp_path / "a.h5", {"train/n": [0, 1], "test/n": [2]})
    for name in ("train", "test"):
        convert(path, tmp_path / name, groups=name, rows="slices")
    dataset = merge([tmp_path / "train", tmp_path / "test"], out)
    assert list(dataset["_source"]) == ["a.h5::train", "a.h5::train", "a.h5::test"]
    assert_tidy(out, range(3))


def test_namesakes_from_a_disk_and_a_bucket_are_named_in_full(tmp_path, out, bucket):
    for place, first in (("here", 0), ("there", 2)):
        write_h5(tmp_path / place / "scan.h5", {"n": [first, first + 1]}, {"first": first})
    inputs = [str(tmp_path / "here"), s3.upload(tmp_path / "there", f"{bucket}/in")]
    for name, location in zip("ab", inputs, strict=True):
        convert(location, tmp_path / name)
    dataset = merge([tmp_path / "a", tmp_path / "b"], out)
    assert dataset.sources == [f"{location}/scan.h5" for location in inputs]
    assert [dataset.constants(source) for source in dataset.sources] == [{"@first": 0}, {"@first": 2}]
    assert verify(out) == []
    assert run(make_spec("convert", inputs, out, mode="sync")).state == "unchanged"
