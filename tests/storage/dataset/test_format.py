"""Datasets that were written by the first release open in this one, and later ones are told apart."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardmill as sm
from shardmill.outcomes import JobError
from shardmill.storage.errors import StorageError
from shardmill.storage.records import FORMAT_VERSION
from support import convert, merge, verify
from support.datasets import assert_tidy, catalog

HERE = Path(__file__).parent
write = runpy.run_path(str(HERE / "make_kept.py"))["write"]


@pytest.fixture(
    params=[f"format-{n}/{name}" for n in range(1, FORMAT_VERSION + 1) for name in ("arrow", "parquet")]
)
def kept(request, out):
    return shutil.copytree(HERE / request.param, out)


def amend(out, folder, **fields):
    (path,) = (out / "__shardmill__" / folder).iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_kept_dataset_opens(kept):
    dataset = sm.open(kept)
    assert dataset["n"].tolist() == [0, 1, 2, 3]
    assert dataset[3]["cube"].tolist() == [[3, 4, 5], [6, 7, 8]]
    assert (dataset["z"].dtype, dataset["z"][2]) == (np.complex64, 2 + 1j)
    assert list(dataset["name"]) == ["é0", "é1", "é2", "é3"]
    assert list(dataset["state"]) == ["off", "on", "off", "on"]
    assert [row.shape for row in dataset["hits"]] == [(1,), (1,), (3,), (4,)]
    assert [row.shape for row in dataset["patch"]] == [(2, 1), (2, 1), (2, 3), (2, 4)]
    assert dataset.sources == ["a.h5", "b.h5", "c.h5"]
    assert [dataset.constants(source)["@first"] for source in dataset.sources] == [0, 2, 3]
    assert [entry.file.name for entry in catalog(kept).skipped] == ["bad.h5"]
    assert verify(kept, sources=False) == []


def test_a_kept_dataset_takes_more_files_and_merges(kept, tmp_path):
    write(tmp_path / "d.h5", 4, 2)
    convert(tmp_path / "d.h5", kept, mode="append")
    merge(kept, kept, mode="overwrite")
    assert_tidy(kept, range(6))


def test_fields_that_a_later_release_adds_are_passed_over(kept):
    for folder in ("manifests", "catalogs"):
        amend(kept, folder, statistics={"n": [0, 3]})
    assert sm.open(kept).sources == ["a.h5", "b.h5", "c.h5"]


def test_a_later_version_is_neither_read_nor_replaced(kept, folder):
    amend(kept, "manifests", format_version=3, parts="in some new form")
    with pytest.raises(StorageError, match=r"format version 3.*upgrade"):
        sm.open(kept)
    with pytest.raises(JobError, match=r"format version 3.*upgrade"):
        convert(folder, kept, mode="overwrite")
