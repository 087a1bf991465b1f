"""A build hook that adds `opserve_core` to the wheel and the sdist of `opserve-client`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeCoreHook(BuildHookInterface):
    """Includes the package from whichever path has it, which static configuration cannot do."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project_directory = Path(self.root)
        core_directory = project_directory / "opserve_core"  # In an unpacked sdist.
        if not core_directory.is_dir():
            core_directory = project_directory.parents[1] / "core/opserve_core"
        build_data["force_include"][str(core_directory)] = "opserve_core"
