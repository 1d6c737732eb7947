"""Find and run the programs that deploy/install-services.sh installs, for tests marked `services`."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

from support.servers import until

SERVICES = Path(os.environ.get("SHARDMILL_SERVICES") or Path.home() / ".cache/shardmill/services")


def program(name):
    """The path of an installed program, such as `minio`."""
    found = sorted(SERVICES.glob(f"*/bin/{name}"))
    assert found, f"{name} is not in {SERVICES}: run deploy/install-services.sh"
    return str(found[0])


@contextlib.contextmanager
def serving(name, *arguments, port, folder, env=None):
    """Run an installed server for the length of the block, which starts once its loopback `port` is open."""
    log = Path(folder, f"{name}.log")
    with log.open("wb") as output:
        server = subprocess.Popen(
            [program(name), *map(str, arguments)],
            env={**os.environ, **(env or {})},
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_listening():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        until(is_listening)
        yield server
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
