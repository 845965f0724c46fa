"""A job of three chat datasets, each in another form."""

from prepkit.job.job_file import read_job_file
from prepkit.launch.start import plan_job
from support import TOKENIZERS, write_jsonl
from support.chats import chat

SOURCES = {"tides": 12, "lamps": 6, "gulls": 3}
VALIDATION = {"tides": 3, "lamps": 2}


def chats_of(name, count, start=0):
    return [
        chat(f"Of {name}, what is {n}?", f"It is {n}" + " fog" * (n % 4))
        for n in range(start, start + count)
    ]


def _record(name, number, messages):
    question, answer = (message["content"] for message in messages)
    if name == "tides":
        return {"messages": messages, "id": number}
    if name == "lamps":
        return {"instruction": question, "output": answer, "id": f"lamp-{number}"}
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, "id": number}


def prepared_job(build, folder):
    lines = [f'save_dir = "{build.save_dir}"', f'models = ["smol={TOKENIZERS["smollm2"]}"]']
    lines += ['recipe = "sft"', 'keep_columns = ["id"]']
    lines.append("overwrite = true")
    for name, count in SOURCES.items():
        splits = {
            "train": chats_of(name, count),
            "validation": chats_of(name, VALIDATION.get(name, 0), 50),
        }
        for split, chats in splits.items():
            if chats:
                records = [_record(name, n, messages) for n, messages in enumerate(chats)]
                write_jsonl(folder / name / f"{split}.jsonl", records)
        lines += ["[[datasets]]", f'data = "{name}"']
    (path := folder / "job.toml").write_text("\n".join(lines))
    plan_job(read_job_file(path)[0], job_file=path).build_in_process()
    return path
