"""The calls that stand for tensors in the pickle: recognising them, and making them.

    _rebuild_tensor(storage, offset, shape, strides)
    _rebuild_tensor_v2(..., requires_grad, hooks[, flags])
    _rebuild_tensor_v3(..., requires_grad, hooks, dtype[, flags])

Wrappers around these make a Parameter, an instance of a subclass, or a tensor on a device that has no storages.
"""

from dataclasses import replace

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch import dtypes
from ckptfs.formats.pytorch.nodes import ORDERED_DICT, Call, Dict, Global, Value, call
from ckptfs.formats.pytorch.storages import Storage, is_count
from ckptfs.formats.pytorch.views import FLAGS, View
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Shape

_V1, _V2, _V3 = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
_ON_DEVICE = "_rebuild_device_tensor_from_cpu_tensor"
# For each, what it makes and the argument that holds the shape.
_OPAQUE = {
    "_rebuild_qtensor": ("quantized", 2),
    "_rebuild_sparse_tensor": ("sparse", 1),
    "_rebuild_sparse_csr_tensor": ("sparse", 1),
    "_rebuild_meta_tensor_no_storage": ("meta", 1),
    "_rebuild_nested_tensor": ("nested", None),
    "_rebuild_device_tensor_from_numpy": ("xla", None),
    "_rebuild_xla_tensor": ("xla", None),
}
# The first argument of these is the tensor. For each, the place of requires_grad.
_WRAPPERS = {"_rebuild_parameter": 1, "_rebuild_parameter_with_state": 1, "Parameter": 1, _ON_DEVICE: 3}
# Their arguments are a function, the class, that function's arguments, and attributes.
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_MODULES = ("torch._utils", "torch._tensor", "torch.tensor", "torch.nn.parameter")
_MOST_LAYERS = 4


def _name(value: Value) -> str | None:
    function = value.function if type(value) is Call else None
    return function.name if function and function.module in _MODULES else None


def layers(value: Value) -> list[Call]:
    """The wrappers of a tensor and then its own call; none if `value` is not a tensor."""
    found: list[Call] = []
    while len(found) < _MOST_LAYERS and (name := _name(value)):
        found.append(value)
        arguments = value.operands[1]
        if name in (_V2, _V3, _V1) or name in _OPAQUE:
            return found
        if name in _WRAPPERS and len(arguments) > _WRAPPERS[name]:
            value = arguments[0]
        elif name in _SUBCLASSES and len(arguments) == 4:
            value = Call(value.opcode, (arguments[0], arguments[2]))
        else:
            break
    return []


def attributes(tensor: list[Call]) -> list[Value]:
    """What was hung on a tensor, given its layers."""
    extras = [layer.operands[1][3:] for layer in tensor[:-1]]
    return extras + [layer.state for layer in tensor if layer.state is not None]


def interpret(value: Call | Storage, name: str) -> View | tuple[DType, Shape]:
    """A tensor as a view, or else the type and shape that it is shown with as an opaque value."""
    if isinstance(value, Storage):
        return dtypes.opaque("storage"), (value.count,)
    core = layers(value)[-1]
    function, arguments = core.operands[0].name, core.operands[1]
    if function in _OPAQUE:
        kind, place = _OPAQUE[function]
        shape = _opaque_shape(arguments[place]) if place and place < len(arguments) else ()
        limits.check_shape(name, shape, 1)
        return dtypes.opaque(kind), shape
    match arguments:
        case (Storage() as storage, offset, shape, strides, *rest) if is_count(offset):
            if _is_shape(shape) and _is_shape(strides) and len(shape) == len(strides):
                limits.check_shape(name, shape, storage.element.itemsize)
                view = View(storage, storage.element, shape, offset, strides)
                return _refine(view, rest[2:], function == _V3) if rest[2:] else view
    raise FormatError(f"{name} is not a well-formed tensor")


def _is_shape(value: Value) -> bool:
    return type(value) is tuple and len(value) <= limits.RANK and all(map(is_count, value))


def _opaque_shape(value: Value) -> Shape:
    """`value` is a shape, or for a sparse tensor a tuple that holds a torch.Size."""
    for part in value[:4] if type(value) is tuple else ():
        if type(part) is Call and part.function == Global("torch", "Size") and part.operands[1]:
            value = part.operands[1][0]
    return value if _is_shape(value) else ()


def _refine(view: View, rest: list[Value], names_dtype: bool) -> View | tuple[DType, Shape]:
    dtype = view.dtype
    if names_dtype:
        named, *rest = rest
        name = named.name if type(named) is Global and named.name.isidentifier() else "unknown"
        if name not in dtypes.BY_NAME:
            return dtypes.opaque(name[:40]), view.shape
        dtype = dtypes.BY_NAME[name]
    flags = [key for key, is_set in rest[0].pairs() if is_set] if rest and type(rest[0]) is Dict else []
    if any(flag not in FLAGS for flag in flags) or (flags and dtype.kind == "bool"):
        return dtypes.opaque("flagged"), view.shape
    return replace(view, dtype=dtype, flags=tuple(flags))


def rebuilt(view: View, like: Value = None) -> Call:
    """The call for `view`. It is a Parameter, needs a gradient and so on, if the tensor `like` does."""
    old = layers(like)
    can_learn = view.dtype.kind in ("float", "complex")
    learns = can_learn and bool(old) and _name(old[-1]) in (_V2, _V3) and old[-1].operands[1][4:5] == (True,)
    arguments = [view.storage, view.offset, view.shape, view.strides, learns, call(ORDERED_DICT)]
    dtype, is_typed = Global("torch", view.dtype.name), view.storage.element is view.dtype
    if not is_typed:
        arguments.append(dtype)
    if view.flags:
        arguments.append(Dict.of((flag, True) for flag in view.flags))
    node = call(Global("torch._utils", _V2 if is_typed else _V3), *arguments)
    for wrapper in reversed(old[:-1]):
        node = _rewrapped(wrapper, node, dtype, can_learn)
    return node


def _rewrapped(wrapper: Call, node: Call, dtype: Global, can_learn: bool) -> Call:
    function, arguments = wrapper.operands[0], list(wrapper.operands[1])
    if function.name in _SUBCLASSES:
        arguments[0], arguments[2] = node.operands
    else:
        arguments[0] = node
        if not can_learn:
            arguments[_WRAPPERS[function.name]] = False
        if function.name == _ON_DEVICE:
            arguments[1] = dtype
    return replace(wrapper, operands=(function, tuple(arguments)))
