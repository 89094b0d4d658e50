"""The calls that stand for tensors in the pickle: recognising them, and making them.

    _rebuild_tensor(storage, offset, shape, strides)
    _rebuild_tensor_v2(..., requires_grad, hooks[, flags])
    _rebuild_tensor_v3(..., requires_grad, hooks, dtype[, flags])

Wrappers around these make a Parameter, an instance of a subclass, or a tensor on a device that has no storages.
Before PyTorch 0.4 a Parameter was an object with the state (tensor, gradient, hooks, requires_grad, volatile).
DTensors and NumPy arrays are tensors too, and each have a module of their own.
"""

from dataclasses import replace
from pickle import NEWOBJ, REDUCE

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch import dtensors, dtypes
from ckptfs.formats.pytorch.nodes import ORDERED_DICT, TENSOR_V2, Call, Dict, Global, Value, call, is_plain_tensor
from ckptfs.formats.pytorch.numpy_arrays import array_view, is_array, rebuilt_array
from ckptfs.formats.pytorch.storages import Storage, is_count, is_shape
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
_VARIABLES = (Global("torch.nn.parameter", "Parameter"), Global("torch.autograd.variable", "Variable"))
_MOST_LAYERS = 4


def _name(value: Value) -> str | None:
    function = value.function if type(value) is Call else None
    return function.name if function and function.module in _MODULES else None


def layers(value: Value) -> list[Call]:
    """The wrappers of a tensor and then its own call; none if `value` is not a tensor."""
    if is_plain_tensor(value):
        return [value]
    found: list[Call] = []
    while len(found) < _MOST_LAYERS and type(value) is Call:
        found.append(value)
        name = _name(value)
        if name in (_V2, _V3, _V1) or name in _OPAQUE or (len(found) == 1 and is_array(value)):
            return found
        if name in _WRAPPERS and len(value.operands[1]) > _WRAPPERS[name]:
            value = value.operands[1][0]
        elif name in _SUBCLASSES and len(arguments := value.operands[1]) == 4:
            value = dtensors.local_tensor(value) or Call(value.opcode, (arguments[0], arguments[2]))
        elif _is_variable(value):
            value = value.state[0] if value.state else value.operands[1][0]
        else:
            break
    return []


def _is_variable(value: Call) -> bool:
    """Whether it is a Parameter or Variable as PyTorch pickled them before 0.4."""
    if value.opcode not in (NEWOBJ, REDUCE) or type(value.operands[0]) is not Global:
        return False
    if value.operands[0] not in _VARIABLES or type(arguments := value.operands[1]) is not tuple:
        return False
    if value.state is None:
        return len(arguments) == 1
    return len(arguments) <= 1 and type(value.state) is tuple and len(value.state) == 5


def was_unrecognised(tensor: list[Call]) -> bool:
    """Whether the first listing took a tensor with these layers for an ordinary object. See `Options.first_listing`."""
    *wrappers, core = tensor
    return _name(core) is None or any(_is_variable(layer) or dtensors.wrapper_class(layer) for layer in wrappers)


def attributes(tensor: list[Call]) -> list[Value]:
    """The Python attributes that were saved with a tensor, given the nested calls that make it."""
    extras: list[Value] = []
    for layer in tensor[:-1]:
        if _is_variable(layer):
            extras.append(layer.state and layer.state[1:])
        else:
            bare = dtensors.with_local_tensor(layer, None) if dtensors.wrapper_class(layer) else layer
            extras += [bare.operands[1][3:], layer.state]
    extras += [core.state for core in tensor[-1:]]
    return [extra for extra in extras if extra is not None]


def interpret(
    value: Call | Storage, name: str, sound: set[tuple[int, ...]] | None = None
) -> View | tuple[DType, Shape]:
    """A tensor as a view, or else the type and shape that it is shown with as an opaque value.

    `sound` remembers, for one pickle, the shapes and strides that have passed: its tensors repeat a few.
    """
    if isinstance(value, Storage):
        return dtypes.opaque("storage"), (value.count,)
    core = layers(value)[-1]
    if core.operands[0] is not TENSOR_V2 and is_array(core):
        return array_view(core, name)
    function, arguments = core.operands[0].name, core.operands[1]
    if function in _OPAQUE:
        kind, place = _OPAQUE[function]
        shape = _opaque_shape(arguments[place]) if place and place < len(arguments) else ()
        limits.check_shape(name, shape, 1)
        return dtypes.opaque(kind), shape
    match arguments:
        case (Storage() as storage, offset, shape, strides, *rest) if is_count(offset):
            element = storage.element
            form, sound = (id(shape), id(strides), element.itemsize), set() if sound is None else sound
            if form not in sound and is_shape(shape) and is_shape(strides) and len(shape) == len(strides):
                limits.check_shape(name, shape, element.itemsize)
                sound.add(form)
            if form in sound:
                view = View(storage, element, shape, offset, strides)
                return _refine(view, rest[2:], function == _V3) if len(rest) > 2 else view
    raise FormatError(f"{name} is not a well-formed tensor")


def _opaque_shape(value: Value) -> Shape:
    """`value` is a shape, or for a sparse tensor a tuple that holds a torch.Size."""
    for part in value[:4] if type(value) is tuple else ():
        if type(part) is Call and part.function == Global("torch", "Size") and part.operands[1]:
            value = part.operands[1][0]
    return value if is_shape(value) else ()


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
    """The call for `view`. It is a Parameter or a NumPy array, needs a gradient and so on, if `like` does."""
    if is_array(like):
        return rebuilt_array(view, like)
    old = layers(like)
    can_learn = view.dtype.kind in ("float", "complex")
    learns = can_learn and bool(old) and _name(old[-1]) in (_V2, _V3) and old[-1].operands[1][4:5] == (True,)
    arguments = [view.storage, view.offset, view.shape, view.strides, learns, call(ORDERED_DICT)]
    dtype, is_typed = Global("torch", view.dtype.name), view.storage.element is view.dtype
    if not is_typed:
        arguments.append(dtype)
    if view.flags:
        arguments.append(Dict.of((flag, True) for flag in view.flags))
    node = call(TENSOR_V2 if is_typed else Global("torch._utils", _V3), *arguments)
    for wrapper in reversed(old[:-1]):
        node = _rewrapped(wrapper, node, dtype, can_learn)
    return node


def in_agreement(old: Call, new: Call) -> Call:
    """`new`, which is `old` with other contents. If it is a DTensor, its description follows its local tensor."""
    inner = [dtensors.local_tensor(old), dtensors.local_tensor(new)]
    if not all(map(layers, inner)):
        return new
    before, after = (interpret(local, "a DTensor") for local in inner)
    return dtensors.described_as(new, before, after) if isinstance(before, View) and isinstance(after, View) else new


def _rewrapped(wrapper: Call, node: Call, dtype: Global, can_learn: bool) -> Call:
    function, arguments = wrapper.operands[0], list(wrapper.operands[1])
    if dtensors.wrapper_class(wrapper):
        return in_agreement(wrapper, dtensors.with_local_tensor(wrapper, node))
    if _is_variable(wrapper):
        if wrapper.state is None:
            return call(_VARIABLES[0], node, can_learn and function == _VARIABLES[0])
        _, gradient, hooks, learns, volatile = wrapper.state
        return Call(NEWOBJ, (function, ()), state=(node, gradient, hooks, can_learn and learns, volatile))
    if function.name in _SUBCLASSES:
        arguments[0], arguments[2] = node.operands
    else:
        arguments[0] = node
        if not can_learn:
            arguments[_WRAPPERS[function.name]] = False
        if function.name == _ON_DEVICE:
            arguments[1] = dtype
    return replace(wrapper, operands=(function, tuple(arguments)))
