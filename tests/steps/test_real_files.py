"""Files as people really have them, on which a step can easily go wrong in silence."""

from pathlib import Path

import pytest

INPUTS = Path(__file__).parents[1] / "inputs"


def test_chats_that_share_only_a_long_system_prompt_are_no_copies(build):
    assert len(build("sft", INPUTS / "chats_with_one_system_prompt.jsonl", dedup="near").rows) == 4


def test_sums_that_differ_in_their_sign_are_no_copies(build):
    assert len(build("grpo", INPUTS / "sums_that_differ_in_sign.jsonl", dedup="near").rows) == 4


@pytest.mark.parametrize("mode", ["exact", "near", "prompt"])
def test_chats_with_other_tools_are_no_copies(build, mode):
    template = str(INPUTS / "lists_tools.jinja")
    made = build("sft", INPUTS / "chats_with_other_tools.jsonl", chat_template=template, dedup=mode)
    first, second = made.columns["input_ids"]
    assert first != second


def test_a_page_with_crlf_is_judged_as_the_one_with_lf_is(build):
    made = build("lm", INPUTS / "page_with_lf_and_crlf.jsonl", "gpt2", quality="fineweb")
    assert len(made.rows) == 2


def test_a_question_is_found_without_the_instruction_that_every_item_has(build):
    benchmark = INPUTS / "benchmark_with_one_instruction.jsonl"
    made = build("lm", INPUTS / "pages_with_test_questions.jsonl", "gpt2", decontaminate=benchmark)
    assert len(made.rows) == 1
    assert made.manifest.splits["train"].dropped == {"contaminated": 2}


@pytest.mark.parametrize("cast", ["", "::double"])
def test_a_number_in_nested_lists_is_compared_as_a_number(build, cast):
    where = f"attributes.english[1][3]{cast} > 0.5"
    made = build("text", INPUTS / "nested_attribute_spans.jsonl", None, where=where)
    assert made.columns["text"] == ["A clear page.", "Another clear page."]
