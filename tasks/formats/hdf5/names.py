"""HDF5 names are bytes; ours are text that can be stored and shown."""

import re
from collections.abc import Callable


def to_text(name: bytes) -> str:
    """Decode an HDF5 name. Bytes that are not UTF-8 are spelled out, as in `caf\xe9`."""
    return name.decode(errors="backslashreplace")


def to_bytes(name: str, exists: Callable[[bytes], bool]) -> bytes:
    """Undo `to_text`, unless something really has a name with such a backslash in it."""
    literal = name.encode()
    if "\\x" not in name or exists(literal):
        return literal
    return re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), literal)
