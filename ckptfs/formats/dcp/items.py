"""Items, the values that are not tensors, as metadata. Each is a `torch.save` archive of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptfs.formats.interface import Location
from ckptfs.formats.metadata import Unshown, keys_of, path_of
from ckptfs.formats.pytorch.contents import Saved
from ckptfs.formats.pytorch.metadata import PickleMetadata
from ckptfs.formats.pytorch.nodes import Dict, Document
from ckptfs.formats.pytorch.rebuild import layers
from ckptfs.formats.pytorch.zipped import write_zipped
from ckptfs.storage import Source
from ckptfs.tensors.paths import is_within
from ckptfs.tensors.ranges import Collector


def path_of_item(key: str) -> str:
    return path_of(key.split("."))


def key_of_item(path: str) -> str:
    return ".".join(keys_of(path))


class Item:
    """One item, opened for reading or changing. Its paths start with that of its key."""

    def __init__(self, key: str, saved: Saved | None = None) -> None:
        self._saved, self._path = saved or Saved(Document(None), [], ""), path_of_item(key)
        *scopes, name = key.split(".")
        self._holder = root = Dict([name, self._saved.document.root])
        for scope in reversed(scopes):
            root = Dict([scope, root])
        self._document = replace(self._saved.document, root=root)

    def _view(self) -> PickleMetadata:
        return PickleMetadata(self._document, lambda value: bool(layers(value)))

    def values(self) -> dict[str, Any]:
        found = {path: value for path, value in self._view().values.items() if is_within(path, self._path)}
        return found or {self._path: Unshown("tensors")}

    def change(self, changes: Mapping[str, Any]) -> None:
        self._view().change(changes)

    def rename_parameters(self, names: Mapping[str, Sequence[str]]) -> bool:
        """In an optimizer's lists of them, put `names` for each. Returns whether there was any to change."""
        changes = {}
        for path, old in self.values().items():
            if path.endswith("/params") and isinstance(old, list) and all(isinstance(name, str) for name in old):
                new = [found for name in old for found in names.get(name, [name])]
                if new != old:
                    changes[path] = new
        self.change(changes)
        return bool(changes)

    def archive(self, location: Location) -> list[Source]:
        document = replace(self._saved.document, root=self._holder[1])
        write_zipped(location, document, self._saved.packing, "").outputs[0].write(sink := Collector())
        return sink.parts
