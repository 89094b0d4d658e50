import importlib

import numpy as np
import pytest

from ckptfs.workspace import Workspace, locate
from tests.support import cli, tf_objects, tf_oracle
from tests.support.kinds import every_kind
from tests.support.reports import noise, npz, report

ALL = ("--rename", "--init", "--prune")
OLD = {
    "encoder/dense/kernel": noise(3, 4),
    "encoder/dense/bias": noise(4),
    "head/kernel": noise(4, 2),
    "norm/scale": noise(7, dtype="f2"),
    "aux/w": noise(9),
}
FRESH = {
    "backbone/dense/kernel": np.ones((3, 4), "f4"),
    "backbone/dense/biases": np.ones(4, "f4"),
    "head/kernel": np.ones((4, 5), "f4"),
    "norm/scale": np.ones(7, "f4"),
    "extra/gate": np.ones(9, "f4"),
}
FITTED = FRESH | {
    "backbone/dense/kernel": OLD["encoder/dense/kernel"],
    "backbone/dense/biases": OLD["encoder/dense/bias"],
    "norm/scale": OLD["norm/scale"].astype("f4"),
}


def unmet(data):
    lists = ("renames", "missing", "mismatched", "leftover")
    return {name: paths for name in lists if (paths := [row["path"] for row in data[name] if not row["fixed"]])}


def test_it_lists_what_is_unmet_and_stages_nothing(tmp_path):
    path, fresh = npz(tmp_path / "old.npz", OLD), npz(tmp_path / "new.npz", FRESH)
    status, data = report("fit", path, "--to", fresh)
    assert (status, unmet(data)) == (
        1,
        {
            "renames": ["backbone/dense/biases", "backbone/dense/kernel"],
            "missing": ["extra/gate"],
            "mismatched": ["head/kernel", "norm/scale"],
            "leftover": ["aux/w"],
        },
    )
    assert "It would fit" in cli.ok("fit", path, "--to", fresh, *ALL, "--dry-run")
    assert cli.changes(path) == set()


@every_kind
def test_all_three_remedies_give_the_new_models_tensors_with_the_old_values(tmp_path, kind):
    path, fresh = kind.save(tmp_path / "old", OLD), kind.save(tmp_path / "new", FRESH)
    cli.ok("fit", path, "--to", fresh, *ALL)
    cli.ok("undo", path)
    assert cli.changes(path) == set()
    cli.ok("fit", path, "--to", fresh, *ALL)
    cli.ok("commit", path)
    assert kind.bits(path) == tf_oracle.bits(FITTED)
    assert "It fits" in cli.ok("fit", path, "--to", fresh)


def test_init_and_prune_spare_what_a_rename_would_save(tmp_path):
    path, fresh = npz(tmp_path / "old.npz", OLD), npz(tmp_path / "new.npz", FRESH)
    status, data = report("fit", path, "--to", fresh, "--init", "--prune")
    assert (status, list(unmet(data))) == (1, ["renames"])
    cli.ok("fit", path, "--to", fresh, "--rename")
    cli.ok("commit", path)
    assert tf_oracle.bits(np.load(path)) == tf_oracle.bits(FITTED)


def trained(values, start, optimizer="optimizer"):
    root, variables = tf_objects.program(values)
    setattr(root, optimizer, tf_objects.slot_optimizer(variables.values(), ("m", "v"), start))
    return root, variables


def test_an_object_graph_with_slots_restores_into_the_new_program(tmp_path):
    path = trained(OLD, 1)[0].write(str(tmp_path / "old"))
    root, variables = trained(FRESH, None, "opt")
    cli.ok("fit", path, "--to", root.write(str(tmp_path / "new")), *ALL)
    cli.ok("commit", path)
    root.read(path).assert_consumed()
    assert tf_oracle.bits({name: variable.numpy() for name, variable in variables.items()}) == tf_oracle.bits(FITTED)
    assert root.opt.get_slot(variables["backbone/dense/kernel"], "v").numpy().min() > 0
    assert root.opt.iterations.numpy() == 7


def test_slots_that_are_yet_to_follow_a_moved_variable_count_as_moved(tmp_path):
    path = trained({"a": noise(2), "b": noise(3)}, 1)[0].write(str(tmp_path / "old"))
    root, _ = trained({"x": noise(2), "y": noise(5)}, None)
    with Workspace(locate(path), "edit") as workspace:
        edit = workspace.edit()
        edit.move({"a": "x", "b": "y"})
        edit.apply()
    fresh = root.write(str(tmp_path / "new"))
    assert list(unmet(report("fit", path, "--to", fresh)[1])) == ["mismatched"]
    cli.ok("fit", path, "--to", fresh, "--init")
    cli.ok("commit", path)
    root.read(path).assert_consumed()


def test_a_name_based_saver_restores_the_result_with_its_slots(tmp_path):
    tf = tf_oracle.tensorflow()
    old = {"old/fc/bias": noise(2), "old/fc/bias/Adam": noise(2, seed=1), "old/fc/bias/Adam_1": noise(2, seed=2)}
    new = {name.replace("old/fc/bias", "new/fc/biases"): value for name, value in old.items()}
    path = tf_oracle.save(tmp_path / "old", old)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.compat.v1.get_variable(name, [2]) for name in new}
        session.run(tf.compat.v1.global_variables_initializer())
        saver = tf.compat.v1.train.Saver()
        cli.ok("fit", path, "--to", saver.save(session, str(tmp_path / "new")), "--rename")
        cli.ok("commit", path)
        saver.restore(session, path)
        assert tf_oracle.bits(session.run(variables)) == tf_oracle.bits(new)


def test_a_lookup_table_is_not_emptied_to_match_a_fresh_one(tmp_path):
    tf = tf_oracle.tensorflow()
    root = tf.train.Checkpoint(table=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1))
    fresh = root.write(str(tmp_path / "new"))
    root.table.insert(["a"], tf.constant([1], tf.int64))
    path = root.write(str(tmp_path / "old"))
    cli.ok("fit", path, "--to", fresh, *ALL)
    assert cli.changes(path) == set()


def test_a_conversion_that_would_overflow_stages_nothing(tmp_path):
    path = npz(tmp_path / "old.npz", {"w": np.array([1e9]), "v": noise(2)})
    assert "w: 1 value would overflow" in cli.fails(
        "fit", path, "--to", npz(tmp_path / "n.npz", {"w": np.ones(1, "f2")}), *ALL
    )
    assert cli.changes(path) == set()


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_compiled_keras_model_that_gained_a_layer_restores(tmp_path, library):
    keras, tf = importlib.import_module(library), tf_oracle.tensorflow()

    def compiled(*widths):
        model = keras.Sequential([keras.Input((3,)), *map(keras.layers.Dense, widths)])
        model.compile(keras.optimizers.Adam(), "mse")
        model.optimizer.build(model.trainable_variables)
        return tf.train.Checkpoint(model=model)

    old, new = compiled(4, 2), compiled(4, 6, 5)
    path = old.write(str(tmp_path / "old"))
    cli.ok("fit", path, "--to", new.write(str(tmp_path / "new")), *ALL)
    cli.ok("commit", path)
    restored = compiled(4, 6, 5)
    restored.read(path).assert_consumed()
    wanted = [*old.model.get_weights()[:2], *new.model.get_weights()[2:]]
    assert [weight.tolist() for weight in restored.model.get_weights()] == [weight.tolist() for weight in wanted]
