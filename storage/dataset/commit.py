"""Turn staged parts into the dataset: durably, and atomically for readers of the manifest.

Recording the intent is the point of no return. Every later step can be repeated, so whoever finds an
intent finishes it.
"""

import msgspec

from shardmill.storage import records
from shardmill.storage.dataset.manifest import (
    CATALOGS,
    CONSTANTS,
    DATA,
    MANIFESTS,
    Key,
    Manifest,
    find_manifest,
    generation_key,
    generations,
    newest_generation,
)
from shardmill.storage.records import BOOKKEEPING, FORMAT_VERSION, staging_folder
from shardmill.storage.stores import Store

INTENTS = f"{BOOKKEEPING}/intents"


class Intent(msgspec.Struct, frozen=True):
    manifest: Manifest
    moves: dict[Key, Key]  # From staged keys to keys that were never used before.
    obsolete: list[Key]
    format_version: int = FORMAT_VERSION


def is_decided(store: Store, generation: int) -> bool:
    """Whether some writer has won this generation, even if its commit is unfinished."""
    return max(newest_generation(store, INTENTS), newest_generation(store)) >= generation


def commit(store: Store, intent: Intent) -> None:
    """Commit the intent, or finish that of a writer who came first. The manifest tells who won."""
    records.save(store, generation_key(INTENTS, intent.manifest.generation), intent)
    recover(store)


def recover(store: Store) -> Manifest | None:
    """Finish any interrupted commit, and return the dataset's manifest."""
    finish_commits(store)
    return find_manifest(store)


def finish_commits(store: Store) -> None:
    for generation in generations(store, INTENTS):
        key = generation_key(INTENTS, generation)
        if intent := records.find(store, key, Intent):
            _roll_forward(store, intent)
            store.delete([key])


def _roll_forward(store: Store, intent: Intent) -> None:
    manifest = intent.manifest

    def publish(folder: str) -> None:
        moves = {key: to for key, to in intent.moves.items() if to.startswith(f"{folder}/")}
        store.publish(folder, {key: to.removeprefix(f"{folder}/") for key, to in moves.items()})

    if newest_generation(store) < manifest.generation:
        try:
            store.for_each(publish, [CATALOGS, CONSTANTS, DATA])
            records.save(store, generation_key(MANIFESTS, manifest.generation), manifest)
        except FileNotFoundError:
            if newest_generation(store) < manifest.generation:  # Otherwise another process got ahead.
                raise
    # An intent recorded after another writer's commit was over must delete nothing of the dataset.
    if find_manifest(store) == manifest:
        store.delete([*intent.obsolete, generation_key(MANIFESTS, manifest.generation - 1)])
    clear_staging(store, manifest.generation)


def clear_staging(store: Store, generation: int) -> None:
    """Delete what was staged for a committed generation, and any stragglers' leftovers from the last."""
    store.for_each(store.delete_folder, [staging_folder(generation - 1), staging_folder(generation)])
