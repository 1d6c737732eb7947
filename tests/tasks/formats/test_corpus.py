"""Public files convert with default settings, to the values that their own libraries read."""

import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.sparse

from support import convert, verify
from support.texts import is_kept

pytestmark = pytest.mark.corpus


@pytest.fixture
def converted(corpus, tmp_path):
    def each(format):
        paths = sorted((corpus / format).iterdir())
        assert paths
        for path in paths:
            dataset = convert(path, tmp_path / f"{path.name}.out")
            assert verify(tmp_path / f"{path.name}.out") == []
            yield path, dataset

    return each


def assert_same(dataset, expected):
    found = dataset.to_arrow().drop_columns("_source")
    assert found.column_names == expected.column_names
    for name, ours, theirs in zip(found.column_names, found, expected, strict=True):
        if pa.types.is_timestamp(theirs.type):  # Some are past Python's last year.
            assert ours.cast(theirs.type).equals(theirs), name
        else:
            assert ours.to_pylist() == theirs.to_pylist(), name


def test_arrow(converted):
    for path, dataset in converted("arrow"):
        assert_same(
            dataset, (pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file)(path).read_all()
        )


def test_parquet(converted):
    for path, dataset in converted("parquet"):
        assert_same(dataset, pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us"))


def test_csv(converted):
    for path, dataset in converted("csv"):
        # Left to itself, pyarrow rounds integers from 2**63 on into floats.
        rows = list(csv.DictReader(path.read_text().splitlines()))
        huge = {name for row in rows for name, cell in row.items() if cell.isdigit() and int(cell) >= 2**63}
        options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(huge, pa.uint64()))
        assert_same(dataset, pyarrow.csv.read_csv(path, convert_options=options))


def test_json(converted):
    for path, dataset in converted("json"):
        expected = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        assert is_kept(dataset.to_arrow().drop_columns("_source").to_pylist(), expected)


def test_numpy(converted):
    for path, dataset in converted("numpy"):
        arrays = dict(np.load(path)) if path.suffix == ".npz" else {"data": np.load(path)}
        constants = dataset.constants(path.name)
        if "indptr" in arrays:
            rows = dataset.to_arrow()["matrix"].to_pylist()
            expected = scipy.sparse.load_npz(path)
            assert rows == [{"indices": row.indices.tolist(), "data": row.data.tolist()} for row in expected]
            arrays = {"shape": arrays["shape"]}
        for name, expected in arrays.items():
            found = constants[name] if name in constants else dataset[name]
            for field in expected.dtype.names or ():
                np.testing.assert_array_equal(found[field], expected[field], strict=True)
            if not expected.dtype.names:
                assert np.size(found) == expected.size
                np.testing.assert_array_equal(
                    np.reshape(found, expected.shape).astype(expected.dtype), expected
                )
