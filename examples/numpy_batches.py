"""Batches as numpy arrays, with no torch: `jax.device_put(batch)` takes them as they are.

It trains the smallest language model there is, one logit a token.

    python examples/numpy_batches.py OUTPUT
"""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import prepkit


def main(output: str, steps: int = 20) -> None:
    manifest = json.loads(Path(output, "manifest.json").read_bytes())
    logits = np.zeros(manifest["tokenizer"]["vocab_size"])
    endless = prepkit.mix({"text": prepkit.load(output, numpy=True)}, {"text": 1})
    # Under JAX: rank=jax.process_index(), world_size=jax.process_count().
    for step, batch in enumerate(islice(prepkit.loader(endless, 8), steps), 1):
        targets = batch["labels"][batch["labels"] != -100]
        probabilities = np.exp(logits) / np.exp(logits).sum()
        print(f"step {step} loss {-np.log(probabilities[targets]).mean():.6f}")
        logits -= 10 * (probabilities - np.bincount(targets, minlength=len(logits)) / len(targets))


if __name__ == "__main__":
    main(sys.argv[1])
