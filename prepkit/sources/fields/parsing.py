"""From a record as it was read to its fields."""

import json
from typing import Any

import msgspec

from prepkit.errors import RecordError
from prepkit.sources.formats.lines import BARE_CR, not_utf8
from prepkit.sources.records import Fields, Record

_decode = msgspec.json.Decoder().decode


def _decode_as_python(raw: bytes) -> object:
    """Python writes NaN and lone surrogates, which msgspec refuses; its messages are better too."""
    try:
        return json.loads(raw.decode("utf-8-sig"))  # joined files keep their BOMs
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None
    except json.JSONDecodeError as error:
        if error.doc[: error.pos].endswith("}\r"):
            raise RecordError(BARE_CR) from None
        raise RecordError(
            f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}). "
            "Each line must hold one whole object"
        ) from None
    except (RecursionError, ValueError) as error:
        raise RecordError(f"its JSON cannot be read ({error})") from None


def fields_of(record: Record) -> Fields:
    """A record's fields, or RecordError."""
    payload: object = record.payload
    if isinstance(payload, str):
        raise RecordError(payload)
    if isinstance(payload, bytes):
        try:
            payload = _decode(payload)
        except (ValueError, RecursionError):
            payload = _decode_as_python(payload)
    if not isinstance(payload, dict):
        raise RecordError('it is not a JSON object such as {"text": "..."}')
    return payload


def parsed(records: list[Record]) -> list[Fields] | None:
    """All their fields, if every one is an object whose texts are valid Unicode."""
    payloads: list[Any] = [record.payload for record in records]
    if set(map(type, payloads)) == {bytes}:
        try:
            payloads = list(map(_decode, payloads))
        except (ValueError, RecursionError):
            return None
    return payloads if set(map(type, payloads)) == {dict} else None
