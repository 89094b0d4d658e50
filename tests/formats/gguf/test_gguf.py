"""GGUF, judged by the gguf package."""

import json
import struct
import sys
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings

import ckptfs
from ckptfs.formats.gguf.file import GgufFile
from ckptfs.formats.publication import Output
from ckptfs.storage import open_file
from ckptfs.tensors.quantized import BLOCK_TYPES
from tests.support import cli, safetensors_oracle, staging
from tests.support import gguf_oracle as oracle
from tests.support.mutations import MUTATIONS, mutated

TYPES = gguf.GGMLQuantizationType
QUANTIZED = [name for name in BLOCK_TYPES if name != "F32"]
MADE = [name for name in QUANTIZED if BLOCK_TYPES[name].can_be_made]
SPLIT = "m-00001-of-00003.gguf"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def save_blocks(path, name, rows=4, seed=0):
    """Random blocks `w`, whose scales are finite, and a plain `b`."""
    values, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    blocks = np.random.default_rng(seed).integers(0, 0x38, (rows, 256 // values * size), np.uint8)
    return oracle.save(path, {"w": blocks, "b": noise(4)}, types={"w": TYPES[name]})


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_tensor_reads_as_float32_and_keeps_its_bytes_unless_edited(tmp_path, name):
    path = save_blocks(tmp_path / "m.gguf", name, rows=520)
    before, values = oracle.blocks(path)["w"], oracle.load(path)["w"]
    with ckptfs.open(path) as ck:
        assert ck["w"].tobytes() == values.tobytes()
        ck.copy("w", "copy")
        ck["w"] = values
        ck.move("w", "moved")
        ck.commit()
    assert oracle.blocks(path)["moved"] == oracle.blocks(path)["copy"] == before
    cli.ok("resize", path, "moved", "--axis", 0, "--size", 2)
    cli.ok("resize", path, "copy", "--axis", 0, "--size", 521)
    cli.ok("commit", path)
    assert oracle.blocks(path)["moved"] == (name, before[1][: len(before[1]) // 260])
    assert oracle.blocks(path)["copy"][1].startswith(before[1]) and not oracle.load(path)["copy"][520].any()


@pytest.mark.parametrize("name", MADE)
def test_an_edited_tensor_is_stored_in_its_own_type(tmp_path, name):
    path, new = save_blocks(tmp_path / "m.gguf", name), noise(600, 256)
    staging.stage(path, put={"w": new})
    assert f"rounded to {name}" in cli.ok("commit", path)
    assert oracle.blocks(path)["w"] == (name, gguf.quantize(new, TYPES[name]).tobytes())


@pytest.mark.parametrize(("choice", "name"), [("q8_0", "Q8_0"), ("float16", "F16"), ("float32", "F32")])
def test_a_type_that_cannot_be_made_needs_the_users_choice(tmp_path, choice, name):
    path, new = save_blocks(tmp_path / "m.gguf", "Q4_K"), noise(4, 256)
    staging.stage(path, put={"w": new})
    assert "Choose Q8_0, float16 or float32" in cli.fails("commit", path)
    cli.ok("cast", path, "w", choice)
    cli.ok("commit", path)
    assert oracle.blocks(path)["w"] == (name, gguf.quantize(new, TYPES[name]).tobytes())


def test_what_blocks_cannot_hold_is_refused(tmp_path):
    path = save_blocks(tmp_path / "m.gguf", "Q8_0")
    before = Path(path).read_bytes()
    for value, words in [(np.full((4, 256), bad, "f4"), "cannot hold") for bad in (np.nan, 1e9)] + [
        (noise(4, 33), "multiple of 32")
    ]:
        staging.stage(path, put={"w": value})
        assert words in cli.fails("commit", path)
    assert Path(path).read_bytes() == before
    assert "only llama.cpp" in cli.fails("cast", path, "w", "Q4_K")
    other = safetensors_oracle.save(tmp_path / "m.safetensors", {"w": noise(1, 32)})
    assert "only GGUF" in cli.fails("cast", other, "w", "Q8_0")


def test_reports_name_the_stored_type(tmp_path):
    path, plain = save_blocks(tmp_path / "m.gguf", "Q4_K"), tmp_path / "plain.gguf"
    assert cli.data("info", path)["dtypes"]["Q4_K"] == {"tensors": 1, "bytes": 4 * 144}
    assert "Q4_K[4,256]" in cli.ok("stats", path)
    oracle.save(plain, oracle.load(path))
    assert "Q4_K[4,256] -> float32[4,256]  the same values" in cli.run("diff", path, plain).out


@pytest.mark.parametrize("flags", [(), ("--link",)])
def test_a_graft_keeps_the_other_models_blocks(tmp_path, flags):
    path, other = save_blocks(tmp_path / "m.gguf", "Q4_K"), save_blocks(tmp_path / "other.gguf", "Q6_K", seed=1)
    cli.ok("graft", path, other, "w", "--prefix", "new/", *flags)
    cli.ok("commit", path)
    assert oracle.blocks(path)["new.w"] == oracle.blocks(other)["w"]


def test_only_quantized_values_need_the_extra(tmp_path, monkeypatch):
    path = save_blocks(tmp_path / "m.gguf", "Q4_K")
    monkeypatch.setitem(sys.modules, "gguf", None)
    cli.ok("mv", path, "w", "z")
    cli.ok("commit", path)
    assert "[gguf]" in cli.fails("stats", path, "z")


def test_converting_gives_float32_and_nothing_is_converted_to_gguf(tmp_path):
    path, out = save_blocks(tmp_path / "m.gguf", "Q4_K"), tmp_path / "m.safetensors"
    assert "not carried over: the metadata" in cli.ok("convert", path, out)
    assert np.array_equal(safetensors_oracle.load(out)["w"], oracle.load(path)["w"])
    assert "convert_hf_to_gguf" in cli.fails("convert", out, tmp_path / "back.gguf")


def test_a_run_is_listed_averaged_and_thinned(tmp_path):
    paths = [save_blocks(tmp_path / f"step-{step}.gguf", "Q8_0", seed=step) for step in (1, 2)]
    mean = np.mean([oracle.load(path)["w"] for path in paths], 0, np.float64).astype("f4")
    cli.ok("average", *paths, "--to", out := tmp_path / "out" / "mean.gguf")
    assert oracle.blocks(out)["w"] == ("Q8_0", gguf.quantize(mean, TYPES.Q8_0).tobytes())
    for step in (0, 3):
        oracle.save(tmp_path / f"step-{step}-00001-of-00002.gguf", {"a": noise(2), "b": noise(2)})
    assert cli.data("info", tmp_path)["checkpoint"].endswith("step-3-00001-of-00002.gguf")
    cli.ok("gc", tmp_path, "--keep-last", 1, "--apply", "--force")
    assert sorted(path.name[:6] for path in tmp_path.glob("*.gguf")) == ["step-3"] * 2


def test_metadata_is_edited_in_its_stored_types(tmp_path):
    path = oracle.save_llama(tmp_path / "m.gguf")
    old, tensors = oracle.metadata(path), oracle.blocks(path)
    assert cli.data("meta", path, "llama.attention.layer_norm_rms_epsilon")["value"] == 1e-5
    new = {"tokenizer.chat_template": "{% if é %}\n{% endif %}", "llama.context_length": 64, "a.b": [1.5], "c": True}
    for key, value in new.items():
        cli.ok("meta", path, key, value if isinstance(value, str) else json.dumps(value))
    cli.ok("meta", path, "tokenizer.ggml.tokens/300", "word")
    cli.ok("meta", path, "llama.vocab_size", "--delete")
    for key, value in [("llama.context_length", -1), ("llama.block_count", 1.5), ("general.alignment", 8), ("d", "{}")]:
        assert key in cli.fails("meta", path, key, value)
    cli.ok("commit", path)
    del old["llama.vocab_size"]
    old["tokenizer.ggml.tokens"][300] = "word"
    assert (oracle.metadata(path), oracle.blocks(path)) == (old | new, tensors)
    assert gguf.GGUFReader(path).fields["llama.context_length"].types == [gguf.GGUFValueType.UINT32]


def test_layers_keeps_counts_and_lists_right(tmp_path):
    path = oracle.save_llama(tmp_path / "m.gguf", widths=(32, 64, 96, 128))
    cli.ok("meta", path, "llama.rope.dimension_sections", "[1,2,3,4]")
    cli.ok("meta", path, "llama.leading_dense_block_count", 2)
    assert "Keep those first" in cli.fails("layers", path, "--keep", "3,0")
    assert cli.data("layers", path, "--keep", "1,3,3")["warnings"] == []
    cli.ok("commit", path)
    found = {key.removeprefix("llama."): value for key, value in oracle.metadata(path).items()}
    assert (found["block_count"], found["leading_dense_block_count"]) == (3, 1)
    assert (found["feed_forward_length"], found["rope.dimension_sections"]) == ([64, 128, 128], [1, 2, 3, 4])
    cli.ok("meta", path, "llama.attention.sliding_window_pattern", 2)
    assert "cycle of 2" in cli.ok("layers", path, "--drop", 1)


@pytest.mark.parametrize(
    "words",
    [
        ("mv", "output_norm/weight", "norm"),
        ("rm", "blk/1/attn_q/weight"),
        ("rm", "-r", "blk/2"),
        ("meta", "llama.block_count", 2),
        ("cast", "output_norm/weight", "float16"),
        ("resize", "blk/0/attn_q/weight", "--axis", 0, "--size", 3),
    ],
)
def test_an_edit_that_llama_cpp_refuses_is_warned_of(tmp_path, words):
    cli.ok(words[0], path := oracle.save_llama(tmp_path / "m.gguf"), *words[1:])
    assert "llama.cpp" in " ".join(cli.data("status", path)["warnings"])


def test_the_vocabulary_follows_the_embedding_and_must_agree(tmp_path):
    path = oracle.save_llama(tmp_path / "m.gguf")
    assert "at least 259 rows" in cli.fails("resize", path, "token_embd/weight", "--axis", 0, "--size", 200)
    cli.ok("meta", path, "tokenizer.ggml.merges", '["▁w 1", "▁w6 0"]')
    for size in (322, 300):
        cli.ok("resize", path, "token_embd/weight", "--axis", 0, "--size", size)
        assert "output.weight: has" in cli.fails("commit", path)
        cli.ok("resize", path, "output/weight", "--axis", 0, "--size", size)
        cli.ok("commit", path)
        found = oracle.metadata(path)
        lengths = [len(found[f"tokenizer.ggml.{key}"]) for key in ("tokens", "scores", "token_type")]
        assert [*lengths, found["llama.vocab_size"]] == [size] * 4
    assert found["tokenizer.ggml.merges"] == ["▁w 1"]
    cli.ok("meta", path, "tokenizer.ggml.eos_token_id", 300)
    assert "eos_token_id: is 300" in cli.fails("commit", path)


def test_a_split_model_is_named_by_any_part_and_rewrites_only_what_changes(tmp_path):
    (tmp_path / "run").mkdir()
    path = oracle.save_llama(tmp_path / "run" / SPLIT)
    parts = sorted((tmp_path / "run").iterdir())
    assert {cli.data("info", name)["checkpoint"] for name in (*parts, tmp_path / "run")} == {path}
    for words, changed in [(("meta", "general.name", "x"), 0), (("zero", "blk/2/ffn_up/weight"), 2)]:
        inodes = [part.stat().st_ino for part in parts]
        cli.ok(words[0], path, *words[1:])
        cli.ok("commit", path)
        assert [number for number, part in enumerate(parts) if part.stat().st_ino != inodes[number]] == [changed]
    for name in ("one.gguf", "two-00001-of-00002.gguf"):
        cli.ok("commit", path, "--to", tmp_path / name)
        assert oracle.blocks(tmp_path / name) == oracle.blocks(path)
    assert "only part 2 of a model" in cli.fails("ls", parts[1].rename(tmp_path / "lone.gguf"))
    assert "00002-of-00003.gguf: this part of the model is missing" in cli.fails("ls", path)


@pytest.mark.parametrize("name", ["gguf-stories260k", "gguf-vocab-only"])
def test_a_published_file_is_rewritten_byte_for_byte(corpus, tmp_path, name):
    (path,) = corpus(name).glob("*.gguf")
    cli.ok("check", path)
    cli.ok("commit", path, "--to", out := tmp_path / "out.gguf")
    assert out.read_bytes().rstrip(b"\0") == path.read_bytes().rstrip(b"\0")


def test_a_mount_serves_and_takes_quantized_tensors(tmp_path, mount):
    point = mount(path := save_blocks(tmp_path / "m.gguf", "Q8_0"))
    assert np.array_equal(np.load(point / "w.npy"), oracle.load(path)["w"])
    np.save(point / "w.npy", noise(4, 256))
    cli.ok("commit", point)
    assert oracle.blocks(path)["w"] == ("Q8_0", gguf.quantize(noise(4, 256), TYPES.Q8_0).tobytes())
    assert np.array_equal(np.load(point / "w.npy"), oracle.load(path)["w"])


def test_a_tensor_of_a_newer_type_and_an_unusual_alignment_are_kept(tmp_path):
    values = {"w": noise(3), "b": noise(5)}
    path = Path(oracle.save(tmp_path / "m.gguf", values, lambda writer: writer.add_custom_alignment(128)))
    known, unknown = (struct.pack("<IQI", 1, 3, code) for code in (0, 999))
    path.write_bytes(path.read_bytes().replace(known, unknown))
    cli.ok("mv", path, "w", "z")
    cli.ok("commit", path)
    path.write_bytes(path.read_bytes().replace(unknown, known))
    assert oracle.blocks(path) == {"z": ("F32", noise(3).tobytes()), "b": ("F32", noise(5).tobytes())}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (struct.pack("<IQQ", 3, 1 << 60, 0), "cut short"),
        (struct.pack("<IQQQ1sI", 3, 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 99, "over the limit"),
    ],
)
def test_a_header_that_cannot_be_read_is_explained(tmp_path, header, words):
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF" + header)
    assert words in cli.fails("ls", path)


@pytest.mark.parametrize("has_junk", [False, True])
def test_small_neighbours_are_copied_together_and_padded_as_the_library_pads_them(tmp_path, monkeypatch, has_junk):
    tensors = {f"old.{number}": noise(number % 11, seed=number) for number in range(1, 200)}
    path = Path(oracle.save(tmp_path / "m.gguf", tensors))
    if has_junk:
        value = tensors["old.50"].tobytes()
        path.write_bytes(path.read_bytes().replace(value + b"\0", value + b"x"))
    cli.ok("rm", path, "old/100")
    cli.ok("resize", path, "old/150", "--axis", 0, "--size", 2)
    cli.ok("mv", path, "old", "new")
    counts, real = [], Output.of
    monkeypatch.setattr(Output, "of", lambda name, *parts: counts.append(len(parts)) or real(name, *parts))
    cli.ok("commit", path, "--to", tmp_path / "out.gguf", *(["--allow-partial"] if has_junk else []))
    tensors["old.150"] = tensors["old.150"][:2]
    expected = {key.replace("old", "new"): value for key, value in tensors.items() if key != "old.100"}
    assert (tmp_path / "out.gguf").read_bytes() == Path(oracle.save(tmp_path / "fresh.gguf", expected)).read_bytes()
    assert has_junk or max(counts) < 10


@pytest.mark.filterwarnings("ignore:.*bytes? outside")
def test_a_mutated_file_is_read_and_rewritten_or_refused(tmp_path):
    def describe(writer):
        writer.add_token_list(["a", "b"])
        writer.add_array("nested", [[1], [2.5]])
        writer.add_block_count(1)

    tensors = {"blk.0.w": np.ones((1, 34), np.uint8), "token_embd.weight": noise(2, 1)}
    whole = Path(oracle.save(tmp_path / "whole.gguf", tensors, describe, {"blk.0.w": TYPES.Q8_0})).read_bytes()
    path, out = tmp_path / "m.gguf", tmp_path / "out.gguf"

    @settings(max_examples=100)
    @given(MUTATIONS)
    def check(mutations):
        path.write_bytes(mutated(whole, mutations))
        with suppress(ckptfs.CkptfsError), ckptfs.open(path) as ck:
            dict(ck.meta)
            ck.check()
            ck.commit(to=out, overwrite=True)
            assert GgufFile(open_file(str(out))).pairs.keys() == GgufFile(open_file(str(path))).pairs.keys()

    check()
