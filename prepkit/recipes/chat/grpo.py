"""Prompts for reinforcement learning, with the record's other columns for reward functions.

A trainer tokenizes the `prompt` column again, so a long prompt is cut as text and never as ids: a
chat loses its oldest exchanges, and plain text its start.
"""

import json
import re
from bisect import bisect_left
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import column_names, forms
from prepkit.recipes.chat.base import CHAT_OPTIONS, PROMPT_LEN, ChatRecipe, count_unknown_tokens
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import SYSTEM_ROLES, Chat, content_text, half_a_pair, is_answer
from prepkit.recipes.chat.passages import Passage, TokenizedPassage, tokenize
from prepkit.recipes.encoded import Encoded
from prepkit.sources.fields.lookup import fold
from prepkit.sources.records import Fields
from prepkit.store.manifest import INPUT_IDS, TEXT, Columns, Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

REFERENCE = "reference_answer"  # in `extra`: the answer that was taken off the end of a chat
NOT_AS_TEXT = "a trainer would tokenize the rendered prompt differently"

# The columns that a reward goes by. Others, such as an id, do not make two prompts different.
_ANSWER = re.compile(
    r"(^|_)(answers?|solutions?|ground_truth|targets?|labels?|outputs?|responses?|completion|"
    r"tests?|reward_model|chosen|rejected|verification_info)($|_)"
)
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Question(NamedTuple):
    prompt: Chat | str
    extra: str


class Example(NamedTuple):
    question: Question
    passage: Passage


def _json(value: Any) -> str:
    try:
        return _encode(value).decode()
    except UnicodeEncodeError as error:
        raise half_a_pair(error) from None


def _ending(prompt: Chat | str, start: int) -> Chat | str:
    """A prompt from a character or a message on. The system message stays."""
    if isinstance(prompt, str):
        return prompt[start:]
    system = [turn for turn in prompt.messages[:start] if turn["role"] in SYSTEM_ROLES]
    return prompt._replace(messages=system + prompt.messages[start:])


class Grpo(ChatRecipe, frozen=True, kw_only=True, tag="grpo"):
    layout: ClassVar[Layout] = "prompts"
    summary: ClassVar = "Prompts, with the other columns kept for reward functions"
    options: ClassVar = (*CHAT_OPTIONS, PROMPT_LEN)
    trains_answers: ClassVar = False

    prompt_len: int | None = None
    # A trainer takes no tools or variables from a record, so such chats are stored as text.
    # It also takes only one kind of prompt from a dataset.
    as_text: bool = False

    def with_sample(self, sample: list[Fields]) -> Self:
        as_text = bool(self.template.variables)
        for fields in sample:
            with suppress(RecordError):
                chat = ChatRecord(fields).chat([])
                as_text |= bool(chat.tools or chat.variables)
        return ChatRecipe.with_sample(replace(self, as_text=as_text), sample)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if self.prompt_len and self.prompt_len > seq_len:
            raise InputError(f"--prompt-len {self.prompt_len} is over --seq-len {seq_len}.")
        return super().for_tokenizer(seq_len, staged)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | {"prompt": TEXT, "extra": TEXT}

    @property
    def has_own_limits(self) -> bool:
        return bool(self.prompt_len)

    def _prompt(self, record: ChatRecord) -> forms.Prompt | None:
        prompt = record.prompt(self.text_column)
        if not all(record.first([name]) for name in column_names.PAIR_COLUMNS):
            if prompt is None and not self.text_column:
                record.require_any((*column_names.PROMPT_COLUMNS, "chosen"), "--text-column")
            return prompt
        turns = record.pair(self.text_column).prompt
        return forms.Prompt(turns, prompt.columns if prompt else ["system"])

    def for_held_out(self, limit: int) -> Self:
        return replace(super().for_held_out(limit), prompt_len=None)

    def parse(self, record: ChatRecord) -> Question | None:
        if (prompt := self._prompt(record)) is None:
            return None
        used, turns = set(prompt.columns) - {"tools"}, prompt.turns
        extra = {record.as_stored(n): v for n, v in record.fields.items() if n not in used}
        kept = [name for name in record.fields if name not in used]
        if "prompt" in extra:  # beside `messages`; it would hide the real prompt from a trainer
            extra["source_prompt"] = extra.pop("prompt")
        if isinstance(turns, list):
            asked = next((n for n in range(len(turns), 0, -1) if not is_answer(turns[n - 1])), 0)
            if answers := turns[asked:]:
                calls = [call for answer in answers for call in answer.get("tool_calls", [])]
                reference = _json(calls) if calls else "\n\n".join(map(content_text, answers))
                extra.setdefault(REFERENCE, reference)
            # Trainers read the content of every message.
            turns = [turn | {"content": turn.get("content", "")} for turn in turns[:asked]]
        if not turns:
            raise RecordError("it has no prompt. Name the prompt's column with --text-column")
        asking = turns if isinstance(turns, str) else record.chat(turns)
        record.keep(kept)
        if isinstance(asking, Chat) and (asking.tools or asking.variables) and not self.as_text:
            what = "tools" if asking.tools else column_names.VARIABLES
            raise RecordError(
                f"it has {what}, and the first records have none, so the prompts are stored as "
                f"messages, which cannot hold them. Put a record with {what} first"
            )
        return Question(asking, _json(extra))

    def document(self, parsed: Question) -> ChatDocument:
        extra = json.loads(parsed.extra)
        answers = {name: extra.pop(name) for name in list(extra) if _ANSWER.search(fold(name))}
        for name in ("tools", column_names.VARIABLES):  # the chat has them
            extra.pop(name, None)
        if isinstance(parsed.prompt, str):
            return ChatDocument({"prompt": parsed.prompt}, None, answers, extra)
        return ChatDocument({"prompt": parsed.prompt.messages}, parsed.prompt, answers, extra)

    def passage(self, chat: Chat) -> Passage:
        return self.template.prompted(chat)

    def render(self, parsed: Question) -> Example:
        prompt = parsed.prompt
        return Example(
            parsed, self.passage(prompt) if isinstance(prompt, Chat) else Passage.plain(prompt)
        )

    def _shortened(self, question: Question, encoder: Encoder, limit: int) -> Example | None:
        """The longest ending of a prompt that fits."""
        prompt = question.prompt
        if isinstance(prompt, str):
            starts = (
                encoder.locate([prompt], exactly=False, count=False)[1].values[-limit:, 0].tolist()
            )
        else:
            starts = [at for at, turn in enumerate(prompt.messages) if turn["role"] == "user"]

        def fitting(start: int) -> Example | None:
            with suppress(TemplateError):
                example = self.render(question._replace(prompt=_ending(prompt, start)))
                if len(self.tokenized([example.passage], encoder).ids.values) <= limit:
                    return example
            return None

        first = bisect_left(starts, True, key=lambda start: fitting(start) is not None)
        return fitting(starts[first]) if first < len(starts) else None

    def _stored(self, example: Example, tokens: TokenizedPassage, encoder: Encoder) -> Any:
        """What a trainer turns into these ids, or None."""
        prompt = example.question.prompt
        if isinstance(prompt, str):
            return prompt
        if not self.as_text:
            return self.template.adapt(prompt).messages
        text = example.passage.text
        if len(encoder.staged.single.prefix):  # the trainer's tokenizer will add it again
            text = text.removeprefix(encoder.staged.named_tokens.get("bos_token", ""))
        if (
            tokens.typed_tokens and self.control_tokens != "keep"
        ):  # only `prepkit.trainer` honours that
            return text
        (again,) = tokenize([Passage.plain(text)], encoder, "keep").rows()
        return text if np.array_equal(again.ids, tokens.ids) or self.is_held_out else None

    def encode(self, examples: list[Example], encoder: Encoder) -> Encoded:
        result, limit = Encoded(), self.prompt_len or self.seq_len
        for index, tokens in enumerate(
            self.tokenized([e.passage for e in examples], encoder).rows()
        ):
            example, length = examples[index], len(tokens.ids)
            if length > limit:
                shorter = self.overlong != "drop" and self._shortened(
                    example.question, encoder, limit
                )
                if shorter:
                    example, (tokens,) = shorter, self.tokenized([shorter.passage], encoder).rows()
                elif not self.is_held_out:
                    result.dropped[index] = TOO_LONG
                    continue
            if (prompt := self._stored(example, tokens, encoder)) is None:
                result.dropped[index] = NOT_AS_TEXT
                continue
            encoder.tally.shorten(length - len(tokens.ids))
            self.count_row(encoder, len(tokens.typed_tokens), [example.passage])
            count_unknown_tokens(encoder, [tokens.ids])
            result.add(index, [tokens.ids], prompt=_json(prompt), extra=example.question.extra)
        return result
