"""Flat arrays with an index: ragged columns, and episodes."""

import h5py
import netCDF4
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardmill as sm
from shardmill.tasks.layout.conventions import ragged
from support import convert, inspect, verify, write_h5

COUNTS = np.array([2, 0, 5, 1, 3])
ENDS = np.cumsum(COUNTS)
STARTS = ENDS - COUNTS
FLAT = np.arange(110.0).reshape(11, 10)


def pieces(flat, counts=COUNTS):
    return [piece.tolist() for piece in np.split(flat, np.cumsum(counts)[:-1])]


def rows(column):
    return [row.tolist() for row in column]


def indexed(name, counts):
    ends = np.cumsum(counts)
    return {"offsets": np.append(0, ends), "hits_index": ends, "n_hits": counts, "hit_start": ends - counts}[
        name
    ]


@pytest.mark.parametrize("name", ["offsets", "hits_index", "n_hits", "hit_start"])
def test_rows_equal_numpy_s_split_whatever_the_shards(tmp_path, name):
    rng = np.random.default_rng(len(name))
    for case, (shape, dtype) in enumerate([((), "f4"), ((3,), "i2"), ((2, 2), "c8"), ((), "S3")]):
        counts = rng.integers(0, 40, 30) * rng.integers(0, 2, 30)
        flat = rng.integers(0, 99, (counts.sum(), *shape)).astype(dtype)
        data = {"hits": flat, name: indexed(name, counts).astype("u2"), "weight": np.arange(30, dtype="u1")}
        path, out = write_h5(tmp_path / f"{case}.h5", data, chunks=True), tmp_path / f"out{case}"
        ds = convert(path, out, shard_size=flat.nbytes // (case + 1))
        assert rows(ds["hits"]) == pieces(flat.astype(str) if dtype == "S3" else flat, counts)
        assert ds["weight"].tolist() == list(range(30))
        assert verify(out) == []


def test_long_rows_among_short_ones_are_read_in_smaller_batches(tmp_path, out, monkeypatch):
    monkeypatch.setattr(ragged, "_LARGEST_BATCH_BYTES", 1 << 20)
    counts = np.array([1] * 500 + [100_000] * 6)
    flat = np.arange(counts.sum(), dtype="f8")
    ds = convert(write_h5(tmp_path / "a.h5", {"x": flat, "lengths": counts}), out)
    assert [len(row) for row in ds["x"]] == counts.tolist()
    assert_array_equal(np.concatenate(list(ds["x"])), flat)


def table(**columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


@pytest.mark.parametrize(
    ("data", "column"),
    [
        ({"event/nparticles": COUNTS, "event/start": STARTS, "particle/p": FLAT}, "particle/p"),
        ({"events": table(first_hit=STARTS + 1, n_hits=COUNTS), "hits": FLAT}, "hits"),
        ({"e/flattened_data": FLAT, "e/cumulative_length": ENDS}, "e/flattened_data"),
        ({"events/start": STARTS, "events/count": COUNTS, "particles/p": FLAT}, "particles/p"),
        ({"values": FLAT, "offsets": STARTS}, "values"),
        ({"values": FLAT, "row_splits": np.append(0, ENDS)}, "values"),
    ],
)
def test_indexes_as_people_write_them(tmp_path, out, data, column):
    assert rows(convert(write_h5(tmp_path / "a.h5", data), out)[column]) == pieces(FLAT)


def test_events_in_a_matrix_with_named_columns(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["events"], file["particles"] = np.column_stack([COUNTS, STARTS]).astype("f8"), FLAT
        file["events"].attrs["properties"] = ["nparticles", "start"]
    assert rows(convert(tmp_path / "a.h5", out)["particles"]) == pieces(FLAT)


def test_a_flat_compound_becomes_a_struct_of_lists(tmp_path, out):
    hits = table(x=FLAT[:, 0], y=FLAT[:, 1])
    ds = convert(write_h5(tmp_path / "a.h5", {"hits": hits, "hit_counts": COUNTS}), out)
    assert [row["y"] for row in ds.to_arrow()["hits"].to_pylist()] == pieces(FLAT[:, 1])


@pytest.mark.parametrize(
    "beside",
    [
        {"class_counts": COUNTS},
        {"counts": COUNTS, "bin_edges": np.arange(6.0)},
        {"split_offsets": np.append(0, ENDS)},
        {"offsets": np.append(0, ENDS[::-1])},
        {"counts": COUNTS + 1},
        {"counts": COUNTS, "start": STARTS[::-1]},
        {"x_index": np.arange(1, 12)},
        {"length": [11]},
        {"start": [3, 5, 9]},
        {"subtask_ends": ENDS},
        {"episode_index": np.repeat([1, 2], [5, 6]), "success": [True, False]},
        {"event_index": np.repeat([1, 2], [5, 6]), "events": [0.5, 1.5]},
    ],
)
def test_what_only_resembles_an_index_divides_nothing(tmp_path, out, beside):
    wide = np.tile(FLAT, 20)
    ds = convert(write_h5(tmp_path / "a.h5", {"x": wide, **beside}), out)
    assert_array_equal(ds["x"], wide)
    assert set(ds.columns) == {"x", "_source", *(name for name in beside if len(beside[name]) == len(wide))}


def test_two_collections_with_the_same_total_keep_their_own_indexes(tmp_path, out):
    data = {"nJet": COUNTS, "Jet_pt": FLAT[:, 0], "nMuon": COUNTS[::-1], "Muon_pt": FLAT[:, 1]}
    ds = convert(write_h5(tmp_path / "a.h5", data), out)
    assert (rows(ds["Jet_pt"]), rows(ds["Muon_pt"])) == (pieces(FLAT[:, 0]), pieces(FLAT[:, 1], COUNTS[::-1]))


def test_an_index_that_does_not_fit_one_file_is_given_up_in_all(tmp_path, out):
    for name, last in (("a", 11), ("b", 12)):
        write_h5(tmp_path / f"in/{name}.h5", {"x": FLAT, "offsets": [0, 4, last]})
    ds = convert(tmp_path / "in", out)
    assert (len(ds), ds.constants("a.h5")["offsets"].tolist()) == (22, [0, 4, 11])


def test_an_empty_file_does_not_cost_the_others_their_ragged_column(tmp_path, out):
    write_h5(tmp_path / "in/a.h5", {"x": FLAT, "offsets": np.append(0, ENDS), "id": COUNTS})
    write_h5(tmp_path / "in/b.h5", {"x": FLAT[:0], "offsets": [0], "id": COUNTS[:0]})
    assert rows(convert(tmp_path / "in", out)["x"]) == pieces(FLAT)


def test_nwb_tables_with_single_and_double_indexes(tmp_path, out):
    with h5py.File(tmp_path / "a.nwb", "w") as file:
        units, trials = file.create_group("units"), file.create_group("trials")
        units.attrs["colnames"], trials.attrs["colnames"] = ["spike_times", "waveforms"], ["start"]
        units["id"], units["spike_times"], units["waveforms"] = [7, 8], FLAT[:5, 0], FLAT
        trials["id"], trials["start"] = [0, 1], [0.5, 1.5]
        file.attrs["nwb_version"], file["general/keywords"] = "2.6.0", ["mouse", "cortex"]
        for name, ends in {"spike_times": [2, 5], "waveforms": ENDS, "waveforms_index": [2, 5]}.items():
            units[f"{name}_index"] = np.uint8(ends)
            units[f"{name}_index"].attrs["neurodata_type"] = "VectorIndex"
    ds = convert(tmp_path / "a.nwb", out)
    assert ds.columns == ["units/id", "units/spike_times", "units/waveforms", "_source"]
    assert rows(ds["units/spike_times"]) == [[0, 10], [20, 30, 40]]
    spikes = ds.to_arrow()["units/waveforms"][1].as_py()
    assert [spike["shape"] for spike in spikes] == [[5, 10], [1, 10], [3, 10]]
    assert spikes[1]["data"] == FLAT[7].tolist()


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_cf_profiles_are_rows_and_keep_their_decoding(tmp_path, out, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        file.createDimension("profile", 5), file.createDimension("obs", 11)
        sizes = file.createVariable("rowSize", "i4", ["profile"])
        sizes.sample_dimension, sizes[:] = "obs", COUNTS
        file.createVariable("lat", "f4", ["profile"])[:] = STARTS
        temperature = file.createVariable("t", "i2", ["obs"], fill_value=-1)
        temperature.scale_factor = 0.5
        temperature[:] = np.ma.masked_equal(FLAT[:, 0], 30)
        expected = temperature[:].filled(np.nan)
    ds = convert(tmp_path / "a.nc", out, shard_size=50)
    np.testing.assert_equal(rows(ds["t"]), pieces(expected))
    assert ds["lat"].tolist() == STARTS.tolist()


@pytest.mark.parametrize("shard_size", [200, 10_000])
@pytest.mark.parametrize(
    "index",
    [{"meta/episode_ends": ENDS}, {"episode_starts": STARTS}, {"ep_len": COUNTS, "ep_offset": STARTS}],
)
def test_each_episode_is_a_source(tmp_path, out, index, shard_size):
    path = write_h5(tmp_path / "a.h5", {"data/action": FLAT, **index}, {"robot": "arm"})
    ds = convert(path, out, shard_size=shard_size)
    assert_array_equal(ds["data/action"], FLAT)
    assert ds["_source"].tolist() == [f"a.h5::episode_{n}" for n in np.repeat(range(5), COUNTS)]
    assert ds.windows(3)[:]["data/action"][:, 0, 0].tolist() == [20, 30, 40, 80]
    assert set(ds.constants("a.h5")) == {"@robot", *index}


def test_episodes_of_groups_and_the_readings_without_them(tmp_path, out):
    data = {f"{side}/{name}": v for side in "ab" for name, v in {"x": FLAT, "episode_ends": [4, 11]}.items()}
    path = write_h5(tmp_path / "f.h5", data)
    assert convert(path, out, groups="*")[21]["_source"] == "f.h5::b/episode_1"
    assert sm.open(out).sources[:3] == ["f.h5::a", "f.h5::a/episode_0", "f.h5::a/episode_1"]
    assert inspect(path, rows="whole").rows == 1
    assert convert(path, tmp_path / "raw", groups="*", raw=True).sources == ["f.h5::a", "f.h5::b"]


def test_ragged_profiles_are_aligned_between_files(tmp_path, out):
    for name, bands, year in [("a", [1, 2], 2000), ("b", [2, 1], 2001)]:
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w") as file:
            for dimension, size in {"profile": 5, "obs": 11, "band": 2}.items():
                file.createDimension(dimension, size)
            sizes = file.createVariable("rowSize", "i4", ["profile"])
            sizes.sample_dimension, sizes[:] = "obs", COUNTS
            file.createVariable("band", "i4", ["band"])[:] = bands
            file.createVariable("obs", "i4", ["obs"])[:] = np.arange(11) * (1 if name == "a" else -1)
            file.createVariable("light", "f4", ["obs", "band"])[:] = np.tile(bands, (11, 1))
            time = file.createVariable("time", "f8", ["obs"])
            time.units, time.calendar, time[:] = f"days since {year}-01-01", "noleap", 1
    ds = convert([tmp_path / "a.nc", tmp_path / "b.nc"], out)
    assert ds[0]["light"].tolist() == ds[5]["light"].tolist() == [[1, 2]] * 2
    assert (ds[5]["time"].tolist(), ds[5]["obs"].tolist()) == ([366, 366], [0, -1])


def test_the_plan_says_when_episode_ends_do_not_fit(tmp_path):
    plan = inspect(write_h5(tmp_path / "a.h5", {"x": FLAT, "episode_ends": [4, 10]}))
    assert "episode_ends: not used, as its last entry is no array's length." in plan.notes


def test_offsets_as_long_as_the_other_columns_may_end_in_an_empty_row(tmp_path, out):
    ds = convert(write_h5(tmp_path / "a.h5", {"x": FLAT, "offsets": [0, 4, 11], "id": [7, 8, 9]}), out)
    assert [len(row) for row in ds["x"]] == [4, 7, 0]


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("hits", [0, 1, 5])
@pytest.mark.parametrize("index", ["n_hits", "hit_offsets"])
def test_a_file_of_one_row_is_ragged_if_the_others_are(tmp_path, out, index, hits, is_appended):
    def write(name, counts):
        values = counts if index == "n_hits" else np.cumsum([0, *counts])
        flat = np.arange(sum(counts), dtype="f8")
        write_h5(tmp_path / "in" / name, {"hits": flat, "charge": -flat, index: values})

    write("a.h5", [3, 0, 40])
    if is_appended:
        convert(tmp_path / "in", out)
    write("b.h5", [hits])
    ds = convert(tmp_path / "in", out, mode="append" if is_appended else "create")
    assert [len(row) for row in ds["hits"]] == [3, 0, 40, hits]
    assert ds[3]["charge"].tolist() == [-float(n) for n in range(hits)]
    assert ds[index].tolist() == ([3, 0, 40, hits] if index == "n_hits" else [0, 3, 3, 0])


def test_a_lone_count_in_every_file_is_no_index(tmp_path, out):
    assert len(convert(write_h5(tmp_path / "a.h5", {"hits": np.ones(50), "n_hits": [50]}), out)) == 50


def test_counts_whose_sum_overflows_are_no_index(tmp_path, out):
    path = write_h5(tmp_path / "a.h5", {"hits": np.ones((4, 99)), "n_hits": [2**62] * 4 + [2, 2]})
    assert convert(path, out)["hits"].shape == (4, 99)
