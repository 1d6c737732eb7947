"""Keep the passwords and tokens of URLs out of everything that is stored, queued or printed.

A secret is moved from its URL into an environment variable, which a job's processes inherit. The variable's
name follows from the URL's scheme, user and host, so a stored URL cannot send a secret to any other server.
"""

import os
import re
from urllib.parse import quote, unquote

from shardmill.storage.errors import UsageError
from shardmill.storage.records import digest

_SECRET_NAME = (
    r"(?i)passw(or)?d|passphrase|pwd|secret|token(?![a-z])|credential|(api|access|private).?key"
    r"|authMechanismProperties"  # MongoDB's, which may hold a session token.
)
_PREFIX = "SHARDMILL_SECRET_"


def is_secret(name: str) -> bool:
    """Whether a URL parameter or an option of this name holds a secret."""
    return re.search(_SECRET_NAME, name) is not None


def secret_variable(url: str, name: str = "password") -> str:
    """Name the environment variable that holds a stored URL's password, or its secret of another name."""
    scheme, authority, _ = _split(url)
    return f"{_PREFIX}{digest(scheme, authority)[:16].upper()}_{name}"


def remove_secrets(url: str) -> str:
    """Return the URL without its password and secret parameters, which go into this process's environment.

    Raises `UsageError`, which does not quote the URL, if there is no telling where its password ends.
    """
    scheme, authority, rest = _split(url)
    if ":" in authority and "@" in rest:
        raise UsageError(f"a {scheme}:// URL must spell /, ?, # and @ in its values as %2F, %3F, %23 and %40")
    login, _, host = authority.rpartition("@")
    user, _, password = login.partition(":")
    path, _, query = rest.partition("?")
    secrets = {"password": password} if password else {}
    kept = []
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        if is_secret(name):
            secrets[name] = value
        else:
            kept.append(parameter)
    public = f"{scheme}://{user}{'@' * bool(user)}{host}{path}{'?' * bool(kept)}{'&'.join(kept)}"
    os.environ.update({secret_variable(public, name): unquote(value) for name, value in secrets.items()})
    return public


def secrets_of(url: str) -> dict[str, str]:
    """Return the secrets that this process has for a stored URL, by name: `password`, `token` and so on."""
    prefix = secret_variable(url, "")
    return {name.removeprefix(prefix): value for name, value in os.environ.items() if name.startswith(prefix)}


def redact(text: str) -> str:
    """Blank out every URL's secrets, as a client's error message may quote them."""
    values = [value for name, value in os.environ.items() if name.startswith(_PREFIX) and value]
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "***").replace(quote(value, safe=""), "***")
    return text


def _split(url: str) -> tuple[str, str, str]:
    """Split a URL into scheme, login and host, and the rest. `urlsplit` may quote a password in errors."""
    scheme, _, rest = url.partition("://")
    authority = re.split("[/?#]", rest)[0]
    return scheme.lower(), authority, rest[len(authority) :]
