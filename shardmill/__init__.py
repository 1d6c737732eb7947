"""Turn HDF5 and other scientific files into one Arrow dataset, on a laptop or a Celery fleet."""

from typing import TYPE_CHECKING

from shardmill.lazy import export_lazily

if TYPE_CHECKING:
    from shardmill.api import convert as convert
    from shardmill.api import inspect as inspect
    from shardmill.api import merge as merge
    from shardmill.api import verify as verify
    from shardmill.dataset import Dataset as Dataset
    from shardmill.dataset import concat as concat
    from shardmill.dataset import open as open
    from shardmill.exporting import export as export
    from shardmill.frame import Frame as Frame
    from shardmill.frame import batch_function as batch_function
    from shardmill.frame import col as col
    from shardmill.frame import load as load
    from shardmill.frame import range as range
    from shardmill.frame import read as read
    from shardmill.job import Job as Job
    from shardmill.job import submit as submit
    from shardmill.outcomes import JobError as JobError
    from shardmill.storage.errors import ShardmillError as ShardmillError
    from shardmill.storage.errors import StorageError as StorageError
    from shardmill.storage.errors import UsageError as UsageError
    from shardmill.writing import write as write

__version__ = "0.2.0"

# Each name loads its module on first use, so that a command pays only for what it needs.
__getattr__, __dir__ = export_lazily(
    __name__,
    {
        "api": "convert inspect merge verify",
        "dataset": "Dataset concat open",
        "exporting": "export",
        "frame": "Frame batch_function col load range read",
        "job": "Job submit",
        "outcomes": "JobError",
        "storage.errors": "ShardmillError StorageError UsageError",
        "writing": "write",
    },
)
