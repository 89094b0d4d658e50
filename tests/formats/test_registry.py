"""A format needs only its package and its name in the registry."""

import sys
from types import SimpleNamespace

import pytest

import ckptfs
from ckptfs import formats
from ckptfs.commit.destination import target_in
from ckptfs.errors import FormatError, UsageError
from ckptfs.formats import registry
from ckptfs.formats.discovery.interface import DiscoverableFormat


class Toy(DiscoverableFormat):
    name = "toy-box"
    extensions = (".mlmodel",)
    is_directory = True

    def locate(self, path):
        return None

    def open(self, location, options):
        raise NotImplementedError

    def explain(self, path):
        return FormatError(f"{path}: half a toy") if path.endswith(".half") else None


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(sys.modules, "ckptfs.formats.toy_box.format", SimpleNamespace(FORMAT=(toy := Toy())))
    monkeypatch.setattr(registry, "NAMES", (*registry.NAMES, toy.name))
    return toy


def test_every_name_that_the_help_offers_chooses_that_format():
    assert tuple(formats.for_output("out", name).name for name in registry.NAMES) == registry.NAMES


@pytest.mark.parametrize(
    ("source", "source_format", "dest", "expected"),
    [
        ("m.npz", "npz", "model.ckpt-9000", "tensorflow"),
        ("m.safetensors", "safetensors", "model.ckpt-0", "tensorflow"),
        ("m.npz", "npz", "model.ckpt-1.pt", "pytorch"),
        ("m.npz", "npz", "copy-1", "npz"),
        ("last.ckpt", "pytorch", "new.ckpt-1", "pytorch"),
        ("last.ckpt", "dcp", "new.ckpt", "dcp"),
        ("model.ckpt-1", "orbax", "model.ckpt-2", "orbax"),
    ],
)
def test_ckpt_with_or_without_a_step_is_tensorflow_unless_the_source_is_so_named(
    source, source_format, dest, expected, tmp_path
):
    with ckptfs.open(ckptfs.create(tmp_path / source, {"w": 1.0}, format=source_format)) as checkpoint:
        assert formats.locate(checkpoint.commit(to=tmp_path / dest)).format.name == expected


def test_an_extension_of_no_registered_format_is_refused():
    with pytest.raises(UsageError, match="does not write"):
        formats.for_output("out.mlmodel", None)


def test_a_registered_format_is_chosen_by_its_name_or_extension(toy):
    assert formats.for_output("out.mlmodel", None) is formats.for_output("out", "toy-box") is toy


def test_a_format_of_directories_takes_a_final_slash(toy, tmp_path):
    assert target_in(toy, f"{tmp_path}/out/", None).name == f"{tmp_path}/out"


def test_a_format_explains_its_own_incomplete_checkpoints(toy, tmp_path):
    (path := tmp_path / "a.half").write_text("something")
    with pytest.raises(FormatError, match="half a toy"):
        formats.locate(str(path))
