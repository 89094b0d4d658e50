"""The values of the one-byte types that ml_dtypes has only since 0.5. TensorFlow up to 2.18.0 holds it below that."""

import math

# Name -> bits of exponent, bits of fraction. They have a sign, and neither NaN nor infinity.
_FLOATS = {"float6_e2m3fn": (2, 3), "float6_e3m2fn": (3, 2), "float4_e2m1fn": (2, 1)}


def values_by_pattern(name: str) -> list[float]:
    """The value of each bit pattern of the type, from 0 up."""
    if name == "int2":
        return [0, 1, -2, -1]
    if name == "uint2":
        return [0, 1, 2, 3]
    if name == "float8_e8m0fnu":
        return [*(2.0**power for power in range(-127, 128)), math.nan]
    exponent_bits, fraction_bits = _FLOATS[name]
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    sizes = [
        ((exponent > 0) + fraction / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for fraction in range(steps)
    ]
    return [*sizes, *(-size for size in sizes)]
