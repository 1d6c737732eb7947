"""Tell whether a file still gives the rows that a dataset holds, where nothing cheaper can."""

import functools
from collections.abc import Callable

from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.planning.comparison import Comparison, depends_on_all_inputs, splits_of_files
from shardmill.tasks.readers.stored import StoredDataset


def row_comparer(dataset: StoredDataset) -> Callable[[InputFile], bool]:
    """Return a test of whether a file gives exactly the rows that are stored under its name."""
    catalog = dataset.catalog
    splits = functools.cache(lambda: splits_of_files(dataset.location, catalog))

    def has_same_rows(file: InputFile) -> bool:
        if catalog.origin is None or depends_on_all_inputs(catalog):
            return False
        comparison = Comparison([(file, splits().get(file.name, []))], 0, 1)
        return not comparison.run(catalog.origin, dataset.manifest.schema, Watcher())

    return has_same_rows
