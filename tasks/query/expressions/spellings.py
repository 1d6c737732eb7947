"""Translate what users of NumPy, pandas and torch write into operations, or into advice."""

from collections.abc import Callable
from typing import Any

import numpy as np

ALIASES = {
    "amin": "min",
    "amax": "max",
    "around": "round",
    "concat": "concatenate",
    "flatten": "ravel",
    "permute": "transpose",
    "unsqueeze": "expand_dims",
}
CLIP_KEYWORDS = {"a_min": "min", "a_max": "max", "lower": "min", "upper": "max"}
REMEDIES = {
    "dot": "use the operator @",
    "hstack": "use np.concatenate, with an axis",
    "map": "index a table, as in constant(names)[x.index_in(keys)], with constant from shardmill.frame",
    "vstack": "use np.stack or np.concatenate",
    "view": "use as_complex() to join pairs, or astype to convert",
    "shift": "a row cannot see other rows, so read runs of them with a dataset's windows",
}
FRAME_REMEDIES = {
    "apply": "use df.map_batches",
    "drop_duplicates": "use df.unique",
    "dropna": "write df[df.a.notna()]",
    "merge": "use df.join",
    "query": "use df.filter",
    "sort_values": "use df.sort",
    **dict.fromkeys(
        ("groupby", "split", "summary", "to_arrow", "to_pandas"),
        "call it on the dataset that df.convert gives",
    ),
}


def _isna(x: Any) -> Any:
    return x.is_null() | (x != x)


# As methods, these mean what they do in pandas, where NaN is missing too.
METHODS: dict[str, Callable[..., Any]] = {
    "between": lambda x, left, right: (x >= left) & (x <= right),
    "fillna": lambda x, value: x.where(x == x, value).fill_null(value),
    "isna": _isna,
    "isnull": _isna,
    "len": lambda x: x.str_len(),
    "notna": lambda x: ~_isna(x),
    "notnull": lambda x: ~_isna(x),
    "where": lambda x, condition, other=None: np.where(condition, x, other),
}
