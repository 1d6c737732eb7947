"""Every decoder, so that one stored by a probe can be read back."""

import msgspec

from shardmill.tasks.layout.conventions.cf_times import Times
from shardmill.tasks.layout.conventions.cf_values import Characters, Packed, Reinterpreted
from shardmill.tasks.layout.conventions.columns import Column
from shardmill.tasks.layout.conventions.matlab_arrays import Cells, Matrix, Text
from shardmill.tasks.layout.conventions.pytables import Atoms, Strings
from shardmill.tasks.layout.conventions.sparse import SparseRows
from shardmill.tasks.layout.variables import Decoder

load = msgspec.msgpack.Decoder(
    Decoder
    | Atoms
    | Cells
    | Characters
    | Column
    | Matrix
    | Packed
    | Reinterpreted
    | SparseRows
    | Strings
    | Text
    | Times
).decode
