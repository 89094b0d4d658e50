import json

import numpy as np
import pytest

from tests.support import cli, explorer, safetensors_oracle, tf_objects, tf_oracle
from tests.support.tf_oracle import bits

MODEL = explorer.model()


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path)


def renamed(old, new, tensors=MODEL):
    return {new + key[len(old) :] if f"{key}/".startswith(old + "/") else key: v for key, v in tensors.items()}


@pytest.mark.parametrize(
    ("source", "dest", "new"),
    [
        ("enc", "deep/er/enc", "deep/er/enc"),
        ("enc/layer_1", "head/", "head/layer_1"),
        ("enc/layer_1/", "/", "layer_1"),
        ("enc/layer_1/kernel.npy", "w.npy", "w"),
        ("head/bias", "head/bias/0", "head/bias/0"),
    ],
)
def test_mv_moves_tensors_and_scopes_with_their_slots(path, source, dest, new):
    cli.ok("mv", path, source, dest)
    assert bits(explorer.committed(path)) == bits(renamed(source.removesuffix(".npy").rstrip("/"), new))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mv head/bias notes", "already exists"),
        ("mv head enc", "write enc/"),
        ("mv enc enc/inner", "into itself"),
        ("mv enc/layer_1 enc/", "onto itself"),
        ("mv missing x", "no such tensor or scope"),
        ("mv / x", "whole checkpoint"),
        ("mv head a//b", "a/%/b"),
        ("cp head/bias notes", "--overwrite"),
        ("rm enc", "add -r"),
        ("rm enc/layer_*", "add -r"),
        ("rm notes missing", "missing"),
        ("rm", "Missing argument"),
        ("rename layer_1?[02] layer_3", "two tensors"),
        ("rename layer_2 layer_10", "already exists"),
        ("rename ( x", "not a regular expression"),
        ("rename (enc) $1x", r"\1"),
        (r"rename enc \3", "not a replacement"),
        ("rename nothing x", "matches no path"),
        ("rename notes", "either"),
        ("rename bias$ /", "empty part"),
    ],
)
def test_a_refused_edit_says_why_and_stages_nothing(path, words, cause):
    verb, *arguments = words.split()
    assert cause in cli.fails(verb, path, *arguments)
    assert not cli.changes(path)


def test_the_only_top_scope_can_be_renamed_and_removed(tmp_path):
    path = explorer.saved(tmp_path, {"model/a": np.ones(1), "model/b/c": np.ones(2)})
    cli.ok("mv", path, "model", "net")
    assert explorer.paths(path) == ["net/a", "net/b/c"]
    cli.ok("rename", path, "^net/", "")
    assert sorted(explorer.committed(path)) == ["a", "b/c"]


def test_a_name_that_is_filled_and_moved_again_leaves_the_original_where_it_went(tmp_path):
    prefix = tf_oracle.save(tmp_path / "model", {"a": np.float32([1, 2])})
    np.save(tmp_path / "x.npy", np.int32([7, 8, 9]))
    cli.ok("shell", prefix, "-c", f"mv a b; load a {tmp_path}/x.npy; mv a c")
    assert (explorer.values(prefix, "b"), cli.ok("shape", prefix, "c")) == ([1, 2], "[3]\n")
    assert cli.data("parameters", prefix)["parameters"] == 5
    cli.ok("commit", prefix)
    assert bits(tf_oracle.load(prefix)) == bits({"b": np.float32([1, 2]), "c": np.int32([7, 8, 9])})


def test_moved_slots_get_the_names_that_tensorflow_gives_them(tmp_path):
    v1 = tf_oracle.tensorflow().compat.v1

    def save(scope):
        with v1.Graph().as_default(), v1.Session() as session:
            with v1.variable_scope(scope):
                weight = v1.get_variable("w", initializer=[1.0, 2.0])
                v1.train.AdamOptimizer().minimize(weight * weight)
            with v1.variable_scope("train"):
                v1.train.MomentumOptimizer(0.1, 0.9).minimize(weight * weight)
            session.run(v1.global_variables_initializer())
            return v1.train.Saver().save(session, str(tmp_path / scope / "model"), write_meta_graph=False)

    prefix = save("critic")
    cli.ok("shell", prefix, "-c", "mv critic value; commit")
    assert bits(tf_oracle.load(prefix)) == bits(tf_oracle.load(save("value")))


def test_an_object_based_checkpoint_restores_after_edits(tmp_path):
    a, b = np.float32([1, 2]), np.float32([3])
    tf_objects.save(tmp_path / "c", {"enc/a": a, "enc/b": b, "old/c": b})
    cli.ok("shell", tmp_path / "c", "-c", "mv enc net; cp net twin; rm -r old; zero twin/a; rename b$ d; commit")
    tf_objects.assert_restores(tmp_path / "c", {"net/a": a, "net/d": b, "twin/a": a * 0, "twin/d": b})


def test_dotted_keys_name_tensors_and_scopes(tmp_path):
    path, value = tmp_path / "model.safetensors", np.ones(2, np.float32)
    safetensors_oracle.save(path, {"module.a.0.w": value, "module.b.w": value})
    cli.ok("shell", path, "-c", r"rename '^module\.' ''; mv a.0 a.first; cp a.first.w c.w; cd a.first; rm w; commit")
    assert sorted(safetensors_oracle.load(path)) == ["b.w", "c.w"]


def test_cp_copies_a_variable_without_its_slots_and_can_overwrite_a_scope(path):
    cli.ok("cp", path, "enc/layer_1/kernel", "head/")
    cli.ok("cp", path, "enc/layer_2", "enc/layer_10", "--overwrite")
    copies = {"head/kernel": MODEL["enc/layer_1/kernel"], "enc/layer_10/kernel": MODEL["enc/layer_2/kernel"]}
    assert bits(explorer.committed(path)) == bits(MODEL | copies)


def test_copying_a_scope_over_its_parent_reads_before_it_writes(tmp_path):
    path = explorer.saved(tmp_path, {"a/b/b/x": np.int8(1), "a/b/x": np.int8(2)})
    cli.ok("cp", path, "a/b", "a", "--overwrite")
    assert explorer.committed(path) == {"a/b/b/x": 1, "a/b/x": 1, "a/x": 2}


@pytest.mark.parametrize(
    ("arguments", "gone"),
    [
        ("enc/layer_1/kernel notes", ["enc/layer_1/kernel", "notes"]),
        ("-r enc/layer_1/kernel", ["enc/layer_1/kernel", "enc/layer_1/kernel/Adam"]),
        ("**/bias", ["enc/layer_1/bias", "head/bias"]),
        ("--role optimizer", ["enc/layer_1/kernel/Adam"]),
    ],
)
def test_rm_removes_what_is_named_and_no_more(path, arguments, gone):
    cli.ok("rm", path, *arguments.split())
    assert set(explorer.committed(path)) == set(MODEL) - set(gone)


def test_rename_is_one_step_and_a_dry_run_is_none(path):
    assert "enc/layer_10/kernel -> enc/10/kernel" in cli.ok("rename", path, r"layer_(\d+)", r"\1", "--dry-run")
    assert not cli.changes(path)
    cli.ok("rename", path, "kernel$", "w")
    assert ("renamed", "enc/layer_1/kernel/Adam", "enc/layer_1/w/Adam") in cli.changes(path)
    cli.ok("undo", path)
    assert not cli.changes(path)


def test_names_may_swap(path, tmp_path):
    (tmp_path / "map").write_text("enc/layer_2 enc/layer_10\nenc/layer_10 enc/layer_2\n")
    cli.ok("rename", path, "--map", tmp_path / "map")
    swapped = {"enc/layer_2/kernel": MODEL["enc/layer_10/kernel"], "enc/layer_10/kernel": MODEL["enc/layer_2/kernel"]}
    assert bits(explorer.committed(path)) == bits(MODEL | swapped)


WANTED = {"head/bias": "out/b", "notes": "text"}


@pytest.mark.parametrize(
    "content",
    [
        b"head/bias out/b\nnotes\ttext",
        b"\xef\xbb\xbfold,new\r\nhead/bias,out/b\r\n,\r\nnotes,text\r\n",
        "Renames\n\nfrom\tto\nhead/bias\tout/b\nnotes\ttext\n".encode("utf-16"),
        b'sep=;\r"head/bias";"out/b";\r"notes";"text";\r',
        b"# plan\n  head/bias -> out/b   # the head\nnotes=>text\n",
        b"head/bias: out/b\nnotes = text\n",
        b"head/bias:0, out/b:0\n'notes.npy' 'text.npy'\n",
        b"| Old name | New name |\n|---|---|\n| `head/bias` | `out/b` |\n| notes | text |\n",
        b"why,new,old\n,out/b,head/bias\nshorter,text,notes\n",
        json.dumps(WANTED).encode(),
        json.dumps(list(WANTED.items())).encode(),
        json.dumps([{"to": new, "from": old} for old, new in WANTED.items()]).encode(),
        b"// plan\n{'head/bias': 'out/b',  # the head\n 'notes': 'text',}",
        b'{"old": "head/bias", "new": "out/b"}\n{"old": "notes", "new": "text"}\n',
    ],
)
def test_a_map_is_read_as_people_write_it(path, tmp_path, content):
    (tmp_path / "map").write_bytes(content)
    cli.ok("rename", path, "--map", tmp_path / "map")
    assert cli.changes(path) == {("renamed", old, new) for old, new in WANTED.items()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("head/bais b\nnotes text", "line 1: head/bais: no such tensor or scope. Did you mean head/bias?"),
        ("notes text\nhead/bias", "line 2"),
        ("notes ->", "not two names"),
        ("notes,a,b", "not two names"),
        ("notes\ta,b", "line 1: "),
        ("notes a\nnotes b", "twice"),
        ('{"notes": "a", "notes": "b"}', "twice"),
        ('{"head": ""}', "empty"),
        ('{"notes": null}', "not two names"),
        ('{"notes": "a"', "not valid JSON"),
        ("old,new\n", "no renames"),
        ("\0\1", "not a list of names"),
    ],
)
def test_a_bad_map_is_refused_whole(path, tmp_path, content, cause):
    (tmp_path / "map").write_text(content)
    assert cause in cli.fails("rename", path, "--map", tmp_path / "map")
    assert not cli.changes(path)


def test_a_map_takes_names_that_hold_separators_and_its_most_specific_line_wins(tmp_path):
    path = explorer.saved(tmp_path, dict.fromkeys(["a b,c", "s/x", "s/y"], np.ones(1)))
    (tmp_path / "map").write_text('a b,c -> "d, e"\ns t\ns/y z\n')
    cli.ok("rename", path, "--map", tmp_path / "map")
    assert explorer.paths(path) == ["d, e", "t/x", "z"]


def test_cp_takes_r_from_habit_and_a_variable_that_moves_with_its_slots_is_named(tmp_path):
    prefix = tf_oracle.save(tmp_path / "m", dict.fromkeys(["a/w", "a/w/Adam", "a/b"], np.ones(2)))
    assert cli.ok("cp", prefix, "-r", "a", "c") == "Copied a/ -> c/ (3 tensors)\n"
    assert cli.ok("mv", prefix, "a/w", "d/w") == "Moved a/w -> d/w (2 tensors)\n"
