"""A Hub dataset gives the rows and classes that `load_dataset` gives, or is refused by name."""

import zipfile

import datasets
import pytest
from support import gpt2_documents, manifest, stored
from support.mirrors import write_split
from support.servers import Hub, reach_hub, serve

CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: {file}
  {option}
{info}---
"""
CLASSES = """dataset_info:
  features:
  - {name: text, dtype: string}
  - name: label
    dtype: {class_label: {names: {'0': spam, '1': ham, '2': other}}}
"""
TEXT = "One line\nand another\n\nA second paragraph\nof two lines\n"


@pytest.fixture
def publish(build, tmp_path, monkeypatch):
    """Gives the folder of keeper/notes, on a Hub that is served, with a card."""
    gpt2_documents(["Fog"])  # the tokenizer, while the real Hub is in reach
    build("lm", ["Fog"], "gpt2")

    def with_card(file, option="", info=""):
        folder = tmp_path / "hub/keeper/notes"
        folder.mkdir(parents=True)
        (folder / "README.md").write_text(CARD.format(file=file, option=option, info=info))
        return folder

    with serve(Hub, root=tmp_path / "hub") as server:
        reach_hub(server, monkeypatch)
        yield with_card


def loaded(folder):
    return datasets.load_dataset(str(folder), cache_dir=folder.parents[2] / "cache")["train"]


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("unit", ["paragraph", "document"])
def test_texts_are_divided_as_the_card_says(publish, run, save_dir, unit):
    folder = publish("a.txt", f"sample_by: {unit}")
    (folder / "a.txt").write_text(TEXT)
    run("--dataset", "keeper/notes", "--recipe", "lm", "--models", "gpt2")
    assert stored(save_dir / "gpt2/notes")["input_ids"] == gpt2_documents(loaded(folder)["text"])


def test_classes_have_the_cards_ids(publish, run, save_dir):
    folder = publish("a.csv", info=CLASSES)
    (folder / "a.csv").write_text("text,label\nFog,ham\nBuy now,spam\nSun,ham\n")
    run("--dataset", "keeper/notes", "--recipe", "classify", "--models", "gpt2")
    assert stored(save_dir / "gpt2/notes")["labels"] == list(loaded(folder)["label"]) == [1, 0, 1]
    assert manifest(save_dir / "gpt2/notes")["label_names"] == ["spam", "ham", "other"]


def test_an_option_that_is_not_applied_is_refused_by_name(publish, run):
    folder = publish("a.parquet", "filters: [[n, '>', 0]]")
    write_split(folder, "a.parquet", [{"text": "Fog", "n": 0}, {"text": "Sun", "n": 1}])
    assert "filters" in run("--dataset", "keeper/notes", "--recipe", "lm", expect=2).stderr


def test_a_zip_is_refused_with_what_to_do(publish, run):
    with zipfile.ZipFile(publish("a.zip") / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", '{"text": "Fog"}\n')
    assert "load_dataset" in run("--dataset", "keeper/notes", "--recipe", "lm", expect=2).stderr
