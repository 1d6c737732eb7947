"""Take a server's URL apart, and put back the secrets that this process has for it."""

from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from shardmill.storage.errors import UsageError
from shardmill.storage.secrets import secrets_of


class Login(NamedTuple):
    """What a URL says of a server, for a client that takes keyword arguments."""

    host: str
    port: int | None
    user: str | None
    password: str | None
    path: str  # Without its first slash.
    parameters: dict[str, Any]


def login_of(address: str, allowed: Collection[str]) -> Login:
    """Parse a stored URL. Only `allowed` parameters pass, since some of a client's can run programs."""
    url = urlsplit(address)
    parameters = dict(parse_qsl(url.query)) | secrets_of(address)
    password = parameters.pop("password", None)
    if unknown := sorted(parameters.keys() - allowed):
        raise UsageError(
            f"a {url.scheme}:// URL has no parameter {unknown[0]!r}: choose from {', '.join(sorted(allowed))}"
        )
    user = unquote(url.username) if url.username else None
    port = None if "," in url.netloc else url.port  # Kafka takes several brokers.
    return Login(url.hostname or "", port, user, password, unquote(url.path[1:]), parameters)


def with_parameters(address: str, parameters: dict[str, str]) -> str:
    """Add parameters to a URL, for a client that parses it itself."""
    if not parameters:
        return address
    return f"{address}{'&' if '?' in address else '?'}{urlencode(parameters, quote_via=quote)}"
