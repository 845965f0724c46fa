"""One template's source, compiled, with all that probes have shown of it."""

import json
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

from prepkit.recipes.chat import probes
from prepkit.recipes.chat.dialect import Dialect
from prepkit.recipes.chat.marks import RenderedChat, Sandbox, TemplateError, render_marked
from prepkit.recipes.chat.messages import Chat, Message
from prepkit.recipes.chat.skeletons import ChatWithTurns, Skeletons
from prepkit.recipes.chat.tools import tool_name
from prepkit.recipes.chat.turns import TurnFinder

# Whether the assistant's turns are looked for, or a generation prompt is added, or neither.
RenderMode = Literal["with turns", "with generation prompt", "as it is"]


class Renderer:
    """Renders chats with one template and one set of variables, all with tools or all without."""

    def __init__(self, source: str, variables: dict[str, Any], *, with_tools: bool) -> None:
        self._source = source
        self._variables = variables
        self._sandbox = Sandbox(source, variables)
        self._probe_tools = [probes.TOOL] if with_tools else None
        self._skeletons: dict[RenderMode, Skeletons] = {}
        self.dialect = Dialect.probe(self._sandbox, self._probe_tools)

    def _render_probe(self, messages: list[Message], generation_prompt: bool) -> RenderedChat:
        chat = self.dialect.adapt(Chat(messages, self._probe_tools))
        return render_marked(self._sandbox, chat, generation_prompt)

    @cached_property
    def _shows_tools(self) -> bool:
        probe = self._render_probe([probes.USER], generation_prompt=True)
        return probes.FUNCTION_NAME in probe.text

    @cached_property
    def turn_finder(self) -> TurnFinder:
        return TurnFinder(self._render_probe, self._variables.get("eos_token", ""))

    def text(self, chat: Chat) -> str:
        """Return a chat's text, with no check that all of the chat is in it."""
        return self._sandbox.render(self.dialect.adapt(chat))

    def _run_template(self, mode: RenderMode, chat: Chat) -> ChatWithTurns:
        generation_prompt = mode == "with generation prompt"
        rendered = render_marked(self._sandbox, self.dialect.adapt(chat), generation_prompt)
        if chat.tools:
            names_all_tools = all(tool_name(tool) in rendered.text for tool in chat.tools)
            if not (self._shows_tools and names_all_tools):
                raise TemplateError("leaves out the tool list")
        turns = self.turn_finder.find(rendered, chat.messages) if mode == "with turns" else {}
        return rendered, turns

    def render(self, mode: RenderMode, chat: Chat, *, use_skeletons: bool) -> ChatWithTurns:
        """Render a chat. Raises TemplateError if the template leaves part of it out."""
        if not use_skeletons:
            return self._run_template(mode, chat)
        if mode not in self._skeletons:
            run_template = partial(self._run_template, mode)
            self._skeletons[mode] = Skeletons(self._source, self._variables.values(), run_template)
        return self._skeletons[mode].render(chat)


@lru_cache(maxsize=256)
def cached_renderer(
    source: str,
    named_tokens: tuple[tuple[str, str], ...],
    variables_of_job: str,
    variables_of_record: str,
    with_tools: bool,
) -> Renderer:
    """Return the renderer of a template. Both sets of variables are JSON objects, or empty."""
    variables: dict[str, Any] = dict(named_tokens)
    variables |= json.loads(variables_of_job or "{}")
    variables |= json.loads(variables_of_record or "{}")
    return Renderer(source, variables, with_tools=with_tools)
