import csv
import datetime as dt
import gzip
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.outcomes import JobError
from shardmill.tasks.formats.text.csv_settings import CsvSettings
from shardmill.tasks.formats.text.dialect import sniff, sniff_plain
from shardmill.tasks.formats.text.quoting import CsvGrammar
from support import convert, inspect, verify
from support.contract import ReaderContract
from support.texts import columns_of, failure_of

CLEAN = "id,name,amount\n1,José,1234.5\n2,Li,-0.25\n3,Bo,7\n"
EXPECTED = {"id": [1, 2, 3], "name": ["José", "Li", "Bo"], "amount": [1234.5, -0.25, 7]}


class TestCsv(ReaderContract):
    reader, suffix, splits_files = "csv", ".csv", True

    def text(self, numbers, word="two\nlines"):
        return "n,word,last\n" + "".join(f'{n},"{word}",{n}\n' for n in numbers)

    def write(self, path, numbers):
        path.write_text(self.text(numbers))

    def write_wider(self, path, numbers):
        path.write_text(self.text(numbers).replace('",', '",0.'))

    def truncate(self, path):
        os.truncate(path, path.read_text().rindex("lines"))


class TestCompressedCsv(TestCsv):
    suffix, splits_files, truncate = ".csv.gz", False, ReaderContract.truncate

    def write(self, path, numbers):
        path.write_bytes(gzip.compress(self.text(numbers).encode()))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
        CLEAN + ",,\n,,\n",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("amount,", "amount"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        "Sales report\n" + CLEAN,
        "Sales report,,\n,,\n" + CLEAN,
        "Sales, by person\n\n" + CLEAN,
        "Sales\nExported 2024\n\n" + CLEAN.replace(",", ";"),
        "# made by a tool, version 2, today\n" + CLEAN,
        "# " + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Who,,\n" + CLEAN,
        "Who,,Money\n" + CLEAN,
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, text):
    assert columns_of(tmp_path, "a.csv", text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a\tb\n1,5\tx\n", "decimal=,", {"decimal": ","}, {"a": [1.5], "b": ["x"]}),
        ("a;b\n1,234;x\n", "thousands=,", {"thousands": ","}, {"a": [1234], "b": ["x"]}),
        ("a;b\n1.234;x\n12;y\n", "thousands=.", {"thousands": "."}, {"a": [1234, 12], "b": ["x", "y"]}),
        ("0,1\n.1,.9\n", "header=false", {"header": "no"}, {"column_1": [0, 0.1], "column_2": [1, 0.9]}),
        (
            ",2.5\n.1,.9\n",
            "header=false",
            {"header": "no"},
            {"column_1": [None, 0.1], "column_2": [2.5, 0.9]},
        ),
        ("a,\nx,1\n", "skip_rows=0", {"skip_rows": "0"}, {"a": ["x"], "column_2": [1]}),
        (
            "a,b\nx,1\n,\ny,2\n",
            "line 3 .*=keep",
            {"empty_rows": "keep"},
            {"a": ["x", "", "y"], "b": [1, None, 2]},
        ),
        ("a;b\r\nx;1\r\n;\r\ny;2", "line 3 .*=drop", {"empty_rows": "drop"}, {"a": ["x", "y"], "b": [1, 2]}),
        ("1,2\n3,4\n", "header=false", {"header": "no"}, {"column_1": [1, 3], "column_2": [2, 4]}),
        (
            "a,b\n1,2\n3\n4,5\n",
            "line 3 has 1 cell.*pad=true",
            {"pad": "true"},
            {"a": [1, 3, 4], "b": [2, None, 5]},
        ),
        ("a,b\n1,2\n# end\n", "comment=", {"comment": "#"}, {"a": [1], "b": [2]}),
        ('a,b\n"x \\"y\\" z",1\n', "line 2.*escape=", {"escape": "\\"}, {"a": ['x "y" z'], "b": [1]}),
        ('a\tb\n"Hi" she said\t1\n', "quote=", {"quote": ""}, {"a": ['"Hi" she said'], "b": [1]}),
        ("name\na;b\nc;d\ne;f\n", "delimiter=", {"delimiter": ","}, {"name": ["a;b", "c;d", "e;f"]}),
        ("a\né\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, {"a": ["é"]}),
        ("a,b\né,1\n".encode("utf-16"), "encoding=", {"encoding": "utf-16"}, {"a": ["é"], "b": [1]}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_reads_it(tmp_path, text, message, options, expected):
    failure_of(tmp_path, "a.csv", text, message)
    assert columns_of(tmp_path, "a.csv", text, reader_options=options) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("007 12", ["007", "12"]),
        ("0x1F 2", ["0x1F", "2"]),
        ("1.5 003.1", ["1.5", "003.1"]),
        ("+4915112345678 +1", ["+4915112345678", "+1"]),
        ("+5 -1 0", [5, -1, 0]),
        ("1 NA 3", [1, None, 3]),
        ("NA DE", ["NA", "DE"]),
        ("1 18446744073709551615", [1, 2**64 - 1]),
        ("-1 18446744073709551615", ["-1", "18446744073709551615"]),
        ("0.5 9007199254740993", ["0.5", "9007199254740993"]),
        ("0.5 1e300 100000000000000000000 -inf", [0.5, 1e300, 1e20, float("-inf")]),
        ("1e400 1", ["1e400", "1"]),
        ("TRUE false", [True, False]),
        ("true 1", ["true", "1"]),
        ("2024-01-02 2024-02-30", ["2024-01-02", "2024-02-30"]),
        (
            "2024-01-02 9999-01-01T00:00:00.5",
            [dt.datetime(2024, 1, 2), dt.datetime(9999, 1, 1, 0, 0, 0, 500000)],
        ),
        ("2024-01-02T03:00+02:00", [dt.datetime(2024, 1, 2, 1, tzinfo=dt.UTC)]),
        ("2024-01-02T03:00Z 2024-01-02T03:00", ["2024-01-02T03:00Z", "2024-01-02T03:00"]),
        ("12:30:00 01:02:03.5", [dt.time(12, 30), dt.time(1, 2, 3, 500000)]),
    ],
)
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file each"])
def test_a_column_gets_the_first_type_that_loses_nothing(tmp_path, out, cells, expected, apart):
    (tmp_path / "in").mkdir()
    for index, group in enumerate([[cell] for cell in cells.split()] if apart else [cells.split()]):
        (tmp_path / "in" / f"{index}.csv").write_text("v,k\n" + "".join(f"{cell},k\n" for cell in group))
    found = convert(tmp_path / "in", out, shard_size=1).to_arrow()["v"].to_pylist()
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))
    assert verify(out) == []


def test_a_late_change_of_type_reads_the_earlier_rows_again(tmp_path):
    rows = [(f"{n}.50", str(n), "") for n in range(5000)] + [("none given", "0.5", "2024-01-02")]
    text = "a,b,c\n" + "".join(",".join(row) + "\n" for row in rows)
    found = columns_of(tmp_path, "a.csv", text, shard_size=20_000)
    assert found["a"] == [row[0] for row in rows]
    assert found["b"] == [*range(5000), 0.5]
    assert found["c"] == [None] * 5000 + [dt.date(2024, 1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        ("<!DOCTYPE html>\n<p>\n", "web page"),
    ],
)
def test_a_failed_download_is_not_a_table_of_one_column(tmp_path, text, message):
    failure_of(tmp_path, "a.csv", text, message)


def test_appended_text_cannot_respell_stored_numbers(tmp_path, out):
    (tmp_path / "a.csv").write_text("v,k\n1.50,k\n")
    convert(tmp_path / "*.csv", out)
    (tmp_path / "b.csv").write_text("v,k\nnone,k\n")
    with pytest.raises(JobError, match=r"'v'.*--mode overwrite"):
        convert(tmp_path / "*.csv", out, mode="append")
    assert convert(tmp_path / "*.csv", out, mode="overwrite")["v"].tolist() == ["1.50", "none"]


def test_a_fault_in_a_later_shard_names_its_line(tmp_path):
    text = "a,b\n" + "1,2\n" * 5000 + "1,2,3\n" + "1,2\n" * 10
    failure_of(tmp_path, "a.csv", text, "line 5,002 has 3 cells", shard_size=4000)


def test_a_cut_inside_an_endless_quoted_value_is_noticed(tmp_path):
    text = "a,b\n" + "x,y\n" * 100 + 'x,"' + "p,q\n" * 200_000 + '"\n'
    failure_of(tmp_path, "a.csv", text, "split=false", shard_size=100_000)
    found = columns_of(tmp_path, "a.csv", text, shard_size=100_000, reader_options={"split": "false"})
    assert len(found["a"]) == 101


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("5.1,3.5,4.0,setosa\n4.9,3.0,1.4,setosa\n", ["column_1", "column_2", "column_3", "column_4"]),
        ("1.5,inf,0.3\n2,4,5\n", ["column_1", "column_2", "column_3"]),
        ("1.5,None,3.5\n2,4,5\n", ["column_1", "column_2", "column_3"]),
        ("0,1,2\n0.5,0.5,0.5\n", ["0", "1", "2"]),
        ("x\ty\nr1\t1\t2\n", ["", "x", "y"]),
        ("country,2020,2021\nPeru,1.5,2.5\n", ["country", "2020", "2021"]),
        (",0,1\n0,5,6\n", ["", "0", "1"]),
        ('"x","y"\n"r1",1,2\n"r2",3,4\n', ["", "x", "y"]),
        ("a,a,,b\n1,2,3,4\n", ["a", "a_2", "column_3", "b"]),
        ("a,b,,\nx,NA,NA,NA\ny,1,2,3\n", ["a", "b", "column_3", "column_4"]),
        ("#,Name\n1,Ivy\n", ["#", "Name"]),
        ("Who,,Money,\nid,name,in,out\n1,a,2,3\n", ["id", "name", "in", "out"]),
    ],
)
def test_headers(tmp_path, text, names):
    assert list(columns_of(tmp_path, "a.csv", text)) == names


def test_an_empty_row_among_numbers_is_a_missing_observation(tmp_path):
    text = "a,b\n,\n1.5,NA\n,\n"
    assert columns_of(tmp_path, "a.csv", text)["a"] == [None, 1.5, None]
    assert columns_of(tmp_path, "a.csv", text, reader_options={"empty_rows": "drop"})["a"] == [1.5]


def test_empty_rows_below_a_table_are_left_out_and_counted(tmp_path, out):
    (tmp_path / "a.csv").write_bytes(b"a,b,c\r\nx,1,\r\n,,\r\n\r\n,,\r\n")
    dataset = convert(tmp_path / "a.csv", out)
    assert (len(dataset), dataset.constants("a.csv")) == (1, {"@empty_rows": 2})


def test_an_unquoted_comma_in_every_row_does_not_shift_the_columns(tmp_path):
    failure_of(tmp_path, "a.csv", "id,text\n1,hello, world\n2,a, b\n", "line 2 has more cells.*quote")


def test_decimal_commas_show_that_a_point_groups_digits(tmp_path):
    assert columns_of(tmp_path, "a.csv", "a;b\n1.234;1,5\n") == {"a": [1234], "b": [1.5]}


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_what_numpy_saves_is_read(tmp_path, delimiter):
    for header, names in (("", ["column_1", "column_2"]), (f"x{delimiter}y", ["x", "y"])):
        np.savetxt(stream := io.StringIO(), [[0.5, 1], [-2, 3]], delimiter=delimiter, header=header)
        found = columns_of(tmp_path, "a.csv", stream.getvalue())
        assert found == dict(zip(names, [[0.5, -2], [1, 3]], strict=True))


CELLS = [
    "",
    "1",
    "-0",
    "007",
    "+1",
    " 2",
    "1.5",
    "1e3",
    "NA",
    "nan",
    "x",
    "TRUE",
    "tRue",
    "2024-01-02",
    '"a,\nb"',
    '"3"',
    "0x1",
]


@given(
    st.lists(st.sampled_from(CELLS), min_size=2, max_size=2),
    st.lists(st.sampled_from(CELLS), max_size=2),
    st.sampled_from(",;\t"),
)
def test_arrows_parser_and_pythons_agree(first, later, delimiter):
    rows = [["a", "b"], *[first] * 3, *([cell, first[1]] for cell in later)]
    with tempfile.TemporaryDirectory() as scratch:  # `columns_of` verifies, which reads through Python's.
        text = "".join(delimiter.join([*row, "k"]) + "\n" for row in rows)
        assert len(columns_of(Path(scratch), "a.csv", text)["k"]) == len(rows) - 1


@given(
    st.lists(st.sampled_from(["a", "b c", '"d"', "1", "", "#e", "inf"]), min_size=2, max_size=3),
    st.lists(st.lists(st.sampled_from([*CELLS, '"1,5"', "1 234.5"]), min_size=2, max_size=3), min_size=1),
    st.sampled_from(",\t|"),
)
def test_the_short_cut_for_plain_headers_finds_the_same_dialect(header, rows, delimiter):
    text = "".join(delimiter.join((row * 2)[: len(header)]) + "\n" for row in [header, *rows])
    if quick := sniff_plain(text.encode(), CsvSettings()):
        assert (quick, []) == sniff(text, CsvSettings(), delimiter)


def test_a_title_is_kept_as_a_constant(tmp_path, out):
    (tmp_path / "a.csv").write_text("Sales report\n\n" + CLEAN)
    assert convert(tmp_path / "a.csv", out).constants("a.csv") == {"@preamble": "Sales report"}


def test_the_plan_says_why_a_column_stays_text_and_options_read_it(tmp_path):
    text = "day,size,zip\n14/03/2024,1,12\n02/01/2024,?,13\n15/03/2024,3,14\n"
    (tmp_path / "a.csv").write_text(text)
    notes = " ".join(inspect(tmp_path / "a.csv").notes)
    assert "date_format=" in notes
    assert "'size' stays text: it holds '?'" in notes
    options = {"date_format": "%d/%m/%Y", "nulls": "?", "types": "zip:text"}
    found = columns_of(tmp_path, "a.csv", text, reader_options=options)
    assert (found["day"][1], found["size"], found["zip"][0]) == (dt.date(2024, 1, 2), [1, None, 3], "12")


def test_types_can_be_chosen(tmp_path, out):
    (tmp_path / "a.csv").write_text("a,b\n007,1.5\n")
    dataset = convert(tmp_path / "a.csv", out, reader_options={"types": "a:int16,*:float32"})
    assert dataset.schema.types[:2] == [pa.int16(), pa.float32()]


@given(st.lists(st.lists(st.text('a,"\n\r ', max_size=6), min_size=2, max_size=2), min_size=1), st.data())
def test_records_are_found_where_pythons_writer_put_them(rows, data):
    stream, ends = io.StringIO(newline=""), [0]
    for row in rows:
        csv.writer(stream, lineterminator="\n", quoting=data.draw(st.sampled_from([1, 2]))).writerow(row)
        ends.append(stream.tell())
    text, grammar = stream.getvalue().encode(), CsvGrammar(",", '"', "", spaced=False)
    cut = data.draw(st.integers(0, len(text)))
    assert grammar.is_regular(text)
    assert grammar.last_end(text[:cut])[0] == max(end for end in ends if end <= cut)
    assert grammar.last_end(b'5" nail,x\n' + text[:cut])[0] == 10 + max(end for end in ends if end <= cut)
    start = grammar.first_start(text[cut:])
    assert start is None or cut + start in ends
