"""Numba kernels that parse one number, as printed by C, Fortran and Windows programs."""

import numpy as np

from gluon_car.base.jit import jit

_POWERS_OF_TEN = 10.0 ** np.arange(309)
_SPACE, _LF, _HASH, _PLUS, _COMMA, _MINUS, _DOT, _SLASH, _ZERO, _BACKSLASH = b" \n#+,-./0\\"
_A, _D, _E, _F, _I, _N, _Q = b"adefinq"  # `| 32` converts an ASCII letter to lowercase


@jit(forceinline=True)
def get_byte(text: np.ndarray, i: int) -> int:
    """Return `text[i]`, or a line feed if `i` is past the end."""
    return np.int64(text[np.uint64(i)]) if i < len(text) else _LF  # type: ignore[return-value]


@jit(forceinline=True)
def parse_number(text: np.ndarray, i: int) -> tuple[bool, float, int]:
    """Parse the token at offset `i` of the uint8 array `text`.

    Returns whether it is a number, its value, and the offset at which parsing stopped. A comma may
    be the decimal separator, infinities give NaN, and OBJ's `1/2/3` gives 1.
    """
    sign = -1.0 if get_byte(text, i) == _MINUS else 1.0
    if get_byte(text, i) == _MINUS or get_byte(text, i) == _PLUS:
        i += 1
    mantissa = exponent = digit_count = 0
    in_fraction = False
    while True:
        byte = get_byte(text, i)
        if 0 <= byte - _ZERO <= 9:
            digit_count += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + byte - _ZERO
                exponent -= in_fraction
            else:
                exponent += not in_fraction
        elif not in_fraction and (byte in (_DOT, _COMMA)):
            in_fraction = True
        else:
            break
        i += 1
    if digit_count == 0:  # accept only `nan` and `inf`
        a, b, c = get_byte(text, i) | 32, get_byte(text, i + 1) | 32, get_byte(text, i + 2) | 32
        return (a == _N and b == _A and c == _N) or (a == _I and b == _N and c == _F), np.nan, i
    if byte == _HASH and (get_byte(text, i + 1) | 32 == _I or get_byte(text, i + 1) | 32 == _Q):
        return True, np.nan, i  # Windows' 1.#INF and 1.#QNAN
    if byte | 32 == _E or byte | 32 == _D:  # Fortran writes 1D+00
        i += 1
        is_negative = get_byte(text, i) == _MINUS
        if is_negative or get_byte(text, i) == _PLUS:
            i += 1
        if not 0 <= get_byte(text, i) - _ZERO <= 9:
            return False, np.nan, i
        power = 0
        while 0 <= get_byte(text, i) - _ZERO <= 9:
            power = min(power * 10 + get_byte(text, i) - _ZERO, 9999)
            i += 1
        exponent += -power if is_negative else power
        byte = get_byte(text, i)
    is_terminated = byte <= _SPACE or byte in (_SLASH, _HASH, _BACKSLASH)
    is_terminated = is_terminated or (byte == _COMMA and get_byte(text, i + 1) <= _SPACE)
    scale = _POWERS_OF_TEN[min(abs(exponent), 308)]
    return is_terminated, sign * (mantissa / scale if exponent < 0 else mantissa * scale), i
