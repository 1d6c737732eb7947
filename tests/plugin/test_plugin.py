"""The manual's example, found through the entry point that the manual declares."""

import gzip
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import shardmill as sm
from shardmill import plugin
from support import cli

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text().partition("## Adding a sink")[0]
FIRST_EXAMPLE = Path(__file__).with_name("fasta_of_release_0_1.py").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def block(language):
    return blocks(language)[0]


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **keywords)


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


@pytest.mark.parametrize("code", [block("python"), FIRST_EXAMPLE], ids=["today", "release 0.1"])
def test_the_example_converts_and_verifies(installed, out, tmp_path, code):
    (tmp_path / "site/shardmill_fasta.py").write_text(code)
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


def test_the_manuals_tests_pass_outside_this_project(installed, tmp_path):
    (tmp_path / "test_mine.py").write_text("\n".join(blocks("python")[1:]))
    environment = installed["env"] | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = python("-m", "pytest", "-v", "test_mine.py", env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert all(f"{suite}::test_" in result.stdout for suite in ("TestFasta", "TestScratch"))


def test_declaring_a_format_loads_no_heavy_library():
    code = "import sys; from shardmill.plugin import Format; print(*sys.modules)"
    assert not {"numpy", "pyarrow", "pytest"} & set(python("-c", code, check=True).stdout.split())


@pytest.mark.parametrize("package", [sm, plugin])
def test_editors_see_the_names_that_exist(package):
    declared = re.findall(r"^    from (\S+) import (\w+) as", Path(package.__file__).read_text(), re.M)
    assert sorted(name for _, name in declared) == dir(package)
    for module, name in declared:
        assert getattr(package, name) is getattr(sys.modules[module], name)


def test_the_other_names_of_release_0_1_remain():
    from shardmill.tasks.sources import Format, stream, tree

    assert Format(source="a:B", extensions=(".b",)) == plugin.Format("a:B", (".b",))
    assert stream.Stretch(nbytes=8, rows=2, detail=b"x") == plugin.Split.of(8, 2, b"x")
    assert (stream.Outline, tree.Tree, tree.TreeSource) == (plugin.Outline, plugin.Tree, plugin.TreeReader)
