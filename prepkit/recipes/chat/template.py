"""A chat template: choosing it, turning chats into passages with it, and those into ids."""

import difflib
import json
import re
import shlex
from collections.abc import Container
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.recipes.chat import probes
from prepkit.recipes.chat.marks import (
    Marked,
    Sandbox,
    TemplateError,
    compile_template,
    render_marked,
)
from prepkit.recipes.chat.messages import Chat, Message, content_text, tool_name
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.probes import Dialect
from prepkit.recipes.chat.skeletons import Skeletons, Turns
from prepkit.recipes.chat.turns import TAG, TurnFinder
from prepkit.recipes.options import TEMPLATE_SUFFIXES
from prepkit.sources.sampling import SlicedData
from prepkit.tokenize.aliases import parse_model
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import StagedTokenizer
from prepkit.tokenize.staging import stage_tokenizers

_MODEL_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def _borrowed(name: str, data: SlicedData) -> dict[str, str]:
    try:
        (staged,) = stage_tokenizers([parse_model(name)], data.save_dir, data.mirror).values()
    except InputError as error:
        raise InputError(f"--chat-template {name} is no file, and not chatml. {error}") from None
    if "default" not in staged.chat_templates:
        raise InputError(f"--chat-template {name}: that tokenizer has no chat template either.")
    return staged.chat_templates


def find_templates(name: str, data: SlicedData | None = None) -> dict[str, str]:
    """Those of --chat-template, by their names: a file's, ChatML, or another model's."""
    path = Path(name[:4000]).expanduser()
    if name == "chatml":
        return {"default": resources.files(__package__).joinpath("chatml.jinja").read_text("utf-8")}
    try:
        return {"default": path.read_text(encoding="utf-8-sig")}
    except (OSError, ValueError) as error:
        is_missing = isinstance(error, FileNotFoundError) and _MODEL_NAME.fullmatch(name)
        is_model = is_missing and not name.endswith(TEMPLATE_SUFFIXES)
        if data and (is_model or isinstance(error, IsADirectoryError)):
            return _borrowed(name, data)
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise InputError(
            f"Cannot read --chat-template {name[:200]}: {reason}. Name a Jinja file, chatml, or a "
            "model that has a template."
        ) from error


Way = Literal["answered", "asking", "whole"]  # with its turns; with a generation prompt; neither


class _Renderer:
    """One template's source, and what probes have shown of it."""

    def __init__(self, source: str, variables: dict[str, Any], with_tools: bool) -> None:
        self._sandbox, self._eos = Sandbox(source, variables), variables.get("eos_token", "")
        self._tools = [probes.TOOL] if with_tools else None
        self.dialect = Dialect.of(self._sandbox, self._tools)
        self._new_skeletons = partial(Skeletons, source, variables.values())
        self._skeletons: dict[Way, Skeletons] = {}

    def _probe(self, messages: list[Message], generation_prompt: bool) -> Marked:
        chat = self.dialect.adapt(Chat(messages, self._tools))
        return render_marked(self._sandbox, chat, generation_prompt)

    @cached_property
    def _shows_tools(self) -> bool:
        return probes.FUNCTION in self._probe([probes.USER], True).text

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(self._probe, self._eos)

    def text(self, chat: Chat) -> str:
        return self._sandbox.render(self.dialect.adapt(chat))

    def _render(self, way: Way, chat: Chat) -> tuple[Marked, Turns]:
        marked = render_marked(self._sandbox, self.dialect.adapt(chat), way == "asking")
        names = map(tool_name, chat.tools or [])
        if chat.tools and not (self._shows_tools and all(name in marked.text for name in names)):
            raise TemplateError("leaves out the tool list")
        return marked, self.turns.find(marked, chat.messages) if way == "answered" else {}

    def render(self, way: Way, chat: Chat, shortcuts: bool) -> tuple[Marked, Turns]:
        if not shortcuts:
            return self._render(way, chat)
        if way not in self._skeletons:
            self._skeletons[way] = self._new_skeletons(partial(self._render, way))
        return self._skeletons[way].render(chat)


@lru_cache(maxsize=256)
def _renderer(
    source: str, tokens: tuple[tuple[str, str], ...], variables: tuple[str, ...], with_tools: bool
) -> _Renderer:
    given = {name: value for text in variables if text for name, value in json.loads(text).items()}
    return _Renderer(source, dict(tokens) | given, with_tools)


class ChatTemplate(Struct, frozen=True, omit_defaults=True):
    """All that decides how a chat is rendered. It is part of a recipe, and so of part names."""

    source: str | None = None
    source_for_tools: str | None = None
    tokens: tuple[tuple[str, str], ...] = ()
    variables: str = ""  # of --template-var, as a JSON object
    shortcuts: bool = True  # see skeletons.py
    end_tokens: tuple[str, ...] = ()  # one that ends an answer's text is taken off it

    def for_tokenizer(self, staged: StagedTokenizer) -> Self:
        """The template of --chat-template, or else those that transformers would choose."""
        given, named = self.source, staged.chat_templates
        template = replace(self, tokens=tuple(sorted(staged.named_tokens.items())))
        if given is None:
            template = replace(
                template, source=named.get("default"), source_for_tools=named.get("tool_use")
            )
        for source in filter(None, (template.source, template.source_for_tools)):
            try:
                compile_template(source)
            except Exception as error:
                line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
                whose = f"of {staged.info.name}" if given is None else "in --chat-template"
                raise InputError(f"The template {whose} is not valid{line}: {error}") from error
        return template

    def _renderer(self, chat: Chat) -> _Renderer:
        source = (chat.tools and self.source_for_tools) or self.source
        if source is None:
            raise TemplateError("is missing (the tokenizer has none, or none named 'default')")
        return _renderer(source, self.tokens, (self.variables, chat.variables), bool(chat.tools))

    def mentions(self, variable: str) -> bool:
        return bool(
            re.search(rf"\b{re.escape(variable)}\b", f"{self.source} {self.source_for_tools}")
        )

    def misspelled(self, variable: str) -> str | None:
        """Return the name in the template that a variable which it lacks may be a slip for."""
        names = set(re.findall(r"[A-Za-z_]\w+", f"{self.source} {self.source_for_tools}"))
        return next(iter(difflib.get_close_matches(variable, names, n=1, cutoff=0.85)), None)

    def framing_text(self) -> str:
        """Return a chat as far as the template writes it alike around every kind of turn."""
        texts = []
        plain = [probes.USER, probes.ANSWER, probes.USER]
        with_call = [probes.USER, probes.CALL, probes.RESULT, probes.ANSWER, probes.USER]
        for messages in (plain, [probes.SYSTEM, *plain], with_call):
            with suppress(TemplateError):
                texts.append(self._renderer(Chat(messages)).text(Chat(messages)))
        return "".join(texts)

    def absorbing(self, staged: StagedTokenizer) -> Self:
        """Return the template with its `end_tokens`."""
        ends = {staged.named_tokens.get("eos_token", "")}
        with suppress(TemplateError):
            ends.update(TAG.findall(self._renderer(Chat([])).turns.ending)[-1:])
        return replace(self, end_tokens=tuple(sorted(ends & staged.special_tokens_by_text.keys())))

    def without_typed_ends(self, chat: Chat) -> tuple[Chat, int]:
        """Take a typed end token off each answer, as the template adds one. Count them."""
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
        return self._renderer(chat).dialect.adapt(self.without_typed_ends(chat)[0])

    def answered(self, chat: Chat, first: int = 0, muted: Container[int] = ()) -> Passage:
        """A whole chat, with the assistant's turns from message `first` on, but the `muted`."""
        chat, absorbed = self.without_typed_ends(chat)
        marked, turns = self._renderer(chat).render("answered", chat, self.shortcuts)
        answers = [span for index, span in turns.items() if index >= first and index not in muted]
        omitted = marked.omitted_reasoning
        last = omitted & {len(chat.messages) - 1}
        return Passage(
            marked.text, answers, marked.written, False, bool(omitted - last), bool(last), absorbed
        )

    def prompted(self, chat: Chat, *, generation_prompt: bool = True) -> Passage:
        """A chat in which nothing is trained."""
        way: Way = "asking" if generation_prompt else "whole"
        chat, absorbed = self.without_typed_ends(chat)
        marked, _ = self._renderer(chat).render(way, chat, self.shortcuts)
        is_omitted = bool(marked.omitted_reasoning)
        return Passage(marked.text, [], marked.written, False, is_omitted, False, absorbed)

    def shows(self, chat: Chat, index: int, key: str) -> bool:
        """Whether a message's key makes any difference to the text."""
        if self.source is None and not chat.tools:
            return False
        messages, renderer = chat.messages.copy(), self._renderer(chat)
        messages[index] = {name: v for name, v in messages[index].items() if name != key}
        try:
            return renderer.text(chat) != renderer.text(chat._replace(messages=messages))
        except TemplateError:
            return True

    def require_end_token(self, staged: StagedTokenizer) -> None:
        """A tag that the tokenizer spells out ends no generation, however well it is learned."""
        chat = Chat([probes.USER, probes.ANSWER])
        try:
            renderer = self._renderer(chat)
            ending, text = renderer.turns.ending, renderer.text(chat)
        except TemplateError:  # a chat that needs it will say so
            return
        eos, tags = staged.named_tokens.get("eos_token"), TAG.findall(ending)
        if (eos and eos in ending) or not tags or not tags[-1].startswith("<"):
            return
        encode = load_reference(staged).encode
        # SentencePiece may put a space before it.
        missing = [t for t in dict.fromkeys(TAG.findall(text)) if len(encode([t + t])[0]) > 3]
        if tags[-1] in missing:
            added = ",".join(tag for tag in missing if tag.startswith("<"))
            flags = shlex.join(["--add-tokens", added, "--eos-token", tags[-1]])
            raise InputError(
                f"The chat template ends an answer with {tags[-1]}, which is no token of "
                f"{staged.info.name}, so the model would never learn to stop. Add it: {flags}"
            )
