"""Chats with no rendering: a template's own text for a sequence of roles, around any contents.

That holds only for contents that the template does not look into. So a skeleton serves no chat that
holds a text which the template mentions, is tried on hostile contents first, and is spot-checked.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.marks import Marked, compile_template
from prepkit.recipes.chat.messages import Chat
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.literals import Span

Turns = dict[int, Span]
Render = Callable[[Chat], tuple[Marked, Turns]]

_MAX_SKELETONS = 512
_CHECK_EVERY = 256
_ALWAYS_WATCHED = ("think>", "~pk")  # what the marks themselves react to
# Templates compare roles and keys with these, and no content.
_NAMES = {
    *("role", "content", "system", "developer", "user", "assistant", "model", "tool", "ipython"),
    *("function", "type", "text", "string", "name", "image", "video", "audio", "thinking"),
}
_RARE_CHARACTERS = "<>[|~"
_HOSTILE = ("Say", "UP", '"so"', "it's", "<b>", "&", "\\n", "{{a}}", "%s", "\n\n\n", "\r\n", "\t")
_HOSTILE_SCRIPTS = ("\u00c9\u00df", "\u706f", "\U0001f30a", "   ", "1.", "# h", "`c`", "/", ":")


def _mentioned(node: Any, is_printed: bool = False, is_joined: bool = False) -> Iterator[str]:
    """The texts in a template's syntax tree, but for those that can only be printed."""
    kind = type(node).__name__
    if kind == "Const" and isinstance(node.value, str):
        if not (is_printed or (is_joined and len(node.value.strip()) < 2)):
            yield node.value
        return
    method = getattr(node.node, "attr", "") if kind == "Call" else ""
    if method.endswith("strip") or (kind == "Filter" and node.name == "trim"):
        yield from "".join("".join(chain.from_iterable(map(_mentioned, node.args))).split())
        yield from _mentioned(node.node, is_joined=is_joined) if node.node else ()
        return
    for child in node.iter_child_nodes():
        is_value = kind in ("Add", "Concat") or (kind == "CondExpr" and child is not node.test)
        if not (kind == "Getitem" and child is node.arg and type(child).__name__ == "Const"):
            prints = kind == "Output" or (is_printed and is_value)
            yield from _mentioned(child, prints, is_value and (is_joined or kind != "CondExpr"))


def _telltale(text: str) -> str:
    """Return a text's rare character, which is far quicker to look for, or else all of it."""
    return next((character for character in _RARE_CHARACTERS if character in text), text)


class _Skeleton(NamedTuple):
    pieces: list[str]  # the template's own text: before, between and after the contents
    owners: list[int]  # the message of each content
    turns: dict[int, tuple[Span, Span]]  # each edge as a piece, and a place in that piece

    def fill(self, cores: list[str]) -> tuple[str, list[Span], Turns]:
        parts = [""] * (2 * len(self.pieces) - 1)
        parts[::2], parts[1::2] = self.pieces, [cores[owner] for owner in self.owners]
        starts = [0, *accumulate(map(len, parts))]
        turns = {
            owner: (starts[2 * first] + start, starts[2 * last] + stop)
            for owner, ((first, start), (last, stop)) in self.turns.items()
        }
        return "".join(parts), list(zip(starts[1::2], starts[2::2], strict=False)), turns


def _skeleton_of(marked: Marked, turns: Turns, cores: list[str]) -> _Skeleton | None:
    spans = [place[:2] for place in marked.places]
    owners = [place.owner for place in marked.places]
    if spans != marked.written or sorted(owners) != list(range(len(cores))):
        return None
    edges = [0, *chain.from_iterable(spans), len(marked.text)]
    pieces = [marked.text[start:stop] for start, stop in pairwise(edges)][::2]

    def place(at: int) -> Span:
        piece = sum(stop <= at for _, stop in spans)
        return piece, at - edges[2 * piece]

    found = _Skeleton(pieces, owners, {n: (place(a), place(b)) for n, (a, b) in turns.items()})
    return found if found.fill(cores) == (marked.text, marked.written, turns) else None


class Skeletons:
    """Of one template, in one way of rendering. `render` is the slow, certain way."""

    def __init__(self, source: str, values: Iterable[object], render: Render) -> None:
        tree = compile_template(source).environment.parse(source)
        texts = {*_mentioned(tree), *(v for v in values if isinstance(v, str)), *_ALWAYS_WATCHED}
        self._ignores_case = "lower" in source or "upper" in source
        self._watched = sorted(filter(None, map(self._cased, texts - _NAMES)))
        self._telltales = set(map(_telltale, self._watched))
        self._render, self._filled = render, 0
        self._known: dict[object, _Skeleton | None] = {}

    def _cased(self, text: str) -> str:
        return text.casefold() if self._ignores_case else text

    def _is_watched(self, text: str) -> bool:
        holds = self._cased(text).__contains__
        return any(map(holds, self._telltales)) and any(map(holds, self._watched))

    def _learn(self, chat: Chat, cores: list[str]) -> _Skeleton | None:
        hostile = "".join(w for w in _HOSTILE + _HOSTILE_SCRIPTS if not self._is_watched(w)).strip()
        try:
            skeleton = _skeleton_of(*self._render(chat), cores)
            for text in ("a", f"{hostile} {'long words ' * 999}{hostile}") if skeleton else ():
                others = [text + str(number) * (text != "a") for number in range(len(cores))]
                messages = [
                    message | {"content": message["content"].replace(core, other, 1)}
                    for message, core, other in zip(chat.messages, cores, others, strict=True)
                ]
                if (
                    _skeleton_of(*self._render(chat._replace(messages=messages)), others)
                    != skeleton
                ):
                    return None
        except RecordError:
            return None
        return skeleton

    def _by_skeleton(self, chat: Chat) -> tuple[Marked, Turns] | None:
        shape: list[object] = []
        contents = []
        cores = []
        for message in chat.messages:
            content = message.get("content")
            if len(message) != 2 or type(content) is not str or not (core := content.strip()):
                return None
            # The white space around a content is part of the skeleton, as templates trim it.
            shape += message["role"], len(core) == len(content) or content.partition(core)[::2]
            contents.append(content)
            cores.append(core)
        if self._is_watched(whole := "\0".join(contents)):
            return None
        try:
            whole.isascii() or whole.encode()
        except UnicodeEncodeError:
            return None
        if (key := tuple(shape)) not in self._known and len(self._known) < _MAX_SKELETONS:
            self._known[key] = self._learn(chat, cores)
        if (skeleton := self._known.get(key)) is None:
            return None
        text, written, turns = skeleton.fill(cores)
        return Marked(text, [], written, set()), turns

    def render(self, chat: Chat) -> tuple[Marked, Turns]:
        if chat.tools or (found := self._by_skeleton(chat)) is None:
            return self._render(chat)
        self._filled += 1
        if not self._filled % _CHECK_EVERY:
            marked, turns = self._render(chat)
            if (marked.text, turns) != (found[0].text, found[1]):
                raise EngineError("a chat's skeleton gave another text than its template")
        return found
