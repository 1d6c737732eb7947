"""Random chains of joins, expansions and reorderings, each with the rows that plain Python gives."""

import itertools

import numpy as np

import shardmill as sm
from shardmill.tasks.query.reordering.orders import random_keys
from support import write_h5

LABELS = {0: [10, 11], 1: [12], 3: [13]}


def join(frame, runs, folder):
    lines = [f"{key},{label}" for key, labels in LABELS.items() for label in labels]
    (folder / "labels.csv").write_text("\n".join(["key,label", *lines, ",99"]))
    return frame.join(sm.read(folder / "labels.csv"), "key", many=True), _expanded(
        runs, lambda row: [{"label": label} for label in LABELS.get(row["key"], [None])]
    )


def load(frame, runs, folder):
    write_h5(folder / "squares.h5", {"square": np.arange(5) ** 2})
    return frame.assign(square=sm.load("squares.h5", "square", frame["key"], root=folder)), _expanded(
        runs, lambda row: [{"square": row["key"] ** 2}]
    )


def explode(frame, runs, _):
    return frame.assign(half=np.stack([frame["key"], -frame["key"]])).explode("half"), _expanded(
        runs, lambda row: [{"half": row["key"]}, {"half": -row["key"]}]
    )


def patches(frame, runs, _):
    return frame.patches("x", 2), _expanded(
        runs, lambda row: [{"x": row["x"][at : at + 2], "x.start": [at]} for at in (0, 2)]
    )


def windows(frame, runs, _):
    def padded(run):
        return [
            row | {"ids": [row["id"], (after or row)["id"]], "ids.is_pad": [False, not after]}
            for row, after in itertools.zip_longest(run, run[1:])
        ]

    return frame.assign(ids=frame["id"]).windows({"ids": 2}, pad="edge"), list(map(padded, runs))


def where(frame, runs, _):
    return frame.filter("id % 7 != 3"), _kept(runs, lambda row: row["id"] % 7 != 3)


def unique(frame, runs, _):
    firsts = {(row["id"] // 2): row for row in reversed(_rows(runs))}
    frame = frame.assign(pair=frame["id"] // 2).unique("pair").drop("pair")
    return frame, _kept(runs, lambda row: firsts[row["id"] // 2] is row)


def shuffle(frame, runs, _):
    rows = _rows(runs)
    return frame.shuffle(1), _runs(rows[at] for at in random_keys(1, 0, len(rows)).argsort())


def sort(frame, runs, _):
    return frame.sort("key", descending=True), _runs(sorted(_rows(runs), key=lambda row: -row["key"]))


def random_chain(folder, seed):
    """Write some files, and return a frame over them and its rows.

    Each step above gets a frame and its runs, the lists of rows that a window may span, and returns both.
    """
    rng, rows = np.random.default_rng(seed), []
    for number, count in enumerate([9, *rng.choice([0, 1, 20], 2)]):
        columns = {
            "id": np.arange(count) + 100 * number,
            "key": rng.permutation(np.arange(count, dtype="i4") % 5),
            "x": rng.random((count, 4), "f4"),
        }
        write_h5(folder / "in" / f"{number}.h5", columns)
        rows += [
            {name: values[at].tolist() for name, values in columns.items()} | {"_source": f"{number}.h5"}
            for at in range(count)
        ]
    kinds = [join], [load, where, unique], [explode, patches], [windows], [shuffle, sort]
    frame, runs = sm.read(folder / "in"), _runs(rows)
    steps = list(rng.permutation([rng.choice(kind) for kind in kinds]))
    if [step for step in steps if step in (where, sort, windows)] == [where, sort, windows]:
        steps.remove(windows)  # They would be refused.
    for step in steps:
        frame, runs = step(frame, runs, folder)
    return frame, _rows(runs)


def _rows(runs):
    return list(itertools.chain(*runs))


def _runs(rows):
    return [list(run) for _, run in itertools.groupby(rows, lambda row: row["_source"])]


def _expanded(runs, additions):
    return [[row | added for row in run for added in additions(row)] for run in runs]


def _kept(runs, is_kept):
    return [list(rows) for run in runs for kept, rows in itertools.groupby(run, is_kept) if kept]
