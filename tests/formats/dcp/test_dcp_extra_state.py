"""A module's `_extra_state` goes where its tensors go."""

import pytest

from tests.support import dcp_oracle
from tests.support.cli import changes, fails, ok
from tests.support.stateful_models import plain, stack
from tests.support.torch_oracle import pytorch


def saved(tmp_path, model):
    return dcp_oracle.save_object(tmp_path / "step", {"model": model.state_dict()})


def assert_is(path, model):
    assert plain(dcp_oracle.load_object(path)["model"]) == plain(model.state_dict())


@pytest.mark.parametrize("odd", ["alike", "with other parts", "with no name in common"])
@pytest.mark.parametrize("order", [(1, 2, 3), (0, 1), (1, 0, 2, 3), (0, 1, 1, 2, 3), (3, 2, 1, 0, 3)])
def test_restacked_layers_are_those_of_a_model_that_was_built_so(tmp_path, order, odd):
    path = saved(tmp_path, stack(range(4), odd))
    ok("layers", path, "--keep", ",".join(map(str, order)))
    ok("commit", path)
    assert_is(path, stack(order, odd))


def test_state_follows_layers_that_then_get_new_values(tmp_path):
    path = saved(tmp_path, stack(range(3)))
    ok("layers", path, "--keep", "2,0")
    ok("zero", path, "model/layers/0/fc/weight")
    ok("zero", path, "model/layers/0/fc/bias")
    ok("commit", path)
    for parameter in (model := stack([2, 0])).layers[0].fc.parameters():
        parameter.data.zero_()
    assert_is(path, model)


def test_state_goes_only_with_the_last_tensor_of_its_module(tmp_path):
    path = saved(tmp_path, model := stack(range(2)))
    assert "warning" not in ok("rm", path, "model/layers/0/fc/bias")
    assert "model.layers.1.fc._extra_state.note: not a tensor" in ok("rm", path, "-r", "model/layers/1/fc")
    ok("commit", path)
    model.layers[0].fc.bias = None
    del model.layers[1]["fc"]
    assert_is(path, model)


def test_a_part_takes_its_state_and_that_of_its_layer_is_said_to_stay(tmp_path):
    path = saved(tmp_path, model := stack(range(2)))
    for old, new in (("0/norm", "spare"), ("1/norm", "0/norm"), ("spare", "1/norm")):
        ok("mv", path, f"model/layers/{old}", f"model/layers/{new}")
    assert "will not go to the module that gets only some" in ok("commit", path)
    first, second = model.layers
    first.norm, second.norm = second.norm, first.norm
    assert_is(path, model)


def test_layers_refuses_to_leave_an_activations_state_behind(tmp_path):
    parts = [part for layer in stack(range(3)).layers for part in (layer.fc, layer.act)]
    path = saved(tmp_path, pytorch().nn.Sequential(*parts[:-1]))
    assert "model/1, model/3: would have the wrong extra state" in fails("layers", path, "--keep", "2,3,0,1,4")
    assert not changes(path)


def test_a_repeated_layer_that_is_then_edited_is_said_to_lack_its_state(tmp_path):
    path = saved(tmp_path, stack(range(2)))
    assert "warning" not in ok("layers", path, "--keep", "0,0,1")
    ok("cast", path, "*", "float64")
    assert "model.layers.1.fc._extra_state" in ok("commit", path)
    with pytest.raises(RuntimeError, match="Missing key"):
        dcp_oracle.load_into(path, {"model": stack([0, 0, 1]).state_dict()})
