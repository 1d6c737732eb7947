"""Files in an object store are read in place, in few requests and with little waste."""

import h5py
import numpy as np
import pytest

from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.hdf5.tree import Hdf5Tree
from support import convert
from support.hdf5 import assert_holds
from support.s3 import upload

VALUES = np.random.default_rng(0).integers(0, 256, (4096, 2048), "u1")


@pytest.mark.parametrize(
    "storage",
    [{}, {"chunks": (1, 2048)}, {"chunks": (4096, 16)}, {"chunks": (64, 256), "compression": "gzip"}],
    ids=["contiguous", "small chunks", "tall chunks", "gzip"],
)
def test_only_the_wanted_dataset_is_fetched(file, path, bucket, s3_server, storage):
    with file:
        file["unwanted"] = VALUES[:2000]
        size = file.create_dataset("x", data=VALUES, **storage).id.get_storage_size()
    remote = InputFile(upload(path.parent, bucket), path.name, 0, "")
    s3_server.control()
    with Hdf5Tree(remote, remote.open()) as tree:
        array = tree.node("x")
    with Hdf5Tree(remote, remote.open()) as tree:
        for start, piece in zip(range(0, 4096, 512), tree.slices(array, 0, 4096, 512), strict=True):
            assert_holds(piece, VALUES[start : start + 512])
    counts = s3_server.control()
    assert counts["requests"] <= 20
    assert size <= counts["bytes"] <= 1.2 * size


def test_text_and_filters_that_need_h5py(file, path, bucket, s3_server, out):
    names = [f"name {n}" * 20 for n in range(20_000)]
    with file:
        file.create_dataset("name", data=names, dtype=h5py.string_dtype())
        file.create_dataset("n", data=np.arange(len(names)), compression="szip")
    upload(path.parent, bucket)
    s3_server.control()
    table = convert(f"{bucket}/a.h5", out).to_arrow()
    assert (table["name"].to_pylist(), table["n"].to_pylist()) == (names, list(range(len(names))))
    assert s3_server.control()["bytes"] <= 1.2 * path.stat().st_size
