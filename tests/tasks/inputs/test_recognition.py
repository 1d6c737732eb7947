import gzip
from typing import Literal

import numpy as np
import pytest

from shardmill.outcomes import JobError
from shardmill.storage.errors import UsageError
from shardmill.tasks.inputs.finding import find_inputs
from shardmill.tasks.inputs.recognition import likely_reader
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.readers.settings import Settings, parse_settings
from support import convert, write_h5


def choose(folder, names, reader=None):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("a,b\n1,2\n")
    choice = find_inputs([str(folder)], str(folder / "out"), ReadOptions(reader=reader))
    return choice.reader, *(" ".join(file.name for file in files) for files in choice[1:3])


@pytest.mark.parametrize(
    ("names", "reader", "expected"),
    [
        (
            "a.CSV b.tsv.gz README.md .DS_Store ._a.csv",
            None,
            ("csv", "a.CSV b.tsv.gz", "README.md .DS_Store ._a.csv"),
        ),
        ("a.h5 notes.txt plot.py md5sums.txt", None, ("hdf5", "a.h5", "md5sums.txt notes.txt plot.py")),
        ("a.txt LICENSE.txt README", None, ("text", "a.txt", "LICENSE.txt README")),
        ("changes.csv license_plates.csv", None, ("csv", "changes.csv license_plates.csv", "")),
        ("authors_1.txt notice-2.txt", None, ("text", "authors_1.txt notice-2.txt", "")),
        ("train.tfrecord-00000-of-00002", None, ("tfrecord", "train.tfrecord-00000-of-00002", "")),
        ("s/zarr.json s/x/zarr.json t/.zgroup", None, ("zarr", "s t", "")),
        ("a.csv _temporary/a.csv _SUCCESS", None, ("csv", "a.csv", "_SUCCESS _temporary/a.csv")),
        ("a.h5 b.csv", "csv", ("csv", "b.csv", "a.h5")),
        ("a.dat b.txt README", "csv", ("csv", "a.dat b.txt", "README")),
        ("a.h5 b.csv c", "binary", ("binary", "a.h5 b.csv c", "")),
    ],
)
def test_a_folder_gives_its_one_data_format(tmp_path, names, reader, expected):
    assert choose(tmp_path, names, reader) == expected


@pytest.mark.parametrize(
    ("names", "reader", "message"),
    [
        ("a.h5 b.csv", None, "hdf5: a.h5; csv: b.csv.*--reader hdf5 or --reader csv"),
        ("README.md a.xlsx", None, "holds no data file.*--reader"),
        ("t/a.parquet t/_delta_log/0.json", None, "is a Delta table.*that folder itself"),
        ("t/data/a.lance t/_deletions/a.arrow t/_versions/1.manifest", None, "is a Lance table"),
        ("a.parquet _delta_log/0.json", "parquet", "is a Delta table"),
        ("a.csv", "parquet", "holds no parquet file"),
        ("a.csv", "excel", "no reader 'excel': choose from hdf5, numpy"),
    ],
)
def test_a_folder_with_no_one_format_is_refused(tmp_path, names, reader, message):
    with pytest.raises(UsageError, match=message):
        choose(tmp_path, names, reader)


def test_a_damaged_file_among_signed_ones_of_its_extension_fails_by_name(tmp_path, out):
    write_h5(tmp_path / "in/a.dat", {"x": np.ones(3)})
    (tmp_path / "in/b.dat").write_bytes(b"junk")
    with pytest.raises(JobError, match=r"b\.dat"):
        convert(tmp_path / "in", out)


def test_a_file_named_outright_is_data_whatever_its_name(tmp_path, out):
    (tmp_path / "README.txt.gz").write_bytes(gzip.compress(b"one\n"))
    assert len(convert(tmp_path / "README.txt.gz", out)) == 1


def test_options_for_trees_are_refused_for_tables(tmp_path, out):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(UsageError, match="--groups is for trees"):
        convert(tmp_path / "a.csv", out, groups="*")


class Sample(Settings, frozen=True):
    flag: bool = False
    word: str = ""
    size: tuple[int, int] | None = None
    names: tuple[str, ...] = ()
    kinds: dict[str, str] | None = None
    mode: Literal["L", "RGB"] | None = None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("flag", "Yes", True),
        ("flag", "false", False),
        ("word", "no", "no"),
        ("word", "1", "1"),
        ("size", "224x200", (224, 200)),
        ("size", "[224, 200]", (224, 200)),
        ("names", "x, y", ("x", "y")),
        ("names", "-999", ("-999",)),
        ("names", "", ()),
        ("names", '["a,b"]', ("a,b",)),
        ("kinds", "a:b:text,c:int8", {"a:b": "text", "c": "int8"}),
    ],
)
def test_options_are_read_as_their_types(name, text, value):
    assert getattr(parse_settings(Sample, {name: text}, "sample"), name) == value


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("flag", "maybe", "true or false"),
        ("size", "224", "2 values with commas between, each a whole number"),
        ("mode", "rgb", "'L' or 'RGB'"),
        ("max-expansion", "0", "a whole number above 0"),
    ],
)
def test_a_wrong_option_says_what_it_takes(name, text, wanted):
    with pytest.raises(UsageError, match=f"cannot be '{text}': give {wanted}"):
        parse_settings(Sample, {name: text}, "sample")


def test_a_glob_in_a_folder_named_like_one_stays_in_that_folder(tmp_path, out, monkeypatch):
    for folder in ("run[1]", "run1"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(folder)
    monkeypatch.chdir(tmp_path / "run[1]")
    assert convert("*.txt", out)["text"].tolist() == ["run[1]"]


def test_text_that_outweighs_the_other_format_is_not_taken_for_notes(tmp_path):
    (tmp_path / "corpus.txt").write_text("a line\n" * 1000)
    with pytest.raises(UsageError, match="--reader text or --reader json"):
        choose(tmp_path, "meta.json")


def test_a_dataset_cannot_be_converted_onto_itself(tmp_path, out):
    convert(write_h5(tmp_path / "a.h5", {"x": np.ones(3)}), out)
    with pytest.raises(UsageError, match="both the input and the output"):
        convert(out, out, mode="overwrite")


@pytest.mark.parametrize("name", ["scan", "scan.raw"])
def test_an_unreadable_file_of_no_known_suffix_fails_by_name(tmp_path, out, name):
    write_h5(tmp_path / "in/a.h5", {"x": np.ones(3)})
    (tmp_path / "in/notes.raw").write_text("no data")
    (tmp_path / "in" / name).symlink_to(tmp_path / "absent disk")
    with pytest.raises(JobError, match=f"(?s)1 of 2 files.*{name}"):
        convert(tmp_path / "in", out)
    assert len(convert(tmp_path / "in", out, on_error="skip")) == 3


def test_the_reader_is_guessed_from_a_few_names(tmp_path):
    for day in range(30):
        (tmp_path / f"{day}/raw").mkdir(parents=True)
        (tmp_path / f"{day}/raw/a.csv.gz").touch()
    places = [str(tmp_path), "s3://lab/*.h5", "s3://lab/raw", "sqlite:///a.db"]
    assert list(map(likely_reader, places)) == ["csv", "hdf5", None, None]
