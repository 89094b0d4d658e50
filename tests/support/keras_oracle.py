"""HDF5 files written and read by h5py, as Keras uses it. A path ending in .keras is an archive around one."""

import io
import zipfile

import h5py
import ml_dtypes
import numpy as np

WEIGHTS = "model.weights.h5"


def save(path, tensors):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for key, value in tensors.items():
            file[key] = value
            if np.asarray(value).dtype == ml_dtypes.bfloat16:
                file[key].attrs["dtype"] = "bfloat16"
    if str(path).endswith(".keras"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
            archive.writestr("config.json", "{}")
            archive.writestr(WEIGHTS, buffer.getvalue())
    else:
        with open(path, "wb") as file:
            file.write(buffer.getvalue())
    return str(path)


def open_weights(path):
    if not str(path).endswith(".keras"):
        return h5py.File(path, "r")
    with zipfile.ZipFile(path) as archive:
        return h5py.File(io.BytesIO(archive.read(WEIGHTS)), "r")


def load(path):
    tensors = {}
    with open_weights(path) as file:

        def visit(key, link):
            if isinstance(link, h5py.HardLink) and isinstance(dataset := file[key], h5py.Dataset):
                value = np.asarray(dataset[...])
                tensors[key] = value.view(ml_dtypes.bfloat16) if dataset.attrs.get("dtype") == "bfloat16" else value

        file.visititems_links(visit)
    return tensors
