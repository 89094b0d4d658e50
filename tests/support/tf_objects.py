"""Programs of nested tf.Modules, described by dictionaries, and TensorFlow's own view of an object graph."""

import numpy as np

from tests.support import tf_oracle
from tests.support.direct import opened
from tests.support.tf_oracle import tensorflow

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def program(values):
    """`values` maps paths, or tuples of attribute names, to values. Returns the root and the variables."""
    tf = tensorflow()
    root, variables = tf.train.Checkpoint(), {}
    for path in sorted(values, key=len):
        variables[path] = tf.Variable(values[path])
        attach(root, path, variables[path])
    return root, variables


def attach(root, path, trackable):
    *scopes, name = path.split("/") if isinstance(path, str) else path
    parent = root
    for scope in scopes:
        if parent._lookup_dependency(scope) is None:
            parent._track_trackable(tensorflow().Module(), scope)
        parent = parent._lookup_dependency(scope)
    parent._track_trackable(trackable, name)


def save(prefix, values):
    return program(values)[0].write(str(prefix))


def assert_restores(prefix, values):
    """A program with exactly these variables consumes the checkpoint, and gets these values."""
    root, variables = program({path: np.zeros_like(value) for path, value in values.items()})
    root.read(str(prefix)).assert_consumed()
    assert tf_oracle.bits({path: v.numpy() for path, v in variables.items()}) == tf_oracle.bits(values)
    assert opened(prefix).findings() == []


def slot_optimizer(variables, names=("m",), start=None):
    """An optimizer with slots. With `start`, they hold that number and the ones after it."""
    import tf_keras

    optimizer = tf_keras.optimizers.legacy.SGD()
    optimizer._create_hypers()
    optimizer.iterations.assign(0 if start is None else 7)
    for number, slot in enumerate(optimizer.add_slot(variable, name) for variable in variables for name in names):
        if start is not None:
            slot.assign(np.full(slot.shape, start + number, slot.dtype.as_numpy_dtype))
    return optimizer


def read_graph(prefix):
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    return TrackableObjectGraph.FromString(tensorflow().train.load_checkpoint(str(prefix)).get_tensor(GRAPH_KEY))


def under(prefix, scope):
    return [path for path in opened(prefix).tensors if (path + "/").startswith(scope + "/")]


def moving(prefix, old, new):
    """The moves that renaming a directory stages."""
    return {path: new + path[len(old) :] for path in under(prefix, old)}
