"""A document's parts: all that will reach its ids and labels, by role."""

import json
from typing import Literal

from msgspec import Struct

# prose: text that rules judge, and that may be nearly the same in a duplicate.
# exact: a label, a call or a layout, which must be just the same in a duplicate.
# quoted: the texts inside an exact part, in which a benchmark's item is looked for.
# link: it says nothing new, and is there for its `ties` alone.
Kind = Literal["prose", "exact", "quoted", "link"]
# Documents that share a passage, or a prompt, stay on one side of a drawn split.
Ties = Literal["passage", "prompt"]

EXCERPT_LENGTH = 200


class DocumentPart(Struct, gc=False):
    """One text or value of a document, such as its question or its label."""

    role: str
    text: str
    kind: Kind = "prose"
    ties: Ties | None = None


def exact_part(role: str, value: object) -> DocumentPart:
    """Return a part for a value that must be just the same in a duplicate, such as a label."""
    return DocumentPart(role, json.dumps(value, ensure_ascii=False, default=str), "exact")


def prose_of(parts: list[DocumentPart]) -> str:
    """Return the text that rules about words judge."""
    return "\n\n".join([part.text for part in parts if part.kind == "prose" and part.text])


def excerpt_of(parts: list[DocumentPart]) -> str:
    """Return the start of a document, to show to the user."""
    text = prose_of(parts) or " ".join(part.text for part in parts if part.kind == "exact")
    return text[:EXCERPT_LENGTH].encode(errors="replace").decode()
