"""pandas and PyTables files give what pandas and PyTables read, and no pickle is ever run."""

import pickletools

import h5py
import numpy as np
import pandas as pd
import pytest
import tables
from numpy.testing import assert_array_equal

from shardmill.storage.errors import UsageError
from shardmill.tasks.layout.conventions.pickles import PickledCall, PickledName, read_plain
from support import convert, inspect

pytestmark = pytest.mark.filterwarnings("ignore:.*[Pp]ickle", "ignore::pandas.errors.PerformanceWarning")
FORMATS = pytest.mark.parametrize("form", ["fixed", "table"])


def frame(rows=50):
    numbers = np.arange(rows)
    times = pd.date_range("2020-01-01", periods=rows, freq="h")
    columns = {
        "z": numbers / 3,
        "count": numbers,
        "größe": numbers * 2.5,
        "small": numbers.astype("u1"),
        "odd": numbers % 2 == 1,
        "seen": times.where(numbers != 1),
        "local": times.tz_localize("Europe/Berlin"),
        "wait": pd.to_timedelta(numbers, "s"),
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(rows))


def assert_same(ds, expected):
    found = ds.to_arrow().drop_columns("_source").to_pandas()
    pd.testing.assert_frame_equal(found, expected.reset_index(), check_categorical=False)


@FORMATS
@pytest.mark.parametrize("shard_size", [None, 700])
def test_a_frame_has_its_own_columns_in_their_order(tmp_path, out, form, shard_size):
    frame().to_hdf(tmp_path / "a.h5", key="df", format=form)
    assert_same(convert(tmp_path / "a.h5", out, shard_size=shard_size), pd.read_hdf(tmp_path / "a.h5"))


@FORMATS
@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2021", periods=4, tz="UTC", name="when"),
        pd.Index(["a", "bb", "c", "d"], name="id"),
        pd.MultiIndex.from_product([[7, 3], ["p", "q"]], names=["run", "side"]),
    ],
)
def test_an_index_becomes_columns(tmp_path, out, form, index):
    frame(4).set_axis(index).to_hdf(tmp_path / "a.h5", key="df", format=form)
    assert_same(convert(tmp_path / "a.h5", out), pd.read_hdf(tmp_path / "a.h5"))


@FORMATS
def test_a_series_is_one_column(tmp_path, out, form):
    pd.Series([1.5, 2.5], name="level").to_hdf(tmp_path / "a.h5", key="s", format=form)
    assert_same(convert(tmp_path / "a.h5", out), pd.read_hdf(tmp_path / "a.h5"))


@FORMATS
def test_the_levels_of_column_names_are_joined(tmp_path, out, form):
    data = pd.DataFrame({("power", "active"): [1j, 2], ("power", "apparent"): [3j, 4]})
    data.to_hdf(tmp_path / "a.h5", key="df", format=form)
    assert_array_equal(convert(tmp_path / "a.h5", out)["power/apparent"], [3j, 4])


def test_a_table_keeps_text_nulls_and_categories(tmp_path, out):
    kinds, sizes = pd.Categorical(["u", None, "v"]), pd.Categorical([10, 30, 10])
    data = pd.DataFrame({"name": ["x", None, "é"], "kind": kinds, "size": sizes, "n": [1, 2, 3]})
    data.to_hdf(tmp_path / "a.h5", key="df", format="table", data_columns=["n"])
    ds = convert(tmp_path / "a.h5", out)
    expected = pd.read_hdf(tmp_path / "a.h5").replace({np.nan: None})
    assert_same(ds, expected.astype({"size": "i8", "kind": "category"}))
    assert not [name for name in ds.constants("a.h5") if "_i_" in name or "meta" in name]


@FORMATS
def test_columns_are_chosen_by_their_own_names(tmp_path, out, form):
    frame().to_hdf(tmp_path / "a.h5", key="df", format=form)
    assert convert(tmp_path / "a.h5", out, include=["z", "df/odd"]).schema.names == ["z", "odd", "_source"]


def test_files_with_other_keys_and_empty_frames_are_stacked(tmp_path, out):
    (tmp_path / "in").mkdir()
    for key, rows in (("feb", 3), ("jan", 4), ("mar", 0)):
        frame(rows)[["z", "count"]].to_hdf(tmp_path / f"in/{key}.h5", key=key)
    assert convert(tmp_path / "in", out)["count"].tolist() == [0, 1, 2, 0, 1, 2, 3]


@FORMATS
def test_numbered_frames_are_stacked(tmp_path, out, form):
    for day in (1, 2):
        frame(day + 2).to_hdf(tmp_path / "a.h5", key=f"day{day}", format=form)
    ds = convert(tmp_path / "a.h5", out)
    assert ds["_source"].tolist() == ["a.h5::day1"] * 3 + ["a.h5::day2"] * 4
    assert ds["count"].tolist() == [0, 1, 2, 0, 1, 2, 3]


def test_two_different_frames_are_asked_about(tmp_path, out):
    frame(50).to_hdf(tmp_path / "a.h5", key="events")
    pd.DataFrame(np.ones((20, 9))).to_hdf(tmp_path / "a.h5", key="runs")
    with pytest.raises(UsageError, match=r"(?s)--include events:.*--include runs:"):
        inspect(tmp_path / "a.h5")
    assert convert(tmp_path / "a.h5", out, include=["runs"])["8"].tolist() == [1] * 20


def test_pickled_columns_are_kept_as_bytes_and_the_plan_says_so(tmp_path, out):
    pd.DataFrame({"n": [1, 2], "thing": [{"a": 1}, "b"]}).to_hdf(tmp_path / "a.h5", key="df")
    assert any("pickle" in note and "thing" in note for note in inspect(tmp_path / "a.h5").notes)
    ds = convert(tmp_path / "a.h5", out)
    with h5py.File(tmp_path / "a.h5") as file:
        assert ds.constants("a.h5")["df/block1_values"][0] == file["df/block1_values"][0].tobytes()
    assert ds["n"].tolist() == [1, 2]


def test_a_pickle_in_place_of_the_names_is_never_run(tmp_path, out):
    frame(3).to_hdf(tmp_path / "a.h5", key="df", format="table")
    call = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["df"].attrs["values_cols"] = np.bytes_(call)
    ds = convert(tmp_path / "a.h5", out)
    assert (len(ds), ds.constants("a.h5")["df@values_cols"]) == (3, call)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_are_read_in_every_protocol(protocol):
    names = ["a", ("b", 2), None, True, 2.5]
    pickled = pickletools.pickle.dumps({"names": names, "again": names, "other": range(3)}, protocol)
    found = read_plain(pickled.decode(errors="surrogateescape"))
    assert found == {
        "names": names,
        "again": names,
        "other": PickledCall((0, 3, 1), PickledName("range" if protocol > 2 else "xrange")),
    }


def test_a_python_2_pickle_with_bytes_beyond_ascii_is_read():
    assert read_plain("(lp1\nS'a'\naS'\\x07\\xda'\na.") == ["a", "\x07\\xda"]


def test_pytables_gives_its_own_values_and_no_indexes(tmp_path, out):
    rows = np.array(
        [(1, True, [True, False]), (2, False, [False, True])], [("n", "u1"), ("ok", "?"), ("pair", "?", 2)]
    )
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_table("/", "events", rows).cols.n.create_index()
        for name, atom, words in (
            ("words", tables.VLUnicodeAtom(), ["é", "b"]),
            ("raw", tables.VLStringAtom(), [b"x", b"y"]),
        ):
            array = file.create_vlarray("/", name, atom)
            for word in words:
                array.append(word)
    ds = convert(tmp_path / "a.h5", out)
    for name in rows.dtype.names:
        assert_array_equal(ds["events"][name], rows[name], strict=True)
    assert (ds["words"].tolist(), ds["raw"].tolist(), ds.constants("a.h5")) == (["é", "b"], ["x", "y"], {})


def test_pytables_times_and_nested_bools_are_as_pytables_reads_them(tmp_path, out):
    inner = {"on": tables.BoolCol(pos=0), "span": tables.Time64Col(shape=2, pos=1)}
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        table = file.create_table("/", "log", {"day": tables.Time32Col(), "inner": inner})
        table.append([(1_600_000_000, (True, [1_600_000_000.25, -7.5])), (-5, (False, [0, 0.000001]))])
        expected = table.read()
    found = convert(tmp_path / "a.h5", out)["log"]
    assert_array_equal(found["day"], expected["day"].astype("M8[s]"), strict=True)
    assert_array_equal(found["inner"]["on"], expected["inner"]["on"], strict=True)
    microseconds = np.round(expected["inner"]["span"] * 1e6).astype("i8")
    assert_array_equal(found["inner"]["span"], microseconds.astype("M8[us]"), strict=True)


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize(
    "frequency", ["Y", "Y-JUN", "Q", "Q-FEB", "M", "W", "W-SAT", "W-MON", "2D", "h", "min", "ns"]
)
def test_periods_are_the_times_at_which_they_start(tmp_path, out, form, frequency):
    index = pd.period_range("1969-12-29", periods=4, freq=frequency)
    pd.DataFrame({"x": np.arange(4.0)}, index).to_hdf(tmp_path / "a.h5", key="df", format=form)
    assert_array_equal(convert(tmp_path / "a.h5", out)["index"], index.start_time)


def test_plain_columns_are_read_from_the_fixed_formats_pickle(tmp_path, out):
    texts = {
        "a": ["é", None, np.nan, "é"] * 90,
        "b": ["", pd.NA, *map(str, range(358))],
        "c": [True, None] * 180,
    }
    data = pd.DataFrame({"x": np.arange(360.0), **texts, "thing": [range(2)] * 360})
    data.to_hdf(tmp_path / "a.h5", key="df")
    data["a"].to_hdf(tmp_path / "b.h5", key="series")
    ds = convert(tmp_path / "a.h5", out, shard_size=9000)
    assert ds.schema.names == ["index", "x", "a", "b", "c", "_source"]
    for name in texts:
        assert ds[name].tolist() == [None if pd.isna(cell) else cell for cell in data[name]]
    assert convert(tmp_path / "b.h5", tmp_path / "series")["a"].tolist() == ds["a"].tolist()
