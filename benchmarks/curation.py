"""Curation: what it finds, against brute force and datatrove, and its CPU time beside datatrove's.

    python benchmarks/curation.py WORK --data SAMPLES [--only beside_datatrove,...]

WORK and SAMPLES are as for speed.py. It exits 1 if a target is missed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import numpy as np
import speed_inputs
from measure import disk_mb, measure

from prepkit.job.options import Job
from prepkit.launch.run import Run, store_draft
from prepkit.launch.start import plan_job
from prepkit.review.dropped import dropped_records
from prepkit.stages import stages_of
from prepkit.steps.contamination import MAX_CHARACTERS
from prepkit.store.manifest import read_manifest
from prepkit.store.paths import SaveDir

WORD = re.compile(r"[\u3040-\u9fff]|(?:(?![\u3040-\u9fff])[^\W_])+")
ENGLISH_RULES = "gopher", "fineweb"
missed = []


def report(what, value, holds=True):
    print(f"| {what} | {value} |", flush=True)
    missed.extend([what] * (not holds))


def texts_in(path):
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts))
    return path


def planned(scratch, data, **options):
    save_dir = tempfile.mkdtemp(dir=scratch)
    return plan_job(
        Job(data=[str(data)], recipe="lm", models=["gpt2"], save_dir=save_dir, **options)
    )


def curate(scratch, data, **options):
    """The CPU seconds of every stage before tokenizing, and the save folder."""
    job = planned(scratch, data, **options)
    (folder := Path(tempfile.mkdtemp(dir=scratch), "run-0")).mkdir()
    store_draft(job.draft, folder)
    started = time.process_time()
    for stage in takewhile(lambda s: not s.is_main, stages_of(job.draft.stored_plan, folder)):
        for item in stage.items:
            stage.run(item)
    return time.process_time() - started, job.plan.save_dir


def dropped(scratch, data, **options):
    """Each dropped record's place, with that of the record that it is a copy of, if any."""
    job = planned(scratch, data, **options)
    job.build_in_process()
    output = job.plan.output_dir(job.plan.outputs[0])
    manifest = read_manifest(output)
    reasons = set(manifest.splits["train"].dropped)

    def place(origin):
        return int(line[1]) - 1 if (line := re.search(r"line (\d+)$", origin)) else None

    records = dropped_records(output, manifest, ["train"], reasons, None)
    return {place(record.origin): place(record.because) for record in records}


def shingles(text):
    words = WORD.findall(text.casefold())
    return {tuple(words[at : at + 5]) for at in range(max(len(words) - 4, 1))}


def jaccard(first, second):
    return len(first & second) / len(first | second)


def against_brute_force(work, data, scratch):
    for name in ("english", "cjk"):
        texts = texts_in(speed_inputs.corpora(work)[name])
        pieces = (text[at : at + 3000] for text in texts for at in (0, 3000))
        edited_copies(name, [piece for piece in pieces if len(piece) > 200], scratch)


def edited_copies(name, texts, scratch):
    """5,000 documents, then 2,000 copies with up to a twentieth of their words replaced."""
    draw, texts = random.Random(0), texts[:5000]
    for original in texts[:2000]:
        share = draw.random() ** 2 / 20
        texts.append(
            WORD.sub(
                lambda w, share=share: f" x{draw.random()} " if draw.random() < share else w[0],
                original,
            )
        )
    causes = dropped(scratch, write(Path(scratch, f"{name}.jsonl"), texts), dedup=["near"])
    sets = list(map(shingles, texts))
    close = [
        n
        for n in range(len(texts) - 2000, len(texts))
        if jaccard(sets[n], sets[n - len(texts) + 2000]) > 0.9
    ]
    found = sum(n in causes for n in close) / len(close)
    least = min(jaccard(sets[record], sets[cause]) for record, cause in causes.items())
    report(f"{name}: of {len(close):,} copies above 0.9, dropped", f"{found:.1%}", found >= 0.99)
    report(
        f"{name}: of {len(causes):,} dropped, the least like its cause",
        f"{least:.2f}",
        least >= 0.7,
    )


def datatrove_python(work):
    """That of an environment of its own, as datatrove needs an older xxhash."""
    python = work / "datatrove/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        packages = ("datatrove[processing]", "jieba", "orjson", "regex", "spacy", "xxhash<4")
        packages += ("tokenizers<1",)
        install = (python, "-m", "pip", "install", "--quiet")
        subprocess.run([*install, *packages], check=True)
        subprocess.run([*install, f"trafilatura=={version('trafilatura')}"], check=True)
    return python


def beside_datatrove(work, data, scratch):
    corpora, python = speed_inputs.corpora(work), datatrove_python(work)
    head, web = speed_inputs.head(corpora["english"], 2_000_000), corpora["web"]
    command = [python, Path(__file__).with_name("curation_peer.py"), head, web]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for family in ENGLISH_RULES:
        failed = dropped(scratch, web, quality=[family])
        same = np.mean([(n not in failed) == passes for n, passes in enumerate(theirs[family])])
        report(f"{family}: C4 pages with datatrove's verdict", f"{same:.1%}", same >= 0.98)

    def speed(path, **options):
        """Less what one record costs, such as indexing the benchmarks."""
        one = write(Path(scratch, "one.jsonl"), ["fog"])
        fixed, whole = (
            min(curate(scratch, p, **options)[0] for _ in range(3)) for p in (one, path)
        )
        return path.stat().st_size / 1e6 / (whole - fixed)

    for what, ours, path, seconds in (
        (
            "--dedup near",
            speed(corpora["english"], dedup=["near"]),
            head,
            theirs["signing seconds"],
        ),
        ("--quality", speed(web, quality=list(ENGLISH_RULES)), web, theirs["quality seconds"]),
    ):
        peer = path.stat().st_size / 1e6 / seconds
        report(
            f"{what}: MB a CPU-second, and datatrove's",
            f"{ours:.0f} and {peer:.2f}: {ours / peer:.0f}×",
            ours >= (250 if what == "--quality" else 30) * peer,
        )
    scan = speed(corpora["english"], decontaminate=["mmlu,gsm8k"], data_root=str(data / "hub"))
    report("--decontaminate mmlu,gsm8k: MB a CPU-second", f"{scan:.0f}", scan >= 30)


def at_ten_times(work, data, scratch):
    """Short documents, a fifth of them copies, as they cost the most for their size."""
    lines, seconds = texts_in(speed_inputs.corpora(work)["short"]), []
    for count in (100_000, 1_000_000):
        draws = (random.Random(n if n % 5 else n // 2 + 1) for n in range(count))
        texts = (" ".join(draw.choices(lines, k=3)) for draw in draws)
        spent, save_dir = curate(scratch, write(Path(scratch, "many.jsonl"), texts), dedup=["near"])
        seconds.append(spent)
    ratio = seconds[1] / seconds[0]
    report("Time for 1,000,000 documents over 100,000", f"{ratio:.1f}×", ratio < 13)
    for name in ("curation", "shuffles"):
        size = disk_mb(save_dir.private / name) * 1e6
        report(f"Bytes a document in .prepkit/{name}", f"{size / count:.0f}")


def made_up(seed, words):
    return " ".join(f"w{n}" for n in random.Random(seed).choices(range(50_000), k=words))


def hard_cases(work, data, scratch):
    words, chain = made_up(0, 400).split(), []
    for step in range(4000):
        words[random.Random(step).randrange(400)] = f"x{step}"
        chain.append(" ".join(words))
    path = write(Path(scratch, "chain.jsonl"), chain)
    whole, sliced = (curate(scratch, path, dedup=["near"], slice_mb=mb)[0] for mb in (64, 0.09))
    report(
        "A chain of 4,000 near copies, in slices of 90 KB and in one",
        f"{sliced:.1f} s and {whole:.1f} s",
        sliced < 2 * whole + 1,
    )

    def with_one_stem(count):
        stem = "Which of the following is true?"
        choices = [[made_up(4 * n + k, 3) for k in range(4)] for n in range(count)]
        items = (json.dumps({"question": stem, "choices": own}) + "\n" for own in choices)
        (exam := Path(scratch, "exam.jsonl")).write_text("".join(items))
        texts = write(Path(scratch, "stems.jsonl"), (f"{stem} {' '.join(own)}" for own in choices))
        return curate(scratch, texts, decontaminate=[str(exam)])[0]

    ratio = with_one_stem(20_000) / with_one_stem(2000)
    report("20,000 items and records with one stem, over 2,000", f"{ratio:.1f}×", ratio < 15)


def memory(work, data, scratch):
    """The largest process of a whole run, beside what its curating jobs would ask of Slurm."""
    exam = Path(scratch, "large.jsonl")
    items = ({"question": made_up(n, 100)} for n in range(MAX_CHARACTERS // 700))
    exam.write_text("".join(json.dumps(item) + "\n" for item in items))
    near = ("--dedup", "near", "--slice-mb", 999)
    cases = {
        "1.4 million short lines in one slice": ((made_up(n, 6) for n in range(1_400_000)), near),
        "one text 3 million times": ([made_up(0, 6)] * 3_000_000, near),
        "a benchmark near its limit": (
            (made_up(10**6 + n, 200) for n in range(20_000)),
            ("--decontaminate", exam),
        ),
    }
    for name, (texts, flags) in cases.items():
        save_dir = Path(tempfile.mkdtemp(dir=scratch))
        job = ("--data", write(Path(scratch, "texts.txt.jsonl"), texts), "--recipe", "text")
        command = [sys.executable, "-m", "prepkit", "run", *job, *flags, "--save-dir", save_dir]
        peak = measure(command).peak_mb
        stages = Run.all(SaveDir(save_dir))[-1].stages
        asked = min(stage.resources().megabytes for stage in stages if "curate" in stage.job)
        report(f"Peak MB on {name}, and the least asked for", f"{peak:.0f}, {asked}", peak < asked)


def main():
    cases = (beside_datatrove, at_ten_times, hard_cases, memory, against_brute_force)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--only", default=",".join(case.__name__ for case in cases))
    args = parser.parse_args()
    speed_inputs.make(args.work, args.data)
    os.environ["PREPKIT_CACHE"] = str(args.work / "cache")
    print("| What | Measured |\n|---|--:|")
    for case in (case for case in cases if case.__name__ in args.only.split(",")):
        with tempfile.TemporaryDirectory() as scratch:
            case(args.work, args.data, scratch)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
