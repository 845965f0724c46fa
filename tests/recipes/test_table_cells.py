"""Headers and cells as people and spreadsheets write them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import auto_tokenizer

from prepkit.recipes.list_cells import parse_cell


@pytest.mark.parametrize("header", ["EN,FR", "en ,fr ", "en-US,fr_FR"])
def test_languages_find_their_columns_however_those_are_spelled(build, tmp_path, header):
    (tmp_path / "d.csv").write_text(f"{header}\r\nfog,brume\r\ntaxi,taxi\r\n", "utf-8-sig")
    output = build("seq2seq", tmp_path / "d.csv", "gpt2", source_lang="en", target_lang="fr")
    assert auto_tokenizer("gpt2").decode(output.rows[0]["input_ids"][:-1]) == "fog brume"
    assert output.manifest.splits["train"].counts["copied_targets"] == 1


@settings(max_examples=50)
@given(st.lists(st.text("ab '\"\\,]\né1", max_size=6)) | st.lists(st.integers(-9, 99)))
def test_a_list_is_read_back_from_json_python_and_numpy(items):
    for cell in (json.dumps(items), str(items), str(np.array(items))):
        assert parse_cell(cell) == items


def test_choices_in_one_cell(build, tmp_path):
    (tmp_path / "d.csv").write_text("question,choices,answer\nTide?,['Six' 'Noon'],B\n")
    output = build("choice", tmp_path / "d.csv", "gpt2")
    text = auto_tokenizer("gpt2").decode(output.rows[0]["input_ids"][:-1])
    assert text == "Tide?\nA. Six\nB. Noon\nAnswer: B"
