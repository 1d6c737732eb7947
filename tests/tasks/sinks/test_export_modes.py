"""An append to an export knows its earlier inputs again."""

import shutil

import numpy as np
import pytest

from shardmill import Job, UsageError
from support import export, write_h5, write_numbered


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


def test_resume_refuses_at_once_an_export_that_a_later_one_has_overtaken(tmp_path):
    folder, out = write_numbered(tmp_path / "in", [2, 2]), tmp_path / "out"
    (folder / "bad.h5").write_bytes(b"bad")
    export(folder, out, "hdf5", on_error="skip")
    job = Job(out)
    assert job.next_run()
    export(folder, out, "hdf5", on_error="skip", mode="overwrite", where="n > 0")
    with pytest.raises(UsageError, match="the later job"):
        job.resume()
