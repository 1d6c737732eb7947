"""The parts of a time, against pandas."""

import numpy as np
import pandas as pd
import pytest

import shardmill as sm
from shardmill.tasks.query.expressions.operations.times import PARTS
from support.frames import as_lists, rows_of


@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_each_part_is_that_of_pandas(tmp_path, unit):
    ticks = np.random.default_rng(0).integers(-(10**12) * 5, 10**12 * 5, 100)
    times = pd.Series([*ticks.astype("M8[ms]"), pd.NaT], dtype=f"M8[{unit}]")
    times.to_frame("t").to_parquet(tmp_path / "a.parquet")
    frame = sm.read(tmp_path / "a.parquet")
    for part in PARTS:
        expected = [*getattr(times[:-1].dt, part), None]
        assert as_lists(rows_of(frame.assign(part=getattr(frame.t.dt, part)), "part")) == expected
    assert rows_of(frame.filter("hour(t) == 3"), "t") == list(times[times.dt.hour == 3])


def test_a_number_has_no_hour(tmp_path):
    (tmp_path / "a.csv").write_text("t\n5\n")
    with pytest.raises(sm.UsageError, match="needs a date or time, not int64"):
        sm.read(tmp_path / "a.csv", set="h=t.hour()").head()
