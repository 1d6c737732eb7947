"""What the readers of all versioned tables share."""

import posixpath
import re
from collections.abc import Sequence

from shardmill.storage.errors import (
    InputError,
    ShardmillError,
    SnapshotLost,
    StorageError,
    TransientError,
    UsageError,
)
from shardmill.storage.stores import is_url
from shardmill.tasks.readers.listing import ListedInput, ListingRequest

SENTENCE = "A row is one row of a table."
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def client_options(address: str) -> dict[str, str]:
    """Return the storage options for a table's library. Only an endpoint that the user names can be HTTP."""
    return {"allow_http": "true"} if is_url(address) else {}


def table_name(address: str) -> str:
    """The name that a table's sources begin with."""
    return posixpath.basename(address.rstrip("/"))


def with_empty_input(request: ListingRequest, listed: Sequence[ListedInput]) -> list[ListedInput]:
    """Put before the listed inputs the one that a dataset has from when the table was empty.

    That input has the table's own name, and gives the columns and no rows. Without it, `append` refuses.
    """
    name = table_name(request.address)
    is_empty = any(one.name == name for one in listed)
    return [*(one for one in request.held if one.name == name and not is_empty), *listed]


def unsupported(address: str, feature: str, remedy: str) -> UsageError:
    """Return the error for a table that has a feature which no reader here has."""
    return UsageError(f"{address} uses {feature}, which cannot be read: {remedy}")


def vanished(address: str, what: str) -> SnapshotLost:
    """Return the error for a file or a version that has gone since the table was listed."""
    return SnapshotLost(
        f"{address} no longer has {what}, which the version being read needs: if the table was cleaned up "
        "meanwhile, run again to read its newest version; otherwise restore it from a copy"
    )


def client_failure(
    error: Exception, address: str, kind: type[ShardmillError], problem: str
) -> ShardmillError:
    """Turn a client's error into one of this `kind`, unless an object store is to blame.

    A failed request is only summed up, since clients quote its signed URL and the keys in the server's reply.
    """
    text = " ".join(re.sub(r"\x1b\[\d+m|↳", "", str(error)).split())
    if not is_url(address) or not re.search(r"https?://", text):
        return kind(f"{problem} ({text})")
    if not (status := re.search(r"status code:? (\d{3})", text)):
        return TransientError(f"the connection to {address} failed: check the network and the endpoint")
    code = re.search(r"<Code>([\w.]+)</Code>", text)
    answer = f"the server of {address} answered HTTP {status[1]}{f' {code[1]}' if code else ''}"
    if int(status[1]) in PASSING_STATUSES:
        return TransientError(f"{answer}: try again later")
    return StorageError(f"{answer}: check the address and the credentials")


def read_failure(error: Exception, address: str) -> ShardmillError:
    """The error for an input that a client could not read. Only a local one can be blamed, and so skipped."""
    if is_url(address):
        return client_failure(error, address, StorageError, f"cannot read {address}")
    return client_failure(error, address, InputError, "it seems damaged, so restore the table from a copy")
