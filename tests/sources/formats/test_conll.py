"""A CoNLL file's own values say which column has its words, and which its tags."""

import pytest
from support import auto_tokenizer
from support.reading import INPUTS, records_of, save_files

import prepkit

SENTENCES = [
    [("Ana", "B-PER"), ("Roy", "I-PER"), ("left", "O"), ("#", "O"), ("Oslo", "B-LOC")],
    [("1", "O")],
    [("It", "O"), ("rained", "O")],
]
EXPECTED = [([word for word, _ in rows], [tag for _, tag in rows]) for rows in SENTENCES]


def written(line, above=""):
    blocks = []
    for index, rows in enumerate(SENTENCES):
        lines = [
            line.format(word=word, tag=tag, n=n + 1, zero=n, sentence=index, phrase="BI"[n % 2])
            for n, (word, tag) in enumerate(rows)
        ]
        blocks.append(above + "\n".join(lines) + "\n")
    return "\n".join(blocks)


def words_and_tags(folder, content, **options):
    records = records_of(save_files(folder, {"d.conll": content}), "ner", **options)
    return [(record["tokens"], record["tags"]) for record in records if record["tokens"]]


def stored_tags(output):
    names = output.manifest.label_names
    return [[names[tag] for tag in row if tag >= 0] for row in output.columns["labels"]]


def test_tags_are_found_before_a_column_of_annotators(build):
    output = build("ner", INPUTS / "tags_before_annotators.iob2", "bert")
    assert stored_tags(output) == [["B-PER", "O", "O", "B-LOC"], ["O", "O"]]


def test_a_sentence_that_is_the_word_1_is_not_taken_for_a_numbered_one(build):
    output = build("ner", INPUTS / "sentence_of_one_number.conll", "bert")
    expected = auto_tokenizer("bert")(["Anna won", "1", "Ghent lost"]).input_ids
    assert output.columns["input_ids"] == expected


LAYOUTS = {
    "chunks before entities": written("{word} NN {phrase}-NP {tag}"),
    "chunks after entities": written("{word} {tag} {phrase}-NP"),
    "tags first": written("{tag}\t{word}"),
    "an unused inner level": written("{n}\t{word}\t{tag}\tO", "#\tsource\t[2009]\n"),
    "counted from 0": written("{zero} {word} {tag}"),
    "documents before numbers": written("doc/a 0 {zero} {word} NN {tag} -"),
    "ids of sentences": written("s{sentence} {word} {tag}"),
    "offsets last": written("{word} {tag} {zero} {n}"),
    "entities in ten columns": written("{n}\t{word}\t_\tX\t_\t_\t0\t_\t_\t{tag}"),
    "a header": "word\tlabel\n" + written("{word}\t{tag}"),
    "comments by themselves": "# a new document\n\n" + written("{word} {tag}"),
    "windows": "\ufeff" + written("{word}\t{tag} ").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("slice_bytes", [9, 1 << 20])
def test_each_layout_gives_the_same_words_and_tags(tmp_path, name, slice_bytes):
    assert words_and_tags(tmp_path, LAYOUTS[name], slice_bytes=slice_bytes) == EXPECTED


def test_lemmas_are_not_taken_for_tags(tmp_path):
    content = "The DT the\ndogs NNS dog\nbark VBP bark\n"
    assert words_and_tags(tmp_path, content) == [(["The", "dogs", "bark"], ["DT", "NNS", "VBP"])]


def test_two_levels_of_entities_need_a_choice_and_the_advice_takes_the_first(build, tmp_path):
    save_files(tmp_path, {"d.conll": "1 Bank B-ORG O\n2 Oslo I-ORG B-LOC\n3 shut O O\n"})
    output = build.following_advice("ner", tmp_path / "d.conll", "bert")
    assert stored_tags(output) == [["B-ORG", "I-ORG", "O"]]
    inner = build("ner", tmp_path / "d.conll", "bert", label_column="column_4")
    assert stored_tags(inner) == [["O", "B-LOC", "O"]]


def test_a_sentence_with_other_columns_than_the_file_is_malformed(tmp_path):
    with pytest.raises(prepkit.InputError, match="line 12: the line 'New York B-LOC' has 3 col"):
        words_and_tags(tmp_path, written("{word} {tag}") + "\nNew York B-LOC\n")
