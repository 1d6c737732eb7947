"""The Python in the README and the manual runs, and the links between the pages lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill as sm

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks_of(page, language):
    return re.findall(rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def python_of(page):
    return "\n".join(blocks_of(page, "python"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "train.py").write_text(python_of(TUTORIAL))
    result = subprocess.run(
        ["sh", "-ec", "".join(blocks_of(TUTORIAL, "sh"))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for shown in blocks_of(TUTORIAL, "text"):
        assert shown in result.stdout
    assert float(re.search(r"accuracy: (.*)", result.stdout)[1]) > 0.9


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_python_runs(page, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/make_samples.py", "samples"], cwd=tmp_path, check=True)
    (tmp_path / "page.py").write_text(python_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    listed = re.findall(r":: shardmill\.(\w+)", (ROOT / "docs/reference/python.rst").read_text())
    assert set(dir(sm)) <= set(listed)
