"""Finding a record's preference pair by its columns."""

from prepkit.recipes.chat.column_names import ANSWER_COLUMNS, CHAT_COLUMNS, PAIR_COLUMNS
from prepkit.recipes.chat.forms import read_prompt, with_system_message
from prepkit.recipes.chat.messages import as_messages, is_answer, last_turn_start
from prepkit.recipes.chat.pairs import PreferencePair, split_chats, split_texts
from prepkit.recipes.chat.record import ChatRecord


def find_pair_columns(record: ChatRecord) -> bool:
    """Return whether a record has two answers, and give it `chosen` and `rejected` if so."""
    fields = record.fields
    if "chosen" not in fields:
        outputs = fields.get("output")
        if isinstance(outputs, list) and len(outputs) == 2:  # as the earlier LLaMA-Factory has it
            record.add_column("chosen", outputs[0], taken_from="output")
            record.add_column("rejected", outputs[1], taken_from="output")
        elif "rejected" in fields:  # ms-swift has the chosen answer where sft would look for it
            column = record.first_filled((*ANSWER_COLUMNS, *CHAT_COLUMNS))
            if column:
                record.add_column("chosen", fields[column], taken_from=column)
    return all(column in record.fields for column in PAIR_COLUMNS)


def read_pair(record: ChatRecord, text_column: str | None) -> PreferencePair:
    """Return a record's pair. Its prompt has a column, or is what both sides start with."""
    chosen = record.use_turns("chosen", "chosen")
    rejected = record.use_turns("rejected", "rejected")
    prompt = read_prompt(record, text_column)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None:
            return split_texts(chosen, rejected)
        if isinstance(prompt.turns, str):
            return PreferencePair(prompt.turns, chosen, rejected)

    chosen = as_messages(chosen, "assistant")
    rejected = as_messages(rejected, "assistant")
    if is_answer(rejected[0]) and record.written_name("chosen") in CHAT_COLUMNS:
        chosen = chosen[last_turn_start(chosen) :]  # the chat ends with the chosen answer
    if prompt and is_answer(chosen[0]) and is_answer(rejected[0]):
        messages = as_messages(prompt.turns, "user")
        if messages[-len(chosen) :] == chosen:  # some datasets keep the chosen chat in `messages`
            messages = messages[: -len(chosen)]
        return PreferencePair(messages, chosen, rejected)

    if prompt:
        # Whole chats bring their own prompt, so its column is reported as unused if it says more.
        record.roles = {name: role for name, role in record.roles.items() if role in PAIR_COLUMNS}
        record.used_turns = [chosen, rejected]
        record.prompt_column = ""
    pair = split_chats(chosen, rejected)
    if not pair.prompt:
        return pair
    return pair._replace(prompt=with_system_message(record, as_messages(pair.prompt, "user")))
