"""BIOM and Cooler files get the same rows however sparse they are."""

import h5py
import numpy as np
import pytest
import scipy.sparse

from support import convert, write_h5

DENSITIES = pytest.mark.parametrize("density", [0.01, 0.9])


@DENSITIES
def test_a_biom_table_gives_a_row_for_each_sample(tmp_path, out, density):
    counts = scipy.sparse.random(40, 9, density, random_state=0)
    datasets = {"sample/metadata/site": np.arange(9)}
    for axis, matrix, length in (("observation", counts.tocsr(), 40), ("sample", counts.tocsc(), 9)):
        datasets |= {f"{axis}/matrix/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")}
        datasets[f"{axis}/ids"] = [f"{axis}{number}" for number in range(length)]
    ds = convert(write_h5(tmp_path / "a.biom", datasets, {"shape": [40, 9], "nnz": counts.nnz}), out)
    assert ds.schema.names == ["sample/ids", "sample/matrix", "sample/metadata/site", "_source"]
    found = np.zeros((9, 40))
    for row, entries in zip(found, ds.to_arrow()["sample/matrix"].to_pylist(), strict=True):
        row[entries["indices"]] = entries["data"]
    np.testing.assert_array_equal(found.T, counts.toarray())
    assert len(ds.constants("a.biom")["observation/ids"]) == 40


@DENSITIES
@pytest.mark.parametrize("roots", [["/"], ["resolutions/10", "resolutions/20"]])
def test_a_cooler_gives_a_row_for_each_pixel(tmp_path, out, density, roots):
    pixels = scipy.sparse.random(30, 30, density, random_state=0)
    with h5py.File(tmp_path / "a.cool", "w") as file:
        for root in map(file.require_group, roots):
            root.attrs["nnz"] = pixels.nnz
            root["pixels/bin1_id"], root["pixels/bin2_id"] = pixels.row, pixels.col
            root["pixels/count"], root["bins/start"] = pixels.data, np.arange(30)
            root["indexes/bin1_offset"] = pixels.tocsr().indptr
    ds = convert(tmp_path / "a.cool", out)
    assert ds["pixels/count"].tolist() == pixels.data.tolist() * len(roots)
    assert ds.constants(ds.sources[0])["bins/start"].tolist() == list(range(30))
