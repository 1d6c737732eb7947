"""The base of sinks whose output is a folder of files."""

import functools
import re
from abc import abstractmethod
from collections.abc import Iterator

from msgspec.structs import replace

from shardmill.storage.dataset.manifest import newest_generation
from shardmill.storage.errors import UsageError
from shardmill.storage.records import BOOKKEEPING, EXPORTED_CONSTANTS
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.sinks.export.publications import ExportedRows, Publication
from shardmill.tasks.sinks.export.sink import ExportSink


class FolderSink(ExportSink):
    """Stages files in a hidden folder of the output, and publishes them by giving each its name.

    A subclass implements `write_shard`, which writes in `shard.staging`, and `arrange`.
    """

    constants_place = f"{EXPORTED_CONSTANTS}/ in the output"

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.location)

    @functools.cached_property
    def journal(self) -> Store:
        return open_store(f"{self.store.location}/{self.state_folder}".removesuffix("/"))

    @abstractmethod
    def arrange(self, publication: Publication) -> dict[str, str]:
        """Return the name in the output of each staged key. A file that has that name is replaced.

        Files that cover all shards, such as an index, are written now, in `self.staging(publication.id)`.
        """

    def is_replaced(self, name: str) -> bool:
        """Whether `overwrite` deletes a file of this name even if the journal does not list it."""
        return False

    def names(self) -> Iterator[str]:
        """Yield the names of the files in the output, but for hidden ones and the job's state."""
        entries = self.store.walk("", lambda folder: not _is_hidden(folder) and folder != BOOKKEEPING)
        return (entry.key for entry in entries if not _is_hidden(entry.key))

    def exists(self) -> bool:
        if newest_generation(self.store):
            raise UsageError(f"{self.location} holds a dataset: export to another folder")
        return any(self.names())

    def holds(self, publication: Publication) -> bool:
        unlisted = set(publication.contents.files) - set(self.names())
        missing = [name for name in unlisted if not self.store.stat(name)]
        if missing and self.job.spec.options.mode in ("create", "append"):
            raise UsageError(f"{self.location} has lost {min(missing)}: restore it, or use --mode overwrite")
        return not missing

    def prepare(self, publication: Publication, earlier: ExportedRows | None) -> Publication:
        constants = [key for shard in publication.shards for key in shard.constants]
        moves = self.arrange(publication) | {
            key: f"{EXPORTED_CONSTANTS}/{publication.generation:05}-{number:05}-{publication.id[:8]}.jsonl"
            for number, key in enumerate(constants)
        }
        contents, obsolete = publication.contents, set[str]()
        if publication.mode == "overwrite":
            ours = set(earlier.files if earlier else ())
            obsolete = {
                name
                for name in self.names()
                if name in ours or name.startswith(f"{EXPORTED_CONSTANTS}/") or self.is_replaced(name)
            }
        elif publication.mode == "create" and (taken := set(moves.values()) & set(self.names())):
            raise UsageError(f"another program has written {self.location}/{min(taken)} meanwhile")
        contents = replace(contents, files=list(dict.fromkeys([*contents.files, *moves.values()])))
        return replace(
            publication, contents=contents, moves=moves, obsolete=sorted(obsolete - set(moves.values()))
        )

    def publish(self, publication: Publication) -> None:
        self.move_files(publication)
        self.store.delete(publication.obsolete)

    def move_files(self, publication: Publication) -> None:
        """Give the staged files their names in the output."""
        try:
            self.store.for_each(lambda move: self.store.move(*move), list(publication.moves.items()))
        except FileNotFoundError:
            raise UsageError(
                f"files that were staged in {self.location} have gone: export again with --mode overwrite"
            ) from None


def _is_hidden(key: str) -> bool:
    return re.search(r"(^|/)\.", key) is not None
