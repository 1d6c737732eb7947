"""Whatever an object store answers, no healthy file is skipped and no part is lost."""

import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.storage.errors import TransientError, UsageError
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.schedule import perform
from support import convert, run, write_numbered
from support.datasets import advance_to
from support.s3 import upload

ALWAYS = 9999
COPY = {"method": "PUT", "header": "x-amz-copy-source"}


@pytest.fixture
def scans(bucket, tmp_path):
    """Files f0.h5 to f2.h5, of one numbered row each."""
    return upload(write_numbered(tmp_path / "in", [1, 1, 1]), f"{bucket}/scans")


def put(s3_server, url, data=b""):
    s3_server.request("PUT", url.removeprefix("s3:/"), data)


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (400, "ThrottlingException", "busy"),
        (400, "KMS.ThrottlingException", "busy"),
        (403, "RequestTimeTooSkewed", "clock"),
        (409, "OperationAborted", "busy"),
    ],
)
@pytest.mark.parametrize("stage", ["probe", "convert"])
def test_trouble_of_the_moment_is_tried_again(scans, s3_server, out, stage, status, code, words):
    job = RunState(make_spec("convert", scans, out, on_error="skip", shard_size="1MB"))
    unit = advance_to(job, stage)
    s3_server.control(faults=[{"times": ALWAYS, "status": status, "code": code, "path": ".h5"}])
    with pytest.raises(TransientError, match=words):
        perform(job, unit, Watcher())
    s3_server.control()
    assert run(job.spec).failures == []
    assert sm.open(out)["n"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("status", "code"), [(400, "TokenRefreshRequired"), (403, "NeverSeenBefore")])
def test_a_refusal_that_is_not_known_to_concern_the_file_stops_the_job(scans, s3_server, out, status, code):
    s3_server.control(faults=[{"times": ALWAYS, "status": status, "code": code, "path": "f1.h5"}])
    outcome = run(make_spec("convert", scans, out, on_error="skip"))
    assert (outcome.state, outcome.failures, code in outcome.message) == ("failed", [], True)


def test_an_archived_object_fails_alone(scans, s3_server, out):
    archived = {
        "times": ALWAYS,
        "status": 403,
        "code": "InvalidObjectState",
        "method": "GET",
        "path": "f1.h5",
    }
    s3_server.control(faults=[archived])
    (failure,) = run(make_spec("convert", scans, out, on_error="skip")).failures
    assert (failure.file, "archived" in failure.cause) == ("f1.h5", True)


def test_a_conflict_on_a_copy_is_tried_again(bucket, s3_server):
    store = open_store(bucket)
    store.write("staged", b"rows")
    s3_server.control(faults=[{"times": 1, "status": 409, "code": "OperationAborted", **COPY}])
    with pytest.raises(TransientError, match="OperationAborted"):
        store.publish("data", {"staged": "part"})
    store.publish("data", {"staged": "part"})
    assert store.read("data/part") == b"rows"


def test_a_pending_copy_is_not_taken_for_a_part(bucket, s3_server):
    store = open_store(bucket)
    store.write("staged", b"rows")
    store.write("data/part", b"")
    pending = {"times": ALWAYS, "status": 202, "body": "", **COPY}
    s3_server.control(
        faults=[pending, {"times": 1, "method": "PUT", "status": 409, "code": "PendingCopyOperation"}]
    )
    with pytest.raises(TransientError, match="PendingCopyOperation"):
        store.publish("data", {"staged": "part"})
    store.publish("data", {"staged": "part"})
    assert store.read("data/part") == b"rows"


def test_a_missing_key_that_is_denied_is_missing_if_a_listing_says_so(scans, s3_server):
    s3_server.control(faults=[{"times": ALWAYS, "status": 403, "code": "AccessDenied", "path": ".h5"}])
    store = open_store(scans)
    for absent in ("f.h5", "f11.h5", "z.h5", "deep/f1.h5"):
        assert store.stat(absent) is None
        with pytest.raises(FileNotFoundError):
            store.read(absent)
    for call in (store.stat, store.read, store.open):
        with pytest.raises(PermissionError):
            call("f1.h5")


def test_a_folder_is_found_with_keys_that_reach_only_below_it(scans, s3_server, out):
    denied = {"times": 1, "status": 403, "code": "AccessDenied", "path": "/scans"}
    s3_server.control(faults=[denied | {"method": "HEAD"}, denied | {"method": "GET"}])
    assert convert(scans, out)["n"].tolist() == [0, 1, 2]


def test_the_markers_of_folders_are_not_files(scans, s3_server, out):
    open_store(scans).write("more/empty", b"")
    for marker in ("", "/", "/more", "/more/", "/more_$folder$"):
        put(s3_server, scans + marker)
    assert sorted(entry.key for entry in open_store(scans).walk()) == [
        "f0.h5",
        "f1.h5",
        "f2.h5",
        "more/empty",
    ]
    assert convert(scans, out)["n"].tolist() == [0, 1, 2]


def test_a_key_that_begins_with_a_slash_is_refused_only_if_it_is_wanted(bucket, scans, s3_server, out):
    put(s3_server, f"{bucket}/%2Fstray.h5", b"rows")
    with pytest.raises(sm.ShardmillError, match="keys that begin with '/'"):
        convert(bucket, out)
    assert convert(f"{bucket}/s*/*.h5", out)["n"].tolist() == [0, 1, 2]


def test_a_refused_delete_is_named(bucket, s3_server):
    refusal = "<Error><Key>key</Key><Code>AccessDenied</Code><Message>No</Message></Error>"
    body = f"<DeleteResult>{refusal}</DeleteResult>"
    s3_server.control(faults=[{"times": 1, "status": 200, "body": body, "method": "POST"}])
    with pytest.raises(PermissionError, match="denied to delete"):
        open_store(bucket).delete(["key"])


def test_a_server_that_ignores_ranges_gives_the_same_rows(bucket, s3_server, tmp_path, out):
    upload(write_numbered(tmp_path / "in", [3, 5000]), bucket)
    s3_server.control(faults=[{"times": ALWAYS, "ignore": "Range"}])
    assert convert(bucket, out, on_error="skip")["n"].tolist() == list(range(5003))


@pytest.mark.parametrize("answer", [{"ignore": "If-None-Match"}, {"status": 501, "code": "NotImplemented"}])
def test_an_output_without_conditional_writes_is_refused_and_left_empty(bucket, s3_server, folder, answer):
    s3_server.control(faults=[{"times": ALWAYS, "header": "If-None-Match", **answer}])
    with pytest.raises(UsageError, match="If-None-Match"):
        convert(folder, bucket)
    with pytest.raises(UsageError, match="If-None-Match"):
        sm.write([{"n": 1}], bucket)
    assert list(open_store(bucket).walk()) == []
