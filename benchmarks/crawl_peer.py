"""datatrove's steps for FineWeb and FineWeb-2. crawl.py runs it in an environment of its own.

It reads a request as JSON, and prints its findings so.
"""

import json
import sys
import tempfile
import time

from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from tokenizers import Tokenizer

FINEWEB = [
    filters.GopherRepetitionFilter(),
    filters.GopherQualityFilter(),
    filters.C4QualityFilter(filter_no_terminal_punct=False),
    filters.FineWebQualityFilter(),
]
MASK = PIIFormatter(email_replacement="email@example.com", ip_replacement="192.0.2.1")


def first_failure(page, rules):
    for rule in rules:
        if (verdict := rule.filter(page)) is not True:
            return verdict[1]
    return None


def fineweb(text):
    page = Document(text, "0")
    reason = first_failure(page, FINEWEB) if text else "no text"
    return {"reason": reason, "text": None if reason else MASK.format(page.text)}


def fineweb2_rules(name, settings):
    return [
        filters.GopherRepetitionFilter(
            language=name,
            dup_para_frac=0,
            dup_line_char_frac=0,
            dup_para_char_frac=0,
            dup_line_frac=settings["dup_line_frac"],
            top_n_grams=settings["top_n_grams"],
            dup_n_grams=settings["dup_n_grams"],
        ),
        filters.FineWebQualityFilter(
            language=name,
            short_line_thr=999,
            char_duplicates_ratio=0.1,
            line_punct_thr=settings["line_punct_thr"],
            new_line_ratio=settings["new_line_ratio"],
        ),
        filters.GopherQualityFilter(
            language=name,
            max_avg_word_length=settings["max_avg_word_length"],
            min_avg_word_length=settings["min_avg_word_length"],
            stop_words=settings["stopwords"],
            max_non_alpha_words_ratio=settings["max_non_alpha_words_ratio"],
        ),
    ]


def seconds_from_text(texts, tokenizer_file):
    """The CPU time of the rules, the masks, the signatures and tokenizing, with no clustering."""
    tokenizer = Tokenizer.from_file(tokenizer_file)
    with tempfile.TemporaryDirectory() as folder:
        signer = MinhashDedupSignature(folder)
        signer.run([Document(texts[0], "0")], rank=1, world_size=2)
        started = time.process_time()
        kept = [result["text"] for result in map(fineweb, texts) if result["text"]]
        signer.run([Document(text, "0") for text in kept], rank=0, world_size=2)
        tokenizer.encode_batch(kept)
        return time.process_time() - started


def main(request):
    extract = Trafilatura(deduplicate=False).extract
    findings = {"fineweb": [fineweb(extract(html)) for html in request["pages"]], "fineweb2": {}}
    for name, texts in request["texts"].items():
        rules = fineweb2_rules(name, request["settings"][name])
        findings["fineweb2"][name] = [first_failure(Document(text, "0"), rules) for text in texts]
    findings["seconds"] = seconds_from_text(request["timed"], request["tokenizer"])
    print(json.dumps(findings))


if __name__ == "__main__":
    main(json.load(sys.stdin))
