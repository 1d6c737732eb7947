"""Tables that a service finds. All but the SQLite catalog are stubs on loopback."""

import datetime
import json
import os
import random
import traceback
from pathlib import Path

import pyarrow as pa
import pytest

import shardmill as sm
from shardmill.arguments import make_spec
from shardmill.storage.errors import TransientError
from shardmill.tasks.formats.lakes.catalogs import sharing
from shardmill.tasks.jobs.state import RunState
from support import convert, export, run, verify
from support.catalogs import SIGNATURE, TOKEN, SharingServer, refusal, serving
from support.datasets import advance_to, numbers
from support.lakes import Delta, Iceberg, commit_actions, delete_by_vector, numbered, reader_features, rows_of
from support.s3 import upload

SHARED = "deltasharing://s.lab.t"
KEYS = {
    "access_key_id": "granted-key",
    "secret_access_key": "granted-secret",
    "session_token": "granted-token",
}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def assert_no_secret_in(out):
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert stored
    assert not [secret for secret in (TOKEN, SIGNATURE, *KEYS.values()) if secret.encode() in stored]


def assert_refused(address, out, message, secret):
    with pytest.raises(sm.ShardmillError, match=message) as caught:
        convert(address, out)
    assert secret not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.fixture
def share(request, tmp_path, monkeypatch):
    server = SharingServer(tmp_path / "t", getattr(request, "param", "delta"))
    with serving(server) as server.url:
        (tmp_path / "profile").write_text(json.dumps({"endpoint": server.url, "bearerToken": TOKEN}))
        monkeypatch.setenv("DELTA_SHARING_PROFILE", str(tmp_path / "profile"))
        yield server


@pytest.mark.parametrize("share", ["delta", "parquet"], indirect=True)
def test_a_share_is_read_from_all_its_pages_with_its_partition_values(share, out):
    rows = {
        "n": range(5),
        "site": ["a b", "007", None, "x", "y"],
        "day": [datetime.date(2020, 1, 2)] * 5,
        "at": pa.array([1, 2, None, 4, 5], pa.timestamp("us", "UTC")),
        "ok": [True, False, None, True, True],
    }
    mapping = {"delta.columnMapping.mode": "name"} if share.format == "delta" else None
    table = Delta(share.folder, partition_by=list(rows)[1:], configuration=mapping).append(pa.table(rows))
    assert rows_of(convert(SHARED, out)) == rows_of(table.read())
    table.delete(1)
    assert rows_of(convert(SHARED, out, mode="sync")) == rows_of(table.read())
    assert len(convert(SHARED, out.with_name("first"), reader_options={"version": 0})) == 5
    assert_no_secret_in(out)


def test_a_share_may_begin_empty_and_has_deletion_vectors(share, out):
    table = Delta(share.folder).append(numbered([]))
    assert convert(SHARED, out).to_arrow().column_names[:2] == ["n", "word"]
    delete_by_vector(table.append(numbered(range(5))), [1, 3], "p")
    convert(SHARED, out, mode="append")
    assert numbers(out) == [0, 2, 4]
    assert_no_secret_in(out)


@pytest.mark.parametrize("lifetime", [2, 3])
def test_urls_that_expire_within_a_file_are_renewed(share, out, lifetime):
    noise = random.Random(0).randbytes
    table = Delta(share.folder).append(pa.table({"n": range(20), "raw": [noise(80_000) for _ in range(20)]}))
    share.lifetime = lifetime
    assert rows_of(convert(SHARED, out)) == rows_of(table.read())


@pytest.mark.parametrize("has_history", [True, False])
def test_a_job_keeps_to_its_version_of_a_share_or_stops(share, out, has_history):
    table = Delta(share.folder).append(numbered(range(3)))
    advance_to(RunState(spec := make_spec("convert", SHARED, out, on_error="skip")), "convert")
    table.delete(1)
    share.has_history = has_history
    sharing._query.cache_clear()  # As in another worker.
    outcome = run(spec)
    if not has_history:
        assert "no longer has" in outcome.message
        convert(SHARED, out)
    assert numbers(out) == ([0, 1, 2] if has_history else [0, 2])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda headers, body: (200, headers, b""),
        lambda headers, body: (200, headers, body[:-30]),
        lambda headers, body: (200, headers, b"".join(body.splitlines(True)[:-2])),
        lambda headers, body: (200, headers | {"Content-Length": len(body)}, body.splitlines(True)[0]),
        lambda headers, body: (200, headers, body + b'{"endStreamAction": {"errorMessage": "failed"}}'),
        lambda headers, body: (503, {}, b""),
    ],
)
def test_a_list_of_files_that_is_not_whole_is_asked_for_again(share, out, spoil):
    Delta(share.folder).append(numbered([1]))
    share.spoil = spoil
    with pytest.raises(TransientError):
        convert(SHARED, out)


def test_a_shares_refusals_say_what_to_do(share, tmp_path, out, monkeypatch):
    commit_actions(Delta(share.folder).append(numbered([1])).folder, reader_features("futureThing"))
    assert_refused(SHARED, out, "feature futureThing", TOKEN)
    assert_refused("deltasharing://s.lab.other", out, "HTTP 404: check the name", TOKEN)
    assert_refused("deltasharing://s.t", out, "SHARE.SCHEMA.TABLE", TOKEN)
    for token, message in (("exp1red", "HTTP 401: renew the token"), ("exp1red\nHost: x", "HTTP forbids")):
        (tmp_path / "profile").write_text(json.dumps({"endpoint": share.url, "bearerToken": token}))
        assert_refused(SHARED, out, message, "exp1red")
    monkeypatch.delenv("DELTA_SHARING_PROFILE")
    assert_refused(SHARED, out, "set DELTA_SHARING_PROFILE", TOKEN)


@pytest.fixture
def unity(tmp_path, bucket, monkeypatch):
    """What the stub says of the table `main.lab.t`. Only the keys that it grants can sign a request."""
    folder = upload(
        Delta(tmp_path / "t").append(numbered([1, 2])).append(numbered([3])).folder, f"{bucket}/t"
    )
    table = {"table_id": "7", "data_source_format": "DELTA", "storage_location": folder, "grants": 0}

    def answer(path, headers, body):
        if refused := refusal(headers):
            return refused
        if path.endswith("/unity-catalog/tables/main.lab.t"):
            return 200, {}, table
        if (path.rpartition("/")[2], body) != (
            "temporary-table-credentials",
            {"table_id": "7", "operation": "READ"},
        ):
            return 404, {}, {}
        table["grants"] += 1
        return 200, {}, {"aws_temp_credentials": KEYS, "expiration_time": 0}

    with serving(answer) as url:
        monkeypatch.setenv("DATABRICKS_HOST", url)
        monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        yield table


def test_unity_grants_keys_and_renews_them(unity, s3_server, out):
    s3_server.control(faults=[{"path": ".parquet", "times": 1, "status": 400, "code": "ExpiredToken"}])
    convert("unity://main.lab.t", out)
    assert (numbers(out), unity["grants"]) == ([1, 2, 3], 2)
    assert verify(out) == []
    assert_no_secret_in(out)
    assert len(convert("unity://main.lab.t", out.with_name("first"), reader_options={"version": 0})) == 2


def test_unitys_refusals_say_what_to_do(unity, s3_server, out, monkeypatch):
    quoting = f"<Error><Code>InvalidToken</Code><Token-0>{KEYS['session_token']}</Token-0></Error>"
    s3_server.control(faults=[{"times": 99, "status": 400, "body": quoting}])
    assert_refused("unity://main.lab.t", out, "HTTP 400 InvalidToken", KEYS["session_token"])
    assert_refused("unity://main.lab.other", out, "HTTP 404", TOKEN)
    unity["row_filter"] = {"function_name": "own_rows"}
    assert_refused("unity://main.lab.t", out, "a row filter", TOKEN)
    unity |= {"data_source_format": None, "table_type": "VIEW"}
    assert_refused("unity://main.lab.t", out, "VIEW", TOKEN)
    monkeypatch.setenv("DATABRICKS_TOKEN", "exp1red")
    assert_refused("unity://main.lab.t", out, "HTTP 401: renew the token", "exp1red")


def test_a_sql_catalog_knows_which_iceberg_table_is_current(tmp_path, out, monkeypatch):
    table = Iceberg(tmp_path / "t").append(numbered([1])).append(numbered([2]))
    table.catalog.drop_table(table.name)
    table.append(numbered([3]))
    monkeypatch.setenv("PYICEBERG_CATALOG__LOCAL__URI", table.uri)
    convert("iceberg://local/lab.t", out)
    table.append(numbered([4]))
    convert("iceberg://local/lab.t", out, mode="append")
    assert numbers(out) == [3, 4]
    assert_refused("iceberg://local/lab.other", out.with_name("x"), "has no table lab.other", TOKEN)
    assert_refused("iceberg://other/lab.t", out.with_name("x"), "knows no catalog other", TOKEN)


def test_neither_a_table_nor_its_catalog_chooses_code_to_import(tmp_path, out, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    planted = {"py-io-impl": "planted.Class", "write.py-location-provider.impl": "planted.Class"}
    table = Iceberg(tmp_path / "t").append(numbered([1]))
    path = Path(table.catalog.load_table(table.name).metadata_location.removeprefix("file://"))
    metadata = json.loads(path.read_text()) | {"properties": planted}
    path.write_text(json.dumps(metadata))
    settings = planted | {"auth": {"type": "custom", "impl": "planted.Class"}}
    replies = {
        "/v1/config": {"defaults": settings, "overrides": settings},
        "/v1/namespaces/lab/tables/t": {"metadata": metadata, "config": planted},
    }
    with serving(lambda path, headers, body: (200, {}, replies[path.partition("?")[0]])) as url:
        monkeypatch.setenv("PYICEBERG_CATALOG__LOCAL__URI", table.uri)
        monkeypatch.setenv("PYICEBERG_CATALOG__REMOTE__URI", url)
        for catalog in ("local", "remote"):
            assert convert(f"iceberg://{catalog}/lab.t", out / catalog)["n"].tolist() == [1]
            with pytest.raises(sm.UsageError, match="names a class to import"):
                export(out / catalog, f"iceberg://{catalog}/lab.t", "iceberg", mode="append")
    assert not (tmp_path / "imported").exists()


def test_a_rest_catalog_grants_keys_to_an_iceberg_table(tmp_path, bucket, out, monkeypatch):
    settings = {f"s3.{name.replace('_', '-')}": value for name, value in KEYS.items()}
    settings |= {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"], "s3.region": "us-east-1"}
    catalog = Iceberg(tmp_path / "t").catalog
    catalog.properties |= settings
    (table := catalog.create_table("lab.t", numbered([]).schema, f"{bucket}/t")).append(numbered([1, 2]))
    loaded = {"metadata": json.loads(table.metadata.model_dump_json()), "config": settings}

    def answer(path, headers, body):
        replies = {"/v1/config": {"defaults": {}, "overrides": {}}, "/v1/namespaces/lab/tables/t": loaded}
        return refusal(headers) or (200, {}, replies[path.partition("?")[0]])

    with serving(answer) as url:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("PYICEBERG_CATALOG__REMOTE__URI", url)
        monkeypatch.setenv("PYICEBERG_CATALOG__REMOTE__TOKEN", TOKEN)
        convert("iceberg://remote/lab.t", out)
        assert numbers(out) == [1, 2]
        assert_no_secret_in(out)
        del loaded["metadata"]["schemas"]
        assert_refused(
            "iceberg://remote/lab.t", tmp_path / "x", "pyiceberg cannot load", KEYS["session_token"]
        )
