"""Titles, units and totals in a table are never taken for data in silence, nor data for them."""

import pytest
from support.reading import INPUTS, records_of, save_files

import prepkit

BODY = "soup,4.5\nchips,3\ntea,2\n"
TABLE = "text,label\n" + BODY
RECORDS = [dict(zip(("text", "label"), row.split(","), strict=True)) for row in BODY.split()]


def read(folder, content, recipe="classify", **options):
    return records_of(save_files(folder, {"d.csv": content}), recipe, **options)


TITLED = {
    "a padded title": "Reviews of May,\n,\n" + TABLE,
    "a bare title": "Reviews of May\n\n" + TABLE,
    "details of an export": "# Exported: today\n# Source: a shop\n" + TABLE,
    "a title above semicolons": "Reviews\n" + TABLE.replace(",", ";"),
    "groups of columns": "Words,,Numbers,\nid,text,label,n\n1,soup,4.5,1\n2,chips,3,1\n3,tea,2,1\n",
}


@pytest.mark.parametrize("name", TITLED)
def test_the_only_advice_on_a_title_is_to_skip_it(build, tmp_path, name):
    save_files(tmp_path, {"d.csv": TITLED[name]})
    message = build.refusal("classify", tmp_path, "bert")
    assert "with --text-column Reviews" not in message and "--label-column" not in message
    skipped = int(message.rstrip(".").rpartition("--skip-lines ")[2])
    output = build("classify", tmp_path, "bert", skip_lines=skipped)
    assert output.columns == build("classify", RECORDS, "bert").columns


@pytest.mark.parametrize("title", ["Reviews;\n", "Reviews\n"])
def test_a_title_is_never_advised_as_a_column(build, tmp_path, title):
    save_files(tmp_path, {"d.csv": title + "dish;stars\nsoup;4\n"})
    message = build.refusal("lm", tmp_path, "gpt2")
    assert "--skip-lines" in message and "It can be read with" not in message


NOT_DATA = {
    "a sum": (TABLE + "Total,9.5\n", "line 5: .* totals"),
    "a mean": (TABLE + "Average:,3.17\n,\n", "line 5: .* totals"),
    "a gap": (TABLE + "TOTAL,\n", "line 5: .* totals"),
    "a subtotal": ("text,label\nsoup,4.5\nchips,3\nSubtotal,7.5\ntea,2\n", "line 4: .* totals"),
    "units": ("text,label\n,stars\n" + BODY, "line 2: .* units"),
    "units in brackets": ("text,label\n(words),(0 to 5)\n" + BODY, "line 2: .* units"),
}


@pytest.mark.parametrize("name", NOT_DATA)
def test_a_row_of_totals_or_units_is_malformed(tmp_path, name):
    content, message = NOT_DATA[name]
    with pytest.raises(prepkit.InputError, match=f"{message}.* --skip-bad"):
        read(tmp_path, content)
    assert [r for r in read(tmp_path, content, skip_bad=True) if r["text"]] == RECORDS


@pytest.mark.parametrize(
    "content",
    [
        TABLE + "total,1\n",
        "text,label\na,1\nb,1\naverage,1\n",
        "text,label\na,noun\nb,verb\nTotal,noun\n",
        "text,label\n,n/a\n" + BODY,
        ",text,label\na,soup,good\nb,chips,bad\n",
        "text,label,,\nsoup,good,,\nchips,bad,a note,\n",
    ],
)
def test_records_that_only_resemble_them_are_read(tmp_path, content):
    assert len(read(tmp_path, content, "lm")) == content.count("\n") - 1


def test_a_wet_file_is_read_as_pages_and_never_as_lines(build):
    path = INPUTS / "two_pages.warc.wet"
    assert "is a WARC or WET file" in build.refusal("lm", path, "gpt2", input_format="text")
    first_words = [record["text"].split()[0] for record in prepkit.source(path)]
    assert first_words == ["The", "In"]
