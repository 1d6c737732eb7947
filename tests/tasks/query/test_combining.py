"""Datasets as inputs, `concat` and `zip`."""

import os

import numpy as np
import pytest

import shardmill as sm
from support import convert, verify, write_h5, write_numbered
from support.frames import convert_frame, rows_of


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_a_dataset_is_an_input_that_keeps_its_sources_and_constants(tmp_path, out, form):
    first = convert(
        write_numbered(tmp_path / "in", [50, 0, 30]), tmp_path / "first", shard_size=900, format=form
    )
    frame = sm.read(tmp_path / "first")
    frame["i"] = frame.row_index()
    dataset = convert_frame(frame[frame.n % 10 == 0], out, shard_size=500)
    assert dataset["i"].tolist() == [0, 10, 20, 30, 40, 0, 10, 20]
    assert dataset["_source"].tolist() == ["f0.h5"] * 5 + ["f2.h5"] * 3
    assert dataset.sources == first.sources
    assert [dataset.constants(source) for source in dataset.sources] == [{"@index": n} for n in range(3)]
    assert verify(out) == []


def test_a_dataset_that_has_changed_is_followed_by_sync_and_never_appended_twice(tmp_path, out):
    inputs = write_numbered(tmp_path / "in", [2])
    convert(inputs, tmp_path / "first")
    assert convert(tmp_path / "first", out, exclude="x").schema.names == ["n", "_source"]
    write_h5(inputs / "f1.h5", {"n": [2], "x": np.ones((1, 8), "f4")})
    convert(inputs, tmp_path / "first", mode="append")
    with pytest.raises(sm.UsageError, match="have changed"):
        convert(tmp_path / "first", out, mode="append")
    assert convert(tmp_path / "first", out, mode="sync")["n"].tolist() == [0, 1, 2]


def test_datasets_that_share_source_names_are_told_apart_only_by_concat(tmp_path, out):
    for name, first in (("a", 0), ("b", 2)):
        convert(write_numbered(tmp_path / f"in-{name}", [2], first=first), tmp_path / name)
    with pytest.raises(sm.UsageError, match=r"hold the source 'f0\.h5'"):
        convert([tmp_path / "a", tmp_path / "b"], out)
    dataset = convert_frame(sm.read(tmp_path / "a").concat(sm.read(tmp_path / "b")), out)
    assert (dataset["n"].tolist(), dataset.sources) == ([0, 1, 2, 3], ["f0.h5", "f0.h5#2"])
    assert verify(out) == []


def test_concat_joins_frames_of_other_formats_and_options(tmp_path, out):
    train, test = (sm.read(write_numbered(tmp_path / name, [2, 1])) for name in ("train", "test"))
    (tmp_path / "more.csv").write_text("number\n7\n")
    train["split"], test["split"] = "train", "test"
    frame = train.concat(test[test.n > 0]).concat(sm.read(tmp_path / "more.csv").rename({"number": "n"}))
    frame["twice"] = frame.n * 2
    dataset = convert_frame(frame, out)
    assert dataset["twice"].tolist() == rows_of(frame, "twice") == [0, 2, 4, 2, 4, 14]
    assert dataset["split"].tolist() == ["train"] * 3 + ["test"] * 2 + [None]
    assert dataset.sources == ["train/f0.h5", "train/f1.h5", "test/f0.h5", "test/f1.h5", "more.csv"]
    assert dataset.constants("test/f1.h5") == {"@index": 1}
    assert verify(out) == []

    write_h5(tmp_path / "test/f2.h5", {"n": [0, 9], "x": np.ones((2, 8), "f4")})
    assert convert_frame(frame, out, mode="append")["twice"].tolist() == [0, 2, 4, 2, 4, 14, 18]
    assert verify(out) == []
    with pytest.raises(sm.UsageError, match="only the same concat can extend it"):
        convert(tmp_path / "train", out, mode="append")


def test_concat_may_read_the_same_files_twice(tmp_path, out):
    frame = sm.read(write_numbered(tmp_path / "in", [2, 2]))
    dataset = convert_frame(frame[frame.n % 2 == 1].concat(frame[frame.n % 2 == 0]), out)
    assert dataset["n"].tolist() == [1, 3, 0, 2]
    assert dataset["_source"].tolist() == ["f0.h5", "f1.h5", "f0.h5#2", "f1.h5#2"]
    assert verify(out) == []


def two_frames(tmp_path, ours, theirs):
    first, second = (
        sm.read(write_numbered(tmp_path / name, counts)) for name, counts in (("a", ours), ("b", theirs))
    )
    return first, second.rename({"n": "m", "x": "y"})


@pytest.mark.parametrize("seed", range(6))
def test_zip_pairs_rows_wherever_the_files_and_shards_end(tmp_path, out, monkeypatch, seed):
    generator = np.random.default_rng(seed)
    monkeypatch.setattr("shardmill.tasks.query.combining.zip._SPLIT_BYTES", 300)
    edges = (np.sort(generator.integers(0, 61, generator.integers(4))) for _ in "ab")
    first, second = two_frames(tmp_path, *(np.diff([0, *each, 60]) for each in edges))
    dataset = convert_frame(first.zip(second), out, shard_size=int(generator.integers(300, 4000)))
    assert dataset["n"].tolist() == dataset["m"].tolist() == dataset["y"][:, 0].tolist() == list(range(60))
    assert all(source.startswith("a/") for source in dataset["_source"])
    assert dataset.constants("b/f0.h5") == {"@index": 0}
    assert verify(out) == []


def test_zip_counts_rows_that_metadata_does_not(tmp_path, out):
    (tmp_path / "labels.csv").write_text("label\na\nb\nc\n")
    images = sm.read(write_numbered(tmp_path / "in", [3, 3]), where="n % 2 == 1")
    frame = images.zip(sm.read(tmp_path / "labels.csv"))
    dataset = convert_frame(frame[frame.label != "b"], out)
    assert (dataset["n"].tolist(), dataset["label"].tolist()) == ([1, 5], ["a", "c"])
    assert verify(out) == []


def test_zip_keeps_a_column_that_first_appears_late_in_a_file(tmp_path, out):
    count = 150_000
    (tmp_path / "a.jsonl").write_text('{"label": 1, "unused": 2}\n' * (count - 1) + '{"late": 7}\n')
    numbers = sm.read(write_h5(tmp_path / "a.h5", {"n": np.arange(count)}))
    frame = numbers.zip(sm.read(tmp_path / "a.jsonl")).drop("unused").filter(f"n > {count - 3}")
    assert convert_frame(frame, out)["late"].tolist() == [None, 7]


def test_zip_refuses_unequal_lengths(tmp_path, out):
    first, second = two_frames(tmp_path, [3, 2], [4])
    with pytest.raises(sm.UsageError, match="the first has 5 rows and the second 4"):
        convert_frame(first.zip(second), out)


def test_zip_keeps_a_shared_column_once_if_it_is_equal_and_twice_with_a_suffix(tmp_path, out):
    first = sm.read(write_numbered(tmp_path / "in", [2, 1]))
    (tmp_path / "same.csv").write_text("n,label\n0.0,a\n1,b\n2,c\n")
    (tmp_path / "other.csv").write_text("n,label\n0,a\n1,b\n7,c\n")
    same, other = sm.read(tmp_path / "same.csv"), sm.read(tmp_path / "other.csv")
    assert convert_frame(first.zip(same), out).columns == ["n", "x", "label", "_source"]
    assert verify(out) == []
    assert first.zip(first).columns == ["n", "x"]
    with pytest.raises(sm.UsageError, match=r"'n', and a row of in/f1.h5 has 2 where its partner has 7"):
        convert_frame(first.zip(other)[["label"]], tmp_path / "wrong")
    assert rows_of(first.zip(other, suffix="_csv")[["n_csv"]], "n_csv") == [0, 1, 7]


def test_zip_never_skips_a_file_and_resumes_once_it_is_mended(tmp_path, out):
    first, second = two_frames(tmp_path, [2, 2, 2], [2, 2, 2])
    damaged = {path: path.read_bytes() for path in (tmp_path / "a/f0.h5", tmp_path / "b/f2.h5")}
    for path in damaged:
        path.write_bytes(b"damaged")
    with pytest.raises(sm.JobError, match=r"(?s)cannot be paired.*a/f0.h5"):
        convert_frame(first.zip(second), out, on_error="skip")
    for path, contents in damaged.items():
        path.write_bytes(contents)
    assert convert_frame(first.zip(second), out)["m"].tolist() == list(range(6))


def test_a_change_to_either_side_of_a_zip_is_noticed(tmp_path, out):
    first, second = two_frames(tmp_path, [2], [2])
    convert_frame(first.zip(second), out)
    write_numbered(tmp_path / "b", [2], first=5)
    os.utime(tmp_path / "b/f0.h5", (1, 1))
    assert any("b/f0.h5" in problem for problem in verify(out))
    with pytest.raises(sm.UsageError, match="use --mode overwrite"):
        convert_frame(first.zip(second), out, mode="sync")
    assert convert_frame(first.zip(second), out, mode="overwrite")["m"].tolist() == [5, 6]


def test_a_partner_that_changes_after_the_plan_fails_the_zip(tmp_path):
    partner = write_h5(tmp_path / "b.h5", {"m": np.arange(4)})
    batches = sm.read(write_h5(tmp_path / "a.h5", {"n": np.arange(4)})).zip(sm.read(partner)).batches(2)
    write_h5(partner, {"m": np.arange(4)[::-1], "more": np.zeros(4)})
    with pytest.raises(sm.ShardmillError, match=r"b\.h5.* changed"):
        list(batches)
