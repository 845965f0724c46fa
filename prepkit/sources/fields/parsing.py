"""From a record as it was read to its fields."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from prepkit.errors import RecordError
from prepkit.sources.blocks import RecordBlock
from prepkit.sources.formats.lines import BARE_CR, not_utf8
from prepkit.sources.records import Fields, Record

_decode = msgspec.json.Decoder().decode


def _decode_as_python(raw: bytes) -> object:
    """Parse JSON that msgspec refused: Python writes NaN and lone surrogates, and reads them."""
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
    """Return a record's fields, or raise RecordError."""
    payload: object = record.payload
    if isinstance(payload, str):
        raise RecordError(payload)
    if isinstance(payload, bytes):
        try:
            payload = _decode(payload)
        except (ValueError, RecursionError):
            payload = _decode_as_python(payload)
    if isinstance(payload, list):
        raise RecordError(
            "it is a list, and not a JSON object. If all the records are lists, name their items "
            "with --columns"
        )
    if not isinstance(payload, dict):
        raise RecordError('it is not a JSON object such as {"text": "..."}')
    return payload


def fields_of_all(records: Sequence[Record]) -> list[Fields] | None:
    """Return each record's fields, if every one is an object whose texts are valid Unicode."""
    payloads: list[Any]
    if isinstance(records, RecordBlock) and records.is_untouched:
        payloads = list(records.payloads())
        are_json = type(payloads[0]) is bytes
    else:
        payloads = [record.payload for record in records]
        are_json = set(map(type, payloads)) == {bytes}
    if are_json:
        try:
            payloads = list(map(_decode, payloads))
        except (ValueError, RecursionError):
            return None
    return payloads if set(map(type, payloads)) == {dict} else None
