import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from ckptfs.analysis.scan import scan_sizes
from ckptfs.errors import Cancelled, Damaged
from ckptfs.operations import stats
from ckptfs.storage import progress, source
from ckptfs.tensors.arrays import from_array
from tests.support import cli, tf_oracle
from tests.support.kinds import every_kind
from tests.support.reports import noise, npz, report


def by_numpy(array, axis=None):
    wide = np.abs(array).astype(np.float64) if array.dtype.kind == "c" else array.astype(np.float64)
    finite = np.where(np.isfinite(wide), wide, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mean = np.nanmean(finite, axis)
        return {
            "min": np.nanmin(finite, axis),
            "max": np.nanmax(finite, axis),
            "mean": mean,
            "std": np.nanstd(finite, axis),
            "norm": np.sqrt(np.nansum(finite**2, axis)) + 0 * mean,
            "zeros": np.mean(wide == 0, axis),
            "nan": np.isnan(wide).sum(axis),
            "inf": np.isinf(wide).sum(axis),
        }


def assert_agrees(row, array, axis=None):
    for name, wanted in by_numpy(array, axis).items():
        np.testing.assert_allclose(np.array(row[name], float), wanted, rtol=1e-9, atol=1e-13, err_msg=name)


def stats_of(array, **options):
    return stats.report({"w": from_array(array)}, **options)[0]


@every_kind
def test_every_format_gives_numpys_numbers(tmp_path, kind):
    tensors = {"a/w": noise(700, 300), "b/w": noise(300, 500, seed=1).clip(0), "n": np.arange(-3, 9)}
    _, rows = report("stats", kind.save(tmp_path, tensors))
    assert [row["path"] for row in rows] == list(tensors)
    for row in rows:
        assert_agrees(row, tensors[row["path"]])
        assert row["argmax"] == tensors[row["path"]].argmax()


@pytest.mark.parametrize(
    "dtype", ["f2", "f8", "c8", "i1", "u2", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
)
def test_every_kind_of_dtype_is_accumulated_in_float64(dtype):
    array = np.abs(noise(2, 300_000) * 2).round(1).clip(0, 7).astype(dtype)
    assert_agrees(stats_of(array), array)
    assert_agrees(stats_of(array, axes=[1]), array, 1)


def test_nan_and_inf_are_counted_and_otherwise_left_out(tmp_path):
    array = noise(400_000)
    array[[5, 200_000]], array[[7, 9, 399_999]], array[300_000] = np.nan, [np.inf, -np.inf, np.inf], 9
    _, (none, some) = report("stats", npz(tmp_path / "c.npz", {"some": array, "none": np.full(3, np.nan)}))
    assert_agrees(some, array)
    assert (some["nan"], some["inf"], some["argmax"]) == (2, 3, 300_000)
    assert (none["nan"], none["mean"], none["argmax"]) == (3, None, None)


def test_a_large_mean_does_not_swamp_the_deviation():
    array = 1e9 + noise(200_000, dtype=np.float64)
    assert stats_of(array)["std"] == pytest.approx(array.std(), rel=1e-7)


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_extreme_values_neither_overflow_nor_vanish(scale):
    array = noise(100_000, dtype=np.float64)
    for axes in ([], [0]):
        row = stats_of(array * scale, axes=axes, with_histogram=True)
        assert row["std"] / scale == pytest.approx(array.std())
        assert row["norm"] / scale == pytest.approx(np.linalg.norm(array))


def test_integers_keep_every_digit():
    array = np.array([2**64 - 2, 2**64 - 1, 2**63 + 1], np.uint64)
    for row in (stats_of(array, with_histogram=True), stats_of(array, axes=[0])):
        assert (row["min"], row["max"], row["argmax"]) == (2**63 + 1, 2**64 - 1, 1)


@settings(max_examples=60)
@given(array_shapes(max_dims=4, max_side=5), st.data())
def test_any_axes_reduce_as_in_numpy_wherever_the_chunks_end(shape, data):
    axes = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    array = np.random.default_rng(len(axes)).choice([0, 1, -2, 3.5, 7, np.nan, np.inf], shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "CHUNK", 8 * data.draw(st.integers(1, 40)))
        row = stats_of(array, axes=[axis - len(shape) for axis in axes])
    assert_agrees(row, array, tuple(axes))
    rows = np.moveaxis(np.where(np.isfinite(array), array, -np.inf), axes, range(-len(axes), 0))
    rows = rows.reshape(*np.shape(row["nan"]), -1)
    assert row["argmax"] == np.where(np.isfinite(rows).any(-1), rows.argmax(-1), None).tolist()


def test_the_histogram_is_numpys(tmp_path):
    array = noise(300_000, dtype=np.float64)
    path = npz(tmp_path / "c.npz", {"w": np.append(array, [np.nan, np.inf]), "v": array})
    counts, edges = np.histogram(array, 16)
    assert cli.data("stats", path, "w")[0]["histogram"] == {"edges": edges.tolist(), "counts": counts.tolist()}
    assert f"{counts.max():,}  {'█' * 40}" in cli.ok("stats", path, "w")
    assert ["histogram" in row for row in cli.data("stats", path)] == [False, False]
    assert cli.ok("stats", path, "--histogram").count("█") >= 2


def test_strings_scalars_and_empty_tensors_are_listed(tmp_path):
    path = tf_oracle.save(tmp_path / "c", {"s": b"text", "n": np.int64(4), "e": np.zeros((0, 2), "f4")})
    assert [(row["path"], row["max"]) for row in report("stats", path)[1]] == [("e", None), ("n", 4), ("s", None)]
    assert report("stats", path, "e", "--axis", 0)[1][0]["max"] == [None, None]
    assert report("stats", path, "e", "--axis", 1)[1][0]["max"] == []


def test_the_staged_values_are_the_ones_described(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": np.ones(3), "w/Adam": np.ones(3)})
    cli.ok("resize", path, "w", "--axis", 0, "--size", 4)
    assert [(row["path"], row["zeros"]) for row in cli.data("stats", path, "--role", "weight")] == [("w", 0.25)]


def test_axes_that_cannot_be_reported_are_refused(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": np.zeros((1, 400_000), "i1")})
    assert "w: is int8[1,400000], which has no axis 2" in cli.fails("stats", path, "--axis", 2)
    assert "another --axis" in cli.fails("stats", path, "--axis", 0)


def test_threads_report_all_their_progress_on_the_callers():
    callers = set()
    watcher = progress.Progress(on_change=lambda _: callers.add(threading.get_ident()))
    sizes = {"small": 1, "a": 1 << 20, "b": 2 << 20, "c": 1 << 20}
    with progress.watched_by(watcher):
        results = scan_sizes("Reading", sizes, lambda path: progress.advance(sizes[path]) or path.upper())
    assert list(results.values()) == ["SMALL", "A", "B", "C"]
    assert (watcher.done, watcher.total, callers) == (sum(sizes.values()),) * 2 + ({threading.get_ident()},)


@pytest.mark.parametrize("error", [Damaged, Cancelled])
def test_a_failure_or_a_hang_up_stops_the_other_thread(error):
    begun = threading.Event()

    def work(path):
        begun.set()
        if path == "bad" and error is Damaged:
            raise Damaged(path)
        while True:
            progress.advance(0)

    watcher = progress.Progress(is_cancelled=lambda: error is Cancelled and begun.is_set())
    with progress.watched_by(watcher), pytest.raises(error):
        scan_sizes("Reading", {"endless": 1 << 30, "bad": 1 << 20}, work)
    assert begun.is_set()
