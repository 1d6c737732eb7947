"""What is particular to object stores: settings, failures and the cost of reading."""

import os
import random
import socket
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.stores import absolute, clients, objects, open_store
from shardmill.storage.stores.ranges import RemoteBlob
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.jobs.state import RunState
from support import cli, convert, run, verify, write_numbered
from support.datasets import advance_to
from support.s3 import upload
from support.servers import RedisServer, Worker

DATA = random.Random(0).randbytes(1 << 20) * 40


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setitem(clients._OPTIONS, "retry_config", {"max_retries": 0})


def test_the_command_converts_from_one_prefix_to_another(bucket, tmp_path, s3_server):
    upload(write_numbered(tmp_path, [3, 4, 5]), f"{bucket}/in")
    s3_server.request("PUT", f"{bucket.removeprefix('s3:/')}/in/", b"")  # As a console makes a folder.
    result = cli("convert", f"{bucket}/in/", "-o", f"{bucket}/in/out")
    assert result.returncode == 0, result.stderr
    assert sm.open(f"{bucket}/in/out")["n"].tolist() == list(range(12))
    assert verify(f"{bucket}/in/out") == []
    assert convert(f"{bucket}/*/f[01].h5", tmp_path / "out").sources == ["in/f0.h5", "in/f1.h5"]


def test_a_worker_converts_and_then_syncs_within_a_bucket(bucket, tmp_path):
    with RedisServer(tmp_path) as redis, Worker(redis.url, tmp_path, slots=1) as worker:
        worker.ready()
        for counts in ([2, 3], [2, 3, 4]):
            upload(write_numbered(tmp_path / "in", counts), f"{bucket}/in")
            job = sm.submit(f"{bucket}/in", f"{bucket}/out", mode="sync", redis=redis.url)
            assert job.wait()["n"].tolist() == list(range(sum(counts)))


@pytest.mark.parametrize(
    "url", ["ftp://me:hunter2@host/x", "https://host/x?sig=hunter2", "s3://me:hunter2@bucket/x", "s3:///x"]
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="s3://") as caught:
        absolute(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_bucket_is_named(bucket, tmp_path):
    folder = write_numbered(tmp_path / "in", [1])
    for source, output in [(f"{bucket}x/in", tmp_path / "out"), (folder, f"{bucket}x/out")]:
        with pytest.raises(UsageError, match=f"there is no bucket {bucket}x:"):
            convert(source, output)


@pytest.mark.parametrize(
    ("status", "code", "error", "words"),
    [
        (403, "SignatureDoesNotMatch", StorageError, "credentials were refused.*AWS_SECRET_ACCESS_KEY"),
        (400, "ExpiredToken", StorageError, "ExpiredToken"),
        (403, "AccessDenied", PermissionError, "access is denied"),
        (301, "PermanentRedirect", StorageError, "AWS_REGION"),
        (503, "SlowDown", TransientError, "busy"),
        (507, "StorageFull", OSError, "507 StorageFull"),
    ],
)
def test_refusals_are_explained_without_secrets(bucket, s3_server, impatient, status, code, error, words):
    store = open_store(bucket)
    s3_server.control(faults=[{"times": 99, "status": status, "code": f"{code}</Code><Code>dummy-secret"}])
    calls = [store.read, store.open, store.names, lambda key: store.write(key, b"x")]
    for call in [*calls, lambda key: store.write_new(key, b"x"), lambda key: store.delete([key])]:
        with pytest.raises(error, match=words) as caught:
            call("key")
        assert "dummy-secret" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_is_down_is_a_passing_failure(bucket, monkeypatch, impatient):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(TransientError, match="check the network and the endpoint"):
            open_store(bucket).read("key")


def test_a_forbidden_input_fails_alone(bucket, s3_server, tmp_path, out):
    upload(write_numbered(tmp_path / "in", [1, 1, 1]), bucket)
    s3_server.control(faults=[{"times": 99, "status": 403, "code": "AccessDenied", "path": "f1.h5"}])
    assert convert(bucket, out, on_error="skip")["n"].tolist() == [0, 2]


def test_small_files_take_one_request_to_probe_and_one_to_read(bucket, s3_server, tmp_path, out):
    upload(write_numbered(tmp_path / "in", [50] * 40, width=500), bucket)
    s3_server.control()
    assert convert(bucket, out)["n"].tolist() == list(range(2000))
    counts = s3_server.control()
    assert counts["requests"] <= 2 * 40 + 5 + sum(len(known.table_marks) for known in FORMATS.values())
    assert counts["bytes"] <= 1.2 * sum(path.stat().st_size for path in (tmp_path / "in").iterdir())


@pytest.mark.parametrize("rows", [1, 5000])
def test_an_object_that_changes_after_its_probe_fails_by_name(bucket, tmp_path, out, rows):
    upload(write_numbered(tmp_path / "in", [rows, rows]), bucket)
    job = RunState(make_spec("convert", bucket, out))
    advance_to(job, "convert")
    upload(write_numbered(tmp_path / "in", [rows], first=7), bucket)
    (failure,) = run(job.spec).failures
    assert (failure.file, failure.cause[:10]) == ("f0.h5", "it changed")


def test_a_write_whose_answer_was_lost_has_won(bucket, s3_server):
    s3_server.control(faults=[{"times": 1, "status": 500, "code": "InternalError", "after": True}])
    assert open_store(bucket).write_new("key", b"mine")
    assert s3_server.control()["PUT"] == 2


def test_a_conflict_that_nobody_won_is_tried_again(bucket, s3_server):
    s3_server.control(faults=[{"times": 1, "status": 409, "code": "ConditionalRequestConflict"}])
    with pytest.raises(TransientError):
        open_store(bucket).write_new("key", b"mine")
    assert open_store(bucket).write_new("key", b"mine")


def test_an_abandoned_upload_leaves_no_pieces(bucket, s3_server):
    def uploads():
        return s3_server.request("GET", f"{bucket.removeprefix('s3:/')}?uploads").count(b"<UploadId>")

    def interrupted():
        with open_store(bucket).create("key") as sink:
            sink.write(DATA[: 9 << 20])
            sink.write(b"more")
            assert uploads() == 1
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert uploads() == 0


def test_a_part_too_large_to_copy_is_streamed(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(objects, "_LARGEST_COPY", 10)
    store = open_store(bucket)
    store.write("staged", DATA[:50_000])
    store.publish("data", {"staged": "part"})
    assert s3_server.control()["bytes"] == 50_000
    assert store.read("data/part") == DATA[:50_000]


def test_an_object_is_never_read_from_two_versions(bucket):
    store = open_store(bucket)
    store.write("key", bytes(50_000))
    with store.open("key") as blob:
        store.write("key", DATA[:50_000])
        with pytest.raises(OSError, match="changed"):
            blob.read(40_000, 1)


def test_a_profile_gives_the_keys_and_the_endpoint(bucket, s3_server, tmp_path, monkeypatch):
    open_store(bucket).write("key", b"found")
    config = tmp_path / "config"
    config.write_text(
        f"[profile lab]\nendpoint_url = {s3_server.endpoint}\n"
        "aws_access_key_id = dummy\naws_secret_access_key = dummy\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match=r"no credentials were found.*AWS_PROFILE"):
        open_store(bucket).read("key")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(StorageError, match="typo"):
        open_store(bucket).read("key")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert open_store(bucket).read("key") == b"found"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert clients.connect(bucket).config["endpoint"] == s3_server.endpoint  # Connecting sends nothing.


def test_azure_without_an_account_names_the_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    with pytest.raises(StorageError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        clients.connect("az://container")


def counted_blob():
    fetched = []

    def fetch(start, stop):
        assert 0 <= start < stop <= len(DATA)
        fetched.append(stop - start)
        return memoryview(DATA)[start:stop]

    return RemoteBlob(len(DATA), memoryview(DATA[:100]), fetch), fetched


RANGES = st.tuples(
    st.integers(0, 300) | st.integers(0, 100_000) | st.integers(0, 20 << 20),
    st.integers(0, 300) | st.integers(0, 100_000) | st.integers(0, 12 << 20),
)


@given(st.lists(st.tuples(st.booleans(), st.lists(RANGES, min_size=1, max_size=6)), max_size=6))
def test_any_mix_of_reads_gives_the_files_bytes(calls):
    blob, _ = counted_blob()
    stream = blob.stream()
    for is_streamed, ranges in calls:
        streamed = (stream.read(size) for offset, size in ranges if stream.seek(offset) == offset)
        found = streamed if is_streamed else blob.read_ranges(*zip(*ranges, strict=True))
        for (offset, size), data in zip(ranges, found, strict=True):
            assert (bytes(data) == DATA[offset : offset + size]) is True


@pytest.mark.parametrize(("arrays", "most_requests"), [([0, 1], 40), ([0], 320)])
def test_alternating_chunks_cost_few_extra_bytes(arrays, most_requests):
    blob, fetched = counted_blob()
    chunk, batch = 64 << 10, 2 << 20
    for start in range(0, len(DATA), batch):
        for array in arrays:
            offsets = range(start + array * chunk, start + batch, 2 * chunk)
            list(blob.read_ranges(offsets, [chunk] * len(offsets)))
    assert sum(fetched) <= len(DATA) * len(arrays) / 2 + len(DATA) / 8
    assert len(fetched) <= most_requests


def test_small_reads_in_order_share_requests():
    blob, fetched = counted_blob()
    stream = blob.stream()
    while stream.read(8192):
        pass
    assert sum(fetched) <= len(DATA)
    assert len(fetched) < 25
