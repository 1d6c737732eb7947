"""An append to an export knows its earlier inputs again."""

import shutil

import numpy as np
import pytest

from shardmill import UsageError
from support import export, write_h5


def test_a_large_input_that_has_moved_is_not_exported_twice(tmp_path):
    def append(folder):
        export(tmp_path / folder, tmp_path / "out", to="hdf5", mode="append")
        return sorted((tmp_path / "out").glob("*.h5"))

    write_h5(tmp_path / "in/a.h5", {"n": np.arange(50_000)})
    written = append("in")
    assert written
    (tmp_path / "in").rename(tmp_path / "moved")
    assert append("moved") == written
    shutil.copytree(tmp_path / "moved", tmp_path / "copied", copy_function=shutil.copy)
    with pytest.raises(UsageError, match="seem to be copies"):
        append("copied")
