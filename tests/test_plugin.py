"""The manual's example, found through the entry point that the manual declares."""

import gzip
import os
import re
import tomllib
from pathlib import Path

import pytest

import shardmill as sm
from support import cli

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)[1]


@pytest.fixture
def installed(tmp_path):
    """The environment of a process in which the example is installed, as pip would lay it out."""
    site = tmp_path / "site"
    (info := site / "shardmill_fasta-1.dist-info").mkdir(parents=True)
    (site / "shardmill_fasta.py").write_text(block("python"))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shardmill-fasta\nVersion: 1\n")
    ((group, points),) = tomllib.loads(block("toml"))["project"]["entry-points"].items()
    (info / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items())
    )
    (tmp_path / "genomes").mkdir()
    (tmp_path / "genomes/a.fasta").write_text(">one\nacg\nt\n>two\nGG\n")
    (tmp_path / "genomes/b.fa.gz").write_bytes(gzip.compress(b">three\nta\n"))
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"env": os.environ | {"PYTHONPATH": path}, "cwd": tmp_path}


def test_the_example_converts_and_verifies(installed, out):
    for arguments in (block("sh").split()[1:], ["verify", "out", "--sources"]):
        result = cli(*arguments, **installed)
        assert result.returncode == 0, result.stderr
    assert sm.open(out).to_arrow().to_pydict() == {
        "name": ["one", "two", "three"],
        "sequence": ["ACGT", "GG", "TA"],
        "_source": ["a.fasta", "a.fasta", "b.fa.gz"],
    }


def test_a_broken_package_is_named(installed, tmp_path):
    (tmp_path / "site/shardmill_fasta.py").write_text("import a_missing_library\n")
    result = cli("inspect", "genomes", **installed)
    assert result.returncode == 2
    assert "'fasta' (shardmill_fasta:FORMAT) cannot be loaded" in result.stderr
