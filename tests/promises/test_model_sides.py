"""Random edits of tensors, side files and metadata on a mounted model, against a dictionary of its files' values."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support import staging
from tests.support.model import KernelDriver, VfsDriver

TENSOR, NOTES, META = "w.npy", ".ckptfs/files/notes.txt", ".ckptfs/meta/"
VALUES = [META + path for path in ("format", "license", "config.json/a", "config.json/b")]
NAMES = [TENSOR, NOTES, *VALUES]
names, texts = st.sampled_from(NAMES), st.sampled_from(["x", "yy", "zzz"])


def as_bytes(name, text):
    if name == TENSOR:
        return staging.npy(np.frombuffer(text.encode(), np.uint8))
    return text.encode() if name == NOTES else f'"{text}"\n'.encode()


class Model(RuleBasedStateMachine):
    def __init__(self, root, make_driver):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=root))
        save_file({"w": np.uint8([ord("x")]), "v": np.ones(1)}, self.directory / "model.safetensors", {"format": "x"})
        (self.directory / "config.json").write_text('{"keep": 1, "a": "x"}')
        self.driver = make_driver(str(self.directory))
        self.start_over()

    def teardown(self):
        self.driver.stop()

    def on_disk(self):
        with safe_open(self.directory / "model.safetensors", "np") as file:
            found = {META + key: value for key, value in (file.metadata() or {}).items()}
            if "w" in {*file.keys()}:
                found[TENSOR] = file.get_tensor("w").tobytes().decode()
        config = json.loads((self.directory / "config.json").read_text())
        assert config.pop("keep") == 1
        found |= {f"{META}config.json/{key}": value for key, value in config.items()}
        notes = self.directory / "notes.txt"
        return found | ({NOTES: notes.read_text()} if notes.exists() else {})

    def start_over(self):
        self.stored = self.state = self.on_disk()
        self.history, self.snapshot = [], None

    def become(self, state):
        self.history.append(self.state)
        self.state = {name: text for name, text in state.items() if text is not None}

    @rule(name=names, text=texts)
    def write(self, name, text):
        self.driver.write(name, as_bytes(name, text))
        self.become(self.state | {name: text})

    @rule(name=st.sampled_from(VALUES), text=texts)
    def set_by_command(self, name, text):
        self.driver.command(f"meta {name.removeprefix(META)} {text}")
        self.become(self.state | {name: text})

    @rule(name=names)
    def unlink(self, name):
        if name in self.state:
            self.driver.unlink(name)
            self.become(self.state | {name: None})

    @rule(old=st.sampled_from(VALUES), new=st.sampled_from(VALUES))
    def rename(self, old, new):
        if old in self.state and old != new:
            self.driver.rename(old, new)
            self.become(self.state | {old: None, new: self.state[old]})

    @rule()
    def undo(self):
        """A step that only moved keys within config.json may count as one or not."""
        reach = [at for at, state in enumerate(self.history) if state != self.state]
        if reach:
            self.driver.command("undo")
            if (found := self.shown()) != self.state:
                assert found == self.history[reach[-1]]
                self.state, self.history = found, self.history[: reach[-1]]
            else:
                assert self.history[-1] == self.state

    @rule()
    def discard(self):
        self.driver.command("discard")
        self.become(self.stored)

    @rule()
    def take_snapshot(self):
        self.driver.command("snapshot s --overwrite")
        self.snapshot = self.state

    @rule()
    def restore(self):
        if self.snapshot is not None:
            self.driver.command("restore s")
            self.become(self.snapshot)

    @rule()
    def commit(self):
        if self.state != self.stored:
            self.driver.command("commit")
            assert self.on_disk() == self.state
            self.start_over()

    @rule()
    def reopen(self):
        self.driver.stop()
        self.driver.start()

    def shown(self):
        files = {name: self.driver.read(name) for name in NAMES if self.driver.exists(name)}
        return {name: next(t for t in ("x", "yy", "zzz") if as_bytes(name, t) == data) for name, data in files.items()}

    @invariant()
    def the_mount_and_status_show_the_model_and_the_disk_is_untouched(self):
        assert (self.shown(), self.on_disk()) == (self.state, self.stored)
        status = self.driver.command("status")
        listed = {TENSOR for _ in status["changes"]} | {META + row["path"] for row in status["metadata"]}
        listed |= {NOTES for row in status["side_files"] if row["path"] == "notes.txt"}
        assert listed == {name for name in NAMES if self.state.get(name) != self.stored.get(name)}


def run(root, make_driver, examples):
    examples *= int(os.environ.get("CKPTFS_TEST_EFFORT", "1"))
    chosen = settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Model(root, make_driver), settings=chosen)


def test_random_edits_of_side_files_and_metadata_agree_with_the_model(tmp_path):
    run(tmp_path, VfsDriver, examples=12)


def test_they_do_through_the_kernel_too(tmp_path, mount):
    run(tmp_path, partial(KernelDriver, mount=mount), examples=1)
