"""Naive Bayes over the byte n-grams that an automaton finds, as py3langid's model is made."""

from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled


class NgramModel(NamedTuple):
    """An automaton that finds n-grams of bytes, and the weight of each for each language."""

    next_states: Array  # 256 for each row, by the next byte
    row_of_state: Array
    feature_of_state: Array  # or -1
    weights: Array  # for each feature and class
    priors: Array


@compiled
def _add_log_likelihoods(data: Array, offsets: Array, model: NgramModel, scores: Array) -> None:
    """Add to each text's row of `scores`. `data` has the texts' bytes, end to end."""
    counts = np.zeros(len(model.weights), np.int32)
    features = np.empty(len(data), np.int64)
    for text in range(len(scores)):
        state = 0
        distinct = 0  # so many of `features` are in use
        for byte in data[offsets[text] : offsets[text + 1]]:
            state = model.next_states[model.row_of_state[state] * 256 + byte]
            feature = model.feature_of_state[state]
            if feature >= 0:
                # A new feature keeps its place in the list. An `if` would often be mispredicted.
                features[distinct] = feature
                distinct += counts[feature] == 0
                counts[feature] += 1
        totals = scores[text]
        for feature in features[:distinct]:
            damped_count = np.float32(np.log1p(counts[feature]))
            counts[feature] = 0
            weights = model.weights[feature]
            for column in range(len(totals)):
                totals[column] += damped_count * weights[column]


def class_probabilities(texts: list[bytes], model: NgramModel) -> Array:
    """Return each class's probability, in a row for each text."""
    lengths = np.array(list(map(len, texts)))
    scores = np.tile(model.priors, (len(texts), 1))
    _add_log_likelihoods(
        np.frombuffer(b"".join(texts), np.uint8), offsets_of(lengths), model, scores
    )
    # The model's temperature grows with a text's length.
    scores /= np.sqrt(np.maximum(lengths, 1), dtype=np.float32)[:, None]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
