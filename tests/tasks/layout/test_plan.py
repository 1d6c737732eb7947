"""The full plan stays short enough to read, and its data leaves nothing out."""

import h5py
import numpy as np
import pandas as pd
import pytest

from shardmill.report.outcomes import full_plan
from support import inspect, write_h5


def lines(plan, role):
    return [" ".join(line.split()[1:]) for line in full_plan(plan) if line.startswith(f"  {role} ")]


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_bookkeeping_takes_one_line_for_each_reason(tmp_path):
    pd.DataFrame({"a": [1.5], "b": [2]}).to_hdf(tmp_path / "a.h5", key="df")
    plan = inspect(tmp_path / "a.h5")
    reasons = ["decoded into columns", "PyTables bookkeeping", "pandas bookkeeping"]
    assert [line.partition(" more ")[2] for line in lines(plan, "excluded")] == reasons
    assert {"df/block1_values", "df@nblocks"} <= {role.name for role in plan.roles}
    assert f"  --json lists all {len(plan.roles)} names." in full_plan(plan)


def test_the_same_attribute_of_many_datasets_takes_one_line(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "abcdefghijklmnop":
            file.create_dataset(name, data=np.arange(9)).attrs["long_name"] = name
        file.attrs["title"], file["a"].attrs["gain"] = "run", 2
    plan = inspect(tmp_path / "a.h5")
    assert len(lines(plan, "column")) == 16
    assert lines(plan, "constant") == ["@title text", "a@gain int64", "*@long_name (16) text"]


def test_every_dataset_that_was_excluded_by_choice_is_named(tmp_path):
    path = write_h5(tmp_path / "a.h5", {name: np.arange(9) for name in "abcdef"})
    assert [line[0] for line in lines(inspect(path, include=["a"]), "excluded")] == list("bcdef")


def test_a_file_with_no_data_is_not_said_to_be_a_row(tmp_path):
    assert inspect(write_h5(tmp_path / "a.h5", {})).sentence.startswith("There are no rows")


def test_a_few_like_groups_get_the_option_that_makes_them_units(tmp_path):
    lengths = {"cat": 20, "dog": 30, "emu": 40}
    path = write_h5(tmp_path / "a.h5", {f"kinds/{name}/x": np.arange(n) for name, n in lengths.items()})
    assert "--groups 'kinds/*' stacks their rows" in inspect(path).notes[0]
    plan = inspect(path, groups="kinds/*")
    assert (plan.rows, plan.notes) == (90, [])
