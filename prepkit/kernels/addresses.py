"""Finding e-mail addresses and public IP addresses.

Each search starts from a sign that the address must hold, which is far quicker than trying a
pattern at every word, and is linear on any text.
"""

import ipaddress
import re
from collections.abc import Iterator

Span = tuple[int, int]

_LETTERS = "A-Za-z0-9\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f"
_DOMAIN = re.compile(rf"@(?:[{_LETTERS}][{_LETTERS}-]{{0,62}}\.){{1,8}}[A-Za-z]{{2,24}}")
_REVERSED_MAILBOX = re.compile(rf"[{_LETTERS}_+-](?:[{_LETTERS}_.%+'-]*[{_LETTERS}_])?")
_MAILBOX_CHARACTERS = 64
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")  # as in logo@2x.png
_IPV4_TAIL = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]")
_IPV4 = re.compile(r"(?<![A-Za-z0-9])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?!\.?[0-9])")
_IPV6_TAIL = re.compile(r":[0-9A-Fa-f]{1,4}:[0-9A-Fa-f]{0,4}:")
_IPV6 = re.compile(r"(?<![0-9A-Za-z])[23][0-9A-Fa-f]{3}(?:::?[0-9A-Fa-f]{1,4}){2,7}(?![0-9A-Za-z])")


def email_addresses(text: str) -> Iterator[Span]:
    if "@" not in text:
        return
    end_of_last = 0
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        mailbox = _REVERSED_MAILBOX.match(
            text[max(at - _MAILBOX_CHARACTERS, end_of_last) : at][::-1]
        )
        if mailbox and not domain[0].lower().endswith(_IMAGE_SUFFIXES):
            yield at - mailbox.end(), domain.end()
            end_of_last = domain.end()


def _is_public(written: str) -> bool:
    try:
        return ipaddress.ip_address(written).is_global
    except ValueError:
        return False


def public_ip_addresses(text: str, version: int) -> Iterator[Span]:
    tail, whole = (_IPV4_TAIL, _IPV4) if version == 4 else (_IPV6_TAIL, _IPV6)
    if tail.search(text):
        yield from (match.span() for match in whole.finditer(text) if _is_public(match[0]))
