import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import Refused
from ckptfs.tensors.paths import ancestors, is_within, leaf
from tests.support import tf_oracle
from tests.support.direct import commit, opened, review
from tests.support.tf_objects import assert_restores, attach, moving, program, slot_optimizer, under
from tests.support.tf_oracle import tensorflow

ONE, TWO = np.float32([1, 1]), np.float32([2, 2])
SLOT = "{}/.OPTIMIZER_SLOT/{}/m".format


def with_role(prefix, role):
    checkpoint = opened(prefix)
    return [path for path in checkpoint.tensors if checkpoint.structure.role(path) == role]


class TestSlots:
    @pytest.fixture
    def prefix(self, tmp_path):
        root, variables = program({"net/a": ONE, "net/b": TWO})
        attach(root, "net/solver", slot_optimizer(variables.values(), start=10))
        return root.write(str(tmp_path / "ckpt"))

    @staticmethod
    def restored_slots(prefix, paths, optimizer_path="net/solver"):
        root, variables = program(dict.fromkeys(paths, ONE * 0))
        optimizer = slot_optimizer(variables.values())
        attach(root, optimizer_path, optimizer)
        root.read(prefix).assert_consumed()
        assert int(optimizer.iterations) == 7 and opened(prefix).findings() == []
        assert {SLOT(path, optimizer_path) for path in paths} <= set(opened(prefix).tensors)
        return [optimizer.get_slot(variables[path], "m").numpy()[0] for path in paths]

    def test_they_follow_their_variable_and_status_shows_it(self, prefix):
        changes = review(prefix, move={"net/a": "c"}).changes
        assert [(c.origin, c.path) for c in changes[1:]] == [(SLOT("net/a", "net/solver"), SLOT("c", "net/solver"))]
        commit(prefix, move={"net/a": "c"})
        assert self.restored_slots(prefix, ["c", "net/b"]) == [10, 11]

    def test_they_follow_their_optimizer(self, prefix):
        commit(prefix, move=moving(prefix, "net/solver", "opt"))
        assert self.restored_slots(prefix, ["net/a", "net/b"], "opt") == [10, 11]

    def test_they_follow_a_scope_that_holds_both(self, prefix):
        commit(prefix, move=moving(prefix, "net", "x/y"))
        assert self.restored_slots(prefix, ["x/y/a", "x/y/b"], "x/y/solver") == [10, 11]

    def test_they_follow_an_optimizer_that_is_also_edited(self, prefix):
        found = review(prefix, move=moving(prefix, "net/solver", "opt") | {"net/solver/iter": "step"})
        assert SLOT("net/a", "opt") in {change.path for change in found.changes}

    def test_a_new_value_for_one_follows_too(self, prefix):
        commit(prefix, move={"net/a": "c"}, put={SLOT("net/a", "net/solver"): TWO})
        assert self.restored_slots(prefix, ["c", "net/b"]) == [2, 11]

    def test_they_go_with_their_variable(self, prefix):
        commit(prefix, delete=["net/a"])
        assert self.restored_slots(prefix, ["net/b"]) == [11]

    def test_they_go_with_their_optimizer(self, prefix):
        commit(prefix, delete=under(prefix, "net/solver"))
        assert_restores(prefix, {"net/a": ONE, "net/b": TWO})

    def test_they_can_be_copied_with_their_variable(self, prefix):
        commit(prefix, put={new: old for old, new in moving(prefix, "net/a", "c").items()})
        assert self.restored_slots(prefix, ["net/a", "net/b", "c"]) == [10, 11, 10]

    def test_one_can_become_a_variable(self, prefix):
        commit(prefix, move={SLOT("net/a", "net/solver"): "kept"}, delete=under(prefix, "net/solver"))
        assert_restores(prefix, {"net/a": ONE, "net/b": TWO, "kept": ONE * 10})

    def test_a_variable_can_become_one(self, prefix):
        commit(prefix, put={"c": ONE}, move={"net/b": SLOT("c", "net/solver")})
        assert self.restored_slots(prefix, ["net/a", "c"]) == [10, 2]

    @pytest.mark.parametrize(
        ("edit", "reason"),
        [
            ({"put": {SLOT("nothing", "net/solver"): ONE}}, "no variable"),
            ({"put": {SLOT("net/a", "net"): ONE}}, "no optimizer"),
            ({"put": {SLOT("c", "net/solver"): ONE}, "move": {"net/a": "c"}}, "would land on"),
        ],
    )
    def test_one_that_could_never_restore_is_refused(self, prefix, edit, reason):
        with pytest.raises(Refused, match=reason):
            commit(prefix, **edit)

    def test_a_new_shape_warns_of_those_that_keep_the_old(self, prefix):
        assert SLOT("net/a", "net/solver") in review(prefix, put={"net/a": np.float32([1])}).warnings[0]
        assert not review(prefix, put=dict.fromkeys(under(prefix, "net/a"), np.float32([1]))).warnings


SCOPES = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)


@settings(max_examples=25)
@given(st.sets(SCOPES, min_size=1, max_size=4), st.lists(st.tuples(st.integers(0, 99), st.none() | SCOPES), max_size=4))
def test_slots_restore_after_random_moves_and_deletions(tmp_path_factory, scopes, edits):
    paths = [f"{scope}/w{number}" for number, scope in enumerate(sorted(scopes))]
    root, variables = program(dict.fromkeys(paths, ONE))
    attach(root, "a/b/opt", slot_optimizer([variables[path] for path in paths], start=10))
    prefix = root.write(str(tmp_path_factory.mktemp("slots") / "ckpt"))
    now = {path: path for path in [*paths, "a/b/opt"]}
    for pick, new in edits:
        choices = sorted({name for path in now.values() for name in (path, *ancestors(path))})
        old = choices[pick % len(choices)]
        inside = {origin: path for origin, path in now.items() if is_within(path, old)}
        if new:
            now |= {origin: f"{new}/{leaf(old)}{path[len(old) :]}" for origin, path in inside.items()}
        else:
            now = {origin: path for origin, path in now.items() if origin not in inside or origin == "a/b/opt"}
    moves = moving(prefix, "a/b/opt", now["a/b/opt"]) | {path: now[path] for path in paths if path in now}
    commit(prefix, move={old: new for old, new in moves.items() if old != new}, delete=set(paths) - set(now))
    kept = {now[path]: 10 + number for number, path in enumerate(paths) if path in now}
    assert TestSlots.restored_slots(prefix, list(kept), now["a/b/opt"]) == list(kept.values())


def test_an_optimizer_that_has_only_slots_follows_its_scope(tmp_path):
    def build(scope):
        root, variables = program({f"{scope}/w": ONE})
        optimizer = tensorflow().compat.v1.train.MomentumOptimizer(0.1, 0.9)
        optimizer._create_slots(list(variables.values()))
        attach(root, f"{scope}/opt", optimizer)
        return root, optimizer.get_slot(variables[f"{scope}/w"], "momentum")

    root, slot = build("old")
    slot.assign(TWO)
    prefix = root.write(str(tmp_path / "ckpt"))
    commit(prefix, move=moving(prefix, "old", "new"))
    root, slot = build("new")
    root.read(prefix).assert_consumed()
    assert slot.numpy().tolist() == [2, 2]


def test_roles_come_from_structure_and_never_from_a_name(tmp_path):
    root, variables = program({"optimizer/w": ONE})
    attach(root, "x", slot_optimizer(variables.values(), ("m", "average")))
    attach(root, "plain", slot_optimizer([]))
    prefix = root.save(str(tmp_path / "ckpt"))
    assert with_role(prefix, None) == ["optimizer/w"]
    assert with_role(prefix, "ema") == ["optimizer/w/.OPTIMIZER_SLOT/x/average"]
    assert with_role(prefix, "counter") == ["save_counter"]
    assert {"x/iter", "plain/iter", SLOT("optimizer/w", "x")} <= set(with_role(prefix, "optimizer"))


def library(name):
    import keras
    import tf_keras

    return keras if name == "Keras 3" else tf_keras


def model_of(name, layers=2, optimizer=False, **options):
    keras = library(name)
    model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(layers))])
    if optimizer:
        model.compile((keras.optimizers.legacy if name == "legacy" else keras.optimizers).Adam(**options), "mse")
        model.optimizer.apply_gradients([(tensorflow().ones(v.shape), v) for v in model.trainable_variables])
    return model


def weights(model):
    return [np.asarray(variable).tolist() for variable in model.trainable_variables]


def saved(tmp_path, **objects):
    return tensorflow().train.Checkpoint(**objects).write(str(tmp_path / "ckpt"))


def restore(prefix, **objects):
    tensorflow().train.Checkpoint(**objects).read(prefix).assert_consumed()


every_keras = pytest.mark.parametrize("name", ["Keras 3", "tf_keras", "legacy"])


@every_keras
@pytest.mark.parametrize("way", ["rm -r", "strip"])
@pytest.mark.parametrize("beside", [False, True])
def test_removing_the_optimizer_leaves_the_model_whole(tmp_path, name, way, beside):
    trained, fresh = model_of(name, optimizer=True), model_of(name)
    prefix = saved(tmp_path, model=trained, **({"opt": trained.optimizer} if beside else {}))
    keys = {opened(prefix).tensors[path].key for path in with_role(prefix, None)}
    doomed = with_role(prefix, "optimizer") if way == "strip" else under(prefix, "opt" if beside else "model/optimizer")
    commit(prefix, delete=doomed)
    restore(prefix, model=fresh)
    assert weights(fresh) == weights(trained)
    assert {tensor.key for tensor in opened(prefix).tensors.values()} == keys and len(keys) == 4


@every_keras
def test_a_compiled_model_can_be_renamed_whole(tmp_path, name):
    trained, fresh = model_of(name, optimizer=True), model_of(name, optimizer=True)
    for variable in fresh.optimizer.variables() if name == "legacy" else fresh.optimizer.variables:
        variable.assign(np.zeros_like(variable.numpy()))
    prefix = saved(tmp_path, model=trained)
    expected = {path.replace("model/", "net/") for path in opened(prefix).tensors}
    commit(prefix, move=moving(prefix, "model", "net"))
    assert set(opened(prefix).tensors) == expected
    restore(prefix, net=fresh)
    (tmp_path / "again").mkdir()
    before, after = tf_oracle.load(prefix), tf_oracle.load(saved(tmp_path / "again", net=fresh))
    numbers = [sorted(v.tobytes() for v in tensors.values() if v.dtype != object) for tensors in (before, after)]
    assert weights(fresh) == weights(trained) and numbers[0] == numbers[1]


@pytest.mark.parametrize("name", ["Keras 3", "tf_keras"])
def test_averages_inside_an_optimizer_go_with_it_after_a_warning(tmp_path, name):
    prefix = saved(tmp_path, model=model_of(name, optimizer=True, use_ema=True))
    assert len(with_role(prefix, "ema")) == 4
    assert "4 moving averages" in review(prefix, delete=with_role(prefix, "optimizer")).warnings[0]
    commit(prefix, delete=with_role(prefix, "optimizer"))
    restore(prefix, model=model_of(name))


def test_keras_3_weights_are_shown_in_the_model_though_keyed_under_the_optimizer(tmp_path):
    prefix = saved(tmp_path, model=model_of("Keras 3", optimizer=True))
    checkpoint, kernel = opened(prefix), "model/_functional/_operations/1/_kernel"
    assert checkpoint.key_for(kernel).startswith("model/optimizer/_trainable_variables/0/")
    with pytest.raises(Refused, match=f"key is in use by {kernel}"):
        commit(prefix, put={"model/optimizer/_trainable_variables/0": ONE})
    commit(prefix, delete=["model/optimizer/_iterations"])
    assert kernel in opened(prefix).tensors


def test_a_keras_3_optimizer_does_not_hand_moved_weights_to_other_layers(tmp_path):
    def build(names):
        keras, root = library("Keras 3"), tensorflow().Module()
        layers = {name: keras.layers.Dense(2) for name in names}
        for layer in layers.values():
            layer.build((1, 2))
        optimizer = keras.optimizers.SGD()
        optimizer.build([variable for layer in layers.values() for variable in layer.trainable_variables])
        root.layers = layers
        return {"model": root, "opt": optimizer}, layers

    old, old_layers = build("bc")
    prefix = saved(tmp_path, **old)
    commit(prefix, move=moving(prefix, "model/layers/c", "model/layers/a"))
    new, new_layers = build("ab")
    restore(prefix, **new)
    assert [weights(new_layers[name]) for name in "ab"] == [weights(old_layers[name]) for name in "cb"]


def test_deleting_a_weight_warns_of_an_optimizer_that_goes_by_order(tmp_path):
    prefix = saved(tmp_path, model=model_of("tf_keras", optimizer=True))
    layer = under(prefix, "model/layer_with_weights-1")
    assert "model/optimizer keeps its state by the order" in review(prefix, delete=layer).warnings[0]
    assert not review(prefix, delete=layer + under(prefix, "model/optimizer")).warnings


def test_removing_an_optimizer_warns_of_weights_that_only_it_holds(tmp_path):
    prefix = saved(tmp_path, opt=model_of("Keras 3", optimizer=True).optimizer)
    assert "no other copy" in review(prefix, delete=list(opened(prefix).tensors)).warnings[0]


def test_keras_layers_can_be_moved_into_a_nested_model(tmp_path):
    flat, inner = model_of("tf_keras"), model_of("tf_keras")
    keras = library("tf_keras")
    nested, prefix = keras.Sequential([keras.Input((2,)), inner]), str(tmp_path / "ckpt")
    flat.save_weights(prefix)
    commit(prefix, move={path: f"layer_with_weights-0/{path}" for path in opened(prefix).tensors})
    nested.load_weights(prefix).assert_consumed()
    assert weights(nested) == weights(flat)


def test_the_last_keras_layer_can_be_wrapped_in_a_model(tmp_path):
    keras, flat, prefix = library("tf_keras"), model_of("tf_keras", layers=1), str(tmp_path / "ckpt")
    flat.save_weights(prefix)
    commit(prefix, move=moving(prefix, "layer_with_weights-0", "layer_with_weights-1/layer_with_weights-0"))
    first, inner = keras.layers.Dense(2, input_shape=(2,)), model_of("tf_keras", layers=1)
    untouched = keras.Sequential([first, inner])
    before = weights(first)
    untouched.load_weights(prefix).expect_partial()
    assert weights(inner) == weights(flat) and weights(first) == before
