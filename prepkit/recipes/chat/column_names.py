"""The names that chat datasets give their columns."""

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import (
    is_absent,
)
from prepkit.recipes.options import PASSAGE_COLUMNS
from prepkit.sources.fields.lookup import fold
from prepkit.sources.records import Fields

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_QUESTIONS = (*CHAT_COLUMNS, "instruction", "prompt", "question", "problem")
_ANSWERS = ("completion", "output", "response", "answer")
PAIR_COLUMNS = ("chosen", "rejected")
USUAL_COLUMNS = (
    *_QUESTIONS,
    "system",
    "history",
    "input",
    "context",
    "tools",
    *_ANSWERS,
    *PAIR_COLUMNS,
)

PROMPT_COLUMNS = (*_QUESTIONS, "query", "input", "message_1", "article")
# Beside a worked solution, `answer` holds only its result.
ANSWER_COLUMNS = (
    *("completion", "output", "response", "solution", "answer"),
    *("generation", "revision", "message_2", "summary"),
)
CHOICE_COLUMNS = ("choices", "options")
MEDIA_COLUMNS = ("images", "image", "audios", "audio", "videos", "video")
VARIABLES = "chat_template_kwargs"
# Other tools' names. Each counts only where the record lacks the usual one.
_WORDS_FOR_A_SIDE = ("response", "completion", "output", "message", *CHAT_COLUMNS)
_SYNONYMS = {
    **{f"{side}_{word}": side for side in PAIR_COLUMNS for word in _WORDS_FOR_A_SIDE},
    **{f"{word}_{side}": side for side in PAIR_COLUMNS for word in _WORDS_FOR_A_SIDE},
    **{f"preferred_{word}": "chosen" for word in _WORDS_FOR_A_SIDE},
    **{f"non_preferred_{word}": "rejected" for word in _WORDS_FOR_A_SIDE},
    "system_prompt": "system",
    "functions": "tools",
    "kto_tag": "label",
}
KNOWN_COLUMNS = dict.fromkeys(
    (
        *(*USUAL_COLUMNS, *PROMPT_COLUMNS, *PASSAGE_COLUMNS, *CHOICE_COLUMNS, *ANSWER_COLUMNS),
        *(*MEDIA_COLUMNS, VARIABLES, "label", "train", "weight", "segments", "margin"),
    )
)


def is_known_column(name: str) -> bool:
    """Return whether a chat recipe may act on a column of this name, however it is spelled."""
    folded = fold(name)
    return folded in KNOWN_COLUMNS or folded in _SYNONYMS


def usual_names(fields: Fields) -> dict[str, str]:
    """For each usual name that a record lacks, the name under which it has that column."""
    usual = {name: fold(name) for name in fields if name not in KNOWN_COLUMNS}
    renamed = {
        name: new for name, new in usual.items() if new in KNOWN_COLUMNS and new not in fields
    }
    if len(set(renamed.values())) < len(renamed):
        raise RecordError(f"two of its columns {', '.join(renamed)} differ only in case or spaces")
    synonyms = {_SYNONYMS[n]: name for name, n in usual.items() if n in _SYNONYMS}
    synonyms = {new: name for new, name in synonyms.items() if is_absent(fields.get(new))}
    return synonyms | {new: name for name, new in renamed.items()}
