"""Answer an `Examiner`, a line of JSON for each line, until it goes."""

import functools
import sys

import msgspec
import pyarrow as pa

from shardmill.dashboard.datasets.examiner import Answer, Question
from shardmill.dashboard.datasets.sections import Sections
from shardmill.storage.dataset.manifest import MANIFESTS
from shardmill.storage.errors import ShardmillError
from shardmill.storage.stores import Entry, open_store


@functools.lru_cache(maxsize=2)
def _opened(location: str, manifests: frozenset[Entry]) -> Sections:
    """Any commit changes the manifests, and so opens the dataset again."""
    return Sections(location)


def answer(question: Question) -> Answer:
    try:
        sections = _opened(question.location, frozenset(open_store(question.location).walk(MANIFESTS)))
        return Answer(getattr(sections, question.section)(question.window))
    except (ShardmillError, OSError) as error:
        return Answer(problem=str(error))


def main() -> None:
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(msgspec.json.encode(answer(msgspec.json.decode(line, type=Question))) + b"\n")
        sys.stdout.buffer.flush()
        pa.default_memory_pool().release_unused()


if __name__ == "__main__":
    main()
