"""DTensors, and other subclasses that have no storage of their own but wrap tensors that do.

    _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, shape, strides, offset, ...), attributes)

A DTensor's attributes are `_local_tensor`, this rank's part, and `_spec`, whose `tensor_meta` repeats the dtype, shape
and strides of the whole.
"""

from dataclasses import replace

from ckptfs.formats.pytorch.nodes import Call, Dict, Global, Value, call
from ckptfs.formats.pytorch.storages import is_shape
from ckptfs.formats.pytorch.views import View
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import format_shape

_FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")
_WRAPPER = Global("torch._utils", "_rebuild_wrapper_subclass")
_LOCAL, _SPEC, _META = "_local_tensor", "_spec", "tensor_meta"


def wrapper_class(value: Value) -> Global | None:
    if type(value) is Call and value.function == _FROM_TYPE:
        match value.operands[1]:
            case (Global() as function, Global() as kind, (_, _, shape, _, _, _, _, _), _) if function == _WRAPPER:
                return kind if is_shape(shape) else None
    return None


def local_tensor(value: Value) -> Value:
    """What a DTensor wraps; None for anything else."""
    kind = wrapper_class(value)
    is_dtensor = kind is not None and kind.name == "DTensor" and kind.module.startswith("torch.distributed")
    return _attribute(value.operands[1][3], _LOCAL) if is_dtensor else None


def whole_shape(wrapper: Call) -> Shape:
    shape: Shape = wrapper.operands[1][2][2]
    return shape


def with_local_tensor(wrapper: Call, local: Value) -> Call:
    *rest, state = wrapper.operands[1]
    return call(wrapper.operands[0], *rest, _with(state, {_LOCAL: local}))


def why_fixed(wrapper: Call, old: Tensor, new: Tensor) -> str | None:
    """Why a DTensor cannot follow its local tensor to another dtype or shape."""
    if _meta(wrapper) is None:
        return "this version of DTensor describes it in a way that ckptfs cannot update"
    if new.shape != old.shape and old.shape != whole_shape(wrapper):
        return f"it is one rank's part of a DTensor of shape {format_shape(whole_shape(wrapper))}"
    if len(new.shape) != len(old.shape):
        return "a DTensor is sharded by the numbers of its axes"
    return None


def described_as(wrapper: Call, old: View, new: View) -> Call:
    """The DTensor, saying what is true now that its local tensor has gone from `old` to `new`."""
    meta = _meta(wrapper)
    if meta is None or (old.dtype, old.shape, old.strides) == (new.dtype, new.shape, new.strides):
        return wrapper
    function, kind, (subclass, _, shape, strides, *place, learns), state = wrapper.operands[1]
    if old.shape == shape:
        shape, strides = new.shape, new.strides
    dtype, spec = Global("torch", new.dtype.name), _attribute(state, _SPEC)
    meta = replace(meta, operands=(meta.operands[0], (call(Global("torch", "Size"), shape), strides, dtype)))
    # The hash is a cache, and covers `tensor_meta`.
    spec = replace(spec, state=_with(spec.state, {_META: meta, "_hash": None}))
    arguments = (subclass, dtype, shape, strides, *place, learns if new.dtype.kind in ("float", "complex") else False)
    return call(wrapper.operands[0], function, kind, arguments, _with(state, {_SPEC: spec}))


def _meta(wrapper: Call) -> Call | None:
    spec = _attribute(wrapper.operands[1][3], _SPEC)
    meta = _attribute(spec.state, _META) if type(spec) is Call else None
    match meta:
        case Call(operands=(Global(name="TensorMeta"), (_, _, Global()))):
            return meta
    return None


def _attribute(state: Value, name: str) -> Value:
    """An object's state is a dict, or a pair of them if it has slots."""
    tables = state if type(state) is tuple and len(state) == 2 else (state,)
    return next((found for table in tables if type(table) is Dict and (found := table.get(name)) is not None), None)


def _with(state: Value, values: dict[str, Value]) -> Value:
    """`state` with new values for those of these attributes that it has."""

    def changed(table: Value) -> Value:
        if type(table) is not Dict:
            return table
        return Dict.of((key, values.get(key, old) if isinstance(key, str) else old) for key, old in table.pairs())

    return tuple(map(changed, state)) if type(state) is tuple else changed(state)
