import random

import tensorflow as tf

from ckptfs.formats.tensorflow.farmhash import fingerprint64


def test_the_hash_is_tensorflows_at_every_kind_of_length():
    generator = random.Random(0)
    sizes = [*range(260), 4096, 100_001]
    samples = [data for size in sizes for data in (generator.randbytes(size), bytes(size), b"\xff" * size)]
    expected = tf.fingerprint(samples).numpy().view("<u8").ravel().tolist()
    assert [fingerprint64(data) for data in samples] == expected
