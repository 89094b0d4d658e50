"""What people run today on the formats of large models: python formats_peer.py dcp|orbax|gguf PATH | convert PATH OUT

The first three print the name of each tensor.
"""

import os
import sys

job, path, *rest = sys.argv[1:]
if job == "convert":
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(path, rest[0])
elif job == "dcp":
    from torch.distributed.checkpoint import FileSystemReader

    print(*FileSystemReader(path).read_metadata().state_dict_metadata, sep="\n")
elif job == "gguf":
    from gguf import GGUFReader

    print(*(tensor.name for tensor in GGUFReader(path).tensors), sep="\n")
else:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax
    from orbax.checkpoint import PyTreeCheckpointer

    leaves = jax.tree.leaves_with_path(PyTreeCheckpointer().restore(path))
    print(*("/".join(part.key for part in keys) for keys, _ in leaves), sep="\n")
