"""Naming what holds a model but is not a checkpoint that ckptfs reads, each with the way to one that is."""

import posixpath
from collections.abc import Collection

from ckptfs import storage
from ckptfs.errors import CkptfsError, FormatError, NotFound, UsageError
from ckptfs.formats.discovery.directory import is_directory
from ckptfs.messages import Message

_ONNX = Message(
    "an ONNX model, whose weights are part of its graph",
    hint="Edit the checkpoint that it was exported from, or save its initializers to a .npz with onnx.numpy_helper",
)
T5X = Message(
    "a T5X checkpoint, which ckptfs does not read",
    hint="Load it with t5x.checkpoints.load_t5x_checkpoint, and save the arrays as a .npz",
)
_ONNX_SUFFIXES = (".onnx", ".onnx_data", ".onnx.data")
_NEWEST_ONNX_VERSION = 20


def explain_file(path: str, start: bytes) -> CkptfsError | None:
    directory, name = posixpath.split(path)
    # An ONNX file starts with its version, and then has its producer's name or its graph.
    is_onnx = len(start) > 2 and start[0] == 0x08 and 3 <= start[1] <= _NEWEST_ONNX_VERSION and start[2] in b"\x12\x3a"
    if name.lower().endswith(_ONNX_SUFFIXES) or (is_onnx and not name.endswith((".pb", ".meta"))):
        return FormatError(path, _ONNX)
    return _explain_whole(directory or ".") if name in ("data.pkl", "checkpoint") else None


def explain_directory(path: str, members: Collection[str]) -> CkptfsError | None:
    """`members` are the paths of some of its entries."""
    if error := _explain_whole(path):
        return error
    # The directory may yet be a run that has steps beside these, so nothing is *found* here.
    for member in members:
        if member.lower().endswith(_ONNX_SUFFIXES):
            return NotFound(member, _ONNX)
        if is_directory(member) and (error := _explain_whole(member)):
            return NotFound(error)
    return None


def _explain_whole(directory: str) -> FormatError | None:
    try:
        names = storage.list_directory(directory)
    except CkptfsError:
        return None
    if "data.pkl" in names and ("data" in names or "version" in names):
        name = posixpath.basename(storage.absolute(directory))
        return FormatError(
            directory,
            "a PyTorch file that was unzipped",
            f"Use the original, or in the directory above pack it again with: zip -0rD model.pt {name}",
        )
    if "checkpoint" in names and "_METADATA" not in names and any(map(is_t5x_array, names)):
        return FormatError(directory, T5X)
    return None


def is_t5x_array(name: str) -> bool:
    return name.startswith(("target.", "state.param_states."))


def refuse_zero(directory: str, files: Collection[str]) -> None:
    """Raise if several `files` are there because DeepSpeed ZeRO wrote them. Each opens only as a piece."""
    if len(files) > 1 and any("zero_pp_rank_" in posixpath.basename(file) for file in files):
        raise UsageError(
            directory,
            "a DeepSpeed ZeRO checkpoint, whose weights are spread over every rank's *_optim_states.pt",
            "Join them with the zero_to_fp32.py that DeepSpeed saves in the directory above, and name what it writes",
        )
