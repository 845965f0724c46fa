"""--clean, --block and --dedup lines, against datatrove's own steps and plain Python."""

import gzip
import json
import random

import pytest
from datatrove.data import Document
from datatrove.pipeline.filters import C4QualityFilter
from datatrove.pipeline.formatters import FTFYFormatter, PIIFormatter
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gpt2_documents, stored, write_jsonl
from support.corpora import document, drops, numbered, stored_results
from support.crawls import WEB

from prepkit.kernels.addresses import email_addresses, public_ip_addresses
from prepkit.sources.removals import without_stretches
from prepkit.steps import c4

LINES = [document(n, 12) for n in range(40)]
PROSE = "\n".join(LINES[:5])
MASKED = {
    "Write to keeper.1@fog.example.co.uk, or not.": "Write to email@example.com, or not.",
    "<o'neil+tide@bay.org>": "<email@example.com>",
    "请联系tide@bay.cn谢谢": "请联系email@example.com谢谢",
    "josé@bay.org;ann@bay.org": "email@example.com;email@example.com",
    "From 8.8.4.4:53, and 93.184.216.34.": "From 192.0.2.1:53, and 192.0.2.1.",
    "At [2606:4700::1111]:80": "At [2001:db8::1]:80",
}
LEFT_ALONE = [
    "10.0.0.1, 192.168.1.1, 127.0.0.1 and fe80::1:2 are private",
    "1.2.3.4.5 and 300.1.1.1 and v1.2.3.4 are no addresses, nor is 2024:12:30",
    "See https://example.org/@keeper.fog, logo@2x.png, @keeper and a@b",
]


def test_addresses_are_masked_and_counted_and_shown_nowhere(run, cli, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [*MASKED, *LEFT_ALONE, *MASKED])
    flags = ("--data", data, "--recipe", "text", "--clean", "pii,unicode", "--dedup", "exact")
    printed = run(*flags).stdout
    output = save_dir / "text/d"
    assert stored(output)["text"] == [*MASKED.values(), *LEFT_ALONE]
    assert "cleaned e-mail addresses: 158 characters, in 10 places of 8 texts" in printed
    preview = cli("preview", *flags, "--save-dir", save_dir).stdout
    assert "Write to [masked], or not." in preview and "Write to email@example.com" in preview
    cli("report", output, "--to", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "Write to [masked], or not." in report
    files = [path.read_bytes() for path in output.rglob("*") if path.is_file()]
    shown = printed + preview + report + cli("dropped", output).stdout + str(files)
    assert [secret for secret in ("keeper.1", "bay.", "8.8.4", "2606") if secret in shown] == []


def test_a_chat_is_masked_in_every_turn_and_offsets_are_refused(build):
    def chat(address):
        turns = (("user", f"I am {address}"), ("assistant", f"Hello, {address}"))
        return [{"messages": [{"role": role, "content": text} for role, text in turns]}]

    assert (
        build("sft", chat("a@bay.org"), clean="pii").rows
        == build("sft", chat("email@example.com")).rows
    )
    question = {
        "context": "Fog",
        "question": "What?",
        "answers": {"text": ["Fog"], "answer_start": [0]},
    }
    assert "offsets" in build.refusal("qa", [question], "bert", clean="pii")
    assert "plain documents" in build.refusal("sft", chat("a"), clean="c4")
    assert "plain documents" in build.refusal("sft", chat("a"), dedup="lines")


@pytest.mark.parametrize("text", ["a" * 10**6 + "@", "a@" * 10**6, "1." * 10**6, "@a." * 10**6])
def test_no_text_makes_the_search_for_addresses_hang(text):
    found = [*email_addresses(text), *public_ip_addresses(text, 4), *public_ip_addresses(text, 6)]
    assert found == []


def test_wrong_decoding_is_repaired_as_fineweb2_repairs_it(build):
    texts = ["The cafÃ© â€œFogâ€\x9d", "Fish &amp; chips\x00", "“Curly” ﬁne，wide", "plain"]
    made = build("text", texts, None, clean="unicode")
    assert made.columns["text"] == list(map(FTFYFormatter().format, texts))
    assert made.columns["text"][0] == "The café “Fog”"
    assert made.manifest.cleaning["unicode"].changes == 2


def by_datatrove(text):
    """Its count of sentences needs spaCy, so that rule is left out."""
    page = Document(text, "0")
    verdict = C4QualityFilter(filter_no_terminal_punct=False, min_num_sentences=-1).filter(page)
    return page.text if verdict is True else verdict[1]


def by_c4(text):
    verdict, stretches = c4.apply_rules(text)
    return {1: "lorem_ipsum", 2: "curly_bracket"}.get(verdict) or without_stretches(text, stretches)


PIECES = ["fog ", "tide. ", " ", "\n", "\r\n", "\t", "[1]", "[edit]", "{", "JavaScript", "x" * 1001]
PIECES += ["Lorem ipsum ", "uses cookies", "the lamp was lit "]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_c4s_line_rules_are_datatroves(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(c4, "MIN_SENTENCES", 0)
        assert by_c4(text) == by_datatrove(text)


@pytest.mark.data
def test_real_pages_are_cleaned_as_datatrove_cleans_them(build):
    pages = build("text", WEB / "articles.warc.gz", None, language="en", keep_columns="url")
    cleaned = build("text", WEB / "articles.warc.gz", None, clean="c4,pii", keep_columns="url")
    ours = dict(zip(cleaned.columns["url"], cleaned.columns["text"], strict=True))
    mask = PIIFormatter(email_replacement="email@example.com", ip_replacement="192.0.2.1").format
    same = [ours[p["url"]] == mask(by_datatrove(p["text"])) for p in pages.rows if p["url"] in ours]
    assert len(same) > 140 and sum(same) >= 0.98 * len(same)


def test_c4_drops_and_counts_and_later_steps_see_what_it_has_left(build):
    noisy = f"Home\n{PROSE}[3]\n\nThis site uses cookies to work.\nShare"
    chinese = "\n".join(document(n, 30, chinese=True) for n in range(5))
    texts = [
        noisy,
        PROSE,
        f"{PROSE}\nLorem ipsum dolor sit",
        f"{PROSE}\nif (a) {{ b",
        LINES[9],
        chinese,
    ]
    made = build("lm", texts, "gpt2", clean="c4", dedup="exact")
    assert made.columns["input_ids"] == gpt2_documents([PROSE, chinese])
    reasons = ["duplicate", "c4_lorem_ipsum", "c4_curly_bracket", "c4_few_sentences"]
    assert [entry.reason for entry in drops(made)] == reasons
    cleaning = made.manifest.cleaning["c4"]
    assert (cleaning.changes, cleaning.characters) == (1, len(noisy) - len(PROSE))
    assert cleaning.before.startswith("Home\n") and cleaning.after.startswith(LINES[0])


def test_gopher_judges_a_page_before_c4_and_fineweb_after(build):
    menu = "\n".join(f"Menu{n}" for n in range(30))
    prose = "\n".join(LINES[:20])
    texts = [f"{prose}\n{menu}", prose + "".join(f"\n{n} {n}7" for n in range(60))]
    made = build("text", texts, None, quality="gopher,fineweb", clean="c4")
    assert made.columns["text"] == [prose]
    assert [entry.reason for entry in drops(made)] == ["gopher_min_letter_words"]
    assert made.rows[0]["fineweb_short_lines"] == 0


def first_lines(texts, least=30):
    seen, kept = set(), []
    for text in texts:
        lines = []
        for line in text.split("\n"):
            if len(line.strip()) < least or line.strip() not in seen:
                lines.append(line)
            seen.add(line.strip())
        kept.append("\n".join(lines))
    return [text for text in kept if text.strip()]


@pytest.mark.parametrize("slice_mb", [32, 0.002])
@pytest.mark.parametrize("seed", range(2))
def test_of_a_repeated_line_the_first_stays(build, seed, slice_mb):
    draw = random.Random(seed)
    pool = [*(document(n, 9) for n in range(150)), f" {document(0, 9)}\r", "Home", "", "灯" * 30]
    texts = ["\n".join([*draw.choices(pool, k=draw.randint(0, 5)), pool[n]]) for n in range(120)]
    made = build("text", texts, None, dedup="lines", slice_mb=slice_mb)
    assert made.columns["text"] == first_lines(texts)
    assert made.manifest.splits["train"].dropped == {"repeated_lines": 120 - len(made.rows)}
    assert 0 < len(made.rows) < 120


def test_a_line_stays_in_a_document_that_stays_and_tokens_are_counted_after(build, cli, tmp_path):
    texts = ["\n".join(LINES[n : n + 6]) for n in (0, 3, 3, 6)]
    records = [{"meta": {"body": text}, "n": n} for n, text in enumerate(texts)]
    options = {"text_column": "meta.body", "dedup": "exact,lines", "where": "n > 0", "clean": "c4"}
    made = build("lm", records, "gpt2", keep_columns="token_count", **options)
    expected = first_lines([texts[1], texts[3]])
    assert made.columns["input_ids"] == gpt2_documents(expected)
    assert made.columns["token_count"] == list(map(len, gpt2_documents(expected)))
    assert cli("export", made.path, "--format", "jsonl", "--to", tmp_path / "out").returncode == 0
    (shard,) = (tmp_path / "out").glob("*.jsonl")
    assert [json.loads(line)["text"] for line in shard.read_text().splitlines()] == expected


def test_lines_of_a_test_set_and_of_an_earlier_output_come_first(build, tmp_path):
    earlier = build("lm", [f"{LINES[0]}\n{LINES[1]}"], "gpt2")
    write_jsonl(tmp_path / "d/test.jsonl", [f"{LINES[2]}\n{LINES[2]}"])
    write_jsonl(tmp_path / "d/train.jsonl", ["\n".join(LINES[1:4])])
    made = build("text", tmp_path / "d", None, dedup="lines", against=earlier.path)
    assert made.columns["text"] == [LINES[3]]
    assert stored(made.path, "test")["text"] == [f"{LINES[2]}\n{LINES[2]}"]


def test_a_file_at_the_end_changes_no_earlier_lines(build, tmp_path):
    write_jsonl(tmp_path / "c/0.jsonl", [PROSE])
    options = {"dedup": "lines", "name": "growing"}
    build("text", tmp_path / "c", None, **options)
    before = stored_results(build.save_dir, "lines")
    write_jsonl(tmp_path / "c/1.jsonl", ["\n".join(LINES[3:7])])
    made = build("text", tmp_path / "c", None, **options)
    assert (made.built, made.columns["text"][1]) == (1, "\n".join(LINES[5:7]))
    assert before.items() < stored_results(build.save_dir, "lines").items()


BLOCK_LIST = """# As people write them
spam.example
WWW.Loud.Example.
0.0.0.0 hosts.example # an old one
*.wild.example
||ads.example^
https://whole.example/
bücher.example
http://www.mixed.example/bad/page?id=1
plain.example/bad/
"""
URLS = {
    "https://spam.example": True,
    "http://user@a.b.SPAM.example:8080/x?y#z": True,
    "https://notspam.example/spam.example": False,
    "https://spam.example.org/": False,
    "https://www.loud.example/": True,
    "https://loud.example/": False,
    **{
        f"https://a.{name}.example/x": True
        for name in ("hosts", "wild", "ads", "whole", "xn--bcher-kva")
    },
    "https://mixed.example/bad/page?id=1#top": True,
    "https://mixed.example/bad/page?id=12": False,
    "plain.example/bad": True,
    "https://plain.example/good": False,
    None: False,
}


@pytest.mark.parametrize("saved", ["plain", "windows", "gzip"])
def test_a_domain_blocks_its_subdomains_and_a_url_itself(build, tmp_path, saved):
    content = {
        "plain": BLOCK_LIST.encode(),
        "windows": BLOCK_LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        "gzip": gzip.compress(BLOCK_LIST.encode()),
    }
    (listed := tmp_path / ("domains.gz" if saved == "gzip" else "domains")).write_bytes(
        content[saved]
    )
    records = [{"text": f"Page {n}", "metadata": {"url": url}} for n, url in enumerate(URLS)]
    made = build("text", records, None, block=listed, keep_columns="metadata.url")
    assert made.columns["metadata.url"] == [
        url for url, is_blocked in URLS.items() if not is_blocked
    ]
    assert made.manifest.splits["train"].dropped == {"blocked": sum(URLS.values())}
    assert "1 record has no URL" in made.warnings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.example\nnot a domain\n", "list, line 2: 'not a domain' is not a domain"),
        (b"a.example,news\n", "line 1"),
        (b"a.example\rb.example\r", "CR alone"),
        ("a.example\n".encode("utf-16"), "UTF-16"),
        (b"# nothing\n", "lists no domain"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(build, tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    records = [{"text": "Fog", "url": "https://a.example"}]
    assert message in build.refusal("text", records, None, block=tmp_path / "list")
    assert "each record's URL" in build.refusal(
        "text", numbered(["Fog"]), None, block=tmp_path / "list"
    )
