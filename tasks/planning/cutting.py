"""Probe inputs and cut them into splits. Jobs, streams and verification share this, and it stores nothing."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import Failure
from shardmill.tasks.planning.schema import FilesBySchema, check_columns
from shardmill.tasks.planning.shards import InputSplit
from shardmill.tasks.readers.base import Probed, Reader


class Cuts(NamedTuple):
    splits: dict[str, list[InputSplit]]  # By the name of their input.
    claims: FilesBySchema  # Of the inputs that have a say in the schema.
    failures: list[Failure]

    def without(self, files: Container[str]) -> "Cuts":
        claims = {
            schema: [name for name in names if name not in files] for schema, names in self.claims.items()
        }
        splits = {name: own for name, own in self.splits.items() if name not in files}
        return Cuts(splits, {schema: names for schema, names in claims.items() if names}, self.failures)


def cut_inputs(
    reader: Reader, probed: Sequence[Probed], decision: bytes, size: int, has_schema: bool = False
) -> Cuts:
    """Cut each input into splits of about `size` bytes. With `has_schema`, stored rows give one."""
    cuts = Cuts({}, {}, [])
    empty: FilesBySchema = {}
    for file in probed:
        try:
            schema, splits = reader.cut(file, decision, size)
            if schema not in cuts.claims:
                check_columns(schema)
        except InputError as error:
            cuts.failures.append(Failure(file.file.name, str(error)))
            continue
        cuts.splits[file.file.name] = [InputSplit(file.file, split) for split in splits]
        has_say = any(split.rows != 0 for split in splits)
        (cuts.claims if has_say else empty).setdefault(schema, []).append(file.file.name)
    # With no rows anywhere, the fullest of the empty files still gives the dataset its columns.
    fullest = sorted(empty.items(), key=lambda claim: (-len(claim[0].fields), min(claim[1])))[:1]
    return cuts if cuts.claims or has_schema else cuts._replace(claims=dict(fullest))
