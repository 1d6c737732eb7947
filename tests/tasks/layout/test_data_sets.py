"""Miniatures of well-known data sets give the rows that their users want."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardmill.storage.errors import UsageError
from support import convert, inspect, write_h5

rng = np.random.default_rng(0)


def noise(*shape, dtype="f4"):
    return (rng.random(shape) * 100).astype(dtype)


def columns(ds):
    return [name for name in ds.schema.names if name != "_source"]


def test_radioml_gives_frames(tmp_path, out):
    data = {"X": noise(30, 64, 2), "Y": noise(30, 24, dtype="i8"), "Z": noise(30, 1, dtype="i8")}
    ds = convert(write_h5(tmp_path / "gold.h5", data), out)
    assert len(ds) == 30
    for name, values in data.items():
        assert_array_equal(ds[name], values, strict=True)


def test_fastmri_gives_slices_with_the_mask_at_hand(tmp_path, out):
    scans = [noise(5, 3, 8, 6, dtype="c8"), noise(7, 3, 8, 10, dtype="c8")]
    write_h5(
        tmp_path / "in/a.h5", {"kspace": scans[0], "header": "<x>" * 500, "mask": noise(6)}, {"max": 0.5}
    )
    write_h5(tmp_path / "in/b.h5", {"kspace": scans[1], "header": "<y>"}, {"max": 0.25})
    ds = convert(tmp_path / "in", out, attach=["mask", "@max"])
    assert columns(ds) == ["kspace", "mask", "@max"]
    assert_array_equal(ds[6]["kspace"], scans[1][1], strict=True)
    assert (ds[0]["mask"].shape, ds[6]["mask"]) == ((6,), None)
    assert ds["@max"].tolist() == [0.5] * 5 + [0.25] * 7
    assert ds.constants("b.h5") == {"header": "<y>", "@max": 0.25}


def test_aloha_gives_steps_that_know_their_episode(tmp_path, out):
    for episode, steps in ((2, 6), (10, 9)):
        cameras = {f"observations/images/cam{n}": noise(steps, 400, dtype="u1") for n in range(2)}
        data = {"action": noise(steps, 14), "compress_len": noise(2, steps), **cameras}
        write_h5(tmp_path / f"in/episode_{episode}.hdf5", data)
    ds = convert(tmp_path / "in", out)
    assert columns(ds) == ["action", "observations/images/cam0", "observations/images/cam1"]
    assert ds["_source"].tolist() == ["episode_2.hdf5"] * 6 + ["episode_10.hdf5"] * 9
    assert ds.constants("episode_10.hdf5")["compress_len"].shape == (2, 9)


@pytest.fixture
def robomimic(tmp_path):
    actions = {n: noise(20 + n, 7) for n in (0, 2, 10)}
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        for n, values in actions.items():
            file[f"data/demo_{n}/actions"], file[f"data/demo_{n}/obs/eef"] = values, values[:, :3]
            file[f"data/demo_{n}"].attrs["num_samples"] = len(values)
        file["data"].attrs["env_args"] = "{}"
        file["mask/train"] = [b"demo_0", b"demo_2"]
    return tmp_path / "demo.hdf5", list(actions.values())


def test_robomimic_gives_demos(robomimic, out):
    ds = convert(robomimic[0], out)
    assert columns(ds) == ["actions", "obs/eef", "@num_samples"]
    assert ds["_source"].tolist() == [f"demo.hdf5::data/demo_{n}" for n in (0, 2, 10)]
    assert_array_equal(ds[2]["actions"], robomimic[1][2], strict=True)
    assert ds.constants("demo.hdf5")["mask/train"].tolist() == ["demo_0", "demo_2"]


def test_robomimic_gives_steps_with_groups(robomimic, out):
    ds = convert(robomimic[0], out, groups="data/demo_*", attach=["@num_samples", "data@env_args"])
    assert_array_equal(ds["actions"], np.concatenate(robomimic[1]), strict=True)
    assert ds["@num_samples"].tolist() == [20] * 20 + [22] * 22 + [30] * 30
    assert set(ds["data@env_args"]) == {"{}"}
    assert ds.constants("demo.hdf5::data/demo_2") == {"@num_samples": 22}


def test_d4rl_gives_transitions_and_keeps_the_weights_once(tmp_path, out):
    steps = {"actions": noise(500, 3), "observations": noise(500, 11), "terminals": noise(500) > 90}
    weights = {f"metadata/policy/fc{n}/weight": noise(8, 11) for n in range(2)}
    ds = convert(write_h5(tmp_path / "hopper.hdf5", {**steps, **weights, "metadata/algorithm": "SAC"}), out)
    assert (len(ds), columns(ds)) == (500, list(steps))
    assert set(ds.constants("hopper.hdf5")) == {*weights, "metadata/algorithm"}


def test_the_well_gives_trajectories(tmp_path, out):
    fields = {"t0_fields/density": noise(2, 6, 8, 8), "t0_fields/pressure": noise(2, 6, 8, 8)}
    axes = {"dimensions/time": noise(6), "dimensions/x": noise(8), "dimensions/y": noise(8)}
    ds = convert(write_h5(tmp_path / "run.hdf5", fields | axes, {"tcool": 0.03}), out)
    assert (len(ds), columns(ds)) == (2, list(fields))
    assert set(ds.constants("run.hdf5")) == {*axes, "@tcool"}


def test_pdebench_gives_simulations_from_a_tensor(tmp_path, out):
    data = {"tensor": noise(6, 11, 32), "x-coordinate": noise(32), "t-coordinate": noise(12)}
    ds = convert(write_h5(tmp_path / "advection.hdf5", data), out)
    assert_array_equal(ds["tensor"], data["tensor"], strict=True)
    assert columns(ds) == ["tensor"]


def test_pdebench_gives_simulations_from_groups(tmp_path, out):
    runs = noise(3, 11, 8, 8, 2)
    data = {
        f"{n:04}/{name}": values
        for n in range(3)
        for name, values in (("data", runs[n]), ("grid/x", noise(8)))
    }
    ds = convert(write_h5(tmp_path / "diffusion.h5", data), out)
    assert_array_equal(ds["data"], runs, strict=True)
    assert ds["grid/x"].shape == (3, 8)


def test_stead_gives_traces_with_their_attributes_as_columns(tmp_path, out):
    traces = noise(70, 60, 3)
    with h5py.File(tmp_path / "chunk.hdf5", "w") as file:
        for n, trace in enumerate(traces):
            dataset = file.create_dataset(
                f"data/{chr(65 + n // 26)}{chr(65 + n % 26)}.TA_2006_EV", data=trace
            )
            dataset.attrs.update({"magnitude": n / 2, "p_arrival": 700.0 if n % 2 else "None"})
    ds = convert(tmp_path / "chunk.hdf5", out)
    assert columns(ds) == ["data", "@magnitude", "@p_arrival"]
    assert_array_equal(ds["data"], traces, strict=True)
    assert_array_equal(ds["@magnitude"], np.arange(70) / 2)
    assert ds.to_arrow()["@p_arrival"].to_pylist() == [None, 700.0] * 35


def test_modelnet_gives_shapes_though_two_axes_have_one_length(tmp_path, out):
    for n, count in enumerate((16, 16, 5)):
        data = {"data": noise(count, 16, 3), "label": noise(count, 1, dtype="u1")}
        write_h5(tmp_path / f"in/ply{n}.h5", data, compression="gzip")
    ds = convert(tmp_path / "in", out)
    assert (ds["data"].shape, ds["label"].shape) == ((37, 16, 3), (37, 1))


def test_atlas_gives_jets(tmp_path, out):
    jets, tracks = (
        np.zeros(50, [("pt", "f4"), ("eta", "f4")]),
        np.zeros((50, 40), [("d0", "f2"), ("valid", "?")]),
    )
    tracks["d0"] = noise(50, 40)
    ds = convert(write_h5(tmp_path / "jets.h5", {"jets": jets, "tracks": tracks}), out)
    assert_array_equal(ds[7]["tracks"]["d0"], tracks["d0"][7], strict=True)


def test_numbered_columns_stay_columns(tmp_path, out):
    ds = convert(write_h5(tmp_path / "tau.h5", {"Tau1": noise(50), "Tau2": noise(50)}), out)
    assert (len(ds), columns(ds)) == (50, ["Tau1", "Tau2"])


def test_gwosc_gives_files_with_whole_rows(tmp_path, out):
    for n in range(2):
        data = {
            "strain/Strain": noise(4096, dtype="f8"),
            "quality/DQmask": noise(8),
            "meta/GPSstart": 100 + n,
        }
        write_h5(tmp_path / f"in/H1-{n}.hdf5", data)
    ds = convert(tmp_path / "in", out, rows="whole")
    assert (ds["strain/Strain"].shape, ds["meta/GPSstart"].tolist()) == ((2, 4096), [100, 101])


def test_ann_benchmarks_asks_which_table(tmp_path, out):
    data = {"train": noise(1000, 8), "test": noise(10, 8), "neighbors": noise(10, 5, dtype="i4")}
    path = write_h5(tmp_path / "sift.hdf5", data)
    with pytest.raises(
        UsageError, match=r"(?s)two tables.*--include train:.*--include neighbors --include test:"
    ):
        inspect(path)
    assert len(convert(path, out, include=["neighbors", "test"])) == 10


def test_pcam_is_never_stacked_as_half_null_rows(tmp_path, out):
    write_h5(tmp_path / "in/train_x.h5", {"x": noise(20, 8, 8, 3, dtype="u1")})
    write_h5(tmp_path / "in/train_y.h5", {"y": noise(20, 1, 1, 1, dtype="u1")})
    with pytest.raises(UsageError, match=r"share no main dataset: train_x\.h5 has 'x'.* train_y\.h5 has 'y'"):
        convert(tmp_path / "in", out)
    assert len(convert(tmp_path / "in", out, rows="slices")) == 40


def test_nanopore_files_of_one_read_give_a_row_for_each(tmp_path, out):
    for number in (7, 12):
        with h5py.File(tmp_path / f"{number}.fast5", "w") as file:
            file.create_group("UniqueGlobalKey/channel_id").attrs["range"] = 1400.0
            file[f"Raw/Reads/Read_{number}/Signal"] = np.arange(100 * number, dtype="i2")
            file[f"Raw/Reads/Read_{number}"].attrs["read_number"] = number
    ds = convert(tmp_path / "*.fast5", out)
    assert ([len(signal) for signal in ds["Signal"]], ds["@read_number"].tolist()) == ([700, 1200], [7, 12])
