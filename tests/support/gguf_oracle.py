"""Files written and read by the gguf package, and models run by llama.cpp. The name m-00001-of-00002.gguf splits."""

import re
import subprocess
from pathlib import Path

import gguf
import numpy as np


def save(path, tensors, describe=None, types=None):
    """`describe` adds metadata to the writer. `types` gives the type of each tensor that is given as blocks."""
    path = Path(path)
    split = re.fullmatch(r"(.*)-00001-of-(\d+)\.gguf", path.name)
    most = -(-len(tensors) // int(split[2])) if split and len(tensors) > 1 else 0
    writer = gguf.GGUFWriter(path.with_name(f"{split[1]}.gguf") if most else path, "llama", split_max_tensors=most)
    if describe:
        describe(writer)
    for key, value in tensors.items():
        writer.add_tensor(key, np.array(value, order="C"), raw_dtype=(types or {}).get(key))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def stored(path):
    """The reader's tensors by name, from all the parts, with the checks that llama.cpp makes."""
    readers = [first := gguf.GGUFReader(path)]
    count = first.fields["split.count"].contents() if "split.count" in first.fields else 1
    for number in range(1, count):
        readers.append(gguf.GGUFReader(str(path).replace("-00001-of-", f"-{number + 1:05}-of-")))
        assert readers[-1].fields["split.no"].contents() == number
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    by_name = {tensor.name: tensor for tensor in tensors}
    assert len(tensors) == len(by_name)
    assert count <= 1 or len(tensors) == first.fields["split.tensors.count"].contents()
    return by_name


def blocks(path):
    return {key: (tensor.tensor_type.name, tensor.data.tobytes()) for key, tensor in stored(path).items()}


def load(path):
    return {
        key: gguf.dequantize(tensor.data, tensor.tensor_type) if tensor.data.dtype == np.uint8 else tensor.data.copy()
        for key, tensor in stored(path).items()
    }


def save_llama(path, widths=(256, 256, 256)):
    """A random model with a layer for each width of feed-forward. llama.cpp runs it if those are equal."""
    chance, size = np.random.default_rng(0), 256
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁w{n}" for n in range(61))]
    shapes = {"token_embd": (len(tokens), size), "output_norm": (size,), "output": (len(tokens), size)}
    for number, width in enumerate(widths):
        layer = {f"attn_{name}": (size, size) for name in ("q", "k", "v", "output")}
        layer |= {"attn_norm": (size,), "ffn_norm": (size,), "ffn_down": (size, width)}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (width, size))
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}

    def describe(writer):
        writer.add_context_length(256)
        writer.add_embedding_length(size)
        writer.add_block_count(len(widths))
        writer.add_feed_forward_length(list(widths))
        writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(len(tokens))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * 61])
        writer.add_chat_template("{{ messages[0].content }}")

    values = {f"{key}.weight": chance.standard_normal(shape, np.float32) / 16 for key, shape in shapes.items()}
    return save(path, {key: value + (value.ndim == 1) for key, value in values.items()}, describe)


class LlamaCpp:
    def __init__(self, directory):
        self.directory = Path(directory)

    def run(self, program, *words):
        command = [self.directory / program, *map(str, words)]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)

    def make(self, program, *words):
        assert (result := self.run(program, *words)).returncode == 0, result.stderr[-2000:]

    def complete(self, path):
        """What the model goes on with, or None if it is refused."""
        # llama-completion prints from a thread that it does not wait for, and so can lose its last words.
        result = self.run("llama-simple", "-m", path, "-n", 12, "Once")
        return None if result.returncode else result.stdout
