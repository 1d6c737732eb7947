"""The journal of an export: a record of each commit, and of all the inputs that the output then holds.

An output that is a folder has the journal within it, so that all jobs share it, wherever their states are.
The journal of a database is kept with the job's state, and the database stores the latest record too.
"""

import msgspec

from shardmill.storage import records
from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Origin, Skipped, generation_key, newest_generation
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import EXPORTS
from shardmill.storage.stores import Store
from shardmill.tasks.jobs.spec import Export, JobSpec

DECIDED = f"{EXPORTS}/decided"  # Each commit's `Publication`, stored before it is carried out.
ENDED = f"{EXPORTS}/ended"  # Each commit's `Ending`.


class Written(msgspec.Struct, frozen=True):
    """What a sink wrote for one shard."""

    name: str
    split: str  # Such as "train". Empty if the export has no splits.
    rows: int
    nbytes: int
    files: dict[str, int]  # The key and size of each staged file, in the order of writing.
    constants: dict[str, int]  # The same for the file of constants, if there are any.
    detail: bytes  # What `write_shard` returned.


class ExportedRows(msgspec.Struct, frozen=True):
    """All that the exports into one output have put there."""

    schema: Record  # Of the rows as they were read, before any widening.
    origins: dict[str, Origin | None]  # These three are by a digest of the settings that read the inputs.
    inputs: dict[str, list[InputFile]]
    skipped: dict[str, list[Skipped]]
    shards: list[Written]
    files: list[str] = []  # Their names in the output.


class Publication(msgspec.Struct, frozen=True):
    """One commit: all that any process needs to carry it out."""

    id: str  # Unique to this commit. A table stores it in its log, so that it is not made twice.
    generation: int
    change: str  # As in the listing.
    job: str
    export: Export
    mode: str  # "create" if the output does not exist, and otherwise "append" or "overwrite".
    columns: Record  # As the sink stores them.
    shards: list[Written]  # The new ones, in row order.
    contents: ExportedRows  # After this commit.
    moves: dict[str, str] = {}  # From each staged key to its name in the output.
    obsolete: list[str] = []  # Files to delete afterwards.
    detail: bytes = b""  # The sink's own.
    run: str = ""  # The run of the job that decided it.
    follows: str = ""  # The id of the commit that a database had as its latest when this job began.


class Ending(msgspec.Struct, frozen=True):
    """How a commit ended."""

    change: str
    published: int  # The generation of the latest commit that went through: this one, unless it was refused.
    refusal: str = ""


def load_ending(store: Store, generation: int) -> Ending:
    return records.load(store, generation_key(ENDED, generation), Ending)


def load_publication(store: Store, generation: int) -> Publication:
    return records.load(store, generation_key(DECIDED, generation), Publication)


def latest_publication(store: Store) -> Publication | None:
    """Return the latest commit in a journal that went through."""
    generation = newest_generation(store, ENDED)
    published = generation and load_ending(store, generation).published
    return load_publication(store, published) if published else None


def overtaken(spec: JobSpec, later: Publication) -> UsageError:
    """Return the error for an old job that is resumed after a later one has committed."""
    return UsageError(
        f"job {spec.id} cannot go on, as the later job {later.job} has committed to "
        f"{later.export.location}: if you mean to change that export, start the job again by its own command"
    )
