import compileall
import gc
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hypothesis import settings
from support import DATA, ROOT, prose, write_jsonl
from support.building import Builder
from support.cluster import slurm
from support.faults import Gated
from support.in_process import work_in_this_process

import prepkit
from prepkit.cli import main
from prepkit.launch import survey
from prepkit.stages.check import Check
from prepkit.starting import collect_rarely
from prepkit.tokenize.engines import ENVIRONMENT

os.environ.update(ENVIRONMENT, HF_DATASETS_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")
os.environ.pop("PREPKIT_DATA_ROOT", None)
os.environ["PREPKIT_PROFILE"] = os.devnull
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TESTCLUSTER = ROOT / "tests/tools/testcluster"
NEEDS = {
    "slurm": "needs the test cluster: see docs/development.md",
    "sharedfs": "needs the network file system: see docs/development.md",
    "data": f"needs outside data in {DATA} (or PREPKIT_TEST_DATA)",
    "tools": "needs gcc, shellcheck and chromium",
    "conda": "needs conda on PATH",
    "cuda": "needs a CUDA GPU",
    "slow": "takes long: run `make test-all`",
}


# What these test does not depend on processes, so their runs start none, which saves a second each.
_IN_PROCESS = (
    *("export/", "loading/", "plan/", "recipes/", "review/", "steps/", "sources/fields/"),
    *("sources/formats/", "sources/benchmarks/", "job/test_catalogue", "released/"),
    *("sources/storage/test_remote", "sources/test_bad_input", "sources/test_blocks"),
    *("test_compat", "test_examples", "test_docs", "tokenize/test_exactness"),
)


def _has(need):
    if need == "slurm":  # never a real site's queue
        return "TESTCLUSTER_DIR" in os.environ and shutil.which("sbatch")
    if need == "sharedfs":
        return "TESTCLUSTER_SHAREDFS" in os.environ
    if need == "conda":
        return shutil.which("conda")
    if need == "slow":
        return os.environ.get("PREPKIT_TEST_ALL")
    if need == "tools":
        return all(map(shutil.which, ("gcc", "shellcheck", "chromium")))
    if need == "cuda":
        import torch

        return torch.cuda.is_available()
    return DATA.is_dir()


def pytest_configure(config):
    collect_rarely()
    if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit it
        cache = tempfile.TemporaryDirectory(prefix="prepkit-test-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["PREPKIT_CACHE"] = cache.name
    # Hundreds of workers start, and under PYTHONDONTWRITEBYTECODE each would compile it again.
    compileall.compile_dir(ROOT / "prepkit", quiet=2)
    for need, reason in NEEDS.items():
        config.addinivalue_line("markers", f"{need}: {reason}")
    config.addinivalue_line("markers", "with_check: its gated run keeps the loader check")
    config.addinivalue_line("markers", "quick_one_in(n): its other cases are slow ones")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if (mark := item.get_closest_marker("quick_one_in")) and not item.get_closest_marker(
            "slow"
        ):
            # Tests start at different cases, so that between them `make test` meets every recipe.
            place = zlib.crc32(item.originalname.encode()) + cases[item.function]
            cases[item.function] += 1
            if place % mark.args[0]:
                item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(3600))
    # These mostly wait, so they start first, and other tests fill the cores meanwhile.
    items.sort(key=lambda item: not item.get_closest_marker("slurm"))


def pytest_collection_finish():
    gc.freeze()  # what torch and transformers have made by now is never garbage


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_in_process = item.path.relative_to(ROOT / "tests").as_posix().startswith(_IN_PROCESS)
    if not is_in_process:
        return (yield)
    with work_in_this_process():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for need, reason in reversed(NEEDS.items()):
        if item.get_closest_marker(need) and not _has(need):
            if need in os.environ.get("PREPKIT_TEST_REQUIRE", "").split(","):
                pytest.fail(reason)
            pytest.skip(reason)


@pytest.fixture(scope="session")
def new_save_dir(tmp_path_factory):
    """Makes save folders that share their staged tokenizers, as staging takes seconds."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tokenizers"
    shared.mkdir(exist_ok=True)

    def make(name="save", parent=None):
        root = (parent or tmp_path_factory.mktemp("out")) / name
        (root / ".prepkit").mkdir(parents=True)
        (root / ".prepkit" / "tokenizers").symlink_to(shared)
        return root

    return make


@pytest.fixture
def save_dir(new_save_dir):
    return new_save_dir()


@pytest.fixture(scope="session")
def build(new_save_dir, tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("records"), new_save_dir())


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capfd):
    """The command line, in this process."""

    def call(*arguments):
        capfd.readouterr()
        status = main(list(map(str, arguments)))
        return Result(status, *capfd.readouterr())

    yield call
    log = logging.getLogger("prepkit")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def run(cli, save_dir):
    """`prepkit run`, which must end with the status expected."""

    def call(*arguments, expect=0):
        workers = () if "--workers" in arguments else ("--workers", 1)
        result = cli("run", *arguments, *workers, "--save-dir", save_dir)
        assert result.returncode == expect, result
        assert "Traceback" not in result.stderr
        return result

    return call


@pytest.fixture
def lm(run):
    """Files through gpt2, into save_dir/gpt2/corpus."""
    usual = ("--recipe", "lm", "--name", "corpus", "--models", "gpt2")
    return lambda *arguments, expect=0: run("--data", *arguments, *usual, expect=expect)


@pytest.fixture
def corpus_output(save_dir):
    return save_dir / "gpt2" / "corpus"


@pytest.fixture
def sbatch(tmp_path):
    """Runs a script, and gives its elements' highest exit status. `--wait` looks too seldom."""

    def call(*words, **env):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | env
        job = int(
            subprocess.check_output(
                ["sbatch", "--parsable", *map(str, words)], cwd=tmp_path, env=env
            )
        )
        while slurm("squeue", "--noheader", "--jobs", job):
            time.sleep(0.3)
        shown = slurm("scontrol", "show", "job", job)
        ends = re.findall(r"(?s)JobState=(\w+).*? ExitCode=(\d+)", shown)
        return max(int(status) or int(state != "COMPLETED") for state, status in ends)

    return call


@pytest.fixture
def hosts(new_save_dir):
    """One new save folder on the network file system, as each host's client shows it.

    `shared` is the head node's view, and the path by which every node sees its own.
    """
    top, name = Path(os.environ["TESTCLUSTER_SHAREDFS"]), secrets.token_hex(4)
    views = {mount.name: mount / name for mount in (*(top / "mnt").iterdir(), top / "shared")}
    for save_dir in (views["shared"], views["shared"] / "out"):
        shutil.copytree(new_save_dir(), save_dir, symlinks=True)
    return SimpleNamespace(**views)


@pytest.fixture(scope="session")
def new_shared_save_dir(new_save_dir):
    """Makes save folders on the test cluster's network file system, if it has one."""
    top = os.environ.get("TESTCLUSTER_SHAREDFS")
    return lambda name="save": new_save_dir(name, top and Path(top, "shared", secrets.token_hex(4)))


@pytest.fixture(scope="session")
def own_clusters():
    started = {}
    yield started
    for folder in started.values():
        subprocess.run([TESTCLUSTER, "down", folder], check=True)
        shutil.rmtree(folder)


@pytest.fixture
def cluster(request, own_clusters, monkeypatch):
    """A cluster that no other test is using, to crash or drain: see `support.cluster.quick_on`."""
    new = Path(f"/tmp/prepkit-faults-{secrets.token_hex(4)}")
    folder = own_clusters.setdefault(request.param, new)
    flags = ["--accounting"] * (request.param == "accounting")
    env = os.environ | {"TESTCLUSTER_MIN_JOB_AGE": "2"}  # so that jobs are soon purged
    env.pop("TESTCLUSTER_SHAREDFS", None)
    subprocess.run([TESTCLUSTER, "up", *flags, folder], env=env, check=True)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
    return folder


@pytest.fixture(autouse=True)
def asks_often(monkeypatch):
    """Status in this process asks Slurm each second, and not each half minute."""
    monkeypatch.setattr(survey, "SCHEDULER_SECONDS", 1)


@pytest.fixture
def closed_port():
    """A loopback address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def no_network(closed_port, tmp_path):
    home = str(tmp_path / "empty-home")
    return {"HF_ENDPOINT": closed_port, "HF_HOME": home, "PREPKIT_CACHE": home}


@pytest.fixture(scope="session")
def broken_locks(tmp_path_factory):
    """The environment in which a folder's locks behave as on a broken shared file system."""
    library = tmp_path_factory.mktemp("noflock") / "noflock.so"
    source = ROOT / "tests" / "tools" / "noflock.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-O2", "-o", library, source, "-ldl"], check=True)

    def environment(folder, mode):
        return {"LD_PRELOAD": str(library), "NOFLOCK_PREFIX": str(folder), "NOFLOCK_MODE": mode}

    return environment


@pytest.fixture
def gated(request, tmp_path, new_save_dir, cli, monkeypatch):
    # Most tests of faults are not about the loader check, whose job spends seconds on torch.
    if not request.node.get_closest_marker("with_check"):
        monkeypatch.setattr(Check, "list_items", lambda stage: [])
    made = Gated(tmp_path, new_save_dir, cli, monkeypatch)
    yield made
    made.do("open")


@pytest.fixture(scope="session")
def prepared(new_save_dir, tmp_path_factory):
    """Small gpt2 outputs, by name: three corpora in many parts, and rows with token labels."""
    folder = tmp_path_factory.mktemp("data")
    records = {
        "prose": prose(101),
        "short": [f"Note {n}" for n in range(24)],
        "long": [" ".join(prose(9, n * 9 + 200)) for n in range(12)],
    }
    datasets = [
        {"data": write_jsonl(folder / f"{name}.jsonl", texts), "recipe": "lm"}
        for name, texts in records.items()
    ]
    pairs = [{"source": f"Say {n}:", "target": text} for n, text in enumerate(prose(50))]
    classes = [{"text": f"{n}" + " fog" * (n * 7 % 23), "label": n % 3} for n in range(203)]
    datasets += [
        {"data": write_jsonl(folder / "pairs.jsonl", pairs), "recipe": "seq2seq"},
        {"data": write_jsonl(folder / "classes.jsonl", classes), "recipe": "classify"},
    ]
    options = {"models": "gpt2", "seq_len": 128, "slice_mb": 0.002, "save_dir": new_save_dir()}
    return {path.name: path for path in prepkit.prepare(datasets=datasets, **options).values()}
