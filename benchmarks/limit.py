"""The least that any pipeline must do on prepkit's engine: read, parse, encode, hash and write.

It has no guard, no spot check, no accounting and no receipt, so its ids may be wrong. For each
case it prints its CPU time.
"""

import hashlib
import json
import os
import sys
import time
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from contenders import built_plan

from prepkit.kernels.columns import id_dtype
from prepkit.tokenize.engines import ENGINES, ENVIRONMENT
from prepkit.tokenize.staged import ENGINE_FILE


class Document(msgspec.Struct, gc=False):
    text: str


def tokenize(engine, dtype, source, target):
    decoder = msgspec.json.Decoder(Document)
    schema = pa.schema([("input_ids", pa.large_list(pa.from_numpy_dtype(np.dtype(dtype))))])
    checksum = hashlib.sha256()
    with source.open("rb") as lines, pa.ipc.new_stream(str(target), schema) as out:
        while block := lines.read(1 << 20) + lines.readline():
            texts = [document.text for document in decoder.decode_lines(block)]
            column = engine(texts).column(dtype)
            checksum.update(column.values.buffers()[1])
            out.write_batch(pa.record_batch([column], schema=schema))


def main(folder, work):
    os.environ.update(ENVIRONMENT, TRANSFORMERS_VERBOSITY="error")
    cases = map(json.loads, sys.stdin)
    first = next(cases)
    (staged,) = built_plan(folder, work, first).tokenizers.values()
    engine = ENGINES[staged.engine](staged.file(ENGINE_FILE))
    dtype = id_dtype(staged.info.vocab_size)
    for case in chain([first], cases):
        started = time.process_time()
        tokenize(engine, dtype, Path(case["data"]), Path(work, case["name"] + ".arrow"))
        print(json.dumps({"seconds": time.process_time() - started}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
