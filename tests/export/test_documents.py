"""--recipe text, and the export of an output's documents."""

import json

import pytest
from datasets import load_dataset
from support import gpt2_documents, manifest, stored, write_jsonl
from support.chats import TOOL, chat, tool_chat, trl_template
from support.corpora import document, edited

import prepkit
from prepkit.errors import InputError
from prepkit.export import documents

TEXTS = [document(n) for n in range(30)]
GOOD = [{"text": text, "url": f"https://example.org/{n}"} for n, text in enumerate(TEXTS)]
BAD = [{"text": text, "url": "x"} for text in ("Too short", TEXTS[0], edited(TEXTS[1], 1), "")]
CURATE = ("--recipe", "text", "--quality", "gopher", "--dedup", "near", "--keep-columns", "url")


@pytest.fixture
def text(run, save_dir, tmp_path):
    write_jsonl(tmp_path / "crawl/train.jsonl", GOOD[:25] + BAD)
    write_jsonl(tmp_path / "crawl/test.jsonl", GOOD[25:])
    run("--data", tmp_path / "crawl", *CURATE, "--slice-mb", 0.01)
    return save_dir / "text/crawl"


def opened(folder):
    return load_dataset(str(folder), cache_dir=str(folder.with_name("cache")))


def test_text_is_curated_with_no_tokenizer_and_reviewed_like_any_output(text, cli, save_dir):
    assert stored(text)["text"] == TEXTS[:25]
    dropped = {"empty": 1, "gopher_min_words": 1, "duplicate": 1, "near_duplicate": 1}
    assert manifest(text)["splits"]["train"]["dropped"] == dropped
    assert "Too short" in cli("dropped", text).stdout
    shown = cli("inspect", text, "--rows", 1)
    assert shown.returncode == 0 and TEXTS[0][:20] in shown.stdout
    page = save_dir / "report.html"
    assert cli("report", "--save-dir", save_dir, "--to", page).returncode == 0
    assert "Too short" in page.read_text()
    assert cli("check", text).returncode == 0
    with pytest.raises(InputError, match="--data"):
        prepkit.load(text)


def test_a_preview_of_text_names_no_tokenizer(cli, save_dir, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", GOOD + BAD)
    shown = cli("preview", "--data", path, *CURATE, "--save-dir", save_dir)
    assert shown.returncode == 0 and TEXTS[0][:20] in shown.stdout and "bert" not in shown.stdout


def test_a_text_output_is_data_and_can_be_compared_against(text, build):
    made = build("lm", text, "gpt2")
    assert made.columns["input_ids"] == gpt2_documents(TEXTS[:25])
    assert stored(made.path, "test")["input_ids"] == gpt2_documents(TEXTS[25:])
    later = build("text", [TEXTS[3], "New", TEXTS[27]], None, against=text)
    assert later.columns["text"] == ["New"]


@pytest.mark.parametrize("format_", documents.FORMATS)
def test_datasets_opens_the_shards_and_the_card_says_how_they_were_made(
    text, cli, tmp_path, format_
):
    to = tmp_path / "published"
    assert cli("export", text, "--format", format_, "--to", to, "--shard-mb", 0.01).returncode == 0
    assert len(list(to.glob(f"train-*.{format_}"))) > 2
    found = opened(to)
    assert found["train"].select_columns(["text", "url"]).to_list() == GOOD[:25]
    assert (found["train"][0]["gopher_words"], list(found["test"]["text"])) == (200, TEXTS[25:])
    card = (to / "README.md").read_text()
    assert all(word in card for word in ("gopher", "near", "| 29 | 25 |"))
    assert str(tmp_path) not in card


@pytest.mark.parametrize("format_", documents.FORMATS)
def test_kept_conversations_come_out_whole(build, cli, tmp_path, format_):
    records = [
        {"messages": chat("When?", "Six.", system="Be brief.")},
        {"messages": tool_chat(port="Hull"), "tools": [TOOL]},
        {"messages": tool_chat(day=3), "tools": [TOOL]},
        {"instruction": "Where?", "output": "Hull."},
    ]
    template = {"chat_template": trl_template("qwen3")}
    direct = build("sft", [*records, records[0]], dedup="exact", **template)
    to = tmp_path / "published"
    assert (
        cli("export", direct.path, "--format", format_, "--documents", "--to", to).returncode == 0
    )
    rows = opened(to)["train"]
    assert [[turn["content"] for turn in row][-1] for row in rows["messages"]] == [
        *["Six."] * 3,
        "Hull.",
    ]
    assert build("sft", to, **template).columns == direct.columns


def test_an_export_that_was_stopped_has_no_card_and_the_same_command_ends_it(
    text, cli, tmp_path, monkeypatch
):
    to, write = tmp_path / "published", documents.write_jsonl
    words = ("export", text, "--format", "jsonl", "--to", to, "--shard-mb", 0.01)

    def stop_at_the_second(path, *more):
        if any(to.glob("*.jsonl")):
            raise KeyboardInterrupt
        write(path, *more)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(documents, "write_jsonl", stop_at_the_second)
        cli(*words)
    assert not (to / "README.md").exists()
    assert cli(*words).returncode == 0
    lines = [line for path in sorted(to.glob("train*")) for line in path.read_text().splitlines()]
    assert [json.loads(line)["text"] for line in lines] == TEXTS[:25]
    assert "--overwrite" in cli(*words).stderr
    assert cli(*words[:-2], "--overwrite").returncode == 0
    assert len(list(to.glob("train*"))) == 1


def test_a_users_text_in_the_card_stays_text(build, cli, tmp_path):
    where = "text != '<script>|[x](y)`'"
    made = build("text", TEXTS, None, where=where)
    assert cli("export", made.path, "--format", "jsonl", "--to", tmp_path / "out").returncode == 0
    card = (tmp_path / "out/README.md").read_text()
    assert "&lt;script&gt;&#124;&#91;x&#93;(y)&#96;" in card and "<script>" not in card
