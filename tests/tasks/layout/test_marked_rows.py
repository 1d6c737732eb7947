"""Images, buckets, and lengths that agree by chance."""

import h5py
import numpy as np
import pytest
import xarray as xr
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from shardmill.arguments import make_spec
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.query import with_options
from support import convert, inspect, run, write_h5


def columns(plan):
    return {role.name for role in plan.roles if role.role == "column"}


def write_marked(path, shapes, attributes):
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "u1").attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("shape", "attributes", "rows"),
    [
        ((20, 30), {"CLASS": "IMAGE"}, 1),
        ((20, 30, 3), {"CLASS": "IMAGE"}, 1),
        ((3, 20, 30), {"CLASS": "IMAGE", "INTERLACE_MODE": "INTERLACE_PLANE"}, 1),
        ((7, 20, 30), {"CLASS": "IMAGE"}, 7),
        ((20, 30), {"interpretation": "image"}, 1),
        ((7, 20, 30), {"interpretation": "image"}, 7),
        ((20, 30), {"DIMENSION_LABELS": ["y", "x"]}, 1),
        ((20, 30), {"grid_mapping": "crs"}, 1),
    ],
)
def test_an_image_is_one_row_and_a_stack_of_them_is_cut(tmp_path, shape, attributes, rows):
    path = write_marked(tmp_path / "a.h5", {"picture": shape}, attributes)
    assert (inspect(path).rows, inspect(path, rows="slices").rows) == (rows, shape[0])


def test_many_images_are_a_row_each(tmp_path):
    shapes = {f"image{number}": (20, 30) for number in range(70)}
    assert inspect(write_marked(tmp_path / "a.h5", shapes, {"CLASS": "IMAGE"})).rows == 70


def test_maps_are_known_by_their_dimensions_or_their_place_in_a_grid(tmp_path):
    xr.Dataset({"rain": (("y", "x"), np.ones((20, 30)))}).to_netcdf(tmp_path / "a.nc")
    fields = {
        "HDFEOS/GRIDS/day/Data Fields/ozone": np.ones((20, 30)),
        "HDFEOS INFORMATION/StructMetadata.0": "",
    }
    grid = write_h5(tmp_path / "a.he5", fields)
    assert inspect(tmp_path / "a.nc").rows == inspect(grid).rows == 1


@pytest.mark.parametrize("sizes", [(4,), (4, 4, 4), (9, 9, 2)])
def test_buckets_are_stacked(tmp_path, out, sizes):
    traces = np.arange(sum(sizes) * 60.0).reshape(-1, 3, 20)
    buckets = {f"data/bucket{n}": each for n, each in enumerate(np.split(traces, np.cumsum(sizes)[:-1]))}
    ds = convert(write_h5(tmp_path / "a.h5", {"data_format/dimension_order": "CW", **buckets}), out)
    assert_array_equal(ds["data"], traces)


@pytest.mark.parametrize("steps", [(3,), (3, 3, 5), (5, 3, 3, 3)])
def test_a_matrix_that_is_as_long_as_the_steps_is_a_constant(tmp_path, steps):
    for number, count in enumerate(steps):
        data = {"K": np.eye(3), "image": np.ones((count, 16, 16)), "reward": np.ones(count)}
        write_h5(tmp_path / f"in/{number}.h5", data)
    plan = inspect(tmp_path / "in")
    assert (columns(plan), plan.rows, plan.failures) == ({"image", "reward"}, sum(steps), [])


def test_a_square_array_that_varies_with_the_steps_is_a_column(tmp_path):
    for count in (3, 5):
        write_h5(tmp_path / f"in/{count}.h5", {"xyz": np.ones((count, 3)), "image": np.ones((count, 16, 16))})
    assert columns(inspect(tmp_path / "in")) == {"image", "xyz"}


@pytest.mark.parametrize(
    "names", [("channels", "regions"), ("data", "roi"), ("acquisition/signal", "analysis/boxes")]
)
def test_two_of_one_thing_beside_two_of_another_share_no_rows(tmp_path, names):
    path = write_h5(tmp_path / "a.h5", {names[0]: np.ones((2, 500)), names[1]: np.ones((2, 4))})
    plan = inspect(path)
    assert columns(plan) == {names[0]}
    assert any(names[1] in note and "--rows slices" in note for note in plan.notes)
    assert columns(inspect(path, rows="slices")) == set(names)


def test_the_question_about_a_coordinate_offers_whole_files(tmp_path):
    with pytest.raises(UsageError, match="--rows whole"):
        inspect(write_h5(tmp_path / "a.h5", {"u": np.ones((8, 5, 8)), "x": np.ones(8)}))


@pytest.mark.parametrize(
    ("shapes", "option"),
    [
        ({"frames": (8, 9, 20), "stamps": (20,)}, "--axis -1"),
        ({f"demo_{n}/{name}": (5 + n, 3) for n in range(2) for name in "xy"}, "--groups 'demo_*'"),
    ],
)
def test_the_plan_names_the_other_likely_reading(tmp_path, shapes, option):
    assert option in " ".join(inspect(write_marked(tmp_path / "a.h5", shapes, {})).notes)


def test_a_dataset_that_release_0_1_began_is_read_without_these_rules(tmp_path, out):
    data = {"x": np.ones((3, 500)), "K": np.eye(3), "episode_ends": [1, 3], "offsets": [0, 1, 2, 2, 3]}
    write_h5(tmp_path / "in/a.h5", data)
    spec = make_spec("convert", tmp_path / "in", out)
    run(replace(spec, query=with_options(spec.query, revision=1)))
    write_h5(tmp_path / "in/b.h5", data)
    ds = convert(tmp_path / "in", out, mode="append")
    assert (len(ds), ds.columns, ds.sources) == (6, ["K", "x", "_source"], ["a.h5", "b.h5"])
