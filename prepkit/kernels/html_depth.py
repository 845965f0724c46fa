"""How deeply a page's elements nest, found without parsing it, as parsers are quadratic in that."""

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.compiled import compiled

_NAME_BYTES = 7  # a tag's name is packed into one integer, which has room for this many letters
_TAG_START = ord("<")
_TAG_END = ord(">")
_SLASH = ord("/")
_BANG = ord("!")
_DASH = ord("-")
_SPACE = ord(" ")
_LOWER_CASE_BIT = 0x20


def _packed_names(names: str) -> tuple[int, ...]:
    return tuple(int.from_bytes(name.encode()[:_NAME_BYTES]) for name in names.split())


# They have no content, or end where the next of their kind starts.
_NEVER_NESTED = _packed_names(
    "a p li br img td tr th meta link input option hr dd dt source col area wbr base embed param "
    "track tbody thead tfoot html head body"
)
# The end of an inline element does not close these.
_BLOCKS = _packed_names(
    "div ul ol table section article aside nav main header footer form figure blockquote dl center "
    "fieldset details pre"
)
# What looks like a tag inside these is only text.
_RAW_TEXT = _packed_names("script style textarea title")


@compiled
def _packed_name_at(page: Array, position: int) -> int:
    """Return the tag name that starts at `position`, in lower case and packed into an integer."""
    name = 0
    for byte in page[position : position + _NAME_BYTES]:
        if byte <= _SPACE or byte in (_TAG_END, _SLASH, _TAG_START):
            break
        name = (name << 8) | byte | _LOWER_CASE_BIT
    return name


@compiled
def _find(page: Array, position: int, byte: int) -> int:
    """Return where a byte next occurs from `position` on, or the page's end if it does not."""
    while position < len(page) and page[position] != byte:
        position += 1
    return position


@compiled
def _is_deeper(page: Array, limit: int) -> bool:
    open_names = np.empty(limit, np.int64)  # a stack, of which `depth` are in use
    depth = 0
    raw_text_name = 0  # of the script or style that is being skipped, if any
    position = _find(page, 0, _TAG_START)
    while position + 4 < len(page):
        is_end_tag = page[position + 1] == _SLASH
        name = _packed_name_at(page, position + 2 if is_end_tag else position + 1)
        if raw_text_name:
            if is_end_tag and name == raw_text_name:
                raw_text_name = 0
        elif page[position + 1] == _BANG and page[position + 2] == page[position + 3] == _DASH:
            # A comment goes on until "-->".
            position = _find(page, position, _TAG_END)
            while position < len(page) and not page[position - 1] == page[position - 2] == _DASH:
                position = _find(page, position + 1, _TAG_END)
        elif name in _NEVER_NESTED:
            pass
        elif is_end_tag:
            for level in range(depth - 1, -1, -1):
                if open_names[level] == name:
                    depth = level
                    break
                if open_names[level] in _BLOCKS and name not in _BLOCKS:
                    break
        elif ord("a") <= (page[position + 1] | _LOWER_CASE_BIT) <= ord("z"):
            position = _find(page, position, _TAG_END)
            if name in _RAW_TEXT:
                raw_text_name = name
            elif page[position - 1] != _SLASH or name in _BLOCKS:  # browsers leave <div/> open
                if depth == limit:
                    return True
                open_names[depth] = name
                depth += 1
        position = _find(page, position + 1, _TAG_START)
    return False


def is_deeper(page: bytes, limit: int) -> bool:
    """Return whether more than `limit` elements are ever open at once."""
    return _is_deeper(np.frombuffer(page, np.uint8), limit)
