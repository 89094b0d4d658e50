"""The shape of the package's imports, and what a command loads. The order of its layers is checked by `make lint`."""

import importlib
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import numpy as np

from ckptfs.regexes import lazy_regex
from tests.support import staging
from tests.support.kinds import KINDS

GRAPH = grimp.build_graph("ckptfs", cache_dir=None)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count. The error lists the circle."""
    imports = {module: GRAPH.find_modules_directly_imported_by(module) for module in GRAPH.modules}
    assert "ckptfs.formats.discovery.steps" in imports["ckptfs.formats"]  # it is inside a function
    TopologicalSorter(imports).prepare()


# Most of a command's time goes on imports. No command that leaves values alone needs these.
SLOW = ["numpy", "google.protobuf", "h5py", "fsspec", "concurrent.futures", "logging", "subprocess", "socket"]
NOT_FOR_SAFETENSORS = ["google_crc32c", "urllib.parse", "zipfile", "ckptfs.formats.tensorflow.table"]
NOT_FOR_EDITING = ["shutil", "ckptfs.commit.plan", "ckptfs.commit.publish", "ckptfs.commit.backup"]
NOT_FOR_LISTING = [*NOT_FOR_EDITING, "ckptfs.commit.sides", "ckptfs.commit.swaps", "ckptfs.recipes"]


def loaded_by(code, *words):
    """The modules that a new interpreter has after running `code`, less those that it started with."""
    program = f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)"
    return set(subprocess.check_output([sys.executable, "-c", program, *words], text=True).splitlines()[-1].split())


def needless(names, *words):
    loaded = loaded_by("from ckptfs.cli.main import run; assert run(sys.argv[1:]) == 0", *words)
    assert "ckptfs.workspace" in loaded
    return loaded.intersection([*SLOW, *names])


def test_listing_and_renaming_in_a_bundle_import_no_more_than_they_need(tmp_path):
    path = KINDS["tensorflow"].save(tmp_path, staging.values())
    assert not needless([*NOT_FOR_LISTING, "urllib.parse", "ckptfs.formats.tensorflow.writer"], "tensors", path)
    assert not needless(NOT_FOR_EDITING, "mv", path, "a", "z")
    assert not needless([], "commit", path)


def test_commands_on_safetensors_import_no_more_than_they_need(tmp_path):
    path = KINDS["safetensors"].save(tmp_path, staging.values())
    assert not needless([*NOT_FOR_SAFETENSORS, *NOT_FOR_LISTING], "ls", path)
    assert not needless([*NOT_FOR_SAFETENSORS, *NOT_FOR_EDITING], "mv", path, "a", "z")
    np.save(tmp_path / "new.npy", staging.values()["big"] + 1)
    assert not needless([*NOT_FOR_SAFETENSORS, *NOT_FOR_EDITING], "load", path, "big", tmp_path / "new.npy")
    assert not needless(NOT_FOR_SAFETENSORS, "commit", "--patch", path)


def test_the_two_processes_of_a_mount_import_no_more_than_they_need():
    assert "ckptfs.formats" not in loaded_by("import ckptfs.cli.main, ckptfs.cli.mounting")
    assert not loaded_by("import ckptfs.mount.daemon") & {
        "numpy",
        "pathlib",
        "ckptfs.commit.plan",
        "ckptfs.commit.swaps",
    }


def test_every_lazy_regex_compiles():
    """A mistake in one would otherwise show only at its first use."""
    modules = [importlib.import_module(name) for name in GRAPH.find_modules_that_directly_import("ckptfs.regexes")]
    values = [value for module in modules for value in vars(module).values()]
    values += [key for value in values if isinstance(value, dict | tuple) for key in value]
    lazy = [value for value in values if type(value) is type(lazy_regex(""))]
    assert len(lazy) > 100 and all(callable(regex.match) for regex in lazy)
