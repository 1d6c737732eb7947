"""Real object stores on loopback, for tests marked `services`: MinIO, and Azure's emulator Azurite.

The fixtures `minio_bucket` and `azure_container` give a URL, and set the environment that leads to it.
"""

import base64
import email.utils
import hmac
import http.client
import os
import uuid

import pytest

from support.s3 import S3Server
from support.servers import free_port
from support.services import serving

_ACCOUNT, _KEY = "dummyaccount", b"dummy-key"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    server = S3Server(port)
    settings = {
        "MINIO_ROOT_USER": server.environment["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": server.environment["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with serving(
        "minio", "server", "data", f"--address=127.0.0.1:{port}", port=port, folder=folder, env=settings
    ):
        yield server


@pytest.fixture
def minio_bucket(minio):
    import boto3

    with minio.in_environment():
        name = _new_name()
        boto3.Session().client("s3", endpoint_url=minio.endpoint).create_bucket(Bucket=name)
        yield f"s3://{name}"


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The emulator's port."""
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    with serving(
        "azurite-blob",
        *("--blobHost=127.0.0.1", f"--blobPort={port}", "--silent"),
        *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"),
        port=port,
        folder=folder,
        env={"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{base64.b64encode(_KEY).decode()}"},
    ):
        yield port


@pytest.fixture
def azure_container(azurite, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("AZURE_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", _ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(_KEY).decode())
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{azurite}/{_ACCOUNT}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    name = _new_name()
    _create_container(azurite, name)
    return f"az://{name}"


def _new_name():
    return f"b{uuid.uuid4().hex[:12]}"


def _create_container(port, name):
    """Send Azure's Create Container request, signed with the account's shared key."""
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    path = f"/{_ACCOUNT}/{name}"
    unset = [""] * 11  # The standard headers that a signature covers.
    lines = ["PUT", *unset, *map(":".join, headers.items()), f"/{_ACCOUNT}{path}", "restype:container"]
    signature = base64.b64encode(hmac.digest(_KEY, "\n".join(lines).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {_ACCOUNT}:{signature}"
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"{path}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
    connection.close()
