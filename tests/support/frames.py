"""Run frames in this process, and read their columns back a row at a time."""

import numpy as np

import shardmill as sm
from shardmill.outcomes import raise_if_failed
from shardmill.storage.columns.decode import split_rows
from support import run


def convert_frame(frame, output, performed=None, **options):
    raise_if_failed(run(frame._spec(output, options), performed))
    return sm.open(output)


def rows_of(frame, name):
    return [row[name] for row in frame]


def stored_rows(dataset, name):
    return split_rows(dataset[name], len(dataset))


def as_lists(rows):
    return [None if row is None else np.asanyarray(row).tolist() for row in rows]
