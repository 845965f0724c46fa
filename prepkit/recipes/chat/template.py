"""A recipe's chat template, which turns chats into passages."""

import difflib
import json
import logging
import re
import shlex
from collections.abc import Container
from contextlib import suppress
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.recipes.chat import probes
from prepkit.recipes.chat.marks import TemplateError, compile_template
from prepkit.recipes.chat.messages import Chat, content_text, without_key
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.renderer import Renderer, RenderMode, cached_renderer
from prepkit.recipes.chat.turns import TAG
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")


class ChatTemplate(Struct, frozen=True, omit_defaults=True):
    """All that decides how a chat is rendered. It is part of a recipe, and so of part names."""

    source: str | None = None
    source_for_tools: str | None = None
    tokens: tuple[tuple[str, str], ...] = ()  # such as eos_token, each with its text
    variables: str = ""  # of --template-var, as a JSON object
    shortcuts: bool = True  # whether chats may be filled into skeletons
    end_tokens: tuple[str, ...] = ()  # one that ends an answer's text is taken off it

    def with_sources(self, sources_by_name: dict[str, str]) -> Self:
        """Return the template with those of some named sources that transformers would choose."""
        return replace(
            self,
            source=sources_by_name.get("default"),
            source_for_tools=sources_by_name.get("tool_use"),
        )

    def for_tokenizer(self, staged: StagedTokenizer) -> Self:
        """Return the template with a tokenizer's tokens, and with its sources if it has none."""
        template = replace(self, tokens=tuple(sorted(staged.named_tokens.items())))
        origin = "in --chat-template"
        if self.source is None:
            template = template.with_sources(staged.chat_templates)
            origin = f"of {staged.info.name}"
        for source in filter(None, (template.source, template.source_for_tools)):
            try:
                compile_template(source)
            except Exception as error:
                line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
                raise InputError(f"The template {origin} is not valid{line}: {error}") from error
        return template

    def _renderer(self, chat: Chat) -> Renderer:
        has_tools = bool(chat.tools)
        source = self.source_for_tools if has_tools and self.source_for_tools else self.source
        if source is None:
            raise TemplateError("is missing (the tokenizer has none, or none named 'default')")
        return cached_renderer(source, self.tokens, self.variables, chat.variables, has_tools)

    @property
    def _all_sources(self) -> str:
        return f"{self.source} {self.source_for_tools}"

    def mentions(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self._all_sources))

    def check_variables(self, tokenizer_name: str) -> None:
        """Warn of a variable that the template lacks, and refuse one that looks misspelled."""
        for variable in json.loads(self.variables or "{}"):
            if self.mentions(variable):
                continue
            message = f"The chat template for {tokenizer_name} has no variable {variable}."
            names = set(re.findall(r"[A-Za-z_]\w+", self._all_sources))
            if similar := difflib.get_close_matches(variable, names, n=1, cutoff=0.85):
                raise InputError(f"{message} Did you mean {similar[0]}?")
            log.warning("%s", message)

    def sample_text(self) -> str:
        """Return the text of a few probes, which shows what the template writes around turns."""
        exchange = [probes.USER, probes.ANSWER, probes.USER]
        with_call = [probes.USER, probes.CALL, probes.RESULT, probes.ANSWER, probes.USER]
        texts = []
        for chat in map(Chat, (exchange, [probes.SYSTEM, *exchange], with_call)):
            with suppress(TemplateError):
                texts.append(self._renderer(chat).text(chat))
        return "".join(texts)

    def with_end_tokens(self, staged: StagedTokenizer) -> Self:
        """Return the template with the special tokens that may end an answer as `end_tokens`."""
        ends = {staged.named_tokens.get("eos_token", "")}
        with suppress(TemplateError):
            last_ending = self._renderer(Chat([])).turn_finder.last_ending
            ends.update(TAG.findall(last_ending)[-1:])
        return replace(self, end_tokens=tuple(sorted(ends & staged.special_tokens_by_text.keys())))

    def without_typed_ends(self, chat: Chat) -> tuple[Chat, int]:
        """Take a typed end token off each answer, as the template adds one. Also count them."""
        removed = 0
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            text = content_text(message).rstrip()
            if text.endswith(self.end_tokens):
                end = max(filter(text.endswith, self.end_tokens), key=len)
                messages = chat.messages.copy()
                messages[index] = message | {"content": text.removesuffix(end)}
                chat = chat._replace(messages=messages)
                removed += 1
        return chat, removed

    def adapt(self, chat: Chat) -> Chat:
        """Return a chat just as the template is given it."""
        chat, _ = self.without_typed_ends(chat)
        return self._renderer(chat).dialect.adapt(chat)

    def render_answers(self, chat: Chat, first: int = 0, muted: Container[int] = ()) -> Passage:
        """Render a chat whose answers are trained from message `first` on, but for the `muted`."""
        chat, removed_end_tokens = self.without_typed_ends(chat)
        renderer = self._renderer(chat)
        rendered, turns = renderer.render("with turns", chat, use_skeletons=self.shortcuts)
        answers = [span for index, span in turns.items() if index >= first and index not in muted]
        passage = Passage(rendered.text, answers, rendered.from_record, is_plain=False)
        if rendered.omitted_reasoning or removed_end_tokens:
            last = len(chat.messages) - 1
            passage = passage._replace(
                omits_earlier_reasoning=bool(rendered.omitted_reasoning - {last}),
                omits_last_reasoning=last in rendered.omitted_reasoning,
                removed_end_tokens=removed_end_tokens,
            )
        return passage

    def render_prompt(self, chat: Chat, *, generation_prompt: bool = True) -> Passage:
        """Render a chat in which nothing is trained."""
        mode: RenderMode = "with generation prompt" if generation_prompt else "as it is"
        chat, removed_end_tokens = self.without_typed_ends(chat)
        rendered, _ = self._renderer(chat).render(mode, chat, use_skeletons=self.shortcuts)
        return Passage(
            rendered.text,
            answers=[],
            from_record=rendered.from_record,
            is_plain=False,
            omits_earlier_reasoning=bool(rendered.omitted_reasoning),
            removed_end_tokens=removed_end_tokens,
        )

    def renders_key(self, chat: Chat, index: int, key: str) -> bool:
        """Return whether a key of the message at `index` makes any difference to the text."""
        if self.source is None and not chat.tools:
            return False
        renderer = self._renderer(chat)
        messages = chat.messages.copy()
        messages[index] = without_key(messages[index], key)
        try:
            return renderer.text(chat) != renderer.text(chat._replace(messages=messages))
        except TemplateError:
            return True

    def require_end_token(self, staged: StagedTokenizer) -> None:
        """Refuse a template that ends an answer with a tag that is not one token.

        A tag that the tokenizer spells out ends no generation, however well it is learned.
        """
        chat = Chat([probes.USER, probes.ANSWER])
        try:
            renderer = self._renderer(chat)
            ending = renderer.turn_finder.last_ending
            text = renderer.text(chat)
        except TemplateError:  # a chat that needs the template will say so
            return
        eos = staged.named_tokens.get("eos_token")
        ending_tags = TAG.findall(ending)
        if (eos and eos in ending) or not ending_tags or not ending_tags[-1].startswith("<"):
            return
        end_tag = ending_tags[-1]
        reference = load_reference(staged)

        def is_one_token(tag: str) -> bool:
            (ids,) = reference.encode([tag + tag])
            return len(ids) <= 3  # SentencePiece may put a space before the two

        if is_one_token(end_tag):
            return
        tags = dict.fromkeys(TAG.findall(text))
        missing = [tag for tag in tags if tag.startswith("<") and not is_one_token(tag)]
        flags = shlex.join(["--add-tokens", ",".join(missing), "--eos-token", end_tag])
        raise InputError(
            f"The chat template ends an answer with {end_tag}, which is no token of "
            f"{staged.info.name}, so the model would never learn to stop. Add it: {flags}"
        )
