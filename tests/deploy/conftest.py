import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.servers import PYTHONPATH, free_port
from support.traps import Inputs

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Every platform here is Linux.


class Site(contextlib.ExitStack):
    """Runs deployed commands as plain processes, with their addresses and paths moved to the test's own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.redis_port, self.dashboard_port = folder, free_port(), free_port()
        self.moves = {
            "0.0.0.0": "127.0.0.1",
            "8765": str(self.dashboard_port),
            "/tmp/": f"{folder}/",
            "/opt/shardmill/bin/": f"{folder}/bin/",
        }
        (folder / "bin").mkdir()
        self.install("python", f'exec "{sys.executable}" "$@"')
        self.install(
            "shardmill",
            '[ "$1" = worker ] && set -- "$@" --import=support.trapped\nexec python -m shardmill "$@"',
        )
        loopback = f"--bind 127.0.0.1 --port {self.redis_port}"
        self.install("redis-server", f'exec {shutil.which("redis-server")} "$@" {loopback}')
        self.install("redis-cli", f'exec {shutil.which("redis-cli")} -p {self.redis_port} "$@"')
        self._processes = []

    def install(self, name, script):
        program = self.folder / "bin" / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def start(self, command, environment):
        inherited = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "PYTHONPATH": PYTHONPATH}
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                list(map(self.moved, command)),
                env=inherited | {name: self.moved(value) for name, value in environment.items()},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        self.callback(_kill, process)
        return process

    def moved(self, text):
        """Only text is moved: a `Path` is the test's own."""
        if isinstance(text, Path):
            return str(text)
        # A secret may happen to hold the digits of a port.
        for old, new in self.moves.items():
            text = re.sub(rf"(?<!\w){re.escape(old)}", new, text)
        return text

    def passes(self, service):
        """What each of the service's probes says."""
        return {self.start(probe, service.environment).wait() == 0 for probe in service.probes}

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def running(self):
        roots = [psutil.Process(process.pid) for process in self._processes if process.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def public_text(self):
        """The logs, and the command lines that any user of the machine could read."""
        lines = [self.log]
        for process in self._processes:
            lines += process.args
        for process in self.running():
            with contextlib.suppress(psutil.NoSuchProcess):
                lines += process.cmdline()
        return "\n".join(lines)


def _kill(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
        print(site.log[-4000:])  # Shown if the test fails.


@pytest.fixture
def inputs(tmp_path):
    return Inputs(tmp_path / "in")
