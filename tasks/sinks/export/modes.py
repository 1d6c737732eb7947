"""Compare an export's inputs with what earlier exports wrote, and decide by the save mode what to read."""

from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.records import digest
from shardmill.tasks.inputs.finding import named_apart
from shardmill.tasks.jobs.query import is_linear, with_inputs, with_reader
from shardmill.tasks.jobs.spec import Export, JobSpec
from shardmill.tasks.planning.identity import match_files, place_of
from shardmill.tasks.planning.listing import ExportGoal, Listing
from shardmill.tasks.planning.modes import passed_over_notes
from shardmill.tasks.query.opening import find_query_inputs
from shardmill.tasks.sinks.export.publications import ExportedRows

_OVERWRITE = "use --mode overwrite to replace all of its rows"


def settings_of(spec: JobSpec, export: Export) -> str:
    """Return a digest of all that decides what the export makes of an input."""
    return digest(with_inputs(spec.query, ()), export.sink, export.options, export.splits)


def list_export(
    spec: JobSpec, export: Export, generation: int, held: ExportedRows | None, *, exists: bool
) -> Listing | None:
    """Return what to read, or None if the output has it all.

    `held` is what earlier exports wrote there, if it is still in place.
    """
    mode, settings = spec.options.mode if exists else "create", settings_of(spec, export)
    if mode == "create" and exists and not held:
        raise UsageError(
            f"{export.location} holds data that shardmill did not export there: choose another output, "
            "or use --mode append or --mode overwrite"
        )
    held = held if mode != "overwrite" else None
    known = held.inputs.get(settings, []) if held else []
    if held and mode == "create":  # Only `append` tries a skipped file again.
        known = [*known, *(entry.file for entry in held.skipped.get(settings, []))]
    choice = find_query_inputs(spec.query, f"{export.location}/", known, mode)
    fresh = _new_files(spec, export, held, known, choice.files) if held else choice.files
    if held and not fresh:
        return None
    query = with_inputs(with_reader(spec.query, choice.reader), ())
    # New inputs are read as the earlier ones were, but a dataset has its own layout.
    origin = held.origins.get(settings) if held and choice.reader != "dataset" else None
    goal = ExportGoal(settings, mode, len(export.splits) > 1, held.schema if held else None, origin)
    return Listing(
        generation,
        digest(settings, fresh, mode == "append"),
        query,
        Encoding("arrow", "none", "arrow"),
        fresh,
        notes=passed_over_notes(choice),
        shard_size=spec.options.shard_size,
        export=goal,
    )


def _new_files(
    spec: JobSpec, export: Export, held: ExportedRows, known: list[InputFile], found: list[InputFile]
) -> list[InputFile]:
    """Return the files that the output lacks, or raise `UsageError` if the mode does not let them join it."""
    records = {file.name: file.own for file in known}
    doubtful: set[str] = set()

    def has_only_moved(file: InputFile) -> bool:
        """Whether a file with a known one's size and sampled bytes is that file, by its stamp."""
        before, now = records[file.name], file.own
        if before.location == now.location or not (before.checksum or before.member or before.marker):
            return False
        if before.stamp != now.stamp and before.checksum:
            doubtful.add(now.location)
        return before.stamp == now.stamp

    matches = match_files(known, found, has_only_moved)
    matched, kept = {place_of(match.found) for match in matches}, {match.held.name for match in matches}
    new = [file for file in found if place_of(file) not in matched]
    changed = [match.held for match in matches if not match.is_same]
    gone = [file for file in known if file.name not in kept]
    exported = [file for files in held.inputs.values() for file in files]
    places = {file.own.location for file in exported} - {file.own.location for file in known}

    def refuse(problem: str, files: list[InputFile], remedy: str = _OVERWRITE) -> None:
        if files:
            names = some_of([file.name for file in files])
            raise UsageError(f"{export.location} already holds an export, and {problem} ({names}): {remedy}")

    refuse("these inputs went into it with other settings", [f for f in new if f.own.location in places])
    refuse("its inputs have changed", changed)
    copies = [file for file in new if file.own.location in doubtful]
    refuse("these seem to be copies of its inputs", copies, f"leave them out, or {_OVERWRITE}")
    if spec.options.mode == "create":
        refuse("the inputs differ", new, f"use --mode append to add them, or {_OVERWRITE}")
        refuse("some of its inputs are gone", gone)
    tables = {file.own.address for file in found} - {""}
    refuse("the input table has rewritten some rows", [file for file in gone if file.own.address in tables])
    if matches and not is_linear(spec.query):
        refuse("frames that are combined cannot be exported in part", new)
    return named_apart([*exported, *new])[len(exported) :]
