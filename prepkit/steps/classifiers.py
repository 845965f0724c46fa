"""Running a classifier in a worker: fastText's, or one of transformers' on a CPU or a GPU."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from prepkit.errors import InputError, require_extra
from prepkit.kernels.columns import Array
from prepkit.steps.model_files import LABEL_PREFIX, PinnedModel

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 1 << 16}  # with their padding
_USUAL_LIMIT = 512  # of a model that does not say how many tokens it takes
_NO_LIMIT = 1 << 24  # transformers gives a tokenizer with no limit a far larger number
_CHARACTERS_PER_TOKEN = 24  # so much of a long text is enough to fill a model's input


class FastText:
    """A fastText classifier, loaded in this process."""

    def __init__(self, model: PinnedModel) -> None:
        require_extra("fasttext", "A fastText model", "fasttext-community")
        import fasttext

        model.require_unchanged()
        self._model = fasttext.load_model(model.path)

    def _predict(self, text: str, count: int) -> dict[str, float]:
        """Return the `count` likeliest labels with their probabilities, or all of them for -1."""
        line = " ".join(text.strip().splitlines()).encode(errors="replace").decode()
        labels, probabilities = self._model.predict(line, count)
        return dict(zip(labels, probabilities.tolist(), strict=True))

    def probabilities(self, texts: list[str], label: str) -> Array:
        """Return the probability of one label for each text."""
        return np.array([self._predict(text, -1).get(LABEL_PREFIX + label, 0) for text in texts])

    def best_labels(self, texts: list[str]) -> tuple[list[str], Array]:
        """Return each text's likeliest label and its probability. zxx means that it has none."""
        best = [next(iter(self._predict(text, 1).items()), ("zxx", 0)) for text in texts]
        labels = [label.removeprefix(LABEL_PREFIX) for label, _ in best]
        return labels, np.minimum([probability for _, probability in best], 1)


def _batches_by_length(lengths: list[int], tokens_per_batch: int) -> Iterator[Array]:
    """Yield each batch's indices. The longest rows come first, so a lack of memory shows early."""
    order = np.argsort(np.negative(lengths), kind="stable")
    start = 0
    while start < len(order):
        padded_length = max(lengths[order[start]], 1)
        stop = start + max(tokens_per_batch // padded_length, 1)
        yield order[start:stop]
        start = stop


class SequenceClassifier:
    """A transformers classifier, loaded in this process, on a GPU if there is one."""

    def __init__(self, model: PinnedModel) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        model.require_unchanged()
        self._name = model.name
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.float16 if self.device == "cuda" else torch.float32
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=False)
            network, loading = AutoModelForSequenceClassification.from_pretrained(
                model.path, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:
            raise InputError(f"Cannot load the model {model.name}: {error}") from error
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{model.name} lacks {missing[0]}, so its scores would be random.")
        self._network = network.to(self.device).eval()
        limit = self._tokenizer.model_max_length
        positions = getattr(network.config, "max_position_embeddings", None)
        if limit >= _NO_LIMIT:
            limit = _USUAL_LIMIT
        self.max_tokens = min(limit, positions or limit)
        # Without a padding token, a model cannot tell where a padded row ends.
        can_pad = None not in (self._tokenizer.pad_token_id, network.config.pad_token_id)
        self._tokens_per_batch = _TOKENS_PER_BATCH[self.device] if can_pad else 1

    def _logits(self, rows: dict[str, list[list[int]]]) -> Any:
        import torch

        is_padded = len(rows["input_ids"]) > 1
        inputs = self._tokenizer.pad(rows, padding=is_padded, return_tensors="pt").to(self.device)
        with torch.inference_mode():
            logits = self._network(**inputs).logits.float()
        if not logits.isfinite().all():
            raise InputError(
                f"{self._name} gives a score that is not a number. If it cannot work in half "
                "precision, score on CPUs, with --gpus 0."
            )
        return logits

    def scores(self, texts: list[str], label: int | None) -> tuple[Array, Array]:
        """Return each text's score, and whether the text filled all of the model's input.

        The score is the probability of `label`, or with no label the model's one output.
        """
        heads = [text[: _CHARACTERS_PER_TOKEN * self.max_tokens] for text in texts]
        encoded = self._tokenizer(heads, truncation=True, max_length=self.max_tokens)
        lengths = list(map(len, encoded["input_ids"]))
        scores = np.empty(len(texts), np.float32)
        is_multi_label = self._network.config.problem_type == "multi_label_classification"
        for indices in _batches_by_length(lengths, self._tokens_per_batch):
            values = self._logits(
                {name: [rows[i] for i in indices] for name, rows in encoded.items()}
            )
            if label is not None:
                are_labels_independent = is_multi_label or values.shape[1] == 1
                values = values.sigmoid() if are_labels_independent else values.softmax(dim=1)
            scores[indices] = values[:, label or 0].cpu().numpy()
        return scores, np.array(lengths) >= self.max_tokens


load_fasttext = cache(FastText)
load_classifier = lru_cache(maxsize=4)(SequenceClassifier)
