"""What a probe tells the job about a file, besides what its reader needs. This module loads quickly."""

import msgspec

from shardmill.storage.inputs import Dependency


class Remarks(msgspec.Struct, frozen=True, omit_defaults=True):
    needs: tuple[Dependency, ...] = ()  # Describe each with `current_state` before it is read.
    broken_links: dict[str, str] = {}  # By path: where it points, and why it was not followed.
    followed_links: dict[str, list[str]] = {}  # By path, for links to other files: the datasets' last names.
    unwritten: dict[str, tuple[int, int]] = {}  # By dataset: the chunks never written, and all of its chunks.


NO_REMARKS = Remarks()
