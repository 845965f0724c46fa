"""The shortest script that a user could write on tokenizers 1.0, on one thread.

speed.py runs it in an environment of its own, as transformers does not take that release yet.
"""

import json
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import orjson
import tokenizers


def tokenize(tokenizer, source, target):
    lengths = []
    with source.open("rb") as lines, target.open("wb") as out:
        while batch := lines.readlines(1 << 20):
            texts = [orjson.loads(line)["text"] for line in batch]
            encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
            rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            lengths += map(len, rows)
            np.concatenate(rows, dtype=np.uint32, casting="unsafe").tofile(out)
    return lengths


def main(folder, work):
    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    for case in map(json.loads, sys.stdin):
        started = time.process_time()
        lengths = tokenize(tokenizer, Path(case["data"]), Path(work, "ids"))
        seconds = time.process_time() - started
        rows = np.split(np.fromfile(Path(work, "ids"), np.uint32), np.cumsum(lengths)[:-1])
        print(
            json.dumps({"seconds": seconds, "rows": [zlib.crc32(row) for row in rows]}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
