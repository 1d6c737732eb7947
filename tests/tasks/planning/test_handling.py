"""People move, rename, copy, link, unmount and edit their files. No row may be lost, doubled or stale.

`SHARDMILL_SEEDS=200` runs more seeds than the quick share.
"""

import itertools
import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from shardmill.arguments import make_spec
from support import convert, run, verify, write_h5
from support.datasets import numbers

NAMES = [f"{folder}{letter}.h5" for folder in ("", "day1/", "day2/", "day2/deep/") for letter in "abc"]
ACTIONS = [
    *["add"] * 3,
    *["move"] * 2,
    "edit",
    "delete",
    "replace",
    "chmod",
    "link",
    "backup",
    "unmount",
    "tree",
]


class Disk:
    """An input folder. Each version of a file holds its own number, in one row or in too many to checksum."""

    def __init__(self, folder, choose):
        self.folder, self.choose, self.serial = folder, choose, itertools.count(1)
        self.files, self.rows, self.unmounted = {}, {}, None
        self.edits = {}  # The version that each file had before its last edit.
        self.litter = []  # Links and backups, which the user does not mean as data.

    def path(self, name):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def write(self, name):
        self.files[name] = version = next(self.serial)
        self.rows[version] = self.choose.choice([1, 1, 1, 33_000])
        write_h5(self.path(name), {"n": np.full(self.rows[version], version)})
        os.utime(self.path(name), (0, self.choose.choice([0, version])))  # Some programs reset the time.

    def handle(self):
        free = self.choose.choice([name for name in NAMES if name not in self.files] or [None])
        name = self.choose.choice(sorted(self.files) or [None])
        action = self.choose.choice(ACTIONS)
        if action == "add" or not name:
            return free and self.write(free)
        path = self.path(name)
        if action == "edit":
            self.edits[name] = self.files[name]
            self.write(name)
        elif action == "delete":
            path.unlink()
            del self.files[name]
        elif action == "move" and free:
            self.choose.choice([os.rename, shutil.copy])(path, self.path(free))
            path.unlink(missing_ok=True)
            self.files[free] = self.files.pop(name)
        elif action == "replace":
            os.replace(shutil.copy(path, self.path("copy")), path)
        elif action == "chmod":
            path.chmod(self.choose.choice([0o600, 0o640]))
        elif action == "link":
            self.litter.append(self.choose.choice([name, os.path.dirname(name) or name]))
        elif action == "backup":
            shutil.copy(path, f"{path}.bak")
        elif action == "unmount":
            self.unmounted = self.choose.choice(["day1", "day2"])
        elif action == "tree":
            self.folder = self.folder.rename(self.folder.with_name(f"in{next(self.serial)}"))
        return None

    def convert(self, out, **options):
        """Run a job with the links in place and any absent disk away. Returns also the files that it saw."""
        disk, away = self.folder / (self.unmounted or "none"), self.folder.with_name("away")
        if is_away := disk.exists():
            disk.rename(away)
            disk.mkdir()
        links = [self.folder / f"latest{number}" for number in range(len(self.litter))]
        for link, target in zip(links, self.litter, strict=True):
            if (self.folder / target).exists():
                link.symlink_to(target)
        outcome = run(make_spec("convert", self.folder, out, rows="slices", **options))
        seen = {name: version for name, version in self.files.items() if (self.folder / name).exists()}
        for link in links:
            link.unlink(missing_ok=True)
        if is_away:
            disk.rmdir()
            away.rename(disk)
        return outcome, seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDMILL_SEEDS", 6))))
def test_the_dataset_holds_what_the_user_meant_and_every_loss_is_reported(seed, tmp_path, out):
    choose = random.Random(seed)
    disk = Disk(tmp_path / "in", choose)
    for name in choose.sample(NAMES, 4):
        disk.write(name)
    last_seen, last_folder = disk.convert(out)[1], disk.folder
    before = Counter(numbers(out))
    for _ in range(10):
        disk.unmounted = None
        for _ in range(choose.choice([0, 1, 2, 3])):
            disk.handle()
        mode, delete = choose.choice(["create", "append", "append", "sync", "sync"]), choose.random() < 0.3
        outcome, seen = disk.convert(out, mode=mode, delete=delete)
        after = Counter(numbers(out))
        fresh = Counter({version: disk.rows[version] for version in seen.values()})
        missing = {name for name, version in last_seen.items() if version not in fresh and version in before}

        if outcome.state == "failed":
            assert (outcome.exit_status, after) == (2, before), outcome.message
            if seen and mode == "sync":
                assert not delete
                assert "--delete" in outcome.message
            if seen:
                assert fresh != before
                assert mode == "create" or before - fresh
            continue
        assert after == (before | fresh if mode == "append" else fresh)
        if mode == "append" and disk.folder == last_folder:  # An edit is refused, or stale rows would stay.
            assert not [name for name in seen if disk.edits.get(name) == last_seen.get(name, 0) not in fresh]
        if mode == "sync":
            assert verify(out) == []
            emptied = {name for name in last_seen if name.startswith(f"{disk.unmounted}/")}
            assert delete or not emptied or not emptied <= missing - seen.keys()
        if changes := outcome.changes:
            lost, gained = (
                changes.dropped.rows + changes.replaced_rows,
                changes.added.rows + changes.redone.rows,
            )
            assert after.total() == before.total() - lost + gained
            assert (before - after).total() <= lost
            assert changes.dropped.rows <= (before - after).total()
        else:
            assert after == before
        before, last_seen, last_folder = after, seen, disk.folder
    if disk.files:
        disk.unmounted = None
        disk.convert(out, mode="sync", delete=True)
        assert Counter(numbers(out)) == Counter(convert(disk.folder, tmp_path / "fresh", rows="slices")["n"])
