"""Read a committed dataset."""

from shardmill.dataset.concatenation import concat
from shardmill.dataset.core import Dataset, open

__all__ = ["Dataset", "concat", "open"]
