"""A shuffled epoch from MinIO, beside litdata: PYTHONPATH=tests python -m benchmarks.training_s3 FOLDER

A proxy on loopback delays each request and counts the bytes. The server shares the machine's cores with
the reader. Rows are sorted into 100 classes, and "classes" is how many a batch has on average: a full
permutation gives 92. It needs Linux, deploy/install-services.sh and the dependency group `bench`.
"""

import argparse
import contextlib
import fcntl
import os
import socket
import socketserver
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import boto3
import numpy as np

import shardmill as sm
from benchmarks.training import BATCH, ROWS, in_new_process, written
from support.s3 import S3Server
from support.servers import free_port
from support.services import serving

CLASSES = 100
PIPE_BYTES = 1 << 20


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.target_port, self.delay = target_port, 0.0
        self.sent: list[int] = []


class Relay(socketserver.BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            for end in (self.request, target):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            (replies := threading.Thread(target=self._pass_replies, args=[target], daemon=True)).start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(PIPE_BYTES):
                    time.sleep(self.server.delay if data.startswith((b"GET ", b"HEAD ")) else 0)
                    target.sendall(data)
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _pass_replies(self, target: socket.socket) -> None:
        """`splice` copies nothing, and so leaves the cores to the server and the reader."""
        outlet, inlet = os.pipe()
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        with open(outlet, "rb"), open(inlet, "wb"), contextlib.suppress(OSError):
            while left := os.splice(target.fileno(), inlet, PIPE_BYTES):
                self.server.sent.append(left)
                while left:
                    left -= os.splice(outlet, self.request.fileno(), left)
            self.request.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def minio_behind_proxy(folder: str) -> Iterator[Proxy]:
    with Proxy(port := free_port()) as proxy:
        server = S3Server(proxy.server_address[1])
        settings = {
            "MINIO_ROOT_USER": server.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": server.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        arguments = ["server", "data", f"--address=127.0.0.1:{port}"]
        with serving("minio", *arguments, port=port, folder=folder, env=settings), server.in_environment():
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()


def read_shardmill(cache: str | None) -> Iterator[Any]:
    batches = sm.open("s3://data/shardmill", cache=cache).batches(BATCH, shuffle=True, columns=["x", "label"])
    return (batch["label"] for batch in batches)


def read_on_ranks(_: None) -> Iterator[Any]:
    """Two ranks of two workers, one rank after the other, so that they can share nothing."""
    from torch.utils.data import DataLoader

    for rank in range(2):
        options: Any = {"shuffle": True, "seed": 0, "rank": rank, "world_size": 2, "columns": ["x", "label"]}
        batches = sm.open("s3://data/shardmill").to_torch(BATCH, **options)
        loader = DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="fork")
        yield from (batch["label"].numpy() for batch in loader)


def read_litdata(cache: str) -> Iterator[Any]:
    from litdata import StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # Its fastest client has no setting for this.
    dataset = StreamingDataset("s3://data/litdata", cache_dir=cache, shuffle=True)
    items = iter(dataset)
    for _ in range(len(dataset) // BATCH):
        batch = [next(items) for _ in range(BATCH)]
        np.stack([item["x"] for item in batch])
        yield np.array([item["label"] for item in batch])


def epoch(read: Callable[[Any], Iterator[Any]], cache: str | None) -> tuple[float, float]:
    """Rows a second, and classes in a batch."""
    __import__({read_litdata: "litdata", read_on_ranks: "torch"}.get(read, "shardmill.dataset"))
    started = time.perf_counter()
    labels = list(read(cache))
    seconds, rows = time.perf_counter() - started, sum(map(len, labels))
    assert (np.sort(np.concatenate(labels)) == np.arange(rows)).all()
    return rows / seconds, float(np.mean([len(np.unique(batch * CLASSES // rows)) for batch in labels]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--row", default="8kB", choices=ROWS)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    places = {
        name: written(options.folder, options.row, name, options.gigabytes)
        for name in ("shardmill", "litdata")
    }
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch, minio_behind_proxy(scratch) as proxy:
        client, sizes = boto3.client("s3"), dict.fromkeys(places, 0)
        client.create_bucket(Bucket="data")
        for name, place in places.items():
            for path in filter(Path.is_file, place.rglob("*")):
                client.upload_file(str(path), "data", f"{name}/{path.relative_to(place)}")
                sizes[name] += path.stat().st_size
        os.sync()
        proxy.delay = options.delay

        def report(label: str, read: Callable[[Any], Iterator[Any]], cache: str | None = None) -> None:
            proxy.sent.clear()
            rate, classes = in_new_process(epoch, read, cache)
            fetched = sum(proxy.sent) / sizes["litdata" if read is read_litdata else "shardmill"]
            print(f"| {label} | {rate:,.0f} | {fetched:.3f} | {classes:.1f} |", flush=True)

        print("| Reader | Rows/s | Fetched / stored | Classes |\n|---|---|---|---|")
        for _ in range(options.repeats):
            report("shardmill", read_shardmill)
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                report("litdata", read_litdata, cache)
        report("shardmill, 2 ranks of 2 workers", read_on_ranks)
        report("shardmill, filling a cache", read_shardmill, f"{scratch}/cache")
        report("shardmill, from the cache", read_shardmill, f"{scratch}/cache")


if __name__ == "__main__":
    main()
