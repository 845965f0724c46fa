"""Rendering a chat without running its template, by filling in a skeleton.

A skeleton is a template's own text for one sequence of roles, with a gap for each content. It is
right only for contents that the template does not look into. So it serves no chat that holds a text
which the template mentions, it is tried on awkward contents first, and it is spot-checked.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.marks import MARK_START, RenderedChat, compile_template
from prepkit.recipes.chat.messages import Chat
from prepkit.recipes.chat.turns import TurnSpans
from prepkit.tokenize.engines import EngineError

ChatWithTurns = tuple[RenderedChat, TurnSpans]

_MAX_SKELETONS = 512
_CHECK_EVERY = 256
_ALWAYS_WATCHED = ("think>", MARK_START)  # what the marks themselves react to
# Templates compare roles and keys with these words, but never a content.
_ROLES_AND_KEYS = {
    *("role", "content", "system", "developer", "user", "assistant", "model", "tool", "ipython"),
    *("function", "type", "text", "string", "name", "image", "video", "audio", "thinking"),
}
_RARE_CHARACTERS = "<>[|~"
# A template that escapes, trims or converts a content would change one of these.
_AWKWARD_TEXTS = (
    *("Say", "UP", '"so"', "it's", "<b>", "&", "\\n", "{{a}}", "%s", "\n\n\n", "\r\n", "\t"),
    *("\u00c9\u00df", "\u706f", "\U0001f30a", "   ", "1.", "# h", "`c`", "/", ":"),
)
_LONG_TEXT = "long words " * 999


def _mentioned_texts(
    node: Any, *, is_printed: bool = False, is_joined: bool = False
) -> Iterator[str]:
    """Yield the texts in a Jinja syntax tree that the template may look for in a content.

    `is_printed` says that the node's value only goes to the output, and `is_joined` that it is
    added to another text.
    """
    kind = type(node).__name__
    if kind == "Const" and isinstance(node.value, str):
        is_separator = is_joined and len(node.value.strip()) < 2
        if not (is_printed or is_separator):
            yield node.value
        return

    method = getattr(node.node, "attr", "") if kind == "Call" else ""
    if method.endswith("strip") or (kind == "Filter" and node.name == "trim"):
        # Each character that is stripped counts by itself. White space is part of a chat's shape.
        characters = "".join(chain.from_iterable(map(_mentioned_texts, node.args)))
        yield from (character for character in characters if not character.isspace())
        if node.node:
            yield from _mentioned_texts(node.node, is_joined=is_joined)
        return

    for child in node.iter_child_nodes():
        is_constant_key = (
            kind == "Getitem" and child is node.arg and type(child).__name__ == "Const"
        )
        if is_constant_key:
            continue
        is_operand = kind in ("Add", "Concat")
        is_branch = kind == "CondExpr" and child is not node.test
        yield from _mentioned_texts(
            child,
            is_printed=kind == "Output" or (is_printed and (is_operand or is_branch)),
            is_joined=is_operand or (is_joined and is_branch),
        )


def _telltale(text: str) -> str:
    """Return a text's rare character, which is far quicker to look for, or else all of it."""
    return next((character for character in _RARE_CHARACTERS if character in text), text)


class _Skeleton(NamedTuple):
    """A template's text for one shape of chat."""

    pieces: list[str]  # the template's own texts, with "" for a content between each two
    content_order: list[int]  # the index of the message whose content fills each gap
    # For each turn: its message's index, then its start and its end as a piece and an offset in it.
    turns: list[tuple[int, int, int, int, int]]

    def fill(self, contents: list[str]) -> ChatWithTurns:
        """Return the chat that has these contents, which have no white space around them."""
        pieces = self.pieces.copy()
        pieces[1::2] = map(contents.__getitem__, self.content_order)
        starts = [0, *accumulate(map(len, pieces))]
        turns = {
            index: (starts[first_piece] + start, starts[last_piece] + stop)
            for index, first_piece, start, last_piece, stop in self.turns
        }
        from_record = list(zip(starts[1::2], starts[2::2], strict=False))
        return RenderedChat("".join(pieces), [], from_record, set()), turns


def _skeleton_of(rendered: RenderedChat, turns: TurnSpans, contents: list[str]) -> _Skeleton | None:
    """Return a rendered chat's skeleton, or None unless it has each content once and unchanged."""
    spans = [(span.start, span.stop) for span in rendered.first_spans]
    content_order = [span.message_index for span in rendered.first_spans]
    if spans != rendered.from_record or sorted(content_order) != list(range(len(contents))):
        return None
    edges = [0, *chain.from_iterable(spans), len(rendered.text)]
    pieces = [rendered.text[start:stop] for start, stop in pairwise(edges)]
    pieces[1::2] = [""] * len(spans)

    def piece_and_offset(position: int) -> tuple[int, int]:
        contents_before = sum(stop <= position for _, stop in spans)
        piece = 2 * contents_before
        return piece, position - edges[piece]

    turn_edges = [
        (index, *piece_and_offset(start), *piece_and_offset(stop))
        for index, (start, stop) in turns.items()
    ]
    skeleton = _Skeleton(pieces, content_order, turn_edges)
    filled, filled_turns = skeleton.fill(contents)
    is_same = filled.text == rendered.text and filled.from_record == spans and filled_turns == turns
    return skeleton if is_same else None


class Skeletons:
    """The skeletons of one template. `render` runs the template itself, which is slow but sure."""

    def __init__(
        self, source: str, variables: Iterable[object], render: Callable[[Chat], ChatWithTurns]
    ) -> None:
        syntax_tree = compile_template(source).environment.parse(source)
        texts = {*_mentioned_texts(syntax_tree), *_ALWAYS_WATCHED}
        texts.update(value for value in variables if isinstance(value, str))
        texts -= {"", *_ROLES_AND_KEYS}
        self._ignores_case = "lower" in source or "upper" in source
        self._watched = set(map(str.casefold, texts)) if self._ignores_case else texts
        self._telltales = set(map(_telltale, self._watched))
        self._render = render
        self._by_shape: dict[object, _Skeleton | None] = {}
        self._chats_filled = 0

    def _is_watched(self, text: str) -> bool:
        """Return whether a text holds any that the template may look for."""
        holds = (text.casefold() if self._ignores_case else text).__contains__
        return any(map(holds, self._telltales)) and any(map(holds, self._watched))

    def _skeleton_with(self, chat: Chat, contents: list[str]) -> _Skeleton | None:
        """Return the skeleton of a chat that is given other contents, in the same white space."""
        messages = []
        for message, content in zip(chat.messages, contents, strict=True):
            old = message["content"]
            messages.append(message | {"content": old.replace(old.strip(), content, 1)})
        return _skeleton_of(*self._render(chat._replace(messages=messages)), contents)

    def _learn(self, chat: Chat, contents: list[str]) -> _Skeleton | None:
        """Return a chat's skeleton, if very short contents and awkward ones give the same one."""
        awkward = "".join(text for text in _AWKWARD_TEXTS if not self._is_watched(text)).strip()
        trials = (
            ["a"] * len(contents),
            [f"{awkward} {_LONG_TEXT}{awkward}{number}" for number in range(len(contents))],
        )
        try:
            skeleton = self._skeleton_with(chat, contents)
            if skeleton and all(self._skeleton_with(chat, trial) == skeleton for trial in trials):
                return skeleton
        except RecordError:  # it is raised again if the chat itself is at fault
            pass
        return None

    def _fill(self, chat: Chat) -> ChatWithTurns | None:
        """Render a chat by its skeleton, or return None if it cannot have one."""
        shape = []
        contents = []
        for message in chat.messages:
            content = message.get("content")
            if len(message) != 2 or type(content) is not str:
                return None
            stripped = content.strip()
            if not stripped:
                return None
            contents.append(stripped)
            if len(stripped) == len(content):
                shape.append(message["role"])
            else:  # the white space around a content is part of the shape, as templates trim it
                before, _, after = content.partition(stripped)
                shape.append((message["role"], before, after))

        all_text = "\0".join([message["content"] for message in chat.messages])
        if self._is_watched(all_text):
            return None
        if not all_text.isascii():
            try:
                all_text.encode()
            except UnicodeEncodeError:  # the sandbox reports it
                return None

        key = tuple(shape)
        if key not in self._by_shape and len(self._by_shape) < _MAX_SKELETONS:
            self._by_shape[key] = self._learn(chat, contents)
        skeleton = self._by_shape.get(key)
        return skeleton.fill(contents) if skeleton else None

    def render(self, chat: Chat) -> ChatWithTurns:
        """Render a chat, by a skeleton if it can have one. Raises EngineError on a mismatch."""
        filled = None if chat.tools else self._fill(chat)
        if filled is None:
            return self._render(chat)
        self._chats_filled += 1
        if self._chats_filled % _CHECK_EVERY == 0:
            rendered, turns = filled
            expected, expected_turns = self._render(chat)
            if rendered.text != expected.text or turns != expected_turns:
                raise EngineError("a chat's skeleton gave another text than its template")
        return filled
