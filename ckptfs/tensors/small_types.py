"""The values of the one-byte types, for when ml_dtypes is absent, as on musl, or too old, as beside TensorFlow 2.15."""

import math

# Name -> bits of exponent, bits of fraction, bias, and the patterns that are NaN. They have a sign.
_FLOATS: dict[str, tuple[int, int, int, tuple[int, ...]]] = {
    "float8_e5m2": (5, 2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e4m3fn": (4, 3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (4, 3, 8, (0x80,)),
    "float8_e4m3b11fnuz": (4, 3, 11, (0x80,)),
    "float8_e5m2fnuz": (5, 2, 16, (0x80,)),
    "float6_e2m3fn": (2, 3, 1, ()),
    "float6_e3m2fn": (3, 2, 3, ()),
    "float4_e2m1fn": (2, 1, 1, ()),
}


def values_by_pattern(name: str) -> list[float]:
    """The value of each bit pattern of the type, from 0 up."""
    if name in ("int2", "int4", "uint2", "uint4"):
        count = 2 ** int(name[-1])
        return [*range(count)] if name[0] == "u" else [*range(count // 2), *range(-count // 2, 0)]
    if name == "float8_e8m0fnu":
        return [*(2.0**power for power in range(-127, 128)), math.nan]
    exponent_bits, fraction_bits, bias, nans = _FLOATS[name]
    steps = 2**fraction_bits
    sizes = [
        ((exponent > 0) + fraction / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for fraction in range(steps)
    ]
    if name == "float8_e5m2":
        sizes[0x7C] = math.inf
    values = [*sizes, *(-size for size in sizes)]
    return [math.nan if pattern in nans else value for pattern, value in enumerate(values)]
