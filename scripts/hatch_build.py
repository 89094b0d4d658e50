"""Choosing the dependencies for the C library of the Python that installs ckptfs, so that none needs a compiler."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging import tags


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        is_musl = any(tag.startswith("musllinux") for tag in tags.platform_tags())
        metadata["dependencies"] = [*self.config["everywhere"], *self.config["on-musl" if is_musl else "not-on-musl"]]
