"""A prompt and its answer, with the loss on the answer alone.

A long prompt loses its start, because its end leads into the answer. An answer that leaves no room
for a prompt is dropped, or in a held-out split cut.
"""

from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import asdict

from prepkit.kernels.columns import IGNORE, Array
from prepkit.recipes.base import ANSWER_TOO_LONG, RowRecipe, end_token
from prepkit.recipes.encoded import Encoded, Row, framed_inputs, written_labels
from prepkit.recipes.options import POLICIES
from prepkit.sources.fields.lookup import text_of
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer


def common_prefix_length(prompt: Array, whole: Array) -> int:
    """Return how many ids the two have in common at their start."""
    length = min(len(prompt), len(whole))
    different = np.flatnonzero(prompt[:length] != whole[:length])
    return int(different[0]) if len(different) else length


class Prompting(NamedTuple):
    """How prompts and answers become rows, for one recipe and one tokenizer."""

    recipe: RowRecipe
    encoder: Encoder
    keep_start: bool = False  # an encoder-decoder's long input loses its end, as its tokenizer cuts
    prefix: str = ""  # it starts every prompt, and is never cut
    answer_len: int | None = None  # a longer answer is cut, and not dropped

    def _causal(self, prompts: list[str], answers: list[str]) -> Encoded:
        """Make one row of each prompt and its answer, with labels on the answer alone."""
        encoder = self.encoder
        seq_len = self.recipe.seq_len
        start_ids = encoder.staged.single.prefix
        end_ids = end_token(encoder.staged)
        # The text is encoded whole: apart, the tokens where the two meet could be others.
        texts = [f"{prompt} {answer}" for prompt, answer in zip(prompts, answers, strict=True)]
        all_text_ids = encoder.encode(texts)
        prefix_ids, *all_prompt_ids = encoder.encode([self.prefix, *prompts], count=False)
        result = Encoded()
        for index, (prompt_ids, ids) in enumerate(zip(all_prompt_ids, all_text_ids, strict=True)):
            prompt_end = common_prefix_length(prompt_ids, ids)
            prefix_end = common_prefix_length(prefix_ids, ids)
            whole_answer = np.concatenate([ids[prompt_end:], end_ids])
            answer = whole_answer[: self.answer_len]  # a cut answer has no end token
            if self.recipe.is_held_out:  # it gives a row, with as much of its question as can be
                answer = answer[: max(seq_len - len(start_ids) - prompt_end, seq_len // 4)]
            excess = max(len(start_ids) + prompt_end + len(answer) - seq_len, 0)
            lost = excess + len(whole_answer) - len(answer)
            loses_whole_prompt = excess > 0 and excess >= prompt_end - prefix_end
            if prompt_end == 0 or loses_whole_prompt:
                result.dropped[index] = ANSWER_TOO_LONG
            elif self.recipe.keeps(result, index, lost, encoder):
                prompt = [start_ids, ids[:prefix_end], ids[prefix_end + excess : prompt_end]]
                ignored = np.full(sum(map(len, prompt)), IGNORE, np.int32)
                result.add(index, [*prompt, answer], labels=[ignored, answer])
        return result

    def _text_to_text(self, prompts: list[str], answers: list[str]) -> Encoded:
        """Make each prompt an encoder's input, and its answer the decoder's labels."""
        encoder = self.encoder
        framer = TemplateFiller(encoder.staged.single)
        target = TemplateFiller(encoder.staged.target or encoder.staged.single)
        room = self.recipe.seq_len - framer.overhead
        answer_room = (self.answer_len or self.recipe.seq_len) - target.overhead
        result = Encoded()
        pairs = zip(encoder.encode(prompts), encoder.encode_targets(answers), strict=True)
        for index, (prompt, answer) in enumerate(pairs):
            lost = max(len(prompt) - room, 0) + max(len(answer) - answer_room, 0)
            if len(answer) > answer_room and not (self.answer_len or self.recipe.is_held_out):
                result.dropped[index] = ANSWER_TOO_LONG
            elif self.recipe.keeps(result, index, lost, encoder):
                row = framer.fill(prompt[:room] if self.keep_start else prompt[-room:])
                result.add(index, row, labels=target.fill(answer[:answer_room]))
        return result

    def rows(self, prompts: list[str], answers: list[str]) -> Encoded:
        prompts = [self.prefix + prompt for prompt in prompts]
        if self.encoder.staged.info.family == "causal":
            return self._causal(prompts, answers)
        return self._text_to_text(prompts, answers)


def paired_rows(
    recipe: RowRecipe,
    result: Encoded,
    index: int,
    question: Array,
    answers: list[Array],
    encoder: Encoder,
) -> list[Row] | None:
    """Return an encoder's pair of the question with each answer.

    If there is no room for them, mark example `index` as dropped in `result`, and return None.
    """
    framer = recipe.framer(encoder.staged)
    if recipe.is_held_out:  # it gives a row, however long its answers are
        space = recipe.seq_len - framer.overhead
        max_answer = max(space - len(question), space // 4)
        encoder.tally.shorten(sum(max(len(answer) - max_answer, 0) for answer in answers))
        answers = [answer[:max_answer] for answer in answers]
    rooms = [recipe.seq_len - framer.overhead - len(answer) for answer in answers]
    if min(rooms) < 1:
        result.dropped[index] = ANSWER_TOO_LONG
        return None
    if not recipe.keeps(result, index, max(len(question) - min(rooms), 0), encoder):
        return None
    shorten = encoder.staged.truncation.shorten
    return [
        framer.fill(shorten(question, room), answer)
        for room, answer in zip(rooms, answers, strict=True)
    ]


class Solution(RowRecipe, frozen=True, kw_only=True, tag="solution"):
    """A question and its worked answer, as in GSM8K. Only the catalogue's tasks use it."""

    options: ClassVar = POLICIES
    keeps_whole_questions: ClassVar = True

    @property
    def text_fields(self) -> list[str]:
        return ["question", "answer"]

    def for_family(self, staged: StagedTokenizer) -> "Solution":
        return MaskedSolution(**asdict(self)) if staged.info.family == "encoder" else self

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        is_encoder = tokenizer.family == "encoder"
        return framed_inputs(tokenizer) if is_encoder else INPUT_IDS | written_labels(tokenizer)

    def read(self, fields: Fields) -> tuple[str, str] | None:
        question = text_of(fields, "question")
        answer = text_of(fields, "answer")
        return (question, answer) if question and answer else None

    def encode(self, examples: list[tuple[str, str]], encoder: Encoder) -> Encoded:
        questions = [question for question, _ in examples]
        answers = [answer for _, answer in examples]
        if encoder.staged.info.family != "encoder":
            prompts = [f"Question: {question}\nAnswer:" for question in questions]
            return Prompting(self, encoder).rows(prompts, answers)
        result = Encoded(self.framer(encoder.staged))
        pairs = zip(encoder.encode(questions), encoder.encode(answers), strict=True)
        for index, (question, answer) in enumerate(pairs):
            if paired := paired_rows(self, result, index, question, [answer], encoder):
                result.add(index, paired[0])
        return result


class MaskedSolution(Solution, frozen=True, kw_only=True, tag="masked_solution"):
    """A question and its answer as an encoder's pair, which is masked when it is loaded."""

    layout: ClassVar[Layout] = "masked_rows"
