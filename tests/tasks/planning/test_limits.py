"""A small file that declares an endless output is refused before anything is written."""

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.storage.stores import open_store
from shardmill.tasks.planning import limits
from support import convert, write_h5
from support.frames import convert_frame


def declaring(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", shape, "f4")
    return path


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("shape", [(10**13, 0), (10**11, 128)])
def test_a_huge_declared_size_is_refused_for_any_output(tmp_path, place, compression, shape):
    with pytest.raises(sm.ShardmillError, match=r"MB free|times their stored size.*a\.h5"):
        convert(declaring(tmp_path / "a.h5", shape), place, compression=compression)
    assert not [entry for entry in open_store(place).walk() if "part" in entry.key]


def test_a_frame_over_a_huge_declared_size_is_refused(tmp_path, out):
    frame = sm.read(declaring(tmp_path / "a.h5", (10**11, 128))).filter("x.max() > 0")
    with pytest.raises(sm.UsageError, match="times their stored size"):
        convert_frame(frame, out)


def test_the_limit_on_expansion_can_be_raised_and_counts_linked_files(tmp_path, out, monkeypatch):
    monkeypatch.setattr(limits, "FREE_DECLARED_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_EXPANSION", 600)
    hollow = declaring(tmp_path / "hollow.h5", (1000, 1280))
    with pytest.raises(sm.UsageError, match="over 600 times"):
        convert(hollow, out, compression="zstd")
    assert len(convert(hollow, out, compression="zstd", reader_options={"max_expansion": 10_000})) == 1000

    write_h5(tmp_path / "target.h5", {"x": np.ones((1000, 128))})
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink("target.h5", "x")
    assert len(convert(tmp_path / "links.h5", tmp_path / "linked", compression="zstd")) == 1000
