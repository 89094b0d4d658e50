"""What Keras makes of the names in an HDF5 file.

    Keras 3, and .keras   layers/dense_1/vars/0                      optimizer/vars/0
    Keras 2 .h5           model_weights/dense/dense/kernel:0         optimizer_weights/Adam/dense/kernel/m:0

Both find a weight by its position: the first by class and count, the second by the lists in `attributes`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from h5py import h5a

from ckptfs.formats.keras.attributes import LAYER_NAMES, parts_of_list
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.keras.layer_names import LayerNames
from ckptfs.formats.keras.optimizer_state import Optimizers
from ckptfs.formats.optimizer_state import Part
from ckptfs.formats.roles import Layer, Role, Structure
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import leaf
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

_OPTIMIZER_SCOPES = ("optimizer", "optimizers", "optimizer_weights")
# Of a moving average in an .h5 file, as Keras 2 and Keras 3 write it.
AVERAGE_NAME = lazy_regex(r"/average/|_average\Z")
_STALE_STATE = ". The optimizer's state is still for the old weights, so training will not resume"


@dataclass(frozen=True)
class Dialect(Structure):
    kind: str
    is_keras: bool = True
    has_config: bool = False
    # Whether it has the layout of Keras 2's .h5, from which no Keras reads bfloat16, not even what it saved itself.
    is_legacy: bool = False
    layer_names: LayerNames | None = None

    has_names = True

    def names(self) -> Mapping[str, str]:
        return self.layer_names.names if self.layer_names else {}

    def model_name(self) -> str | None:
        return self.layer_names.model_name() if self.layer_names else None

    def layers(self) -> list[Layer]:
        return self.layer_names.layers if self.layer_names else []

    def untrained(self) -> set[str]:
        return self.layer_names.untrained() if self.layer_names else set()

    def optimizer_state(self) -> dict[str, Part]:
        if self.layer_names is None:
            return {}
        tensors = self.layer_names.tensors_by_path()
        state, weights = ([path for path in tensors if self.role(path) == role] for role in ("optimizer", None))
        optimizers = Optimizers(state, weights, tensors, self.layer_names)
        return optimizers.named() if self.is_legacy else optimizers.numbered()

    def role(self, path: str) -> Role | None:
        scopes = path.split("/")[:-1]
        if not self.is_keras or not scopes:
            return None
        if scopes[0] in _OPTIMIZER_SCOPES:
            return "optimizer"
        if scopes[-1] != "vars":
            return None
        # A model's attribute, such as a GAN's d_optimizer. Under `layers` it would be the name of a class.
        if any(scope.endswith(_OPTIMIZER_SCOPES) and above != "layers" for above, scope in pairwise(["", *scopes])):
            return "optimizer"
        return "other" if scopes[0] == "metrics" else None

    def warnings(self, tensors: Mapping[str, Tensor], changes: Sequence[Change], has_config: bool) -> Iterator[str]:
        if not self.is_keras:
            return
        placed = [change for change in changes if change.op != "modified"]
        of_optimizer = {path for path in tensors if self.role(path) == "optimizer"} if placed else set()
        is_stale = any(tensors[path].shape for path in of_optimizer) and any(c.op != "renamed" for c in placed)
        is_stale = is_stale and of_optimizer.isdisjoint(change.origin or change.path for change in changes)
        if of_optimizer <= {change.path for change in placed if change.op == "deleted"}:
            placed = [change for change in placed if change.path not in of_optimizer]  # Keras starts a new one
        if placed:
            yield (
                f"Keras finds weights by position: after moving, adding or deleting {_some(placed)}, "
                "the file will load only into a model that is changed to match" + (_STALE_STATE if is_stale else "")
            )
        reshaped = [c for c in changes if c.value and c.origin and c.value.shape != tensors[c.origin].shape]
        if reshaped and has_config:
            yield (
                f"the model's config will still describe the old shape of {_some(reshaped)}: "
                "use load_weights on a model built by your code, not load_model"
            )


def _some(changes: Sequence[Change]) -> str:
    return some(change.origin or change.path for change in changes)


def names_its_layers(hdf5: Hdf5File) -> bool:
    """Recent versions of Keras 3 put each layer's name on its `vars`. tf_keras never does."""
    return any(h5a.exists(hdf5.open(group), b"name") for group in hdf5.names.groups if leaf(group) == "vars")


def dialect_of(hdf5: Hdf5File) -> Dialect:
    root = hdf5.open("")
    if h5a.exists(root, b"model_config"):
        return Dialect("Keras 2 HDF5 model", has_config=True, is_legacy=True)
    if parts_of_list(root, LAYER_NAMES):
        return Dialect("Keras 2 HDF5 weights", is_legacy=True)
    if any(group.endswith("vars") and leaf(group) == "vars" for group in hdf5.names.groups):
        return Dialect("Keras HDF5 weights")
    return Dialect("HDF5", is_keras=False)
