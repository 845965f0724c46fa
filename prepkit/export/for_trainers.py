"""Chats in the forms that verl, axolotl and LLaMA-Factory read, with their settings files.

A chat that one of them would skip or misread is refused.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import REASONING_KEYS, Message
from prepkit.store.manifest import Manifest

Row = dict[str, Any]

_GROUND_TRUTHS = ("ground_truth", "answer", "solution", "reference_answer", "target", "label")
_FINAL_ANSWER = re.compile(r"\n#### *(\S+)\s*$")  # as GSM8K writes it
_CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")


class RowSource(NamedTuple):
    """The output and the split that a row comes from."""

    manifest: Manifest
    split: str


class ExportedFile(NamedTuple):
    """A split's file, as a trainer's settings name it."""

    name: str
    full_name: str
    split: str
    is_for_evaluation: bool


class TrainerFormat(NamedTuple):
    """What a trainer reads: the outputs of which recipes, in which kind of file, and how."""

    recipes: tuple[str, ...]
    suffix: str
    convert: Callable[[Row, RowSource], Row]
    # Gives files' texts by their names, from a recipe, the columns and the exported files.
    settings: Callable[[str, list[str], list[ExportedFile]], dict[str, str]] = lambda *_: {}


def _turns(value: str | list[Message], role: str) -> list[Message]:
    """Return a list of turns as it is, and a plain text as one turn of `role`."""
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _messages(row: Row) -> list[Message]:
    """Return a row's whole chat, or of a preference pair the turns before its two answers."""
    if "segments" in row:
        raise RecordError("it is made of text segments, and has no turns")
    if "messages" in row:
        return list(row["messages"])
    answer = _turns(row["completion"], "assistant") if "completion" in row else []
    return [*_turns(row["prompt"], "user"), *answer]


def _other_columns(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _CHAT_COLUMNS}


def _content(message: Message) -> str:
    """Return a turn's text, with its reasoning in the tags that both tools look for."""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
    content = message.get("content") or ""
    return f"<think>\n{reasoning}\n</think>\n\n{content}" if reasoning else content


def _answer_of(row: Row, side: str) -> Message:
    """Return the one turn of a preference pair's chosen or rejected side."""
    answer, *more = _turns(row[side], "assistant")
    if more:
        raise RecordError(f"its {side} side has several turns")
    return answer


def _ground_truth(columns: Row) -> str:
    """Return the answer that verl's reward is to compare with."""
    answers = [columns[name] for name in _GROUND_TRUTHS if columns.get(name) is not None]
    if not answers:
        raise RecordError(
            f"it has no answer for a reward, in a column such as {' or '.join(_GROUND_TRUTHS[:3])}"
        )
    answer = answers[0]
    if not isinstance(answer, str):
        return json.dumps(answer, ensure_ascii=False)
    final = _FINAL_ANSWER.search(answer)
    return final[1].replace(",", "") if final else answer  # verl compares the final answers


def _dataset_name(manifest: Manifest) -> str:
    """Return a Hub dataset's owner/name, by which verl chooses a reward, or else the output's."""
    if manifest.source.revision:
        return "/".join(manifest.source.name.split("/")[:2])
    return manifest.task


def _for_verl(row: Row, source: RowSource) -> Row:
    if "tools" in row:
        raise RecordError("it has tools of its own, and verl takes them from its settings")
    others = _other_columns(row)
    if "reward_model" not in others:
        others["reward_model"] = {"style": "rule", "ground_truth": _ground_truth(others)}
    converted = {
        "data_source": others.pop("data_source", _dataset_name(source.manifest)),
        "prompt": _messages(row),
        "ability": others.pop("ability", ""),
        "reward_model": others.pop("reward_model"),
    }
    extra_info = others.pop("extra_info", None) or {}
    return converted | {"extra_info": others | extra_info | {"split": source.split}}


def _plain_turn(message: Message) -> Message:
    if message.get("tool_calls"):
        raise RecordError("it has tool calls, which axolotl leaves out of preference pairs")
    return {"role": message["role"], "content": _content(message)}


def _for_axolotl(row: Row, source: RowSource) -> Row:
    if "chosen" in row:
        sides = {side: _plain_turn(_answer_of(row, side)) for side in ("chosen", "rejected")}
        return {"messages": list(map(_plain_turn, _messages(row)))} | sides | _other_columns(row)
    messages = [
        {key: value for key, value in message.items() if key != "weight"}
        | {"train": message["role"] == "assistant" and message.get("weight") != 0}
        for message in _messages(row)
    ]
    return {"messages": messages} | _other_columns(row)


def _axolotl_settings(recipe: str, columns: list[str], files: list[ExportedFile]) -> dict[str, str]:
    strategy = {"type": "chat_template", "message_field_training": "train"}
    lines = []
    if recipe == "dpo":
        strategy = {"type": "chat_template.default"}
        lines.append("rl: dpo")
    for key, is_for_evaluation in (("datasets", False), ("test_datasets", True)):
        entries = [
            {"path": file.full_name, "ds_type": "json", "split": "train"} | strategy
            for file in files
            if file.is_for_evaluation == is_for_evaluation
        ]
        if entries:
            lines += [f"{key}:", *(f"  - {json.dumps(entry)}" for entry in entries)]
    return {"axolotl.yaml": "\n".join(lines) + "\n"}


def _sharegpt_turn(message: Message) -> Message:
    if message.get("weight") == 0:
        raise RecordError("it has an answer that is not trained, and LLaMA-Factory trains them all")
    calls = message.get("tool_calls")
    if not calls:
        return {"role": message["role"], "content": _content(message)}
    if message.get("content"):
        raise RecordError("a turn has both text and tool calls, and LLaMA-Factory's have only one")
    functions = [
        {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        for call in calls
    ]
    written = json.dumps(functions, ensure_ascii=False)
    return {"role": "function_call", "content": _content(message | {"content": written})}


def _for_llama_factory(row: Row, source: RowSource) -> Row:
    turns: list[Message] = []
    for turn in map(_sharegpt_turn, _messages(row)):
        if turns and turn["role"] == turns[-1]["role"] == "tool":
            turns[-1]["content"] += f"\n{turn['content']}"
        else:
            turns.append(turn)
    sides = {
        side: _sharegpt_turn(_answer_of(row, side))
        for side in ("chosen", "rejected")
        if side in row
    }
    roles = [turn["role"] for turn in turns]
    if "chosen" in sides:
        roles.append(sides["chosen"]["role"])
    exchange = r"(user|tool) (assistant|function_call) "
    if not re.fullmatch(rf"(system )?({exchange})+", " ".join([*roles, ""])):
        raise RecordError("its turns do not alternate between questions and answers")
    others = _other_columns(row)
    if "tools" in others:
        tools = [tool.get("function", tool) for tool in json.loads(others["tools"])]
        others["tools"] = json.dumps(tools, ensure_ascii=False)
    return {"messages": turns} | sides | others


def _llama_factory_settings(
    recipe: str, columns: list[str], files: list[ExportedFile]
) -> dict[str, str]:
    described = {
        "formatting": "sharegpt",
        "ranking": recipe == "dpo",
        "columns": {
            name: name for name in ("messages", "chosen", "rejected", "tools") if name in columns
        },
        "tags": {
            "role_tag": "role",
            "content_tag": "content",
            "user_tag": "user",
            "assistant_tag": "assistant",
            "observation_tag": "tool",
            "function_tag": "function_call",
            "system_tag": "system",
        },
    }
    datasets = {file.split: {"file_name": file.name} | described for file in files}
    return {"dataset_info.json": json.dumps(datasets, indent=2) + "\n"}


TRAINER_FORMATS = {
    "verl": TrainerFormat(("grpo",), "parquet", _for_verl),
    "axolotl": TrainerFormat(("sft", "dpo"), "jsonl", _for_axolotl, _axolotl_settings),
    "llamafactory": TrainerFormat(
        ("sft", "dpo"), "jsonl", _for_llama_factory, _llama_factory_settings
    ),
}
