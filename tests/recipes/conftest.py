from types import SimpleNamespace

import pytest
from support import DATA, TOKENIZERS

from prepkit.recipes import OFFERED
from prepkit.store.parts import PartCounts
from prepkit.store.paths import SaveDir
from prepkit.tokenize.aliases import parse_model
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staging import stage_tokenizers


@pytest.fixture(scope="session")
def encoders(new_save_dir):
    names = ["smollm2", "gpt2", *["llama"] * DATA.is_dir()]
    models = [parse_model(TOKENIZERS[name]) for name in names]
    staged = stage_tokenizers(models, SaveDir(new_save_dir()), None)
    return {name: Encoder(staged[model.name]) for name, model in zip(names, models, strict=True)}


@pytest.fixture(scope="session")
def make(encoders):
    """Records through a recipe, in this process."""

    def call(recipe, model, records, template=None, seq_len=10**5, **given):
        encoder = encoders[model] if isinstance(model, str) else model
        recipe_ = OFFERED[recipe].of(given)
        if template is not None:
            recipe_ = recipe_.with_templates({"default": template})
        recipe_ = recipe_.with_sample(records[:5]).for_tokenizer(seq_len, encoder.staged)
        encoder.start_part(PartCounts(), seed="")
        rows = recipe_.encode(list(map(recipe_.read, records)), encoder)
        assert sorted([*rows.origins, *rows.dropped]) == list(range(len(records)))
        declared = recipe_.columns(encoder.staged.info), encoder.staged.info
        table = rows.batch(*declared)
        assert table.schema == recipe_.encode([], encoder).batch(*declared).schema
        return SimpleNamespace(
            rows=table.to_pylist(), dropped=rows.dropped, counts=encoder.tally.counts
        )

    return call
