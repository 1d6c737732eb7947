"""Read a committed dataset."""

from shardmill.dataset.core import Dataset, open
from shardmill.dataset.joining import concat

__all__ = ["Dataset", "concat", "open"]
