"""Ask for the verification of a dataset, and read its answer. This module loads quickly."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from shardmill.arguments import Location, make_spec
from shardmill.outcomes import raise_if_failed
from shardmill.report.outcomes import blamed
from shardmill.storage.records import BOOKKEEPING, digest
from shardmill.storage.stores import absolute, open_store
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.units import Outcome


class Verdict(msgspec.Struct, frozen=True):
    """What a verification checked, and the problems that it found."""

    rows: int
    parts: int
    files: int  # The inputs that were compared.
    problems: list[str]

    @classmethod
    def of(cls, outcome: Outcome) -> "Verdict":
        """Read a verification's outcome. Raises if it ended before it had checked the dataset."""
        if not outcome.failures:
            raise_if_failed(outcome)
        problems = [blamed(failure.file, failure.cause) for failure in outcome.failures]
        return cls(outcome.rows, outcome.parts, outcome.compared, problems)


@contextlib.contextmanager
def verification_spec(dataset: Location, sources: bool, **options: Any) -> Iterator[JobSpec]:
    """Make a verification's spec. Its state is in a temporary folder or, on a queue, in the dataset's."""
    dataset = absolute(dataset)
    with tempfile.TemporaryDirectory(prefix="shardmill-") as state:
        if options.get("queue"):
            from shardmill.storage.dataset.manifest import load_manifest  # This loads Arrow.

            load_manifest(open_store(dataset))  # A job must leave no state where there is no dataset.
            state = f"{dataset}/{BOOKKEEPING}/verify"
        spec = make_spec("verify", dataset, state, **options)
        yield replace(spec, id=digest(spec.id, sources)[: len(spec.id)], compares_inputs=sources)
