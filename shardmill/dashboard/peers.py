"""Which user of this machine is at the other end of a loopback connection."""

import contextlib
import ipaddress
import struct

_CLOSED = -1


def peer_user(client: tuple[str, int], server_port: int) -> int | None:
    """The user's id, or -1 if the client has hung up. None if the system does not say: only Linux does."""
    address = ipaddress.ip_address(client[0])
    tables = {"tcp6": address.packed}
    if address.version == 4:  # An IPv6 socket can make an IPv4 connection too.
        tables = {"tcp": address.packed, "tcp6": ipaddress.IPv6Address(f"::ffff:{address}").packed}
    for table, packed in tables.items():
        wanted = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{client[1]:04X}"
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as sockets:
            for line in (line for line in sockets if wanted in line):
                _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
                if local == wanted and remote.endswith(f":{server_port:04X}"):
                    return _CLOSED if inode == "0" else int(user)
    return None
