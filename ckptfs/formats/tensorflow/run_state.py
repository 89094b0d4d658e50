"""A run's `checkpoint` file in terms of its steps, and writing it anew."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.interface import Mention, RunState, Save
from ckptfs.formats.interface import Format
from ckptfs.formats.tensorflow.filenames import STATE_FILE, V1_SHARD_SUFFIX, prefix_of
from ckptfs.formats.tensorflow.latest import resolve
from ckptfs.formats.tensorflow.state_file import is_state_file, parse_state, read_state
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.paths import encode

# As given to a Saver for a second list: checkpoint_best, best_checkpoint.
_OTHER_STATE_FILE = lazy_regex(rf"[A-Za-z_.-]*{STATE_FILE}[A-Za-z_.-]*")
# TensorFlow ignores a file that has anything else in it, such as a byte order mark.
_FIELDS = rb"model_checkpoint_path|all_model_checkpoint_(paths|timestamps)|last_preserved_timestamp"
_STRICT_LINE = lazy_regex(rb"\s*(\Z|#|(%b)\s*:)" % _FIELDS)
_ESCAPED = lazy_regex(rb"[^ !#-\[\]-~]")


def state_in(owner: Format, directory: str, names: Collection[str], saves: Collection[Save]) -> RunState | None:
    own = {save.name: save for save in saves if save.format is owner}
    path = posixpath.join(directory, STATE_FILE)
    if STATE_FILE not in names or not is_state_file(path):
        return None
    try:
        return _CheckpointFile(directory, names, own)
    except FormatError as error:
        return _CheckpointFile(directory, names, own, str(error)) if own else None


class _CheckpointFile(RunState):
    def __init__(self, directory: str, names: Collection[str], saves: Mapping[str, Save], flaw: str | None = None):
        self._directory, self._saves = directory, saves
        self.file = storage.open_file(posixpath.join(directory, STATE_FILE))
        self.flaw, self.mentions = flaw, []
        self._preserved: float | None = None
        self.named_elsewhere = self._named_by_other_files(names)
        if flaw is None:
            self._read()

    def _read(self) -> None:
        limits.check("its size", self.file.size, limits.STATE_FILE_BYTES)
        state = parse_state(data := self.file.read())
        self._preserved = state.last_preserved_timestamp
        times = dict(zip(state.paths, state.timestamps, strict=False))
        if state.timestamps and len(state.timestamps) != len(state.paths):
            self.flaw, times = "has not one timestamp for each step", {}
        if not all(map(_STRICT_LINE.match, data.splitlines())):
            self.flaw = "has an encoding or a field that TensorFlow does not read"
        paths = [*(path for path in dict.fromkeys(state.paths) if path != state.latest), state.latest]
        if times:
            times.setdefault(state.latest, max(times.values()))
        self.mentions = [self._mention(path)._replace(time=times.get(path)) for path in paths]

    def _mention(self, written: str) -> Mention:
        local = self._local_prefix(written)
        if local is None:
            return Mention(written)
        followed = prefix_of(posixpath.join(self._directory, written))
        is_here = local == written or storage.resolved(followed) == posixpath.join(self._directory, local)
        shards = V1_SHARD_SUFFIX.search(written)
        return Mention(written, local.partition("/")[0], None if is_here else local + (shards[0] if shards else ""))

    def _local_prefix(self, written: str) -> str | None:
        if written in self._saves:
            return written
        if step := resolve(self._directory, written):
            return step.prefix.removeprefix(self._directory.rstrip("/") + "/")
        name = re.split(r"[/\\]", written)[-1]
        return name if name in self._saves else None

    def _named_by_other_files(self, names: Collection[str]) -> dict[str, str]:
        named = {}
        for name in names:
            path = posixpath.join(self._directory, name)
            if name != STATE_FILE and _OTHER_STATE_FILE.fullmatch(name) and name[0] != "." and is_state_file(path):
                with suppress(FormatError):
                    if step := self._mention(read_state(path).latest).step:
                        named[step] = name
        return named

    def mention_of(self, name: str) -> Mention | None:
        return _mention_of(self._saves[name]) if name in self._saves else None

    def listing(self, mentions: Sequence[Mention]) -> bytes:
        return _listing(mentions, self._preserved)


def new_state(saves: Sequence[Save]) -> bytes:
    """It has no timestamps, so CheckpointManager resumes from these steps and never deletes them."""
    return _listing(list(map(_mention_of, saves)), None)


def _mention_of(save: Save) -> Mention:
    shards = V1_SHARD_SUFFIX.match(save.files[0], len(save.name))
    return Mention(f"{save.name}-?????-of-{shards[2]}" if shards else save.name, save.name)


def _listing(mentions: Sequence[Mention], preserved: float | None) -> bytes:
    paths = [_quoted(mention.corrected or mention.written) for mention in mentions]
    lines = [f"model_checkpoint_path: {paths[-1]}", *(f"all_model_checkpoint_paths: {path}" for path in paths)]
    if all(mention.time is not None for mention in mentions):
        lines += (f"all_model_checkpoint_timestamps: {mention.time!r}" for mention in mentions)
    if preserved is not None:
        lines.append(f"last_preserved_timestamp: {preserved!r}")
    return "".join(line + "\n" for line in lines).encode()


def _quoted(path: str) -> str:
    return '"' + _ESCAPED.sub(lambda match: b"\\%03o" % match[0][0], encode(path)).decode() + '"'
