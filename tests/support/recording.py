"""What every recipe makes of fixed inputs: checksums, first batches and a loader state.

It uses public names only, so that any version can run it. `released/record.json` is what release
0.1.0 printed for `python -m support.recording SAVE_DIR`. No later release may write it.
"""

import gzip
import hashlib
import json
import os
import sys
import warnings
from itertools import islice
from pathlib import Path

import prepkit
from support import MIRROR, ROOT, manifest

# Where files are cut into parts depends on their paths, so those are the same on every machine.
INPUTS = Path("/tmp/prepkit-released-inputs")
_TIME = 1_700_000_000 * 10**9


def write_inputs():
    files = {path.name: path.read_bytes() for path in (ROOT / "tests/released/data").iterdir()}
    ids = [[n + 10, n + 20, n + 30, 50256] for n in range(9)]
    rows = {
        "ids.jsonl": [{"input_ids": row} for row in ids],
        "labelled.jsonl": [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ids],
        "scores.jsonl": [{"a": f"Tide {n}", "b": "Fog", "label": n / 4} for n in range(9)],
    }
    for name, records in rows.items():
        files[name] = "".join(json.dumps(record) + "\n" for record in records).encode()
    files["long.jsonl.gz"] = gzip.compress(files["logbook.jsonl"] * 4, compresslevel=0, mtime=0)
    files["loud.py"] = (
        b"def twice(record):\n    return [record, {'text': record['text'].upper()}]\n"
    )
    INPUTS.mkdir(exist_ok=True)
    for name, content in files.items():
        if not (INPUTS / name).exists():
            draft = INPUTS / f".{os.getpid()}"
            draft.write_bytes(content)
            os.utime(draft, ns=(_TIME, _TIME))
            draft.rename(INPUTS / name)


def _dataset(name, recipe, file, **options):
    return {"name": name, "recipe": recipe, "data": INPUTS / file, **options}


_EVERY_MODEL = [
    _dataset("classify", "classify", "reviews_train.jsonl"),
    _dataset("scores", "classify", "scores.jsonl", text_column="a,b"),
    _dataset("qa", "qa", "questions.jsonl", stride=4),
    _dataset("choice", "choice", "quiz.csv"),
]
_TEMPLATE = {"chat_template": INPUTS / "chat.jinja"}
DATASETS = {
    "bert": [
        *_EVERY_MODEL,
        _dataset("mlm", "mlm", "logbook.jsonl"),
        _dataset("nsp", "nsp", "logbook.jsonl"),
    ],
    "t5": [
        *_EVERY_MODEL,
        _dataset("span", "span", "logbook.jsonl"),
        _dataset("seq2seq", "seq2seq", "summaries.jsonl"),
    ],
    "gpt2": [
        *_EVERY_MODEL,
        _dataset("lm", "lm", "logbook.jsonl"),
        _dataset("seq2seq", "seq2seq", "summaries.jsonl"),
        _dataset("sft", "sft", "chats.jsonl", **_TEMPLATE),
        _dataset("dpo", "dpo", "preferences.jsonl", **_TEMPLATE),
        _dataset("grpo", "grpo", "chats.jsonl", **_TEMPLATE),
        _dataset("ids", "pretokenized", "ids.jsonl"),
        _dataset("labelled", "pretokenized", "labelled.jsonl"),
        _dataset("compressed", "lm", "long.jsonl.gz"),
        _dataset("mapped", "lm", "logbook.jsonl", map=f"{INPUTS}/loud.py:twice"),
    ],
}
_PACKED = ("gpt2/lm", "gpt2/sft")
_FOR_KERNELS = ("cu_seq_lens", "max_length", "seq_idx", "use_cache")


def as_released(state):
    return {name: value for name, value in state.items() if name not in ("mix", "read", "counted")}


def _hash(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _files(output):
    """Each split's parts and exports, by their checksums."""
    return {
        split: [
            *(part["sha256"][:16] for part in info["parts"]),
            *(file["sha256"][:16] for file in [info["pt"]] if file),
        ]
        for split, info in manifest(output)["splits"].items()
    }


def _batches(output, **options):
    rows = prepkit.load(output, next(iter(manifest(output)["splits"])), numpy=True, **options)
    batches = prepkit.loader(rows, 2, seed=5, rank=0, world_size=1)
    first = [
        [
            (name, str(values.dtype), values.tolist())
            for name, values in batch.items()
            if not name.startswith(_FOR_KERNELS)
        ]
        for batch in islice(batches, 2)
    ]
    table = rows.to_hf().to_dict()
    return {
        "batches": _hash(first),
        "table": _hash(table),
        "state": as_released(batches.state_dict()),
    }


def own_data(model, save_dir):
    write_inputs()
    options = {"format": "pt", "seq_len": 96, "slice_mb": 0.001, "save_dir": save_dir}
    found = {}
    for name, output in prepkit.prepare(datasets=DATASETS[model], models=model, **options).items():
        found[name] = {"files": _files(output), **_batches(output)}
        if name in _PACKED:
            found[name]["packed"] = _batches(output, pack="best_fit", segment_ids=True)
    return found


def synthetic_tasks(save_dir):
    outputs = prepkit.prepare(all=True, synthetic=True, limit=6, save_dir=save_dir)
    with warnings.catch_warnings(action="ignore"):
        return {n: _hash([_files(o), _batches(o)]) for n, o in outputs.items()}


REAL_TASKS = {"all": True, "data_root": MIRROR, "limit": 100}


def without_squad(record):
    """Its parts have gained a column, and one hash covers them and all else of a task."""
    return {name: value for name, value in record.items() if not name.endswith("qa_squad_v2")}


def checksums(outputs):
    return {name: _hash(_files(output)) for name, output in outputs.items()}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    record = {model: own_data(model, root / "own") for model in DATASETS}
    record["synthetic"] = synthetic_tasks(root / "synthetic")
    record["real"] = checksums(prepkit.prepare(**REAL_TASKS, save_dir=root / "real"))
    print(json.dumps(record, indent=1))
