"""The command line, `help()` and editors all show the options as they are defined."""

import inspect
import pydoc
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click
import numpy as np
import pytest

import shardmill as sm
from shardmill import preprocessors
from shardmill.cli.commands import shardmill as commands
from shardmill.options import OPTIONS
from shardmill.tasks.jobs.options import ReadOptions, RunOptions, WriteOptions

ROOT = Path(__file__).parents[1]


def test_every_field_has_its_help():
    fields = {name for record in (ReadOptions, WriteOptions, RunOptions) for name in record.__struct_fields__}
    assert fields - OPTIONS.keys() == {"revision"}


def test_the_types_for_editors_are_up_to_date():
    written = subprocess.check_output([sys.executable, ROOT / "deploy/write_keywords.py"], text=True)
    assert written == (ROOT / "shardmill/keywords.py").read_text(), "run `make keywords`"


@pytest.mark.parametrize("name", ["convert", "submit", "inspect", "merge"])
def test_a_call_and_its_command_show_the_same_options(name):
    call, command = getattr(sm, name), commands.commands[name]
    shown = {parameter.name: parameter for parameter in command.get_params(click.Context(command))}
    keywords = inspect.signature(call).parameters.keys() & OPTIONS.keys()
    assert "shard_size" in keywords
    assert keywords - {"set"} == shown.keys() & OPTIONS.keys()
    for keyword in keywords - {"set"}:
        assert f"{keyword}: {shown[keyword].help}" in pydoc.render_doc(call)


@pytest.mark.parametrize(
    ("call", "offered", "withheld"),
    [
        (sm.read, "include", "format"),
        (sm.write, "format", "workers"),
        (sm.Frame.convert, "on_error", "include"),
        (sm.Frame.submit, "queue", "include"),
    ],
)
def test_other_calls_show_only_what_they_take(call, offered, withheld):
    assert inspect.signature(call).parameters.keys() & {offered, withheld, "options"} == {offered}


def test_write_refuses_an_option_that_it_would_ignore(out):
    with pytest.raises(sm.UsageError, match="write has no option 'queue'"):
        sm.write({"x": [1]}, out, queue="big")


def test_the_examples_in_docstrings_run(tmp_path, monkeypatch):
    subprocess.run([sys.executable, ROOT / "examples/make_samples.py", tmp_path / "samples"], check=True)
    monkeypatch.chdir(tmp_path)
    names = {name: getattr(preprocessors, name) for name in preprocessors.__all__}
    calls = [sm.convert, sm.merge, sm.inspect, sm.verify, sm.write, sm.read, sm.batch_function, sm.Frame]
    calls += [sm.Frame.convert, sm.Frame.map_batches, *filter(inspect.isclass, names.values())]
    scope = {"sm": sm, "np": np, **names}
    for call in calls:
        example = re.search(r"^Example:\n((?: .*\n?)+)", inspect.getdoc(call), re.M)[1]
        exec(textwrap.dedent(example), scope)
