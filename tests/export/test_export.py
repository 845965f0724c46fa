"""Each export, read back by the library that it is for."""

import io
import json
import struct
from importlib import import_module

import numpy as np
import pytest
import torch
from support import gpt2_documents, manifest, output_bytes, prose, stored, write_jsonl

import prepkit
from prepkit.export.token_files import write_megatron_index

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


def megatron_documents(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [dataset[index].tolist() for index in range(len(dataset))], dataset.index.dtype


def test_every_format_holds_the_documents(prepared, cli, tmp_path):
    from datasets import Dataset

    flags = ("--format", "parquet,pt,megatron", "--to", tmp_path / "out", "--seq-len", 10)
    assert cli("export", prepared["prose"], *flags).returncode == 0
    expected = gpt2_documents(prose(101))
    assert megatron_documents(tmp_path / "out/train") == (expected, np.uint16)
    table = Dataset.from_parquet(str(tmp_path / "out/train.parquet"), cache_dir=tmp_path / "cache")
    assert table.to_dict() == {"input_ids": expected}
    saved = torch.load(tmp_path / "out/train.pt", weights_only=True)
    assert saved["labels"].shape[1] == 10
    assert saved["labels"][saved["labels"] != -100].tolist() == [n for row in expected for n in row]
    assert "Add --overwrite" in cli("export", prepared["prose"], *flags).stderr
    assert cli("export", prepared["prose"], *flags, "--overwrite").returncode == 0


def test_megatrons_offsets_are_64_bit():
    file = io.BytesIO()
    write_megatron_index(file, [np.full(2, 2**30, np.int32), np.full(1, 2**30, np.int32)], "<i4")
    assert struct.unpack_from("<3i7q", file.getvalue(), 34) == (
        *[2**30] * 3,
        0,
        2**32,
        2**33,
        0,
        1,
        2,
        3,
    )


def test_formats_are_sealed_with_the_output_and_added_without_tokenizing(
    lm, cli, corpus_output, tmp_path
):
    data = write_jsonl(tmp_path / "d.jsonl", prose(9))
    lm(data, "--format", "arrow,pt")
    before = output_bytes(corpus_output)
    assert (
        "adding .bin and .parquet files; 0 of 1" in lm(data, "--format", "megatron,parquet").stdout
    )
    assert output_bytes(corpus_output) == before
    assert megatron_documents(corpus_output / "train")[0] == gpt2_documents(prose(9))
    (corpus_output / "train.idx").write_bytes(b"")
    assert "train.idx has 0 bytes" in cli("check", corpus_output).stderr
    lm(write_jsonl(data, prose(3)))  # no export of the old version stays
    assert list(corpus_output.glob("train.*")) == []


def test_parquet_comes_back_as_input_and_packs(prepared, cli, run, save_dir, tmp_path):
    datasets = [{"data": tmp_path / f"{name}.parquet"} for name in ("prose", "pairs")]
    for dataset in datasets:
        cli(
            "export", prepared[dataset["data"].stem], "--format", "parquet", "--to", dataset["data"]
        )
    padded = [{"input_ids": [7, 8, 50256], "attention_mask": [1, 1, 0]}]
    datasets.append({"data": write_jsonl(tmp_path / "padded.jsonl", padded)})
    again = prepkit.prepare(
        datasets=datasets, recipe="pretokenized", models="gpt2", save_dir=save_dir
    )
    for name in ("prose", "pairs"):
        packed = (
            prepkit.load(path, pack="best_fit") for path in (again[f"gpt2/{name}"], prepared[name])
        )
        torch.testing.assert_close(*map(list, packed))
    assert stored(again["gpt2/padded"])["input_ids"] == [[7, 8, 50256]]
    assert "was given one" in manifest(again["gpt2/padded"])["notices"][0]
    result = run("--data", tmp_path / "prose.parquet", "--recipe", "pretokenized", expect=2)
    assert "made with openai-community/gpt2" in result.stderr


def test_synthetic_rows_stay_marked(run, cli, save_dir, tmp_path):
    run("--tasks", "ptb", "--synthetic", "--limit", 5, "--models", "gpt2", "--format", "arrow")
    result = cli("export", save_dir / "gpt2/lm_ptb", "--format", "parquet", "--to", tmp_path)
    assert "SYNTHETIC" in result.stderr
    assert (tmp_path / "test.parquet.SYNTHETIC").is_file()
    run("--data", tmp_path / "test.parquet", "--recipe", "pretokenized", "--models", "gpt2")
    assert manifest(save_dir / "gpt2/test")["synthetic"]
    one_file = ("--format", "pt", "--to", tmp_path / "all.pt")
    assert "can hold one split" in cli("export", save_dir / "gpt2/lm_ptb", *one_file).stderr


def test_what_cannot_be_exported_says_why(prepared, cli, tmp_path):
    for name, flags, message in [
        ("pairs", f"--format megatron --to {tmp_path}", "would lose the labels"),
        ("prose", f"--format parqet --to {tmp_path}", "Did you mean 'parquet'"),
        ("prose", f"--format pt --split test --to {tmp_path}", "Unknown split 'test'"),
        ("prose", f"--format pt --to {prepared['prose']}", "inside the output"),
    ]:
        result = cli("export", prepared[name], *flags.split())
        assert (result.returncode, message in result.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []


def sharded(cli, output, format_, to, *more):
    result = cli("export", output, "--format", format_, "--to", to, "--shard-tokens", 300, *more)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def in_parts(build):
    return build("lm", prose(101), "gpt2", slice_mb=0.001).path


def test_megatrons_shards_hold_the_documents_and_are_weighed_by_tokens(in_parts, cli, tmp_path):
    from megatron.core.datasets.utils import get_blend_from_list

    sharded(cli, in_parts, "megatron", tmp_path)
    prefixes, weights = get_blend_from_list((tmp_path / "train.blend").read_text().split())
    shards = [megatron_documents(prefix)[0] for prefix in prefixes]
    assert [row for rows in shards for row in rows] == gpt2_documents(prose(101))
    tokens = np.array([sum(map(len, rows)) for rows in shards])
    assert len(shards) > 3 and abs(tokens[:-1] - 300).max() < 40
    assert weights == pytest.approx(tokens / tokens.sum())


@pytest.mark.parametrize("format_", ["megatron", "nanotron", "olmo"])
@pytest.mark.parametrize("shards", [(), ("--shard-tokens", "1K")])
def test_a_folder_holds_one_set_of_shards(in_parts, cli, tmp_path, format_, shards):
    sharded(cli, in_parts, format_, tmp_path)
    again = ("export", in_parts, "--format", format_, "--to", tmp_path, *shards)
    assert "--overwrite" in cli(*again).stderr
    assert cli(*again, "--overwrite").returncode == 0
    files = [path for path in tmp_path.rglob("*") if path.suffix in (".bin", ".ds", ".npy")]
    assert sum(path.stat().st_size for path in files) == 2 * sum(
        map(len, gpt2_documents(prose(101)))
    )


def test_a_blend_has_megatrons_paths_and_no_space(in_parts, cli, tmp_path):
    sharded(cli, in_parts, "nanotron,megatron", tmp_path)
    prefixes = (tmp_path / "train.blend").read_text().split()[1::2]
    assert prefixes == [str(path.with_suffix("")) for path in sorted(tmp_path.glob("*.bin"))]
    spaced = ("--format", "megatron", "--shard-tokens", "1K", "--to", tmp_path / "my data")
    assert "white space" in cli("export", in_parts, *spaced).stderr
    assert not (tmp_path / "my data").exists()


@pytest.mark.slow
def test_a_changed_tokenizer_is_exported_and_named(build, cli, tmp_path):
    from transformers import AutoTokenizer

    output = build("lm", ["a <tide> b"], "gpt2", add_tokens="<tide>").path
    assert cli("export", output, "--format", "nanotron,olmo", "--to", tmp_path).returncode == 0
    name = (tmp_path / "train/train.ds.metadata").read_text().partition("|")[0]
    ids = np.fromfile(tmp_path / "train/train.ds", np.uint16)
    assert AutoTokenizer.from_pretrained(name).decode(ids) == "a <tide> b<|endoftext|>"
    assert json.loads((tmp_path / "train.olmo.json").read_bytes())["identifier"] == name


@pytest.fixture(scope="module")
def blended(build, tmp_path_factory):
    """Writes a job file whose two outputs, with rows of 16 and 48 tokens, have weights 3 and 1."""
    paths = [build("lm", prose(40), "gpt2", seq_len=length).path for length in (16, 48)]
    a, b = (path.name for path in paths)
    job = tmp_path_factory.mktemp("blend") / "job.toml"

    def write(settings):
        job.write_text(
            f'models = ["{paths[0].parent.name}=gpt2"]\nsave_dir = "{paths[0].parents[1]}"\n'
            f"[mix]\nweights = {{ {a} = 3, {b} = 1 }}\n{settings}"
        )
        return job, (a, b)

    return write


@pytest.mark.parametrize(("by", "expected"), [("tokens", [0.75, 0.25]), ("rows", [0.5, 0.5])])
def test_a_blend_has_the_mixtures_shares_of_tokens(blended, cli, tmp_path, by, expected):
    job, names = blended(f'by = "{by}"\nseed = 3')
    sharded(cli, job, "megatron", tmp_path / "out")
    lines = [line.split() for line in (tmp_path / "out/train.blend").read_text().splitlines()]
    shares = [sum(float(w) for w, prefix in lines if f"/out/{n}/" in prefix) for n in names]
    assert shares == pytest.approx(expected)


@pytest.mark.parametrize(
    "setting",
    [
        "passes = 2",
        'stop = "first"',
        "rows = 9",
        "tokens = 99",
        "seq_len = 8",
        'pack = "best_fit"',
        "positions = true",
        "shuffle_documents = true",
    ],
)
def test_a_blend_that_would_lose_a_setting_is_refused(blended, cli, tmp_path, setting):
    job, _ = blended(setting)
    result = cli("export", job, "--format", "olmo", "--to", tmp_path / "out")
    assert result.returncode == 2 and f"Take `{setting.split()[0]}` out of [mix]" in result.stderr
    assert not (tmp_path / "out").exists()


def test_nanotrons_reader_gets_the_tokens_and_the_documents_ends(in_parts, cli, tmp_path):
    from datatrove.utils.dataset import DatatroveFileDataset

    sharded(cli, in_parts, "nanotron", tmp_path)
    found = []
    for path in sorted(tmp_path.glob("train/*.ds")):
        name, tokens = path.with_suffix(".ds.metadata").read_text().split()
        assert name.endswith("gpt2|2")
        (row,) = [DatatroveFileDataset(str(path), int(tokens) - 1, token_size=2)[0]]
        ends = np.fromfile(path.with_suffix(".ds.index"), np.uint64)
        found += [own.tolist() for own in np.split(row["input_ids"].numpy(), ends[:-1].tolist())]
    documents = gpt2_documents(prose(101))
    assert sorted(found) == sorted(documents)
    assert abs(np.corrcoef(range(101), list(map(documents.index, found)))[0, 1]) < 0.3
    for seed in (0, 1):
        to = tmp_path / str(seed)
        cli("export", in_parts, "--format", "nanotron", "--to", to, "--seed", seed)
        ids = np.fromfile(to / "train/train.ds", np.uint16)
        assert np.array_equal(ids, np.concatenate(found)) == (seed == 0)


def test_olmos_files_hold_the_documents(in_parts, cli, tmp_path):
    sharded(cli, in_parts, "olmo", tmp_path)
    paths, expected = sorted(tmp_path.glob("*.npy")), gpt2_documents(prose(101))
    assert expected == [
        np.fromfile(path, np.uint16)[start:stop].tolist()
        for path in paths
        for start, stop in np.loadtxt(path.with_suffix(".csv.gz"), int, delimiter=",", ndmin=2)
    ]
    config = json.loads((tmp_path / "train.olmo.json").read_bytes())
    assert (config["eos_token_id"], config["bos_token_id"]) == (50256, None)
    own = pytest.importorskip("olmo_core.data.utils", reason="ai2-olmo-core needs filelock 3")
    assert expected == [
        own.load_array_slice(path, start, stop, np.uint16).tolist()
        for path in paths
        for start, stop in own.iter_document_indices(path, use_array_if_local=False)
    ]
    config = import_module("olmo_core.data").TokenizerConfig.from_dict(config)
    ends = {"eos_token_id": config.eos_token_id, "bos_token_id": config.bos_token_id}
    bounds = [list(own.iter_document_indices(path, dtype=np.uint16, **ends)) for path in paths]
    assert [stop - start for run in bounds for start, stop in run] == list(map(len, expected))
