"""What every store must do."""

import subprocess
import sys

import pytest

from shardmill.plugin import StoreContract, open_store
from support import convert, verify, write_numbered
from support.s3 import upload

REAL_SERVERS = [
    pytest.param(name, marks=pytest.mark.services) for name in ("minio_bucket", "azure_container")
]


@pytest.fixture(params=["tmp_path", "bucket", *REAL_SERVERS])
def store(request):
    return open_store(f"{request.getfixturevalue(request.param)}/a/b")


class TestStores(StoreContract):
    pass


def test_a_fork_can_use_a_store_after_the_callers_own_use_of_obstore(bucket):
    script = f"""
import os, signal, obstore.store
from shardmill.storage.stores import open_store
obstore.store.from_url({bucket!r}, client_options={{"allow_http": True}}).put("key", b"theirs")
if not os.fork():
    signal.alarm(60)
    print(open_store({bucket!r}).read("key"), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"b'theirs'\n"


def test_a_store_that_keeps_writers_apart_passes_the_check_unmarked(store):
    store.check_write_new()
    assert list(store.walk()) == []


def test_a_job_goes_from_one_folder_of_a_store_to_another(store, tmp_path_factory):
    inputs, output = f"{store.location}/in", f"{store.location}/out"
    for counts in ([2, 3], [2, 3, 5000]):
        upload(write_numbered(tmp_path_factory.mktemp("in"), counts), inputs)
        assert convert(inputs, output, mode="sync")["n"].tolist() == list(range(sum(counts)))
    assert verify(output) == []
