"""--decontaminate."""

import gzip
import json
import random

import pyarrow.parquet as pq
import pytest
from support import MIRROR, manifest, stored, write_jsonl
from support.chats import chat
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


QUESTIONS = [document(n, 30) for n in range(20)]


def _lines(record):
    return "".join(json.dumps(record(question)) + "\n" for question in QUESTIONS)


_SQUAD = [{"qas": [{"id": "1", "question": q, "answers": []}], "context": "A"} for q in QUESTIONS]
_ROWS = "".join(f"{question},Oil,Gas,Wax,Tin,B\n" for question in QUESTIONS)
FILES = {
    "alpaca.jsonl": _lines(lambda q: {"instruction": q, "input": "", "output": document(998)}),
    "chats.jsonl": _lines(lambda q: {"messages": chat(q, "Six.", system=document(999))}),
    "turns.jsonl": _lines(lambda q: {"question_id": 1, "turns": [q, "Go on."]}),
    "odd.jsonl": _lines(lambda q: {"id": 1, "puzzle": q}),
    "task.json": json.dumps(
        {"description": document(999), "examples": [{"input": q, "target": "7"} for q in QUESTIONS]}
    ),
    "squad.json": json.dumps({"version": "1", "data": [{"title": "T", "paragraphs": _SQUAD}]}),
    "headless.csv": _ROWS,
    "titled.csv": f"Our exam\nquestion,a,b,c,d,answer\n{_ROWS}",
}


@pytest.mark.quick_one_in(4)
@pytest.mark.parametrize("name", FILES)
def test_a_benchmark_is_read_in_the_form_that_it_was_saved_in(lm, corpus_output, tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    texts = [f"{document(50 + n)} {question}" for n, question in enumerate(QUESTIONS)]
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [*texts, document(999), document(997)])
    told = lm(corpus, "--decontaminate", tmp_path / name).stderr
    assert manifest(corpus_output)["splits"]["train"]["dropped"] == {"contaminated": 20}
    assert f"such as: {QUESTIONS[0][:40]}" in told


def test_a_benchmark_whose_questions_cannot_be_told_is_refused(build, tmp_path):
    path = write_jsonl(tmp_path / "exam.jsonl", [{"left": q, "right": q[::-1]} for q in QUESTIONS])
    message = build.refusal("text", ["Fog"], None, decontaminate=path)
    assert "left, right" in message and "`question`" in message


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("form", ["{rules}\n\n{question}", "Task: {question} {rules}"])
def test_an_instruction_neither_hides_a_question_nor_marks_another(build, tmp_path, count, form):
    def prompt(question):
        return form.format(rules=document(900, 150), question=question)

    questions = [document(n, (14, 7)[n % 2]) for n in range(count)]
    items = [{"question": prompt(question), "answer": "Six"} for question in questions]
    exam = write_jsonl(tmp_path / "exam.jsonl", items)
    leaks = [questions[0], f"{questions[1]} Six", prompt(questions[1]), prompt(questions[2])]
    clean = [prompt(document(901, 14)), f"{questions[1]} Ten"]
    made = build("text", leaks + clean, None, decontaminate=exam)
    assert made.columns["text"] == clean
    assert drops(made)[0].because.endswith(f"line 1: {questions[0]}")


def test_two_questions_on_one_story_are_each_found_whole(build, tmp_path):
    questions = [f"{document(1, 30)} {ending}" for ending in ("How many?", "Who wins?")]
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": q, "answer": "7"} for q in questions])
    made = build("text", [*questions, "How many? 7"], None, decontaminate=exam)
    assert made.columns["text"] == ["How many? 7"]


def test_items_that_share_a_stem_are_each_found_by_their_own_choices(build, tmp_path):
    stem = "Which of the following is true?"
    choices = [[document(4 * n + k, 3) for k in range(4)] for n in range(2000)]
    items = [{"question": stem, "choices": own, "answer": 0} for own in choices[:1000]]
    texts = [f"{stem} {' '.join(own)}" for own in choices]
    exam = write_jsonl(tmp_path / "exam.jsonl", items)
    assert build("text", texts, None, decontaminate=exam).columns["text"] == texts[1000:]


@pytest.mark.data
def test_a_few_digits_in_common_are_no_benchmark_item(build):
    (path,) = MIRROR.glob("openai/gsm8k/main/train*")
    texts = [f"{row['question']}\n{row['answer']}" for row in pq.read_table(path).to_pylist()]
    made = build("text", ["Sort 4, 3, 7, 1.", *texts], None, decontaminate="mmlu", data_root=MIRROR)
    assert made.manifest.splits["train"].dropped == {}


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
