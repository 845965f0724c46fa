"""Setting up a node: a private folder on its own disk, for every cache and temporary file."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prepkit.errors import PrepkitError
from prepkit.store.hub import private_caches
from prepkit.tokenize.engines import ENVIRONMENT

_NETWORK = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "panfs",
    "weka",
    "fuse",
    "dvs",
)
_MEMORY = ("tmpfs", "ramfs")
_ROOMY_BYTES = 2 << 30


def filesystem_type(path: Path) -> str:
    table = Path("/proc/self/mounts")
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    mounts = {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, lines)}
    return next((mounts[str(at)] for at in (path, *path.parents) if str(at) in mounts), "")


def choose_local_space(slurm_tmp: str | None) -> Path:
    """Sites differ, and Slurm passes on the submitter's TMPDIR, so this is decided on the node."""
    env = os.environ
    if chosen := env.get("PREPKIT_LOCAL_DIR"):
        return Path(os.path.expandvars(chosen))
    candidates = [
        env.get("SLURM_TMPDIR"),
        env.get("LOCAL_SCRATCH"),
        f"/lscratch/{env.get('SLURM_JOB_ID')}",
        slurm_tmp if slurm_tmp != "/tmp" else None,
        env.get("TMPDIR"),
        "/tmp",
        "/var/tmp",
    ]
    usable = [
        Path(c).resolve() for c in candidates if c and Path(c).is_dir() and os.access(c, os.W_OK)
    ]
    if not usable:
        raise PrepkitError("This node has no temporary folder. Set PREPKIT_LOCAL_DIR.")

    def drawbacks(path: Path) -> tuple[bool, ...]:
        kind = filesystem_type(path)  # a folder in memory counts against --mem
        return (
            kind.startswith(_NETWORK),
            shutil.disk_usage(path).free < _ROOMY_BYTES,
            kind in _MEMORY,
        )

    return min(usable, key=drawbacks)


@contextmanager
def node_setup(slurm_tmp: str | None) -> Iterator[Path]:
    """For a process of prepkit's own, before it imports any Hugging Face library."""
    # submitit ignores SIGTERM, so scancel would end in SIGKILL and leave the folder behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    space = choose_local_space(slurm_tmp)
    space.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix="prepkit-", dir=space, ignore_cleanup_errors=True
    ) as name:
        home = Path(name, "huggingface")
        os.environ.update(private_caches(home), HF_HOME=str(home), HF_HUB_OFFLINE="1", TMPDIR=name)
        os.environ.update(ENVIRONMENT, TRANSFORMERS_VERBOSITY="error")
        tempfile.tempdir = name
        yield Path(name)
