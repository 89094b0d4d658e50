"""What people run today to edit one file: python edits_peer.py PATH rename OLD NEW | PATH replace KEY VALUE.npy

It loads everything, saves it under a temporary name, syncs that and renames it, and so is as safe as a commit.
"""

import os
import sys

import numpy as np

path, job, key, argument = sys.argv[1:]
stem, suffix = os.path.splitext(path)
temporary = f"{stem}.new{suffix}"


def edited(tensors):
    if job == "rename":
        return {argument if name == key else name: value for name, value in tensors.items()}
    return {**tensors, key: np.load(argument)}


def sync(name):
    descriptor = os.open(name, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


if suffix == ".safetensors":
    from safetensors.numpy import load_file, save_file

    save_file(edited(load_file(path)), temporary)
elif suffix == ".pt":
    import torch

    torch.save(edited(torch.load(path)), temporary)
elif suffix == ".npz":
    with np.load(path) as archive:
        np.savez(temporary, **edited(archive))
else:
    import gguf

    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(temporary, reader.fields["general.architecture"].contents())
    for name, value in edited({tensor.name: tensor.data for tensor in reader.tensors}).items():
        writer.add_tensor(name, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
sync(temporary)
os.replace(temporary, path)
sync(os.path.dirname(path))
