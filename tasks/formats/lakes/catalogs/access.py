"""Reach a catalog, and the files that it grants. Tokens, keys and signed URLs stay in this process."""

import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from email.message import Message
from typing import NamedTuple

from shardmill.storage.errors import StorageError, TransientError, UsageError
from shardmill.storage.stores import Blob
from shardmill.storage.stores.ranges import RemoteBlob
from shardmill.tasks.formats.lakes.base import PASSING_STATUSES
from shardmill.tasks.formats.lakes.data_files import open_in_table

_TIMEOUT_SECONDS = 120


class Refusal(StorageError):
    """A server refused a request."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Reply(NamedTuple):
    body: bytes
    headers: Message


def request(
    url: str, server: str, *, token: str = "", body: bytes | None = None, headers: Mapping[str, str] = {}
) -> Reply:
    """GET a URL, or POST a JSON `body`. Errors call it `server`, and quote neither the URL nor the reply."""
    if not re.match(r"https?://", url):
        raise UsageError(f"the address of {server} must begin with https://")
    try:
        message = urllib.request.Request(url, body, {"Content-Type": "application/json"} if body else {})
        message.headers.update(headers)
        if token:  # A redirect must not take it to another host.
            message.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.build_opener().open(message, timeout=_TIMEOUT_SECONDS) as response:
            return Reply(response.read(), response.headers)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code in PASSING_STATUSES:
            raise TransientError(
                f"{server} is failing or busy (HTTP {error.code}): try again later"
            ) from None
        remedy = (
            "renew the token, or ask for access" if error.code in (401, 403) else "check the name and version"
        )
        raise Refusal(f"{server} answered HTTP {error.code}: {remedy}", error.code) from None
    except (ValueError, http.client.InvalidURL):
        raise UsageError(f"the address or the token of {server} has a character that HTTP forbids") from None
    except (OSError, http.client.HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise TransientError(f"the connection to {server} failed ({cause}): check the network") from None


def three_names(address: str, form: str) -> list[str]:
    """Split the `A.B.C` of an address."""
    scheme, _, name = address.partition("://")
    if not re.fullmatch(r"[^./?]+(\.[^./?]+){2}", name):
        raise UsageError(f"{address} is not the name of a table: write it as {scheme}://{form}")
    return name.split(".")


class Grant(NamedTuple):
    """Where a table is, and the keys to it. With none, the environment's are used."""

    folder: str
    credentials: dict[str, str]  # Under the names that obstore and deltalake share.

    def open(self, path: str) -> Blob:
        return open_in_table(self.folder, path, self.credentials)


def azure_credentials(folder: str, signature: str) -> dict[str, str]:
    """The credentials for `abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/...`."""
    account = folder.partition("@")[2].partition(".")[0]
    return {"azure_storage_account_name": account, "azure_storage_sas_key": signature}


def renewing(open_blob: Callable[[], Blob], renew: Callable[[], object]) -> Blob:
    """Open a file whose grant may expire at any moment. Each refusal is tried once more, after `renew`."""
    try:
        blob = open_blob()
    except (StorageError, PermissionError, FileNotFoundError):
        renew()
        blob = open_blob()
    if blob.path:
        return blob

    def fetch(start: int, stop: int) -> memoryview:
        nonlocal blob
        try:
            return memoryview(blob.read(start, stop - start))
        except (StorageError, PermissionError):
            renew()
            blob = open_blob()
            return memoryview(blob.read(start, stop - start))

    return RemoteBlob(blob.size, memoryview(b""), fetch)
