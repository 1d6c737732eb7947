"""What the readers of all versioned tables share."""

import posixpath
from collections.abc import Sequence

from shardmill.storage.errors import UsageError
from shardmill.tasks.readers.listing import ListedInput, ListingRequest, SnapshotLost

SENTENCE = "A row is one row of a table."
# Only an endpoint that the user names can be plain HTTP.
CLIENT_OPTIONS = {"allow_http": "true"}


def table_name(address: str) -> str:
    """The name that a table's sources begin with."""
    return posixpath.basename(address.rstrip("/"))


def with_empty_input(request: ListingRequest, listed: Sequence[ListedInput]) -> list[ListedInput]:
    """Keep the input that stood for a table while it was empty, so that `append` misses nothing.

    That input has the table's own name, and gives the columns and no rows.
    """
    name = table_name(request.address)
    is_empty = any(one.name == name for one in listed)
    return [*(one for one in request.held if one.name == name and not is_empty), *listed]


def unsupported(address: str, feature: str, remedy: str) -> UsageError:
    return UsageError(f"{address} uses {feature}, which cannot be read: {remedy}")


def vanished(address: str, what: str) -> SnapshotLost:
    return SnapshotLost(
        f"{address} no longer has {what}, which the version being read needs: if the table was cleaned up "
        "meanwhile, run again to read its newest version; otherwise restore it from a copy"
    )
