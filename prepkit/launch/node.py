"""This node: its name, processes and GPUs, and a private folder on its own disk for all caches."""

import os
import shutil
import signal
import socket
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


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def is_running(pid: int) -> bool:
    with suppress(OSError):  # /proc comes first, as a zombie would answer a signal
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        return after_name.split()[0] != b"Z"
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def filesystem_type(path: Path) -> str:
    """Return the type of the file system that holds a path, such as "ext4", or "" if unknown."""
    table = Path("/proc/self/mounts")
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    types = {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, lines)}
    for folder in (path, *path.parents):
        if str(folder) in types:
            return types[str(folder)]
    return ""


def choose_local_space(chosen: str | None, slurm_tmp: str | None) -> Path:
    """Return the folder under which this node should keep temporary files.

    Sites differ, and Slurm passes on the submitter's TMPDIR, so this is decided on the node.

    Args:
        chosen: The user's --local-dir, which may name variables.
        slurm_tmp: The cluster's TmpFS setting.
    """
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
        Path(folder).resolve()
        for folder in candidates
        if folder and Path(folder).is_dir() and os.access(folder, os.W_OK)
    ]
    if not usable:
        raise PrepkitError("This node has no temporary folder. Name one with --local-dir.")

    def drawbacks(path: Path) -> tuple[bool, ...]:
        """Return what speaks against a folder, the worst first."""
        kind = filesystem_type(path)
        return (
            kind.startswith(NETWORK),
            shutil.disk_usage(path).free < ROOMY_BYTES,
            kind in MEMORY,  # it would count against --mem
        )

    return min(usable, key=drawbacks)


def visible_gpus() -> list[str]:
    """Return this process's GPUs, with no import of torch. A job has only those it was given."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and "SLURM_JOB_ID" not in os.environ:
        return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [gpu for gpu in (listed or "").split(",") if gpu not in ("", "-1", "NoDevFiles")]


def _remove_abandoned_folders(space: Path, own_prefix: str) -> None:
    """Remove this user's folders that a kill left: an earlier attempt's, and long-idle ones."""
    for folder in space.glob("prepkit-job-*"):
        with suppress(OSError):
            stat = folder.lstat()
            is_earlier_attempts = folder.name.startswith(own_prefix)
            is_idle = time.time() - stat.st_mtime > _IDLE_SECONDS
            if (is_earlier_attempts or is_idle) and stat.st_uid == os.getuid():
                shutil.rmtree(folder)


def _token_path() -> str:
    """Return where `hf auth login` has left the user's token, before the caches move."""
    env = os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return env.get("HF_TOKEN_PATH") or str(Path(home, "token"))


@contextmanager
def node_setup(
    chosen: str | None, slurm_tmp: str | None, owner: str, *, offline: bool = True
) -> Iterator[Path]:
    """Move every cache and temporary file to a new folder on this node's disk, and yield that.

    It changes the environment for good, so it is for a process of prepkit's own, before that
    imports any Hugging Face library.

    Args:
        chosen: The user's --local-dir.
        slurm_tmp: The cluster's TmpFS setting.
        owner: A name for this element, by which a later attempt finds what a kill left.
    """
    # submitit ignores SIGTERM, so scancel would end in SIGKILL and leave the folder behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    space = choose_local_space(chosen, slurm_tmp)
    prefix = f"prepkit-job-{owner}-"
    _remove_abandoned_folders(space, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=space, ignore_cleanup_errors=True) as name:
        home = Path(name, "huggingface")
        if offline:
            os.environ["HF_HUB_OFFLINE"] = "1"
        else:
            os.environ["HF_TOKEN_PATH"] = _token_path()
        os.environ.update(private_caches(home), HF_HOME=str(home), TMPDIR=name)
        os.environ.update(ENVIRONMENT, TRANSFORMERS_VERBOSITY="error")
        os.environ[LOCAL_SPACE] = str(space)
        tempfile.tempdir = name
        yield Path(name)
