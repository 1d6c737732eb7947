import pytest

from support.stored import ENCODINGS, every_kind, store_columns


@pytest.fixture(scope="session")
def expected():
    return every_kind()[1]


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The same rows, with a column of every kind, in each encoding."""
    written, _ = every_kind()
    return {name: store_columns(tmp_path_factory.mktemp(name), written, encoding=name) for name in ENCODINGS}


@pytest.fixture(scope="session", params=ENCODINGS)
def ds(request, stored):
    return stored[request.param]


@pytest.fixture(scope="session", params=["arrow", "parquet"])
def numbered(request, stored):
    """Both ways of reading: by memory map, and by decoding blocks."""
    return stored[request.param].select(["n", "_source"])
