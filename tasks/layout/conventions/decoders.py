"""Every decoder, so that one stored by a probe can be read back."""

import msgspec

from shardmill.tasks.layout.alignment.decoders import Aligned, MissingWord, Restated
from shardmill.tasks.layout.conventions.cf_times import Times
from shardmill.tasks.layout.conventions.cf_values import Characters, Packed, Reinterpreted
from shardmill.tasks.layout.conventions.columns import Column
from shardmill.tasks.layout.conventions.matlab_arrays import Cells, Matrix, Text
from shardmill.tasks.layout.conventions.pandas_values import Periods, PickledColumn
from shardmill.tasks.layout.conventions.pytables import Atoms, Strings
from shardmill.tasks.layout.conventions.ragged import RaggedRows, RowStarts, WithEnd
from shardmill.tasks.layout.conventions.sparse import SparseRows
from shardmill.tasks.layout.conventions.wrappers import Padded, Recoded, Transcoded
from shardmill.tasks.layout.episodes import Boundaries
from shardmill.tasks.layout.variables import Decoder

load = msgspec.msgpack.Decoder(
    Decoder
    | Aligned
    | Atoms
    | Boundaries
    | Cells
    | Characters
    | Column
    | Matrix
    | MissingWord
    | Packed
    | Padded
    | Periods
    | PickledColumn
    | Recoded
    | RaggedRows
    | Reinterpreted
    | RowStarts
    | Restated
    | SparseRows
    | Strings
    | Text
    | Times
    | Transcoded
    | WithEnd
).decode
