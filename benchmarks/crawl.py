"""From a crawl to tokens: verdicts and CPU time beside datatrove's, and beside bare loops.

    python benchmarks/crawl.py WORK --data SAMPLES [--only beside_datatrove,...]

WORK and SAMPLES are as for speed.py. It exits 1 if a target is missed.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec
import speed_inputs
from curation import datatrove_python, missed, report, texts_in, write
from measure import measure

from prepkit.job.options import Job
from prepkit.launch.run import store_draft
from prepkit.launch.start import plan_job
from prepkit.sources.formats.warc import read_warc
from prepkit.sources.records import Piece
from prepkit.sources.storage.files import pin_local
from prepkit.stages import stages_of
from prepkit.steps.quality_rules import bundled_settings
from prepkit.tokenize.engines import ENVIRONMENT

FINEWEB = {"quality": ["gopher,fineweb"], "clean": ["c4,pii"]}
CHAIN = FINEWEB | {"dedup": ["near"]}
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS_A_LANGUAGE = 100
TURNS = 5


def planned(scratch, data, **options):
    """Every job does all its work, but in one save folder, so that a tokenizer is loaded once."""
    where = {"save_dir": str(Path(scratch, "save")), "name": "crawl"}
    return plan_job(Job(data=[str(data)], rebuild=True, overwrite=True, **where, **options))


def kept_rows(scratch, data, **options):
    from datasets import load_from_disk

    job = planned(scratch, data, recipe="text", **options)
    job.build_in_process()
    return load_from_disk(job.plan.output_dir(job.plan.outputs[0]).root)["train"].to_list()


def seconds(scratch, data, until="seal", **options):
    """The CPU time of the stages before one."""
    job = planned(scratch, data, recipe="lm", models=["gpt2"], **options)
    (folder := Path(tempfile.mkdtemp(dir=scratch), "run-0")).mkdir()
    store_draft(job.draft, folder)
    stages = stages_of(job.draft.stored_plan, folder)
    started = time.process_time()
    for stage in stages[: [stage.name for stage in stages].index(until)]:
        for item in stage.items:
            stage.run(item)
    return time.process_time() - started


def steady_seconds(scratch, data, **options):
    """The best of some turns, less what a run on one page costs."""
    one = write(Path(scratch, "one.jsonl"), ["fog"])
    fixed, whole = (
        min(seconds(scratch, path, **options) for _ in range(TURNS)) for path in (one, data)
    )
    return whole - fixed


def best_seconds(work, turns=TURNS):
    def once():
        started = time.process_time()
        work()
        return time.process_time() - started

    return min(once() for _ in range(turns))


def web_texts(work, data, scratch):
    articles = gzip.decompress((data / "web/articles-truth.jsonl.gz").read_bytes()).splitlines()
    texts = [
        *texts_in(speed_inputs.corpora(work)["web"]),
        *(json.loads(a)["text"] for a in articles),
    ]
    return write(Path(scratch, "web.jsonl"), texts)


def texts_by_language(work, scratch):
    """Pieces of Debian's manuals, of the five commonest languages, and Chinese."""
    corpora, by_name = speed_inputs.corpora(work), {}
    texts = [text[:3000] for name in ("europe", "cjk") for text in texts_in(corpora[name])]
    rows = kept_rows(
        scratch, write(Path(scratch, "all.jsonl"), texts), language=["de,fr,es,it,pt,ru,pl,zh"]
    )
    counts = Counter(row["language"] for row in rows if row["language"] != "zh")
    for code in [*dict(counts.most_common(5)), "zh"]:
        of_language = [row["text"] for row in rows if row["language"] == code]
        step = max(len(of_language) // TEXTS_A_LANGUAGE, 1)
        by_name[bundled_settings().names[code][0]] = of_language[::step][:TEXTS_A_LANGUAGE]
    return by_name


def beside_datatrove(work, data, scratch):
    crawls = sorted((data / "web").glob("*.warc.gz"))
    records = (record.payload for path in crawls for record in read_warc(Piece(pin_local(path))))
    pages = [payload["html"] for payload in records if isinstance(payload, dict)]
    numbered = Path(scratch, "pages.jsonl")
    numbered.write_text(
        "".join(json.dumps({"n": n, "html": html}) + "\n" for n, html in enumerate(pages))
    )
    extracting = {"extract": "trafilatura", "keep_columns": ["n"], "language": ["en"]}
    english = [row["n"] for row in kept_rows(scratch, numbered, **extracting)]
    ours = {row["n"]: row["text"] for row in kept_rows(scratch, numbered, **extracting, **FINEWEB)}
    web, texts = web_texts(work, data, scratch), texts_by_language(work, scratch)
    request = {
        "pages": [pages[n] for n in english],
        "texts": texts,
        "settings": {
            name: msgspec.to_builtins(bundled_settings().settings[name]) for name in texts
        },
        "timed": texts_in(web),
        "tokenizer": str(work / "tokenizers/gpt2/tokenizer.json"),
    }
    command = [datatrove_python(work), Path(__file__).with_name("crawl_peer.py")]
    printed = subprocess.run(
        command, input=json.dumps(request).encode(), stdout=subprocess.PIPE, check=True
    )
    theirs = json.loads(printed.stdout)

    results = dict(zip(english, theirs["fineweb"], strict=True))
    differing = [
        result["reason"] or "kept"
        for n, result in results.items()
        if (n in ours) != bool(result["text"])
    ]
    share = 1 - len(differing) / len(english)
    report(
        f"FineWeb's verdicts on {len(english)} English pages",
        f"{share:.1%} {differing}",
        share >= 0.98,
    )
    equal = [
        ours[n] == result["text"] for n, result in results.items() if result["text"] and n in ours
    ]
    report(
        f"Equal texts, of the {len(equal)} that both keep",
        f"{sum(equal) / len(equal):.1%}",
        sum(equal) >= 0.98 * len(equal),
    )
    agreed = 0
    for name, reasons in theirs["fineweb2"].items():
        path = write(Path(scratch, "language.jsonl"), texts[name])
        kept = {row["text"] for row in kept_rows(scratch, path, quality=["fineweb2"])}
        same = sum(
            (text in kept) == (reason is None)
            for text, reason in zip(texts[name], reasons, strict=True)
        )
        report(
            f"FineWeb-2's verdicts on {len(reasons)} texts in {name} ({reasons.count(None)} kept)",
            f"{same / len(reasons):.1%}",
        )
        agreed += same
    share = agreed / sum(map(len, texts.values()))
    report("FineWeb-2's verdicts on all of those", f"{share:.1%}", share >= 0.95)
    megabytes, spent = web.stat().st_size / 1e6, steady_seconds(scratch, web, **CHAIN)
    report(
        "From text to ids: MB a CPU-second, and datatrove's",
        f"{megabytes / spent:.1f} and {megabytes / theirs['seconds']:.2f}: "
        f"{theirs['seconds'] / spent:.0f}×",
        theirs["seconds"] >= 150 * spent,
    )


def language(work, data, scratch):
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    web, classify = (
        web_texts(work, data, scratch),
        LanguageIdentifier.from_model_file(MODEL_FILE).classify,
    )
    middles = [text[max(len(text) - 1000, 0) // 2 :][:1000] for text in texts_in(web)]
    bare = best_seconds(lambda: list(map(classify, middles)))
    spent = steady_seconds(scratch, web, until="tokenize", language=["en"])
    megabytes = web.stat().st_size / 1e6
    report(
        "--language: MB a CPU-second, and against py3langid's own loop",
        f"{megabytes / spent:.0f}: {bare / spent:.1f}×",
        bare >= 4 * spent,
    )


def from_warc(work, data, scratch):
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    crawl = data / "web/articles.warc.gz"

    def bare_loop():
        with crawl.open("rb") as file:
            for record in ArchiveIterator(file, record_types=WarcRecordType.response):
                body = record.reader.read()
                html = bytes_to_str(body, record.http_charset or detect_encoding(body))
                extract_plain_text(html, main_content=True, alt_texts=False, comments=False)

    bare, spent = best_seconds(bare_loop), steady_seconds(scratch, crawl, **CHAIN)
    pages = sum(1 for _ in read_warc(Piece(pin_local(crawl))))
    report(
        "From WARC to ids: pages a CPU-second, and its time over a bare loop's",
        f"{pages / spent:.0f}: {spent / bare:.2f}×",
        spent <= 1.4 * bare,
    )
    slow = seconds(scratch, crawl, extract="trafilatura", **CHAIN)
    report("The same with trafilatura: pages a CPU-second", f"{pages / slow:.0f}")


def at_ten_times(work, data, scratch):
    costs = []
    for times in (1, 3, 21):  # so that the steps between them are 2 and 20 times the pages
        crawl = Path(scratch, "large.warc.gz")
        crawl.write_bytes((data / "web/articles.warc.gz").read_bytes() * times)
        flags = ["--quality", "gopher,fineweb", "--clean", "c4,pii", "--dedup", "near,lines"]
        flags += ["--language", "en", "--recipe", "text", "--workers", 1]
        where = ["--data", crawl, "--save-dir", tempfile.mkdtemp(dir=scratch)]
        costs.append(measure([sys.executable, "-m", "prepkit", "run", *flags, *where]))
    ratio = (costs[2].cpu - costs[0].cpu) / (costs[1].cpu - costs[0].cpu)
    report(
        "Ten times the pages: the time, and the largest process",
        f"{ratio:.1f}×, {costs[2].peak_mb:.0f} MB",
        ratio < 13 and costs[2].peak_mb < 1000,
    )


def scoring(work, data, scratch):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    texts = texts_in(speed_inputs.corpora(work)["web"])[:32]
    tokenizer = AutoTokenizer.from_pretrained(SST2)
    model = AutoModelForSequenceClassification.from_pretrained(SST2)

    @torch.inference_mode()
    def bare_loop():
        ordered = sorted(texts, key=len)
        for start in range(0, len(ordered), 8):
            batch = ordered[start : start + 8]
            model(**tokenizer(batch, padding=True, truncation=True, return_tensors="pt"))

    path, options = write(Path(scratch, "scored.jsonl"), texts), {"score": [f"s={SST2}:POSITIVE"]}
    seconds(scratch, write(Path(scratch, "one.jsonl"), ["fog"]), "tokenize", **options)  # loads it
    turns = [
        (best_seconds(bare_loop, 1), seconds(scratch, path, "tokenize", **options))
        for _ in range(2)
    ]
    bare, spent = map(min, zip(*turns, strict=True))
    report(
        "--score on a CPU: pages a second, and its time over a bare loop's",
        f"{len(texts) / spent:.1f}: {spent / bare:.2f}×",
        spent <= 1.15 * bare,
    )


if __name__ == "__main__":
    cases = {
        case.__name__: case
        for case in (beside_datatrove, language, from_warc, at_ten_times, scoring)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--only", default=",".join(cases))
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT, OMP_NUM_THREADS="1")
    speed_inputs.make(args.work, args.data)
    print("| What | Measured |\n|---|--:|")
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory(dir=args.work) as scratch:
            cases[name](args.work, args.data, scratch)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))
