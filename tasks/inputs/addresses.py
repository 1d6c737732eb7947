"""Check the locations that a user names as inputs. This module loads quickly."""

import os

from shardmill.storage.secrets import remove_secrets
from shardmill.storage.stores import absolute
from shardmill.tasks.formats import FORMATS, all_formats

_STORE_SCHEMES = ("s3", "gs", "az")
_SQLITE = "sqlite:///"  # A path follows.


def reader_of_url(location: str) -> str | None:
    """Name the reader that claims a URL's scheme. Paths, and the URLs of stores, have none."""
    scheme, is_url, _ = location.lower().partition("://")
    if not is_url or scheme in _STORE_SCHEMES:
        return None
    for formats in (lambda: FORMATS, all_formats):  # Other packages' formats are slow to look for.
        if reader := next((name for name, known in formats().items() if scheme in known.schemes), None):
            return reader
    return None


def input_location(given: str | os.PathLike[str]) -> str:
    """Return a location as it is stored: with no secret in it, and the same in any working folder."""
    location = os.fspath(given)
    if not reader_of_url(location):
        return absolute(location)
    url = remove_secrets(location)
    return _SQLITE + os.path.abspath(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else url
