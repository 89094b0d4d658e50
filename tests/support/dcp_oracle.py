"""Distributed checkpoints written and read by PyTorch itself, in this process."""

import io
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.torch_oracle import as_array, as_tensor, flatten


@contextmanager
def library():
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is only one process
        try:
            yield dcp
        except dcp.CheckpointException as error:  # it is no Exception
            raise RuntimeError(str(error)) from None


def save_object(path, state, **options):
    with library() as dcp:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(str(path), sync_files=False, **options), no_dist=True)
    return str(path)


def save(path, tensors):
    return save_object(path, {key: as_tensor(value) for key, value in tensors.items()}, thread_count=2)


def load_into(path, state):
    with library() as dcp:
        dcp.load(state, checkpoint_id=str(path), no_dist=True)
    return state


def load_object(path):
    """The nested state dict, as `dcp_to_torch_save` makes it."""
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    with library() as dcp:
        reader = dcp.FileSystemReader(str(path))
        _load_state_dict(state := {}, storage_reader=reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return state


def index(path):
    with library() as dcp:
        return dcp.FileSystemReader(str(path)).read_metadata()


def load(path):
    return {key: as_array(tensor) for key, tensor in flatten(load_object(path)).items()}


def fails_a_checksum(path):
    """PyTorch does not look at them, so `zipfile` does."""
    for info in index(path).storage_data.values():
        data = Path(path, info.relative_path).read_bytes()[info.offset : info.offset + info.length]
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip():
                return True
    return False
