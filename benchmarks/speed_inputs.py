"""The corpora, tokenizers and samples that speed.py measures on. Each is made once."""

import gzip
import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).parent
FROM_THE_HUB = {
    "modernbert": "answerdotai/ModernBERT-base",
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "bert": "google-bert/bert-base-uncased",
    "xlmr": "FacebookAI/xlm-roberta-base",
    "t5": "google-t5/t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CORPUS_BYTES = 21_000_000
# A sample's rows alone are too few to time, so they are repeated.
TABLE_COPIES = 12
CHAT_COPIES = 32


def corpora(work):
    names = ("one", "warm-up", "english", "code", "cjk", "europe", "web", "short")
    return {name: work / "corpora" / f"{name}.jsonl" for name in names}


def head(path, size):
    if size is None:
        return path
    with path.open("rb") as file:
        (target := path.with_suffix(".head.jsonl")).write_bytes(b"".join(file.readlines(size)))
    return target


def quarter(path):
    """Return a file of the first quarter of a sample's rows."""
    import pyarrow.parquet as pq

    target = path.with_suffix(f".quarter{path.suffix}")
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        pq.write_table(table[: len(table) // 4], target)
    else:
        lines = path.read_bytes().splitlines(keepends=True)
        target.write_bytes(b"".join(lines[: len(lines) // 4]))
    return target


def _write(path, records):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")


def _texts(path, size=-1):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [{"text": json.loads(line)["text"]} for line in file.readlines(size)]


def _run(*words):
    subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)


def _make_corpora(work, data):
    paths, english = corpora(work), work / "english"
    if not english.exists():
        _run(sys.executable, HERE / "make_corpus.py", english)
    if not paths["europe"].exists():
        _run(
            sys.executable,
            HERE / "make_corpora.py",
            work / "corpora",
            "--megabytes",
            CORPUS_BYTES / 1e6,
        )
    parts = sorted(english.glob("*.jsonl"))
    _write(paths["english"], [row for part in parts[:2] for row in _texts(part, CORPUS_BYTES // 2)])
    _write(paths["warm-up"], _texts(parts[2], 1_000_000))
    _write(paths["one"], [{"text": "One record."}])
    pages = sorted((data / "hub/allenai/c4/en").glob("*.json.gz"))
    _write(paths["web"], [row for page in pages for row in _texts(page)])
    lines = (
        line for row in _texts(parts[3], 5_000_000) for line in textwrap.wrap(row["text"], 104)
    )
    _write(paths["short"], ({"text": line} for line in lines))


def _make_tokenizers(work, data):
    from transformers import AutoTokenizer

    folder = work / "tokenizers"
    if not (folder / "deepseek").exists():
        _run(sys.executable, HERE / "make_tokenizers.py", folder)
    for name, origin in (FROM_THE_HUB | {"llama2": data / "tokenizers/tinyllama-chat"}).items():
        AutoTokenizer.from_pretrained(origin).save_pretrained(folder / name)
    shutil.copytree(data / "tokenizers/phobert-base", folder / "phobert", dirs_exist_ok=True)


def _make_samples(work, data):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import trl

    (folder := work / "samples").mkdir(exist_ok=True)
    shutil.copy(Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja", folder)
    glue, squad = data / "hub/nyu-mll/glue", data / "hub/rajpurkar/squad_v2/squad_v2"
    for name, source in {"SST-2": glue / "sst2", "MNLI": glue / "mnli", "SQuAD": squad}.items():
        tables = [pq.read_table(path) for path in sorted(source.glob("[tv][ra]*.parquet"))]
        pq.write_table(pa.concat_tables(tables * TABLE_COPIES), folder / f"{name}.parquet")
    chats = json.loads((data / "original/messages/kto_en_demo.json").read_bytes())
    _write(folder / "chats.jsonl", [{"messages": row["messages"]} for row in chats] * CHAT_COPIES)

    def turns(messages):
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in messages]

    pairs = [
        {"prompt": turns(row["conversations"])}
        | {s: turns([row[s]]) for s in ("chosen", "rejected")}
        for row in json.loads((data / "original/preference/dpo_en_demo.json").read_bytes())
    ]
    _write(folder / "pairs.jsonl", pairs * CHAT_COPIES)


def recipe_cases(work):
    """By tokenizer. No row is cut, but for classify's, so that the ids can be compared."""

    def case(recipe, file, **options):
        return {
            "name": Path(file).stem,
            "recipe": recipe,
            "data": str(work / "samples" / file),
        } | options

    chats = [case("sft", "chats.jsonl", seq_len=32768), case("dpo", "pairs.jsonl", seq_len=32768)]
    return {
        "smollm2": chats,
        "qwen2": [chat | {"chat_template": str(work / "samples/qwen3.jinja")} for chat in chats],
        "bert": [
            case("classify", "SST-2.parquet", text_column="sentence", seq_len=128),
            case("classify", "MNLI.parquet", text_column="premise,hypothesis", seq_len=128),
            case("qa", "SQuAD.parquet", seq_len=384),
        ],
    }


def make(work, data):
    if (work / "ready").exists():
        return
    for step in (_make_corpora, _make_tokenizers, _make_samples):
        step(work, data)
    _run(sys.executable, "-m", "venv", work / "one")
    packages = ("tokenizers>=1,<2", "msgspec", "numpy", "orjson", "pyarrow")
    _run(work / "one/bin/pip", "install", "--quiet", *packages)
    (work / "ready").touch()
