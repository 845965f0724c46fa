"""Paired text files, TMX and XLIFF give each text with its own translation."""

import gzip
import os
import tempfile
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, auto_tokenizer
from support.reading import INPUTS, records_by_split, records_of, save_files

import prepkit
from prepkit.sources.formats import paired_text

EN_DE = {"source_lang": "en", "target_lang": "de"}
EN_FR = {"source_lang": "en", "target_lang": "fr"}
ENGLISH = ["The door is open.", "I like tea."]
GERMAN = ["Die Tür ist offen.", "Ich mag Tee."]


def pairs_of(folder, *arguments, **options):
    records = records_of(folder, "seq2seq", *arguments, **options)
    return [tuple(record.get("translation", record).values())[:2] for record in records]


def assert_same_rows(build, output, sources, targets):
    records = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    assert output.columns == build("seq2seq", records, "gpt2").columns
    last_target = [token for token in output.columns["labels"][-1] if token >= 0]
    assert targets[-1] in auto_tokenizer("gpt2").decode(last_target)


def test_each_line_is_stored_with_its_translation(build):
    paths = (INPUTS / "paired.en", INPUTS / "paired.de")
    output = build("seq2seq", paths, "gpt2", input_format="text", **EN_DE)
    assert_same_rows(build, output, ENGLISH, GERMAN)


@pytest.mark.parametrize(
    "names",
    [
        ("a.en", "a.de"),
        ("a.en.txt", "a.de.txt"),
        ("a.de-en.en", "a.de-en.de"),
        ("a.en.gz", "a.de"),
        ("a_en.txt", "a_de.txt"),
        ("a.en-GB", "a.DE"),
        ("a.source", "a.target"),
        ("src-a.txt", "tgt-a.txt"),
    ],
)
def test_pairs_are_found_in_a_folder_by_their_names(tmp_path, names):
    english = "\n".join(ENGLISH).encode()
    windows = "\ufeff" + "\r\n".join(GERMAN) + "\r\n\r\n"
    contents = [gzip.compress(english) if names[0].endswith(".gz") else english, windows]
    save_files(tmp_path, dict(zip(names, contents, strict=True)) | {"README.md": "About"})
    assert pairs_of(tmp_path, **EN_DE) == list(zip(ENGLISH, GERMAN, strict=True))


def test_the_names_of_pairs_give_their_splits(tmp_path):
    names = [f"{split}.{language}" for split in ("train", "dev") for language in ("en", "de")]
    splits = records_by_split(save_files(tmp_path, {n: n for n in names}), "seq2seq", **EN_DE)
    assert splits == {
        "train": [{"translation": {"en": "train.en", "de": "train.de"}}],
        "validation": [{"translation": {"en": "dev.en", "de": "dev.de"}}],
    }


def test_a_direction_is_never_guessed_from_names(build):
    paths = (INPUTS / "paired.en", INPUTS / "paired.de")
    assert "--source-lang" in build.refusal("seq2seq", paths, "gpt2")
    assert_same_rows(build, build("seq2seq", paths, "gpt2", target_lang="en"), GERMAN, ENGLISH)


def test_a_large_pair_stays_aligned_in_every_slice(build, tmp_path):
    sources = [f"{n}" + " word" * (n % 7) for n in range(9000)]
    targets = [f"{n}" + " Wörter" * (n % 23) for n in range(9000)]
    save_files(tmp_path, {"a.en": "\n".join(sources), "a.de": "\n".join(targets)})
    assert pairs_of(tmp_path, None, 200_000, **EN_DE) == list(zip(sources, targets, strict=True))
    assert len(list(tmp_path.glob(".saved/**/*.arrow"))) == 1  # it was cut, and only once


@pytest.mark.parametrize("precounted_bytes", [0, 1 << 20])
def test_files_of_unequal_length_are_refused(tmp_path, monkeypatch, precounted_bytes):
    monkeypatch.setattr(paired_text, "_MAX_PRECOUNTED_BYTES", precounted_bytes)
    save_files(tmp_path, {"a.en": "one\n" * 301, "a.de": "eins\n" * 300})
    with pytest.raises(prepkit.InputError, match=r"a.de has 300 lines, and .*a.en has 301 lines"):
        pairs_of(tmp_path, limit=5 if precounted_bytes else None, **EN_DE)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.en": "a", "a.de": "b", "b.en": "c"}, "b.en has no partner"),
        ({"a.en": "a", "a.fr": "b"}, "has no text in 'de', but in en, fr"),
        ({"a.en": b"\xe9\nb", "a.de": "a\nb"}, r"line 1: in .*a.en, byte 0xe9 is not UTF-8"),
        ({"one.txt": "a", "two.txt": "b"}, "read as a pair if their names differ only in"),
    ],
)
def test_a_fault_in_a_pair_is_named(tmp_path, contents, message):
    with pytest.raises(prepkit.InputError, match=message):
        pairs_of(save_files(tmp_path, contents), **EN_DE)


def test_an_edit_to_either_file_is_built_again(build, tmp_path):
    save_files(tmp_path, {"a.en": "\n".join(ENGLISH), "a.de": "\n".join(GERMAN)})
    options = {"name": "edited-pair", **EN_DE}
    build("seq2seq", tmp_path, "gpt2", **options)
    assert build("seq2seq", tmp_path, "gpt2", **options).built == 0
    before = (tmp_path / "a.en").stat()
    save_files(tmp_path, {"a.en": "\n".join(ENGLISH[::-1])})
    os.utime(tmp_path / "a.en", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_rows(build, build("seq2seq", tmp_path, "gpt2", **options), ENGLISH[::-1], GERMAN)


def test_a_model_beside_records_is_not_taken_for_portuguese(tmp_path):
    save_files(tmp_path, {"a.jsonl": '{"source": "a", "target": "b"}', "model.pt": b"\x80"})
    assert pairs_of(tmp_path) == [("a", "b")]


@pytest.mark.data
def test_a_real_pair_gives_the_lines_of_both_files(tmp_path):
    paths = [DATA / "original" / "vietnamese" / f"tst2012.{code}" for code in ("en", "vi")]
    lines = [path.read_text("utf-8").removesuffix("\n").split("\n") for path in paths]
    assert pairs_of(tmp_path, paths, source_lang="en") == list(zip(*lines, strict=True))


def tmx(*units, prolog=""):
    body = "\n".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        + "</tu>"
        for unit in units
    )
    return f'{prolog}<tmx version="1.4"><header srclang="EN-US"/><body>\n{body}\n</body></tmx>'


def test_a_tmx_unit_is_a_row_in_either_direction(build):
    english, french = ["Wash your hands."], ["Lavez-vous les mains."]
    path = INPUTS / "one_unit.tmx"
    assert_same_rows(build, build("seq2seq", path, "gpt2", **EN_FR), english, french)
    assert_same_rows(build, build("seq2seq", path, "gpt2"), english, french)
    assert_same_rows(build, build("seq2seq", path, "gpt2", source_lang="fr"), french, english)


UNIT = {"en-US": "Tea &amp; cake", "fr-FR": "Thé"}
XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="fr"><header><note>Notes</note></header><body>
{}</body></file></xliff>"""
XLIFF_2 = """<x:xliff xmlns:x="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="fr">
<x:file><x:unit><x:segment><x:source><x:pc id="1">Tea</x:pc> &amp;<x:cp hex="20"/>cake</x:source>
<x:target>Th<x:ph id="2"/>é</x:target></x:segment><x:ignorable><x:source> </x:source></x:ignorable>
</x:unit></x:file></x:xliff>"""
TRANS_UNIT = """<trans-unit><source><g id="1">Tea</g> <x equiv-text="&amp;"/> cake</source>
<target><mrk mtype="seg">Thé</mrk></target>
<alt-trans><target>Café</target></alt-trans></trans-unit>"""
SAME_UNIT = {
    "regions.tmx": tmx(UNIT),
    "dtd.tmx": tmx(UNIT, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "old.tmx": tmx(UNIT).replace("xml:lang", "lang"),
    "utf-16.tmx": tmx(UNIT, prolog='<?xml version="1.0" encoding="UTF-16"?>').encode("utf-16"),
    "latin.tmx": tmx(UNIT, prolog='<?xml version="1.0" encoding="latin1"?>').encode("latin1"),
    "packed.tmx.gz": gzip.compress(tmx(UNIT).encode("utf-8-sig")),
    "markup.tmx": tmx(
        {"FR": "<hi>Thé</hi>", "en": "<bpt>&lt;b&gt;</bpt>Tea<ept>&lt;/b&gt;</ept> &amp; cake"}
    ),
    "one.xlf": XLIFF_1.format(TRANS_UNIT),
    "no-target-language.xlf": XLIFF_1.format(TRANS_UNIT).replace(' target-language="fr"', ""),
    "two.xliff": XLIFF_2,
}


@pytest.mark.parametrize("name", SAME_UNIT)
@pytest.mark.parametrize(
    "languages", [{}, EN_FR, {"source_lang": "en_XX", "target_lang": "fra_Latn"}], ids=str
)
def test_each_form_of_xml_gives_the_plain_texts(tmp_path, name, languages):
    save_files(tmp_path, {name: SAME_UNIT[name]})
    assert pairs_of(tmp_path, None, 16, **languages) == [("Tea & cake", "Thé")]


def test_units_with_no_translation_are_counted(build, tmp_path):
    untranslated = """<trans-unit><source>a</source></trans-unit>
<trans-unit><source>b</source><target state="new">b</target></trans-unit>
<group translate="no"><trans-unit><source>c</source><target>c</target></trans-unit></group>"""
    save_files(tmp_path, {"a.xlf": XLIFF_1.format(TRANS_UNIT + untranslated)})
    output = build("seq2seq", tmp_path, "gpt2")
    assert (len(output.rows), output.manifest.splits["train"].dropped) == (1, {"empty": 3})


def test_regions_are_told_apart(tmp_path):
    units = {"en": "a", "zh-CN": "b", "zh-TW": "c"}, {"en": "d", "zh-TW": "e"}
    save_files(tmp_path, {"a.tmx": tmx(*units)})
    assert pairs_of(tmp_path, source_lang="en", target_lang="zh_CN") == [("a", "b"), ("d", None)]
    with pytest.raises(prepkit.InputError, match="line 2: 'zh' may mean zh-CN or zh-TW"):
        pairs_of(tmp_path, source_lang="en", target_lang="zh")
    with pytest.raises(prepkit.InputError, match=r"has texts in en, zh-CN, zh-TW. Say which"):
        pairs_of(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tmx({"en": "&a;"}, prolog='<!DOCTYPE tmx [<!ENTITY a "b">]>'), "line 1: .* XML entities"),
        (tmx({"en": "&a;"}, prolog='<!DOCTYPE tmx SYSTEM "a.dtd">'), "line 2: .* XML entities"),
        (tmx(UNIT)[:-9], "line 3: the XML is broken or cut short"),
        (tmx({"en": "<hi>" * 200}), "line 2: the XML is nested too deeply"),
        ("<html/>", "line 1: this is not TMX"),
        (tmx(UNIT, prolog='<?xml version="1.0" encoding="sjis"?>'), "line 1: .* --encoding"),
    ],
    ids=range(6),
)
def test_xml_that_cannot_be_read_names_its_line(tmp_path, content, message):
    with pytest.raises(prepkit.InputError, match=f"a.tmx, {message}"):
        pairs_of(save_files(tmp_path, {"a.tmx": content}), **EN_FR)


TEXTS = st.text("a <&>\"'\n\té😀]", max_size=8)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(TEXTS.map("{}x".format), TEXTS.map("y{}".format)), min_size=1, max_size=5)
)
def test_what_an_xml_library_writes_is_read_back(pairs):
    root = ElementTree.Element("tmx")
    body = ElementTree.SubElement(root, "body")
    for pair in pairs:
        unit = ElementTree.SubElement(body, "tu")
        for code, text in zip(("en", "fr"), pair, strict=True):
            variant = ElementTree.SubElement(unit, "tuv", {"xml:lang": code})
            ElementTree.SubElement(variant, "seg").text = text
    with tempfile.TemporaryDirectory() as folder:
        save_files(folder, {"a.tmx": ElementTree.tostring(root)})
        assert pairs_of(folder, **EN_FR) == pairs


def test_source_joins_a_pair_for_the_recipe(tmp_path):
    save_files(tmp_path, {"a.en": "\n".join(ENGLISH), "a.de": "\n".join(GERMAN)})
    records = prepkit.source(tmp_path, recipe="seq2seq", **EN_DE)
    expected = [{"en": en, "de": de} for en, de in zip(ENGLISH, GERMAN, strict=True)]
    assert [record["translation"] for record in records] == expected
    with pytest.raises(prepkit.InputError, match="--recipe"):
        prepkit.source(tmp_path, **EN_DE)
