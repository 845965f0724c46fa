"""How deeply a page's elements nest, found without parsing it, as parsers are quadratic in that."""

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.compiled import compiled

_NAME_BYTES = 7  # a tag is known by so many of its first letters, as one number
_OPEN, _CLOSE, _SLASH, _BANG, _DASH = b"<>/!-"
_LOWER_CASE = 0x20


def _numbers(names: str) -> tuple[int, ...]:
    return tuple(int.from_bytes(name.encode()[:_NAME_BYTES]) for name in names.split())


# They have no content, or end where the next of their kind starts.
_NEVER_NESTED = _numbers(
    "a p li br img td tr th meta link input option hr dd dt source col area wbr base embed param "
    "track tbody thead tfoot html head body"
)
# The end of an inline element does not close these.
_BLOCKS = _numbers(
    "div ul ol table section article aside nav main header footer form figure blockquote dl center "
    "fieldset details pre"
)
_RAW_TEXT = _numbers("script style textarea title")


@compiled
def _name_at(page: Array, at: int) -> int:
    name = 0
    for byte in page[at : at + _NAME_BYTES]:
        if byte <= 0x20 or byte in (_CLOSE, _SLASH, _OPEN):
            break
        name = name << 8 | byte | _LOWER_CASE
    return name


@compiled
def _next(page: Array, at: int, byte: int) -> int:
    while at < len(page) and page[at] != byte:
        at += 1
    return at


@compiled
def _is_deeper(page: Array, limit: int) -> bool:
    open_names = np.empty(limit, np.int64)
    depth = raw_text = 0  # the latter is the name of the script or style that is being passed over
    at = _next(page, 0, _OPEN)
    while at + 4 < len(page):
        is_end = page[at + 1] == _SLASH
        name = _name_at(page, at + 2 if is_end else at + 1)
        if raw_text:
            if is_end and name == raw_text:
                raw_text = 0
        elif page[at + 1] == _BANG and page[at + 2] == page[at + 3] == _DASH:
            at = _next(page, at, _CLOSE)
            while at < len(page) and not page[at - 1] == page[at - 2] == _DASH:
                at = _next(page, at + 1, _CLOSE)
        elif name in _NEVER_NESTED:
            pass
        elif is_end:
            for level in range(depth - 1, -1, -1):
                if open_names[level] == name:
                    depth = level
                    break
                if open_names[level] in _BLOCKS and name not in _BLOCKS:
                    break
        elif ord("a") <= page[at + 1] | _LOWER_CASE <= ord("z"):
            at = _next(page, at, _CLOSE)
            if name in _RAW_TEXT:
                raw_text = name
            elif page[at - 1] != _SLASH or name in _BLOCKS:
                if depth == limit:
                    return True
                open_names[depth] = name
                depth += 1
        at = _next(page, at + 1, _OPEN)
    return False


def is_deeper(page: bytes, limit: int) -> bool:
    """Return whether more than `limit` elements are ever open at once."""
    return _is_deeper(np.frombuffer(page, np.uint8), limit)
