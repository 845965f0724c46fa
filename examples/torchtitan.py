"""A data loader for torchtitan 0.4, which resumes on any number of ranks and at another length.

In the function that makes your Trainer.Config, set:

    from examples.torchtitan import PrepkitDataLoader
    config.dataloader = PrepkitDataLoader.Config(data="SAVE_DIR/<model>/<task>")

Import it as examples.torchtitan, or copy it under another name: beside your script, this one's
name would hide the package.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

import prepkit


class PrepkitDataLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        data: str
        """An lm output, or a job file whose outputs are to be mixed."""
        split: str = "train"
        seed: int = 0
        allow_changes: bool = False
        """Resume although the weights, the batch or the context length have changed."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_,
    ) -> None:
        batch_size, remainder = divmod(num_tokens_per_microbatch, max_context_length)
        if remainder:
            raise ValueError("The tokens of a microbatch must be a multiple of the context length.")
        open_rows = prepkit.load_mix if Path(config.data).is_file() else prepkit.load
        self.rows = open_rows(
            config.data,
            split=config.split,
            seq_len=max_context_length,
            shift=True,  # torchtitan's loss takes the labels as they come
            positions=True,
            shuffle_documents=True,
            numpy=True,
        )
        self.batches = prepkit.loader(
            self.rows, batch_size, seed=config.seed, rank=dp_rank, world_size=dp_world_size
        )
        self.max_num_documents = config.max_num_documents
        self.allow_changes = config.allow_changes
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self.collate = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator:
        while True:  # each pass is the next epoch
            for batch in self.batches:
                ids = batch["input_ids"]
                labels = batch["labels"]
                # A filler's positions are all 0, and would count as that many documents.
                has_labels = (labels != -100).any(axis=1)
                positions = batch["position_ids"]
                documents = np.count_nonzero(positions[has_labels] == 0)
                if self.max_num_documents and documents > self.max_num_documents:
                    raise ValueError(
                        f"A microbatch has {documents} documents: raise max_num_documents."
                    )
                rows = zip(ids[has_labels], labels[has_labels], positions[has_labels], strict=True)
                sequences = [
                    TextSequence(input_ids=row[0], labels=row[1], positions=row[2]) for row in rows
                ]
                yield self.collate(sequences or [TextSequence(input_ids=ids[0], labels=labels[0])])

    def state_dict(self) -> dict[str, str]:
        # One value, as a distributed checkpoint loads only the keys that a new state has too.
        return {"state": json.dumps(self.batches.state_dict())}

    def load_state_dict(self, state_dict: dict[str, str]) -> None:
        if state_dict:
            state = json.loads(state_dict["state"])
            self.batches.load_state_dict(state, allow_changes=self.allow_changes)
