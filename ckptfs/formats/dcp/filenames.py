"""What the files of a distributed checkpoint are called."""

from collections.abc import Collection, Iterator
from itertools import count

from ckptfs.regexes import lazy_regex
from ckptfs.text import natural_order

INDEX = ".metadata"
DATA_SUFFIX = ".distcp"
# What Megatron and Lightning save in the same directory, and cannot resume without.
COMPANIONS = ("common.pt", "metadata.json", "meta.pt", "run_config.yaml", "train_state.pt")
# Where trainers put the two, if a step's directory has the model and the optimizer as a checkpoint each.
MODEL_DIRECTORIES = ("model", "weights", "pytorch_model_fsdp_0")
OPTIMIZER_DIRECTORIES = ("optim", "optimizer", "optimizer_0")
# From HuggingFaceStorageWriter with save_distributed. The group is the rank, counted from 1.
SLICE_FILE = lazy_regex(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")

_RANK_INDEX = lazy_regex(r"__\d+\.metadata")
_FIRST_RANKS_DATA = lazy_regex(r"__0_(\d{1,18})\.distcp")


def rank_indexes(names: Collection[str]) -> list[str]:
    """With use_collectives=False, each rank writes an index of its own chunks, and there is no other."""
    return sorted(filter(_RANK_INDEX.fullmatch, names), key=natural_order)


def index_of_rank(data_name: str) -> str:
    return data_name.rpartition("_")[0] + INDEX


def is_data(name: str) -> bool:
    return name.endswith(DATA_SUFFIX) and "/" not in name


def unused_names(taken: Collection[str]) -> Iterator[str]:
    """Names for new data files. Gaps are not filled: a loader may still hold an index that names one."""
    numbers = (int(match[1]) for match in map(_FIRST_RANKS_DATA.fullmatch, taken) if match)
    return (f"__0_{number}{DATA_SUFFIX}" for number in count(max(numbers, default=-1) + 1))
