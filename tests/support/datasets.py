"""Look at a dataset from outside, as the tests of its life need to."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill as sm
from shardmill.storage.dataset.manifest import load_catalog, load_manifest
from shardmill.storage.records import staging_folder
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.schedule import advance, perform
from support import write_h5


def write_rows(path, numbers, dtype="i8", **more):
    """A file whose column `n` holds the numbers, and whose attribute `first` is the first of them."""
    n = np.array(numbers, dtype)
    before = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
    write_h5(
        path, {"n": n, "x": np.repeat(n.astype("f4")[:, None], 64, axis=1), **more}, {"first": n[:1].sum()}
    )
    # The clock of a file system may not tick between two quick writes.
    os.utime(path, ns=(0, max(os.stat(path).st_mtime_ns, before + 1)))
    return path


def numbers(output):
    return sm.open(output).to_arrow()["n"].to_pylist()


def catalog(output):
    store = open_store(str(output))
    return load_catalog(store, load_manifest(store))


def part_names(output):
    return open_store(str(output)).names("data")


def converted(performed):
    return [unit for unit in performed if unit.kind == "convert"]


def advance_to(job, kind):
    """Run a job until a unit of this kind is due, and return that unit."""
    while (units := advance(job).units)[0].kind != kind:
        for unit in units:
            perform(job, unit, Watcher())
    return units[0]


def assert_tidy(output, expected, *, is_idle=True):
    """`data/` alone gives these numbers, and the output holds nothing that the dataset does not name."""
    store = open_store(str(output))
    manifest = load_manifest(store)
    read = (
        pq.read_table
        if manifest.encoding.format == "parquet"
        else lambda file: pa.ipc.open_file(file).read_all()
    )
    tables = [read(pa.BufferReader(store.read(f"data/{name}"))) for name in part_names(output)]
    assert pa.concat_tables(tables)["n"].to_pylist() == numbers(output) == list(expected)
    constants = {part.constants.path for part in catalog(output).parts if part.constants}
    newest = f"__shardmill__/manifests/{manifest.generation:08}.json"
    # A run that has failed since the commit keeps its staging.
    ignored = ["__shardmill__/jobs", *[staging_folder(manifest.generation + 1)] * (not is_idle)]
    keys = {entry.key for entry in store.walk("", lambda folder: folder not in ignored)}
    litter = {key for key in keys if key.endswith(".draft") and not key.startswith("data/")}
    assert keys - litter == {newest, manifest.catalog, *constants, *(file.path for file in manifest.parts)}
