"""The program that `check_tensorflow` runs. Before each step, and if it fails, it prints [key, reason]."""

import json
import sys
from typing import Any


def _report(key: str | None, error: Exception | None = None) -> None:
    reason = error and (" ".join(str(getattr(error, "message", error)).split()) or type(error).__name__)
    print(f"\n{__spec__.name}{json.dumps([key, reason])}", flush=True)


def _read_everything(tf: Any, prefix: str) -> None:
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    for key, dtype in sorted(reader.get_variable_to_dtype_map().items()):
        _report(key)
        try:
            if dtype == tf.variant:  # get_tensor has no array to return it as
                tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype])
            else:
                reader.get_tensor(key)
        except Exception as error:
            _report(key, error)


if __name__ == "__main__":
    import tensorflow

    _report(None)
    try:
        _read_everything(tensorflow, sys.argv[1])
    except Exception as error:
        _report(None, error)
