"""The names that chat datasets give their columns."""

from prepkit.errors import RecordError
from prepkit.recipes.chat.values import is_absent
from prepkit.recipes.options import PASSAGE_COLUMNS
from prepkit.sources.fields.lookup import fold
from prepkit.sources.records import Fields

# Where a record has several columns of one list, the first of them is used.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_USUAL_PROMPT_COLUMNS = (*CHAT_COLUMNS, "instruction", "prompt", "question", "problem")
PROMPT_COLUMNS = (*_USUAL_PROMPT_COLUMNS, "query", "input", "message_1", "article")
ANSWER_COLUMNS = (
    "completion",
    "output",
    "response",
    "solution",  # beside a worked solution, `answer` holds only its result
    "answer",
    "generation",
    "revision",
    "message_2",
    "summary",
)
PAIR_COLUMNS = ("chosen", "rejected")
CHOICE_COLUMNS = ("choices", "options")
MEDIA_COLUMNS = ("images", "image", "audios", "audio", "videos", "video")
VERDICT_COLUMNS = ("label", "train", "weight")
VARIABLES_COLUMN = "chat_template_kwargs"

# grpo stores these for a reward function in lower case, however the data writes them.
USUAL_COLUMNS = (
    *_USUAL_PROMPT_COLUMNS,
    *("system", "history", "input", "context", "tools"),
    *("completion", "output", "response", "answer"),
    *PAIR_COLUMNS,
)
KNOWN_COLUMNS = frozenset(
    (
        *USUAL_COLUMNS,
        *PROMPT_COLUMNS,
        *PASSAGE_COLUMNS,
        *CHOICE_COLUMNS,
        *ANSWER_COLUMNS,
        *MEDIA_COLUMNS,
        *VERDICT_COLUMNS,
        VARIABLES_COLUMN,
        "segments",
        "margin",
    )
)

# Other tools' names for known columns. Each counts only where the record lacks the known one.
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


def is_known_column(name: str) -> bool:
    """Return whether a chat recipe may act on a column of this name, however it is spelled."""
    folded = fold(name)
    return folded in KNOWN_COLUMNS or folded in _SYNONYMS


def written_names(fields: Fields) -> dict[str, str]:
    """Return the known columns that a record has under other names, each with that name."""
    respelled: dict[str, str] = {}
    synonyms = {}
    for name in fields:
        if name in KNOWN_COLUMNS:
            continue
        folded = fold(name)
        if folded in KNOWN_COLUMNS and folded not in fields:
            if folded in respelled:
                raise RecordError(
                    f"its columns {respelled[folded]!r} and {name!r} differ only in case or spaces"
                )
            respelled[folded] = name
        elif folded in _SYNONYMS and is_absent(fields.get(_SYNONYMS[folded])):
            synonyms[_SYNONYMS[folded]] = name
    return synonyms | respelled
