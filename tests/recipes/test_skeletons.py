"""A chat that is not rendered gets the text and the turns that rendering gives."""

import random
from pathlib import Path

import pytest
import trl
from msgspec.structs import replace
from support import EVERYTHING, auto_tokenizer
from support.chats import chat

from prepkit.recipes.chat import skeletons
from prepkit.recipes.chat.marks import Sandbox, TemplateError
from prepkit.recipes.chat.messages import Chat
from prepkit.recipes.chat.template import ChatTemplate

TEMPLATES = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
TOKENS = (("bos_token", "<s>"), ("eos_token", "</s>"))
WORDS = ["fog", "Fog at Wick", "user", " ", "\n", "\n\n", "灯", '"', "<b>", "</think>", "<think>"]
WORDS += ["<tool_response>", "</tool_response>", "/no_think", "</s>", "<|im_end|>", "{}", "\t"]
CHATML = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ %s }}<|im_end|>{%% endfor %%}"


def outcome(template, messages):
    try:
        return template.render_answers(Chat(messages)), template.render_prompt(Chat(messages[:-1]))
    except TemplateError as error:
        return str(error)


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("path", TEMPLATES[:: 1 if EVERYTHING else 12], ids=lambda path: path.stem)
def test_real_templates(path):
    template, draw = ChatTemplate(path.read_text(), tokens=TOKENS), random.Random(0)

    def text():
        return "".join(map(draw.choice, (["a", "a", *WORDS], WORDS[:9], "z", ["", "", " "])))

    for _ in range(60):
        turns = [text() for _ in range(draw.choice((2, 4)))]
        messages = chat(*turns, system=draw.choice((None, text())))
        assert outcome(template, messages) == outcome(replace(template, shortcuts=False), messages)


def test_ordinary_chats_are_seldom_rendered(monkeypatch):
    template = ChatTemplate(TEMPLATES[0].with_name("qwen3.jinja").read_text(), tokens=TOKENS)
    calls, render = [], Sandbox.render
    template.render_answers(Chat(chat("First", "one")))
    monkeypatch.setattr(Sandbox, "render", lambda *given: calls.append(1) or render(*given))
    for number in range(1000):
        template.render_answers(Chat(chat(f"Is {number}\n\nthe user's?", "Yes")))
    assert 0 < len(calls) < 12


@pytest.mark.parametrize(
    "shown",
    [
        "m.content ~ ('!' if 'urgent' in m.content else '')",
        "m.content ~ ('!' if 'urgent' in m.content | lower else '')",
        "m.content ~ ('!' if m.content | length > 20 else '')",
        "m.content.replace('urgent', 'calm')",
    ],
)
def test_a_template_that_looks_into_a_content_is_rendered(shown):
    template = ChatTemplate(CHATML % shown)
    for text in ("Fog", "urgent", "URGENT", "A text that is long enough"):
        messages = chat(text, "Yes")
        assert outcome(template, messages) == outcome(replace(template, shortcuts=False), messages)


def test_a_failed_spot_check_builds_the_part_again_by_rendering(build, tmp_path, monkeypatch):
    """A skeleton that is wrong, as a template that prints by some unforeseen rule would make it."""
    monkeypatch.setattr(skeletons, "_CHECK_EVERY", 2)
    monkeypatch.setattr(skeletons.Skeletons, "_is_watched", lambda *_: False)
    (tmp_path / "t.jinja").write_text(CHATML % "m.content ~ ('!' if 'gale' in m.content else '')")
    records = [{"messages": chat(text, "Yes")} for text in ("Fog", *["A gale"] * 3)]
    made = build("sft", records, chat_template=tmp_path / "t.jinja")
    assert "skeleton gave another text" in made.manifest.notices[0]
    assert "A gale!" in auto_tokenizer("smollm2").decode(made.columns["input_ids"][1])
