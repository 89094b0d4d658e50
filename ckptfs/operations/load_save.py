"""Between the stage and files on disk: a tensor is a .npy file, and a scope a directory of them or an .npz."""

import os
from collections.abc import Collection, Iterator, Mapping

from ckptfs import storage
from ckptfs.commit import wholeness
from ckptfs.errors import AlreadyExists, InvalidArray, NotFound, Refused, UsageError
from ckptfs.formats.zip import is_zip
from ckptfs.messages import phrase
from ckptfs.stage.values import kept_dtype
from ckptfs.storage import Source, disk, progress
from ckptfs.tensors import npy, patterns
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import SUFFIX, decode, encode, is_tensor_file, join, leaf
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.slices import as_slice

_ARCHIVE = ".npz"


def load(workspace: Workspace, name: str, source: str) -> list[str]:
    """Stage the arrays in `source` at or under `name`, as one step. Returns their paths."""
    edit, paths = workspace.edit(), []
    for path, origin, file in _files_for(workspace, name, source):
        try:
            edit.write(path, _array_in(file, kept_dtype(workspace.stage, path) if path in workspace.tensors else None))
        except InvalidArray as error:
            raise InvalidArray(origin, error) from None
        paths.append(path)
    if not paths:
        raise NotFound(source, "holds no .npy files")
    edit.apply()
    return paths


def _files_for(workspace: Workspace, name: str, source: str) -> Iterator[tuple[str, str, Source]]:
    """Each tensor's path, the name of its file, and the bytes."""
    files: dict[str, tuple[str, Source]]
    if os.path.isdir(source):
        files = {
            decode(os.fsencode(os.path.relpath(path, source))): (path, storage.open_file(path))
            for path in _npy_files(source)
        }
    elif is_zip(file := storage.open_file(source)):
        from ckptfs.formats.zip.archive import Archive

        members = Archive(file).members.items()
        files = {n: (f"{source}: {n}", member.data(n)) for n, member in members if is_tensor_file(n)}
    else:
        is_into = name.endswith("/")
        if not (is_into or name.endswith(SUFFIX) or workspace.find(name)) and selection.members(workspace, name):
            raise Refused(name, "is a scope", f"Name a tensor in it, or write {name}.npy for a tensor beside it")
        yield selection.path_for(workspace, name + os.path.basename(source) * is_into), source, file
        return
    # `save` writes a lone tensor to an .npz or a directory under its own name.
    tensor = workspace.find(name)
    if tensor and list(files) == [leaf(tensor) + SUFFIX]:
        yield tensor, *files[leaf(tensor) + SUFFIX]
        return
    if tensor:
        raise Refused(source, f"holds a scope, and {tensor} is a tensor", f"Name a .npy file, or write {tensor}/")
    for inner, found in files.items():
        yield selection.path_for(workspace, join(selection.scope_named(workspace, name), inner)), *found


def _npy_files(directory: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for place, _, names in os.walk(directory, onerror=fail):
        yield from (os.path.join(place, name) for name in sorted(names) if is_tensor_file(name))


def _array_in(file: Source, replaced: DType | None) -> Tensor:
    """A file that ckptfs widened, as from bfloat16, gets that dtype back unless it replaces a tensor of another."""
    header = npy.read_header(file)
    tensor = npy.tensor_in(file, header)
    if header.marked and replaced in (None, header.marked):
        from ckptfs.tensors.convert import Loss, converted, loss

        if loss(tensor, header.marked) == Loss():
            return converted(tensor, header.marked)
    return tensor


def save(workspace: Workspace, name: str, dest: str, roles: Collection[str] = (), overwrite: bool = False) -> list[str]:
    """Write what `name` matches to `dest`. Returns the tensors' paths."""
    if storage.is_remote(dest):
        raise UsageError(dest, "save writes local files only", phrase("For a URL, use: `convert`"))
    tensors: Mapping[str, Tensor] = workspace.tensors
    if part := as_slice(workspace, name):
        from ckptfs.operations.transpose_split_concat import sliced
        from ckptfs.workspace.computing import tensor_of

        name, tensors = part[0], {part[0]: tensor_of(workspace, sliced(workspace, *part))}
    paths = selection.tensor_or_matches(workspace, name, () if part else roles)
    if not paths:
        raise Refused(workspace.location.name, "has no tensors to save", phrase("See: `info`"))
    is_one = paths == [workspace.find(name)]
    scope = selection.scope_named(workspace, name)
    start = len(scope) + 1 if scope and patterns.under(paths, scope) == paths else 0
    files = {(leaf(path) if is_one else path[start:]) + SUFFIX: tensors[path] for path in paths}
    progress.start("Saving", sum(tensor.nbytes for tensor in files.values()))
    is_directory = dest.endswith("/") or os.path.isdir(dest)
    if not is_directory and dest.lower().endswith(_ARCHIVE):
        _check_place(workspace, dest, overwrite)
        _write_archive(dest, files)
    elif is_one and not is_directory:
        _write_files(workspace, {dest: tensors[paths[0]]}, overwrite)
    elif dest.endswith(SUFFIX):
        raise UsageError(name, "is not one tensor, so it cannot be one .npy file", "Name a directory or an .npz")
    else:
        _write_files(
            workspace,
            {os.path.join(dest, os.fsdecode(encode(inner))): tensor for inner, tensor in files.items()},
            overwrite,
        )
    return paths


def not_saved(workspace: Workspace, paths: Collection[str], is_whole: bool) -> list[str]:
    """Warnings of what the saved files of these tensors lack. `is_whole` says that the root was named."""
    warnings = wholeness.besides_tensors(workspace.checkpoint) if is_whole else []
    if opaque := [path for path in paths if workspace.tensors[path].dtype.kind == "opaque"]:
        warnings.append(f"{some(opaque)}: opaque, so saved as stored bytes (uint8), which `load` cannot turn back")
    names = {origin: path for path in paths if (origin := workspace.origin_of(path)) is not None}
    return warnings + wholeness.untied(workspace.checkpoint.structure.ties(), names)


def _check_place(workspace: Workspace, path: str, overwrite: bool) -> None:
    """Refuse to replace a file that may be a checkpoint, unless `overwrite`. A .npy file is simply replaced."""
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise Refused(path, "is not a regular file", "Choose another name")
    if os.path.realpath(path) in {os.path.realpath(file.path) for file in workspace.checkpoint.files}:
        raise Refused(path, "belongs to the checkpoint", "Choose another name")
    if not (overwrite or npy.MAGIC.startswith(storage.open_file(path).read(0, len(npy.MAGIC)))):
        raise AlreadyExists(path, "already exists", phrase("Choose another name, or add `--overwrite`"))


def _write_files(workspace: Workspace, files: Mapping[str, Tensor], overwrite: bool) -> None:
    for path in files:
        _check_place(workspace, path, overwrite)
    for path, tensor in files.items():
        disk.make_directories(os.path.dirname(path))
        with disk.replace(path) as sink:
            sink.copy(npy.view(tensor))


def _write_archive(path: str, files: Mapping[str, Tensor]) -> None:
    from ckptfs.formats.zip.writer import ZipWriter

    disk.make_directories(os.path.dirname(path))
    with disk.replace(path) as sink:
        writer = ZipWriter(sink)
        for name, tensor in files.items():
            writer.add(name, npy.view(tensor))
        writer.finish()
