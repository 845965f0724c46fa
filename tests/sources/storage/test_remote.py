"""S3 (moto's server) and HTTP on loopback, with failures injected."""

import json
import logging

import pytest
from support import gpt2_documents, manifest, prose, stored, write_jsonl
from support.formats import write
from support.servers import Files, Flaky, serve

import prepkit
from prepkit.sources.storage import remote

SECRET = "dummy-secret-2f9c"
NAMES = ("d.jsonl", "d.jsonl.gz", "d.jsonl.zst", "d.parquet")
TEXTS = prose(1500)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client(
        "s3",
        endpoint_url=f"http://{address}",
        aws_access_key_id="dummy",
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
    )
    client.create_bucket(Bucket="corpus")
    folder = tmp_path_factory.mktemp("bucket")
    for name in NAMES:
        client.upload_file(str(write(folder, name, TEXTS)), "corpus", f"all/{name}")
    yield address, client
    server.stop()


@pytest.fixture
def s3(bucket):
    """Storage options for the bucket, behind a proxy; the client's own retries are off."""
    with serve(Flaky, upstream=bucket[0], faults=[]) as proxy:
        proxy.options = {
            "endpoint_url": proxy.url,
            "key": "dummy",
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        yield proxy


def assert_no_secret(save_dir, *texts):
    files = [path.read_bytes() for path in save_dir.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in data for data in [*files, *map(str.encode, texts)])


def test_every_format_on_s3_gives_the_same_tokens_through_failures(s3, save_dir):
    s3.faults += [None, "unavailable", None, "half", None, None, "hang up"] * 3
    datasets = [{"data": f"s3://corpus/all/{name}", "name": name} for name in NAMES]
    options = {"recipe": "lm", "models": "gpt2", "slice_mb": 0.05, "save_dir": save_dir}
    outputs = prepkit.prepare(datasets=datasets, storage_options=s3.options, **options)
    assert s3.faults == []
    for output in outputs.values():
        assert stored(output)["input_ids"] == gpt2_documents(TEXTS)
    assert len(manifest(outputs["gpt2/d.jsonl"])["splits"]["train"]["parts"]) > 2
    assert_no_secret(save_dir)


def test_prefixes_and_globs(s3):
    for pattern, count in {"all": 4, "all/": 4, "all/*.jsonl*": 3, "**/d.parque?": 1}.items():
        assert (
            len(prepkit.source(f"s3://corpus/{pattern}", storage_options=s3.options).shard_names)
            == count
        )
    with pytest.raises(prepkit.InputError, match="holds no data file"):
        prepkit.source("s3://corpus/none", storage_options=s3.options)


def test_retries_are_bounded(s3, monkeypatch):
    import s3fs

    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3.faults += ["unavailable"] * 50
    with pytest.raises(prepkit.InputError, match="after 3 tries"):
        list(prepkit.source("s3://corpus/all/d.jsonl", storage_options=s3.options))
    assert len(s3.faults) == 47


def test_a_changed_object_rebuilds_and_a_download_is_the_same_input(s3, bucket, lm, corpus_output):
    flags = ("s3://corpus/live.txt", "--storage-options", json.dumps(s3.options))
    bucket[1].put_object(Bucket="corpus", Key="live.txt", Body=b"red")
    lm(*flags)
    assert "1 cached" in lm(*flags, "--download").stdout
    bucket[1].put_object(Bucket="corpus", Key="live.txt", Body=b"fog")
    assert "changed: the input" in lm(*flags, "--download").stdout
    assert stored(corpus_output)["input_ids"] == gpt2_documents(["fog"])


def test_urls_that_differ_in_their_query_are_never_taken_for_one(run, cli, save_dir, tmp_path):
    write_jsonl(tmp_path / "d.jsonl", ["a"])
    with serve(Files, root=tmp_path, token="") as server:

        def prepare(parameter, expect):
            urls = [f"{split}={server.url}/d.jsonl?{parameter}={split}" for split in ("a", "b")]
            return run("--data", *urls, "--recipe", "lm", expect=expect)

        assert "differ only in what looks like a credential" in prepare("key", 2).stderr
        server.requests.clear()
        prepare("split", 0)
        assert {"/d.jsonl?split=a", "/d.jsonl?split=b"} == set(server.requests)
        assert "does not keep the query" in cli("retry", "--save-dir", save_dir).stderr


def test_a_signed_url_is_read_and_never_stored(lm, save_dir, corpus_output, tmp_path):
    write_jsonl(tmp_path / "d.jsonl", TEXTS)
    with serve(Files, root=tmp_path, token=SECRET) as server:
        url = f"{server.url}/d.jsonl?X-Amz-Signature="
        result = lm(url + SECRET, "--slice-mb", 0.05)
        assert "1 cached" in lm(f"{url}{SECRET}-renewed", "--slice-mb", 0.05).stdout
        refused = lm(url + "wrong", expect=2)
        absent = lm(url.replace("d.jsonl", "e.jsonl") + SECRET, expect=2)
    assert stored(corpus_output)["input_ids"] == gpt2_documents(TEXTS)
    assert "Check the credentials" in refused.stderr
    assert "does not exist" in absent.stderr
    assert_no_secret(save_dir, result.stdout, result.stderr, absent.stderr)


def test_an_export_goes_to_a_bucket(bucket, prepared, cli, tmp_path):
    address, client = bucket
    options = {"endpoint_url": f"http://{address}", "key": "dummy", "secret": SECRET}
    flags = ("export", prepared["prose"], "--format", "megatron", "--shard-tokens", "1K", "--to")
    remotely = (*flags, "s3://corpus/out/", "--storage-options", json.dumps(options))
    assert cli(*flags, tmp_path).returncode == cli(*remotely).returncode == 0
    for path in tmp_path.iterdir():
        sent = client.get_object(Bucket="corpus", Key=f"out/{path.name}")["Body"].read()
        assert sent == path.read_bytes().replace(bytes(tmp_path), b"s3://corpus/out")
    assert "s3://corpus/out/train-00000.bin is already there" in cli(*remotely).stderr


def test_a_web_url_goes_through_the_proxy(tmp_path, closed_port, monkeypatch):
    write_jsonl(tmp_path / "d.jsonl", TEXTS)
    with serve(Files, root=tmp_path, token="") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        size, _ = remote.stat(f"{closed_port}/d.jsonl")
    assert size == (tmp_path / "d.jsonl").stat().st_size


class _GoogleError(Exception):
    code = 401


@pytest.mark.parametrize("error", [_GoogleError(), OSError("Forbidden: b/logs\nno access")])
def test_googles_refusals_are_not_tried_again(monkeypatch, error):
    """Both as gcsfs raises them."""
    tries = []

    def refuse(url):
        tries.append(url)
        raise error

    monkeypatch.setattr(remote, "_filesystem", refuse)
    with pytest.raises(prepkit.InputError, match=r"no access.*gcloud auth"):
        remote.stat("gs://logs/d.jsonl")
    assert len(tries) == 1
