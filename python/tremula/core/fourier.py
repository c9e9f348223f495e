"""The discrete Fourier transform, as contractions with small matrices.

A short axis takes one product. A long one is cut into two (Cooley and Tukey) or, if its length is
prime, becomes a convolution of a handier length (Bluestein).

Complex values have a first axis of two.
"""

import math

import numpy as np

from tremula.core.values import Value, contract

_LONGEST_DIRECT = 128
_LONGEST_DIRECT_PRIME = 512
_LARGEST_RADIX = 32


def _roots(exponents: np.ndarray, length: int, sign: int) -> np.ndarray:
    roots = np.exp(sign * 2j * np.pi * (exponents % length) / length)
    quarter_turns = exponents * 4 % length == 0  # whose parts must be exactly 0 or 1
    return np.where(quarter_turns, roots.round(), roots)


def _matrix(rows: int, columns: int, length: int, sign: int) -> np.ndarray:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), length, sign)


def _constant(array: np.ndarray, like: Value) -> Value:
    dtype = np.float64 if like.node.dtype.name == "f64" else np.float32
    return like.graph.literal(np.ascontiguousarray(array, dtype))


def _times_matrix(x: Value, axis: int, matrix: np.ndarray, parts: int = 2) -> Value:
    """x may be real. With one part, so is the result."""
    blocks = np.array([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    blocks = blocks[: x.shape[0], :parts].transpose(0, 2, 1, 3)
    part, frequency = x.rank, x.rank + 1
    result = [part, *(frequency if a == axis else a for a in range(1, x.rank))]
    subscripts = [list(range(x.rank)), [0, axis, part, frequency], result]
    return contract(
        x, _constant(blocks, x), subscripts, [parts, *x.with_extent(axis, matrix.shape[1])[1:]]
    )


def _times_each(x: Value, factors: np.ndarray) -> Value:
    """x is [part, outer, length, inner], with one factor for each place along the length."""

    def spread(first: np.ndarray, second: np.ndarray) -> Value:
        return _constant(np.array([first, second]), x).reshape([2, 1, factors.size, 1])

    if x.shape[0] == 1:
        return x * spread(factors.real, factors.imag)
    swapped = x.narrow(0, 1, 2, -1)
    return x * spread(factors.real, factors.real) + swapped * spread(-factors.imag, factors.imag)


def _radix(length: int) -> int:
    """Or 1, if the length is prime."""
    divisors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    return max((n for n in divisors if n <= _LARGEST_RADIX), default=min(divisors, default=1))


def _is_direct(length: int) -> bool:
    return length <= (_LONGEST_DIRECT if _radix(length) > 1 else _LONGEST_DIRECT_PRIME)


def _by_convolution(x: Value, sign: int) -> Value:
    length = x.shape[2]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    response = np.zeros(padded, complex)
    response[:length], response[:-length:-1] = chirp.conj(), chirp[1:].conj()
    spectrum = _transform(_times_each(x, chirp).pad_axis(2, 0, padded), -1)
    filtered = _transform(_times_each(spectrum, np.fft.fft(response) / padded), 1)
    return _times_each(filtered.narrow(2, 0, length), chirp)


def _transform(x: Value, sign: int) -> Value:
    parts, outer, length, inner = x.shape
    if _is_direct(length):
        return _times_matrix(x, 2, _matrix(length, length, length, sign))
    if (radix := _radix(length)) == 1:
        return _by_convolution(x, sign)
    rest = length // radix
    coarse = _transform(x.reshape([parts, outer, radix, rest * inner]), sign)
    turned = _times_each(
        coarse.reshape([2, outer, length, inner]), _matrix(radix, rest, length, sign)
    )
    fine = _transform(turned.reshape([2, outer * radix, rest, inner]), sign)
    return (
        fine.reshape([2, outer, radix, rest, inner])
        .move_axis(2, 3)
        .reshape([2, outer, length, inner])
    )


def _around(x: Value, axis: int) -> Value:
    return x.reshape([x.shape[0], math.prod(x.shape[1:axis]), x.shape[axis], -1])


def transform(x: Value, axis: int, sign: int, count: int | None = None) -> Value:
    """The first `count` frequencies, unscaled. A real `x` has a first axis of one."""
    length = x.shape[axis]
    count = count or length
    if _is_direct(length):
        return _times_matrix(x, axis, _matrix(length, count, length, sign))
    y = _transform(_around(x, axis), sign).narrow(2, 0, count)
    return y.reshape([2, *x.with_extent(axis, count)[1:]])


def real_signal(x: Value, axis: int, length: int) -> Value:
    """The unscaled inverse, from the frequencies up to half of the length."""
    x = x.narrow(axis, 0, min(x.shape[axis], length // 2 + 1))
    frequencies = np.arange(x.shape[axis])
    # The others stand for their mirror images too.
    weights = np.where(frequencies * 2 % length == 0, 1.0, 2.0)
    if _is_direct(length):
        y = _times_matrix(x, axis, weights[:, None] * _matrix(len(weights), length, length, 1), 1)
    else:
        weighted = _around(x, axis) * _constant(weights, x).along(2, 4)
        y = _transform(weighted.pad_axis(2, 0, length), 1).narrow(0, 0, 1)
    return y.reshape(x.with_extent(axis, length)[1:])
