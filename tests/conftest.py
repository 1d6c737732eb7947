import os
from pathlib import Path

import pytest
from hypothesis import settings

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
