"""What `doctor` looks at on a machine. `python -m` on this module is its job on a node."""

import errno
import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from prepkit.errors import PrepkitError, explain
from prepkit.launch.node import MEMORY, NETWORK, ROOMY_BYTES, choose_local_space, filesystem_type
from prepkit.launch.slurm.script import setup_failures
from prepkit.store.commit import write_json
from prepkit.store.hub import hub_fault
from prepkit.store.network import names_in, refresh

_LOCK_SECONDS = 5
_CUDA_SECONDS = 120
_ANSWER_SECONDS = 20
_CACHING_SECONDS = 3
_FEW_INODES = 10_000
_LOCK_REMEDY = "prepkit needs no flock there. Keep other tools' HF_HOME off this file system."


class Finding(Struct, frozen=True):
    """The result of one probe: one line of what `doctor` prints."""

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""


def python_environment() -> Finding:
    try:
        packages = [f"{name} {version(name)}" for name in ("torch", "transformers", "submitit")]
    except PackageNotFoundError as error:
        return Finding("python", "problem", f"{error.name} is missing", "Install prepkit again.")
    return Finding("python", "ok", f"{sys.executable}, with {', '.join(packages)}")


def _try_locks(path: Path) -> str:
    """Lock a file twice, and say what flock does. Where it works, the second try is refused."""
    with path.open("a") as first, path.open("a") as second:
        try:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "held"
        except OSError as error:
            return f"fails with {errno.errorcode.get(error.errno or 0)}"
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "works"
    return "locks nothing"


def flock_behaviour(path: Path) -> str:
    """Say what flock does with a file: "works", "held" (by another process), "hangs" or otherwise.

    It is tried in a child that is killed and not waited for, as nothing ends a flock that hangs.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, _try_locks(path).encode())
        finally:
            os._exit(0)
    os.close(writer)
    answered = select.select([reader], [], [], _LOCK_SECONDS)[0]
    answer = os.read(reader, 100).decode() if answered else "hangs"
    os.close(reader)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0 if answered else os.WNOHANG)
    return answer


def locks(folder: Path, *, held_elsewhere: bool = False) -> Finding:
    """Try flock and hard links. With `held_elsewhere`, the head node is holding the lock."""
    path = folder / "lock"
    behaviour = flock_behaviour(path)
    try:
        (folder / f"link-{os.getpid()}-{time.time_ns()}").hardlink_to(path)
    except OSError as error:
        text = f"flock {behaviour}, and hard links fail ({error.strerror})"
        return Finding("locks", "note", text, "prepkit works without locks.")
    if behaviour == "works" and held_elsewhere:
        behaviour = "works within one node only"
    if behaviour == "works":
        return Finding("locks", "ok", "flock works")
    if behaviour == "held":
        return Finding("locks", "ok", "flock works between nodes")
    return Finding("locks", "note", f"flock {behaviour}", _LOCK_REMEDY)


def scratch(folder: Path) -> Finding:
    """See whether the save folder's file system has bytes and inodes to spare."""
    disk = os.statvfs(folder)
    free = disk.f_bavail * disk.f_frsize
    room = f"{free / 2**30:,.0f} GB"
    if disk.f_files:  # some file systems make inodes as they need them
        room += f" and {disk.f_favail:,} inodes"
    text = f"{folder} is writable ({filesystem_type(folder) or 'unknown type'}, {room} free)"
    if free < ROOMY_BYTES or (disk.f_files and disk.f_favail < _FEW_INODES):
        remedy = "Free some with `prepkit clean`, or choose another --save-dir."
        return Finding("scratch", "problem", f"{text}, and nearly full", remedy)
    return Finding("scratch", "ok", text)


def answer_nodes(folder: Path) -> None:
    """Do the head node's side of the `caching` probe: make each file that a job has looked for."""
    names = names_in(folder)
    for name in names:
        if name.startswith("looked-") and f"made-{name}" not in names:
            (folder / name / "file").touch()
            (folder / f"made-{name}").touch()


def caching(folder: Path, step: str) -> Finding:
    """Time how long this node takes to see a new file, once it has found that file missing.

    The node looks for the file, and renames its folder to looked-STEP to say so. The head node then
    makes the file, and after it the mark made-looked-STEP.
    """
    draft = folder / f"looking-{step}"
    draft.mkdir()
    (draft / "file").exists()  # so that this node may remember it as missing
    looked = draft.rename(folder / f"looked-{step}")
    file = looked / "file"
    started = time.monotonic()
    while not (file.exists() or refresh(folder / f"made-{looked.name}")):
        if time.monotonic() - started > _ANSWER_SECONDS:
            return Finding("caching", "note", "the head node's file did not come in time")
        time.sleep(0.05)
    started = time.monotonic()
    while not file.exists():
        if time.monotonic() - started > _CACHING_SECONDS:
            text = f"the node takes over {_CACHING_SECONDS} s to see another's new file"
            remedy = "prepkit allows for that. Other tools may not, such as load_from_disk."
            return Finding("caching", "note", text, remedy)
        time.sleep(0.05)
    seconds = time.monotonic() - started
    return Finding("caching", "ok", f"the node sees another's new file in {seconds:.1f} s")


def local_space(local_dir: str | None, slurm_tmp: str | None) -> Finding:
    """See where workers would keep their temporary files, and whether that is a good place."""
    remedy = "Name a folder on the node's own disk: --local-dir, or local_dir in the site profile."
    try:
        space = choose_local_space(local_dir, slurm_tmp)
        kind = filesystem_type(space)
        free = shutil.disk_usage(space).free
    except (PrepkitError, OSError) as error:
        return Finding("local space", "problem", explain(error), remedy)
    text = f"{space} ({kind or 'unknown type'}, {free / 2**30:.0f} GB free)"
    if kind in MEMORY:
        return Finding("local space", "note", f"{text} is RAM, and counts against --mem", remedy)
    if kind.startswith(NETWORK) or free < ROOMY_BYTES:
        return Finding("local space", "note", f"{text} is shared or nearly full", remedy)
    return Finding("local space", "ok", text)


def hub(*, on_node: bool) -> Finding:
    """See whether the Hub answers. A compute node can do without it."""
    fault = hub_fault("nyu-mll/glue", "dataset")
    if fault is None:
        return Finding("hub", "ok", "the Hub answers")
    remedy = "Make a mirror elsewhere with `prepkit fetch`, and give it as --data-root."
    if on_node:
        remedy = "Jobs need no Hub. For s3:// and https:// data, add --download."
    return Finding("hub", "note", fault.reason, remedy)


def _cuda_here() -> Finding:
    from prepkit.loading.devices import as_device, kernel_fault, no_gpu_reason

    remedy = "Install a build of torch that suits the GPU."
    if reason := no_gpu_reason():
        return Finding("cuda", "note", reason, remedy)
    if fault := kernel_fault(as_device("cuda")):
        return Finding("cuda", "problem", fault, remedy)
    return Finding("cuda", "ok", "torch runs on the GPU")


def print_cuda() -> None:
    """Print the finding on CUDA as JSON. The child process of `cuda` calls this."""
    print(msgspec.json.encode(_cuda_here()).decode())


def cuda(*, has_gpu: bool) -> Finding:
    """Try torch on the GPU, in a process of its own, as a broken driver can hang or crash it."""
    if not has_gpu:
        remedy = "Name a --check-partition that has GPUs."
        return Finding("cuda", "note", "this job was given no GPU", remedy)
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", "import prepkit.admin.probes as p; p.print_cuda()"],
            capture_output=True,
            timeout=_CUDA_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        text = f"torch cannot be imported ({type(error).__name__})"
        return Finding("cuda", "problem", text, "Load what it needs with --setup.")
    return msgspec.json.decode(result.stdout.splitlines()[-1], type=Finding)


def _main(folder: str, step: str, held: str, gpu: str, local_dir: str, slurm_tmp: str) -> None:
    """Run the probes on a compute node, and write the findings to FOLDER/STEP.json.

    The arguments come from the command line, where "" stands for no or for none.
    """
    shared_folder = Path(folder)
    findings = [
        Finding("setup", "problem", text, "Fix it, or leave it out.") for text in setup_failures()
    ]
    findings += [
        python_environment(),
        Finding("scratch", "ok", "the node reads and writes the save folder"),
        locks(shared_folder, held_elsewhere=bool(held)),
        local_space(local_dir or None, slurm_tmp or None),
        hub(on_node=True),
        cuda(has_gpu=bool(gpu)),
    ]
    # Without the head node's mark, this is only a folder of the same name on the node's own disk.
    if (shared_folder / "from-head").exists():
        findings.append(caching(shared_folder, step))
        write_json(shared_folder / f"{step}.json", findings)


if __name__ == "__main__":
    _main(*sys.argv[1:])
