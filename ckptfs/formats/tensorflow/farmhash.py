"""FarmHash's Fingerprint64, by which a SavedModel's `fingerprint.pb` names its variables' index.

It is written out here because the libraries that have it need a compiler on some Pythons. Sums may grow past 64 bits
wherever only their low 64 bits reach the result: they are cut before each rotation or shift.
"""

import struct

_ALL = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_BLOCK = struct.Struct("<8Q")
_State = tuple[int, int, int, int, int, int, int]


def fingerprint64(data: bytes) -> int:
    size = len(data)
    if size <= _BLOCK.size:
        return _of_one_block(data)
    seed = 81
    y = seed * _K1 + 113
    state = (seed * _K2 + _word(data, 0), y, _fold(y * _K2 + 113) * _K2, 0, 0, 0, 0)
    blocks, rest = divmod(size - 1, _BLOCK.size)
    for words in _BLOCK.iter_unpack(memoryview(data)[: blocks * _BLOCK.size]):
        state = _absorb(state, words, _K1, 1)

    # The last 64 bytes, which may overlap the block before, go in with other factors.
    x, y, z, v0, v1, w0, w1 = state
    factor = _K1 + 2 * (z & 0xFF)
    v0 += w0 + rest
    state = (x, y, z, v0, v1, w0 + rest + v0, w1)
    x, y, z, v0, v1, w0, w1 = _absorb(state, _BLOCK.unpack(data[-_BLOCK.size :]), factor, 9)
    return _join(_join(v0, w0, factor) + _fold(y) * _K0 + z, _join(v1, w1, factor) + x, factor)


def _absorb(state: _State, words: tuple[int, ...], factor: int, weight: int) -> _State:
    x, y, z, v0, v1, w0, w1 = state
    a, b, c, d, e, f, g, h = words
    x = (_rotate(x + y + v0 + b, 37) * factor ^ w1 * weight) & _ALL
    y = (_rotate(y + v1 + g, 42) * factor + v0 * weight + f) & _ALL
    z = _rotate(z + w0, 33) * factor & _ALL
    first, second = v1 * factor + a, z + w1 + e
    v1 = _rotate(x + w0 + first + d, 21) + _rotate(first + b + c, 44) + first
    w1 = _rotate(y + c + second + h, 21) + _rotate(second + f + g, 44) + second
    return z, y, x, (first + b + c + d) & _ALL, v1 & _ALL, (second + f + g + h) & _ALL, w1 & _ALL


def _of_one_block(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        return _fold((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2 & _ALL
    if size < 8:
        return _join(size + (_word(data[:4], 0) << 3), _word(data[-4:], 0), factor)
    first, last = _word(data, 0), _word(data, size - 8)
    if size <= 16:
        first += _K2
        return _join(_rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor, factor)
    first *= _K1 if size <= 32 else _K2
    y, z = _mix(first, _word(data, 8), last * factor, _word(data, size - 16) * _K2, _K2, factor)
    if size <= 32:
        return z
    third, fourth = (y + _word(data, size - 32)) * factor, (z + _word(data, size - 24)) * factor
    return _mix(_word(data, 16) * factor, _word(data, 24), third, fourth, first, factor)[1]


def _mix(a: int, b: int, c: int, d: int, salt: int, factor: int) -> tuple[int, int]:
    """A partial sum of four words, and their hash."""
    partial = _rotate(a + b, 43) + _rotate(c, 30) + d
    return partial, _join(partial, a + _rotate(b + salt, 18) + c, factor)


def _join(low: int, high: int, factor: int) -> int:
    return _fold((high ^ _fold((low ^ high) * factor)) * factor) * factor & _ALL


def _fold(number: int) -> int:
    number &= _ALL
    return number ^ number >> 47


def _rotate(number: int, bits: int) -> int:
    """To the right. What is left above the low 64 bits is of no meaning."""
    number &= _ALL
    return number >> bits | number << (64 - bits)


def _word(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 8], "little")
