"""The program's own names for staged tensors, such as `head/kernel` for `layers/dense_3/vars/0`.

A name moves with its tensor. Whoever looks one up has tried the text as a path first.
"""

import glob
from collections.abc import Collection, Iterator
from functools import cached_property

from ckptfs.errors import UsageError
from ckptfs.formats.interface import Checkpoint
from ckptfs.stage.stage import Stage
from ckptfs.stage.values import origins
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX, ancestors, is_within, parent
from ckptfs.text import natural_order, some


class Names:
    """Of the staged state. It remembers what it finds, so make a new one after an edit."""

    def __init__(self, checkpoint: Checkpoint, stage: Stage, with_deleted: bool = False) -> None:
        self._structure, self._stage, self._with_deleted = checkpoint.structure, stage, with_deleted
        self._checkpoint = checkpoint

    @cached_property
    def by_path(self) -> dict[str, str]:
        if not (stored := self._structure.names()):
            return {}
        now = origins(self._stage)
        if self._with_deleted:
            now = {path: path for path in stored.keys() - now.values()} | now
        return {path: stored[origin] for path, origin in now.items() if origin in stored}

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        """The paths that have each name. Of the copies of one weight, only the first counts."""
        has_repeats = len(set(self.by_path.values())) < len(self.by_path)
        groups = (
            {path: group.paths[0] for group in self._checkpoint.copies() if group.is_certain for path in group.paths}
            if has_repeats
            else {}
        )
        found: dict[str, dict[str, str]] = {}
        for path in sorted(self.by_path, key=lambda path: (path.startswith("_"), natural_order(path))):
            found.setdefault(self.by_path[path], {}).setdefault(groups.get(path, path), path)
        return {name: list(paths.values()) for name, paths in found.items()}

    def find(self, text: str) -> str | None:
        """The path of the tensor of this name. Raises if there are several."""
        if not self.may_be_name(text) or patterns.is_glob(text):
            return None
        names = self._spelt_out(text.removesuffix(SUFFIX).removesuffix(":0"), is_scope=False)
        return self._only(text, [path for name in names for path in self.by_name[name]])

    def scope(self, text: str) -> str | None:
        """The scope that holds the layer of this name, and nothing else but its slots, if there is one."""
        paths = self._in_layer(text) if self.may_be_name(text) else []
        above = next((s for s in ancestors(paths[0]) if all(is_within(p, s) for p in paths)), None) if paths else None
        own, inside = set(paths), patterns.under(self._paths, above) if above else []
        is_alone = all(not own.isdisjoint([path, *ancestors(path)]) for path in inside)
        return above.removesuffix("/vars") if above and is_alone else None

    def matching(self, pattern: str) -> list[str]:
        """The paths of the tensors whose names a name, a layer's name or a glob matches."""
        if not self.may_be_name(pattern):
            return []
        if not patterns.is_glob(pattern):
            return [path] if (path := self.find(pattern)) else self._in_layer(pattern)
        names = patterns.matching(self.by_name, pattern)
        if not names and (model := self._structure.model_name()):
            names = patterns.matching(self.by_name, f"{glob.escape(model)}/{pattern}")
        return [path for name in names for path in self.by_name[name]]

    def entries(self, directory: str) -> list[str]:
        """What can follow `directory/` in a name. A layer's entry ends in a slash."""
        model = f"{self._structure.model_name()}/"
        names = patterns.under({*self.by_name, *(name.removeprefix(model) for name in self.by_name)}, directory)
        start = len(directory) + 1 if directory else 0
        return sorted({name[start : name.find("/", start) + 1 or None] for name in names}, key=natural_order)

    def among(self, paths: Collection[str], pattern: str) -> list[str]:
        """Those of `paths` that `pattern` matches: as a path, or if it matches no tensor's path, as a name."""
        found = patterns.matching(paths, pattern)
        if found or not self._structure.has_names or patterns.matching(self._paths, pattern):
            return found
        return [path for path in self.matching(pattern) if path in paths]

    @cached_property
    def _paths(self) -> list[str]:
        return [name[: -len(SUFFIX)] for name in self._stage.tensor_names()]

    def may_be_name(self, text: str) -> bool:
        """A scope wins over a name, and is told without reading any names."""
        if not self._structure.has_names or not (bare := text.strip("/")):
            return False
        return not any(is_within(path, bare) for path in self._paths)

    def _in_layer(self, text: str) -> list[str]:
        layer = None if text.endswith(SUFFIX) else self._only(text, self._spelt_out(text.strip("/"), is_scope=True))
        names = patterns.under(self.by_name, layer) if layer else []
        return [path for name in names if (path := self._only(text, self.by_name[name]))]

    def _spelt_out(self, text: str, is_scope: bool) -> list[str]:
        """The whole names that `text` may mean. It may leave out models around the layer, or add the outermost."""
        text = text.lstrip("/")
        known = dict.fromkeys(above for name in self.by_name for above in ancestors(name)) if is_scope else self.by_name
        if text in known or not known:
            return [text] if known else []
        if (inner := text.removeprefix(f"{self._structure.model_name()}/")) in known:
            return [inner]
        return list(self._ending_in(text, list(known), is_scope)) if is_scope or parent(text) else []

    def _ending_in(self, text: str, known: list[str], is_scope: bool) -> Iterator[str]:
        """An optimizer names its state after the weight too, as in `Adam/m/head/kernel`. That is not meant."""
        for name in known:
            if name.endswith(f"/{text}"):
                first = patterns.under(self.by_name, name)[0] if is_scope else name
                if self._structure.role(self.by_name[first][0]) not in ("optimizer", "ema"):
                    yield name

    @staticmethod
    def _only(text: str, found: list[str]) -> str | None:
        if len(found) > 1:
            raise UsageError(text, f"is ambiguous: it could mean {some(found)}", "Give one of these")
        return found[0] if found else None
