"""--dataset fetches only what is read, by content, within the Hub's limits."""

import random
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import auto_tokenizer, gpt2_documents, manifest, part_stamps, prose, stored
from support.mirrors import write_split
from support.servers import COMMIT, Hub, reach_hub, serve

import prepkit
from prepkit.errors import UnreachableError
from prepkit.sources.formats.tables import read_parquet
from prepkit.sources.records import OnHub, Piece
from prepkit.sources.storage import downloads
from prepkit.sources.storage.hub_datasets import pin_entry
from prepkit.store import hub as client

FILES, ROWS = 40, 30
TEXTS = prose(FILES * ROWS)
FLAGS = ("--dataset", "keeper/logs", "--recipe", "lm", "--models", "gpt2")


@pytest.fixture(scope="module")
def hub_root(tmp_path_factory):
    root, noise = tmp_path_factory.mktemp("hub"), random.Random(0).randbytes
    for n in range(FILES):
        rows = [
            {"text": text, "id": noise(40_000 if n < 2 else 300)}
            for text in TEXTS[n * ROWS : (n + 1) * ROWS]
        ]
        write_split(root, f"keeper/logs/data/train-{n:05d}-of-{FILES:05d}.parquet", rows)
    return root


@pytest.fixture
def hub(hub_root, save_dir, monkeypatch):
    auto_tokenizer("gpt2")  # while the real Hub is in reach
    with serve(Hub, root=hub_root, faults=[]) as server:
        reach_hub(server, monkeypatch)
        yield server


def names(hub):
    return {name[:11] for name, _ in hub.fetched}


@pytest.mark.slow
def test_a_preview_a_limit_and_a_dry_run_fetch_only_what_they_read(
    hub, cli, run, save_dir, hub_root
):
    assert cli("preview", *FLAGS, "--limit", 10, "--save-dir", save_dir).returncode == 0
    assert names(hub) == {"train-00000"} and all(span for _, span in hub.fetched)
    run(*FLAGS, "--limit", ROWS + 1)
    assert names(hub) == {"train-00000", "train-00001"}
    assert stored(save_dir / "gpt2/logs")["input_ids"] == gpt2_documents(TEXTS[: ROWS + 1])
    told = run(*FLAGS, "--dry-run").stdout
    whole = {name for name, span in hub.fetched if not span}  # small ones, to check the columns
    left = [path.stat().st_size for path in hub_root.rglob("*.parquet") if path.name not in whole]
    assert len(left) > FILES / 2 and f"To download: {sum(left) / 1e6:.1f} MB" in told
    # Its two pages, for the preview, which keeps nothing, and then for the first run.
    assert sum("/tree/" in path for path in hub.requests) == 4


@pytest.mark.slow
def test_limits_and_broken_downloads_are_sat_out_and_a_new_commit_costs_nothing(hub, run, save_dir):
    hub.faults += [
        ("/api/", "limit"),
        ("/tree/", "limit"),
        ("store/keeper/logs/data/train-00030", "cut"),
    ]
    started, result = time.monotonic(), run(*FLAGS)
    assert time.monotonic() - started > 2 and "HF_TOKEN" in result.stderr
    assert ", 2.7 MB in all" in result.stderr
    assert [span for name, span in hub.fetched if "00030-of" in name] == [None, None]
    output = save_dir / "gpt2/logs"
    assert stored(output)["input_ids"] == gpt2_documents(TEXTS)
    before, hub.commit, hub.fetched = part_stamps(output), "decade" + "0" * 34, []
    assert "1 cached" in run(*FLAGS).stdout
    assert (hub.fetched, part_stamps(output)) == ([], before)


def test_a_download_goes_on_from_its_last_whole_request(hub, run, save_dir, hub_root, monkeypatch):
    monkeypatch.setattr(downloads, "_REQUEST_BYTES", 500_000)
    (entry,) = client.list_dataset("keeper/logs", COMMIT)[:1]
    file = pin_entry(entry, OnHub("keeper/logs", COMMIT, str(save_dir)))

    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        downloads._download(file, stop)
    downloads.download_all([file])
    spans = ["bytes=0-499999", "bytes=500000-999999", f"bytes=1000000-{file.size - 1}"]
    assert [span for _, span in hub.fetched] == spans
    original = hub_root / "keeper/logs" / entry.path
    assert downloads.whole_copy(file).read_bytes() == original.read_bytes()


def test_a_limit_that_does_not_end_is_named(hub, run, monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS", ())
    hub.faults += [("/api/", "limit")]
    told = run(*FLAGS, expect=2).stderr
    assert "500 API calls" in told and "HF_TOKEN" in told and "--synthetic" not in told


@pytest.mark.slow
def test_with_stream_the_jobs_read_for_themselves_and_give_the_same_parts(hub, run, save_dir):
    run(*FLAGS, "--stream")
    assert stored(save_dir / "gpt2/logs")["input_ids"] == gpt2_documents(TEXTS)
    assert not (save_dir / ".prepkit/downloads/files").exists()
    version = manifest(save_dir / "gpt2/logs")["fingerprint"]
    assert "1 cached" in run(*FLAGS).stdout
    assert manifest(save_dir / "gpt2/logs")["fingerprint"] == version


@pytest.mark.slow
def test_a_hub_datasets_records_are_found_again(hub, run, cli, build, save_dir):
    flags = (*FLAGS, "--limit", 50, "--min-tokens", 12)
    assert "min_tokens" in cli("preview", *flags, "--save-dir", save_dir).stdout
    run(*flags)
    output = save_dir / "gpt2/logs"
    shown = cli("dropped", output).stdout
    assert "train-00000-of-00040.parquet, row 1" in shown and TEXTS[0] in shown
    kept = [text for text in TEXTS[:50] if len(gpt2_documents([text])[0]) >= 12]
    (origin, *_) = prepkit.load(output, seq_len=8).origins(0)
    assert origin["file"].endswith("00000-of-00040.parquet")
    assert origin["line"] == TEXTS.index(kept[0]) + 1
    later = build("text", [TEXTS[0], kept[0], kept[-1]], None, against=output)
    assert later.columns["text"] == [TEXTS[0]]


def test_a_streamed_slice_of_parquet_takes_a_few_requests(hub, hub_root):
    noise = random.Random(1).randbytes
    texts = [noise(5000).hex() for _ in range(1500)]
    (path := hub_root / "keeper/large/train.parquet").parent.mkdir()
    pq.write_table(pa.table({"text": texts}), path, row_group_size=200)
    file = pin_entry(
        client.list_dataset("keeper/large", COMMIT)[0], OnHub("keeper/large", COMMIT, None)
    )
    records = read_parquet(Piece(file, (0, 1400)), ["text"])
    assert [record.payload["text"] for record in records] == texts[:1400]
    assert file.size > 14e6 and len(hub.fetched) <= 3


def test_a_gated_dataset_asks_for_its_terms_once_there_is_a_token(monkeypatch):
    def told():
        error = OSError()
        error.response = SimpleNamespace(status_code=403)
        with pytest.raises(UnreachableError) as raised, client.hub_errors("keeper/logs"):
            raise error
        return str(raised.value)

    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "set HF_TOKEN" in told()
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "hf_made_up")
    assert "accept its terms" in told() and "HF_TOKEN" not in told()
