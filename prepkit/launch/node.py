"""Setting up a node: a private folder on its own disk, for every cache and temporary file."""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prepkit.errors import PrepkitError
from prepkit.starting import LOCAL_SPACE
from prepkit.store.hub import private_caches
from prepkit.tokenize.engines import ENVIRONMENT

NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "fuse")
MEMORY = ("tmpfs", "ramfs")
ROOMY_BYTES = 2 << 30
_IDLE_SECONDS = 3 * 86400


def filesystem_type(path: Path) -> str:
    table = Path("/proc/self/mounts")
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    mounts = {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, lines)}
    return next((mounts[str(at)] for at in (path, *path.parents) if str(at) in mounts), "")


def choose_local_space(chosen: str | None, slurm_tmp: str | None) -> Path:
    """Sites differ, and Slurm passes on the submitter's TMPDIR, so this is decided on the node."""
    env = os.environ
    if chosen:
        expanded = os.path.expandvars(chosen)
        if "$" in expanded:
            raise PrepkitError(f"--local-dir {chosen} names a variable that this job lacks.")
        Path(expanded).mkdir(parents=True, exist_ok=True)
        return Path(expanded).resolve()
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
        raise PrepkitError("This node has no temporary folder. Name one with --local-dir.")

    def drawbacks(path: Path) -> tuple[bool, ...]:
        kind = filesystem_type(path)  # a folder in memory counts against --mem
        return (
            kind.startswith(NETWORK),
            shutil.disk_usage(path).free < ROOMY_BYTES,
            kind in MEMORY,
        )

    return min(usable, key=drawbacks)


def visible_gpus() -> list[str]:
    """Return this process's GPUs, with no import of torch. A job has only those it was given."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and "SLURM_JOB_ID" not in os.environ:
        return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [gpu for gpu in (listed or "").split(",") if gpu not in ("", "-1", "NoDevFiles")]


def _sweep(space: Path, own_prefix: str) -> None:
    """Remove this user's folders that a kill left: an earlier attempt's, and long-idle ones."""
    for folder in space.glob("prepkit-job-*"):
        with suppress(OSError):
            found = folder.lstat()
            is_dead = (
                folder.name.startswith(own_prefix) or time.time() - found.st_mtime > _IDLE_SECONDS
            )
            if is_dead and found.st_uid == os.getuid():
                shutil.rmtree(folder)


def _token_path() -> str:
    """Where `hf auth login` has left the user's token, as the caches are about to move."""
    env = os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return env.get("HF_TOKEN_PATH") or str(Path(home, "token"))


@contextmanager
def node_setup(
    chosen: str | None, slurm_tmp: str | None, owner: str, *, offline: bool = True
) -> Iterator[Path]:
    """For a process of prepkit's own, before it imports any Hugging Face library."""
    # submitit ignores SIGTERM, so scancel would end in SIGKILL and leave the folder behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    space, prefix = choose_local_space(chosen, slurm_tmp), f"prepkit-job-{owner}-"
    _sweep(space, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=space, ignore_cleanup_errors=True) as name:
        home = Path(name, "huggingface")
        os.environ.update({"HF_HUB_OFFLINE": "1"} if offline else {"HF_TOKEN_PATH": _token_path()})
        os.environ.update(private_caches(home), HF_HOME=str(home), TMPDIR=name)
        os.environ.update(ENVIRONMENT, TRANSFORMERS_VERBOSITY="error")
        os.environ[LOCAL_SPACE] = str(space)
        tempfile.tempdir = name
        yield Path(name)
