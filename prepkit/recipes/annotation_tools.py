"""What the exports of Prodigy and Label Studio say of a record, beside its labels."""

from typing import Any

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import optional_value
from prepkit.sources.records import Fields

REJECTED = "rejected in annotation"  # a reason to drop a record
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")


def find_review_column(sample: list[Fields]) -> str:
    """Return the column that shows that an annotator has seen a record, or "" if there is none.

    Both tools leave the labels out of a record in which the annotator found nothing.
    """
    if any(fields.get("answer") in _PRODIGY_ANSWERS for fields in sample):
        return "answer"
    return "annotation_id" if any("annotation_id" in fields for fields in sample) else ""


def is_reviewed(fields: Fields, review_column: str) -> bool:
    return bool(review_column and optional_value(fields, review_column))


def is_rejected(fields: Fields, review_column: str) -> bool:
    return bool(review_column) and optional_value(fields, review_column) in ("reject", "ignore")


def are_label_studio_annotations(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and "result" in item for item in items)


def label_studio_spans(results: list[Any]) -> list[Any]:
    """Return the spans among an annotation's results, which may also hold relations and choices."""
    spans = []
    for result in results:
        if not (isinstance(result, dict) and ("from_name" in result or "from_id" in result)):
            spans.append(result)
        elif isinstance(value := result.get("value"), dict) and value.get("labels"):
            spans.append(value)
    return spans


def agreed_spans(annotations: list[Any], column: str) -> list[Any] | None:
    """Return the spans on which a Label Studio task's annotations agree. None: it was skipped."""
    versions = [
        label_studio_spans(annotation["result"] or [])
        for annotation in annotations
        if not annotation.get("was_cancelled")
    ]
    if not versions:
        return None
    if len({frozenset(map(repr, spans)) for spans in versions}) > 1:
        raise RecordError(
            f"its {len(versions)} annotations disagree. To take the first of each task, give "
            f"--label-column {column}.0.result"
        )
    return versions[0]
