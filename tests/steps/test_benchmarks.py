"""--decontaminate."""

import gzip
import json
import random

import pyarrow.parquet as pq
import pytest
from support import MIRROR, stored, write_jsonl
from support.corpora import document, drops, numbered

LAYOUTS = (
    lambda q, choices, answer: (
        f"Q: {q}\n" + "".join(f"({c}) {t}\n" for c, t in zip("abcd", choices, strict=False))
    ),
    lambda q, choices, answer: f"{q.upper()}  {' / '.join(choices).upper()}",
    lambda q, choices, answer: json.dumps(
        {"q": q, "options": choices[::-1]}, ensure_ascii=False
    ).replace("\\n", " "),
    lambda q, choices, answer: "\n".join([*q.split(), "The answer is", answer]),
)


def test_items_are_found_in_any_layout_and_short_ones_by_their_answers(build, tmp_path):
    items = [
        {"question": document(1, 40), "answer": "7"},
        {
            "question": "Which lamp burns longest?",
            "choices": ["Oil", "Gas", "Wax", "Tin"],
            "answer": 1,
        },
        {"question": "Why?", "answer": "Fog"},
        {"question": document(2, 40), "answer": "8"},
    ]
    texts = [
        f"{document(10)} {items[0]['question'].upper().replace(' ', ',  ')} {document(11)}",
        f"{document(12)}\nWhich lamp burns longest?\nA) oil\nB) gas\nC) wax\nD) tin",
        f"Which lamp burns longest? {document(13)} oil gas wax tin",
        f"Why? Fog. {items[3]['question'][:70]}",
    ]
    path = write_jsonl(tmp_path / "exam.jsonl", items)
    data = {
        "train": write_jsonl(tmp_path / "a.jsonl", numbered(texts)),
        "test": tmp_path / "a.jsonl",
    }
    made = build("lm", data, "gpt2", decontaminate=path, keep_columns="n")
    assert (made.columns["n"], len(stored(made.path, "test")["n"])) == ([2, 3], 4)
    assert "exam.jsonl, line 2: Which lamp" in drops(made)[1].because
    assert f"{path}: 2 of its 4 items found; 1 too short to look for" in made.manifest.notices
    clean = build("lm", [document(20)], "gpt2", decontaminate=path)
    assert "none of its 4 items found" in clean.manifest.notices[0]


@pytest.mark.data
def test_real_items_are_found_and_real_pages_stay(build):
    def rows(pattern):
        return [
            row for path in sorted(MIRROR.glob(pattern)) for row in pq.read_table(path).to_pylist()
        ]

    draw = random.Random(0)
    items = [
        (r["question"], [], r["answer"]) for r in draw.sample(rows("openai/gsm8k/main/test*"), 200)
    ]
    items += [
        (r["question"], r["choices"], r["choices"][r["answer"]])
        for r in draw.sample(rows("cais/mmlu/all/test*"), 400)
    ]
    pages = [
        json.loads(line)["text"]
        for p in MIRROR.glob("allenai/c4/en/*")
        for line in gzip.decompress(p.read_bytes()).splitlines()
    ]
    pages += [row["text"] for row in rows("stanfordnlp/imdb/plain_text/t*")]
    planted = [
        f"{pages[n]}\n{LAYOUTS[n % 4](*item)}\n{pages[n + 1]}" for n, item in enumerate(items)
    ]
    options = {"decontaminate": "mmlu,gsm8k", "data_root": MIRROR, "keep_columns": "n"}
    staying = build("lm", numbered(planted + pages), "gpt2", **options).columns["n"]
    missed = sum(n < len(planted) for n in staying)
    assert missed <= 0.03 * len(planted)
    assert len(staying) - missed > 0.999 * len(pages) > 1000
