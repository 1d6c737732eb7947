"""Check the arguments of a call, and make the job's spec from them. This module loads quickly."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, get_origin

import msgspec

from shardmill.options import OPTIONS, STEPS
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import natural_order
from shardmill.storage.records import MANIFESTS, digest
from shardmill.storage.stores import absolute, open_store
from shardmill.tasks.inputs.addresses import input_location
from shardmill.tasks.jobs.options import ReadOptions, RunOptions, WriteOptions, as_settings
from shardmill.tasks.jobs.query import JoinStep, Query, Scan, with_steps
from shardmill.tasks.jobs.spec import Action, JobSpec, check_name, new_run
from shardmill.tasks.jobs.steps import Step

Location: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = Location | Iterable[Location]
Group = TypeVar("Group", bound=msgspec.Struct)

_OPTION_GROUPS = (ReadOptions, WriteOptions, RunOptions)
# An output with one of these endings is meant as a file of that format, which a dataset is not.
_FILE_ENDINGS = {
    (".h5", ".hdf5"): "run `shardmill export --to hdf5`",
    (".tar",): "run `shardmill export --to webdataset`",
    (".lance",): "run `shardmill export --to lance`",
    (".db", ".sqlite"): "run `shardmill export --to sql -o sqlite:///FILE`",
    (".parquet", ".pq"): "add --format parquet for a folder of Parquet files",
}
_STEP_KEYWORDS = [option.name for option in STEPS]


def make_spec(action: Action, inputs: Inputs, output: Location, **keywords: Any) -> JobSpec:
    """Check a call's arguments. The keywords are `set`, `where` and the fields of the groups of options."""
    read, steps, write, options = parse_options(keywords)
    if action == "merge" and (steps or read != ReadOptions()):
        raise UsageError("merge copies rows as they are and takes no read options: use convert")
    return spec_of(action, with_steps(Scan(locate(inputs), read), steps), output, write, options)


def spec_of(
    action: Action, query: Query, output: Location, write: WriteOptions, options: RunOptions
) -> JobSpec:
    """Make the spec of a new run, whose job's id follows from all that shapes the result."""
    check_name(output := absolute(not_empty(output, "the output")))
    check_storable(query, write, options)
    if action in ("convert", "merge"):
        _refuse_file_name(output, write)
    job_id = digest(action, query, output, write)[:12]
    return JobSpec(
        id=job_id, run=new_run(), action=action, query=query, output=output, write=write, options=options
    )


def not_empty(location: Location, what: str) -> Location:
    """Refuse what an unset variable leaves in a script, which would stand for the working folder."""
    if not os.fspath(location):
        raise UsageError(f"{what} is empty text: give a path or a URL, or . for the working folder")
    return location


def check_storable(*settings: msgspec.Struct) -> None:
    """Refuse settings that a job's records cannot hold."""
    try:
        msgspec.msgpack.encode(settings)
    except OverflowError:
        raise UsageError("a number among the options does not fit in 64 bits: give a smaller one") from None
    except UnicodeEncodeError as error:
        raise UsageError(f"{error.object!a} is not UTF-8 text: correct that option") from None


def _refuse_file_name(output: str, write: WriteOptions) -> None:
    """Refuse to start an Arrow dataset under the name of another format's file."""
    for endings, remedy in _FILE_ENDINGS.items():
        is_meant = ".parquet" in endings and write.format
        if output.lower().endswith(endings) and not is_meant and not open_store(output).names(MANIFESTS):
            raise UsageError(f"{output} would be a folder of Arrow files: {remedy}, or choose another name")


def locate(inputs: Inputs) -> tuple[str, ...]:
    """Return the absolute location of each input."""
    is_many = isinstance(inputs, Iterable) and not isinstance(inputs, str | os.PathLike | Mapping)
    locations = tuple(map(_location, inputs if is_many else [inputs]))  # type: ignore[arg-type]
    if not locations:
        raise UsageError("no input was given: name a file, a folder, a glob or a URL")
    # The order of a set differs from run to run, and would make each run another job.
    return tuple(sorted(locations, key=natural_order)) if isinstance(inputs, set | frozenset) else locations


def _location(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            "an input is a path, a URL or a dataset, not rows: "
            "store arrays with shardmill.write, and run a frame with its own convert"
        )
    check_name(location := input_location(not_empty(given, "an input")))
    return location


def parse_options(
    keywords: Mapping[str, Any],
) -> tuple[ReadOptions, tuple[Step | JoinStep, ...], WriteOptions, RunOptions]:
    """Check keywords, and sort them into read options, steps, write options and run options."""
    given = {name: _as_stored(name, value) for name, value in keywords.items() if value is not None}
    steps = given.pop("steps", ())  # The command line parses its own, to keep their order.
    if written := [(name, given.pop(name)) for name in list(given) if name in _STEP_KEYWORDS]:
        from shardmill.tasks.query.options import parse_steps

        steps += parse_steps(written)
    known = [name for group in _OPTION_GROUPS for name in group.__struct_fields__ if name != "revision"]
    if unknown := given.keys() - known:
        raise UsageError(
            f"there is no option {min(unknown)!r}: the options are {', '.join([*known, *_STEP_KEYWORDS])}. "
            "Columns are chosen with include, and a format's own settings go in reader_options"
        )
    return (
        parse_group(ReadOptions, given),
        steps,
        parse_group(WriteOptions, given),
        parse_group(RunOptions, given),
    )


def parse_group(group: type[Group], keywords: Mapping[str, Any]) -> Group:
    """Check those of the keywords that are fields of one group of options."""
    given = {name: keywords.get(name) for name in group.__struct_fields__}
    try:
        return msgspec.convert(
            {name: _as_stored(name, value) for name, value in given.items() if value is not None}, group
        )
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise UsageError(f"the option {place.rstrip('`')} is wrong: {problem}") from None


def _as_stored(name: str, value: Any) -> Any:
    """Turn the short ways of giving an option, such as one glob or `"64MB"`, into what its record holds."""
    if not (option := OPTIONS.get(name)):
        return value
    container = get_origin(option.kinds[0])
    if isinstance(value, str) and option.help.metavar == "SIZE":
        return parse_size(value)
    if isinstance(value, float) and value.is_integer() and option.help.metavar == "SIZE":
        return int(value)
    if isinstance(value, dict) and container is dict:
        return as_settings(name, value)
    return [value] if isinstance(value, str) and container is tuple else value


def parse_size(text: str) -> int:
    """Return the number of bytes in `64MB`, `1.5 GiB` or `4096`."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size: write it like 256MB or 1GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
