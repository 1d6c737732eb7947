"""What only a real S3 server shows: its way with connections, and its policies."""

import json

import pytest

from shardmill.storage.stores import open_store
from support import convert, verify, write_numbered
from support.s3 import upload

pytestmark = pytest.mark.services


def test_the_request_after_a_refused_write_survives_its_dropped_connection(minio_bucket):
    store = open_store(minio_bucket)
    for _ in range(40):  # The drop is noticed too late about one time in eight.
        store.check_write_new()
    assert list(store.walk()) == []


def test_keys_that_are_limited_to_two_prefixes_convert_one_into_the_other(
    minio, minio_bucket, tmp_path, monkeypatch
):
    import boto3

    upload(write_numbered(tmp_path, [2, 3]), f"{minio_bucket}/scans")
    arn = f"arn:aws:s3:::{minio_bucket.removeprefix('s3://')}"
    below = {"StringLike": {"s3:prefix": ["scans/*", "out/*"]}}
    rights = [
        {"Action": ["s3:ListBucket"], "Resource": [arn], "Condition": below},
        {"Action": ["s3:GetObject"], "Resource": [f"{arn}/scans/*"]},
        {"Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], "Resource": [f"{arn}/out/*"]},
    ]
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **right} for right in rights]}
    tokens = boto3.Session().client("sts", "us-east-1", endpoint_url=minio.endpoint)
    role = {"RoleArn": "arn:minio:iam:::role/dummy", "RoleSessionName": "test"}
    keys = tokens.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])

    with pytest.raises(PermissionError):
        open_store(minio_bucket).names("")
    assert convert(f"{minio_bucket}/scans", f"{minio_bucket}/out")["n"].tolist() == list(range(5))
    assert verify(f"{minio_bucket}/out") == []
