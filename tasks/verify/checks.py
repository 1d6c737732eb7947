"""Cut the verification of a dataset into checks that can run in parallel, and check its own files."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from shardmill.storage.columns.types import part_schema
from shardmill.storage.dataset import parts
from shardmill.storage.dataset.manifest import DATA, Catalog, Manifest, Part, load_catalog, load_manifest
from shardmill.storage.errors import StorageError, UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.verdict import Verdict, VerifyRequest
from shardmill.tasks.planning.shards import even_shard_size, weight
from shardmill.tasks.readers.batches import joined_runs, runs_in
from shardmill.tasks.readers.stored import StoredForm, StoredSplit, splits_by_file
from shardmill.tasks.verify.comparison import Comparison


class PartCheck(NamedTuple):
    dataset: str
    part: Part
    form: StoredForm

    @property
    def label(self) -> str:
        return self.part.file.path

    def run(self) -> list[str]:
        store, part = open_store(self.dataset), self.part
        try:
            for file in filter(None, (part.file if part.file.path else None, part.constants)):
                parts.check(store, file)
        except StorageError as error:
            return [f"{error}: restore it from a copy, or convert again with --mode overwrite"]
        if not part.file.path:
            return []
        schema, batch_rows = parts.describe(store, part.file.path)
        counted = part.file.rows if part.is_reordered else sum(span.rows for span in part.spans)
        if batch_rows != part.batch_rows or not sum(batch_rows) == part.file.rows == counted:
            return [f"{self.label} has {sum(batch_rows):,} rows, which is not what the dataset records"]
        if schema != part_schema(self.form.schema, self.form.encoding.tensors):
            return [f"{self.label} does not have the dataset's schema"]
        if not part.is_interleaved:
            columns = parts.read_sources(store, part.file.path, range(len(batch_rows)))
            found = joined_runs(run for column in columns for run in runs_in(column))
            if [*found] != [*joined_runs((span.source, span.rows) for span in part.spans)]:
                return [f"{self.label} has other sources than the catalog says: convert again"]
        return []


Check: TypeAlias = PartCheck | Comparison


def plan_checks(request: VerifyRequest, workers: int) -> tuple[Verdict, list[Check]]:
    """The verdict so far, and what is left to check."""
    store = open_store(request.dataset)
    manifest = load_manifest(store)
    catalog = load_catalog(store, manifest)
    problems = []
    if strangers := sorted(
        {f"{DATA}/{name}" for name in store.names(DATA)} - {file.path for file in manifest.parts}
    ):
        problems.append(
            f"{some_of(strangers)} is no part of the dataset, but other readers will see it: move it away"
        )
    if [file for file in manifest.parts if file.rows] != [
        part.file for part in catalog.parts if part.file.rows
    ]:
        problems.append("the manifest and the catalog list different parts: restore them from a copy")
    schema_only = [Part(file, [], [], None) for file in manifest.parts if not file.rows]
    form = StoredForm(manifest.schema, manifest.encoding)
    checks: list[Check] = [PartCheck(request.dataset, part, form) for part in [*catalog.parts, *schema_only]]
    if request.sources:
        checks += _comparisons(request.dataset, manifest, catalog, workers)
    return Verdict(manifest.rows, len(manifest.parts), len(catalog.files) * request.sources, problems), checks


def _comparisons(dataset: str, manifest: Manifest, catalog: Catalog, workers: int) -> Iterator[Comparison]:
    """Small files are compared together, and a large one in a share for each worker."""
    origin = catalog.origin
    if origin is None or catalog.is_reordered:
        raise UsageError(
            f"the rows of {dataset} were not all read from files in one way: leave out --sources"
        )
    ranges: dict[str, list[StoredSplit]] = {}
    for part in catalog.parts:
        for stored in splits_by_file(dataset, part) if part.spans else ():
            ranges.setdefault(stored.part.spans[0].file, []).append(stored)
    files = {file.name: file for file in catalog.files}
    weights = {name: weight(sum(stored.nbytes for stored in held)) for name, held in ranges.items()}
    size = even_shard_size(sum(weights.values()), workers)
    groups: list[list[str]] = []
    filled = size
    for name in ranges:
        if (filled := filled + weights[name]) > size:
            groups.append([])
            filled = weights[name]
        groups[-1].append(name)
    for group in groups:
        shares = min(workers, math.ceil(weights[group[0]] / size))
        for share in range(shares):
            yield Comparison(
                origin, manifest.schema, [(files[name], ranges[name]) for name in group], share, shares
            )
