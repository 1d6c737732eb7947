"""How a format is declared. This module loads quickly, for a job imports it to recognise its files."""

import re
from typing import NamedTuple

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$", re.IGNORECASE)


class Format(NamedTuple):
    """How to recognise a format's files, and what reads them."""

    reader: str  # "module:Class"
    extensions: tuple[str, ...] = ()  # In lower case, with the dot.
    # A regular expression for how a file's first 512 bytes begin, or a "module:function" that takes a `Blob`.
    signature: bytes | str = b""
    compressed: bool = False  # Whether a suffix such as `.gz` may follow the extension.
    markers: tuple[str, ...] = ()  # A folder that holds one of these files is itself one input.
