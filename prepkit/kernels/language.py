"""Naive Bayes over the byte n-grams that an automaton finds, as py3langid's model is made."""

from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled


class NgramModel(NamedTuple):
    next_states: Array  # 256 for each row, by the next byte
    row_of_state: Array
    feature_of_state: Array  # or -1
    weights: Array  # for each feature and class
    priors: Array


@compiled
def _add_log_likelihoods(data: Array, edges: Array, model: NgramModel, scores: Array) -> None:
    counts = np.zeros(len(model.weights), np.int32)
    features = np.empty(len(data), np.int64)
    for text in range(len(scores)):
        state = distinct = 0
        for byte in data[edges[text] : edges[text + 1]]:
            state = model.next_states[model.row_of_state[state] * 256 + byte]
            feature = model.feature_of_state[state]
            if feature >= 0:
                features[distinct] = feature
                distinct += counts[feature] == 0
                counts[feature] += 1
        totals = scores[text]
        for feature in features[:distinct]:
            times = np.float32(np.log1p(counts[feature]))
            counts[feature] = 0
            weights = model.weights[feature]
            for column in range(len(totals)):
                totals[column] += times * weights[column]


def class_probabilities(texts: list[bytes], model: NgramModel) -> Array:
    """Return a row for each text. Its temperature grows with its length, as the model has it."""
    lengths = np.array(list(map(len, texts)))
    scores = np.tile(model.priors, (len(texts), 1))
    _add_log_likelihoods(
        np.frombuffer(b"".join(texts), np.uint8), offsets_of(lengths), model, scores
    )
    scores /= np.sqrt(np.maximum(lengths, 1), dtype=np.float32)[:, None]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
