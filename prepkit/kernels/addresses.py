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
    """Yield the start and stop of each e-mail address in a text."""
    if "@" not in text:
        return
    previous_end = 0
    for domain in _DOMAIN.finditer(text):
        at_sign = domain.start()
        # A pattern cannot match backwards from the @, so the text before it is reversed.
        before = text[max(at_sign - _MAILBOX_CHARACTERS, previous_end) : at_sign]
        mailbox = _REVERSED_MAILBOX.match(before[::-1])
        if mailbox and not domain[0].lower().endswith(_IMAGE_SUFFIXES):
            yield at_sign - mailbox.end(), domain.end()
            previous_end = domain.end()


def _is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:
        return False


def public_ip_addresses(text: str, version: int) -> Iterator[Span]:
    """Yield the start and stop of each public address of IP version 4 or 6 in a text."""
    quick_pattern = _IPV4_TAIL if version == 4 else _IPV6_TAIL
    full_pattern = _IPV4 if version == 4 else _IPV6
    if not quick_pattern.search(text):
        return
    for match in full_pattern.finditer(text):
        if _is_public(match[0]):
            yield match.span()
