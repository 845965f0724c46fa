"""Finding a record's prompt and answer by its columns: messages, ShareGPT, Alpaca and the like."""

from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.choices import QuestionChoices, read_choices
from prepkit.recipes.chat.column_names import ANSWER_COLUMNS, CHAT_COLUMNS, PROMPT_COLUMNS
from prepkit.recipes.chat.messages import (
    SYSTEM_ROLES,
    Message,
    Turns,
    as_text,
    is_answer,
    text_message,
)
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.stored_messages import read_messages
from prepkit.recipes.chat.values import from_json, is_list_of_texts
from prepkit.recipes.options import PASSAGE_COLUMNS
from prepkit.sources.fields.lookup import has_column, split_commas, text_of


class Prompt(NamedTuple):
    """All that a record says before its answer column. It may be a whole chat."""

    turns: Turns
    columns: list[str]  # those that it was made from; the first holds its last turn
    choices: QuestionChoices | None = None  # if they were listed after the question


def with_system_message(record: ChatRecord, messages: list[Message]) -> list[Message]:
    """Put the text of a record's `system` column before its messages, if it has one."""
    system = text_of(record.fields, "system") if record.has("system") else None
    if not system:
        return messages
    system_message = text_message("system", system)
    is_repeated = system_message in messages[:1]
    if messages and messages[0]["role"] in SYSTEM_ROLES and not is_repeated:
        if record.written_name("system").casefold() == "system":
            raise RecordError("its 'system' column and its first message give two system messages")
        return messages  # a column such as `system_prompt` is then reported as unused
    record.use("system", "system turn")
    return messages if is_repeated else [system_message, *messages]


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _history(record: ChatRecord) -> list[Message]:
    """Return the earlier turns in Alpaca's `history`: [question, answer] pairs, or messages."""
    if not record.has("history"):
        return []
    history = from_json(record.fields["history"], "'history'")
    if isinstance(history, list) and all(map(_is_exchange, history)):
        messages = []
        for question, answer in history:
            messages += [text_message("user", question), text_message("assistant", answer)]
    else:
        messages = read_messages(history, "history")
    if messages:
        record.use("history", "earlier turns")
    return messages


def _adds_to_question(value: Any, question: str, question_column: str) -> bool:
    """Return whether a column such as `context`, which nobody named, belongs in the user's turn."""
    if isinstance(value, str):
        return question_column == "instruction" or value not in question
    return isinstance(value, int | float) or is_list_of_texts(value)


def _user_text(record: ChatRecord, question: str, further_columns: list[str]) -> str:
    """Return a question with the texts of further columns after it, each behind a blank line."""
    texts = [question]
    for column in further_columns:
        text = record.use_turns(column, "user turn")
        if not isinstance(text, str):
            raise RecordError(f"its {column!r} holds messages, which cannot be part of a turn")
        if column in PASSAGE_COLUMNS and not record.passage:
            record.passage = text
        texts.append(text)
    return "\n\n".join(filter(None, texts))


def _prompt_of_question(
    record: ChatRecord, question: str, columns: list[str], *, is_named: bool
) -> Prompt | None:
    """Make a chat of the text of `columns[0]`, with all that goes before and after it.

    `is_named` says that --text-column gave the columns, so that fewer are added to them.
    """
    column, *further_columns = columns
    takes_context = column == "instruction" or not (is_named or column == "prompt")
    context_columns = []
    if takes_context:
        candidates = ("input", "context") if is_named else ("input", *PASSAGE_COLUMNS)
        context_columns = [c for c in candidates if c in record.fields and c not in columns]
    further_columns += [
        name for name in context_columns if _adds_to_question(record.fields[name], question, column)
    ]
    text = _user_text(record, question, further_columns)
    if not text:
        return None
    choices = read_choices(record, text) if takes_context and not is_named else None
    if choices:
        text += f"\n{choices.listing()}"
    messages = with_system_message(record, [*_history(record), text_message("user", text)])
    prompt_columns = [*columns, "system", "history"]
    if column == "instruction":
        prompt_columns += context_columns
    return Prompt(messages, prompt_columns, choices)


def _prompt_columns(record: ChatRecord, text_column: str | None) -> list[str]:
    if text_column and has_column(record.raw, text_column):  # its name may hold a comma
        return [text_column]
    if named_columns := split_commas([text_column] if text_column else []):
        return named_columns
    column = record.first_filled(PROMPT_COLUMNS)
    return [column] if column else []


def read_prompt(record: ChatRecord, text_column: str | None) -> Prompt | None:
    """Return all that a record says before its answer column, or None if that is empty.

    Only a bare `prompt` stays plain text, and only if the dataset's other records are not chats.
    """
    columns = _prompt_columns(record, text_column)
    if not columns:
        return None
    column = columns[0]
    is_bare_prompt = (
        column == "prompt"
        and not text_column
        and not record.first_filled(("system", "history", "tools"))
    )
    is_plain = is_bare_prompt and record.dataset_form != "chat"
    if column in CHAT_COLUMNS or not isinstance(record.fields.get(column, ""), str):
        role = "chat"
    else:
        role = "plain prompt" if is_plain else "user turn"

    turns = record.use_turns(column, role)
    if not turns and len(columns) == 1:
        return None
    record.prompt_column = column
    if isinstance(turns, list):
        if len(columns) > 1:
            raise RecordError(
                f"its {column!r} holds messages, so --text-column cannot join other columns to it"
            )
        return Prompt(with_system_message(record, turns), [column, "system"])
    record.prompt_text = turns
    if is_bare_prompt:
        return Prompt(turns if is_plain else [text_message("user", turns)], [column, "system"])
    return _prompt_of_question(record, turns, columns, is_named=bool(text_column))


def read_answer(
    record: ChatRecord, prompt: Prompt, target_column: str | None, labels: tuple[str, ...] = ()
) -> Turns:
    """Return what a record's answer column holds, or "" if it has none.

    `labels` are the names that --labels gives to a question's choices.
    """
    column = target_column
    if not column:
        is_finished_chat = isinstance(prompt.turns, list) and is_answer(prompt.turns[-1])
        if is_finished_chat and prompt.columns[0] != "prompt":
            return ""  # beside a finished chat, such a column only repeats or grades it
        column = record.first_filled(name for name in ANSWER_COLUMNS if name not in prompt.columns)
        if column is None:
            return ""

    answer: Turns
    if "," in column and not has_column(record.fields, column):
        texts = [as_text(record.use_turns(name, "answer")) for name in split_commas([column])]
        answer = "\n\n".join(filter(None, texts))
    else:
        answer = record.use_turns(column, "answer")
    if prompt.choices and column == "answer" and not target_column and isinstance(answer, str):
        answer = prompt.choices.answer_text(record.fields[column], answer, labels)
    record.answer = answer
    return answer
