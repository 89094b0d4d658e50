import sys

import numpy as np
import pytest

from ckptfs.analysis.plot import heat_map
from ckptfs.tensors.arrays import from_array
from tests.support import cli
from tests.support.reports import noise, npz


def green_pixels(path):
    from matplotlib.image import imread

    return int((np.abs(imread(path)[..., :3] - [0, 200 / 255, 0]).max(-1) < 0.01).sum())


def test_a_small_tensor_is_mapped_value_by_value():
    array = noise(16, 8, 3, 3)
    np.testing.assert_array_equal(heat_map(from_array(array))[0], array.reshape(16, 72))


def test_a_cell_of_a_large_tensor_is_its_blocks_largest_magnitude():
    array = noise(900, 1200)
    cells, block = heat_map(from_array(array))
    assert block == (3, 4)
    np.testing.assert_array_equal(cells, np.abs(array).reshape(300, 3, 300, 4).max((1, 3)))


def test_one_nan_in_a_corner_of_a_million_values_can_be_seen(tmp_path):
    clean = noise(1000, 1000)
    dirty = clean.copy()
    dirty[0, 0] = np.nan
    path = npz(tmp_path / "c.npz", {"clean": clean, "dirty": dirty})
    for name in ("clean", "dirty"):
        cli.ok("plot", path, name, "-o", tmp_path / "new" / f"{name}.png")
    assert green_pixels(tmp_path / "new/clean.png") == 0 < green_pixels(tmp_path / "new/dirty.png")


@pytest.mark.parametrize("value", [np.int64(3), np.full(3, np.nan), np.array([1j, 2]), np.eye(2, dtype=bool)])
def test_odd_values_and_names_are_drawn(tmp_path, value):
    cli.ok("plot", npz(tmp_path / "c.npz", {"$x^$重": value}), "$x^$重", "-o", tmp_path / "w.svg")
    assert "$x^$" in (tmp_path / "w.svg").read_text()


def test_a_plot_never_replaces_a_checkpoint(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": noise(3), "s": np.array("text")})
    assert "ends in .png" in cli.fails("plot", path, "w", "-o", path)
    assert "no numbers" in cli.fails("plot", path, "s", "-o", tmp_path / "s.png")
    assert (list(tmp_path.iterdir()), np.load(path).files) == ([path], ["w", "s"])


def test_without_matplotlib_it_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "[plot]" in cli.fails("plot", npz(tmp_path / "c.npz", {"w": noise(3)}), "w", "-o", tmp_path / "w.png")
