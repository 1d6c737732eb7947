"""AnnData and other sparse files give a row for each observation, with the values that anndata reads."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from shardmill.storage.errors import ShardmillError
from support import convert, inspect, write_h5


def matrix(rows, columns, form="csr"):
    values = np.random.default_rng(0).poisson(0.4, (rows, columns)).astype("f4")
    values[1] = 0
    return values if form == "dense" else scipy.sparse.csr_matrix(values).asformat(form)


def dense(column, width):
    rows = np.zeros((len(column["data"]), width), "f4")
    for row, indices, data in zip(rows, column["indices"], column["data"], strict=True):
        row[indices] = data
    return rows


def write_cells(path, form="csr", cells=12, genes=12):
    obs = {
        "kind": pd.Categorical(np.resize(np.array(["T", "B", None], object), cells)),
        "dose": pd.Categorical(np.resize([10, 5], cells)),
        "reads": pd.array(np.resize(np.array([3, None], object), cells), "Int32"),
    }
    data = anndata.AnnData(
        matrix(cells, genes, form),
        pd.DataFrame(obs, [f"cell{n}" for n in range(cells)]),
        pd.DataFrame({"mean": np.arange(genes) / 2}, [f"gene{n}" for n in range(genes)]),
        uns={"order": np.arange(cells)},
        obsm={"X_pca": np.ones((cells, 2))},
    )
    data.write_h5ad(path)
    return path


@pytest.mark.parametrize("form", ["csr", "csc", "dense"])
@pytest.mark.parametrize("shard_size", [None, 300])
def test_a_row_is_an_observation_even_with_as_many_variables(tmp_path, out, form, shard_size):
    path = write_cells(tmp_path / "a.h5ad", form)
    ds, expected = convert(path, out, shard_size=shard_size), anndata.read_h5ad(path)
    assert ds.schema.names == [
        "X",
        "obs/_index",
        "obs/dose",
        "obs/kind",
        "obs/reads",
        "obsm/X_pca",
        "_source",
    ]
    assert_array_equal(ds["X"] if form == "dense" else dense(ds["X"], 12), expected.to_df(), strict=True)
    table = ds.to_arrow()
    for name, values in expected.obs.items():
        assert table[f"obs/{name}"].to_pylist() == [None if pd.isna(value) else value for value in values]
    assert ds["obs/_index"].tolist() == list(expected.obs_names)
    assert ds.constants("a.h5ad")["var/_index"].tolist() == list(expected.var_names)


def test_the_variables_can_be_the_rows_instead(tmp_path, out):
    ds = convert(write_cells(tmp_path / "a.h5ad", genes=7), out, include=["var"])
    assert ds["var/mean"].tolist() == [n / 2 for n in range(7)]


def test_categories_from_before_version_0_8_are_decoded(tmp_path, out):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"], file["obs/kind"], file["obs/__categories/kind"] = (
            np.ones((2, 3)),
            np.int8([1, 0]),
            ["B", "T"],
        )
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        for name in ("obs", "var"):
            file.require_group(name).attrs["encoding-type"] = "dataframe"
    assert convert(tmp_path / "a.h5ad", out)["obs/kind"].tolist() == ["T", "B"]


@pytest.mark.parametrize(("name", "value"), [("X/indptr", 10**6), ("obs/kind/codes", 9)])
def test_codes_and_pointers_that_lead_nowhere_fail_the_file(tmp_path, out, name, value):
    with h5py.File(write_cells(tmp_path / "a.h5ad"), "a") as file:
        file[name][3] = value
    with pytest.raises(ShardmillError, match=r"a\.h5ad: .*--raw"):
        convert(tmp_path / "a.h5ad", out)


@pytest.mark.parametrize(("form", "rows"), [("csr", 5), ("csc", 5), ("coo", 1)])
def test_a_scipy_matrix_gives_its_rows_or_stays_in_one_piece(tmp_path, out, form, rows):
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix(5, 7, form))
    ds = convert(tmp_path / "a.npz", out)
    assert len(ds) == rows
    if rows > 1:
        assert_array_equal(dense(ds["matrix"], 7), matrix(5, 7, "dense"))


def test_a_10x_matrix_gives_a_row_for_each_barcode(tmp_path, out):
    counts = matrix(6, 6, "csc")
    parts = {name: getattr(counts, name) for name in ("data", "indices", "indptr", "shape")}
    parts |= {"barcodes": np.array(list("abcdef"), "S"), "features/name": np.array(list("uvwxyz"), "S")}
    ds = convert(write_h5(tmp_path / "a.h5", {f"matrix/{name}": part for name, part in parts.items()}), out)
    assert ds.schema.names == ["matrix/barcodes", "matrix", "_source"]
    assert_array_equal(dense(ds["matrix"], 6), counts.T.toarray())


def test_every_stored_dataset_has_a_role(tmp_path):
    path, names = write_cells(tmp_path / "a.h5ad"), []
    with h5py.File(path) as file:
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    assert {"X/data", "obs/kind/codes"} <= set(names) <= {role.name for role in inspect(path).roles}
