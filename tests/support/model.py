"""Random calls on a mounted checkpoint, against a model made of dictionaries.

A driver makes the calls: on `vfs` in this process, or through the kernel. The model knows what POSIX says, and that

- a draft or scratch file hides, but does not remove, the tensor under it;
- undo and discard leave scratch files alone, and undo leaves drafts too;
- a directory stays when it is emptied, until the next commit or discard.
"""

import io
import json
import os
import stat
import tempfile
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from ckptfs.commands.request import output_lines, parse
from ckptfs.commands.verb import Place
from ckptfs.errors import Busy, CkptfsError
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, garbage, mounting, staging
from tests.support.tf_oracle import bits

ARRAYS = [np.float32([1, 2]), np.float32([3, 4]), np.float32([5, 6]), np.float32([[7], [8], [9]]), np.int64([1, 2])]
START = {"a": ARRAYS[0], "b": ARRAYS[1], "d/a": ARRAYS[2], "d/b": ARRAYS[3], "e/d/a": ARRAYS[0]}
# Equal values are equal bytes, as this is also how a stored tensor is shown.
FILES = [staging.npy(array) for array in ARRAYS]
HEADER_SIZE = 128
PREVIEW = ".ckptfs/preview"

leaves = st.sampled_from(["a.npy", "b.npy", "c.npy", "a.npy", "b.npy", "a.npy~"])
directory_leaves = st.sampled_from(["d", "e", "a"])
picks = st.integers(0, 23)


def is_tensor(name):
    return name.endswith(".npy")


@cache
def value_in(data):
    """The file as NumPy would save it again, or None for a draft."""
    try:
        return staging.npy(np.load(io.BytesIO(data)))
    except (ValueError, EOFError):
        return None


def scopes_of(names):
    return {name[:at] for name in names for at, character in enumerate(name) if character == "/"}


def within(name, scope):
    return (name + "/").startswith(scope + "/")


@lru_cache(256)
def loaded(kind, files):
    """What the format's own library makes of a copy of a preview."""
    with tempfile.TemporaryDirectory() as directory:
        for name, data in files:
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(data)
        is_named = any(name.startswith(kind.file_name) for name, _ in files)
        return kind.bits(Path(directory, kind.file_name) if is_named else directory)


class VfsDriver:
    refusal = CkptfsError

    def __init__(self, target):
        self.target = target
        self.start()

    def start(self):
        self.workspace = staging.workspace(self.target)
        self.filesystem = filesystem = MountedCheckpoint(self.workspace)
        self.unlink, self.rename, self.truncate = filesystem.unlink, filesystem.rename, filesystem.truncate
        self.mkdir, self.rmdir = filesystem.make_directory, filesystem.remove_directory
        self.after_writing = filesystem.after_writing

    def stop(self):
        self.workspace.close()

    def write(self, name, data):
        staging.write_file(self.filesystem, name, data)

    def overwrite(self, name, offset, data):
        handle = self.filesystem.open(name, os.O_RDWR)
        handle.write(offset, memoryview(data))
        handle.flush()
        handle.release()

    def read(self, name):
        data = staging.read_file(self.filesystem, name)
        assert self.filesystem.attributes(name).size == len(data)
        return data

    def listing(self, name):
        return {child: stat.S_ISDIR(mode) for child, mode in self.filesystem.listing(name).items()}

    def exists(self, name):
        try:
            return bool(self.filesystem.attributes(name))
        except CkptfsError:
            return False

    def command(self, line):
        request = parse([*line.split(), "--json"], Place(has_working_directory=False))
        return json.loads("".join(output_lines(request, self.filesystem.runner.run(request).data)))


class KernelDriver:
    refusal = OSError

    def __init__(self, target, mount):
        self.target, self.mount, self.point = target, mount, None
        self.start()

    def start(self):
        self.point = self.mount(self.target, at=self.point)

    def stop(self):
        cli.ok("umount", self.point)

    def after_writing(self):
        """The binding makes this call."""

    def write(self, name, data):
        (self.point / name).write_bytes(data)

    def overwrite(self, name, offset, data):
        with open(self.point / name, "r+b") as file:
            file.seek(offset)
            file.write(data)

    def truncate(self, name, size):
        os.truncate(self.point / name, size)

    def unlink(self, name):
        os.unlink(self.point / name)

    def rename(self, old, new):
        os.rename(self.point / old, self.point / new)

    def mkdir(self, name):
        os.mkdir(self.point / name)

    def rmdir(self, name):
        os.rmdir(self.point / name)

    def read(self, name):
        data = (self.point / name).read_bytes()
        assert (self.point / name).stat().st_size == len(data)
        return data

    def listing(self, name):
        return {entry.name: entry.is_dir() for entry in os.scandir(self.point / name)}

    def exists(self, name):
        return (self.point / name).exists()

    def command(self, line):
        return json.loads(mounting.control(self.point, line + " --json"))


class Model(RuleBasedStateMachine):
    def __init__(self, kind, directory, make_driver):
        super().__init__()
        self.kind, self.directory = kind, Path(tempfile.mkdtemp(dir=directory)) / "checkpoint"
        self.target = kind.save(self.directory, START)
        garbage.freeze_imports()
        # `status` opens every other stage, so each example has its own place. The state_dir fixture undoes this.
        os.environ["CKPTFS_STATE_DIR"] = str(self.directory.with_name("state"))
        self.driver = make_driver(self.target)
        # All by file name. `tensors` has those under scratch names too; `loose` has drafts and scratch files.
        self.loose, self.ever_named = {}, set()
        # The values that recipes have given. Status does not work a recipe out to see if it equals the stored value.
        self.recipes = set()
        self.start_from(START)

    def teardown(self):
        self.driver.stop()

    def start_from(self, arrays):
        self.base = {path + ".npy": staging.npy(array) for path, array in arrays.items()}
        self.tensors, self.history = dict(self.base), []
        self.directories = scopes_of(self.files)
        self.on_disk = staging.files_under(self.directory)

    @property
    def files(self):
        return self.tensors | self.loose

    def some_file(self, pick):
        return sorted(self.files)[pick % len(self.files)] if self.files else "missing.npy"

    def some_directory(self, pick):
        return sorted(self.directories)[pick % len(self.directories)] if self.directories else "missing"

    def place(self, pick, leaf):
        scopes = ["", *(name + "/" for name in sorted(self.directories))]
        return scopes[pick % len(scopes)] + leaf

    def call(self, is_allowed, function, *arguments):
        """Returns whether it was allowed."""
        try:
            function(*arguments)
        except self.driver.refusal:
            if is_allowed:
                raise
            return False
        assert is_allowed, "it should have been refused"
        self.history.append(dict(self.tensors))
        return True

    def put(self, name, data):
        if is_tensor(name) and value_in(data):
            self.tensors[name] = data
            self.loose.pop(name, None)
        else:
            self.loose[name] = data

    # Files and directories

    @rule(pick=picks, leaf=leaves, data=st.sampled_from(FILES), is_whole=st.sampled_from([True] * 7 + [False]))
    def write(self, pick, leaf, data, is_whole):
        name, data = self.place(pick, leaf), data if is_whole else data[:-4]
        self.call(True, self.driver.write, name, data)
        self.put(name, data)

    @rule(pick=picks, offset=st.sampled_from([0, 4]), value=st.sampled_from([1, 2, 3]))
    def overwrite_a_value(self, pick, offset, value):
        name, offset, data = self.some_file(pick), HEADER_SIZE + offset, np.float32(value).tobytes()
        if len(old := self.files.get(name, b"")) >= HEADER_SIZE:
            self.call(True, self.driver.overwrite, name, offset, data)
            self.put(name, old[:offset].ljust(offset, b"\0") + data + old[offset + 4 :])

    @rule(pick=picks, size=st.sampled_from([HEADER_SIZE + 8, HEADER_SIZE + 8, HEADER_SIZE + 12, HEADER_SIZE, 0]))
    def truncate(self, pick, size):
        name = self.some_file(pick)
        if not size or len(self.files.get(name, FILES[0])) >= HEADER_SIZE:  # noqa: SIM102
            if self.call(name in self.files, self.driver.truncate, name, size):
                self.put(name, self.files[name][:size].ljust(size, b"\0"))

    @rule(pick=picks)
    def unlink(self, pick):
        name = self.some_file(pick)
        if self.call(name in self.files, self.driver.unlink, name):
            self.tensors.pop(name, None)
            self.loose.pop(name, None)

    @rule(source=picks, to=picks, leaf=leaves)
    def rename_file(self, source, to, leaf):
        self.move_file(self.some_file(source), self.place(to, leaf))

    @rule(source=picks, to=picks)
    def replace_file(self, source, to):
        self.move_file(self.some_file(source), self.some_file(to) if self.files else "a.npy")

    def move_file(self, old, new):
        if not self.call(old in self.files, self.driver.rename, old, new) or old == new:
            return
        tensor, loose = self.tensors.pop(old, None), self.loose.pop(old, None)
        self.loose.pop(new, None)
        if tensor is not None:
            self.tensors[new] = tensor
        elif not is_tensor(new):
            self.tensors.pop(new, None)
        if loose is not None:
            self.put(new, loose)

    @rule(source=picks, to=picks, leaf=directory_leaves)
    def rename_directory(self, source, to, leaf):
        old, new = self.some_directory(source), self.place(to, leaf)
        is_allowed = old in self.directories and (old == new or (self.is_empty(new) and not within(new, old)))
        if self.call(is_allowed, self.driver.rename, old, new):

            def moved(name):
                return new + name[len(old) :] if within(name, old) else name

            self.tensors = {moved(name): data for name, data in self.tensors.items()}
            self.loose = {moved(name): data for name, data in self.loose.items()}
            self.directories = set(map(moved, self.directories))

    def is_empty(self, directory):
        return directory not in scopes_of([*self.files, *self.directories])

    @rule(pick=picks, leaf=directory_leaves)
    def mkdir(self, pick, leaf):
        name = self.place(pick, leaf)
        if self.call(name not in self.directories, self.driver.mkdir, name):
            self.directories.add(name)

    @rule(pick=picks)
    def rmdir(self, pick):
        name = self.some_directory(pick)
        if self.call(name in self.directories and self.is_empty(name), self.driver.rmdir, name):
            self.directories.remove(name)

    # Commands

    def some_tensor(self, pick):
        """The name and array of a tensor that no draft hides, if there is one."""
        names = sorted(name for name in self.tensors if is_tensor(name) and name not in self.loose)
        name = names[pick % len(names)] if names else None
        return name, name and np.load(io.BytesIO(self.tensors[name]))

    def give(self, line, name, data):
        self.call(True, self.driver.command, line)
        self.put(name, data)

    @rule(source=picks, to=picks, leaf=st.sampled_from(["a.npy", "b.npy", "c.npy"]), is_slice=st.booleans())
    def copy(self, source, to, leaf, is_slice):
        (old, array), new = self.some_tensor(source), self.place(to, leaf)
        if old and is_slice and array.dtype == np.float32 and self.holds_floats(old):
            self.recipes.add(staging.npy(array[::-1].copy()))
            self.give(f"cp {old}[::-1] {new} --overwrite", new, staging.npy(array[::-1].copy()))
        elif old and old != new:
            self.give(f"cp {old} {new} --overwrite", new, self.tensors[old])

    def holds_floats(self, name):
        """Whether it is float32, and does not wait for consent to that."""
        waits = any(blocker.startswith(name[:-4] + ":") for blocker in self.status()["blockers"])
        return not waits and np.load(io.BytesIO(self.tensors[name])).dtype == np.float32

    @rule(pick=picks, verb=st.sampled_from(["zero", "set", "resize", "transpose"]))
    def compute(self, pick, verb):
        name, array = self.some_tensor(pick)
        if not (name and self.holds_floats(name)) or (verb == "transpose" and array.ndim < 2):
            return
        words, result = {
            "zero": ("", np.zeros_like(array)),
            "set": ("3", np.full_like(array, 3)),
            "resize": (f"--axis 0 --size {len(array) + 1}", np.concatenate([array, np.zeros_like(array[:1])])),
            "transpose": ("", array.T.copy()),
        }[verb]
        if result.shape != array.shape or (result != array).any():
            self.recipes.add(staging.npy(result))
            self.give(f"{verb} {name} {words}", name, staging.npy(result))

    @rule()
    def undo(self):
        """It goes back to an earlier state, and passes over none that had other values."""
        values = self.values(self.tensors)
        reach = next((at for at in range(len(self.history))[::-1] if self.values(self.history[at]) != values), None)
        if reach is not None and self.values(self.history[reach] | self.loose) == self.values(self.files):
            return  # drafts would hide whether it went that far
        empty, status = set(filter(self.is_empty, self.directories)), self.status()
        try:
            self.driver.command("undo")
        except self.driver.refusal:
            assert reach is None
            return
        files, directories = self.tree()
        matches = [at for at in range(reach or 0, len(self.history)) if self.history[at] | self.loose == files]
        assert matches, "it is in no state that it was ever in"
        assert (files, self.status()) != (self.files, status), "nothing happened"
        self.tensors, self.history = self.history[matches[-1]], self.history[: matches[-1]]
        assert scopes_of(files) <= directories <= scopes_of(files) | self.directories
        assert empty <= directories
        self.directories = directories

    @staticmethod
    def values(tensors):
        return {name: value_in(data) for name, data in tensors.items() if is_tensor(name)}

    @rule()
    def discard(self):
        self.call(True, self.driver.command, "discard")
        self.tensors = dict(self.base)
        self.loose = {name: data for name, data in self.loose.items() if not is_tensor(name)}
        self.directories = scopes_of(self.files)

    @rule(flag=st.sampled_from(["", "", "--compact"]))
    def commit(self, flag):
        status, values = self.status(), self.values(self.tensors)
        blockers = [blocker for blocker in status["blockers"] if "--new-dtypes" not in blocker]
        is_parked = len(values) < len(self.tensors)
        is_awkward = not values or any(name[:-4] in scopes_of(values) for name in values)
        assert is_parked or is_awkward or not blockers
        if self.call(not (blockers or status["drafts"]), self.driver.command, f"commit --new-dtypes {flag}"):
            arrays = {name[:-4]: np.load(io.BytesIO(data)) for name, data in values.items()}
            assert self.kind.bits(self.target) == bits(arrays)
            assert not any(".ckptfs" in name for name in staging.names_under(self.directory))
            self.loose = {name: data for name, data in self.files.items() if not is_tensor(name)}
            self.start_from(arrays)

    @rule()
    def reopen(self):
        status = self.status()
        self.driver.stop()
        self.driver.start()
        assert self.status() == status

    # What must always hold

    def status(self):
        status = self.driver.command("status")
        return {key: status[key] for key in ("changes", "drafts", "scratch")} | {"blockers": sorted(status["blockers"])}

    def tree(self):
        files, directories, waiting = {}, set(), [""]
        for scope in waiting:
            for child, is_directory in self.driver.listing(scope.rstrip("/")).items():
                if is_directory:
                    directories.add(scope + child)
                    waiting.append(f"{scope}{child}/")
                else:
                    files[scope + child] = self.driver.read(scope + child)
        return files, directories

    @invariant()
    def the_tree_is_the_model(self):
        assert self.tree() == (self.files, self.directories)
        present = {*self.files, *self.directories}
        assert not [name for name in self.ever_named - present if self.driver.exists(name)]
        self.ever_named |= present

    def preview(self, scope=PREVIEW):
        """Its files and their bytes."""
        for child, is_directory in sorted(self.driver.listing(scope).items()):
            name = f"{scope}/{child}"
            yield from self.preview(name) if is_directory else [(name[len(PREVIEW) + 1 :], self.driver.read(name))]

    def load_preview(self):
        """One process makes every load here, and one that ended on an index looks overtaken by the next edit."""
        try:
            return tuple(self.preview())
        except Busy:
            return tuple(self.preview())

    @invariant()
    def the_preview_is_the_model(self):
        self.driver.after_writing()
        status, values = self.status(), self.values(self.tensors)
        try:
            files = self.load_preview()
        except self.driver.refusal:
            assert status["drafts"] or status["blockers"] or not values
            return
        assert not status["drafts"]
        arrays = {name[:-4]: np.load(io.BytesIO(data)) for name, data in values.items()}
        assert loaded(self.kind, files) == bits(arrays)

    @invariant()
    def the_checkpoint_is_untouched(self):
        assert staging.files_under(self.directory) == self.on_disk

    @invariant()
    def status_is_the_net_difference(self):
        status, values, expected = self.status(), self.values(self.tensors), dict(self.base)
        assert {draft["path"] + ".npy" for draft in status["drafts"]} == set(self.values(self.loose))
        assert set(status["scratch"]) == {name for name in self.files if not is_tensor(name)}
        for change in status["changes"]:
            op, name, origin = change["op"], change["path"] + ".npy", change.get("from", change["path"]) + ".npy"
            assert (name in self.base) == (op in ("modified", "deleted"))
            old = None if op == "added" else expected.pop(origin)
            if op != "deleted":
                expected[name] = values[name]
                is_new = op != "renamed" or "new value" in change["notes"]
                assert (old != values[name]) == is_new or (is_new and old in self.recipes)
        # A tensor that is missing without being deleted must be under a scratch name, and block commit.
        missing = expected.keys() - values.keys()
        assert len(missing) <= sum("scratch name" in blocker for blocker in status["blockers"])
        assert {name: data for name, data in expected.items() if name not in missing} == values


def run_model(kind, directory, make_driver, examples, steps):
    """CKPTFS_TEST_EFFORT=50 runs fifty times as many examples. Failures are not shrunk: that takes many minutes."""
    examples *= int(os.environ.get("CKPTFS_TEST_EFFORT", "1"))
    chosen = settings(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Model(kind, directory, make_driver), settings=chosen)
