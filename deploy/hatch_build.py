"""Link the top-level layers into the package, so an editable checkout imports like the wheel."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LAYERS = ("storage", "tasks", "worker")


class LinkLayers(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            links = [Path(self.root, "shardmill", layer) for layer in LAYERS]
            for link in [Path(self.root, ".editable", "shardmill"), *links]:
                link.parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(Path("..", link.name), target_is_directory=True)
