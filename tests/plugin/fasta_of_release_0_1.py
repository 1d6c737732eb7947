"""The example in the manual of release 0.1.0, unchanged."""

import itertools

from shardmill.storage.errors import InputError
from shardmill.storage.values import from_records
from shardmill.tasks.sources import Format
from shardmill.tasks.sources.compression import open_stream
from shardmill.tasks.sources.settings import Settings
from shardmill.tasks.sources.stream import StreamSource

FORMAT = Format("shardmill_fasta:FastaSource", extensions=(".fasta", ".fa"), compressed=True)


class FastaSettings(Settings, frozen=True):
    upper: bool = False


class FastaSource(StreamSource):
    sentence = "A row is one sequence."
    settings_type = FastaSettings

    def batches(self, file, detail, reading):
        with open_stream(file, self.settings) as lines:
            records = self.records(lines)
            while rows := list(itertools.islice(records, 1000)):
                yield from_records(rows)

    def records(self, lines):
        name = None
        for is_name, group in itertools.groupby(lines, lambda line: line.startswith(b">")):
            text = "".join(line.decode().strip() for line in group)
            if is_name:
                name = text[1:]
            elif name is None:
                raise InputError("it does not begin with '>': check that it is FASTA")
            else:
                yield {"name": name, "sequence": text.upper() if self.settings.upper else text}
