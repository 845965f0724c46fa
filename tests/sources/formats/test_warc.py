"""WARC, WET and HTML, and the main text that is taken from them."""

import gzip
import json
import re
from collections import Counter
from itertools import accumulate

import pytest
from support import write_jsonl
from support.corpora import document, drops
from support.crawls import WEB, page, record, response, write_warc
from support.marks import slow

from prepkit.errors import InputError
from prepkit.kernels.html_depth import is_deeper
from prepkit.sources.formats import warc
from prepkit.sources.records import Piece
from prepkit.sources.storage.files import pin_local

TEXTS = [document(n, 60) for n in range(30)]
REQUEST = record("request", b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n")
CRAWL = [
    entry
    for n, text in enumerate(TEXTS)
    for entry in (REQUEST, response(page(text), url=f"https://example.org/{n}"))
]


@pytest.mark.parametrize("slice_mb", [32, 0.0007])
@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "one-stream.warc.gz", "no-suffix"])
def test_a_crawl_gives_its_pages_however_it_is_stored_and_sliced(build, tmp_path, name, slice_mb):
    path = write_warc(tmp_path / name, CRAWL, as_one_stream="one" in name)
    made = build("text", path, None, slice_mb=slice_mb, keep_columns="url,date")
    assert made.columns["text"] == TEXTS
    assert made.rows[7]["url"] == "https://example.org/7"
    assert made.rows[7]["date"] == "2024-05-18T01:58:10Z"
    assert made.manifest.passed_over == {"request": 30}
    parts = made.manifest.splits["train"].parts
    assert (len(parts) > 3) == (slice_mb < 1)
    receipt = json.loads((made.path / "train" / parts[0].name / "receipt.json").read_bytes())
    assert ("share" in receipt["slice"]["pieces"][0]) == ("one" in name and slice_mb < 1)


def test_a_page_that_quotes_a_record_does_not_start_a_slice(build, tmp_path):
    quoting = page(TEXTS[0]) + "<!--\r\n\r\n" + REQUEST.decode()[:-4] + " and so on -->"
    path = write_warc(tmp_path / "a.warc", [response(quoting)] * 9)
    assert build("text", path, None, slice_mb=0.00002).columns["text"] == [TEXTS[0]] * 9


def test_replies_are_decoded_as_they_declare_and_the_other_records_are_counted(build, tmp_path):
    text = f"Привет, café. {TEXTS[0]}"
    russian, body = text.replace("é", "e"), page(text).encode()
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    with_meta = page(russian).replace("<html>", '<html><meta charset="koi8-r">')
    records = [
        response(page(russian).encode("cp1251"), media="text/html; charset=windows-1251"),
        response(with_meta.encode("koi8-r"), media="text/html"),
        response(gzip.compress(body), "Content-Encoding: gzip"),
        response(chunked, "Transfer-Encoding: chunked"),
        response(body, "Content-Encoding: gzip", "Transfer-Encoding: chunked"),  # and it is neither
        record("resource", body, media="text/html"),
        record("conversion", text.encode(), media="text/plain"),
        response(page("Not found"), status="404 Not Found"),
        response(b"%PDF", media="application/pdf"),
        record("metadata", b"fetchTimeMs: 3\r\n", media="application/warc-fields"),
    ]
    made = build("text", write_warc(tmp_path / "a.warc.gz", records), None)
    assert made.columns["text"] == [russian] * 2 + [text] * 5
    assert made.manifest.passed_over == {"HTTP error or redirect": 1, "not HTML": 1, "metadata": 1}
    assert "1 HTTP error or redirect" in made.manifest.notices[0]


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_file_that_is_cut_short_anywhere_names_its_offset(tmp_path, name):
    records = CRAWL[:4]
    whole = write_warc(tmp_path / name, records).read_bytes()
    sizes = [len(write_warc(tmp_path / name, [entry]).read_bytes()) for entry in records]
    for size in set(range(sizes[0] + 1, len(whole))) - set(accumulate(sizes)):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(InputError, match=rf"{name}, byte \d+: the record there or the next"):
            list(warc.read_warc(Piece(pin_local(tmp_path / name))))


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
@pytest.mark.parametrize("slice_mb", [32, 0.001])
def test_damage_in_the_middle_stops_the_run(build, tmp_path, name, slice_mb):
    start = len(write_warc(tmp_path / name, CRAWL[:41]).read_bytes())
    whole = write_warc(tmp_path / name, CRAWL).read_bytes()
    (tmp_path / name).write_bytes(whole[:start] + bytes(40) + whole[start + 40 :])
    message = build.refusal("text", tmp_path / name, None, slice_mb=slice_mb)
    assert start - 300 < int(re.search(rf"{name}, byte (\d+)", message)[1]) <= start


@pytest.mark.parametrize("library", ["resiliparse", "trafilatura"])
def test_pages_past_a_limit_are_dropped_by_it(build, tmp_path, library):
    pages = [page(TEXTS[0]), "<div>" * 200_000, page("x" * 5_000_000), "<html></html>"]
    made = build(
        "text", write_warc(tmp_path / "a.warc", map(response, pages)), None, extract=library
    )
    assert made.columns["text"] == TEXTS[:1]
    found = drops(made)
    assert [entry.reason for entry in found] == ["page_too_deep", "page_too_large", "no_main_text"]
    assert found[0].origin.endswith(f"a.warc, byte {len(response(pages[0]))}")


@pytest.mark.parametrize(
    ("html", "is_deep"),
    [
        ("<div>" * 11, True),
        ("<div>" * 10, False),
        ("<DIV/>" * 11, True),
        ("<div></span>" * 11, True),
        ("<span><div></span>" * 11, True),
        ("<ul><li>" * 11, True),
        ("<div></div><p>a<br><img src=x><li><path/>" * 99, False),
        ("<div><font><b>a</div>" * 99, False),
        ("<script>" + "<div>" * 99 + "</script><!--" + "<div>" * 99 + "-->", False),
    ],
)
def test_depth_is_that_of_the_parsed_page(html, is_deep):
    assert is_deeper(f"{html}The end".encode(), 10) == is_deep


@pytest.mark.parametrize("column", ["text", "html"])
def test_markup_given_as_text_stops_the_run_and_a_column_of_it_is_extracted(build, column):
    records = [{column: page(text), "id": n} for n, text in enumerate(TEXTS[:3])]
    if column == "text":
        assert "--extract resiliparse" in build.refusal("lm", records, "gpt2")
        assert build("text", records, None, extract="none").columns["text"][0] == page(TEXTS[0])
    made = build("text", records, None, extract="resiliparse", keep_columns="id")
    assert (made.columns["text"], made.columns["id"]) == (TEXTS[:3], [0, 1, 2])


def test_html_files_and_headers_as_text(build, tmp_path):
    for n, text in enumerate(TEXTS[:2]):
        (tmp_path / f"{n}.html").write_text(page(text))
    for place in (tmp_path, tmp_path / "0.html"):
        assert "--extract resiliparse" in build.refusal("text", place, None)
    assert build("text", tmp_path, None, extract="resiliparse").columns["text"] == TEXTS[:2]
    as_lines = build.refusal("text", tmp_path / "0.html", None, input_format="text")
    assert "--extract resiliparse and --input-format html" in as_lines
    crawl = write_warc(tmp_path / "a.warc", CRAWL)
    assert "--extract" in build.refusal("text", crawl, None, input_format="text")
    headers = write_jsonl(tmp_path / "d.jsonl", [entry.decode() for entry in CRAWL])
    assert "--extract" in build.refusal("text", headers, None)


def test_a_function_gets_the_main_text_and_a_split_is_drawn_from_it(build, tmp_path):
    (tmp_path / "f.py").write_text("def f(page):\n    return {'text': page['text'].upper()}\n")
    options = {"map": f"{tmp_path}/f.py:f", "validation_fraction": 0.3, "keep_columns": "url"}
    made = build("text", write_warc(tmp_path / "a.warc.gz", CRAWL), None, **options)
    assert [row["text"] for row in made.rows] == [
        TEXTS[int(row["url"].rpartition("/")[2])].upper() for row in made.rows
    ]
    assert len(made.rows) + made.manifest.splits["validation"].rows == 30 > len(made.rows)
    assert made.manifest.passed_over == {"request": 30}


def four_grams(text):
    words = re.findall(r"\w+", text)
    return Counter(tuple(words[at : at + 4]) for at in range(max(len(words) - 3, 1)))


@pytest.mark.data
@pytest.mark.parametrize(("library", "least"), [("resiliparse", 0.89), slow("trafilatura", 0.95)])
def test_extraction_finds_the_articles_that_people_marked(build, library, least):
    made = build("text", WEB / "articles.warc.gz", None, extract=library, keep_columns="url")
    ours = dict(zip(made.columns["url"], made.columns["text"], strict=True))
    precisions, recalls = [], []
    for truth in map(
        json.loads, gzip.decompress((WEB / "articles-truth.jsonl.gz").read_bytes()).splitlines()
    ):
        found, wanted = four_grams(ours.get(truth["url"], "")), four_grams(truth["text"])
        precisions.append((found & wanted).total() / found.total())
        recalls.append((found & wanted).total() / wanted.total())
    precision, recall = (sum(values) / len(values) for values in (precisions, recalls))
    print(f"{library}: F1 {2 * precision * recall / (precision + recall):.3f}")
    assert 2 * precision * recall / (precision + recall) >= least


@pytest.mark.data
def test_common_crawls_own_files(build):
    for name, words in (("whirlwind.warc.gz", "Escopete ye un"), ("whirlwind.warc.wet.gz", "Menú")):
        (row,) = build("text", WEB / name, None, keep_columns="url").rows
        assert (row["url"], words in row["text"]) == (
            "https://an.wikipedia.org/wiki/Escopete",
            True,
        )
