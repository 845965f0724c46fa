"""A record for every recipe, so that one test can hold them all to a rule."""

from support import plain_ids
from support.chats import TOOL, calling, chat


def _document(prompt, answer):
    return {"text": f"{prompt}. It says {answer}. That is all."}


def _pair(prompt, answer):
    return {"prompt": chat(prompt), "chosen": answer, "rejected": "Nobody knows."}


def _extractive(prompt, answer):
    context = f"Here. {prompt}"
    return {
        "question": f"Where is {answer}?",
        "context": context,
        "answers": {"text": ["Here"], "answer_start": [0]},
    }


def _tagged(prompt, answer):
    words = f"{prompt} {answer}".split()
    return {"tokens": words, "ner_tags": ["B-PLACE"] + ["O"] * (len(words) - 1)}


def _pretokenized(prompt, answer):
    asked, answered = plain_ids("gpt2", [prompt, answer])
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


# By recipe: a tokenizer that suits it, and its record for a prompt or passage and an answer.
RECORDS = {
    "lm": ("gpt2", _document),
    "clm": ("roberta", _document),
    "mlm": ("roberta", _document),
    "span": ("t5", _document),
    "text": (None, _document),
    "nsp": ("bert", _document),
    "classify": ("bert", lambda p, a: {"text": p, "text_pair": a, "label": len(a) % 2}),
    "ner": ("bert", _tagged),
    "embed": ("bert", lambda p, a: {"anchor": p, "positive": f"{a} of {p}"}),
    "seq2seq": ("t5", lambda p, a: {"source": p, "target": f"{a} indeed"}),
    "qa": ("bert", _extractive),
    "choice": ("bert", lambda p, a: {"question": p, "choices": [a, "None"], "answer": "A"}),
    "sft": ("smollm2", lambda p, a: {"messages": chat(p, f"{a} indeed")}),
    "dpo": ("smollm2", _pair),
    "kto": ("smollm2", lambda p, a: {"prompt": chat(p), "completion": f"{a}!", "label": True}),
    "reward": ("smollm2", _pair),
    "grpo": ("smollm2", lambda p, a: {"prompt": chat(p), "answer": a}),
    "pretokenized": ("gpt2", _pretokenized),
}
# Their records have no prompt or passage apart from the whole text.
WHOLE_TEXTS = ("lm", "clm", "mlm", "span", "text", "nsp", "ner")


def numbered_records(recipe, pairs):
    """Each has its place in `n`, for --keep-columns."""
    return [RECORDS[recipe][1](*pair) | {"n": n} for n, pair in enumerate(pairs)]


def with_tool_result(text):
    result = {"role": "tool", "content": text, "name": "tide"}
    messages = [*chat("When?"), calling(port="Hull"), result, *chat("", "Six.")[1:]]
    return {"messages": messages, "tools": [TOOL]}
