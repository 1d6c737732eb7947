"""Find out which user of this machine is at the other end of a loopback connection."""

import contextlib
import ipaddress
import struct
from collections.abc import Iterator
from typing import NamedTuple

_CLOSED = -1


class _Socket(NamedTuple):
    local: str  # An address and a port, in hexadecimal.
    remote: str
    user: int


def peer_user(client: tuple[str, int], server_port: int) -> int | None:
    """Return the client's user id, or -1 if it has hung up. Only Linux says: elsewhere it is None."""
    address, port = ipaddress.ip_address(client[0]), f":{server_port:04X}"
    forms = [address.packed]
    if address.version == 4:  # An IPv6 socket can make an IPv4 connection too.
        forms.append(ipaddress.IPv6Address(f"::ffff:{address}").packed)
    ends = [
        "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", form)) + f":{client[1]:04X}"
        for form in forms
    ]
    for found in _sockets(f":{client[1]:04X}"):
        if found.local in ends and found.remote.endswith(port):
            return found.user
    # A reset removes both ends. If ours is still listed, the client is on the host of this virtual machine.
    ours = [found for found in _sockets(port) if found.local.endswith(port)]
    return _CLOSED if ours and not any(found.remote in ends for found in ours) else None


def _sockets(port: str) -> Iterator[_Socket]:
    """Yield the sockets that have this port at either end."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for line in (line for line in lines if f"{port} " in line):
                _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
                yield _Socket(local, remote, _CLOSED if inode == "0" else int(user))
