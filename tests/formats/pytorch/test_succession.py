"""A module that takes another's place, or is a copy, brings its version and its `_extra_state`."""

import json
import random

import pytest

import ckptfs
from tests.support.cli import changes, fails, ok, run
from tests.support.stateful_models import plain, stack
from tests.support.torch_oracle import load_object, pytorch


def assert_is(found, model):
    expected = model.state_dict()
    assert plain(found) == plain(expected)
    assert dict(found._metadata) == dict(expected._metadata)
    model.load_state_dict(found, strict=True)


@pytest.mark.parametrize("odd", ["alike", "with other parts", "with no name in common"])
@pytest.mark.parametrize("order", [(0, 2, 3), (1, 0, 2, 3), (2, 1, 0, 3), (0, 1, 1, 2, 3), (0, 0), (3, 2, 1, 0, 3)])
def test_restacked_layers_are_those_of_a_model_that_was_built_so(torch, tmp_path, order, odd):
    torch.save(stack(range(4), odd).state_dict(), path := tmp_path / "m.pt")
    ok("layers", path, "--keep", ",".join(map(str, order)))
    ok("convert", path, tmp_path / "flat.pt")
    ok("commit", path)
    assert_is(load_object(path), stack(order, odd))
    assert_is(load_object(tmp_path / "flat.pt"), stack(order, odd))


def test_only_the_dropped_layers_state_is_said_to_go(torch, tmp_path):
    torch.save({"model": stack(range(3)).state_dict(), "epoch": 1}, path := tmp_path / "m.pt")
    ok("layers", path, "--drop", 0)
    ok("zero", path, "model/layers/0/fc/bias")
    said = ok("commit", path)
    assert "model.layers.0.fc._extra_state" in said and "layers.2." not in said
    (expected := stack([1, 2])).layers[0].fc.bias.data.zero_()
    assert_is(load_object(path)["model"], expected)


def swap(path, first, second):
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        ok("mv", path, old, new)
    ok("commit", path)


def test_state_follows_only_as_much_as_was_swapped(torch, tmp_path):
    model = stack(range(2))
    first, second = model.layers
    first.norm.weight.data += 1
    torch.save(model.state_dict(), path := tmp_path / "m.pt")
    swap(path, "layers/0/fc/bias", "layers/1/fc/bias")
    first.fc.bias, second.fc.bias = second.fc.bias, first.fc.bias
    assert_is(load_object(path), model)
    swap(path, "layers/0/fc", "layers/1/fc")
    first.fc, second.fc = second.fc, first.fc
    assert_is(load_object(path), model)


def test_weights_that_were_never_a_module_leave_the_state_that_is_there(torch, tmp_path):
    model = stack([0])
    state = model.state_dict()
    state["average.weight"], state["average.bias"] = torch.ones(2, 2), torch.ones(2)
    torch.save(state, path := tmp_path / "m.pt")
    ok("rm", path, "-r", "layers/0/fc")
    ok("mv", path, "average", "layers/0/fc")
    ok("commit", path)
    for parameter in model.layers[0].fc.parameters():
        parameter.data.fill_(1)
    assert_is(load_object(path), model)


def test_a_copy_that_comes_by_way_of_another_layers_name_has_the_state_of_its_original(torch, tmp_path):
    torch.save(stack(range(3), "with no name in common").state_dict(), path := tmp_path / "m.pt")
    ok("rm", path, "-r", "layers/1", "layers/2")
    ok("cp", path, "layers/0", "layers/2")
    ok("mv", path, "layers/2", "layers/1")
    ok("commit", path)
    assert_is(load_object(path), stack([0, 0]))


@pytest.mark.parametrize("scope", ["", "model/"])
def test_convert_keeps_the_state_of_outer_modules_and_of_those_without_tensors(torch, tmp_path, scope):
    def model(name):
        layer = stack([0]).layers[0]
        del layer["norm"]
        layer[name] = layer.pop("fc")
        return layer

    state = model("fc").state_dict()
    torch.save({"model": state} if scope else state, path := tmp_path / "m.pt")
    ok("mv", path, f"{scope}fc", f"{scope}head")
    ok("convert", path, tmp_path / "flat.pt")
    expected = model("head").state_dict(prefix=scope.replace("/", "."))
    found = load_object(tmp_path / "flat.pt")
    assert (plain(found), dict(found._metadata)) == (plain(expected), dict(expected._metadata))


def test_an_extracted_module_has_its_own_state_and_not_its_parents(torch, tmp_path):
    layer = stack([0]).layers[0]
    layer.note = layer._version = 5
    torch.save(layer.state_dict(), path := tmp_path / "m.pt")
    ok("extract", path, "fc")
    ok("commit", path)
    assert_is(load_object(path), layer.fc)


def test_a_module_that_is_only_given_anothers_values_keeps_its_state(torch, tmp_path):
    model = stack([0])
    model["embedding"] = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), path := tmp_path / "m.pt")
    ok("cp", path, "embedding", "layers/0/fc", "--overwrite")
    ok("commit", path)
    model.layers[0].fc.weight, model.layers[0].fc.bias = model.embedding.weight, model.embedding.bias
    assert_is(load_object(path), model)


def test_state_that_cannot_follow_to_another_shard_is_warned_of(torch, tmp_path):
    state = stack(range(4)).state_dict()
    homes = {key: f"pytorch_model-0000{1 + (key >= 'layers.2')}-of-00002.bin" for key in state}
    for name in set(homes.values()):
        torch.save({key: value for key, value in state.items() if homes[key] == name}, tmp_path / name)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert "warning" not in ok("layers", tmp_path, "--keep", "1,0,2,3")
    ok("commit", tmp_path)
    assert load_object(tmp_path / homes["layers.0.fc.bias"])["layers.0.fc._extra_state"] == {"note": 1}
    assert "does not follow its module to another shard" in ok("layers", tmp_path, "--keep", "2,1,0,3")


def test_a_renamed_module_keeps_its_own_state_when_a_part_is_copied_within_it(torch, tmp_path):
    torch.save((model := stack([0])).state_dict(), path := tmp_path / "m.pt")
    ok("mv", path, "layers", "blocks")
    ok("cp", path, "blocks/0/fc", "blocks/0/again")
    ok("commit", path)
    model["blocks"] = model.pop("layers")
    model.blocks[0]["again"] = model.blocks[0].fc
    assert_is(load_object(path), model)


def test_a_copied_layer_that_gets_a_further_part_has_the_state_of_both(torch, tmp_path):
    torch.save(stack([0, 1]).state_dict(), path := tmp_path / "m.pt")
    ok("cp", path, "layers/0", "layers/2")
    ok("cp", path, "layers/1/fc", "layers/2/more")
    ok("commit", path)
    model = stack([0, 1, 0])
    model.layers[2]["more"] = model.layers[1].fc
    assert_is(load_object(path), model)


STATES = {
    "dict": lambda torch, n: {"note": n},
    "bytes": lambda torch, n: bytes([n]),
    "tensor or None": lambda torch, n: torch.tensor([n]) if n % 2 else None,
    "dict with tensors": lambda torch, n: {"note": n, "scale": torch.tensor([n]), "more": {"same": torch.ones(1)}},
}


def stateful(kind, state, number, *arguments):
    torch = pytorch()

    class Stateful(getattr(torch.nn, kind)):
        _version = 10 + number

        def get_extra_state(self):
            return STATES[state](torch, number)

        def set_extra_state(self, state):
            pass

    torch.manual_seed(number)
    return Stateful(*arguments)


def towers(state, **numbers):
    """Each has state at every level. Its own number comes first, and then those of its layers."""

    def layer(number):
        parts = {f"fc{n}": stateful("Linear", state, 20 * n + number, 2, 2, False) for n in (1, 2)}
        return stateful("ModuleDict", state, number, parts | {"norm": pytorch().nn.BatchNorm1d(2)})

    def tower(own, *layers):
        return stateful(
            "ModuleDict", state, own, {"layers": stateful("ModuleList", state, own + 2, map(layer, layers))}
        )

    return pytorch().nn.ModuleDict({name: tower(*found) for name, found in numbers.items()})


def edit(path, commands):
    for command in commands.split("; "):
        verb, *rest = command.split()
        ok(verb, path, *rest)


A, B = (70, 0, 1, 2), (80, 3, 4, 5)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("layers a --drop 0; mv a c", {"c": (70, 1, 2), "b": B}),
        ("mv a c; layers c --keep 1,0,0", {"c": (70, 1, 0, 0), "b": B}),
        ("layers a --drop 2; rm -r b; mv a b", {"b": (70, 0, 1)}),
        ("layers a --drop 0; mv a c; mv b a; mv c b", {"a": B, "b": (70, 1, 2)}),
        ("layers a --keep 1,0,0,2; layers b --drop 2", {"a": (70, 1, 0, 0, 2), "b": (80, 3, 4)}),
        ("cp a c", {"a": A, "b": B, "c": A}),
    ],
)
def test_state_of_any_kind_follows_a_parent_whose_layers_are_renumbered(torch, tmp_path, state, commands, expected):
    torch.save(towers(state, a=A, b=B).state_dict(), path := tmp_path / "m.pt")
    edit(path, commands)
    ok("convert", path, tmp_path / "flat.pt")
    ok("commit", path)
    assert_is(load_object(path), towers(state, **expected))
    assert_is(load_object(tmp_path / "flat.pt"), towers(state, **expected))


def test_a_layer_that_moves_up_and_loses_a_part_keeps_its_own_state(torch, tmp_path):
    torch.save(towers("dict", a=A).state_dict(), path := tmp_path / "m.pt")
    edit(path, "layers --drop 0; rm -r a/layers/0/fc2; commit")
    del (model := towers("dict", a=(70, 1, 2))).a.layers[0]["fc2"]
    assert_is(load_object(path), model)


@pytest.mark.parametrize("commands", ["cp a c; layers c --drop 0", "mv a/layers/1 c/layers/0"])
def test_state_is_named_and_not_given_to_what_has_only_some_of_a_parents_layers(torch, tmp_path, commands):
    torch.save(towers("dict", a=A).state_dict(), path := tmp_path / "m.pt")
    edit(path, commands)
    assert "a.layers._extra_state, the version of a.layers: will not go to c.layers" in ok("status", path)
    ok("commit", path)
    found = load_object(path)
    assert found["a.layers._extra_state"] == {"note": 72} and "c.layers._extra_state" not in found


@pytest.mark.filterwarnings("ignore:.*will not go to")
@pytest.mark.parametrize("target", ["0/fc2", "1/fc1"])
def test_one_weight_that_is_copied_over_another_brings_no_state(torch, tmp_path, target):
    torch.save((model := towers("dict", a=A)).state_dict(), path := tmp_path / "m.pt")
    with ckptfs.open(path) as checkpoint:
        checkpoint.copy("a/layers/0/fc1/weight", f"a/layers/{target}/weight", overwrite=True)
        checkpoint.commit()
    model.a.layers.get_submodule(target.replace("/", ".")).weight = model.a.layers[0].fc1.weight
    assert_is(load_object(path), model)


def test_a_repeat_that_may_be_a_copy_of_one_weight_is_refused(torch, tmp_path):
    layers = torch.nn.Sequential(*(stateful("Linear", "dict", number, 2, 2, False) for number in range(2)))
    torch.save(layers.state_dict(), path := tmp_path / "m.pt")
    assert "1: would have the wrong extra state" in fails("layers", path, "--keep", "0,0")
    assert "0._extra_state, the version of 0: will not go to 1" in ok("cp", path, "0", "1", "--overwrite")


def test_extra_state_that_loses_a_tensor_on_the_way_is_warned_of(torch, tmp_path):
    torch.save(towers("dict with tensors", a=A).state_dict(), path := tmp_path / "m.pt")
    edit(path, "layers --keep 1,0,2; rm a/layers/0/_extra_state/scale")
    assert "a.layers.1._extra_state: only its tensors follow its module to a.layers.0" in ok("status", path)


def test_a_new_layer_from_outside_is_said_to_lack_the_state_that_the_others_have(torch, tmp_path):
    torch.save(stack(range(2)).state_dict(), path := tmp_path / "m.pt")
    torch.save(stack([5]).state_dict(), other := tmp_path / "other.pt")
    assert "warning" not in ok("graft", path, other, "layers/0", "--as", "layers/1", "--overwrite")
    ok("graft", path, other, "layers/0", "--as", "layers/2")
    assert "layers.2._extra_state, layers.2.fc._extra_state" in ok("status", path)


def test_tensors_that_exchange_places_leave_requires_grad_where_it_is(torch, tmp_path):
    state = {"a.w": torch.zeros(2, requires_grad=True), "b.w": torch.ones(2), "c.w": torch.full((2,), 2.0)}
    torch.save(state, path := tmp_path / "m.pt")
    swap(path, "a", "b")
    swap(path, "b", "c")
    found = {key: (value[0].item(), value.requires_grad) for key, value in load_object(path).items()}
    assert found == {"a.w": (1, True), "b.w": (2, False), "c.w": (0, False)}


def scaling(kind, factor, *arguments):
    class Scaling(kind):
        def forward(self, x):
            return super().forward(x) * self.factor

        def get_extra_state(self):
            return {"factor": self.factor}

        def set_extra_state(self, state):
            self.factor = state["factor"]

    module = Scaling(*arguments)
    module.factor = factor
    return module


@pytest.mark.parametrize("factors", [(2, 3), (2, 2)])
@pytest.mark.parametrize(("kind", "arguments"), [("Tanh", ()), ("BatchNorm1d", (2,)), ("Linear", (2, 2))])
def test_layers_refuses_exactly_when_extra_state_cannot_follow(torch, tmp_path, kind, arguments, factors):
    torch.manual_seed(0)
    first, second = (scaling(getattr(torch.nn, kind), factor, *arguments) for factor in factors)
    parts = [torch.nn.Linear(2, 2), first, torch.nn.Linear(2, 2), second, torch.nn.Linear(2, 2)]
    torch.save(torch.nn.ModuleDict({"net": torch.nn.Sequential(*parts)}).state_dict(), path := tmp_path / "m.pt")
    if (kind, factors) == ("Tanh", (2, 3)):
        assert "net/1, net/3: would have the wrong extra state" in fails("layers", path, "--keep", "2,3,0,1,4")
        assert not changes(path)
        return
    edit(path, "layers --keep 2,3,0,1,4; commit")
    model = torch.nn.ModuleDict({"net": torch.nn.Sequential(*(parts[at] for at in (2, 3, 0, 1, 4)))}).eval()
    expected = model.net(x := torch.ones(1, 2))
    model.load_state_dict(load_object(path), strict=True)
    assert torch.equal(model.net(x), expected)


def test_modules_with_equal_tensors_exchange_their_state_too(torch, tmp_path):
    torch.save((model := stack(range(2))).state_dict(), path := tmp_path / "m.pt")
    swap(path, "layers/0/norm", "layers/1/norm")
    first, second = model.layers
    first.norm, second.norm = second.norm, first.norm
    assert_is(load_object(path), model)


def test_a_swap_of_equal_tensors_is_no_change_without_extra_state(torch, tmp_path):
    torch.save(torch.nn.Sequential(*map(torch.nn.BatchNorm1d, (2, 2))).state_dict(), path := tmp_path / "m.pt")
    edit(path, "mv 0 spare; mv 1 0; mv spare 1")
    assert not changes(path)


def test_a_swap_of_equal_tensors_is_an_edit_to_discard(torch, tmp_path):
    torch.save(stack(range(2)).state_dict(), path := tmp_path / "m.pt")
    edit(path, "mv layers/0/norm spare; mv layers/1/norm layers/0/norm; mv spare layers/1/norm")
    assert "staged" in run("rollback", path).err
    assert "10" in ok("discard", path) and not changes(path)


@pytest.mark.parametrize("seed", range(40))
def test_state_is_right_or_warned_of_after_layers_and_then_an_edit_of_one_part(torch, tmp_path, seed):
    choose = random.Random(seed)
    order = choose.choice([(1, 2), (0, 2), (2, 0, 1), (1, 0, 2), (0, 1, 2), (2, 1)])
    torch.save(stack(range(3)).state_dict(), path := tmp_path / "m.pt")
    ok("layers", path, "--keep", ",".join(map(str, order)))
    model, part, (at, other) = stack(order), choose.choice(["fc", "norm"]), choose.sample(range(len(order)), 2)
    layer, name = model.layers[at], f"layers/{at}/{part}"
    match choose.choice(["rm", "mv", "swap"]):
        case "rm":
            edit(path, f"rm -r {name}; commit")
            del layer[part]
        case "mv":
            edit(path, f"mv {name} layers/{at}/renamed; commit")
            layer["renamed"] = layer.pop(part)
        case "swap":
            edit(path, f"mv {name} spare; mv layers/{other}/{part} {name}; mv spare layers/{other}/{part}")
            layer[part], model.layers[other][part] = model.layers[other][part], layer[part]
            # Each now has one part from either, so the changes cannot say which is which.
            assert "._extra_state" in next(line for line in ok("commit", path).splitlines() if "will not go to" in line)
            found, expected = plain(load_object(path)), plain(model.state_dict())
            unknown = {f"layers.{n}{own}._extra_state" for n in (at, other) for own in ("", ".act")}
            assert found.keys() == expected.keys() and {key for key in found if found[key] != expected[key]} <= unknown
            return
    assert_is(load_object(path), model)


def test_a_copy_of_a_whole_state_dict_is_said_to_lack_its_extra_state(torch, tmp_path):
    torch.save({"model": stack([0]).state_dict(), "epoch": 1}, path := tmp_path / "m.pt")
    assert "warning" not in ok("mv", path, "model", "net")
    said = ok("cp", path, "net", "ema")
    assert "model.layers.0.fc._extra_state" in said and "is not copied to another dict" in said


def test_extra_state_goes_with_its_layer_from_a_dict_without_versions(torch, tmp_path):
    torch.save(dict(stack(range(3)).state_dict()), path := tmp_path / "m.pt")
    ok("layers", path, "--drop", 2)
    ok("commit", path)
    stack(range(2)).load_state_dict(load_object(path), strict=True)


@pytest.mark.parametrize("order", [(0, 2), (2, 1, 0), (0, 1, 1, 2)])
def test_an_average_of_the_model_is_restacked_with_its_counters(torch, tmp_path, order):
    def trained(numbers):
        model = stack(numbers)
        for layer, number in zip(model.layers, numbers, strict=True):
            layer.norm.num_batches_tracked += number
        return model

    torch.save({name: trained(range(3)).state_dict() for name in ("model", "ema")}, path := tmp_path / "m.pt")
    ok("layers", path, "model/layers", "--keep", ",".join(map(str, order)))
    ok("commit", path)
    assert_is(load_object(path)["model"], trained(order))
    assert_is(load_object(path)["ema"], trained(order))
