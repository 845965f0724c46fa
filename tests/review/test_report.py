"""`prepkit report`, as a browser shows it, and `inspect` on a save folder."""

import gzip
import html
import json
import re
import shutil
import sys

import pytest
from support import ROOT, auto_tokenizer, gpt2_documents, plain_ids, prose, write_jsonl
from support.browser import Page, opened

import prepkit
from prepkit.sources import read

MARKUP = "</title></style><script>console.error(1)</script><img src=x onerror=alert(1)>{{ 7*7 }}"
TEXTS = prose(60)


@pytest.fixture(scope="module")
def job(new_save_dir, tmp_path_factory):
    folder, save_dir = tmp_path_factory.mktemp("data"), new_save_dir()
    web = [
        {"text": text, "site": ("a", MARKUP, None)[n % 3], "id": n} for n, text in enumerate(TEXTS)
    ]
    web += [{"text": MARKUP, "site": "spam", "id": 60}, web[4] | {"id": 61}]
    write_jsonl(folder / "web.jsonl", web)
    write_jsonl(folder / "notes.jsonl", [f"{MARKUP} {n}" for n in range(9)])
    labelled = [{"text": f"{n} " * n, "label": "good" if n % 4 else MARKUP} for n in range(1, 41)]
    write_jsonl(folder / "reviews.jsonl", labelled)
    (folder / "job.toml").write_text(f"""
        models = ["gpt2", "bert"]
        save_dir = "{save_dir}"
        seq_len = 32
        [[datasets]]
        data = "web.jsonl"
        recipe = "lm"
        where = "id <> 60"
        dedup = "exact"
        keep_columns = ["site", "id"]
        [[datasets]]
        data = "notes.jsonl"
        recipe = "lm"
        [[datasets]]
        data = "reviews.jsonl"
        recipe = "classify"
        [mix]
        interpolation = "linear"
        schedule = {{ 0 = {{ web = 9, notes = 1 }}, 50 = {{ web = 1, notes = 1 }} }}
    """)
    prepkit.prepare(folder / "job.toml")
    return folder / "job.toml", save_dir


@pytest.fixture
def report(cli, tmp_path):
    def write(*arguments):
        result = cli("report", *arguments, "--to", tmp_path / "report.html")
        assert result.returncode == 0, result
        return Page((tmp_path / "report.html").read_text())

    return write


@pytest.mark.tools
def test_a_browser_shows_the_plots_and_shows_markup_as_text(job, report, tmp_path):
    report(*job)
    page, console = opened(tmp_path / "report.html")
    assert console == []
    assert set(page.plots) == {
        *("records", "lengths", "labels", "padding", "tokens by dataset", "tokens by column"),
        *("tokenizers", "shares", "passes", "time", "copies"),
    }
    assert all(shapes for name, shapes in page.plots.items() if name != "copies"), (
        "a plot has no shape"
    )
    assert not page.tags & {"script", "img"}
    assert f"text {MARKUP}" in page.text, "a dropped record"
    assert f"{MARKUP[:60]}" in page.plot_texts["labels"]
    assert "<script>console.error(1)" in "".join(page.marked), "a trained row"
    assert not re.search(r"""(href|src)="(?!#|data:)""", page.html)

    # The same way of looking does find an error.
    markup = (tmp_path / "report.html").read_text()
    (tmp_path / "bad.html").write_text(markup.replace("<h1>", "<script>1</script><h1>"))
    assert opened(tmp_path / "bad.html")[1]


# It gives, for each frame, the most pixels by which anything in it can be scrolled sideways.
MEASURES_FRAMES = """<script>onload = () => {
  const overflows = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach(details => details.open = true);
    const scrolls = box => ["auto", "scroll"].includes(getComputedStyle(box).overflowX);
    const boxes = [page.documentElement, ...[...page.querySelectorAll("*")].filter(scrolls)];
    return Math.max(...boxes.map(box => box.scrollWidth - box.clientWidth));
  });
  document.body.textContent = JSON.stringify(overflows);
}</script>"""


@pytest.mark.tools
def test_nothing_scrolls_sideways_on_a_wide_screen_or_a_phone(job, report, tmp_path):
    long_name = "a_long_name_with_no_space_" * 5
    large = shutil.copytree(job[1] / "gpt2/web", tmp_path / long_name / "web")
    manifest = json.loads((large / "manifest.json").read_text())
    manifest["scores"] = {"quality": {"0.10": 20, "0.50": 30, "0.90": 10}}
    manifest["options"]["where"] = "quality > 0.5 and quality_rank >= 0.4"
    manifest["originals"] = {f"/scratch/{long_name} train": 1}
    manifest["splits"]["train"] |= {"records": 10**11, "kept": 10**10, "tokens": 10**13}
    (large / "manifest.json").write_text(json.dumps(manifest))
    page = report(*job, large)
    assert "quality_rank >= 0.4" in page.plot_texts["score"]

    frames = [(width, page.html) for width in (1400, 950, 790, 390)]
    frames.append((390, page.html.replace("<h1>", '<h1 style="width: 500px">')))
    (tmp_path / "frames.html").write_text(
        "".join(
            f'<iframe width="{width}" srcdoc="{html.escape(markup)}"></iframe>'
            for width, markup in frames
        )
        + MEASURES_FRAMES
    )
    *overflows, made_too_wide = json.loads(opened(tmp_path / "frames.html")[0].text)
    assert overflows == [0, 0, 0, 0]
    assert made_too_wide > 100


def test_the_figures_agree_with_the_tokenizer_and_the_loader(job, report):
    output = job[1] / "gpt2/web"
    page, lengths = report(output), list(map(len, gpt2_documents(TEXTS)))
    assert "Records in 62 where −1 1.6% duplicate −1 1.6% Records kept 60" in page.text
    assert re.search(r"web.jsonl, line 62 .* 100% like \S+web.jsonl, line 5", page.text)
    assert f"(none) {sum(lengths[2::3]):,} " in page.plot_texts["tokens by column"]
    assert "Tokens by id Its values do not form groups" in page.text
    for low, high, rows in re.findall(r"(\d+) to (\d+) tokens: (\d+) rows?", page.text):
        assert sum(int(low) <= length <= int(high) for length in lengths) == int(rows)
        assert not int(low) <= 32 < int(high)
    assert sum(map(int, re.findall(r"tokens: (\d+) rows?", page.text))) == 60
    for pack in ("greedy", "best_fit"):
        padding = 1 - sum(lengths) / (32 * len(prepkit.load(output, pack=pack)))
        assert f"packed, {pack} {padding:.1%}" in page.text
    assert "evenly spread" not in page.text


def test_tokenizers_are_compared_on_the_same_text(job, report):
    page = report(job[1] / "gpt2/web", job[1] / "bert/web")
    size = len("".join(TEXTS).encode())
    for name in ("gpt2", "bert"):
        ids = [token for row in plain_ids(name, TEXTS) for token in row]
        unknown = ids.count(auto_tokenizer(name).unk_token_id) / (len(ids) + 60)
        assert f"{name} {size / len(ids):.2f} {len(ids) + 60:,} {unknown:.2%}" in page.text


def test_a_mixture_gives_what_its_loader_draws(job, report):
    page = report(job[0], "--steps", 80, "--batch-size", 4)
    batches = prepkit.loader(prepkit.load_mix(job[0], "gpt2", numpy=True), 4, indices=True)
    drawn = [s for _, batch in zip(range(80), batches, strict=False) for s in batch["source"]]
    rows = len(prepkit.load(job[1] / "gpt2/notes"))
    shown = re.search(r"with gpt2 For 80 steps of 4 rows.*? notes (\d+) \S+ \S+ (\S+)", page.text)
    assert shown.groups() == (str(drawn.count(1)), f"{drawn.count(1) / rows:.2f}")


def test_many_parts_are_sampled_and_no_file_is_cut_again(
    report, lm, corpus_output, tmp_path, monkeypatch
):
    texts = [f"{n} {'fog ' * 800}" if n % 10 else "" for n in range(900)]
    for name in ("a", "b"):
        with gzip.open(tmp_path / f"{name}.jsonl.gz", "wt", compresslevel=0) as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    lm(tmp_path / "a.jsonl.gz", tmp_path / "b.jsonl.gz", "--slice-mb", 4)
    monkeypatch.setattr(sys.modules["prepkit.review.report.outputs"], "PARTS_MEASURED", 1)
    monkeypatch.setattr(read, "read_share", None)
    page = report(corpus_output)
    assert re.search(r"Sampled: the \d+ rows of 1 evenly spread part,", page.text)
    assert "a.jsonl.gz, line 11" in page.text


def test_a_moved_and_damaged_output_is_reported_as_far_as_it_goes(job, report, tmp_path):
    moved = shutil.copytree(job[1] / "gpt2/notes", tmp_path / "a/b/notes")
    next(moved.glob("train/*/data.arrow")).unlink()
    page = report(moved, job[1] / "gpt2/notes")
    assert re.search(rf"{moved} This section is incomplete. \S+ is missing", page.text)
    assert page.text.count("The first training rows") == 1


def test_synthetic_rows_and_outputs_of_the_first_release(report, run, save_dir, tmp_path):
    run("--tasks", "mmlu,squad_v2", "--synthetic", "--limit", 5, "--format", "arrow")
    released = shutil.copytree(ROOT / "tests/released/format_1", tmp_path / "released")
    (released / ".prepkit/tokenizers").symlink_to(save_dir / ".prepkit/tokenizers")
    page = report(save_dir, released)
    assert page.text.count("These rows are SYNTHETIC") == 2
    assert page.text.count("The first training rows") == 6


def test_what_cannot_be_obeyed_is_refused(job, cli, tmp_path):
    to = ("--to", tmp_path / "r.html")
    for arguments, cause in {
        (job[1], "--to", job[0]): "an HTML file",
        (job[1], "--steps", 5, *to): "[mix] table",
        (job[1], "--save-dir", tmp_path, *to): "--save-dir goes with",
        (job[0], "--save-dir", tmp_path, *to): "Run it first",
        (tmp_path, *to): "not a sealed output",
    }.items():
        result = cli("report", *arguments)
        assert (result.returncode, cause in result.stderr) == (2, True), result
    assert not list(tmp_path.iterdir())


def test_inspect_gives_one_table_for_a_save_folder(job, cli, tmp_path):
    shown = cli("inspect", job[1]).stdout
    tokens = sum(map(len, gpt2_documents(TEXTS)))
    assert re.search(rf"gpt2/web +lm +32 +62 +2 +60 +{tokens:,}", shown)
    assert len(shown.splitlines()) == 2 + 6
    assert len(cli("inspect", "--save-dir", job[1], "--json").stdout.splitlines()) == 6
    copy = shutil.copytree(job[1] / "gpt2", tmp_path / "gpt2")
    next(copy.glob("web/train/*/data.arrow")).write_bytes(b"")
    result = cli("inspect", tmp_path)
    assert (result.returncode, "DAMAGED" in result.stdout) == (1, True)
