"""The Hub path, through the real clients, against a stand-in Hub on loopback."""

import gzip
import shutil

import pytest
from support import auto_tokenizer, command, gpt2_documents, manifest, plain_ids, prose, stored
from support.mirrors import write_glue, write_split
from support.purge import HARMS
from support.servers import COMMIT, Hub, serve

CARD = """---
configs:
- config_name: north
  data_files:
  - split: train
    path: n/a-*
  - split: test
    path: n/b-*
- config_name: south
  data_files:
  - split: train
    path: s/*
---
"""


@pytest.fixture(scope="module")
def hub_root(tmp_path_factory):
    root = write_glue(tmp_path_factory.mktemp("hub"))
    for split in ("train", "validation", "test"):  # as the Hub's Parquet export names them
        name = f"ptb-text-only/ptb_text_only/penn_treebank/{split}/0000.parquet"
        write_split(root, name, [{"sentence": text} for text in prose(5)])
    (root / "allenai/c4/en").mkdir(parents=True)
    for name in ("train.00000-of-01024", "train.00001-of-01024", "validation.00000-of-00008"):
        (root / f"allenai/c4/en/c4-{name}.json.gz").write_bytes(gzip.compress(b'{"text": "fog"}\n'))
    for name, text in {"n/a-0": "one", "n/a-1": "two", "n/b-0": "three", "s/a-0": "four"}.items():
        write_split(root, f"keeper/logs/{name}.parquet", [{"text": text}])
    (root / "keeper/logs/README.md").write_text(CARD)
    auto_tokenizer("bert").save_pretrained(root / "models/google-bert/bert-base-uncased")
    (root / "models/google-bert/bert-base-uncased/config.json").write_text('{"model_type": "bert"}')
    (root / "models/google-bert/bert-base-uncased/model.safetensors").write_text("weights")
    return root


@pytest.fixture
def hub(hub_root, no_network):
    with serve(Hub, root=hub_root) as server:
        server.env = no_network | {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
        yield server


def test_download_once_then_work_with_no_network(hub, tmp_path):
    arguments = (
        "run",
        "--tasks",
        "sst2,ptb,c4",
        "--format",
        "arrow",
        "--save-dir",
        tmp_path / "out",
    )
    first = command(*arguments, env=hub.env)
    assert first.returncode == 0, first.stderr
    assert (
        stored(tmp_path / "out/bert/glue_sst2")["input_ids"]
        == auto_tokenizer("bert")(prose(20)).input_ids
    )
    assert list(manifest(tmp_path / "out/bert/lm_ptb")["splits"]) == ["train", "validation", "test"]
    assert "its train split has 5 records, not the published 42,068" in first.stderr
    asked = " ".join(hub.requests)
    assert "glue/resolve/bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c/sst2/train-00000" in asked
    assert "refs%2Fconvert%2Fparquet/penn_treebank/train/0000.parquet" in asked
    assert "00001-of-01024" not in asked

    fingerprint = manifest(tmp_path / "out/bert/glue_sst2")["fingerprint"]
    shutil.rmtree(tmp_path / "out/bert")
    hub.requests.clear()
    assert command(*arguments, env=hub.env | {"HF_HOME": str(tmp_path / "other")}).returncode == 0
    assert manifest(tmp_path / "out/bert/glue_sst2")["fingerprint"] == fingerprint
    assert hub.requests == []


def test_fetch_makes_a_mirror_that_needs_no_network(hub, tmp_path, no_network):
    mirror = tmp_path / "mirror"
    assert command("fetch", "--tasks", "sst2", "--data-root", mirror, env=hub.env).returncode == 0
    assert not list(mirror.rglob("*.safetensors"))
    arguments = ("run", "--tasks", "sst2", "--format", "arrow", "--save-dir", tmp_path / "out")
    env = no_network | {"PREPKIT_DATA_ROOT": str(mirror)}
    assert command(*arguments, env=env).returncode == 0
    assert manifest(tmp_path / "out/bert/glue_sst2")["splits"]["test"]["rows"] == 20

    (mirror / "nyu-mll/glue/sst2/test-00000-of-00001.parquet").unlink()  # as a killed fetch would
    assert "has not been downloaded" in command(*arguments, env=env).stderr


def test_any_dataset_by_name_config_and_revision(hub, run, save_dir, no_network):
    run(
        "--data", __file__, "--input-format", "text", "--recipe", "lm", "--models", "gpt2"
    )  # stages
    flags = (
        "run",
        "--dataset",
        "keeper/logs",
        "--recipe",
        "lm",
        "--models",
        "gpt2",
        "--save-dir",
        save_dir,
    )
    result = command(*flags, "--config", "north", "--revision", "v2", env=hub.env)
    assert result.returncode == 0, result.stderr
    assert stored(save_dir / "gpt2/logs")["input_ids"] == gpt2_documents(["one", "two"])
    assert stored(save_dir / "gpt2/logs", "test")["input_ids"] == gpt2_documents(["three"])
    assert manifest(save_dir / "gpt2/logs")["source"]["revision"] == COMMIT
    assert any("/v2" in path for path in hub.requests)
    offline = command(*flags, "--config", "north", "--revision", "v2", env=no_network)
    assert "1 cached" in offline.stdout
    wrong = command(*flags, "--config", "east", env=hub.env)
    assert (wrong.returncode, "'north', 'south'" in wrong.stderr) == (2, True)


def test_a_failed_look_up_never_gives_synthetic_rows_unasked(no_network, tmp_path):
    result = command("run", "--all", "--save-dir", tmp_path / "out", env=no_network, timeout=60)
    assert result.returncode == 2
    assert result.stderr.count("--data-root") == result.stderr.count("--synthetic") == 1
    assert not list(tmp_path.rglob("manifest.json"))


def test_the_fallback_is_only_for_what_is_unreachable(hub, tmp_path):
    flags = ("--tasks", "sst2,rte", "--synthetic-fallback", "--format", "arrow")
    result = command("run", *flags, "--save-dir", tmp_path, env=hub.env)
    assert "glue_rte gets SYNTHETIC rows" in result.stderr
    assert [manifest(tmp_path / f"bert/glue_{t}")["synthetic"] for t in ("sst2", "rte")] == [
        False,
        True,
    ]
    assert (
        stored(tmp_path / "bert/glue_sst2")["input_ids"][0][1:-1] == plain_ids("bert", prose(1))[0]
    )


@pytest.mark.slow
@pytest.mark.tools
def test_downloads_finish_where_locks_hang(hub, tmp_path, broken_locks):
    env = hub.env | broken_locks(tmp_path, "hang")  # the save folder and HF_HOME are both in it
    result = command(
        "run",
        "--tasks",
        "sst2",
        "--format",
        "arrow",
        "--save-dir",
        tmp_path / "out",
        env=env,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_download_that_is_lost_or_cut_short_is_fetched_again_and_rebuilds_nothing(hub, save_dir):
    arguments = ("run", "--tasks", "sst2", "--format", "arrow", "--save-dir", save_dir)
    assert command(*arguments, env=hub.env).returncode == 0
    place = save_dir / ".prepkit/downloads"
    harmed = [*place.glob("files/*/*"), *place.glob("listings/*")]
    for path, harm in zip(harmed, [*HARMS.values(), HARMS["cut short"]], strict=True):
        harm(path)
    again = command(*arguments, env=hub.env)
    assert "Downloading 3 files" in again.stderr and "1 cached" in again.stdout, again
