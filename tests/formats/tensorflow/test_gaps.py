import numpy as np
import pytest

from tests.support.direct import commit, review
from tests.support.tf_objects import assert_restores, attach, moving, program, save, under
from tests.support.tf_oracle import tensorflow

ONE, TWO = np.float32([1, 1]), np.float32([2, 2])


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "ckpt")


@pytest.mark.parametrize("item", ["blocks/{}", "layer_with_weights-{}"])
def test_a_gap_in_a_list_is_warned_of_until_it_is_closed(prefix, item):
    first, middle, last = (item.format(number) for number in range(3))
    save(prefix, {f"{name}/w": ONE for name in (first, middle, last)})
    for edit in ({"delete": [f"{middle}/w"]}, {"move": moving(prefix, middle, "aside")}):
        (warning,) = review(prefix, **edit).warnings
        assert f"after {middle} keep their numbers" in warning
    assert not review(prefix, put={f"{middle}/w": f"{last}/w"}, delete=[f"{last}/w"]).warnings


@pytest.mark.parametrize("shared", ["emb", "emb/w"])
def test_deleting_what_another_object_shares_is_warned_of_with_a_way_out(prefix, shared):
    root, variables = program({"dec/emb/w": ONE, "enc/offsets": TWO})
    layer = root._lookup_dependency("dec")._lookup_dependency("emb")
    attach(root, f"enc/{shared}", layer if shared == "emb" else variables["dec/emb/w"])
    root.write(prefix)
    (warning,) = review(prefix, delete=["dec/emb/w"]).warnings
    assert f"lose it too: enc/{shared}." in warning
    assert not review(prefix, delete=["dec/emb/w", "enc/offsets"]).warnings
    assert not review(prefix, move={"dec/emb/w": "enc/emb/w"}).warnings
    commit(prefix, move={"dec/emb/w": "enc/emb/w"})
    assert_restores(prefix, {"enc/emb/w": ONE, "enc/offsets": TWO})


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_the_second_ways_that_keras_has_to_a_layer_are_not_sharing(prefix, library):
    keras = __import__(library)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)])
    tensorflow().train.Checkpoint(model=model).write(prefix)
    last = max(under(prefix, "model")).rpartition("/")[0]
    assert not review(prefix, delete=under(prefix, last)).warnings
