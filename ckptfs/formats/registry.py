"""The list of formats, and choosing the one that a new checkpoint is written in."""

import importlib
from collections.abc import Iterator

from ckptfs.errors import UsageError
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Format, Location
from ckptfs.regexes import lazy_regex

# As given to --format. Each is a package, with _ for -, whose `format` module has a FORMAT. They are imported, and
# asked, in this order until one knows the path. The first is the default.
NAMES = (
    "tensorflow",
    "diffusers",
    "dcp",
    "safetensors",
    "pytorch",
    "gguf",
    "npz",
    "keras",
    "orbax",
    "flax",
)
# Someone who names one of these wants that format, and must not get the default one under its name.
_FOREIGN_EXTENSIONS = (".onnx", ".tflite", ".pb", ".mlmodel", ".npy")
# It means TensorFlow, whose Saver adds the step. But it is also what Lightning calls its files and directories.
_SHARED_EXTENSION = lazy_regex(r"(?i)\.ckpt(-\d+)?$")


def every_format() -> Iterator[DiscoverableFormat]:
    for name in NAMES:
        yield importlib.import_module(f"{__package__}.{name.replace('-', '_')}.format").FORMAT


def for_output(path: str, name: str | None, source: Location | None = None) -> Format:
    """The format that is asked for by name, or else by the extension of `path`, or else that of `source`."""
    writable = [candidate for candidate in every_format() if candidate.successor is candidate]
    if name is not None:
        if named := [candidate for candidate in writable if candidate.name == name]:
            return named[0]
        raise UsageError(f"{name} is not a format", hint=f"Use one of: {', '.join(found.name for found in writable)}")
    if _SHARED_EXTENSION.search(path):
        return source.format.successor if source and _SHARED_EXTENSION.search(source.name) else writable[0]
    if by_extension := [candidate for candidate in writable if path.lower().endswith(candidate.extensions)]:
        return by_extension[0]
    if path.lower().endswith(_FOREIGN_EXTENSIONS):
        raise UsageError(path, "ckptfs does not write that format", "Use an extension such as .safetensors or .pt")
    return source.format.successor if source else writable[0]
