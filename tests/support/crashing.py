"""Crashes and disk errors at every durable call.

    with SimulatedDisk(directory, state_dir) as simulated:
        simulated.crash_everywhere(action, check, recover)
        simulated.fail_everywhere(action, check, errno.ENOSPC)

The action runs once, and after each call of `ckptfs.storage.disk` or the stage's journal we note what a crash could
leave: all that was synced, and any choice of the rest. Each such image is then put back on the real disk, with its
inodes and times, for `check` to look at.
"""

import errno
import os
import re
import shutil
import sqlite3
import stat
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, count
from pathlib import Path
from unittest import mock

from ckptfs.stage import durability, journal
from ckptfs.storage import disk
from tests.support import garbage

_CALLS = (
    *("open_new", "write_at", "copy_at", "clone_at", "truncate", "fallocate", "set_time", "sync", "sync_path"),
    *("rename", "link", "unlink", "make_directory", "remove_directory", "remove_tree"),
)
# SQLite makes its transactions atomic, so its files are seen as one: the rows.
_SQLITE_FILES = (journal.FILE_NAME + "-wal", journal.FILE_NAME + "-shm")
# What differs between two runs of one action: a commit record's marks of files, and the ends of temporary names.
_MARK = re.compile(rb'(?<=")\d+:\d+:\d+(?=")')
_RANDOM_END = re.compile(r"(?<=\.ckptfs-)[0-9a-f]{8}$")


@dataclass(frozen=True)
class _File:
    # Bytes, a journal's SQL, or a link's target.
    content: bytes | str
    mode: int
    mtime_ns: int = field(default=0, compare=False)
    # A time tells two states apart only if it was set on purpose.
    is_time_set: bool = False


@dataclass(eq=False)
class _Effect:
    """What one call did to names, or to one file. It survives whole or not at all."""

    # (directory's inode, name) -> inode or None
    names: dict
    # inode -> _File
    files: dict
    # Syncing one of these inodes makes it durable.
    synced_by: set
    is_durable: bool = False


@dataclass(frozen=True)
class _Image:
    # (path, inode, _File or None for a directory), parents first
    entries: tuple
    when: str = field(default="", compare=False)

    def key(self):
        """Equal for images that differ only in inode numbers, times and random names, as two recoveries' do.

        A mark is only ever compared, so it counts by the files that have it, and by where else it is written.
        """
        ends, marks, owners = {}, {}, {}
        entries = [
            (_RANDOM_END.sub(lambda end: f"<{ends.setdefault(end[0], len(ends))}>", path), inode, file)
            for path, inode, file in self.entries
        ]
        for path, inode, file in entries:
            if file:
                owners.setdefault(b"%d:%d:%d" % (inode, len(file.content), file.mtime_ns), []).append(path)

        def meaning(mark):
            return ascii((marks.setdefault(mark[0], len(marks)), owners.get(mark[0]))).encode()

        def plain(path, inode, file):
            if not path.endswith((".ckptfs-commit", ".ckptfs-commit-new")):
                return file
            content = file.content.replace(b'"inode": %d,' % inode, b'"inode": its own,')
            return replace(file, content=_MARK.sub(meaning, content))

        return tuple((path, plain(path, inode, file)) for path, inode, file in entries)


class SimulatedDisk:
    def __init__(self, *roots, hard_links=True):
        """All that is under `roots` on entering counts as durable, and each experiment starts from it."""
        self._roots, self._hard_links = [str(root) for root in roots], hard_links
        self._pins, self._directories, self._dumps = {}, set(), {}
        self._after_call = self._before_call = None
        self._set_times = set()

    def __enter__(self):
        garbage.freeze_imports()
        self._stack = stack = ExitStack()
        for root in self._roots:
            os.makedirs(root, exist_ok=True)
        # Deleted files wait here, so that they can come back with their inodes.
        self._vault = stack.enter_context(tempfile.TemporaryDirectory(dir=os.path.dirname(self._roots[0])))
        for name in _CALLS:
            stack.enter_context(mock.patch.object(disk, name, partial(self._call, name, getattr(disk, name))))
        stack.enter_context(mock.patch.object(sqlite3, "connect", partial(_connect, self)))
        self._begin()
        self._start = self._image(self._effects, "the start")
        return self

    def __exit__(self, *_):
        self._stack.close()
        for descriptor in self._pins.values():
            os.close(descriptor)

    # Experiments

    def crash_everywhere(self, action, check, recover=None, check_done=None):
        """Call `check()` on each state that a crash of `action()` can leave. Returns how many there were.

        With `recover`, a crash of that, after a kill of `action`, too. `check_done()` sees what a power loss leaves
        once `action` has returned.
        """
        self.reset()
        kills, losses = self._record(action)
        final = self._losses("the end")
        if recover:
            for killed in {image.key(): (image, state) for image, state in kills}.values():
                self._restore(*killed)
                losses += self._record(recover, f"{killed[0].when}, and in recovery ")[1]
        images = {image.key(): image for image in reversed(losses)}
        for image, checker in [*((i, check) for i in reversed(images.values())), *((i, check_done) for i in final)]:
            if checker:
                self._restore(image)
                with _explained(f"crash after {image.when}"), rebooted():
                    checker()
        return len(images)

    def fail_everywhere(self, action, check, code=errno.EIO, lasting=False):
        """Make each call of `action()` fail in turn, and with `lasting` all after it. Then `check(its result)`.

        `code` is an errno. EINTR stands for Ctrl-C.
        """
        for failing in count():
            self._restore(self._start)
            numbers, failed = count(), []

            def fail(call, failing=failing, numbers=numbers, failed=failed):
                number = next(numbers)
                if number == failing or (lasting and number > failing):
                    failed.append(call)
                    raise KeyboardInterrupt if code == errno.EINTR else OSError(code, os.strerror(code))

            with _explained(f"{errno.errorcode[code]} at call {failing}", failed):
                with mock.patch.object(self, "_before_call", fail):
                    result = action()
                if not failed:
                    return failing
                check(result)
        raise AssertionError

    def reset(self):
        self._restore(self._start)
        self._begin()

    # Recording

    def _record(self, action, prefix=""):
        kills, losses, numbers = [], [], count()

        def note(call, synced):
            self._note_effects()
            for effect in self._effects:
                effect.is_durable |= synced in effect.synced_by
            when = f"{prefix}call {next(numbers)}, {call}"
            kills.append((self._image(self._effects, when), [(e, e.is_durable) for e in self._effects]))
            losses.extend(self._losses(when))

        with mock.patch.object(self, "_after_call", note):
            action()
        self._note_effects()
        return kills, losses

    def _losses(self, when):
        """None or all of what is not synced, any one thing, and all but one. Up to three things, that is all."""
        loose = [effect for effect in self._effects if not effect.is_durable]
        sizes = {size for size in (0, 1, len(loose) - 1, len(loose)) if size >= 0}
        return [
            self._image(
                [effect for effect in self._effects if effect.is_durable or effect in kept],
                f"{when}, keeping {[loose.index(effect) for effect in kept]} of {len(loose)} unsynced",
            )
            for size in sorted(sizes)
            for kept in combinations(loose, size)
        ]

    def _call(self, name, real, *arguments):
        call = f"{name}{tuple(os.path.basename(word) for word in arguments if isinstance(word, str))}"
        if name == "link" and not self._hard_links:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        if self._before_call:
            self._before_call(call)
        result = synced = None
        if name in ("sync", "sync_path"):
            synced = os.stat(arguments[0]).st_ino
        else:
            if name in ("rename", "unlink", "remove_tree"):
                self._keep(arguments[-1])
            result = real(*arguments)
            if name == "set_time":
                self._set_times.add((os.stat(arguments[0]).st_ino, arguments[1]))
        if self._after_call:
            self._after_call(call, synced)
        return result

    def _begin(self):
        self._dumps.clear()
        self._names, self._files = self._scan()
        self._effects = [_Effect(self._names, self._files, set(), is_durable=True)]

    def _note_effects(self):
        names, files = self._scan()
        changed = {key: names.get(key) for key in {*names, *self._names} if names.get(key) != self._names.get(key)}
        # A name that appears settles a rename. What was in a removed directory goes with it.
        gained = {directory for (directory, _), inode in changed.items() if inode}
        if changed:
            self._effects.append(_Effect(changed, {}, gained or {directory for directory, _ in changed}))
        for inode, file in files.items():
            if inode not in self._files:
                self._effects.append(_Effect({}, {inode: _File(b"", file.mode, file.mtime_ns)}, set(), True))
            if file != self._files.get(inode, _File(b"", file.mode)):
                self._effects.append(_Effect({}, {inode: file}, {inode}))
        self._names, self._files = names, files

    def _scan(self):
        names, files = {}, {}
        waiting = list(self._roots)
        while waiting:
            path = waiting.pop()
            for entry in os.scandir(path):
                if entry.name in _SQLITE_FILES:
                    continue
                status = entry.stat(follow_symlinks=False)
                inode = names[os.stat(path).st_ino, entry.name] = status.st_ino
                if inode not in self._pins:  # so that its number is not used again
                    self._pins[inode] = os.open(entry.path, os.O_PATH | os.O_NOFOLLOW)
                if stat.S_ISDIR(status.st_mode):
                    self._directories.add(inode)
                    waiting.append(entry.path)
                else:
                    is_time_set = (inode, status.st_mtime_ns) in self._set_times
                    files[inode] = _File(self._content(entry), status.st_mode, status.st_mtime_ns, is_time_set)
        return names, files

    def _content(self, entry):
        if entry.is_symlink():
            return os.readlink(entry.path)
        if entry.name != journal.FILE_NAME:
            return Path(entry.path).read_bytes()
        if entry.path not in self._dumps:
            self._dumps[entry.path] = dump_journal(entry.path)
        return self._dumps[entry.path]

    def _image(self, effects, when):
        names, files = {}, {}
        for effect in effects:
            names.update(effect.names)
            files.update(effect.files)
        children = {}
        for (directory, name), inode in sorted(names.items(), key=lambda pair: pair[0]):
            if inode:
                children.setdefault(directory, []).append((name, inode))

        def walk(path, directory):
            for name, inode in children.get(directory, ()):
                yield f"{path}/{name}", inode, None if inode in self._directories else files[inode]
                yield from walk(f"{path}/{name}", inode)

        return _Image(tuple(entry for root in self._roots for entry in walk(root, os.stat(root).st_ino)), when)

    # Putting an image back

    def _keep(self, path):
        """Before `path` goes."""
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self._keep(os.path.join(path, name))
        elif os.path.isfile(path) and (status := os.lstat(path)).st_nlink == 1 and status.st_ino in self._pins:
            os.link(path, f"{self._vault}/{status.st_ino}", follow_symlinks=False)

    def _restore(self, image, history=None):
        """With `history`, as after a kill: what was not synced still is not."""
        for path in (entry.path for root in self._roots for entry in os.scandir(root)):
            self._empty(path)
        placed = {}
        for path, inode, file in image.entries:
            if file is None:
                os.mkdir(path, 0o700)
            elif inode in placed:
                os.link(placed[inode], path)
            else:
                self._place(path, inode, file)
            placed[inode] = path
        if history:
            self._begin()
            self._adopt(history, {inode: os.lstat(path).st_ino for inode, path in placed.items()})

    def _adopt(self, history, now):
        def renumbered(inode):
            return now.get(inode, inode)

        self._effects = [
            _Effect(
                {(renumbered(at), name): renumbered(inode) for (at, name), inode in effect.names.items()},
                {renumbered(inode): file for inode, file in effect.files.items()},
                set(map(renumbered, effect.synced_by)),
                is_durable,
            )
            for effect, is_durable in history
        ]

    def _empty(self, path):
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self._empty(os.path.join(path, name))
            shutil.rmtree(path)
        else:
            with suppress(FileExistsError):
                self._keep(path)
            os.unlink(path)

    def _place(self, path, inode, file):
        if stat.S_ISLNK(file.mode):
            os.symlink(file.content, path)
            return
        if isinstance(file.content, str):
            load_journal(path, file.content)
        else:
            with suppress(FileNotFoundError):
                os.rename(f"{self._vault}/{inode}", path)
                os.chmod(path, 0o600)
            _write_with_holes(path, file.content)
        os.chmod(path, stat.S_IMODE(file.mode))
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns))


def _write_with_holes(path, content):
    """A block of zeros is a hole again, as room that was inserted in a file is."""
    with open(path, "wb") as file:
        for start in range(0, len(content), 4096):
            if (block := content[start : start + 4096]) != bytes(4096):
                file.seek(start)
                file.write(block)
        file.truncate(len(content))


class _Connection(sqlite3.Connection):
    """A journal whose commits are durable calls. It never waits for the real disk."""

    simulated = path = None
    syncs = False

    def execute(self, statement, *parameters):
        if statement.startswith("PRAGMA synchronous"):
            self.syncs = statement.endswith("FULL")
            statement = "PRAGMA synchronous = OFF"
        if statement != "COMMIT":
            return super().execute(statement, *parameters)
        if before := self.simulated._before_call:
            try:
                before("journal")
            except OSError as error:
                full = error.errno == errno.ENOSPC
                raise sqlite3.OperationalError("database or disk is full" if full else "disk I/O error") from None
        cursor = super().execute(statement)
        self.simulated._dumps.clear()
        if after := self.simulated._after_call:
            after("journal sync" if self.syncs else "journal", os.stat(self.path).st_ino if self.syncs else None)
        return cursor

    def close(self):
        super().close()
        # Closing moves the log into the database, and syncs that.
        if (after := self.simulated._after_call) and os.path.exists(self.path):
            after("journal close", os.stat(self.path).st_ino)


_real_connect = sqlite3.connect


def _connect(simulated, path, **options):
    if os.path.basename(path) != journal.FILE_NAME:
        return _real_connect(path, **options)
    connection = _real_connect(path, factory=_Connection, **options)
    connection.simulated, connection.path = simulated, path
    return connection


def dump_journal(path):
    with closing(_real_connect(path)) as database:
        database.execute("PRAGMA synchronous = OFF")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        lines = [line for line in database.iterdump() if "'synced'" not in line]
    return "\n".join([*lines, f"PRAGMA user_version = {version};\n"])


def load_journal(path, text):
    with closing(_real_connect(path)) as database:
        database.executescript(f"PRAGMA synchronous = OFF; {text} PRAGMA journal_mode = WAL;")


def rebooted():
    """Within it, the machine seems to have started again."""
    return mock.patch.object(durability, "boot_id", lambda boot=os.urandom(8).hex(): boot)  # noqa: B008


@contextmanager
def _explained(situation, calls=()):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{situation} {' '.join(calls[:1])}: {error}") from error
