"""Edited models, judged by llama.cpp. CKPTFS_LLAMA_CPP names the directory of its programs."""

import os
import shutil

import pytest

from tests.conftest import skip_unless_ci
from tests.support import cli, filesystems
from tests.support import gguf_oracle as oracle


@pytest.fixture
def llama():
    if not (directory := os.environ.get("CKPTFS_LLAMA_CPP")):
        skip_unless_ci("CKPTFS_LLAMA_CPP is not set")
    return oracle.LlamaCpp(directory)


@pytest.fixture
def model(llama, tmp_path):
    llama.make("llama-quantize", oracle.save_llama(tmp_path / "plain.gguf"), path := tmp_path / "m.gguf", "Q4_K_M", 1)
    return path


def test_a_quantized_model_runs_after_each_kind_of_edit(llama, model):
    said = llama.complete(model)
    cli.ok("meta", model, "tokenizer.chat_template", "{{ messages[-1].content }}")
    cli.ok("layers", model, "--keep", "0,1,1,2")
    for name in ("attn_output", "ffn_down"):  # so that the new layer does nothing
        cli.ok("zero", model, f"blk/2/{name}/weight")
    cli.ok("cast", model, "blk/2/**", "Q8_0")
    cli.ok("resize", model, "token_embd/weight", "output/weight", "--axis", 0, "--size", 384)
    assert "llama.cpp" not in cli.ok("commit", model)
    assert said and llama.complete(model) == said
    cli.ok("layers", model, "--drop", "0,2")
    cli.ok("cast", model, "**", "float16")
    cli.ok("commit", model)
    assert llama.complete(model)
    cli.ok("mv", model, "output_norm/weight", "norm")
    assert "llama.cpp refuses" in cli.ok("commit", model)
    assert llama.complete(model) is None


def test_a_model_that_llama_cpp_split_is_edited_and_put_back(llama, model, tmp_path):
    llama.make("llama-gguf-split", "--split-max-tensors", 15, "--no-tensor-first-split", model, tmp_path / "s")
    (first,) = tmp_path.glob("s-00001-*")
    said = llama.complete(model)
    for target in (model, first):
        cli.ok("layers", target, "--drop", 0)
        cli.ok("commit", target, "--backup")
    assert None is not llama.complete(first) == llama.complete(model) != said
    cli.ok("rollback", first)
    assert llama.complete(first) == said
    # What stands in for a split model during a commit.
    cli.ok("commit", first, "--to", tmp_path / "whole.gguf")
    shutil.copy(tmp_path / "whole.gguf", first)
    assert llama.complete(first) == said


def test_a_model_whose_header_is_padded_for_reflinks_runs(llama, model, tmp_path):
    with filesystems.xfs(tmp_path / "xfs") as point:
        cli.ok("meta", copy := shutil.copy(model, point), "tokenizer.chat_template", "{{ messages[-1].content }}" * 3)
        cli.ok("commit", copy)
        assert "ckptfs.padding" in oracle.metadata(copy)
        said = llama.complete(model)
        assert said and llama.complete(copy) == said
