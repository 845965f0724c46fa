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
from prepkit.store.manifest import INPUT_IDS, Columns, Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer


def shared_length(prompt: Array, whole: Array) -> int:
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
        encoder, seq_len = self.encoder, self.recipe.seq_len
        start, end = encoder.staged.single.prefix, end_token(encoder.staged)
        # The text is encoded whole: apart, the tokens at the seam could be others.
        wholes = encoder.encode([f"{p} {a}" for p, a in zip(prompts, answers, strict=True)])
        lead, *heads = encoder.encode([self.prefix, *prompts], count=False)
        result = Encoded()
        for index, (head, whole) in enumerate(zip(heads, wholes, strict=True)):
            seam, fixed = shared_length(head, whole), shared_length(lead, whole)
            ended = np.concatenate([whole[seam:], end])
            answer = ended[: self.answer_len]  # cut, it teaches no false end
            if self.recipe.is_held_out:  # it gives a row, with as much of its question as can be
                answer = answer[: max(seq_len - len(start) - seam, seq_len // 4)]
            excess = max(len(start) + seam + len(answer) - seq_len, 0)
            if excess >= seam or (excess and excess >= seam - fixed):
                result.dropped[index] = ANSWER_TOO_LONG
            elif self.recipe.keeps(result, index, excess + len(ended) - len(answer), encoder):
                prompt = [start, whole[:fixed], whole[fixed + excess : seam]]
                ignored = np.full(sum(map(len, prompt)), IGNORE, np.int32)
                result.add(index, [*prompt, answer], labels=[ignored, answer])
        return result

    def _text_to_text(self, prompts: list[str], answers: list[str]) -> Encoded:
        encoder, staged = self.encoder, self.encoder.staged
        framer, target = (
            TemplateFiller(staged.single),
            TemplateFiller(staged.target or staged.single),
        )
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
        is_causal = self.encoder.staged.info.family == "causal"
        prompts = [self.prefix + prompt for prompt in prompts]
        return (self._causal if is_causal else self._text_to_text)(prompts, answers)


def paired_rows(
    recipe: RowRecipe,
    result: Encoded,
    index: int,
    question: Array,
    answers: list[Array],
    encoder: Encoder,
) -> list[Row] | None:
    """For an encoder: the question beside each answer, or None if the example is dropped."""
    framer = recipe.framer(encoder.staged)
    if recipe.is_held_out:  # it gives a row, however long its answers are
        space = recipe.seq_len - framer.overhead
        most = max(space - len(question), space // 4)
        encoder.tally.shorten(sum(max(len(answer) - most, 0) for answer in answers))
        answers = [answer[:most] for answer in answers]
    rooms = [recipe.seq_len - framer.overhead - len(answer) for answer in answers]
    if min(rooms) < 1:
        result.dropped[index] = ANSWER_TOO_LONG
        return None
    if not recipe.keeps(result, index, max(len(question) - min(rooms), 0), encoder):
        return None
    shorten = encoder.staged.truncation.shorten
    return [framer.fill(shorten(question, room), a) for room, a in zip(rooms, answers, strict=True)]


class Solution(RowRecipe, frozen=True, kw_only=True, tag="solution"):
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
        question, answer = text_of(fields, "question"), text_of(fields, "answer")
        return (question, answer) if question and answer else None

    def encode(self, examples: list[tuple[str, str]], encoder: Encoder) -> Encoded:
        questions, answers = [q for q, _ in examples], [a for _, a in examples]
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
    layout: ClassVar[Layout] = "masked_rows"
