"""Every template that TRL ships gives the right ids and trained text, or a clear refusal.

By default a sample runs. With PREPKIT_TEST_ALL and `-s`, all do, and the counts are printed.
"""

import re
from collections import Counter
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from support import EVERYTHING, auto_tokenizer
from support.chats import TOOL, chat, tool_chat, trained

from prepkit.errors import InputError
from prepkit.recipes.chat.marks import TEMPLATE_DATE
from prepkit.recipes.chat.messages import Chat
from prepkit.recipes.chat.template import ChatTemplate

CASES = {
    "plain": (chat("Ahoy", "Aye", "Any fog?", "None"), None),
    "system": (chat("Ahoy", "Aye", "Any fog?", "None", system="Keep it short"), None),
    "tools": (tool_chat(port="Oban"), [TOOL]),
}
ANSWERS = {"plain": ["Aye", "None"], "system": ["Aye", "None"], "tools": ["Oban", "Six."]}
MIN_RIGHT = {"plain": 0.85, "system": 0.8, "tools": 0.45}
REFUSAL = re.compile(
    r"record 1 .* template (leaves out \w+ \w+ \w+|raises an error|puts no end token).*--"
)
# Tags and generation prompts disagree on white space and on think tags, and "><" can be one token.
SCAFFOLD = re.compile(r"\s|/?think>|<\|channel>thought|<channel\|>|[<>]")
TAGGED_HEADER = re.compile(r"<assistant>|<\|start\|>assistant")  # some tags take it in


def tagged_turns(output):
    pairs = zip(output["input_ids"], output["assistant_masks"], strict=True)
    runs = groupby(pairs, lambda pair: pair[1])
    return [auto_tokenizer("smollm2").decode([i for i, _ in run]) for on, run in runs if on]


def verdict(make, source, case):
    messages, tools = CASES[case]
    try:
        (row,) = make("sft", "smollm2", [{"messages": messages, "tools": tools}], source).rows
    except InputError as error:
        return "refused: " + REFUSAL.search(str(error))[1].strip()
    tokenizer = auto_tokenizer("smollm2")
    # Templates for images take only lists of parts, and some take arguments only as a string.
    template = ChatTemplate(source, None, tuple(sorted(tokenizer.special_tokens_map.items())))
    has_tags = "endgeneration" in source
    expected = tokenizer.apply_chat_template(
        template.adapt(Chat(messages, tools)).messages,
        tools=tools,
        chat_template=re.sub(
            r"strftime_now\((['\"].*?['\"])\)", lambda call: TEMPLATE_DATE.strftime(call[1]), source
        ),
        return_assistant_tokens_mask=has_tags,
    )
    assert row["input_ids"] == expected["input_ids"]
    turns = trained("smollm2", row)
    for turn, answer in zip(turns, ANSWERS[case], strict=True):
        # Where the vocabulary lacks the end token, "><" can be one token.
        assert re.search(rf"{answer}.*><?\Z", turn, re.DOTALL), "the answer, then an end token"
        assert not re.search("Ahoy|fog|short|When|At six|Gives|(?i:assistant)(?!>)", turn)
    if not has_tags:
        return "right"
    ours, tagged = "".join(turns), TAGGED_HEADER.sub("", "".join(tagged_turns(expected)))
    assert SCAFFOLD.sub("", ours) == SCAFFOLD.sub("", tagged)
    return "right, and as its generation tags"


def test_the_templates_of_trl(make):
    paths = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    paths = paths[:: 1 if EVERYTHING else 7]
    counts, wrong = {case: Counter() for case in CASES}, []
    for path in paths:
        for case in CASES:
            try:
                counts[case][verdict(make, path.read_text(), case)] += 1
            except AssertionError as error:
                wrong.append(f"{path.stem}, {case}: {error}")
    assert not wrong, "\n".join(wrong)
    for case, counted in counts.items():
        print(case, dict(counted))
        right = sum(count for kind, count in counted.items() if kind.startswith("right"))
        assert right > MIN_RIGHT[case] * len(paths)
