"""Check the arguments of a call, and make the job's spec from them. This module loads quickly."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import msgspec

from shardmill.storage.errors import UsageError
from shardmill.storage.records import digest
from shardmill.storage.stores import absolute
from shardmill.tasks.jobs.options import ReadOptions, RunOptions, WriteOptions
from shardmill.tasks.jobs.spec import Action, JobSpec, check_name, new_run

Location: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = Location | Iterable[Location]

_OPTION_GROUPS = (ReadOptions, WriteOptions, RunOptions)
_PATTERN_LISTS = ("include", "exclude", "constant", "attach")
_STEP_KEYWORDS = ("set", "where")


def make_spec(action: Action, inputs: Inputs, output: Location, **keywords: Any) -> JobSpec:
    """Check a call's arguments. The keywords are `set`, `where` and the fields of the groups of options."""
    locations, output = locate(inputs), absolute(output)
    check_name(output)
    read, write, options = parse_options(keywords)
    if action == "merge" and read != ReadOptions():
        raise UsageError("merge copies rows as they are and takes no read options: use convert")
    job_id = digest(action, locations, output, read, write)[:12]
    return JobSpec(
        id=job_id,
        run=new_run(),
        action=action,
        inputs=locations,
        output=output,
        read=read,
        write=write,
        options=options,
    )


def locate(inputs: Inputs) -> tuple[str, ...]:
    is_many = isinstance(inputs, Iterable) and not isinstance(inputs, str | os.PathLike | Mapping)
    locations = tuple(map(_location, inputs if is_many else [inputs]))  # type: ignore[arg-type]
    if not locations:
        raise UsageError("no input was given: name a file, a folder, a glob or a URL")
    return locations


def _location(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            "an input is a path, a URL or a dataset, not rows: "
            "store arrays with shardmill.write, and run a frame with its own convert"
        )
    check_name(location := absolute(given))
    return location


def parse_options(keywords: dict[str, Any]) -> tuple[ReadOptions, WriteOptions, RunOptions]:
    given = {name: value for name, value in keywords.items() if value is not None}
    given |= {name: [given[name]] for name in _PATTERN_LISTS if isinstance(given.get(name), str)}
    if isinstance(given.get("shard_size"), str):
        given["shard_size"] = parse_size(given["shard_size"])
    if isinstance(own := given.get("reader_options"), dict):
        given["reader_options"] = {name: _as_text(value) for name, value in own.items()}
    if written := [(name, given.pop(name)) for name in list(given) if name in _STEP_KEYWORDS]:
        from shardmill.tasks.query.parse import parse_steps

        given["steps"] = (*given.get("steps", ()), *parse_steps(written))
    known = [name for group in _OPTION_GROUPS for name in group.__struct_fields__]
    if unknown := given.keys() - known:
        offered = [name for name in (*known, *_STEP_KEYWORDS) if name not in ("steps", "sides")]
        raise UsageError(f"there is no option {min(unknown)!r}: the options are {', '.join(offered)}")
    groups: list[Any] = []
    for group in _OPTION_GROUPS:
        try:
            groups.append(
                msgspec.convert({key: given[key] for key in group.__struct_fields__ if key in given}, group)
            )
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$.")
            raise UsageError(f"the option {place.rstrip('`')} is wrong: {problem}") from None
    return groups[0], groups[1], groups[2]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()


def parse_size(text: str) -> int:
    """Bytes from `64MB`, `1.5 GiB` or `4096`."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size: write it like 256MB or 1GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
