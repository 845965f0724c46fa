"""A question's choices, which are listed in the user's turn behind letters."""

from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from prepkit.recipes.answer_marks import index_of_answer
from prepkit.recipes.chat.column_names import CHOICE_COLUMNS
from prepkit.recipes.chat.record import ChatRecord
from prepkit.sources.fields.lookup import text_of


class QuestionChoices(NamedTuple):
    """The choices of one question."""

    texts: list[str]
    names: list[Any]  # what the record calls them, if it says, such as A, B or 1, 2

    def line(self, index: int) -> str:
        return f"{ascii_uppercase[index]}. {self.texts[index]}"

    def listing(self) -> str:
        return "\n".join(map(self.line, range(len(self.texts))))

    def answer_text(self, answer: Any, as_text: str, labels: tuple[str, ...]) -> str:
        """Return an answer that gives its choice's number as that choice's line in the prompt.

        Any other answer stays `as_text`. `labels` are the choices' names that --labels gives.
        """
        is_numbered_name = as_text in self.names and not as_text.isalpha()
        is_index = as_text.isdecimal() and answer not in self.texts
        if not (is_index or is_numbered_name):
            return as_text
        return self.line(index_of_answer(answer, self.texts, self.names or labels))


def read_choices(record: ChatRecord, question: str) -> QuestionChoices | None:
    """Return a record's choices, unless it has none or its question lists them already."""
    if column := record.first_filled(CHOICE_COLUMNS):
        columns = [column]
        values = record.fields[column]
    else:  # a column for each: A, B and so on
        columns = list(takewhile(record.fields.__contains__, ascii_uppercase))
        values = [record.fields[letter] for letter in columns]

    names = []
    if isinstance(values, dict) and "text" in values:  # as ARC has them
        names = values.get("label", [])
        values = values["text"]
    elif isinstance(values, dict):
        names = list(values)
        values = list(values.values())

    can_be_lettered = isinstance(values, list) and 1 < len(values) <= len(ascii_uppercase)
    if not (can_be_lettered and all(isinstance(value, str | int | float) for value in values)):
        return None  # the column is then reported as unused
    for column in columns:
        record.use(column, "user turn")
    texts = [text_of({"choice": str(value)}, "choice") or "" for value in values]
    if all(text in question for text in texts):
        return None
    record.used_turns += texts
    return QuestionChoices(texts, names)
