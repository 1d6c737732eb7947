"""Headers, rows of units and local dates, and what appends and late cells do to a column's type."""

import datetime as dt
import random

import polars
import pytest

from shardmill import JobError
from shardmill.arguments import make_spec
from shardmill.outcomes import raise_if_failed
from shardmill.storage.errors import UsageError
from support import convert, run, verify
from support.texts import columns_of, failure_of


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("t,depth,v\nUTC,m,degree_C\n2024-01-31,5,1.5\n", {"t": "UTC", "depth": "m", "v": "degree_C"}),
        ("t;v\n[s];[m/s²]\n1;1,5\n", {"t": "[s]", "v": "[m/s²]"}),
        ("site,v,salt\n,µmol kg-1,PSS-78\nA,1.5,35\n", {"v": "µmol kg-1", "salt": "PSS-78"}),
        ("Run 7\n\nt,v,n\ns,kPa,1\n0,1.5,3\n", {"t": "s", "v": "kPa", "n": "1"}),
        ("site,v\n,-\nA,1.5\n", {"v": "-"}),
        ("v\nm\n1.5\n", {"v": "m"}),
    ],
)
def test_a_row_of_units_becomes_constants(tmp_path, out, text, units):
    (tmp_path / "a.csv").write_text(text)
    dataset = convert(tmp_path / "a.csv", out)
    assert dataset["v"].tolist() == [1.5]
    found = {name[:-6]: unit for name, unit in dataset.constants("a.csv").items() if name.endswith("@units")}
    assert found == units
    assert verify(out) == []


@pytest.mark.parametrize("first", ["Bo,missing", "Bo,?", "Bo,M", "Bo,NA", "Bo,", "1,m", "Bo,(none)"])
def test_a_first_row_with_a_gap_is_not_taken_for_units(tmp_path, first):
    assert len(columns_of(tmp_path, "a.csv", f"name,v\n{first}\nLi,2\nAl,3\n")["v"]) == 3


def test_files_in_other_units_are_a_question(tmp_path, out):
    (tmp_path / "a.csv").write_text("heat\ndegC\n1\n")
    (tmp_path / "b.csv").write_text("heat\n[degree_C]\n2\n")
    convert(tmp_path / "*.csv", out)
    (tmp_path / "c.csv").write_text("heat\nK\n3\n")
    for mode in ("append", "overwrite"):
        with pytest.raises(UsageError, match=r"'K' in c\.csv.*--align none"):
            convert(tmp_path / "*.csv", out, mode=mode)
    assert convert(tmp_path / "*.csv", out, mode="overwrite", align="none")["heat"].tolist() == [1, 2, 3]


def test_the_units_option_settles_it(tmp_path):
    assert columns_of(tmp_path, "a.csv", "v\nfurlongs\n2\n", reader_options={"units": "true"}) == {"v": [2]}
    assert columns_of(tmp_path, "a.csv", "v\nkg\n2\n", reader_options={"units": "false"}) == {
        "v": ["kg", "2"]
    }


@pytest.mark.parametrize("clock", ["", " %H:%M"])
@pytest.mark.parametrize(
    "pattern",
    ["%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%B %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y"],
)
def test_dates_of_one_clear_spelling_are_dates(tmp_path, pattern, clock):
    rng = random.Random(pattern)
    times = [dt.datetime(1990, 1, 31) + dt.timedelta(minutes=rng.randrange(1 << 24)) for _ in range(90)]
    text = "n,when\n0,NA\n" + "".join(f'1,"{time.strftime(pattern + clock)}"\n' for time in times)
    found = columns_of(tmp_path, "a.csv", text, shard_size=2000)["when"]
    assert found == [None, *(time if clock else time.date() for time in times)]


@pytest.mark.parametrize("shard_size", [500, 1 << 20])
@pytest.mark.parametrize(
    "cells",
    [
        ["01/02/2024", "03/04/2024"],
        ["31/01/2024", "01/31/2024"],
        ["31.01.2024"] * 99 + ["30.02.2024"],
        ["31.01.2024"] * 99 + ["2024-02-01"] * 99,
    ],
)
def test_ambiguous_mixed_or_impossible_dates_stay_text(tmp_path, cells, shard_size):
    assert columns_of(tmp_path, "a.csv", "\n".join(["day", *cells]), shard_size=shard_size) == {"day": cells}


def test_a_header_whose_words_recur_is_a_question(tmp_path):
    text = "good film,liked\ndull plot,disliked\nloved it,liked\n"
    failure_of(tmp_path, "a.csv", text, "'liked' is also a value.*header=")
    assert len(columns_of(tmp_path, "a.csv", text, reader_options={"header": "false"})["column_1"]) == 3
    assert columns_of(tmp_path, "a.csv", "kind,n\nkind,1\n") == {"kind": ["kind"], "n": [1]}


@pytest.mark.parametrize("texts", [("a,b\nc,d\n", "e,f\ng,h\n"), ("a,b\n1,2\n", "7.5,4\n5,6\n")])
def test_files_that_share_no_names_are_a_question(tmp_path, out, texts):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    with pytest.raises(UsageError, match=r"0.csv and 1.csv share no column names.*header="):
        convert(tmp_path / "*.csv", out)


def test_an_append_cannot_make_text_of_stored_nulls(tmp_path, out):
    (tmp_path / "a.csv").write_text("id,country,size\n1,NA,NA\n")
    convert(tmp_path / "*.csv", out)
    (tmp_path / "b.csv").write_text("id,country,size\n2,NA,5\n")
    assert convert(tmp_path / "*.csv", out, mode="append").to_arrow()["size"].to_pylist() == [None, 5]
    (tmp_path / "c.csv").write_text("id,country,size\n3,DE,6\n")
    with pytest.raises((UsageError, JobError), match=r"'country'.*--mode overwrite"):
        convert(tmp_path / "*.csv", out, mode="append")
    assert convert(tmp_path / "*.csv", out, mode="overwrite")["country"].tolist() == ["NA", "NA", "DE"]


@pytest.mark.parametrize("rows", [100, 5000])
def test_the_result_names_a_late_cell_that_made_a_column_text(tmp_path, out, rows):
    (tmp_path / "a.csv").write_text("a,b\n" + "1,1.5\n" * rows + "2,NA\n3,oops\n4,more\n")
    outcome = raise_if_failed(run(make_spec("convert", tmp_path / "a.csv", out, shard_size=8000)))
    assert any("'b' stays text: a.csv holds 'oops'" in note for note in outcome.plan.notes)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_blank_line_in_a_file_of_one_column_is_a_missing_value(tmp_path, out, end):
    values = [None if n % 7 in (0, 1) else n for n in range(400)]
    path = tmp_path / "a.csv"
    path.write_bytes(polars.DataFrame({"n": values}).write_csv(line_terminator=end).encode())
    assert convert(path, out, shard_size=100).to_arrow()["n"].to_pylist() == values
    verify(out, sources=True)
    dropped = convert(path, tmp_path / "dropped", reader_options={"empty_rows": "drop"})
    assert dropped["n"].tolist() == list(filter(None, values))


def test_doubled_carriage_returns_are_no_blank_lines(tmp_path, out):
    (tmp_path / "a.csv").write_bytes(b"n\r\r\n1\r\r\n2\r\r\n")
    assert convert(tmp_path / "a.csv", out)["n"].tolist() == [1, 2]
