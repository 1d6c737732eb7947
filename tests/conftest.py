import os
from pathlib import Path

import hdf5plugin  # noqa: F401  (before netCDF4, whose plugin path would take the place of its filters)
import pytest
from hypothesis import settings

from support.datasets import write_rows
from support.object_servers import azure_container, azurite, minio, minio_bucket  # noqa: F401
from support.s3 import bucket, s3_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """The corpus of public files is not part of the project, so its tests run only where it is named."""
    if "SHARDMILL_CORPUS" not in os.environ:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("corpus")])
        items[:] = [item for item in items if not item.get_closest_marker("corpus")]


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ["SHARDMILL_CORPUS"])
    assert folder.is_dir(), f"SHARDMILL_CORPUS names {folder}, which is not a folder"
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["posix", "s3"])
def place(request, tmp_path):
    """An empty location in each kind of store."""
    return f"{request.getfixturevalue('bucket')}/a/b" if request.param == "s3" else str(tmp_path / "place")


@pytest.fixture
def folder(tmp_path):
    """Files a.h5, b.h5 and c.h5, whose rows are numbered 0 to 8."""
    for index, name in enumerate("abc"):
        write_rows(tmp_path / "in" / f"{name}.h5", range(3 * index, 3 * index + 3))
    return tmp_path / "in"
