"""On a real network file system, whose clients each remember names for a time."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import EVERYTHING, command, gpt2_documents, output_bytes, prose, stored, write_jsonl
from support.cluster import status_of
from support.corpora import document, edited

import prepkit
from prepkit.launch.run import Run
from prepkit.launch.status.monitor import Monitor
from prepkit.launch.worker import Worker
from prepkit.stages.tokenize import Tokenize
from prepkit.store import network
from prepkit.store.commit import commit_draft, write_json
from prepkit.store.paths import SaveDir


@pytest.mark.sharedfs
def test_a_folder_that_another_host_has_just_made_is_used(hosts):
    assert not (hosts.n2 / "a").exists()
    (hosts.n1 / "a/b").mkdir(parents=True)
    assert not (hosts.n2 / "a").exists(), "the client does not remember"
    write_json(hosts.n2 / "a/b/c/file.json", 7)
    assert (hosts.n1 / "a/b/c/file.json").read_text() == "7\n"


@pytest.mark.sharedfs
def test_a_host_that_has_loaded_an_output_loads_its_new_version(hosts, build):
    def first_row(host):
        rows = prepkit.load(host / "gpt2/d", seq_len=2, numpy=True)
        return rows[0]["input_ids"].tolist()

    for text in ("Fog at dusk", "Rain at dawn"):
        build("lm", [text], "gpt2", name="d", save_dir=hosts.n1, overwrite=True)
        assert first_row(hosts.n2) == gpt2_documents([text])[0][:2]


PACKS = """
import sys, time, prepkit, prepkit.loading.packed_rows as packing
packing.STORED_FROM = 1
pack_into = packing.Packing._pack_into
packing.Packing._pack_into = lambda *given: (print("packs"), time.sleep(1), pack_into(*given))
print(len(prepkit.load(sys.argv[1], seq_len=64, pack="best_fit", numpy=True)))
"""


@pytest.mark.sharedfs
def test_of_ranks_on_several_hosts_one_packs_and_no_lock_is_left(hosts, build):
    output = build("lm", prose(200), "gpt2", name="d", save_dir=hosts.head).path
    ranks = [
        subprocess.Popen([sys.executable, "-c", PACKS, host / "gpt2/d"], stdout=subprocess.PIPE)
        for host in (hosts.n1, hosts.n2, hosts.g1) * 2
    ]
    printed = b"".join(rank.communicate()[0] for rank in ranks).split()
    assert [rank.returncode for rank in ranks] == [0] * 6
    assert (printed.count(b"packs"), len(set(printed))) == (1, 2)
    names = [path.name for path in (output / ".index").iterdir() if path.suffix != ".command"]
    # A stale client may leave some of the lock as it removes it, under a name that `clean` takes.
    assert [name.partition("-")[0] for name in names if ".tmp-" not in name] == ["packing"]


@pytest.mark.slow
@pytest.mark.sharedfs
@pytest.mark.slurm
def test_curated_runs_in_a_row_over_two_nodes_give_a_local_disks_bytes(hosts, cli, run, save_dir):
    texts = [edited(document(n % 40, 60), n // 40, n) for n in range(400 if EVERYTHING else 80)]
    job = ("--data", hosts.shared / "crawl", "--recipe", "lm", "--models", "gpt2")
    job += ("--dedup", "near", "--format", "arrow", "--slice-mb", 0.005)
    on_slurm = ("--partition", "cpu", "--max-jobs", 2, "--cpus", 3, "--wait")
    runs = 20 if EVERYTHING else 3
    for shard in range(runs):
        write_jsonl(hosts.shared / f"crawl/{shard:02d}.jsonl", texts[shard::runs])
        result = cli("submit", *job, *on_slurm, "--save-dir", hosts.shared / "out")
        assert result.returncode == 0, result
    nodes = {element["node"] for element in status_of(cli, hosts.shared / "out")["elements"]}
    assert len(nodes) > 1
    run(*job)
    assert output_bytes(hosts.shared / "out/gpt2/crawl") == output_bytes(save_dir / "gpt2/crawl")


@pytest.mark.sharedfs
@pytest.mark.slurm
def test_doctor_names_the_file_system_and_its_caching(hosts):
    shown = command("doctor", "--save-dir", hosts.shared, env={"HF_HUB_OFFLINE": "1"}).stdout
    assert re.search(r"is writable \(fuse\S*, \d+ GB and [\d,]+ inodes free\)", shown), shown
    assert "takes over 3 s to see another's new file" in shown


def failing_once(function, number):
    errors = [OSError(number, os.strerror(number))]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_work_and_status_ride_out_an_outage(cli, save_dir, tmp_path, monkeypatch, number):
    monkeypatch.setattr(network, "RETRY_SECONDS", 0)
    data = write_jsonl(tmp_path / "d.jsonl", ["Fog"])
    assert cli("plan", "--data", data, "--recipe", "text", "--save-dir", save_dir).returncode == 0
    (run,) = Run.all(SaveDir(save_dir))
    monkeypatch.setattr(Tokenize, "run", failing_once(Tokenize.run, number))
    for stage in run.stages:
        for position in range(len(stage.items) * (not stage.is_check)):
            Worker(run)._try(stage, position)
    assert stored(save_dir / "text/d")["text"] == ["Fog"]
    monkeypatch.setattr(Run, "unfinished", failing_once(Run.unfinished, number))
    assert Monitor(run).status().state == "done"


def test_an_outage_that_does_not_end_is_an_error(monkeypatch):
    monkeypatch.setattr(network, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(network, "OUTAGE_SECONDS", 0.05)

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        network.through_outages(fail)


def test_a_damaged_part_is_replaced_where_a_taken_name_is_only_not_permitted(tmp_path, monkeypatch):
    """As on sshfs."""
    for name in ("draft", "part"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).touch()
    rename = Path.rename

    def as_on_sshfs(path, target):
        if target.exists():
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_on_sshfs)
    commit_draft(tmp_path / "draft", tmp_path / "part", lambda: False)
    assert [path.name for path in (tmp_path / "part").iterdir()] == ["draft"]
