"""Public HDF5 files convert by default and match their sources, or are refused for a named cause."""

import pytest

from shardmill.storage.errors import ShardmillError
from support import convert, inspect, verify

pytestmark = pytest.mark.corpus

REFUSED = {
    "aict__cta_tables_file.hdf5": "two tables",
    "punx__DLS_i03_i04_NXmx_Therm_6_2.nxs": "virtual source",
    "pytables__Tables_lzo2_shuffle.h5": "filter lzo",
}


def test_every_file_converts_and_matches_its_source(corpus, tmp_path):
    paths = [path for path in sorted((corpus / "hdf5").iterdir()) if path.name not in REFUSED]
    assert len(paths) > 70
    for path in paths:
        convert(path, tmp_path / f"{path.name}.out")
        assert verify(tmp_path / f"{path.name}.out") == [], path.name


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_rest_are_refused_with_their_cause(corpus, out, name, cause):
    with pytest.raises(ShardmillError, match=cause):
        convert(corpus / "hdf5" / name, out)


@pytest.mark.parametrize(
    ("name", "rows", "column"),
    [
        ("aict__signal.hdf", 500, "index"),
        ("hera__zen.2457698.40355191.xx.HH.uvh5", 190, "Data/visdata"),
        ("imitation__CartPole-v0.h5", 6, "GibbsPolicy/out/AffineLayer/W"),
        ("keras2cpp__my_nn_weights.h5", 1, "dense_1/dense_1_W"),
        ("matjl__struct.mat", 1, "s2/a"),
        ("netcdf4__20171025_2056.Cloud_Top_Height.nc", 1, "HT"),
        ("nilmtk__energy.h5", 42, "power/active"),
        ("scanpy__10x_pbmc68k_reduced.h5ad", 700, "obs/louvain"),
        ("scanpy__filtered_feature_bc_matrix.h5", 1107, "matrix/barcodes"),
        ("slow5tools__compress_fast5.fast5", 2, "Raw@read_id"),
        ("wradlib__bejab.pvol.hdf", 11, "where@elangle"),
        ("wradlib__example_cfradial_ppi.nc", 40, "time"),
    ],
)
def test_the_rows_are_those_that_the_owner_would_want(corpus, name, rows, column):
    plan = inspect(corpus / "hdf5" / name)
    assert plan.rows == rows
    assert column in [role.name for role in plan.roles if role.role == "column"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("loompy__test.loom", 200),
        ("pynapple__A8604.nwb", 3),
        ("scikit-hep__events.hdf5", 100),
        ("wradlib__rain_map.hdf", 1),
    ],
)
def test_cells_units_events_and_maps_are_rows(corpus, out, name, rows):
    assert len(convert(corpus / "science" / name, out)) == rows
