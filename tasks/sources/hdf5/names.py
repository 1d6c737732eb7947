"""HDF5 names are bytes; ours are text that can be stored and shown."""

import re


def to_text(name: bytes) -> str:
    r"""Bytes that are not UTF-8 are spelled out, as in `caf\xe9`."""
    return name.decode(errors="backslashreplace")


def unescaped(name: str) -> bytes:
    """The bytes that `to_text` would have spelled as `name`."""
    return re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), name.encode())
